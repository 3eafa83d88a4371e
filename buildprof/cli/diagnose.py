from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from buildprof.store.run_folder import DEFAULT_PARENT
from buildprof.util.errors import InputError

from . import options

_NOT_KEYWORDS = ("models", "example", "dry_run", "as_json")


def diagnose(
    models: Annotated[list[Path] | None, Argument(metavar="[MODEL.onnx|FOLDER]...", show_default=False)] = None,
    example: Annotated[
        str | None, Option(metavar="NAME", help="Use a generated model: see `buildprof example`.")
    ] = None,
    command: Annotated[
        list[str] | None,
        Option(
            metavar="TEXT|@FILE", help="A trtexec, Polygraphy or DriveWorks command. Twice: test their differences."
        ),
    ] = None,
    log: Annotated[Path | None, Option(metavar="FILE", help="A build log, for its settings and its evidence.")] = None,
    budget: Annotated[
        str | None,
        Option(metavar="TIME", help="The longest acceptable build. Without one, your level and tactics stay."),
    ] = None,
    deadline: Annotated[
        str | None, Option(metavar="TIME", help="A limit on the whole run. [default: four budgets; else none]")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help=f"The run folder. [default: a new folder in {DEFAULT_PARENT}]")
    ] = None,
    # Named, or some Typers would call it --SHAPES.
    shapes: Annotated[
        list[str] | None,
        Option("--shapes", metavar="SHAPES", help="Fixed shapes, as for trtexec: img:1x3x160x160,dep:1x1x160x160"),
    ] = None,
    min_shapes: Annotated[
        list[str] | None, Option(metavar="SHAPES", help="Repeat the shape flags for several profiles.")
    ] = None,
    opt_shapes: Annotated[list[str] | None, Option(metavar="SHAPES", help="The shapes to tune for.")] = None,
    max_shapes: Annotated[list[str] | None, Option(metavar="SHAPES", help="The largest shapes.")] = None,
    max_data_size: Annotated[
        int | None, Option(metavar="N", help="The largest size that the model computes from its data, such as frames.")
    ] = None,
    fp16: Annotated[bool, Option("--fp16", help="Allow FP16.")] = False,
    bf16: Annotated[bool, Option("--bf16", help="Allow BF16.")] = False,
    int8: Annotated[bool, Option("--int8", help="Allow INT8.")] = False,
    fp8: Annotated[bool, Option("--fp8", help="Allow FP8.")] = False,
    tf32: Annotated[bool, Option(help="Allow TF32.")] = True,
    strongly_typed: Annotated[bool, Option("--strongly-typed", help="Take precisions from the model.")] = False,
    precision_constraints: Annotated[str, Option(metavar="MODE", help="none, prefer or obey.")] = "none",
    layer_precisions: Annotated[str, Option(metavar="RULES", help="Such as '*norm*:fp32,head:fp16'.")] = "",
    calibration_cache: Annotated[Path | None, Option(metavar="FILE", help="INT8 scales from a calibration.")] = None,
    workspace: Annotated[str | None, Option(metavar="SIZE", help="The workspace limit, with a unit: 2GiB.")] = None,
    tactic_sources: Annotated[str | None, Option(metavar="NAMES", help="All the sources to use, or 'none'.")] = None,
    level: Annotated[int | None, Option(metavar="0-5", help="The builder's optimization level.")] = None,
    max_tactics: Annotated[int | None, Option(metavar="N", help="The most tactics to time for a layer.")] = None,
    timing_iterations: Annotated[int | None, Option(metavar="N", help="Runs averaged in each timing.")] = None,
    threads: Annotated[int | None, Option(metavar="N", help="Threads for each build.")] = None,
    timing_cache: options.TimingCache = None,
    cold: options.Cold = False,
    plugins: options.Plugins = None,
    strategy: Annotated[str, Option(metavar="NAME|FILE", help="default, quick, profile, or a TOML file.")] = "default",
    simplify: Annotated[bool, Option(help="Let retries use a simplified model.")] = True,
    locate: Annotated[bool, Option("--locate", help="Take as long as it needs to find the slow ops.")] = False,
    first: Annotated[bool, Option("--first", help="Take the first good engine; wait for no better one.")] = False,
    baseline: Annotated[bool, Option("--baseline", help="Let your own build run to its end, to compare with.")] = False,
    inputs: options.Inputs = None,
    tolerance: options.Tolerance = None,
    allow: Annotated[
        str, Option(metavar="CHANGES", help="What a cure may give up: shapes, precision, workspace, values.")
    ] = "",
    real_weights: Annotated[bool, Option("--real-weights", help="Put your weights in culprit.onnx.")] = False,
    random_weights: Annotated[bool, Option("--random-weights", help="Keep them out, which is the default.")] = False,
    max_pieces: Annotated[int, Option(metavar="N", help="The most engines to split into; 1 forbids splits.")] = 64,
    jobs: Annotated[int | None, Option(metavar="N", help="Builds at once. [default: by cores and GPUs]")] = None,
    memory: options.Memory = None,
    builder: Annotated[str, Option(metavar="NAME", help="auto, tensorrt or rtx.")] = "auto",
    builder_python: options.BuilderPython = None,
    target: options.Target = None,
    device: options.Device = None,
    cluster: Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler to run the trials on.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and build nothing.")] = False,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in the output folder.")] = False,
    overwrite: options.Overwrite = False,
    replace_engine: Annotated[
        bool, Option("--replace-engine", help="Replace the file that --command saves to.")
    ] = False,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Get a checked engine sooner than by waiting, and report where the time went.

    \b
      buildprof diagnose --example mesh
      buildprof diagnose exported-folder
      buildprof diagnose model.onnx --fp16 --shapes input_ids:1x128
      buildprof diagnose --command "trtexec --onnx=model.onnx --fp16" --budget 5m
    """
    flags = {name: value for name, value in locals().items() if name not in _NOT_KEYWORDS}
    paths = _model_paths(models or [], example)
    if dry_run:
        _print_plans(paths, flags, as_json=as_json)
        return
    from buildprof.api.diagnose import entry

    model = paths if len(paths) > 1 else next(iter(paths), None)
    options.run_and_exit(lambda: entry.diagnose(model, progress=True, **flags), as_json=as_json)


def _print_plans(paths: list[Path], flags: dict[str, Any], *, as_json: bool) -> None:
    from buildprof.api.diagnose.dry_run import plans
    from buildprof.report.dry_run import plan_lines
    from buildprof.report.models_progress import left_out_lines
    from buildprof.report.terminal import plain

    data = plans(paths, flags)
    each = data.get("models", [data])
    if as_json:
        options.print_json(data)
    else:
        texts = [f"{it['model']}: {it['error']}" if "error" in it else "\n".join(plan_lines(it)) for it in each]
        left = left_out_lines({it["model"]: it["reason"] for it in data.get("left_out", ())})
        print(plain("\n\n".join(filter(None, [*texts, "\n".join(left)]))))
    if any("error" in it for it in each):
        raise Exit(2)


def _model_paths(models: list[Path], example: str | None) -> list[Path]:
    if not example:
        return models
    if models:
        raise InputError("Name one model: an .onnx file, or a generated one such as `--example mesh`.")
    from buildprof.examples.catalogue import write_example

    return [write_example(example, DEFAULT_PARENT / "examples" / f"{example}.onnx")]
