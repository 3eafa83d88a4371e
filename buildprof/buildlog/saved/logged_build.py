"""What the lines so far say of a build in a saved log: its time, and as much of a timeline as they can show."""

from __future__ import annotations

from msgspec.structs import replace

from buildprof.schema.logs import LoggedBuild, ProviderSession, Stated
from buildprof.schema.trials import Status

from ..tracker import BUILDING, PARSING, Tracker
from .clock import Clock
from .statements import take_provider_options

_LAYERS_KEPT = 2000
_CLOCK_NOISE = 2
_STARTS = ("launched", "builder", "parsing", "graph")
_SIGNS_OF_AN_ENGINE = ("generated", "measured", "total", "reported", "stored", "in_use")


class BuildState:
    """What is known of one build. `OpenBuild` brings it up to date with each line."""

    def __init__(self, session: ProviderSession) -> None:
        self.session = session
        self.stated = Stated()
        self.tracker = Tracker(stage="other")
        self.clock = Clock()
        self.seen: set[str] = set()  # milestones
        self.finished = False
        self.closed = False  # nothing more can belong to the build itself
        self.ending: Status | None = None  # how it ended, if badly
        self._in_error = False  # the builder logged an error, and has not gone on since
        self.span = 0.0  # by the log's clock, once it has ended
        self.during_inference = session.ready

    @property
    def ended(self) -> bool:
        return self.finished or self.closed

    @property
    def _has_engine(self) -> bool:
        return self.finished and not self.seen.isdisjoint(_SIGNS_OF_AN_ENGINE)

    @property
    def status(self) -> Status:
        erred = self._in_error and not self._has_engine
        status: Status = self.ending or ("failed" if erred else "built" if self.finished else "stopped")
        short = status in ("failed", "crashed") and self.stated.signs.keys() & {"gpu_memory", "host_memory"}
        return "out_of_memory" if short else status


def logged_build(build: BuildState, elapsed: float, silence: float) -> LoggedBuild:
    """As it stood `elapsed` seconds into its log, and then `silence` seconds without a line."""
    tracker, stated, status = build.tracker, build.stated, build.status
    finished = status == "built"
    if status != "stopped" or build.closed:  # it is not running
        silence = 0.0
    span = round(build.span if finished or build.closed else elapsed + silence, 3)
    if finished:
        tracker.finish_phase(PARSING)
        tracker.finish_phase(BUILDING)
    timeline = tracker.timeline(None if finished else tracker.now + silence)
    layers = timeline.layers[:_LAYERS_KEPT]
    timeline = replace(timeline, layers=layers, errors=tuple(stated.errors))
    if not (tracker.verbose and build.clock.stamped):  # then the log cannot tell one kind of work from another
        timeline = replace(timeline, work={}, forecast=None)
    if not tracker.verbose:
        timeline = replace(timeline, phases=tuple(phase for phase in timeline.phases if phase.depth < 2))
    if not build.clock.stamped:
        timeline = replace(timeline, phases=(), stretches=(), silences=())
    take_provider_options(stated, build.session.options)
    op_types, progress = tracker.network.op_types, tracker.progress
    layers_done = None
    if progress and progress.layers and not finished:
        layers_done = min(progress.layers_done, progress.layers), progress.layers
    seconds, partial = _seconds(build, span)
    return LoggedBuild(
        stated,
        status,
        seconds,
        stamped=build.clock.stamped,
        verbose=tracker.verbose,
        timeline=timeline,
        op_types={node: op_types[node] for layer in layers for node in layer.nodes if node in op_types},
        phase="" if finished else tracker.phase,
        stuck_in=None if finished else tracker.searching or tracker.layer or None,
        layers_done=layers_done,
        partial=partial,
        known_stopped=build.ending == "stopped",
        library_seconds=round(tracker.library_seconds, 3),
        session=build.session if stated.tool == "onnxruntime" else None,
        during_inference=build.during_inference,
    )


def _seconds(build: BuildState, span: float) -> tuple[float | None, bool]:
    """The build's time, and whether that is only a lower bound, because the log starts in the middle."""
    stated = build.stated
    if stated.total_seconds is not None:
        return stated.total_seconds, False
    parts = (sum(stated.generation_seconds), stated.selection_seconds, stated.calibration_seconds)
    least = round(max(*parts, build.tracker.now), 3)
    if least > span + _CLOCK_NOISE or (least and not build.clock.stamped):
        return least, True
    return span if build.clock.stamped else None, build.seen.isdisjoint(_STARTS)
