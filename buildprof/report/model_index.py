"""report.json and report.html of a run of several models: which took the time, with a link to each one's report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from buildprof.util.secrets import masked
from buildprof.util.units import counted, format_seconds
from buildprof.version import __version__

from .phrases import printable

_FROM_BEST_TO_WORST = ("built", "over_budget", "failed", "interrupted")


class ModelEnding(NamedTuple):
    name: str
    model: Path
    report: dict[str, Any] | None
    error: str | None = None  # with neither this nor a report, it was interrupted
    has_a_page: bool = True


def index_data(name: str, endings: Sequence[ModelEnding], left: Mapping[Path, str], seconds: float) -> dict[str, Any]:
    models = sorted(map(_entry, endings), key=lambda it: -it["builder_seconds"])
    built, total = sum(it["outcome"] == "built" for it in models), sum(it["builder_seconds"] for it in models)
    summary = f"Built {built} of {counted(len(models), 'model')} in {format_seconds(seconds)}."
    if len(models) > 1 and total:
        summary += f" {models[0]['name']} took {models[0]['builder_seconds'] / total:.0%} of the builder's time."
    data = {
        "schema": 1,
        "command": "diagnose",
        "buildprof": __version__,
        "name": name,
        "outcome": max((it["outcome"] for it in models), key=_FROM_BEST_TO_WORST.index),
        "summary": summary,
        "seconds": round(seconds, 3),
        "models": models,
        "left_out": [{"model": str(path), "reason": reason} for path, reason in left.items()],
    }
    return dict(masked(data))


def _entry(ending: ModelEnding) -> dict[str, Any]:
    report = ending.report or {}
    errors = [it["message"] for it in report.get("findings", ()) if it["severity"] == "error"]
    result = report.get("result") or {}
    pieces = result.get("pieces", ())
    summary = report["summary"] if report else ending.error or "Not finished."
    return {
        "name": ending.name,
        "folder": ending.name,
        "model": str(ending.model),
        "outcome": report.get("outcome") or ("interrupted" if ending.error is None else "failed"),
        "summary": f"{summary} {errors[0]}" if errors and not pieces else summary,
        "error": ending.error,
        "builder_seconds": round(sum(it["seconds"] for it in report.get("trials", ())), 3),
        "engines": [f"{ending.name}/{it['engine']}" for it in pieces],
        "check": (result.get("check") or {}).get("note"),
        "report": f"{ending.name}/report.html" if ending.has_a_page and ending.error is None else None,
    }


def index_html(data: dict[str, Any]) -> str:
    loader = jinja2.PackageLoader("buildprof.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(seconds=format_seconds)
    total = sum(it["builder_seconds"] for it in data["models"]) or 1
    return printable(environment.get_template("models.html").render(data, total=total))
