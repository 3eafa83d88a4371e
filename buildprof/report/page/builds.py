"""A close look at the builds that matter: kinds of work, a flame chart, memory and layers."""

from __future__ import annotations

import heapq
from dataclasses import dataclass

from buildprof.schema.run import Run, TrialRecord
from buildprof.schema.timeline import Stretch, Timeline
from buildprof.util.units import Basis

from ..phrases import basis_of

_MOST_BUILDS = 6
# The first build is the one that the verdict explains, and gets more room.
_MOST_BOXES, _MOST_BOXES_LATER = 200, 60
_MOST_LAYERS, _MOST_LAYERS_LATER = 500, 60
_LEAST_SHARE_OF_WORK = 0.005


@dataclass(frozen=True)
class Box:
    name: str
    start: float
    seconds: float
    kind: str  # `phase`, `silence`, or a kind of work
    basis: Basis


Lane = tuple[str, list[Box]]  # with its title


@dataclass(frozen=True)
class MemoryLine:
    name: str
    peak: int
    points: str  # seconds across; down, from 0 at the highest peak of any line to 100


class BuildDetails:
    def __init__(self, trial: TrialRecord, *, first: bool) -> None:
        timeline = trial.result.timeline
        self.trial = trial
        self.lanes = _lanes(trial, _MOST_BOXES if first else _MOST_BOXES_LATER)
        self.seconds = max((box.start + box.seconds for _, boxes in self.lanes for box in boxes), default=0.0)
        self.memory = _memory(timeline, self.seconds)
        work = sorted(timeline.work.items(), key=lambda it: -it[1])
        self.work = [(kind, spent) for kind, spent in work if timeline.share(kind) >= _LEAST_SHARE_OF_WORK]
        most = _MOST_LAYERS if first else _MOST_LAYERS_LATER
        # A log may have no times.
        self.layers = heapq.nlargest(most, timeline.layers, key=lambda it: (it.seconds, it.tactics))


def build_details(run: Run) -> list[BuildDetails]:
    """The build that the verdict explains, the slowest one delivered, and then the longest."""
    delivered = {piece.trial: piece.seconds for piece in run.delivery.pieces} if run.delivery else {}
    if any(it.start.role == "refit" for number, it in run.trials.items() if number in delivered):
        delivered = {}  # the builds to look into are those that the twins were made from
    slowest = max(delivered, key=delivered.__getitem__, default=None)
    roles = ("whole",) if delivered else ("whole", "piece")
    builds = [
        it
        for number, it in run.trials.items()
        if (it.start.role in roles or number in delivered) and _has_detail(it.result.timeline)
    ]
    builds.sort(key=lambda it: (it.start.role != "whole", -it.result.seconds))
    builds.sort(key=lambda it: (it.start.number != run.bottleneck.trial, it.start.number != slowest))
    return [BuildDetails(trial, first=index == 0) for index, trial in enumerate(builds[:_MOST_BUILDS])]


def _has_detail(timeline: Timeline) -> bool:
    return bool(timeline.layers) or any(phase.seconds for phase in timeline.phases)


def _lanes(trial: TrialRecord, most: int) -> list[Lane]:
    timeline = trial.result.timeline
    phases = heapq.nlargest(most, (it for it in timeline.phases if it.seconds), key=lambda it: it.seconds)
    lanes: list[Lane] = []
    for depth in sorted({it.depth for it in phases}):
        boxes = [Box(it.name, it.start, it.seconds, "phase", basis_of(it)) for it in phases if it.depth == depth]
        lanes.append(("" if lanes else "Phases", boxes))

    def box(name: str, kind: str, stretch: Stretch) -> Box:
        """What was going on when a build was cut short would have gone on."""
        is_last = stretch.start + stretch.seconds >= trial.result.seconds - 0.01
        return Box(name, stretch.start, stretch.seconds, kind, basis_of(trial.result) if is_last else "measured")

    lanes.append(("Layers", [box(it.name, it.work, it) for it in timeline.stretches]))
    lanes.append(("Silences", [box(f"Nothing logged: {it.name}", "silence", it) for it in timeline.silences]))
    return [(title, sorted(boxes, key=lambda it: it.start)) for title, boxes in lanes if boxes]


def _memory(timeline: Timeline, seconds: float) -> list[MemoryLine]:
    samples = timeline.memory
    series = {
        "host": [(it.at, it.host_bytes) for it in samples if it.host_bytes],
        "GPU": [(it.at, it.gpu_bytes) for it in samples if it.gpu_bytes],
    }
    top = max((size for points in series.values() for _, size in points), default=0)
    lines = []
    for name, points in series.items():
        if len(points) > 1:  # each figure holds until the next
            ends = [*(at for at, _ in points[1:]), max(seconds, points[-1][0])]
            steps = ((at, end, 100 - 100 * size / top) for (at, size), end in zip(points, ends, strict=True))
            text = " ".join(f"{at:.3f},{down:.1f} {end:.3f},{down:.1f}" for at, end, down in steps)
            lines.append(MemoryLine(name, max(size for _, size in points), text))
    return lines
