"""report.json. Users script against it: add keys freely, and keep those that are here."""

from __future__ import annotations

from typing import Any

import msgspec

from buildprof.schema.run import Run, TrialRecord

from .phrases import basis_of, forecast_data
from .summary import Summary, by_importance, check_of

SCHEMA = 1
_LAYERS_PER_TRIAL = 50


def as_json_data(data: dict[str, Any]) -> dict[str, Any]:
    """With only the types that a reader of the JSON would get."""
    return dict(msgspec.json.decode(msgspec.json.encode(data)))


def report_data(run: Run, summary: Summary) -> dict[str, Any]:
    start = run.start
    data = {
        "schema": SCHEMA,
        "command": start.command,
        "outcome": run.outcome,
        "summary": summary.headline,
        "buildprof": start.buildprof,
        "started": start.started,
        "seconds": run.seconds,
        "wait_seconds": round(run.waited, 3) if run.delivery else None,
        "budget_seconds": start.budget,
        "deadline_seconds": start.deadline,
        "jobs": start.jobs,
        "model": start.model,
        "builder": start.builder,
        "settings": start.settings,
        "profiles": start.profiles,
        "preparation": [_fields(step) for step in run.preparation],
        "trials": [_trial(trial) for _, trial in sorted(run.trials.items())],
        "skipped": [_fields(step) for step in run.skipped],
        "result": run.delivery and msgspec.structs.replace(run.delivery, check=check_of(run.delivery)),
        "checks": run.checks,
        "bottleneck": run.bottleneck,
        "findings": by_importance(run.findings),
    }
    return as_json_data(data)


def _fields(event: msgspec.Struct) -> dict[str, Any]:
    return {name: value for name, value in msgspec.structs.asdict(event).items() if name != "at"}


def _trial(trial: TrialRecord) -> dict[str, Any]:
    start, result = trial.start, trial.result
    return {
        "number": start.number,
        "label": start.label,
        "role": start.role,
        "status": result.status,
        "seconds": result.seconds,
        "basis": basis_of(result),
        "started_at": start.at,
        "cold_seconds": result.cold_seconds,
        "cached": result.cached,
        "limit_seconds": start.limit,
        "nodes": start.nodes,
        "settings": start.settings,
        "peak_memory_bytes": result.peak_memory or None,
        "error": result.error or None,
        "phases": result.timeline.phases,
        "work": result.timeline.work,
        "layers": result.timeline.layers[:_LAYERS_PER_TRIAL],
        "timing_cache": result.timeline.cache,
        "silences": result.timeline.silences,
        "forecast": forecast_data(result.timeline.forecast),
    }
