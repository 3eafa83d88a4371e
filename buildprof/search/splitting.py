"""Cutting a model into as few pieces as build within the budget."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from buildprof.graph.variant import Piece, Variant
from buildprof.graph.workshop import Unworkable
from buildprof.records.settings import Settings
from buildprof.records.trials import Trial, TrialResult
from buildprof.records.units import counted

from .context import Candidate, Context
from .failures import describe_failure
from .locating.forecast import Forecast
from .locating.located import Located
from .merging import merged_cuts
from .shortage import pieces_for_the_weights
from .standing import Standing
from .strategy import Step

_SLACK = 1.3  # pieces of one size differ in cost, so each may overrun its share of the budget by this much
_ALIKE = 0.9  # pieces that share this much of their ops are taken to cost the same
_FAILED_ROUNDS_ALLOWED = 2


def split(standing: Standing, step: Step, variant: Variant, once_they_fit: Callable[[], None] = lambda: None) -> None:
    """`once_they_fit` is called before the pieces are run, which needs the GPU to itself."""
    context, had_engine = standing.context, standing.fits
    splitter = Splitter(
        context,
        variant,
        context.settings_for(step),
        step.name,
        standing.misses[-1].result if standing.misses else None,
        standing.compiler_bound,
        had_engine or bool(step.pieces),
        step.pieces,
    )
    try:
        candidate = splitter.search(standing.inquiry.located if standing.inquiry else None)
        once_they_fit()
        standing.offer(candidate)
    except Unworkable as reason:
        message = f"The step '{step.name}' found no pieces that fit: {reason}."
        context.report("split_failed", message, "note" if splitter.one_round else "warning")
    finally:
        if not standing.fits:
            standing.offer(splitter.over_budget)


@dataclass
class Splitter:
    context: Context
    variant: Variant
    settings: Settings
    label: str
    whole: TrialResult | None  # how the whole model missed
    compiled: bool = False  # the whole model's time went into a ForeignNode
    one_round: bool = False  # as when there is an engine already, and finer pieces would only run more slowly than it
    count: int | None = None  # of pieces, if the strategy gives one
    over_budget: Candidate | None = None  # the quickest full set of engines that did not fit
    _results: dict[str, TrialResult] = field(default_factory=dict)
    _too_slow: list[tuple[Piece, float]] = field(default_factory=list)  # with a lower bound on its time
    _bad_cuts: set[int] = field(default_factory=set)
    _edges: set[int] = field(default_factory=set)
    _caveat: str | None = None
    _round: Sequence[Piece] = ()

    @property
    def _jobs(self) -> int:
        return self.context.jobs_for(self._round, cpu_bound=self.compiled)

    @property
    def _on_a_shared_gpu(self) -> bool:
        return self.compiled and self.context.builder.kind == "tensorrt"

    def _pieces(self, cuts: set[int]) -> list[Piece]:
        self._round = self.variant.pieces(cuts, entry_casts=self._on_a_shared_gpu)
        return list(self._round)

    def search(self, located: Located | None) -> Candidate:
        """Verified pieces that fit the budget. Raises Unworkable otherwise."""
        self.variant.check_runs()
        cuts: set[int] = set()
        if parts := self._even_parts(located):
            cuts.update(self.variant.planner.divide(0, len(self.variant.flow), min(parts, self.context.max_pieces)))
        elif located and located.healthy:
            forecast = Forecast(located, self.variant)
            cuts.update(forecast.cuts(self.context.budget, self._jobs, self.context.max_pieces))
            self._edges = forecast.edges
        cuts = cuts or self._divided(cuts, [range(len(self.variant.flow))])
        failed_rounds = 0
        while True:
            pieces = self._pieces(cuts)
            results = self._build(pieces)
            if candidate := self._candidate(pieces, results):
                if candidate.seconds <= self.context.budget:
                    self._verify(pieces)
                    # Times say nothing of whether two pieces would fit in memory.
                    short = self.whole is not None and self.whole.status == "out_of_memory"
                    return candidate if short or self.count else self._with_fewer_pieces(candidate)
                self._keep_if_quickest(candidate)
            if self.context.seconds_left <= 0:
                raise Unworkable("the deadline came first")
            if self.one_round:
                raise Unworkable(f"{counted(len(pieces), 'piece')} do not build within the budget")
            failed = [(piece, it) for piece, it in zip(pieces, results, strict=True) if it and it.status == "failed"]
            if failed:
                if (failed_rounds := failed_rounds + 1) > _FAILED_ROUNDS_ALLOWED:
                    raise Unworkable(
                        f"a piece does not build. {describe_failure(failed[0][1], failed[0][0].model).message}"
                    )
                cuts = self._moved(cuts, [piece.span for piece, _ in failed])
            else:
                cuts = self._divided(cuts, self._slowest(pieces, results))

    def _even_parts(self, located: Located | None) -> int | None:
        """How many equal pieces to begin with, where something other than the probes decides that."""
        if self.count:
            return self.count
        if self.whole and (parts := pieces_for_the_weights(self.whole, self.variant.model.weight_bytes)) > 1:
            return parts
        if self._on_a_shared_gpu and self._jobs > 2 and not (located and located.culprits):
            return self._jobs  # each piece has a large fixed cost there, so one round with one for each job is quickest
        return None

    def _verify(self, pieces: Sequence[Piece]) -> None:
        if (caveat := self.variant.verify(pieces)) and caveat != self._caveat:
            self.context.report("pieces_unchecked", caveat)
        self._caveat = caveat

    def _keep_if_quickest(self, candidate: Candidate) -> None:
        if self.over_budget is None or candidate.seconds < self.over_budget.seconds:
            self._verify(candidate.pieces)
            self.over_budget = candidate
        elif len(candidate.pieces) >= 2 * len(self.over_budget.pieces):
            raise Unworkable("more pieces build no faster")

    def _candidate(self, pieces: Sequence[Piece], results: Sequence[TrialResult | None]) -> Candidate | None:
        built = [result for result in results if result and result.built]
        if len(built) < len(pieces):
            return None
        return Candidate(self.label, self.variant, self.settings, pieces, built, self._jobs, self.compiled)

    def _build(self, pieces: Sequence[Piece]) -> list[TrialResult | None]:
        """Each piece's result, or None for one that was not tried because its like has proved too slow."""
        context, jobs = self.context, self._jobs
        results = [self._built_before(piece) for piece in pieces]
        # The largest first: they decide the wall time, and are the likeliest to need another cut.
        waiting = sorted((at for at, it in enumerate(results) if it is None), key=lambda at: -pieces[at].subject.nodes)
        running: dict[Future[TrialResult], int] = {}
        while waiting or running:
            while waiting and len(running) < jobs:
                limit = self._limit(waiting[0], pieces, results)
                piece = pieces[at := waiting.pop(0)]
                if context.seconds_left > 0 and not self._like_one_too_slow(piece, limit):
                    label = f"{self.label}: piece {at + 1} of {len(pieces)}"
                    trial = Trial(label, piece.subject, self.settings, limit, "piece", cpu_bound=self.compiled)
                    running[context.start(trial)] = at
            context.gate.wait(running)
            for future in [future for future in running if future.done()]:
                piece = pieces[at := running.pop(future)]
                results[at] = self._results[piece.subject.digest] = result = future.result()
                if result.status == "timeout" or result.doomed:
                    forecast = result.timeline.forecast
                    self._too_slow.append((piece, max(result.seconds, forecast.at_least if forecast else 0.0)))
                elif result.status == "out_of_memory":
                    self._too_slow.append((piece, math.inf))
        for piece, outcome in zip(pieces, results, strict=True):
            if not (outcome and outcome.built):
                self.variant.discard(piece)
        return results

    def _built_before(self, piece: Piece) -> TrialResult | None:
        result = self._results.get(piece.subject.digest)
        return result if result and result.built else None

    def _limit(self, at: int, pieces: Sequence[Piece], results: Sequence[TrialResult | None]) -> float:
        """A piece's share of what the built pieces leave of the budget."""
        budget, jobs = self.context.budget, self._jobs
        if self.count or len(pieces) >= self.context.max_pieces or not self._can_divide(pieces[at].span):
            return budget
        if self._on_a_shared_gpu and jobs > 2:  # much of a piece's time is fixed there, and no cut would reduce it
            return budget
        spent = sum(result.seconds for result in results if result and result.built)
        unbuilt = sum(
            it.subject.nodes for it, result in zip(pieces, results, strict=True) if not (result and result.built)
        )
        share = _SLACK * (jobs * budget - spent) * pieces[at].subject.nodes / max(unbuilt, 1)
        # A small piece is mostly fixed cost, so none gets less than an even share.
        return min(budget, max(share, _SLACK * jobs * budget / len(pieces)))

    def _can_divide(self, span: range) -> bool:
        return bool(self.variant.planner.divide(span.start, span.stop, 2, self._bad_cuts))

    def _like_one_too_slow(self, piece: Piece, limit: float) -> bool:
        ops = _op_counts(piece)
        return self._can_divide(piece.span) and any(
            seconds >= _ALIKE * limit and (ops & (other := _op_counts(slow))).total() >= _ALIKE * (ops | other).total()
            for slow, seconds in self._too_slow
        )

    def _slowest(self, pieces: Sequence[Piece], results: Sequence[TrialResult | None]) -> list[range]:
        """The pieces that need another cut."""
        unbuilt = [piece.span for piece, result in zip(pieces, results, strict=True) if not (result and result.built)]
        for span in unbuilt:
            if not self._can_divide(span):
                first, last = self.variant.name_at(span[0]), self.variant.name_at(span[-1])
                raise Unworkable(f"the part from '{first}' to '{last}' does not fit by itself, and cannot be cut")
        times = {piece.span: result.seconds for piece, result in zip(pieces, results, strict=True) if result}
        return unbuilt or [
            span for span in sorted(times, key=lambda span: -times[span]) if times[span] >= max(times.values()) / _SLACK
        ]

    def _divided(self, cuts: set[int], spans: Sequence[range]) -> set[int]:
        # With time for few more rounds, cut finer than may be needed: merging afterwards is optional, fitting is not.
        rounds_left = self.context.seconds_left / self.context.budget
        parts = (
            2 if rounds_left >= 2.5 or self.over_budget or not (cuts or self.whole) else 4 if rounds_left >= 1.25 else 8
        )
        room = self.context.max_pieces - len(cuts) - 1
        if room <= 0:
            raise Unworkable(f"{counted(len(cuts) + 1, 'piece')} do not fit, and --max-pieces allows no more")
        parts = max(2, min(parts, room // len(spans) + 1))
        new = []
        for span in spans:
            edges = sorted(edge for edge in self._edges - self._bad_cuts if span.start < edge < span.stop)
            new += edges or self.variant.planner.divide(span.start, span.stop, parts, self._bad_cuts)
        if not new:
            raise Unworkable(f"it has no {'further ' if cuts else ''}place where it can be cut")
        return cuts | set(new[:room])

    def _moved(self, cuts: set[int], spans: Sequence[range]) -> set[int]:
        """A piece can fail for what crosses its ends, so other places nearby get a chance."""
        ends = cuts & {end for span in spans for end in (span.start, span.stop)}
        self._bad_cuts |= ends
        size = len(self.variant.flow)
        moved = (self.variant.planner.best_near(end, size / len(cuts), 0, size, self._bad_cuts | cuts) for end in ends)
        if cuts := (cuts - ends) | {cut for cut in moved if cut}:
            return cuts
        raise Unworkable("a piece does not build, and there is no other place to cut")

    def _with_fewer_pieces(self, best: Candidate) -> Candidate:
        """Join neighbours for as long as the measured times say that the result will still fit."""
        context = self.context
        # Half of the time left is for verifying.
        while cuts := merged_cuts(
            best, min(context.budget, context.seconds_left / 2), [piece.span for piece, _ in self._too_slow]
        ):
            pieces = self._pieces(cuts)
            candidate = self._candidate(pieces, self._build(pieces))
            if candidate is None or candidate.seconds > self.context.budget:
                break
            try:
                self._verify(pieces)
            except Unworkable:
                break
            best = candidate
        return best


def _op_counts(piece: Piece) -> Counter[str]:
    return Counter(node.op_type for node in piece.model.nodes.values())
