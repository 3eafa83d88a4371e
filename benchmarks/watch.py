"""How truly `buildprof watch` times a bare script's slowest layer, and what it adds to the build.

python -m benchmarks.watch                                       a silent ForeignNode, on TensorRT-RTX
python -m benchmarks.watch --builder-python PYTHON [--model F]   a tactic-bound build, on classic TensorRT

It prints one line of JSON, and exits 1 if the layer's time is off by 10%, or the build is slower by 3%. The true times
are taken inside the script's logger. The script is run alone and watched in turn, and the quickest of each is compared.
`held_up` is the share of the watched build that the script spent printing, which is less noisy than `overhead`.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

from buildprof.buildlog.tracker import Tracker
from buildprof.examples.builder import GraphBuilder
from buildprof.examples.patterns import LENGTH, WIDTH, gather_add
from buildprof.schema.timeline import TACTIC_WORK

SCRIPT = Path(__file__).with_name("bare_build.py")
MOST_ERROR, MOST_OVERHEAD = 0.10, 0.03
_MARGIN = 1.3  # for a further pair of runs that is slower than the earlier ones


def needle(steps: int) -> onnx.ModelProto:
    g = GraphBuilder()
    return g.model(gather_add(g, "x", steps), [1, LENGTH, WIDTH])


def small_convnet() -> onnx.ModelProto:
    g, x = GraphBuilder(), "x"
    for inputs, outputs, size in ((32, 64, 3), (64, 96, 1), (96, 48, 3), (48, 64, 5), (64, 32, 1)):
        x = g("Relu", g("Conv", x, g.weight(outputs, inputs, size, size), pads=[size // 2] * 4))
    return g.model(x, [1, 32, 56, 56])


def run(command: list[str], folder: Path, until: float | None) -> dict:
    began, cpu = time.perf_counter(), sum(os.times()[2:4])
    with (
        tempfile.TemporaryDirectory() as kernels,  # so that no run gains from the driver's cache of an earlier one
        (folder / "output").open("wb") as output,
        subprocess.Popen(
            command, stdout=output, stderr=subprocess.STDOUT, env={**os.environ, "CUDA_CACHE_PATH": kernels}
        ) as process,
    ):
        try:
            status = process.wait(until and until - began)
        except subprocess.TimeoutExpired:
            process.terminate()
            sys.exit("One pair of runs takes longer than --seconds. Raise it, or give a smaller model.")
    wall = time.perf_counter() - began
    if status:
        sys.exit(f"{command} exited with {status}:\n{(folder / 'output').read_text(errors='replace')[-3000:]}")
    return {**json.loads((folder / "times.json").read_text()), "wall": wall, "all_cpu": sum(os.times()[2:4]) - cpu}


def accuracy(entries: list, report: dict) -> dict:
    tracker = Tracker()
    for at, severity, message in entries:
        tracker.feed(at - entries[0][0], severity, message.partition("\n")[0].strip())
    truth, (build,) = tracker.timeline(), report["builds"]
    true, found = truth.layers[0], {layer["name"]: layer["seconds"] for layer in build["layers"]}
    return {
        "layer": true.name[:120],
        "named_first": build["layers"][0]["name"] == true.name,
        "true_seconds": true.seconds,
        "watched_seconds": found.get(true.name, 0.0),
        "error": round(found.get(true.name, 0.0) / true.seconds - 1, 4),
        "tactic_share": round(truth.share(*TACTIC_WORK), 2),
        "lines": len(entries),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--builder-python", help="a Python with classic TensorRT")
    parser.add_argument("--model", type=Path, help="with static shapes; one is generated otherwise")
    parser.add_argument("--steps", type=int, default=15, help="of the generated needle")
    parser.add_argument("--seconds", type=float, default=82, help="for all the runs")
    options = parser.parse_args()
    alone, watched, began = [], [], time.perf_counter()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = options.model or folder / "model.onnx"
        if not options.model:
            onnx.save(small_convnet() if options.builder_python else needle(options.steps), model)
        script = [options.builder_python or sys.executable, str(SCRIPT), str(model), str(folder / "times.json")]
        watch = [sys.executable, "-m", "buildprof", "watch", "--out", str(folder / "out"), "--overwrite", "--"]
        until = began + options.seconds
        while not alone or (time.perf_counter() - began) * (1 + _MARGIN / len(alone)) < options.seconds:
            pair = [(alone, script), (watched, watch + script)]
            for runs, command in pair[:: -1 if len(alone) % 2 else 1]:
                runs.append(run(command, folder, None if alone and watched else until))
        found = accuracy(watched[-1]["entries"], json.loads((folder / "out" / "report.json").read_text()))
    overhead = min(it["seconds"] for it in watched) / min(it["seconds"] for it in alone) - 1
    around = [min(it["wall"] - it["seconds"] for it in runs) for runs in (alone, watched)]
    met = found["named_first"] and abs(found["error"]) <= MOST_ERROR and overhead < MOST_OVERHEAD
    figures = {
        "build_seconds_alone": [round(it["seconds"], 2) for it in alone],
        "build_seconds_watched": [round(it["seconds"], 2) for it in watched],
        "overhead": round(overhead, 4),
        "held_up": round(max(it["printing"] / it["seconds"] for it in watched), 4),
        "seconds_to_start_and_report": round(around[1] - around[0], 2),
        "cpu_seconds_of_watch": round(min(it["all_cpu"] - it["cpu_seconds"] for it in watched), 2),
    }
    print(json.dumps({"tensorrt": alone[0]["tensorrt"], **found, **figures, "met": met}))
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
