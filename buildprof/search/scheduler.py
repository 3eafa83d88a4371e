"""The one loop that owns time, jobs, memory and the best result. docs/architecture.md states its order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import closing
from typing import get_args

from buildprof.bottleneck.thresholds import LEAST_OF_A_LONE_BLOCK, LOWEST_IN_THE_MODEL
from buildprof.schema.options import SECONDS_FOR_THE_USERS_BUILD, Options
from buildprof.schema.trials import Memory
from buildprof.util.units import format_seconds

from .accept import is_better
from .actions import Build, Claim, GpuUse
from .agenda import Agenda, Propose, Wishes
from .attempt_runner import AttemptRunner
from .attempts import Attempt
from .build_pace import is_compiling
from .evidence import Evidence, Probe
from .outcomes import report_ending
from .probe_task import Diagnostician
from .services import Services
from .shared_jobs import current_share
from .strategy import Step

Priority = tuple[float, ...]
_FIRST, _BEGUN, _NEW, _LENDING, _OVERDUE, _LAST = range(6)
_SECONDS_BETWEEN_LOOKS = 0.1
_SHARE_LENT = 0.2  # of the time that the user's build is known to need
_FEWEST_PROBES = 3  # that explain anything
_SHARE_FOR_EXPLAINING, _SECONDS_FOR_EXPLAINING = 0.25, 20.0


class Scheduler:
    def __init__(self, options: Options, steps: Sequence[Step], propose: Propose, services: Services) -> None:
        self.seen = Evidence(options, services)
        self.agenda = Agenda(steps, propose, self.seen, services.reporter)
        self.diagnostician = Diagnostician(self.seen, services)
        self._closing_at = math.inf  # when explaining has to end, once the result is known
        self._options, self._services = options, services
        self._share = current_share()
        self._runners: list[AttemptRunner] = []
        self._to_discard: list[Attempt] = []
        self._news: object = None
        self._own_delay = 0.0  # how much later the user's build will end than it would have alone
        self._is_lending = self._is_own_held = self._has_readied_workers = False

    def run(self) -> Evidence:
        with closing(self._share):
            return self._take_turns()

    def _take_turns(self) -> Evidence:
        seen, options, executor = self.seen, self._options, self._services.executor
        while True:
            before, seen.now = seen.now, executor.clock()
            if self._is_own_held:
                self._own_delay += seen.now - before
            seen.until = min(options.until, options.default_until + (0.0 if seen.best else self._own_delay))
            self._take_in()
            wishes = self.agenda.wishes(self._has_time_for) if seen.seconds_left > 0 else Wishes()
            self._note_when_to_close(wishes)
            self._stop_what_cannot_win()
            self._ready_workers()
            self._hand_out(wishes)
            if not (self._runners or wishes.is_promising or wishes.attempts or self.diagnostician.task):
                if not seen.fits:
                    self.agenda.say_what_was_skipped()
                return seen
            trials = (build.trial for runner in self._runners for build in runner.attempt.builds)
            futures = (*trials, *self._services.tasks.values(), self.diagnostician.task)
            executor.wait(pending := [it for it in futures if it and not it.done()], _SECONDS_BETWEEN_LOOKS)
            self._share.end_turn(0.0 if pending else _SECONDS_BETWEEN_LOOKS)

    @property
    def explaining_until(self) -> float:
        return self.seen.until if self._options.always_locate else min(self.seen.until, self._closing_at)

    def _take_in(self) -> None:
        seen, services, best = self.seen, self._services, self.seen.best
        for runner in list(self._runners):
            runner.advance()
            if (attempt := runner.attempt).outcome:
                attempt.ended_at = seen.now
                self._runners.remove(runner)
                report_ending(attempt, seen, services.reporter)
                if attempt.outcome != "accepted":
                    self._to_discard.append(attempt)
                elif is_better(attempt, seen.best):
                    seen.best = attempt
        if seen.best and seen.best is not best:
            services.deliver(seen.best)
            seen.now = services.executor.clock()
        if self._to_discard and all(it.attempt.made for it in self._runners):
            in_use = [piece for it in seen.attempts if it.outcome in ("accepted", None) for piece in it.pieces]
            services.store.discard([piece for attempt in self._to_discard for piece in attempt.pieces], in_use)
            self._to_discard.clear()
        self.diagnostician.update()
        main_work = seen.slow_build and seen.slow_build.timeline.main_work
        news = (len(seen.attempts), len(self._runners), len(seen.misses), main_work, seen.is_slow, id(seen.diagnosis))
        if news != self._news:
            self._news = news
            self.agenda.hear_news()

    def _note_when_to_close(self, wishes: Wishes) -> None:
        """The result is known once nothing but the user's build, which can no longer win, or probes are left."""
        seen, options, best = self.seen, self._options, self.seen.best
        contenders = [it for it in (*(it.attempt for it in self._runners), *wishes.attempts) if self._may_win(it)]
        is_settled = best and (best.fits or best.is_the_users or not wishes.is_promising)
        if best and not contenders and is_settled and math.isinf(self._closing_at):
            was_quick = best.is_the_users and best.fits and best.seconds <= SECONDS_FOR_THE_USERS_BUILD
            allowance = max(_SECONDS_FOR_EXPLAINING, _SHARE_FOR_EXPLAINING * (seen.now - options.began))
            self._closing_at = seen.now + (0.0 if was_quick else allowance)
        elif contenders:
            self._closing_at = math.inf
        if seen.now >= self.explaining_until:
            self.diagnostician.stop()
            wishes.is_promising &= not seen.fits
        is_disturbing = any(not it.is_the_users for it in contenders)  # no cure needs the cost of a block
        if wishes.probe and (not self._has_time_for(wishes.probe[1]) or (wishes.probe[1].of_blocks and is_disturbing)):
            wishes.probe = None

    def _has_time_for(self, probe: Probe) -> bool:
        needs = _FEWEST_PROBES * self._options.traits.least_seconds
        if probe == Probe() and (diagnosis := self.seen.diagnosis) and (once := diagnosis.blocks_compiled_once):
            needs = max(needs, once.seconds)  # a culprit in a slow block takes as long to show again
        return self.explaining_until - self.seen.now > (0.0 if self._options.always_locate else needs)

    def _may_win(self, attempt: Attempt) -> bool:
        seen, best, options, left = self.seen, self.seen.best, self._options, attempt.seconds_left
        if best is None:
            return True
        if options.stated_budget is None:
            needs = max((it.forecast.at_least - it.seconds for it in attempt.builds if it.forecast), default=0.0)
            by_probes = seen.diagnosis.located.seconds if seen.diagnosis and seen.diagnosis.located else 0.0
            by_parts = max(LEAST_OF_A_LONE_BLOCK * best.seconds_for_each_twin, LOWEST_IN_THE_MODEL * by_probes)
            needs = max(needs, by_parts - attempt.seconds)
            in_time = seen.now + needs < options.began + SECONDS_FOR_THE_USERS_BUILD
            return attempt.is_the_users and in_time and not options.first
        if left is None and (self.agenda.is_unlikely_to_fit(attempt.proposal) or self.agenda.is_a_long_shot(attempt)):
            return False
        if best.fits or not attempt.missed:
            return not attempt.missed and self.agenda.may_improve(attempt.rank)
        # Nothing fits, so the fastest engine wins, and an earlier step's is expected to be that.
        is_expected = best.step.narrows_the_search if left is None else left < seen.seconds_left
        return attempt.rank < best.rank and is_expected

    def _stop_what_cannot_win(self) -> None:
        """Only an engine that has passed its check is a reason to."""
        seen = self.seen
        for runner in self._runners:
            attempt, is_own = runner.attempt, runner.attempt is seen.baseline
            if attempt.is_built and (is_own or not seen.fits):  # only its check is left
                continue
            if seen.seconds_left <= 0:
                runner.stop("too_slow" if attempt.builds else "dropped")
            elif is_own and self._options.finish_baseline:
                continue
            elif not self._may_win(attempt):
                in_time = attempt.seconds_left is not None and attempt.seconds_left < self._closing_at - seen.now
                if not (is_own and in_time and (attempt.is_nearly_done or not math.isinf(self._closing_at))):
                    runner.stop("dropped")
            elif self.agenda.is_outpaced(attempt):
                runner.stop("dropped")
            elif len(self.agenda.steps) > 1 and attempt.missed:
                needs = [(it.forecast.at_least, it.seconds) for it in attempt.builds if it.is_alive and it.forecast]
                if late := [total for total, spent in needs if total - spent > seen.seconds_left]:
                    runner.stop(
                        "too_slow", f"It needs over {format_seconds(max(late))}, past the deadline, so it was stopped."
                    )

    def _ready_workers(self) -> None:
        """A classic builder takes 10 to 20 s to start, which each step of a budget's ladder would wait for in turn."""
        options = self._options
        if options.stated_budget and options.gpus and self.seen.may_be_slow and not self._has_readied_workers:
            self._has_readied_workers = True
            if len(self.seen.attempts) == 1 < len(self.agenda.steps):
                pieces = max(step.pieces or 0 for step in self.agenda.steps)
                wholes = len(get_args(GpuUse))  # one of each may begin before the pieces do
                self._services.executor.keep_ready(min(options.jobs - 1, wholes + pieces))

    def _decide_on_lending(self, wishes: Wishes) -> None:
        """Whether the user's build gives way to cures. It does so in stretches, for a fifth of its time in all."""
        if (own := self.seen.baseline) is None:
            return
        left = own.seconds_left
        allowed = _SHARE_LENT * (own.seconds + (left or 0.0))
        if any(it.plan.compiles_repeats_once and not it.outcome for it in (*self.seen.attempts, *wishes.attempts)):
            allowed = max(allowed, self._options.traits.seconds_for_a_block)
        is_pressed = own.is_nearly_done or (left is not None and left < self.seen.seconds_left < 1.5 * left)
        self._is_lending = not is_pressed and self._own_delay < allowed * (1 if self._is_lending else 0.5)

    def _priority(self, attempt: Attempt) -> Priority:
        """One that has hardly begun gives way to a quicker one, whose files may have taken a moment longer."""
        seen = self.seen
        has_begun = any(it.trial for it in attempt.builds) and attempt.seconds >= self._options.traits.least_seconds
        if attempt.is_the_users or attempt is seen.baseline:
            is_spare = seen.best and attempt.missed and not (attempt.is_nearly_done or self._options.finish_baseline)
            return (_OVERDUE, -1) if is_spare else (_LENDING if self._is_lending else _FIRST,)
        if self.agenda.is_overdue(attempt) and not attempt.is_nearly_done:
            return _OVERDUE, attempt.rank
        if self.agenda.is_a_long_shot(attempt) and not attempt.is_nearly_done:
            return _NEW, math.inf, attempt.rank
        can_wait = attempt.step.optional and attempt.step.narrows_the_search and not seen.best
        return _BEGUN if has_begun else _NEW, can_wait, attempt.proposal.expected_seconds or 0.0, attempt.rank

    def _claim(self, attempt: Attempt, build: Build | None = None) -> Claim:
        """A refit takes the place of the compile before it."""
        executor, use = self._services.executor, _gpu_use(attempt, build)
        memory = executor.need(build.piece.build_input.weight_bytes if build else 0)
        memory = executor.room() if attempt.proposal.alone else Memory(0, 0) if build and build.after else memory
        is_own = attempt.is_the_users or attempt is self.seen.baseline
        return Claim(
            build or attempt,
            use,
            memory,
            bool(build and build.trial),
            is_own and not (self.seen.best and attempt.missed),
        )

    def _claims(self, idle: Sequence[Attempt], probe: tuple[int, Probe] | None) -> list[Claim]:
        """In order. Probes have one job at their step's place, and any that nothing else wants."""
        builds = [(runner.attempt, build) for runner in self._runners for build in runner.builds_in_turn]
        ranked = [(self._priority(it), self._claim(it, build)) for it, build in (*builds, *((it, None) for it in idle))]
        if (task := self.diagnostician.task) or probe:
            first = Claim(self.diagnostician, "compiling", self._services.executor.need(0), started=task is not None)
            place = (_NEW, 0, 0.0, probe[0]) if probe and not task else (_BEGUN,)
            only_explains = (probe[1] if probe and not task else self.diagnostician.probe).of_blocks
            ranked.append(((_LAST,) if only_explains and not self.seen.best else place, first))
            more = self._options.jobs_for(compiler_bound=self.seen.compiler_bound) - 1
            ranked += [((_LAST,), first._replace(started=False))] * more
        ranked.sort(key=lambda it: it[0])
        return [claim._replace(can_wait=place[0] >= _OVERDUE) for place, claim in ranked]

    def _take_memory_for(self, short: Claim, later: Sequence[Claim]) -> None:
        """The user's build loses all its work by this. So it is done once, while that is little or the budget gone."""
        builds, own = [it.action for it in later if it.started and isinstance(it.action, Build)], self.seen.baseline
        holders = [runner for build in builds[-1:] for runner in self._runners if build in runner.attempt.builds]
        if not holders or holders[-1].is_stopping or isinstance(short.action, Diagnostician):
            return
        if holders[-1].attempt is own and own:
            is_early = own.seconds + self._own_delay < self._options.traits.seconds_for_a_block
            if own.repeats or own.is_nearly_done or not (is_early or own.missed):
                return
            self._own_delay += own.seconds
        holders[-1].stop("displaced", "It was stopped, because another build needed its memory.")

    def _hand_out(self, wishes: Wishes) -> None:
        """An attempt begins when it would get a job. It takes one from other builds only once it has files to build."""
        executor, probes = self._services.executor, self.diagnostician
        self._decide_on_lending(wishes)
        idle = [*(it.attempt for it in self._runners if not it.builds_in_turn), *wishes.attempts]
        claims, running, short = self._share.foresee(self._claims(idle, wishes.probe), self._options, executor.room())
        if short and not any(it in running for it in claims[: claims.index(short)]):  # nothing before it will free any
            self._take_memory_for(short, claims[claims.index(short) :])
        for attempt in (it.action for it in running if it.action in wishes.attempts and isinstance(it.action, Attempt)):
            if attempt.proposal.alone:
                executor.stop_idle_workers()
            self.seen.attempts.append(attempt)
            self._runners.append(runner := AttemptRunner(attempt, self._services))
            runner.advance()
        if wishes.probe and not probes.task and any(it.action is probes for it in running):
            probes.start(wishes.probe[1])
        claims, granted = self._share.take(self._claims((), None), self._options, executor.room())
        builds = [(runner, build) for runner in self._runners for build in runner.builds_in_turn]
        for runner, build in sorted(builds, key=lambda it: it[1] in granted):  # pauses come first
            build.had_company |= build.is_alive and any(it.started and it.action is not build for it in claims)
            if build in granted and self.seen.seconds_left > 0:
                runner.run(build)
            elif build.is_alive:
                runner.pause(build)
        probes.give_jobs(granted.count(probes))
        own = self.seen.baseline
        waiting = [build for runner, build in builds if runner.attempt is own and build not in granted]
        self._is_own_held = bool((waiting and granted) or (own and own.outcome == "displaced"))


def _gpu_use(attempt: Attempt, build: Build | None) -> GpuUse:
    if attempt.plan.settings.optimization_level == 0 or (build and build.after):
        return "nothing"
    compiles = attempt.proposal.compiler_bound or (build and build.result and is_compiling(build.result.timeline))
    return "compiling" if compiles else "tactics"
