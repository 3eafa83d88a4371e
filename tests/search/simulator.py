"""An executor whose builds cost what a function says, on a clock of its own. For search policy only.

Builds overlap, pause and stop as real ones do. Graph work is real, and is done at once; its result is held back
for as long as its probes or its check would have taken.
"""

import functools
import math
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import onnx

from buildprof import Settings
from buildprof.graph.fp16.converter import Fp16Converter
from buildprof.graph.variant import Variant
from buildprof.graph.walk import all_nodes
from buildprof.schema.engine_checks import EngineCheck
from buildprof.schema.events import Blamed, Found, StepSkipped
from buildprof.schema.options import Options
from buildprof.schema.reporter import Reporter
from buildprof.schema.timeline import Forecast, LayerTime, Timeline
from buildprof.schema.traits import traits_of
from buildprof.schema.trials import BuilderInfo, Memory, Trial, TrialResult
from buildprof.search.accept import worth_keeping
from buildprof.search.outcomes import conclude
from buildprof.search.passes import propose
from buildprof.search.scheduler import Scheduler
from buildprof.search.services import Services
from buildprof.search.strategy import load_strategy
from buildprof.store.models import ModelStore

SOURCES = ("EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS")
_ON_A_GPU = {"tactic_sources": SOURCES, "default_tactic_sources": SOURCES, "cannot_run": "", "gpus": (0,)}
_PRECISIONS = ("fp16", "bf16", "int8", "precision_constraints", "layer_precisions", "layer_output_types")
CLASSIC = BuilderInfo("tensorrt", "8.6.0", **_ON_A_GPU)
CLASSIC_10 = BuilderInfo("tensorrt", "10.16", **_ON_A_GPU)
CLASSIC_11 = BuilderInfo("tensorrt", "11.0", lacks=_PRECISIONS, **_ON_A_GPU)
RTX = BuilderInfo("rtx", "1.7", lacks=_PRECISIONS)
_LOOKS_IN_A_BUDGET = 50


@dataclass(frozen=True)
class OutOfMemory:
    short_of: str
    peak: int = 8 << 30


@dataclass(eq=False)
class Build:
    number: int
    trial: Trial
    layers: list  # the name, kind of work and seconds of each
    error: str | OutOfMemory | None
    stop_early: object
    began: float
    seconds: float = 0.0
    ended: float | None = None
    paused: bool = False
    was_paused: bool = False
    future: Future = field(default_factory=Future)

    @property
    def total(self):
        return sum(seconds for _, _, seconds in self.layers)


@functools.lru_cache(maxsize=64)
def _nodes_in(path, digest):
    return list(onnx.load(path, load_external_data=False).graph.node)


class Simulator:
    """`cost(trial, nodes)` gives seconds, seconds by kind of work, an error message, or an OutOfMemory.

    `work` is the kind for plain seconds, or a function of the nodes. `forecasts` is how many times its true length a
    build is forecast to take after its first second, if at all. `builds_that_fit` is how many fit in memory.
    """

    can_pause = True

    def __init__(self, cost, work="compiler", jobs=1, forecasts=0.0, refit_seconds=0.3, builds_that_fit=math.inf):
        self.jobs, self.now, self.builds, self.most_at_once, self.most_in_memory = jobs, 0.0, [], 0, 0
        self.until, self.tick, self.probes = math.inf, 0.1, lambda: None
        self._cost, self._work, self._forecasts, self._refit_seconds = cost, work, forecasts, refit_seconds
        self._held_back, self._owed, self._built, self._lock = [], None, {}, threading.Lock()
        self.readied = []  # when, and how many workers
        self._room = Memory(builds_that_fit, math.inf)

    def clock(self):
        return self.now + (self._owed or 0.0)

    def spend(self, seconds):
        """In a background task."""
        self._owed += seconds

    def background(self, work):
        future, self._owed = Future(), 0.0
        try:
            finish = future.set_result, work()
        except Exception as error:
            finish = future.set_exception, error
        self._held_back.append([self.clock(), *finish, future])
        self._owed = None
        return future

    def room(self):
        return self._room

    def need(self, weight_bytes):
        return Memory(1, 0)

    def keep_ready(self, workers):
        self.readied.append((self.now, workers))

    def stop_idle_workers(self):
        pass

    def has_an_engine_of(self, kind):
        return False

    def start(self, trial, stop_early=None):
        digest = trial.refit.digest if trial.refit else trial.build_input.digest
        key = (digest, repr(trial.build_input.profiles), trial.settings, trial.role == "probe")
        if key in self._built and not trial.repeat:
            return self._built[key]
        with self._lock:
            build = Build(len(self.builds) + 1, trial, *self._priced(trial), stop_early, self.clock())
            self.builds.append(build)
            if self._owed is not None:
                build.seconds = min(build.total, trial.limit)
                self._owed += build.seconds / self.jobs
                self._end(build, "built" if build.total <= trial.limit else "timeout")
        build.future.add_done_callback(lambda it: it.result().built and self._built.setdefault(key, it))
        return build.future

    def _priced(self, trial):
        if trial.refit:
            return [("refit", "other", self._refit_seconds)], None
        nodes = _nodes_in(trial.build_input.path, trial.build_input.digest)
        cost = self._cost(trial, nodes)
        if isinstance(cost, str | OutOfMemory):
            return [("", "parsing", 0.1)], cost
        if not isinstance(cost, dict):
            return self._layers({self._work(nodes) if callable(self._work) else self._work: cost}, nodes), None
        mingled = self._layers({work: seconds / 20 for work, seconds in cost.items() if work != "parsing"}, nodes) * 20
        return [("", "parsing", cost.get("parsing", 0.0)), *mingled], None

    @staticmethod
    def _layers(work, nodes):
        return [
            ("{ForeignNode[a...b]}" if kind == "compiler" else nodes[0].name, kind, it) for kind, it in work.items()
        ]

    def _alive(self, future=None):
        return [it for it in self.builds if it.ended is None and future in (None, it.future)]

    def so_far(self, trial):
        return next((self._result(build, "stopped") for build in self._alive(trial)), None)

    def pause(self, trial, paused):
        for build in self._alive(trial):
            build.paused, build.was_paused = paused, build.was_paused or paused

    def stop(self, trial, reason=""):
        for build in self._alive(trial):
            self._end(
                build, "timeout" if build.seconds >= build.trial.limit else "stopped", stopped_by_forecast=bool(reason)
            )

    def wait(self, futures, seconds=math.inf):
        if self._owed is not None:
            return
        running = [build for build in self._alive() if not build.paused]
        self.most_at_once = max(self.most_at_once, len(running))
        self.most_in_memory = max(self.most_in_memory, sum(not it.trial.refit for it in self._alive()))
        task, slots = self.probes() or (None, None)
        probing = next((it for it in self._held_back if it[-1] is task), None)
        if probing and slots.closed:
            probing[0] = self.now
        is_paused = bool(probing) and not (slots.size or slots.closed)
        self.most_at_once = max(
            self.most_at_once, len(running) + bool(probing and not is_paused and probing[0] > self.now)
        )
        ends = (min(it.total, math.inf if it.trial.may_overrun else it.trial.limit) - it.seconds for it in running)
        tasks = (it[0] - self.now for it in self._held_back if not (it is probing and is_paused and it[0] > self.now))
        step = max(0.0, min([max(self.tick, self.now / _LOOKS_IN_A_BUDGET), *ends, *tasks]))
        if is_paused and probing[0] > self.now:
            probing[0] += step
        self.now += step
        assert self.now < min(2 * self.until, 1e7), "the search did not end"
        for build in self._alive():
            build.seconds += 0.0 if build.paused else step
            self._judge(build)
        for task in [it for it in self._held_back if it[0] <= self.now + 1e-9]:
            self._held_back.remove(task)
            task[1](task[2])

    def _judge(self, build):
        trial, forecast = build.trial, self._forecast(build)
        if build.seconds >= build.total - 1e-9:
            build.seconds = build.total
            self._end(build, "built")
        elif self.now >= self.until or (build.seconds >= trial.limit - 1e-9 and not trial.may_overrun):
            self._end(build, "timeout")
        elif forecast and build.stop_early and not trial.may_overrun and build.stop_early(forecast):
            self._end(build, "stopped", stopped_by_forecast=True)

    def _end(self, build, status, stopped_by_forecast=False):
        build.ended, result = (
            self.clock(),
            self._result(build, status, stopped_by_forecast=stopped_by_forecast and status == "stopped"),
        )
        if isinstance(error := build.error, OutOfMemory):
            result = TrialResult(build.number, "out_of_memory", 1, error.peak, short_of=error.short_of)
        elif error:
            result = TrialResult(build.number, "failed", 0.1, error=error)
        build.future.set_result(result)

    def _forecast(self, build):
        if not self._forecasts or not 1 <= build.seconds < build.total:
            return None
        seconds = build.seconds + (build.total - build.seconds) * self._forecasts
        scale = seconds / build.total
        work = {kind: scale * sum(it for _, other, it in build.layers if other == kind) for _, kind, _ in build.layers}
        return Forecast(seconds, (min(seconds, build.total) + build.seconds) / 2, build.seconds / seconds, work)

    def _result(self, build, status, stopped_by_forecast=False):
        layers, work, left = [], {}, build.seconds
        for name, kind, seconds in build.layers:
            if left > 0:
                layers += [LayerTime(name, kind, min(left, seconds), 1, left >= seconds)] * (kind != "parsing")
                work[kind], left = work.get(kind, 0.0) + min(left, seconds), left - seconds
        slowest_first = tuple(sorted(layers, key=lambda it: -it.seconds))
        timeline = Timeline(layers=slowest_first, work=work, forecast=self._forecast(build))
        return TrialResult(
            build.number, status, build.seconds, timeline=timeline, stopped_by_forecast=stopped_by_forecast
        )

    @property
    def trials(self):
        return [build.trial for build in self.builds]

    def labels(self, role="whole"):
        return [trial.label for trial in self.trials if trial.role == role]

    def build_of(self, label):
        return next(build for build in self.builds if build.trial.label == label)


class _LastingStore(ModelStore):
    """Many searches on one model make and compare its files once."""

    @functools.cache  # noqa: B019
    def materialize(self, transforms, kept_in_fp32=()):
        made = super().materialize(transforms, kept_in_fp32)
        return replace(made, verify=made.verify and functools.cache(made.verify))

    def discard(self, pieces, in_use):
        pass


def store_of(variant, kind=_LastingStore):
    return kind(variant, lambda profiles, names: Variant(variant.model, profiles, variant.scratch, names))


class Search:
    """A whole search. An engine matches and runs in 1 ms, unless its label is in `wrong` or `latencies`."""

    def __init__(
        self, executor, variant, *, builder=CLASSIC, budget=10, deadline=1000, steps=None, wrong=(), latencies=None,
        check_seconds=0.0, delivery_seconds=0.0, gpu_bytes=None, store=None, **options,
    ):  # fmt: skip
        self.events, self.delivered = [], []
        self._check = (executor, builder, wrong, {} if latencies is None else latencies, check_seconds, gpu_bytes)
        options = {"settings": Settings(), "max_pieces": 64, "jobs": executor.jobs, **options}
        options = Options(builder, traits_of(builder), budget=budget or math.inf, until=deadline, **options)
        executor.until, executor.tick = deadline, min(options.slow_seconds / _LOOKS_IN_A_BUDGET, 1)
        if options.settings.fp16 and "fp16" in builder.lacks:
            fp16_converter = Fp16Converter(variant.model, variant.scratch.folder, self.events.append)
            variant = Variant(variant.model, variant.profiles, replace(variant.scratch, fp16_converter=fp16_converter))

        def deliver(attempt):
            assert all(piece.build_input.path.exists() for piece in attempt.pieces)
            done = executor.now + delivery_seconds
            while executor.now < done:
                executor.wait([])
            self.delivered.append((attempt.label, executor.now))

        reporter = Reporter(self.events.append)
        services = Services(executor, store or store_of(variant, ModelStore), reporter, self, deliver)
        scheduler = Scheduler(options, steps or load_strategy("default").steps, propose, services)
        probes = scheduler.diagnostician
        executor.probes = lambda: probes.task and (probes.task, probes.probe_runner.slots)
        self.seen = scheduler.run()
        self.outcome, self.best = conclude(self.seen, scheduler.agenda, reporter), self.seen.best
        self.kept = worth_keeping(self.seen.attempts, self.best) if self.best else []
        self.skipped = {it.step: it.reason for it in self.events if isinstance(it, StepSkipped)}
        self.findings = {it.finding.code: it.finding.message for it in self.events if isinstance(it, Found)}
        self.bottleneck = next((it.bottleneck for it in reversed(self.events) if isinstance(it, Blamed)), None)
        assert "internal_error" not in self.findings, self.findings
        assert executor.most_at_once <= options.jobs and all(build.ended is not None for build in executor.builds)
        assert all(
            piece.build_input.path.exists() for it in filter(None, [self.best, *self.kept]) for piece in it.pieces
        )

    examples = ()

    def check_onnx(self, attempt):
        return None

    def validate(self, attempt):
        executor, builder, wrong, latencies, check_seconds, gpu_bytes = self._check
        executor.spend(check_seconds)
        if builder.cannot_run:
            return EngineCheck(label=attempt.label, status="not_run")
        status, latency = "differs" if attempt.label in wrong else "matches", latencies.get(attempt.label, 1.0)
        return EngineCheck(label=attempt.label, status=status, latency_ms=latency, gpu_memory_bytes=gpu_bytes)


def blocks_in(nodes):
    """Those that have to be compiled: a Scan's body counts once."""
    return sum(node.op_type == "Softmax" for node in all_nodes(onnx.GraphProto(node=nodes)))
