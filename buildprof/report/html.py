"""report.html: one file that needs no network."""

from __future__ import annotations

from dataclasses import dataclass

import jinja2
from markupsafe import Markup

from buildprof.records.findings import Suspect
from buildprof.records.run import Run, TrialRecord
from buildprof.records.settings import Settings, describe
from buildprof.records.timeline import WORK_NAMES, CacheUse, Timeline
from buildprof.records.units import counted, figure, format_bytes, format_seconds

from . import charts
from .charts import Bar
from .summary import STATUS_WORDS, Summary, basis_of, by_importance

_MOST_BARS = 15
_MOST_TRIAL_BARS = 30
_LEAST_SHARE_SHOWN = 0.004
_STATUS_COLOURS = {"built": charts.GREEN, "timeout": charts.ORANGE, "stopped": charts.GREY}


@dataclass(frozen=True)
class _Profile:
    """One trial, looked at closely."""

    trial: TrialRecord
    phases: Markup | None
    layers: Markup | None
    work: list[tuple[str, float]]


def render_html(run: Run, summary: Summary) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("buildprof.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(seconds=format_seconds, bytes=format_bytes, counted=counted, cache=_describe_cache)
    environment.globals.update(figure=figure, basis_of=basis_of, status_words=STATUS_WORDS)
    trials = [trial for _, trial in sorted(run.trials.items())]
    ops = [Bar(f"{op.op_type} \u00d7{op.count}", op.seconds, op.basis) for op in run.bottleneck.ops[:_MOST_BARS]]
    return environment.get_template("report.html").render(
        run=run,
        start=run.start,
        summary=summary,
        findings=by_importance(run.findings),
        trials=trials,
        changes={it.start.number: describe(it.start.settings.changes_from(run.start.settings)) for it in trials},
        settings=describe(run.start.settings.changes_from(Settings())),
        trials_chart=_trials_chart(trials),
        ops_chart=_chart(ops, "seconds"),
        growth_charts=[(region, _growth_chart(region)) for region in run.bottleneck.regions],
        profiles=[_profile(trial) for trial in _worth_a_close_look(run)],
    )


def _chart(bars: list[Bar], axis: str) -> Markup | None:
    return Markup(charts.bar_chart(bars, axis)) if bars else None  # matplotlib escapes the text that it writes


def _growth_chart(region: Suspect) -> Markup | None:
    return _chart([Bar(counted(it.nodes, "node"), it.seconds, it.basis) for it in region.curve], "seconds")


def _trials_chart(trials: list[TrialRecord]) -> Markup | None:
    longest = sorted(trials, key=lambda it: (it.start.role == "probe", -it.result.seconds))[:_MOST_TRIAL_BARS]
    bars = [
        Bar(
            f"{trial.start.number}. {trial.start.label}",
            trial.result.seconds,
            basis_of(trial.result),
            trial.start.at,
            _STATUS_COLOURS.get(trial.result.status, charts.RED),
            STATUS_WORDS[trial.result.status],
            trial.start.limit if trial.start.role != "probe" else None,
        )
        for trial in sorted(longest, key=lambda trial: trial.start.number)
    ]
    return _chart(bars, "seconds into the run")


def _worth_a_close_look(run: Run) -> list[TrialRecord]:
    """The build that the verdict explains, and the slowest of those that were delivered."""
    numbers = [run.bottleneck.trial or min(run.trials, default=0)]
    if run.delivery:
        numbers.append(max(run.delivery.pieces, key=lambda piece: piece.seconds).trial)
    return [run.trials[number] for number in dict.fromkeys(numbers) if number in run.trials]


def _profile(trial: TrialRecord) -> _Profile:
    timeline = trial.result.timeline
    least = _LEAST_SHARE_SHOWN * trial.result.seconds
    layers = [
        Bar(
            layer.name,
            layer.seconds,
            "measured" if layer.finished else "lower_bound",
            note=f"\u00d7{layer.blocks}" * (layer.blocks > 1),
        )
        for layer in timeline.layers[:_MOST_BARS]
        if layer.seconds >= least
    ]
    work = [(WORK_NAMES[kind], seconds) for kind, seconds in timeline.work.items() if seconds >= least]
    return _Profile(
        trial,
        _chart(_phase_bars(timeline, least), "seconds into the build"),
        _chart(layers, "seconds"),
        sorted(work, key=lambda item: -item[1]),
    )


def _phase_bars(timeline: Timeline, least: float) -> list[Bar]:
    return [
        Bar(
            "\u00a0" * 3 * phase.depth + phase.name,
            phase.seconds,
            "measured" if phase.finished else "lower_bound",
            phase.start,
        )
        for phase in timeline.phases
        if phase.seconds >= least or phase.depth == 0
    ][:_MOST_TRIAL_BARS]


def _describe_cache(cache: CacheUse) -> str:
    counts = {"entries loaded": cache.loaded, "hits": cache.hits, "entries added": cache.added}
    parts = [f"{words}: {count:,}" for words, count in counts.items() if count is not None]
    return ", ".join(["rejected by the builder"] * cache.rejected + parts)
