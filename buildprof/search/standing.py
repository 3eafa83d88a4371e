"""What the search has so far. It is kept up to date, so that an interrupted run can deliver what it has."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from .context import Candidate, Context
from .inquiry import Attempt, Inquiry
from .locating.located import Culprit

_LEAST_GAIN = 0.97  # latencies nearer than this are equal, and then fewer pieces win, or else the earlier engine


@dataclass
class Standing:
    context: Context
    best: Candidate | None = None
    inquiry: Inquiry | None = None
    misses: list[Attempt] = field(default_factory=list)
    wrong: list[Candidate] = field(default_factory=list)

    @property
    def fits(self) -> bool:
        return self.best is not None and self.best.seconds <= self.context.budget

    @property
    def failed(self) -> bool:
        """Whether the model cannot be built at all, as opposed to not in time."""
        return bool(self.misses) and self.misses[-1].result.status in ("failed", "crashed", "out_of_memory")

    @property
    def culprits(self) -> list[Culprit]:
        return self.inquiry.located.culprits if self.inquiry and self.inquiry.located else []

    @property
    def compiler_bound(self) -> bool:
        return bool(self.misses) and self.misses[-1].result.timeline.main_work == "compiler"

    def offer(self, candidate: Candidate | None) -> None:
        """Run the engines where that can be done, and keep them if they are right and the best yet."""
        if candidate is None:
            return
        candidate = replace(candidate, check=(check := self.context.prove(candidate)))
        if check and check.wrong:
            self.wrong.append(candidate)
            self.context.report("engine_wrong", f"The engine of '{candidate.step}' was set aside. {check.note}")
        elif self._beats_best(candidate):
            self.best = candidate
            if self.fits:
                self.context.deliver(candidate)

    def _beats_best(self, candidate: Candidate) -> bool:
        if self.best is None:
            return True
        if self.fits and self.best.latency:  # an engine that was not run cannot take the place of one that was
            allowance = 1 / _LEAST_GAIN if len(candidate.pieces) < len(self.best.pieces) else _LEAST_GAIN
            faster = candidate.latency is not None and candidate.latency < allowance * self.best.latency
            return faster and candidate.seconds <= self.context.budget
        return candidate.seconds < self.best.seconds
