"""What diagnose adds to a healthy build, and whether it rescues a slow one. Needs huggingface_hub.

python -m benchmarks.rescue
"""

import statistics
import tempfile
from pathlib import Path

import onnx

from buildprof.examples.catalogue import plain_transformer

from .plain import time_plain_build
from .running import diagnose, from_hub, header, row
from .slow_models import make


def overhead(folder):
    model = from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    pairs = [(time_plain_build(model)[0], diagnose(model, folder / "run")) for _ in range(3)]
    plain, whole = statistics.median(it for it, _ in pairs), statistics.median(it.seconds for _, it in pairs)
    trials = max(len(it.report["trials"]) for _, it in pairs)
    result = f"{whole:.1f} s ({whole / plain:.1f}x, +{whole - plain:.1f} s), {trials} trial"
    row("MiniLM, median of 3", f"{plain:.1f} s", result, "1 trial, at most +6 s", whole - plain <= 6 and trials == 1)


def half_the_time(name, proto, folder):
    onnx.save(proto, path := folder / "model.onnx")
    plain, _ = time_plain_build(path)
    run = diagnose(path, folder / "run", "--budget", plain / 2)
    result = run.report["result"] or {"pieces": [], "build_seconds": float("nan")}
    built = (
        f"{len(result['pieces'])} pieces in {result['build_seconds']:.1f} s ({result['build_seconds'] / plain:.2f}x)"
    )
    row(name, f"{plain:.1f} s", f"{built}; run {run.seconds:.0f} s", "fits half of plain", run.status == 0)


def deadline(folder):
    onnx.save(make("needle_gather_add", size=24)[0], path := folder / "model.onnx")
    run = diagnose(path, folder / "run", "--budget", 5, "--deadline", 20)
    row(
        "needle_gather_add 24, deadline 20 s",
        "",
        f"{run.report['outcome']}; run {run.seconds:.1f} s",
        "over in 23 s",
        run.seconds <= 23,
    )


if __name__ == "__main__":
    header("model", "plain script", "buildprof diagnose", "target", "met")
    with tempfile.TemporaryDirectory() as name:
        overhead(Path(name))
        half_the_time("48 layers, dynamic shapes", plain_transformer(48, dynamic=True), Path(name))
        half_the_time("no_culprit", make("no_culprit")[0], Path(name))
        deadline(Path(name))
