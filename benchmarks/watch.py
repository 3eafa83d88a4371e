"""How truly `buildprof watch` times a bare script's slowest layer, and what it adds to the build.

python -m benchmarks.watch                                       a silent ForeignNode, on TensorRT-RTX
python -m benchmarks.watch --builder-python PYTHON [--model F]   a tactic-bound build, on classic TensorRT

It prints one line of JSON, and exits 1 if the layer's time is off by 10%, or the build is slower by 3%. The true times
are taken inside the script's logger. Two copies of the script, one of them watched, take turns to build, and the
quickest build of each is compared. `held_up` is the share of a watched build that the script spent printing.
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


def needle(steps: int) -> onnx.ModelProto:
    g = GraphBuilder()
    return g.model(gather_add(g, "x", steps), [1, LENGTH, WIDTH])


def small_convnet() -> onnx.ModelProto:
    g, x = GraphBuilder(), "x"
    for inputs, outputs, size in ((32, 64, 3), (64, 96, 1), (96, 48, 3), (48, 64, 5), (64, 32, 1)):
        x = g("Relu", g("Conv", x, g.weight(outputs, inputs, size, size), pads=[size // 2] * 4))
    return g.model(x, [1, 32, 56, 56])


class Script:
    """It stays alive between its builds, so that classic TensorRT's start-up is paid once."""

    def __init__(self, folder: Path, python: str, model: Path, *, watched: bool) -> None:
        folder.mkdir()
        self.folder, self.builds = folder, []
        watch = [sys.executable, "-m", "buildprof", "watch", "--out", folder / "out", "--"] * watched
        command = [*watch, python, SCRIPT, model, folder / "times.json", "on request"]
        env = {**os.environ, "CUDA_CACHE_PATH": str(folder)}  # so that neither gains from the other's kernels
        with (folder / "output").open("wb") as output:
            self.process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=output, stderr=output, env=env)

    def build(self) -> None:
        self.process.stdin.write(b"\n")
        while not (times := self.folder / "times.json").exists():
            if self.process.poll() is not None:
                sys.exit(f"The script ended:\n{(self.folder / 'output').read_text(errors='replace')[-3000:]}")
            time.sleep(0.05)
        self.builds.append(json.loads(times.read_text()))
        times.unlink()

    @property
    def seconds(self) -> list[float]:
        return [round(it["seconds"], 2) for it in self.builds]


def accuracy(entries: list, report: dict) -> dict:
    tracker = Tracker()
    for at, severity, message in entries:
        tracker.feed(at - entries[0][0], severity, message.partition("\n")[0].strip())
    truth, build = tracker.timeline(), report["builds"][-1]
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
    parser.add_argument("--seconds", type=float, default=80, help="after which no further pair of builds starts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        model, until = options.model or Path(name, "model.onnx"), time.monotonic() + options.seconds
        if not options.model:
            onnx.save(small_convnet() if options.builder_python else needle(options.steps), model)
        python = options.builder_python or sys.executable
        alone, watched = both = [Script(Path(name, str(it)), python, model, watched=it) for it in (False, True)]
        while not alone.builds or time.monotonic() < until:
            for script in both[:: -1 if len(alone.builds) % 2 else 1]:
                script.build()
        for script in both:
            script.process.communicate()
        report = json.loads((watched.folder / "out" / "report.json").read_text())
    found, overhead = accuracy(watched.builds[-1]["entries"], report), min(watched.seconds) / min(alone.seconds) - 1
    met = found["named_first"] and abs(found["error"]) <= MOST_ERROR and overhead < MOST_OVERHEAD
    figures = {
        "build_seconds_alone": alone.seconds,
        "build_seconds_watched": watched.seconds,
        "overhead": round(overhead, 4),
        "held_up": round(max(it["printing"] / it["seconds"] for it in watched.builds), 4),
    }
    print(json.dumps({"tensorrt": alone.builds[0]["tensorrt"], **found, **figures, "met": met}))
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
