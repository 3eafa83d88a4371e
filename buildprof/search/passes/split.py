"""As few pieces as build within the budget. Each round of cuts follows from how the last one's pieces fared."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from buildprof.bottleneck.failures import describe_failure
from buildprof.graph.ops import op_counts
from buildprof.graph.partition.cuts import ranges_between
from buildprof.graph.scratch import TransformError
from buildprof.graph.variant import Piece, Variant
from buildprof.schema.findings import Finding
from buildprof.schema.timeline import TACTIC_WORK
from buildprof.transforms.base import Transforms
from buildprof.transforms.partition import Partition
from buildprof.util.units import counted

from ..actions import Build
from ..attempts import Attempt, Proposal, wall_seconds
from ..build_pace import expected_work
from ..cuts_from_probes import CutForecast
from ..evidence import Answer, Evidence, Skip
from ..merged_cuts import merged_cuts
from ..skip_reasons import check_it_can_help, pieces_for_the_weights, seconds_at_best
from ..strategy import Step
from . import Facts

FACTS = Facts("split the {model} model", Partition, is_a_last_resort=True)
_SLACK = 1.3  # pieces of one size differ in cost, so each may overrun its share of the budget by this much
_SIMILAR = 0.9  # pieces that share this much of their ops are taken to cost the same
_FAILED_ROUNDS_ALLOWED = 2
_FAR_PAST_THE_BUDGET = 2


def propose(step: Step, seen: Evidence) -> Answer:
    own = seen.attempts_of(step)
    if own and own[-1].outcome is None:
        return None
    if not own:
        check_it_can_help(step, seen)
        _check_it_can_fit(step, seen)
    base = own[0].plan.transforms[:-1] if own else seen.base_for(step)
    try:
        variant = seen.variant(base)
        seen.known((base, Partition), lambda: _places_to_cut(variant))
        return _Rounds(step, seen, base, variant, own).next()
    except TransformError as reason:
        message = f"The step '{step.name}' found no pieces that fit: {reason}."
        raise Skip(finding=Finding("split_failed", message, "note" if step.pieces else "warning")) from None


def _places_to_cut(variant: Variant) -> list[int]:
    variant.check_runs()
    return variant.planner.block_starts


def _check_it_can_fit(step: Step, seen: Evidence) -> None:
    options, pieces = seen.options, min(step.pieces or 0, seen.options.max_pieces)
    for other in seen.attempts if options.traits.times_tactics and seen.best else ():  # where each piece costs much
        if other.plan.compiles_repeats_once and other.cold_seconds > options.budget:
            raise Skip(f"'{other.label}' has less to do, and did not fit")
    if not (step.optional and pieces):
        return
    if seen.slow_build and seen.slow_build.status == "out_of_memory":
        raise Skip("pieces that build at once need no less memory")
    if options.jobs < pieces:
        raise Skip(f"it needs --jobs {pieces}, so that its pieces build at once")
    if options.jobs_for(compiler_bound=_may_share_a_gpu(step, seen)) < pieces:
        raise Skip("its pieces would time tactics, so they could not share a GPU")
    if (seconds_at_best(step, seen) or 0.0) > pieces * options.budget:
        raise Skip("by your own build's pace, its pieces would not fit")


def _may_share_a_gpu(step: Step, seen: Evidence) -> bool:
    """Whether compiling is most of what is left under the step's settings."""
    work = expected_work(seen.slow_build.timeline) if seen.slow_build and "tactics" in step.reaches else {}
    tactics = (1 - step.saves) * sum(work.get(kind, 0.0) for kind in TACTIC_WORK)
    return seen.compiler_bound or (step.pieces is not None and work.get("compiler", 0.0) > tactics)


@dataclass(frozen=True)
class _Rounds:
    step: Step
    seen: Evidence
    base: Transforms
    variant: Variant
    earlier: Sequence[Attempt]

    @property
    def _compiler_bound(self) -> bool:
        return self.earlier[0].proposal.compiler_bound if self.earlier else _may_share_a_gpu(self.step, self.seen)

    @property
    def _jobs(self) -> int:
        return self.seen.options.jobs_for(compiler_bound=self._compiler_bound)

    @property
    def _has_a_large_fixed_cost(self) -> bool:
        """For each piece, which no cut would reduce."""
        return self._compiler_bound and self.seen.options.traits.times_tactics and self._jobs > 2

    def next(self) -> Answer:
        """Raises TransformError when no further round can fit."""
        cuts = self._following(self.earlier[-1]) if self.earlier else self._first()
        entry_casts = self._compiler_bound and self.seen.options.traits.needs_entry_casts
        plan = self.seen.plan_for(self.step, (*self.base, Partition(tuple(sorted(cuts)), entry_casts)))
        if not self.step.pieces:
            return Proposal(plan, compiler_bound=self._compiler_bound, limit_of=self._limit)
        expected = (seconds_at_best(self.step, self.seen) or 0.0) / min(self.step.pieces, self._jobs)
        return Proposal(plan, expected_seconds=expected, compiler_bound=self._compiler_bound, may_overrun=True)

    def _first(self) -> set[int]:
        seen, size = self.seen, len(self.variant.flow)
        located, options = seen.diagnosis.located if seen.diagnosis else None, seen.options
        parts = self.step.pieces or (
            seen.slow_build and pieces_for_the_weights(seen.slow_build, self.variant.model.weight_bytes)
        )
        if (parts or 1) == 1 and self._has_a_large_fixed_cost and not (located and located.culprits):
            parts = self._jobs
        cuts: list[int] = []
        if parts and parts > 1:
            cuts = self.variant.planner.divide(0, size, min(parts, options.max_pieces))
        elif located and located.healthy:
            forecast = CutForecast(located, self.variant)
            cuts = forecast.cuts(options.budget, self._jobs, options.max_pieces)
            seconds = wall_seconds(
                (forecast.seconds(it.start, it.stop) for it in ranges_between(cuts, size)), self._jobs
            )
            if seen.best and not located.culprits and seconds > _FAR_PAST_THE_BUDGET * options.budget:
                raise TransformError("by the probes, the best of them would take far longer than the budget")
        return set(cuts) or self._divided(set(), [range(size)])

    def _following(self, last: Attempt) -> set[int]:
        seen, cuts = self.seen, {piece.span.start for piece in last.pieces[1:]}
        if any(attempt.fits for attempt in self.earlier):
            # Times say nothing of whether two pieces would fit in memory.
            short = any(it.outcome == "out_of_memory" for it in (*seen.misses, *self.earlier))
            affordable = min(seen.options.budget, seen.seconds_left / 2)  # the other half is for the checks
            too_slow = [build.piece.span for build in self._too_slow(self.earlier)]
            fewer = merged_cuts(last, affordable, too_slow) if last.fits and not (short or self.step.pieces) else None
            if fewer:
                return fewer
            raise Skip
        if last.outcome in ("wrong", "unproven", "dropped"):
            raise Skip
        if last.outcome == "transform_failed":
            raise TransformError(last.reason)
        if self.step.pieces:
            raise TransformError(f"{counted(len(last.pieces), 'piece')} do not build within the budget")
        if last.outcome == "failed":
            return self._moved(
                cuts, [it for it in last.builds if it.result and it.result.status in ("failed", "crashed")]
            )
        built = [it for it in self.earlier if it.outcome == "accepted"]
        quickest = min(built, key=lambda it: it.cold_seconds, default=None)
        if quickest and last in built and last is not quickest and len(last.pieces) >= 2 * len(quickest.pieces):
            raise TransformError("more pieces build no faster")
        return self._divided(cuts, self._slowest(last))

    @property
    def _bad_cuts(self) -> set[int]:
        """A piece can fail for what crosses its ends."""
        builds = (build for attempt in self.earlier for build in attempt.builds)
        failed = (it.piece.span for it in builds if it.result and it.result.status in ("failed", "crashed"))
        return {end for span in failed for end in (span.start, span.stop)}

    def _moved(self, cuts: set[int], failed: Sequence[Build]) -> set[int]:
        result, size, bad = failed[0].result, len(self.variant.flow), self._bad_cuts
        if result and sum(it.outcome == "failed" for it in self.earlier) > _FAILED_ROUNDS_ALLOWED:
            raise TransformError(f"a piece does not build. {describe_failure(result, failed[0].piece.model).message}")
        moved = (self.variant.planner.best_near(end, size / len(cuts), 0, size, bad | cuts) for end in cuts & bad)
        if cuts := (cuts - bad) | {cut for cut in moved if cut}:
            return cuts
        raise TransformError("a piece does not build, and there is no other place to cut")

    def _slowest(self, last: Attempt) -> list[range]:
        """The pieces that need another cut."""
        unbuilt = [build.piece.span for build in last.engines if not build.built]
        for span in unbuilt:
            if not self._can_divide(span):
                first, end = self.variant.name_at(span[0]), self.variant.name_at(span[-1])
                raise TransformError(f"the part from '{first}' to '{end}' does not fit by itself, and cannot be cut")
        by_time = sorted(last.engines, key=lambda build: -build.seconds)
        return unbuilt or [build.piece.span for build in by_time if build.seconds >= by_time[0].seconds / _SLACK]

    def _divided(self, cuts: set[int], spans: Sequence[range]) -> set[int]:
        seen = self.seen
        # With time for few more rounds, cut finer than may be needed: merging afterwards is optional, fitting is not.
        rounds_left = seen.seconds_left / seen.options.slow_seconds
        can_go_slowly = rounds_left >= 2.5 or seen.best or not (cuts or seen.misses)
        fixed = seen.diagnosis.located.fixed if seen.diagnosis and seen.diagnosis.located else 0.0
        if seen.best and fixed * (len(cuts) + 1 + len(spans)) > self._jobs * seen.options.budget:
            raise TransformError("with more of them, what any build costs would alone pass the budget")
        room = seen.options.max_pieces - len(cuts) - 1
        if room <= 0:
            raise TransformError(f"{counted(len(cuts) + 1, 'piece')} do not fit, and --max-pieces allows no more")
        parts = max(2, min(2 if can_go_slowly else 4 if rounds_left >= 1.25 else 8, room // len(spans) + 1))
        located, bad, new = seen.diagnosis.located if seen.diagnosis else None, self._bad_cuts, list[int]()
        edges = CutForecast(located, self.variant).edges - bad if located and located.healthy else set()
        for span in spans:
            inside = sorted(edge for edge in edges if span.start < edge < span.stop)
            new += inside or self.variant.planner.divide(span.start, span.stop, parts, bad)
        if not new:
            raise TransformError(f"it has no {'further ' if cuts else ''}place where it can be cut")
        return cuts | set(new[:room])

    def _can_divide(self, span: range) -> bool:
        return bool(self.variant.planner.divide(span.start, span.stop, 2, self._bad_cuts))

    @staticmethod
    def _too_slow(attempts: Collection[Attempt]) -> list[Build]:
        builds = (build for attempt in attempts for build in attempt.builds if build.ended and build.result)
        return [
            it
            for it in builds
            if it.result and (it.result.status in ("timeout", "out_of_memory") or it.result.stopped_by_forecast)
        ]

    def _limit(self, piece: Piece, attempt: Attempt) -> float | None:
        """A piece's share of what the built pieces leave of the budget. None if its like has proved too slow."""
        options, jobs = self.seen.options, attempt.jobs
        limit, can_divide = options.budget, self._can_divide(piece.span)
        if can_divide and not (self._has_a_large_fixed_cost or len(attempt.pieces) >= options.max_pieces):
            spent = sum(build.seconds for build in attempt.builds if build.built)
            unbuilt = sum(build.piece.build_input.nodes for build in attempt.builds if not build.built)
            share = _SLACK * (jobs * limit - spent) * piece.build_input.nodes / max(unbuilt, 1)
            # A small piece is mostly fixed cost, so none gets less than an even share.
            limit = min(limit, max(share, _SLACK * jobs * limit / len(attempt.pieces)))
        if any(
            it.built and it.piece.build_input.digest == piece.build_input.digest
            for one in self.earlier
            for it in one.builds
        ):
            return limit  # the executor remembers it
        ops = op_counts(piece.model.nodes.values())
        for slow in self._too_slow([*self.earlier, attempt]) if can_divide else ():
            other = op_counts(slow.piece.model.nodes.values())
            if _at_least(slow) >= _SIMILAR * limit and (ops & other).total() >= _SIMILAR * (ops | other).total():
                return None
        return limit


def _at_least(build: Build) -> float:
    if build.result is None or build.result.status == "out_of_memory":
        return math.inf
    return max(build.seconds, build.forecast.at_least if build.forecast else 0.0)
