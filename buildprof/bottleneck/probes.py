"""Building parts of a model under short limits, and judging their times against this machine's healthy rate."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace
from onnx import ModelProto

from buildprof.examples.catalogue import plain_transformer, single_product
from buildprof.executor.protocol import Executor
from buildprof.graph.io.load import load_model
from buildprof.graph.partition.subgraphs import with_concats_trimmed, with_entry_casts
from buildprof.graph.scratch import TransformError
from buildprof.graph.shapes.profiles import complete_profiles
from buildprof.graph.variant import Piece, Variant
from buildprof.schema.options import Options
from buildprof.schema.reporter import Reporter
from buildprof.schema.settings import Settings
from buildprof.schema.timeline import TACTIC_WORK
from buildprof.schema.trials import Trial, TrialResult
from buildprof.util.files import write_bytes
from buildprof.util.units import counted
from buildprof.util.waiting import wait_for_any

from . import thresholds
from .subgraphs import BLOCK, subgraphs_of

T = TypeVar("T")
R = TypeVar("R")
_LEAST_SHARE_OF_THE_NODES = 0.1  # in the time of two healthy layers, where noise hides it
_NEIGHBOURS = 60  # nodes, enough to hold a transformer layer


class OutOfTime(Exception):
    """Locating has used its share of the time, or the run is being stopped."""


@dataclass(frozen=True)
class ProbeTime:
    seconds: float  # beyond the fixed cost of any build
    at_least: bool


@dataclass(frozen=True)
class Calibration:
    fixed: float  # seconds for any build
    rate: float  # seconds for a node of a healthy transformer
    unit: float  # seconds for two of its layers, the scale of every limit


def in_parallel(function: Callable[[T], R], items: Iterable[T], jobs: int) -> list[R]:
    """Searches side by side. The probe runner, not this, limits how many builds run."""
    pool = ThreadPoolExecutor(2 * jobs, "probe")
    try:
        futures = [pool.submit(function, item) for item in items]
        for future in futures:
            wait_for_any([future])
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class ProbeSlots:
    """How many probes run at once. The scheduler changes that as builds come and go."""

    def __init__(self) -> None:
        self.size, self.closed, self.trials = 1, False, set[Future[TrialResult]]()
        self._taken, self._changed = 0, threading.Condition()

    def resize(self, size: int, *, close: bool = False) -> None:
        with self._changed:
            self.size, self.closed = size, self.closed or close
            self._changed.notify_all()

    def __enter__(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._taken < self.size or self.closed)
            self._taken += 1

    def __exit__(self, *error: object) -> None:
        with self._changed:
            self._taken -= 1
            self._changed.notify_all()


@dataclass(frozen=True)
class ProbeRunner:
    """Runs probes until a given moment."""

    executor: Executor
    options: Options
    reporter: Reporter
    settings: Settings
    until: float
    slots: ProbeSlots = field(default_factory=ProbeSlots)

    def give_jobs(self, jobs: int) -> None:
        """Probes that have no job are paused."""
        if not self.executor.can_pause:
            self.slots.resize(max(1, jobs))
            return
        self.slots.resize(jobs)
        for place, trial in enumerate(list(self.slots.trials)):
            self.executor.pause(trial, place >= jobs)

    def stop(self) -> None:
        self.slots.resize(1, close=True)
        for trial in list(self.slots.trials):
            self.executor.stop(trial)

    def run(self, label: str, piece: Piece, limit: float, *, repeat: bool = False) -> TrialResult:
        executor = self.executor
        with self.slots:
            if (left := self.until - executor.clock()) <= 0 or self.slots.closed:
                raise OutOfTime
            trial = executor.start(Trial(label, piece.build_input, self.settings, limit, "probe", repeat))
            self.slots.trials.add(trial)
            executor.wait([trial], left)
            executor.stop(trial)
            executor.wait([trial])
            self.slots.trials.discard(trial)
        result = trial.result()
        if result.status == "stopped" or (result.status == "timeout" and result.seconds < limit):
            raise OutOfTime
        return result

    def calibrate(self, beside: Variant) -> Calibration:
        probe_runner = dataclasses.replace(self, settings=replace(self.settings, calibration_cache=None, int8=False))
        scratch = beside.scratch if self.settings.fp16 else dataclasses.replace(beside.scratch, fp16_converter=None)
        traits, limit = self.options.traits, self.until - self.executor.clock()

        def sample(name: str, proto: ModelProto) -> Variant:
            write_bytes(path := scratch.folder / f"{name}.onnx", proto.SerializeToString())
            model = load_model(path)
            return Variant(model, complete_profiles(model, [])[0], scratch)

        def seconds(variant: Variant, *, again: bool = False) -> float:
            label = f"calibration: {variant.model.source.stem}{' again' if again else ''}"
            result = probe_runner.run(label, variant.whole(), limit, repeat=again)
            if variant is two and not result.built:
                raise TransformError(f"two healthy layers do not build with these settings ({result.error[:200]})")
            return max(opaque_seconds(result), 0.01)

        # A worker's first build is slower than the rest, so each model that starts is built again.
        two = sample("two healthy layers", plain_transformer(2))
        if traits.tactics_in_compiler:
            first, six = seconds(two), seconds(sample("six healthy layers", plain_transformer(6)))
            return _with_a_large_fixed_cost(first, seconds(two, again=True), six, len(two.flow))
        if traits.times_tactics:  # there, one node alone only times tactics, and takes longest
            unit, fixed = seconds(two), 0.0
        else:
            first, unit = seconds(one := sample("one node", single_product())), seconds(two)
            fixed = min(unit / 2, first, seconds(one, again=True))
        return Calibration(fixed, (unit - fixed) / len(two.flow), unit)


def _with_a_large_fixed_cost(first: float, again: float, six: float, nodes_in_two: int) -> Calibration:
    """From two healthy layers, built twice, and six. No limit may be finer than that cost is steady."""
    two = min(first, again)
    own = min(two, max((six - two) / 2, _LEAST_SHARE_OF_THE_NODES * two))
    return Calibration(two - own, own / nodes_in_two, max(own, abs(first - again), (two - own) / 3))


def opaque_seconds(result: TrialResult) -> float:
    """A part's edges bring reformats and loose layers to time, which the whole model does not have."""
    return result.seconds - sum(result.timeline.work.get(work, 0.0) for work in TACTIC_WORK)


class Prober:
    def __init__(
        self, probe_runner: ProbeRunner, variant: Variant, calibration: Calibration, *, compiler_bound: bool
    ) -> None:
        self.probe_runner, self.variant, self.calibration = probe_runner, variant, calibration
        self.structure, self.jobs = variant.structure, probe_runner.options.jobs
        self.rate = calibration.rate  # raised to the model's own, once that is known
        self.inconclusive = 0
        self.seconds, self.seconds_allowed = 0.0, math.inf  # of all its probes together
        self.compiler_bound = compiler_bound  # the whole model's time went into a ForeignNode
        self.subgraphs = subgraphs_of(self.structure)
        self._in_blocks = {at for subgraph in self.subgraphs if subgraph.period >= BLOCK for at in subgraph.positions}
        # TensorRT 8.6 hands its compiler only graphs that look like a transformer's. Later ones may hand it others too.
        self._on_classic_compiler = compiler_bound and probe_runner.options.traits.needs_entry_casts
        self.needs_context_nodes = self._on_classic_compiler and bool(self._in_blocks)
        self._timings: dict[int, ProbeTime | None] = {}
        self._turns: dict[int, threading.Lock] = {}
        self._contexts, self._context_turn = dict[int, float](), threading.Lock()

    def healthy(self, positions: Sequence[int]) -> float:
        return self.rate * self.structure.size(positions)

    def threshold(self, positions: Sequence[int]) -> float:
        return thresholds.OUT_OF_PROPORTION * self.healthy(positions) + self.calibration.unit

    def is_slow(self, positions: Sequence[int]) -> bool:
        threshold = self.threshold(positions)
        low, high = threshold / thresholds.CLOSE_CALL, threshold * thresholds.CLOSE_CALL

        def is_a_close_call(timing: ProbeTime) -> bool:
            return not timing.at_least and low < timing.seconds < high

        timing = self.measure(positions, high, is_a_close_call) if positions else None
        return timing is not None and timing.seconds >= threshold

    def measure(
        self, positions: Sequence[int], limit: float, in_doubt: Callable[[ProbeTime], bool] | None = None
    ) -> ProbeTime | None:
        """None if the probe proves nothing. Of identical subgraphs, only one is built.

        A time that is `in_doubt` is taken again, and the lesser counts: noise only ever adds time.
        """
        key = self.structure.fingerprint(positions)
        with self._turns.setdefault(key, threading.Lock()):
            known = self._timings.get(key, ProbeTime(0, at_least=True))
            if known and known.at_least and known.seconds < limit:
                known = self._timings[key] = self._build(positions, limit)
                self.inconclusive += known is None
            if known and in_doubt and in_doubt(known):
                second = self._build(positions, limit, repeat=True) or known
                known = self._timings[key] = min(known, second, key=lambda it: it.seconds)
            return known

    def result_of(self, positions: Sequence[int], limit: float, *, repeat: bool = False) -> TrialResult:
        if self.seconds > self.seconds_allowed:
            raise OutOfTime
        # In a file of its own: another probe may come to the same part, and discard it sooner.
        part = with_concats_trimmed(self.variant.subgraph(positions))
        if self._on_classic_compiler:
            part = with_entry_casts(part)
        name = f"probe-{threading.get_ident()}-"
        piece = self.variant.written(part, name=name, convert=self.probe_runner.settings.fp16)
        label = f"probe: {counted(len(positions), 'node')} from {self.variant.name_at(positions[0])}"
        try:
            result = self.probe_runner.run(label, piece, limit, repeat=repeat)
        finally:
            self.variant.discard(piece)
        self.seconds += result.seconds
        return result

    def _build(self, positions: Sequence[int], limit: float, *, repeat: bool = False) -> ProbeTime | None:
        context_nodes = self._context_nodes(positions) if self.needs_context_nodes else []
        context = self.healthy(context_nodes)
        if is_beside_a_block := bool(context_nodes) and self._in_blocks.isdisjoint(positions):
            context = max(context, self._alone(context_nodes))
        fixed = self.calibration.fixed + context
        result = self.result_of([*positions, *context_nodes], limit + fixed + 0.001, repeat=repeat)
        if is_beside_a_block and result.built and opaque_seconds(result) - fixed >= self.threshold(positions):
            # It may have paid for a new process, or for the builds beside it.
            again = self.result_of([*positions, *context_nodes], limit + fixed + 0.001, repeat=True)
            result = min(result, again, key=opaque_seconds) if again.built else result
        if result.status not in ("built", "timeout") or (self.compiler_bound and self._took_another_path(result)):
            return None
        if result.built:
            return ProbeTime(max(0.0, opaque_seconds(result) - fixed), at_least=False)
        return ProbeTime(limit, at_least=True)

    def _alone(self, context_nodes: Sequence[int]) -> float:
        """Wide blocks cost many times the healthy rate, and that is no fault of the nodes that are built with them."""
        key = self.structure.fingerprint(context_nodes)
        with self._context_turn:
            if key not in self._contexts:
                result = self.result_of(context_nodes, self.probe_runner.options.traits.seconds_for_a_block)
                self._contexts[key] = opaque_seconds(result) - self.calibration.fixed
            return self._contexts[key]

    @staticmethod
    def _took_another_path(result: TrialResult) -> bool:
        timeline = result.timeline
        if result.built:
            return not any(layer.work == "compiler" for layer in timeline.layers)
        return timeline.share(*TACTIC_WORK) > thresholds.MOSTLY_TACTICS

    def _context_nodes(self, positions: Sequence[int]) -> list[int]:
        """Neighbours from the model's repeated blocks. Any others might be a culprit, and be blamed on this part."""
        if len(self._in_blocks.intersection(positions)) >= 1.5 * _NEIGHBOURS:  # it holds a whole layer already
            return []
        order = self.structure.order
        start = order.index(positions[0])
        sides = order[max(0, start - _NEIGHBOURS) : start], order[start:][: len(positions) + _NEIGHBOURS]
        return max(([at for at in side if at in self._in_blocks and at not in positions] for side in sides), key=len)
