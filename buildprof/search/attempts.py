"""A proposal, and the attempt that it becomes: its builds, how long they take together, and how it ended."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from buildprof.graph.variant import Piece, Variant
from buildprof.schema.engine_checks import EngineCheck
from buildprof.schema.options import Options
from buildprof.schema.trials import TrialResult
from buildprof.transforms.base import Materialized, Plan

from .actions import Build
from .strategy import Step

# `unproven`: it lacks the check that its changes need. `displaced`: another build needed its memory.
Ending = Literal[
    "accepted", "wrong", "unproven", "too_slow", "failed", "out_of_memory", "transform_failed", "dropped", "displaced"
]
_NEARLY_DONE = 0.8


@dataclass(frozen=True)
class Proposal:
    plan: Plan
    label: str = ""  # if not the step's name
    expected_seconds: float | None = None  # at best
    compiler_bound: bool = False  # its builds compile, and time few tactics
    may_overrun: bool = False  # past the budget, for as long as nothing better wants its job
    only_timed: bool = False  # no engine is kept
    alone: bool = False  # no other build may hold memory meanwhile
    # How long a piece may take, or None if it is not worth trying. Without this, one piece's miss ends the attempt.
    limit_of: Callable[[Piece, Attempt], float | None] | None = field(default=None, compare=False)


@dataclass(eq=False)
class Attempt:
    step: Step
    rank: int  # its step's place in the strategy
    proposal: Proposal
    options: Options
    repeats: bool = False  # an earlier attempt at its plan, whose ending no longer holds
    made: Materialized | None = None
    builds: Sequence[Build] = ()  # in the order in which they start
    engines: Sequence[Build] = ()  # for each piece, the build that gives its engine
    jobs: int = 1
    check: EngineCheck | None = None
    outcome: Ending | None = None
    reason: str = ""
    ended_at: float = 0.0

    @property
    def plan(self) -> Plan:
        return self.proposal.plan

    @property
    def label(self) -> str:
        return self.proposal.label or self.step.name

    @property
    def variant(self) -> Variant | None:
        return self.made.variant if self.made else None

    @property
    def pieces(self) -> Sequence[Piece]:
        return self.made.pieces if self.made else ()

    @property
    def is_whole(self) -> bool:
        """Whether it compiles all of the model at once, with the user's contract, and so speaks for later steps."""
        return all(it.compiles_all for it in self.plan.transforms) and "contract" not in self.plan.changes

    @property
    def is_the_users(self) -> bool:
        """A strategy may begin with a cure instead."""
        return self.rank == 0 and self.is_whole

    @property
    def cuts(self) -> tuple[str, ...]:
        """The user's name for the first node of each piece but the first."""
        starts = (piece.span.start for piece in self.pieces if piece.span and piece.span.start)
        return tuple(map(self.variant.name_at, starts)) if self.variant else ()

    @property
    def is_built(self) -> bool:
        return bool(self.builds) and all(build.built for build in self.builds)

    @property
    def results(self) -> list[TrialResult]:
        """For each piece, once all are built."""
        return [build.result for build in self.engines if build.result]

    @property
    def worst(self) -> TrialResult | None:
        """Of the build that failed, or else of the slowest so far."""
        results = (build.result for build in self.builds if build.result)
        return max(
            results, key=lambda it: (not (it.built or it.cut_short), it.short_of or "", it.seconds), default=None
        )

    @property
    def seconds(self) -> float:
        """The wall time of its builds; a lower bound until they have all ended."""
        return self._wall(lambda build: build.seconds)

    @property
    def seconds_range(self) -> tuple[float, float]:
        """Of the wall time of a build by its recipe, which starts the largest piece first, and not the slowest."""
        in_order = self._wall(lambda build: build.seconds, lambda build: build.piece.build_input.nodes)
        return min(self.seconds, in_order), max(self.seconds, in_order)

    @property
    def seconds_left(self) -> float | None:
        """Until its engines are built, if each compile that is left has a forecast."""
        compiles = [it for it in self.builds if not (it.after or it.built)]
        left = [it.forecast.seconds - it.seconds for it in compiles if it.forecast]
        return max(left, default=0.0) if self.builds and len(left) == len(compiles) else None

    @property
    def seconds_for_each_twin(self) -> float:
        """If all of them had been compiled, each by itself."""
        results = ((it.after or it).result for it in self.engines if it.piece.is_repeated)
        return sum(it.timeline.work.get("compiler", 0.0) for it in results if it)

    @property
    def is_nearly_done(self) -> bool:
        return (left := self.seconds_left) is not None and self.seconds >= _NEARLY_DONE * (self.seconds + left)

    @property
    def began_warm(self) -> bool:
        """What a later piece owes to an earlier one's timings, it would owe in a cold build too."""
        results = [build.result for build in self.builds if build.result and not build.after]
        return any(it.cached for it in results) or (
            bool(results) and min(results, key=lambda it: it.number).cold_seconds is not None
        )

    @property
    def cold_seconds(self) -> float:
        """With empty caches, as in CI or on a colleague's machine. The budget is about this."""
        if not self.began_warm:
            return self.seconds
        return self._wall(lambda it: max(it.seconds, (it.result and it.result.cold_seconds) or 0.0))

    @property
    def missed(self) -> bool:
        """Whether it is known not to fit the budget."""
        past = any(build.is_past_the_budget and not build.built for build in self.builds)
        return (
            past or self.outcome in ("too_slow", "failed", "out_of_memory") or self.cold_seconds > self.options.budget
        )

    @property
    def fits(self) -> bool:
        return self.outcome == "accepted" and not self.missed

    @property
    def latency(self) -> float | None:
        return self.check.latency_ms if self.check else None

    @property
    def overflows(self) -> bool:
        return self.outcome == "wrong" and self.check is not None and bool(self.check.overflowing)

    def has_a_build_past(self, seconds: float) -> bool:
        return any(not it.built and (it.is_past_the_budget or it.seconds > seconds) for it in self.builds)

    def _wall(self, seconds_of: Callable[[Build], float], length_of: Callable[[Build], float] | None = None) -> float:
        """Compiles start longest first, and each refit when a job is free and its engine is there."""
        free, ready = [0.0] * self.jobs, dict[Build | None, float]()
        for build in sorted((it for it in self.builds if not it.after), key=length_of or seconds_of, reverse=True):
            heapq.heapreplace(free, ready.setdefault(build, free[0] + seconds_of(build)))
        for build in sorted((it for it in self.builds if it.after), key=lambda it: ready[it.after]):
            heapq.heapreplace(free, max(free[0], ready[build.after]) + seconds_of(build))
        return max(free)


def wall_seconds(times: Iterable[float], jobs: int) -> float:
    """How long builds take on `jobs` workers, started longest first."""
    workers = [0.0] * jobs
    for seconds in sorted(times, reverse=True):
        heapq.heapreplace(workers, workers[0] + seconds)
    return max(workers)
