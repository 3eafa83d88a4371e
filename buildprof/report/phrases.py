"""Words for parts of a record, shared by every kind of report."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from buildprof.schema.engine_checks import EngineCheck
from buildprof.schema.events import Delivery
from buildprof.schema.run import Run, TrialRecord
from buildprof.schema.settings import describe
from buildprof.schema.timeline import CacheUse, Forecast, LayerTime, Phase
from buildprof.schema.trials import NOISE, TrialResult
from buildprof.util.child_process import killed_from_outside
from buildprof.util.units import Basis, counted, figure, format_bytes, shortened

STATUS_WORDS = {
    "built": "built",
    "timeout": "timed out",
    "out_of_memory": "out of memory",
    "failed": "failed",
    "crashed": "crashed",
    "stopped": "stopped",
}
CHECK_WORDS = {
    "matches": "match",
    "differs": "differ",
    "failed": "failed to run",
    "not_compared": "not compared",
    "not_run": "not run",
}
_SET_FOR_EACH_PIECE = ("input_formats", "output_formats", "preview_features", "refit")  # report.json has them
_LONGEST_CHANGE = 160
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROL_CODES.sub(" ", text)


def basis_of(timed: TrialResult | LayerTime | Phase) -> Basis:
    cut_short = timed.cut_short if isinstance(timed, TrialResult) else not timed.finished
    return "lower_bound" if cut_short else "measured"


def forecast_of(result: TrialResult) -> Forecast | None:
    """Unless time ran out inside a ForeignNode: nothing tells how long one of those will take."""
    compiling = any(layer.work == "compiler" and not layer.finished for layer in result.timeline.layers)
    return None if compiling and not result.stopped_by_forecast else result.timeline.forecast


def forecast_data(forecast: Forecast | None) -> dict[str, Any] | None:
    if forecast is None:
        return None
    return {**dataclasses.asdict(forecast), "low": forecast.at_least, "high": round(forecast.at_most, 1)}


def cold_range(delivery: Delivery) -> tuple[float, float]:
    """Of a build that had a warm timing cache, with an empty one."""
    cold = delivery.cold_seconds or delivery.build_seconds
    return delivery.build_seconds + (cold - delivery.build_seconds) / 2, 1.5 * cold


def status_of(run: Run, result: TrialResult) -> str:
    if run.start.command == "log":
        return "unfinished" if result.status == "stopped" else STATUS_WORDS[result.status]
    trial = run.trials.get(result.number)
    return ending_of(result, trial.start.limit if trial else None)


def ending_of(result: TrialResult, limit: float | None) -> str:
    """A build that went on past its limit did not time out: it was stopped later."""
    if killed_from_outside(result.error):
        return "killed from outside"
    went_on = result.status == "timeout" and limit is not None and result.seconds > NOISE * limit
    return STATUS_WORDS["stopped" if went_on else result.status]


def time_of(result: TrialResult) -> str:
    """Empty where there is none, as in a log with no timestamps."""
    return figure(result.seconds, basis_of(result)) if result.seconds else ""


def settings_change_of(run: Run, trial: TrialRecord) -> str:
    changes = trial.start.settings.changes_from(run.start.settings)
    for_its_place = _SET_FOR_EACH_PIECE if trial.start.role in ("piece", "refit") else ()
    changes = {name: it for name, it in changes.items() if name not in for_its_place}
    rules, kept = changes.get("layer_precisions", ()), ""
    if rules and all(precision == "fp32" and selector != "*" for selector, precision in rules):
        kept = f"{counted(len(rules), 'layer')} in FP32"  # their names would fill the row
        for name in ("layer_precisions", "layer_output_types", "precision_constraints"):
            changes.pop(name, None)
    return shortened(", ".join(filter(None, (describe(changes), kept))), _LONGEST_CHANGE)


def change_of(run: Run, trial: TrialRecord) -> str:
    """How a trial differs from the build that the user asked for."""
    nodes = trial.start.nodes
    resized = counted(nodes, "node") if nodes and nodes != run.start.model.nodes else ""
    return ", ".join(filter(None, (settings_change_of(run, trial), "" if resized in trial.start.label else resized)))


def format_latency(milliseconds: float) -> str:
    return f"{milliseconds:,.0f} ms" if milliseconds >= 100 else f"{milliseconds:.3g} ms"


def describe_error(check: EngineCheck) -> str:
    if check.error is None:
        return ""
    return f"error {check.error:.2g}" + (f", tolerance {check.tolerance:.2g}" if check.tolerance else "")


def describe_check(check: EngineCheck) -> str:
    note = f" {check.note}" if check.note else ""
    if check.status == "not_run":
        return check.note or "Not run."
    if check.status == "failed":
        return f"It failed to run.{note}"
    memory = f", with {format_bytes(check.gpu_memory_bytes)} of GPU memory" if check.gpu_memory_bytes else ""
    speed = f"It runs in {format_latency(check.latency_ms)}{memory}. " if check.latency_ms else ""
    if check.status == "matches":
        error = f" ({describe_error(check)})" if check.error is not None else ""
        return f"{speed}Its outputs match the model's{error}.{note}"
    unexplained = "Its outputs differ from the model's." if check.wrong else "Its outputs were not compared."
    return speed + (check.note or unexplained)


def describe_cache(cache: CacheUse) -> str:
    counts = {"entries loaded": cache.loaded, "hits": cache.hits, "entries added": cache.added}
    parts = [f"{count:,} {words}" for words, count in counts.items() if count]
    rejected = ["rejected by the builder"] if cache.rejected else []
    return ", ".join(rejected + parts + cached_kernels(cache))


def cached_kernels(cache: CacheUse) -> list[str]:
    sizes = {"loaded": cache.kernel_bytes_loaded, "saved": cache.kernel_bytes_saved}
    return [f"{format_bytes(size)} of compiled kernels {words}" for words, size in sizes.items() if size]


def cache_use_of(run: Run) -> str:
    """Over all of a run's builds."""
    caches = [trial.result.timeline.cache for trial in run.trials.values()]
    warm = sum(it.warm for it in caches)
    total = CacheUse(
        rejected=any(it.rejected for it in caches),
        hits=sum(it.hits or 0 for it in caches),
        added=sum(it.added or 0 for it in caches),
        kernel_bytes_saved=max((it.kernel_bytes_saved or 0 for it in caches), default=0),
    )
    warmth = f"warm in {warm} of {counted(len(caches), 'build')}" if warm else ""
    return ", ".join(filter(None, (warmth, describe_cache(total))))
