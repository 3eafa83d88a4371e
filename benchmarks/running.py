"""Running buildprof as a user would, and timing it from outside."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Run:
    folder: Path
    seconds: float | None = None  # from outside
    status: int | None = None

    def __post_init__(self):
        self.report = json.loads((self.folder / "report.json").read_text(encoding="utf-8"))
        lines = (self.folder / "events.jsonl").read_text(encoding="utf-8").splitlines()
        self.events = list(map(json.loads, lines))

    @property
    def build_seconds(self):
        return self.report["result"]["build_seconds"] if self.report["result"] else float("nan")

    def _times_of(self, event):
        """Seconds from launch to each such event that the search itself made."""
        return [
            it["at"] for it in self.events if it["event"] == event and not it.get("bottleneck", {}).get("reproducer")
        ]

    def first_time_of(self, event):
        return min(self._times_of(event), default=None)

    def time_of(self, event):
        return max(self._times_of(event), default=None)


def run(out, *words):
    began = time.monotonic()
    command = [sys.executable, "-m", "buildprof", *words, "--out", out, "--overwrite", "--json"]
    with tempfile.TemporaryDirectory() as cache:  # or a model would get the plan and verdict of an earlier one
        env = os.environ | {"BUILDPROF_CACHE": cache}
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env)
    seconds = time.monotonic() - began
    if done.returncode not in (0, 1) or not done.stdout:
        raise RuntimeError(done.stderr[-3000:])
    return Run(out, seconds, done.returncode)


def diagnose(model, out, *flags):
    return run(out, "diagnose", model, *flags)


def from_hub(repository, name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, name)


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    row(*cells)
    print("|" + "---|" * len(cells))
