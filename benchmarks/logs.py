"""Speed and memory of `buildprof log` on 200 MB: python -m benchmarks.logs [--megabytes N]

The target is 15 s and 300 MB. The baseline, in the same run, is Python matching one pattern against every line.
"""

from __future__ import annotations

import argparse
import datetime
import itertools
import json
import lzma
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

RECORDED = Path(__file__).parents[1] / "tests" / "data" / "asymformer_level0.tsv.xz"
MOST_SECONDS_PER_200_MB = 15
MOST_BYTES = 300e6
BASELINE = (
    "import re, sys; stamp = re.compile(r'\\[(.{19})\\] \\[(.)\\] '); "
    "sum(1 for line in open(sys.argv[1], encoding='utf-8') if stamp.match(line))"
)


def stamped(entries: Iterable[tuple[float, str, str]]) -> Iterator[str]:
    start = datetime.datetime(2025, 1, 1)
    for at, severity, message in entries:
        yield f"[{start + datetime.timedelta(seconds=at):%m/%d/%Y-%H:%M:%S}] [{severity}] [TRT] {message}\n"


def shapes() -> dict[str, Iterable[str]]:
    """Endless logs, made from a recorded build."""
    found = re.findall(r"(?m)^ *([\d.]+)\t(\w)\t(.*)", lzma.decompress(RECORDED.read_bytes()).decode())
    lines = list(stamped((float(at), severity, message) for at, severity, message in found))
    first = next(index for index, line in enumerate(lines) if "Computing costs" in line)
    last = next(index for index, line in enumerate(lines) if "Formats and tactics selection" in line)
    search = "".join(lines[first:last])
    parsing = "".join(lines[: next(index for index, line in enumerate(lines) if "Original: " in line)])
    renamed = (search.replace("/down_sample_", f"/stage{number}_") for number in itertools.count())
    return {
        "one build, with ever new layers": itertools.chain(lines[:first], renamed),
        "many builds": itertools.repeat("".join(["&&&& RUNNING TensorRT.trtexec # trtexec --onnx=a.onnx\n", *lines])),
        "a huge graph being parsed": (parsing.replace("/down_sample_", f"/stage{it}_") for it in itertools.count()),
        "one endless line": itertools.chain(lines, itertools.repeat("x" * 100_000)),
    }


def measure(command: list[str], output: Path) -> tuple[float, int]:
    began, peak = time.perf_counter(), 0
    with output.open("wb") as file, psutil.Popen(command, stdout=file) as process:
        while process.poll() is None:
            try:
                peak = max(peak, process.memory_info().rss)
            except psutil.NoSuchProcess:
                break
            time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - began, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200)
    size = parser.parse_args().megabytes * 10**6
    print("| log | builds | seconds | times the baseline | peak MB | target |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        log, output = Path(folder) / "build.log", Path(folder) / "output"
        for name, texts in shapes().items():
            with log.open("w", encoding="utf-8") as file:
                left = size
                for text in texts:
                    if (left := left - file.write(text)) <= 0:
                        break
            baseline, _ = measure([sys.executable, "-c", BASELINE, str(log)], output)
            seconds, peak = measure([sys.executable, "-m", "buildprof", "log", str(log), "--json"], output)
            builds = len(json.loads(output.read_bytes())["builds"])
            met = seconds <= MOST_SECONDS_PER_200_MB * size / 200e6 and peak <= MOST_BYTES
            figures = f"{builds} | {seconds:.1f} | {seconds / baseline:.1f} | {peak / 1e6:.0f}"
            print(f"| {name} | {figures} | {'met' if met else 'missed'} |", flush=True)


if __name__ == "__main__":
    main()
