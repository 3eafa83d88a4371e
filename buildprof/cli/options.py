"""Flags that several commands share, and how a run's end is printed."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Annotated, Any

import typer
from typer import Option

from buildprof.api.result import Result
from buildprof.util.secrets import masked

Memory = Annotated[
    str | None, Option(metavar="SIZE", help="Host memory for each build, such as 16G. [default: what is free]")
]
BuilderPython = Annotated[Path | None, Option(metavar="FILE", help="The Python that has TensorRT, if not this one.")]
Target = Annotated[
    str | None, Option(metavar="GPUS", help="What RTX builds for: sm86,sm89. [default: this GPU, or sm89]")
]
Device = Annotated[int | None, Option(metavar="N", help="The GPU to build on.")]
TimingCache = Annotated[
    Path | None, Option(metavar="FILE", help="A timing cache, in place of the one that runs share.")
]
Cold = Annotated[bool, Option("--cold", help="Ignore the cache of compiled blocks, plans and timings.")]
Inputs = Annotated[
    Path | None, Option(metavar="FILE", help="Inputs for checks: .npz, .npy or Polygraphy's JSON. [default: made up]")
]
Tolerance = Annotated[
    float | None, Option(metavar="X", help="The relative output error to accept. [default: by precision]")
]
Plugins = Annotated[list[Path] | None, Option("--plugin", metavar="FILE", help="A plugin library to load. Repeatable.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run that the output folder holds.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show every probe, piece and skipped step.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on stdout.")]


def print_json(data: dict[str, Any]) -> None:
    print(json.dumps(masked(data), indent=1))


def _outlive_the_terminal() -> None:
    """A closed window or a dropped connection sends SIGHUP. One that a program sends still stops the run."""
    terminals = list(filter(os.isatty, range(3)))
    if sys.platform == "win32" or not terminals or not callable(stop := signal.getsignal(signal.SIGHUP)):
        return

    def hung_up(number: int, frame: FrameType | None) -> None:
        if all(map(os.isatty, terminals)):  # none has hung up
            stop(number, frame)

    signal.signal(signal.SIGHUP, hung_up)


def run_and_exit(job: Callable[[], Result], *, as_json: bool) -> None:
    """Progress goes to stderr. The verdict goes to stdout, unless that is kept for JSON."""
    _outlive_the_terminal()
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        result = job()
    if as_json:
        print_json(result.report)
    if any(it["error"] for it in result.report.get("models", ())):  # one of several models was refused
        raise typer.Exit(2)
    raise typer.Exit(0 if result.outcome == "built" else 1)
