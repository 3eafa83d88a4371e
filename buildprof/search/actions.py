"""What the scheduler runs. An action starts once its inputs are made and what it needs is free."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, NamedTuple

from buildprof.graph.variant import Piece
from buildprof.schema.options import Options
from buildprof.schema.settings import Settings
from buildprof.schema.timeline import Forecast
from buildprof.schema.trials import Memory, TrialResult

# Builds that time tactics spoil each other's timings. Level 0 takes the first tactic that runs, and times `nothing`.
GpuUse = Literal["tactics", "compiling", "nothing"]


@dataclass(eq=False)
class Build:
    """A compile, or a refit of what `after` compiled. The store answers one that has been made before."""

    piece: Piece
    settings: Settings
    label: str
    after: Build | None = None
    trial: Future[TrialResult] | None = None
    paused: bool = False
    ended: bool = False
    result: TrialResult | None = None  # so far, until it has ended
    is_past_the_budget: bool = False  # by its forecast
    had_company: bool = False  # other builds held memory meanwhile

    @property
    def built(self) -> bool:
        return self.ended and self.result is not None and self.result.built

    @property
    def is_alive(self) -> bool:
        return self.trial is not None and not self.ended

    @property
    def is_ready(self) -> bool:
        return not (self.trial or self.ended) and (self.after is None or self.after.built)

    @property
    def seconds(self) -> float:
        return self.result.seconds if self.result else 0.0

    @property
    def forecast(self) -> Forecast | None:
        return self.result.timeline.forecast if self.result else None


class Claim(NamedTuple):
    """What an action needs while it runs: a job, a turn on a GPU, and memory."""

    action: Hashable
    gpu_use: GpuUse
    memory: Memory
    started: bool  # it holds its memory, whether or not it runs
    is_the_users: bool = False
    can_wait: bool = False  # for whatever the run's other models have to do


def allot(claims: Sequence[Claim], options: Options, room: Memory) -> tuple[list[Claim], Claim | None]:
    """Those that run now, taken in order, and the first that lacks only memory. One alone always gets its memory."""
    running: list[Claim] = []
    holders, short = [it for it in claims if it.started], None
    for at, claim in enumerate(claims):
        kept_for_the_user = options.jobs > 1 and any(it.is_the_users for it in claims[at + 1 :])
        if len(running) + kept_for_the_user >= options.jobs or not _has_a_gpu(claim, running, options.gpus):
            continue
        wanted = map(sum, zip(*(it.memory for it in (claim, *holders)), strict=True))
        if claim.started or not holders or all(it <= free for it, free in zip(wanted, room, strict=True)):
            running.append(claim)
            if not claim.started:
                holders.append(claim)
        else:
            short = short or claim
    return running, short


def _has_a_gpu(claim: Claim, running: Sequence[Claim], gpus: int) -> bool:
    """Any number of builds that compile share one, also with the user's build. One that times tactics has its own."""
    uses = ["compiling" if it.is_the_users else it.gpu_use for it in (claim, *running)]
    return not gpus or claim.gpu_use == "nothing" or uses.count("tactics") + ("compiling" in uses) <= gpus
