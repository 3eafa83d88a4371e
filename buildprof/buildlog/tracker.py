"""Follows a build's log, entry by entry, and charges each interval to a phase, a kind of work and a layer."""

from __future__ import annotations

from buildprof.schema.timeline import CacheUse, Forecast, MemorySample, Timeline, Work
from buildprof.trt_worker.timing_cache import CACHE_REJECTED

from . import grammar
from .forecast import BuildProgress
from .highlights import LongestStretches, add_sample, stretch
from .network import ParsedNetwork
from .phases import PhaseStack
from .time_ledger import Ledger

PARSING = "Parsing the model"
BUILDING = "Building engine"
COMPILING = "Compiling a ForeignNode"
_LOADING = "Loading libraries"
_TIMING_LAYERS = "Timing graph nodes"
_TIMING_REFORMATS = "Timing tensor reformats"
_ERRORS_KEPT = 10
_SHORTEST_LOAD = 0.1
_SHORTEST_SILENCE = 3.0  # above the noise of a clock that counts whole seconds
_VERBOSE_LINES = ("node", "graph_built", "profile", "costs")
# For a builder with no progress monitor: the phases that a line opens, outermost first.
_PHASES_FROM_LINES = {
    "graph_built": ("Optimizing graph",),
    "profile": ("Timing tactics", _TIMING_LAYERS),
    "tactics_done": ("Generating the engine",),
    "engine_done": ("Serializing",),
}


class Tracker:
    def __init__(self, stage: Work = "parsing") -> None:
        self.now = 0.0
        self.done = False  # the engine exists, and what follows is not build time
        self.verbose = False
        self.searching = ""  # the layer whose turn it is, also between two of its timing blocks
        self.library_seconds = 0.0
        self.network = ParsedNetwork()
        self.progress: BuildProgress | None = None
        self._ledger = Ledger(stage)
        self._silences = LongestStretches(most=20, shortest=_SHORTEST_SILENCE)
        self._memory: list[MemorySample] = []
        self._phases = PhaseStack()
        self._monitored = False
        self._last_message = ""
        self._layer_count = 0
        self._copies = 0  # layers that are timed with the reformats
        self._uncompiled: dict[str, None] = {}  # TensorRT-RTX names its ForeignNodes first, and compiles them later
        self._untimed = ""
        self._cache: dict[str, int] = {}
        self._cache_rejected = False
        self._tuned: dict[str, None] = {}
        self._errors: list[str] = []
        self._profile_conflict = ""

    @property
    def phase(self) -> str:
        return self._phases.current

    @property
    def layer(self) -> str:
        """The one being timed or compiled."""
        return self._ledger.layer

    def feed(self, at: float, severity: str, message: str) -> None:
        ledger = self._ledger
        if at > self.now and not self.done:
            if at - self.now >= _SHORTEST_SILENCE:
                self._silences.add(ledger.layer or self._last_message, ledger.doing, self.now, at)
            ledger.charge(at - self.now, at)
            self.now = at
        self._last_message = message
        if self.network.node and severity == "V" and self.network.read(message):
            return
        if message.startswith(grammar.TACTIC):
            timed = not message.endswith(grammar.FIRST_TACTIC_TAKEN)
            if timed:
                ledger.tactic()
            if self.progress:
                self.progress.tactic(at, timed=timed)
        elif message.startswith(grammar.FORMATS):
            precision = grammar.precision_of(message)
            ledger.next_formats(precision)
            if self.progress:
                self.progress.next_combination(precision, self.now)
        elif message.startswith(grammar.RUNNER):
            self._on_runner(*grammar.timed_layer(message))
        elif message.startswith(grammar.CHOSEN):
            ledger.await_layer()
        elif severity == "P":
            self._on_phase(message)
        elif severity in "FEW":
            if CACHE_REJECTED in message:
                self._cache_rejected = True
            elif severity == "W" and grammar.PROFILE_CONFLICT in message:
                self._profile_conflict = self._profile_conflict or message[:1000]
            elif severity != "W" and len(self._errors) < _ERRORS_KEPT:
                self._errors.append(message[:1000])
        elif match := grammar.LINE.match(message):
            self._on_line(match.lastgroup or "", message[match.end() :])
        elif ledger.layer and grammar.RUNNER_DONE in message:
            self._uncompiled.pop(ledger.layer, None)
            ledger.layer = ""
        elif grammar.CACHE_HIT in message:
            self._cache["cache_hits"] = self._cache.get("cache_hits", 0) + 1

    def mark(self, kind: str) -> None:
        """Act on a kind of line that a log which is not verbose lacks."""
        if not self.verbose:
            self._on_search_line(kind, "")
            self._infer_phase(kind)

    def load_libraries(self, until: float) -> None:
        """The time since the last line went into loading a library, whatever phase the build is in."""
        if until - self.now < _SHORTEST_LOAD or self.done:
            return
        paused = self.phase if self.phase not in (PARSING, BUILDING) else ""
        self._phases.finish(paused, self.now)
        self._phases.start(_LOADING, self.now)
        self._silences.add(self._last_message, "other", self.now, until)
        self._ledger.charge_aside(until - self.now)
        self.library_seconds += until - self.now
        self.now = until
        self._phases.finish(_LOADING, until)
        if paused:
            self._phases.start(paused, until)

    def finish_phase(self, name: str) -> None:
        self._phases.finish(name, self.now)
        if name == BUILDING:
            self._ledger.leave(self.now)
        elif name == PARSING and self._ledger.stage == "parsing":
            self._ledger.stage = "other"

    def _on_phase(self, message: str) -> None:
        action, _, name = message.partition(" ")
        if action == "done":
            self.done = True
        elif action == "finish":
            self.finish_phase(name)
        else:
            if name == BUILDING and self.phase != BUILDING:
                self._ledger.stage = "graph"
            else:
                self._monitored |= bool(self.phase)
            if name == PARSING:
                self._ledger.stage = "parsing"
            self._phases.start(name, self.now)

    def _on_runner(self, name: str, work: Work) -> None:
        self._ledger.enter(name, work, self.now)
        self.verbose, self.searching, self.network.node = True, self._ledger.layer, ""
        if work == "compiler":
            self._uncompiled[self.searching] = None
        if self.progress:
            self.progress.timing(name, work)

    def _on_line(self, kind: str, text: str) -> None:
        self.verbose = self.verbose or kind in _VERBOSE_LINES
        if kind == "node":
            self.network.start_node(text)
        elif kind == "members":
            self.network.list_members(text)
        elif kind.startswith("cache_"):
            self._cache.setdefault(kind, int(text.partition(" ")[0]))
        elif kind == "tuned":
            self._tuned.update(dict.fromkeys(grammar.ONNX_LAYER.findall(text)))
        elif kind == "memory":
            if in_use := grammar.memory_in(text):
                add_sample(self._memory, MemorySample(self.now, *in_use))
        elif kind == "layer_count":
            self._layer_count = int(text.partition(" ")[0])
        elif kind == "copy":
            self._copies += 1
        else:
            self.network.node = ""
            self._on_search_line(kind, text)
            if not self._monitored:
                self._infer_phase(kind)

    def _on_search_line(self, kind: str, text: str) -> None:
        ledger, progress, now = self._ledger, self.progress, self.now
        if kind in ("costs", "reformats"):
            ledger.await_layer()
            self.searching = grammar.layer_name(text) if kind == "costs" else ""
            if progress and kind == "costs":
                progress.next_layer(now)
            elif progress:
                progress.reformats(now, new_tensor=not text.startswith(":"))
        elif kind == "compiling" and not ledger.layer and self._uncompiled and ledger.stage == "other":
            ledger.layer = next(iter(self._uncompiled))
            del self._uncompiled[ledger.layer]
            self._phases.start(COMPILING, now)
        elif kind == "compiled" and self.phase == COMPILING:
            self._phases.finish(COMPILING, now)
            ledger.layer = ""
        elif kind == "untimed":  # classic TensorRT cannot time a Loop, and compiles it only with the engine
            self._untimed = grammar.layer_name(text.partition(": Loop has")[0])
        elif kind == "generating" and self._untimed:
            ledger.enter(self._untimed, "compiler", now)
        elif kind == "generated" and self._untimed:
            ledger.leave(now)
            self._untimed = ""
        elif kind == "profile":
            ledger.leave(now)
            ledger.stage = "other_tactics"
            layers = max(0, self._layer_count - self._copies)
            self.progress = BuildProgress(self.network, layers, now, grammar.profiles_after(text))
        elif kind in ("tactics_done", "engine_done"):
            ledger.leave(now)
            ledger.stage, self.searching = "other", ""
            if progress and kind == "tactics_done":
                progress.finish(now)
            elif kind == "engine_done":  # another backend strategy may follow, with a graph of its own
                self._copies = 0

    def _infer_phase(self, kind: str) -> None:
        if (kind, self.phase) in (("reformats", _TIMING_LAYERS), ("costs", _TIMING_REFORMATS)):
            self._phases.finish(self.phase, self.now)
            self._phases.start(_TIMING_LAYERS if kind == "costs" else _TIMING_REFORMATS, self.now)
        elif kind in _PHASES_FROM_LINES:
            self._phases.finish(PARSING, self.now)
            if not self.phase:
                self._phases.start(BUILDING, self.now)
            self._phases.finish_below(1, self.now)
            for name in _PHASES_FROM_LINES[kind]:
                self._phases.start(name, self.now)
            if kind == "graph_built":
                self._ledger.stage = "graph"

    def forecast(self, now: float) -> Forecast | None:
        """When the build will end, or None where that cannot be told. Cheap, and safe to call from any thread."""
        progress, now = self.progress, max(now, self.now)
        if not progress or self.done or (self._ledger.stage == "other" and (self._uncompiled or self.layer)):
            return None
        return progress.forecast(now, self._ledger.work(now - self.now))

    def timeline(self, end: float | None = None) -> Timeline:
        """The build so far. A build that was cut short at `end` spent its last silence on what it was doing."""
        silence = 0.0 if end is None or self.done else max(0.0, end - self.now)
        ledger = self._ledger
        last_silence = stretch(ledger.layer or self._last_message, ledger.doing, self.now, self.now + silence)
        return Timeline(
            phases=self._phases.phases(self.now + silence),
            layers=ledger.layers(silence, self.network),
            work=ledger.work(silence),
            cache=self._cache_use(),
            tuned=tuple(self._tuned),
            errors=tuple(self._errors),
            profile_conflict=self._profile_conflict,
            stretches=ledger.stretches(self.now, silence),
            silences=self._silences.in_order(last_silence),
            memory=tuple(self._memory),
            forecast=None if end is None else self.forecast(end),
        )

    def _cache_use(self) -> CacheUse:
        loaded, saved = self._cache.get("cache_loaded"), self._cache.get("cache_saved")
        kept = 0 if self._cache_rejected else loaded or 0
        added = None if saved is None else max(0, saved - kept)
        kernels = (self._cache.get(f"cache_kernels_{it}") for it in ("loaded", "saved"))
        return CacheUse(loaded, self._cache_rejected, self._cache.get("cache_hits"), added, *kernels)
