"""Models that TensorRT refuses: does each get an engine that matches, and how long does mending take?

python -m benchmarks.mends [--builder-python PYTHON] [--at-once N] [NAME ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from . import refused_models as cases
from .running import diagnose, header, row

MOST_SECONDS_OF_MENDING = 5
ALL = {it.__name__: it for it in (*cases.MENDED, cases.if_mode_input, cases.resize_by_durations, *cases.BUILT_BY_RTX)}


def example_for(model, rate=48000):
    sizes, random = {"batch": 1, "samples": 32, "height": 8, "width": 8}, np.random.default_rng(0)
    feeds = {}
    for value in model.graph.input:
        kind = value.type.tensor_type
        shape = [dim.dim_value or sizes[dim.dim_param] for dim in kind.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        data = random.integers(0, 256, shape) if dtype == np.uint8 else random.standard_normal(shape)
        feeds[value.name] = np.asarray(rate if value.name == "rate" else data).astype(dtype)
    return feeds


def against_the_twin(make, feeds, folder, builder):
    """For a model that onnxruntime cannot run."""
    command = [sys.executable, "-m", "buildprof", "run", folder / "run", "--inputs", folder / "in.npz", *builder]
    done = subprocess.run([*command, "--save-outputs", folder / "out.npz"], capture_output=True, text=True)
    if not (folder / "out.npz").exists():
        return f"did not run: {done.stderr[-200:]}"
    (expected,) = onnxruntime.InferenceSession(make(fixed=True).SerializeToString()).run(None, feeds)
    return "matches" if np.allclose(np.load(folder / "out.npz")["result"], expected, atol=1e-2) else "differs"


def measure(name, root, builder):
    make, folder = ALL[name], root / name
    folder.mkdir()
    onnx.save(model := make(), folder / "model.onnx")
    np.savez(folder / "in.npz", **(feeds := example_for(model)))
    flags = ["--jobs", 1, "--deadline", "3m", *builder]
    if make in (cases.if_mode_input, *cases.INVALID):
        shapes = ",".join(f"{name}:{'x'.join(map(str, it.shape))}" for name, it in feeds.items() if it.ndim)
        flags += ["--shapes", shapes, "--inputs", folder / "in.npz", "--allow", "values"]
    try:
        run = diagnose(folder / "model.onnx", folder / "run", *flags)
    except RuntimeError as error:
        return False, name, "crashed", "", "", str(error)[-300:]
    if not run.report["result"]:
        said = (it["message"] for it in run.report["findings"] if it["severity"] != "note")
        return False, name, "no engine", "", f"{run.seconds:.0f}", " ".join(said)[:600]
    check = [it for it in run.events if it["event"] == "checked"][-1]["check"]["status"]
    if check == "not_compared":
        check = against_the_twin(make, feeds, folder, builder)
    starts, ends = (
        [it["at"] for it in run.events if it["event"] == kind] for kind in ("trial_started", "trial_finished")
    )
    mending = starts[-1] - ends[0] if len(starts) > 1 else 0
    if mending > MOST_SECONDS_OF_MENDING:
        check += f", but mending took over {MOST_SECONDS_OF_MENDING} s"
    return (
        check in ("matches", "not_run"),
        name,
        run.report["result"]["step"],
        f"{mending:.1f}",
        f"{run.seconds:.0f}",
        check,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ALL))
    parser.add_argument("--builder-python")
    parser.add_argument("--at-once", type=int, default=max(1, os.cpu_count() // 4))
    options = parser.parse_args()
    builder = ["--builder-python", options.builder_python] if options.builder_python else []
    header("model", "engine from", "seconds from the refusal to the last build", "seconds in all", "check")
    met = 0
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(options.at_once) as pool:
        for is_met, *cells in pool.map(lambda name: measure(name, Path(root), builder), options.names):
            row(*cells)
            met += is_met
    print(f"{met} of {len(options.names)} met the target.")
    return met < len(options.names)


if __name__ == "__main__":
    sys.exit(main())
