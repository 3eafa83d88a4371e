"""Follows a build's log, entry by entry, and charges each interval to a phase, a kind of work and a layer."""

from __future__ import annotations

import collections
from dataclasses import dataclass

from buildprof.records.timeline import CacheUse, LayerTime, Timeline, Work
from buildprof.worker.timing_cache import CACHE_REJECTED

from . import grammar
from .phases import PhaseStack

BUILDING = "Building engine"
COMPILING = "Compiling a ForeignNode"
_ERRORS_KEPT = 10
# For a builder with no progress monitor: the phases that a line opens, outermost first.
_PHASES_FROM_LINES = {
    "graph_built": ("Optimizing graph",),
    "profile": ("Timing tactics", "Timing graph nodes"),
    "tactics_done": ("Generating the engine",),
    "engine_done": ("Serializing",),
}


@dataclass
class _Layer:
    work: Work
    seconds: float = 0.0
    blocks: int = 0


class Tracker:
    def __init__(self) -> None:
        self.now = 0.0
        self.done = False  # the engine exists, and what follows is not build time
        self.layer = ""  # the one being timed or compiled
        self._phases = PhaseStack()
        self._monitored = False
        self._stage: Work = "parsing"
        self._work: dict[Work, float] = collections.defaultdict(float)
        self._layers: dict[str, _Layer] = {}
        # Kernels are generated before the line that names their layer, so that time waits here for the name.
        self._lead_in: float | None = None
        self._uncompiled: dict[str, None] = {}  # TensorRT-RTX names its ForeignNodes first, and compiles them later
        self._cache: dict[str, int] = {}
        self._cache_rejected = False
        self._errors: list[str] = []

    @property
    def phase(self) -> str:
        return self._phases.current

    def feed(self, at: float, severity: str, message: str) -> None:
        if at > self.now and not self.done:
            self._charge(at - self.now)
            self.now = at
        if severity == "P":
            self._on_phase(*message.partition(" ")[::2])
        elif severity in "FEW":
            if CACHE_REJECTED in message:
                self._cache_rejected = True
            elif severity != "W" and len(self._errors) < _ERRORS_KEPT:
                self._errors.append(message[:1000])
        elif match := grammar.LINE.match(message):
            assert match.lastgroup
            self._on_line(match.lastgroup, match[match.lastgroup])
        elif self.layer and grammar.RUNNER_DONE in message:
            self._uncompiled.pop(self.layer, None)
            self.layer = ""
        elif grammar.CACHE_HIT in message:
            self._cache["cache_hits"] = self._cache.get("cache_hits", 0) + 1

    def _charge(self, seconds: float) -> None:
        if self.layer:
            layer = self._layers[self.layer]
            layer.seconds += seconds
            self._work[layer.work] += seconds
        elif self._lead_in is not None:
            self._lead_in += seconds
        else:
            self._work[self._stage] += seconds

    def _on_phase(self, action: str, name: str) -> None:
        if action == "done":
            self.done = True
        elif action == "finish":
            self._phases.finish(name, self.now)
            if name == BUILDING:
                self._leave_layer()
        elif name == BUILDING and self.phase != BUILDING:
            self._stage = "graph"
            self._phases.start(name, self.now)
        else:
            self._monitored |= bool(self.phase)
            self._phases.start(name, self.now)

    def _on_line(self, kind: str, text: str) -> None:
        if kind.startswith("cache_"):
            self._cache.setdefault(kind, int(text))
        elif kind == "runner":
            self._enter_layer(*grammar.split_runner(text))
            if grammar.is_foreign(self.layer):
                self._uncompiled[self.layer] = None
        elif kind in ("costs", "formats", "reformats", "chosen"):
            self.layer, self._lead_in = "", self._lead_in or 0.0
        elif kind == "compiling" and not self.layer and self._uncompiled and self._stage == "other":
            name = next(iter(self._uncompiled))
            del self._uncompiled[name]
            self.layer = name
            self._phases.start(COMPILING, self.now)
        elif kind == "compiled" and self.phase == COMPILING:
            self._phases.finish(COMPILING, self.now)
            self.layer = ""
        elif kind in ("profile", "tactics_done", "engine_done"):
            self._leave_layer()
            self._stage = "other_tactics" if kind == "profile" else "other"
        if not self._monitored:
            self._infer_phase(kind)

    def _infer_phase(self, kind: str) -> None:
        if kind == "reformats" and self.phase == "Timing graph nodes":
            self._phases.finish(self.phase, self.now)
            self._phases.start("Timing tensor reformats", self.now)
        elif kind in _PHASES_FROM_LINES:
            if not self.phase:
                self._phases.start(BUILDING, self.now)
            self._phases.finish_below(1, self.now)
            for name in _PHASES_FROM_LINES[kind]:
                self._phases.start(name, self.now)
            if kind == "graph_built":
                self._stage = "graph"

    def _enter_layer(self, name: str, runner_kind: str) -> None:
        layer = self._layers.setdefault(name, _Layer(grammar.work_of(name, runner_kind)))
        layer.blocks += 1
        self.layer = name
        self._charge(self._lead_in or 0.0)
        self._lead_in = 0.0

    def _leave_layer(self) -> None:
        lead_in, self._lead_in, self.layer = self._lead_in, None, ""
        self._charge(lead_in or 0.0)

    def timeline(self, end: float | None = None) -> Timeline:
        """The build so far. A build that was cut short at `end` spent its last silence on what it was doing."""
        silence = 0.0 if end is None or self.done else max(0.0, end - self.now)
        work: dict[Work, float] = dict(self._work)
        doing = self._layers[self.layer].work if self.layer else self._stage
        work[doing] = work.get(doing, 0.0) + silence + (self._lead_in or 0.0)
        layers = [
            LayerTime(
                name, it.work, round(it.seconds + silence * (name == self.layer), 3), it.blocks, name != self.layer
            )
            for name, it in self._layers.items()
        ]
        return Timeline(
            phases=self._phases.phases(self.now + silence),
            layers=tuple(sorted(layers, key=lambda layer: -layer.seconds)),
            work={kind: round(seconds, 3) for kind, seconds in work.items() if seconds},
            cache=self._cache_use(),
            errors=tuple(self._errors),
        )

    def _cache_use(self) -> CacheUse:
        loaded, saved = self._cache.get("cache_loaded"), self._cache.get("cache_saved")
        kept = 0 if self._cache_rejected else loaded or 0
        added = None if saved is None else max(0, saved - kept)
        return CacheUse(loaded, self._cache_rejected, self._cache.get("cache_hits"), added)
