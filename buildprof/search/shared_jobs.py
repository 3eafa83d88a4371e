"""One set of jobs, GPU turns and memory for all the models of a run. Each model's loop has a thread of its own."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from buildprof.schema.options import Options
from buildprof.schema.trials import Memory

from .actions import Claim, allot


class SharedJobs:
    def __init__(self) -> None:
        self.interrupted = threading.Event()
        self.lock = threading.Lock()
        self.wanted: dict[int, Sequence[Claim]] = {}  # by the model's place in the run
        self.held: dict[int, list[Claim]] = {}


@dataclass(frozen=True)
class Share:
    """One model's. Those with a lower `place` are served first."""

    jobs: SharedJobs
    place: int = 0
    is_alone: bool = False

    def _in_order(self, own: Sequence[Claim]) -> list[Claim]:
        """A job is kept for one user's build only, or those of a few models would leave none for cures."""
        every = {**self.jobs.wanted, self.place: own}
        ranked = [(place, claim) for place, claims in every.items() for claim in claims]
        first = min((place for place, claim in ranked if claim.is_the_users), default=None)
        ranked.sort(key=lambda it: (it[1].can_wait, it[0]))
        return [claim if place == first else claim._replace(is_the_users=False) for place, claim in ranked]

    def foresee(
        self, own: Sequence[Claim], options: Options, room: Memory
    ) -> tuple[list[Claim], list[Claim], Claim | None]:
        """All the models' claims in order, those that would run, and the first that lacks only memory."""
        with self.jobs.lock:
            claims = self._in_order(own)
        return claims, *allot(claims, options, room)

    def take(self, own: Sequence[Claim], options: Options, room: Memory) -> tuple[list[Claim], list[Hashable]]:
        """All the models' claims, and this one's actions that run now. Another's job is free once it gives it up."""
        actions = {it.action for it in own}
        with self.jobs.lock:
            self.jobs.wanted[self.place] = own
            claims = self._in_order(own)
            granted = [it for it in allot(claims, options, room)[0] if it.action in actions]
            if others := [it for place, held in self.jobs.held.items() if place != self.place for it in held]:
                kept = [
                    it for it in granted if any(it.action is was.action for was in self.jobs.held.get(self.place, ()))
                ]
                new = [it for it in granted if it not in kept]
                for claim in new:
                    together = [*(it._replace(started=True) for it in (*others, *kept)), claim]
                    if len(allot(together, options, room)[0]) == len(together):
                        kept.append(claim)
                granted = kept
            self.jobs.held[self.place] = granted
        return claims, [it.action for it in granted]

    def end_turn(self, seconds_idle: float) -> None:
        """Only the main thread hears Ctrl-C, so it is passed on here."""
        if not self.is_alone and self.jobs.interrupted.wait(seconds_idle):
            raise KeyboardInterrupt

    def close(self) -> None:
        with self.jobs.lock:
            self.jobs.wanted.pop(self.place, None)
            self.jobs.held.pop(self.place, None)


SHARE: ContextVar[Share] = ContextVar("share")


def current_share() -> Share:
    return SHARE.get(None) or Share(SharedJobs(), is_alone=True)
