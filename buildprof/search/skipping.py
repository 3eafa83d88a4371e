"""Reasons not to spend a budget on a step."""

from __future__ import annotations

from buildprof.records.settings import Settings
from buildprof.records.timeline import WORK_NAMES, Timeline
from buildprof.records.trials import BuilderInfo

from .strategy import REACHED_WORK, Step

_LEAST_SHARE_WORTH_REACHING = 0.15


def cannot_apply(step: Step, builder: BuilderInfo, settings: Settings, max_pieces: int, *, first: bool) -> str | None:
    """What rules a step out before anything is built. The first step is a baseline, so it need change nothing."""
    if builder.kind not in step.builders:
        rtx = builder.kind == "rtx"
        return "TensorRT-RTX times no tactics, so this changes nothing" if rtx else "it is for TensorRT-RTX only"
    if step.action == "split":
        return "--max-pieces 1 forbids splits" if max_pieces == 1 else None
    if step.concedes == "precision" and not step.changes(settings, builder):
        return "only one precision is in use"
    if step.set and not first and not step.changes(settings, builder):
        lacking = [name.replace("_", " ") for name in step.set if name in builder.lacks]
        return f"this builder has no setting for {' or '.join(lacking)}" if lacking else "your settings already do this"
    return None


def cannot_reach(step: Step, timeline: Timeline) -> str | None:
    reached = {work for reach in step.reaches for work in REACHED_WORK[reach]}
    if not reached or not timeline.work or timeline.share(*reached) >= _LEAST_SHARE_WORTH_REACHING:
        return None
    main = timeline.main_work
    return f"{timeline.share(main):.0%} of the time went into {WORK_NAMES[main]}, which this does not reach"
