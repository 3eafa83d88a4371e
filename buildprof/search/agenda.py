"""Which steps of the strategy are asked now, and what they would have done."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from buildprof.graph.scratch import TransformError
from buildprof.schema.events import Found, StepSkipped
from buildprof.schema.options import SECONDS_FOR_THE_USERS_BUILD
from buildprof.schema.reporter import Reporter
from buildprof.util.units import format_seconds

from .attempts import Attempt, Proposal
from .evidence import Answer, Evidence, Pending, Probe, Skip
from .passes import Facts, facts_of
from .retries import after_all, retry_of
from .skip_reasons import RENAMES_WEIGHTS, cannot_apply, needs_a_budget, seconds_at_best
from .strategy import Step

Propose = Callable[[Step, Evidence], Answer]
_WITH_A_BUDGET = (
    "No cure that keeps your settings has given a quick engine, so your own build goes on. "
    "With --budget, buildprof also tries fewer tactics, lower optimization levels and splits."
)
_USUAL_OVER_BEST = 2  # how much longer a step takes than it would at best


@dataclass
class Wishes:
    attempts: list[Attempt] = field(default_factory=list)  # that have not begun
    probe: tuple[int, Probe] | None = None  # with its step's rank
    is_promising: bool = False  # some step may yet give an engine soon


class Agenda:
    def __init__(self, steps: Sequence[Step], propose: Propose, seen: Evidence, reporter: Reporter) -> None:
        self.steps, self.skipped = steps, dict[str, Skip]()
        self._propose, self._seen, self._reporter = propose, seen, reporter
        self._said: set[object] = set()
        self._settled: set[str] = set()  # steps that have nothing to try until there is news

    def hear_news(self) -> None:
        self._settled.clear()

    def is_overdue(self, attempt: Attempt) -> bool:
        """Even under a budget that one block cannot meet, compiling only one is the quickest way to an engine."""
        options, is_sure = self._seen.options, attempt.plan.compiles_repeats_once and not self._seen.best
        if is_sure and not any(it.seconds > 1.5 * options.traits.seconds_for_a_block for it in attempt.builds):
            return False
        return attempt.proposal.may_overrun and attempt.has_a_build_past(options.slow_seconds)

    def is_a_long_shot(self, attempt: Attempt) -> bool:
        """Compiling repeats once was slow already with these settings, so the cause is likely elsewhere."""
        others = (it for it in self._seen.current if it.rank < attempt.rank and it.plan.compiles_repeats_once)
        return attempt.plan.compiles_repeats_once and any(
            it.plan.settings == attempt.plan.settings and self.is_overdue(it) for it in others
        )

    def is_outpaced(self, attempt: Attempt) -> bool:
        """It was begun on an early forecast. By today's, from a build that has got further, it would be skipped."""
        own = self._seen.baseline
        pace = own and own.worst and own.worst.timeline.forecast
        if not pace or attempt is own or attempt.proposal.may_overrun or not attempt.is_whole:
            return False
        is_behind = any(it.forecast and it.forecast.done < pace.done for it in attempt.builds)
        return is_behind and (seconds_at_best(attempt.step, self._seen) or 0.0) > self._seen.options.budget

    def _is_promising(self, attempt: Attempt) -> bool:
        return not (self.is_overdue(attempt) or self.is_a_long_shot(attempt))

    def may_improve(self, rank: int) -> bool:
        best, options = self._seen.best, self._seen.options
        if best is None or not best.fits:
            return True
        return options.stated_budget is not None and rank <= best.rank and not options.first

    def is_unlikely_to_fit(self, proposal: Proposal) -> bool:
        """A slim chance is worth waiting for only until the user has the engine that they asked for."""
        margin = _USUAL_OVER_BEST if self._seen.best and self._seen.best.is_the_users else 1
        return margin * (proposal.expected_seconds or 0.0) > self._seen.options.budget

    def wishes(self, has_time_for: Callable[[Probe], bool]) -> Wishes:
        seen, wishes, promising = self._seen, Wishes(), list[bool]()
        for rank, step in enumerate(self.steps):
            facts, alive = facts_of(step), [it for it in seen.attempts_of(step) if it.outcome is None]
            is_a_rung = step.narrows_the_search and not facts.is_a_last_resort  # those are all tried together
            is_held = any(not (is_a_rung and other_is_a_rung) for other_is_a_rung in promising)
            is_promising = any(it is not seen.baseline and self._is_promising(it) for it in alive)
            is_wanted = step.name not in self._settled and (facts.only_explains or self.may_improve(rank))
            is_first = seen.baseline is None and not wishes.attempts
            if is_wanted and not is_held and (is_first or self._is_due(step, facts)):
                try:
                    answer = self._answer(rank, step)
                except Pending:
                    answer, is_promising = None, True
                if isinstance(answer, Probe) and has_time_for(answer):
                    is_promising = not answer.of_blocks
                    wishes.probe = wishes.probe if wishes.probe and not wishes.probe[1].of_blocks else (rank, answer)
                elif isinstance(answer, Attempt):
                    wishes.attempts.append(answer)
                    is_promising = answer.proposal.alone or (not answer.is_the_users and self._is_promising(answer))
            if is_promising:
                promising.append(is_a_rung)
        wishes.is_promising = bool(promising)
        if not (promising or wishes.attempts) and (own := seen.baseline) and (proposal := after_all(own, seen)):
            wishes.attempts.append(Attempt(own.step, own.rank, proposal, seen.options, repeats=True))
        if not (promising or wishes.attempts or seen.best or seen.options.stated_budget) and seen.is_slow:
            self._offer_a_budget()
        if seen.misses and not seen.fits:
            self.say_what_was_skipped()
        return wishes

    def _offer_a_budget(self) -> None:
        own, options = self._seen.baseline, self._seen.options
        is_long = own and not own.outcome and not own.is_nearly_done and own.seconds > SECONDS_FOR_THE_USERS_BUILD
        if is_long and "offer" not in self._said and any(needs_a_budget(it, options) for it in self.steps):
            self._said.add("offer")
            self._reporter.report("no_cure_without_a_budget", _WITH_A_BUDGET)

    def _is_due(self, step: Step, facts: Facts) -> bool:
        seen, options, baseline = self._seen, self._seen.options, self._seen.baseline
        if baseline is None or baseline.outcome or seen.attempts_of(step):
            return baseline is not None
        if facts.plans_from_the_graph:
            return baseline.seconds >= options.traits.head_start
        if needs_a_budget(step, options):
            return False
        if facts.is_a_last_resort or step.from_command:
            return baseline.has_a_build_past(options.slow_seconds)
        return seen.is_slow or (step.only_simplifies and seen.may_be_slow)

    def _answer(self, rank: int, step: Step) -> Attempt | Probe | None:
        seen, last = self._seen, next(reversed(self._seen.attempts_of(step)), None)
        skip = Skip()
        with self._reporter.surviving_errors(f"The step '{step.name}'", unless=(Pending,)):
            try:
                if last and (proposal := retry_of(last, seen)):
                    return Attempt(step, rank, proposal, seen.options, repeats=proposal.plan == last.plan)
                if reason := cannot_apply(step, seen.options, first=rank == 0, among=self.steps):
                    raise Skip(reason)
                if not isinstance(answer := self._propose(step, seen), Proposal):
                    return answer
                return None if seen.attempt_at(answer.plan) else Attempt(step, rank, self._vetted(answer), seen.options)
            except Skip as raised:
                skip = raised
            except TransformError as reason:
                skip = Skip(str(reason))
        self._settled.add(step.name)
        if (
            (skip.reason and last is None)
            or step.name not in self.skipped
            or (last and last.outcome == "transform_failed")
        ):
            self.skipped[step.name] = skip
        if skip.finding and skip.finding not in self._said:
            self._said.add(skip.finding)
            self._reporter.emit(Found(skip.finding))
        return None

    def _vetted(self, proposal: Proposal) -> Proposal:
        seen, options, expected = self._seen, self._seen.options, proposal.expected_seconds or 0.0
        if options.keeps_weight_names and any(it.renames_weights for it in proposal.plan.transforms):
            raise Skip(RENAMES_WEIGHTS)
        if self.is_unlikely_to_fit(proposal) and (seen.best or not proposal.may_overrun):
            raise Skip(f"by the pace of earlier builds, it would take {format_seconds(expected)} at the very least")
        if seen.attempts and not seen.failure and max(expected, options.traits.least_seconds) > seen.seconds_left:
            raise Skip("it could not end by the deadline")
        return proposal

    def say_what_was_skipped(self) -> None:
        """Until the baseline has missed, no step was needed."""
        for name, skip in self.skipped.items():
            if skip.reason and name not in self._said:
                self._said.add(name)
                self._reporter.emit(StepSkipped(name, skip.reason))
