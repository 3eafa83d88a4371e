"""Comparing the build times of two runs or logs."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from buildprof.report.comparison import Side, comparison_data
from buildprof.store.run_folder import RunFolder
from buildprof.util.errors import InputError
from buildprof.util.files import StrPath

from .log.entry import run_from_log
from .report import open_run

_FILES_OF_A_RUN = ("report.json", "report.html", "report.md", "recipe.json")


def compare(a: StrPath, b: StrPath, *, fail_over: str | float | None = None) -> dict[str, Any]:
    """What `buildprof compare --json` prints. Each of `a` and `b` is a run folder or a build log."""
    limit = None if fail_over is None else _ratio(fail_over)
    before, after = _side(Path(a)), _side(Path(b))
    if limit is not None:
        _check_can_guard(before, after, limit)
    return comparison_data(before, after, limit)


def _ratio(value: str | float) -> float:
    try:
        ratio = float(str(value).strip().lower().removesuffix("x"))
    except ValueError:
        ratio = math.nan
    if not 0 < ratio < math.inf:
        raise InputError(f"--fail-over: '{value}' is not a ratio above zero. To allow B 20% more time, write 1.2.")
    return ratio


def _side(path: Path) -> Side:
    if not path.exists() and path != Path("-"):
        raise InputError(f"{path} does not exist. Name a run's folder, or a build log.")
    if path.is_dir() or path.name in (*_FILES_OF_A_RUN, RunFolder(path).events.name):
        run = open_run(RunFolder(path if path.is_dir() else path.parent))
    else:
        run = run_from_log(path)
    return Side(str(path), run.without_secrets())


def _check_can_guard(a: Side, b: Side, limit: float) -> None:
    """A guard that cannot tell must not pass. A B with no engine is not in doubt: it fails."""
    for side in (a, b):
        if side.built and side.seconds is None:
            raise InputError(f"{side.name} does not say how long its build took. Give a log with timestamps.")
    if b.built and not a.built and (a.seconds is None or (b.seconds or 0) > limit * a.seconds):
        raise InputError(f"{a.name} has no finished build to hold {b.name} against. Give another baseline.")
