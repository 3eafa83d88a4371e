"""Diagnosing and splitting a transformer with 6 GB of external weights: python -m benchmarks.large_weights

The builder gets less memory than the whole model needs, so only pieces can be built. It takes 20 GB of disk.
"""

import argparse
import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import psutil

from buildprof.examples.builder import GraphBuilder
from buildprof.util.own_files import files_under

from .running import header, row

WIDTH, HEADS = 2048, 16
LAYER_BYTES = 12 * WIDTH * WIDTH * 4


class StreamingBuilder(GraphBuilder):
    def __init__(self, file):
        super().__init__()
        self.file = file

    def product(self, x, inputs, outputs):
        values = (self.rng.random((inputs, outputs), np.float32) - 0.5) * np.float32(2 / math.sqrt(inputs))
        weight = onnx.TensorProto(name=self.name("weight"), data_type=onnx.TensorProto.FLOAT, dims=values.shape)
        weight.data_location = onnx.TensorProto.EXTERNAL
        place = {"location": Path(self.file.name).name, "offset": self.file.tell(), "length": values.nbytes}
        for key, value in place.items():
            weight.external_data.add(key=key, value=str(value))
        values.tofile(self.file)
        self.initializers.append(weight)
        return self("MatMul", x, weight.name)

    def layer(self, x):
        def norm(v):
            return self("LayerNormalization", v, self.floats(np.ones(WIDTH)), self.weight(WIDTH))

        h = norm(x)
        query, key, values = (
            self("Transpose", self.reshape(self.product(h, WIDTH, WIDTH), 0, 0, HEADS, -1), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = self("Softmax", self("Mul", self("MatMul", query, key), self.floats(0.09)), axis=-1)
        mixed = self.reshape(self("Transpose", self("MatMul", scores, values), perm=[0, 2, 1, 3]), 0, 0, WIDTH)
        x = self("Add", x, self.product(mixed, WIDTH, WIDTH))
        return self("Add", x, self.product(self("Relu", self.product(norm(x), WIDTH, 4 * WIDTH)), 4 * WIDTH, WIDTH))


def generate(path, size):
    with path.with_suffix(".data").open("wb") as file:
        g, x = StreamingBuilder(file), "x"
        for layer in range(math.ceil(size / LAYER_BYTES)):
            with g.module(f"layer.{layer}"):
                x = g.layer(x)
    onnx.save(g.model(x, [1, "length", WIDTH]), path)
    return path.with_suffix(".data").stat().st_size


def disk_use(folder):
    """The bytes in engines, and in all other files. A file with two names counts once."""
    sizes = {}
    for path in files_under(folder):
        with contextlib.suppress(OSError):
            sizes[path.stat().st_ino] = (".engine" in path.name or ".plan" in path.name, path.stat().st_size)
    return [sum(size for engine, size in sizes.values() if engine == kind) for kind in (True, False)]


def watch(process, out):
    peaks = dict.fromkeys(("own process", "a helper", "a builder", "engines", "other files"), 0)
    while process.poll() is None:
        found = list(zip(("engines", "other files"), disk_use(out), strict=True))
        with contextlib.suppress(psutil.Error):
            found.append(("own process", process.memory_info().rss))
            for child in process.children():
                found.append(("a helper" if "-c" in child.cmdline() else "a builder", child.memory_info().rss))
        for name, size in found:
            peaks[name] = max(peaks[name], size)
        time.sleep(0.05)
    return peaks


def main(arguments):
    with tempfile.TemporaryDirectory() as scratch:
        model, out = Path(scratch) / "model.onnx", Path(scratch) / "run"
        weights = generate(model, arguments.gigabytes * 1e9)
        shapes = [f"--{point}-shapes=x:1x{size}x{WIDTH}" for point, size in (("min", 1), ("opt", 16), ("max", 32))]
        command = [sys.executable, "-m", "buildprof", "diagnose", model, "--out", out, "--memory", f"{weights}B"]
        began = time.monotonic()
        env = os.environ | {"BUILDPROF_CACHE": str(Path(scratch) / "cache")}
        peaks = watch(psutil.Popen([*command, *shapes, *arguments.flags], stdout=subprocess.DEVNULL, env=env), out)
        report = json.loads((out / "report.json").read_text(encoding="utf-8"))
    result, codes = report["result"], [finding["code"] for finding in report["findings"]]
    print(f"\n{weights / 1e9:.2f} GB: {report['outcome']} after {time.monotonic() - began:.0f} s; findings: {codes}")
    print(result and f"{len(result['pieces'])} pieces in {result['build_seconds']:.0f} s", end="\n\n")
    header("most at any time", "GB", "of the weights")
    for name, size in peaks.items():
        row(name, f"{size / 1e9:.2f}", f"{size / weights:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=6)
    parser.add_argument("flags", nargs="*", help="for diagnose, after --")
    main(parser.parse_args())
