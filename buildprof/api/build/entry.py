"""Repeating a recipe's build, with no search."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from buildprof.bottleneck.failures import describe_failure, error_text
from buildprof.bottleneck.from_log import read_from_log
from buildprof.executor.worker_pool import BuilderChoice, Workers, parse_targets
from buildprof.graph.io.load import graph_digest, load_model
from buildprof.graph.model import Model
from buildprof.graph.shapes.profiles import complete_profiles
from buildprof.schema.events import Blamed, Found, Outcome, RunFinished
from buildprof.schema.options import Options
from buildprof.schema.recipe import Recipe, file_of, model_file, read_recipe
from buildprof.schema.reporter import Reporter
from buildprof.schema.settings import Settings, ready_to_build
from buildprof.schema.traits import traits_of
from buildprof.search.attempts import Proposal
from buildprof.search.job import Job, end_of_building
from buildprof.search.outcomes import WHEN_ENGINES_ARE_UNPROVEN, advice_on_wrong_engines, report_kept_nodes
from buildprof.search.strategy import Step
from buildprof.store.run_folder import RunFolder
from buildprof.transforms.base import Transforms
from buildprof.transforms.partition import Partition
from buildprof.util.errors import InputError
from buildprof.util.files import StrPath
from buildprof.util.units import format_seconds, listed, parse_duration
from buildprof.validate.user_inputs import read_samples

from ..lifecycle.active_run import ActiveRun, start_run
from ..lifecycle.capacity import check_positive, memory_limit
from ..lifecycle.searching import search
from ..lifecycle.validator import Validator, check_tolerance
from ..result import Result
from .recipe_step import plan_of, stored_engines, stored_files, transforms_of


def build(
    recipe: StrPath,
    *,
    out: StrPath,
    model: StrPath | None = None,
    deadline: str | float | None = None,
    timing_cache: StrPath | None = None,
    plugins: Sequence[StrPath] = (),
    jobs: int | None = None,
    memory: str | int | None = None,
    builder: str | None = None,
    builder_python: StrPath | None = None,
    target: str | Sequence[str] | None = None,
    device: int | None = None,
    overwrite: bool = False,
    progress: bool = False,
    verbose: bool = False,
    inputs: StrPath | None = None,
    tolerance: float | None = None,
    cold: bool = False,
) -> Result:
    """Repeat the build that `recipe` describes, on its own model or on `model`: the same graph with other weights.

    The arguments are the flags of `buildprof build`. Bad input raises InputError.
    """
    began = time.monotonic()
    path = Path(recipe) / "recipe.json" if Path(recipe).is_dir() else Path(recipe)
    stored = read_recipe(path)
    transforms = transforms_of(stored, path)
    check_positive(jobs, "--jobs")
    check_tolerance(tolerance)
    seconds = None if deadline is None else parse_duration(deadline, "--deadline")
    settings, most_memory = _settings(stored, path, timing_cache, plugins), memory_limit(memory)
    RunFolder(Path(out)).check_free(resume=False, overwrite=overwrite, inputs=[path])
    choice = BuilderChoice(
        builder or stored.builder.kind,
        None if builder_python is None else os.fspath(builder_python),
        parse_targets(target) or (stored.builder.targets if builder in (None, "rtx") else ()),
        device,
        settings.plugins,
    )
    with closing(Workers(choice)) as workers:
        source = _source_model(stored, transforms, path, model)
        profiles, _ = complete_profiles(source, stored.profiles)
        samples = read_samples(source, profiles, inputs)
        info = workers.builder(began + (seconds or math.inf))
        options = Options(
            info,
            traits_of(info),
            settings,
            stored.budget_seconds or math.inf,
            end_of_building(began, seconds, source),
            jobs or stored.jobs,
            began,
            max_pieces=sys.maxsize,
            any_error_will_do=tolerance == math.inf,
        )
        job = Job("build", source, profiles, options, seconds, began, most_memory, cold=cold)
        with start_run(
            job, workers, Path(out), progress=progress, verbose=verbose, overwrite=overwrite, keep=(path,)
        ) as run:
            run.journal.emit(RunFinished(_repeated(run, stored, path, transforms, Validator(run, samples, tolerance))))
    assert run.result
    return run.result


def _repeated(run: ActiveRun, recipe: Recipe, path: Path, transforms: Transforms, validator: Validator) -> Outcome:
    reporter, store = Reporter(run.journal.emit), run.store(math.inf)
    plan = plan_of(recipe, transforms, run.search_options())
    if run.job.model.source_digest != recipe.model.digest:
        message = f"{run.job.model.source.name} has other weights than the model that the recipe was made for."
        reporter.report("other_weights", f"{message} The engines are built with its own.", "note")
    if files := stored_files(run, recipe, path, plan):
        store.adopt_files(plan.transforms, plan.kept_in_fp32, files)
    run.executor.store.engines.update(stored_engines(run, recipe, path, plan, transforms))
    proposal = Proposal(plan, compiler_bound=recipe.compiler_bound, may_overrun=True)
    last = next(reversed(search(run, store, validator, [Step("the recipe")], lambda *_: proposal).seen.attempts), None)
    if last is None or last.outcome in ("too_slow", "dropped"):
        reporter.report("deadline_reached", "The deadline passed before the build ended. Give a longer one.", "error")
        return "over_budget"
    slowest = max(last.builds, key=lambda build: (build.result is last.worst, build.seconds), default=None)
    if last.outcome == "transform_failed" or slowest is None or slowest.result is None:
        reporter.report(
            "split_failed", f"The recipe does not suit this model: {last.reason}. Diagnose it anew.", "error"
        )
    elif last.outcome == "wrong":
        reporter.report("no_right_engine", f"{last.reason} {advice_on_wrong_engines([last])}", "error")
    elif last.outcome == "unproven":
        reporter.report("no_checked_engine", f"{last.reason} {WHEN_ENGINES_ARE_UNPROVEN}", "error")
    elif last.outcome != "accepted" and slowest.after:
        reporter.report("build_failed", f"{error_text(slowest.result)}. Diagnose the model anew.", "error")
    elif last.outcome != "accepted":
        reporter.emit(
            Found(describe_failure(slowest.result, slowest.piece.model, builder=run.job.options.builder.kind))
        )
    else:
        report_kept_nodes(last, run.job.model, reporter)
        fits = last.seconds <= run.job.options.budget
        reporter.emit(Blamed(read_from_log(slowest.result, slowest.piece.model, fits=fits)))
        if not fits:
            cache = " The recipe's time was with a warm timing cache." if recipe.warm_timing_cache else ""
            took = f"{format_seconds(last.seconds)}, where the recipe took {format_seconds(recipe.build_seconds)}"
            reporter.report("slower_than_recipe", f"This build took {took}.{cache}")
        return "built"
    return "failed"


def _settings(recipe: Recipe, path: Path, timing_cache: StrPath | None, plugins: Sequence[StrPath]) -> Settings:
    """A recipe may come from anyone, so it can neither load a library nor choose a file to write."""
    if recipe.settings.plugins and not plugins:
        raise InputError(f"This recipe needs plugins ({listed(recipe.settings.plugins)}). Name each with --plugin.")
    for piece in recipe.pieces:
        file_of(path, piece.onnx)
    calibration = recipe.settings.calibration_cache
    return ready_to_build(
        replace(
            recipe.settings,
            timing_cache=None if timing_cache is None else os.fspath(timing_cache),
            plugins=tuple(map(os.fspath, plugins)),
            calibration_cache=calibration and str(file_of(path, calibration)),
        )
    )


def _source_model(recipe: Recipe, transforms: Transforms, path: Path, given: StrPath | None) -> Model:
    recorded = model_file(path, recipe)
    if given is None and not recorded.exists():
        raise InputError(f"The recipe's model is no longer at {recorded}. Say where it is with --model.")
    model = load_model(recorded if given is None else Path(given))
    cuts = (cut for it in transforms if isinstance(it, Partition) for cut in it.cuts)
    if graph_digest(model) != recipe.model.graph_digest or not model.nodes.keys() >= {*cuts, *recipe.kept_in_fp32}:
        raise InputError(
            f"{model.source} is not the graph that this recipe was made for: only the weights may differ. "
            "Run buildprof diagnose on it."
        )
    return model
