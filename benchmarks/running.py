"""Running buildprof as a user would, and timing it from outside."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass


@dataclass
class Diagnosis:
    seconds: float
    status: int
    report: dict
    events: list

    def time_of(self, event):
        """Seconds from launch to the last such event that the search itself made, or None."""
        times = [
            it["at"] for it in self.events if it["event"] == event and not it.get("bottleneck", {}).get("reproducer")
        ]
        return times[-1] if times else None


def diagnose(model, out, *flags):
    began = time.monotonic()
    command = [sys.executable, "-m", "buildprof", "diagnose", model, "--out", out, "--overwrite", "--json", *flags]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    seconds = time.monotonic() - began
    if done.returncode not in (0, 1) or not done.stdout:
        raise RuntimeError(done.stderr[-3000:])
    events = [json.loads(line) for line in (out / "events.jsonl").read_text(encoding="utf-8").splitlines()]
    return Diagnosis(seconds, done.returncode, json.loads(done.stdout), events)


def from_hub(repository, name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, name)


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    row(*cells)
    print("|" + "---|" * len(cells))
