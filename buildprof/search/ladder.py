"""Climbing a strategy's steps until a build fits the budget."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass

from msgspec.structs import replace

from buildprof.graph.variant import CannotSplit, Variant
from buildprof.records.events import Blamed, StepSkipped
from buildprof.records.findings import Bottleneck
from buildprof.records.settings import Settings
from buildprof.records.trials import Trial, TrialResult

from .attribution import read_from_log
from .context import Candidate, Context
from .failures import describe_failure, error_text, folding_might_help, guilty_nodes
from .skipping import cannot_apply, cannot_reach
from .splitting import Splitter
from .strategy import Step

_BUDGETS_KEPT_FOR_A_STEP = 0.75  # for each later step that is not optional
_HEAD_START = 0.4  # of the budget: after this, a free job starts the second step in case the first misses


@dataclass(frozen=True)
class Attempt:
    """A build of the whole model that did not fit."""

    variant: Variant
    settings: Settings
    result: TrialResult


class Ladder:
    def __init__(self, context: Context, steps: Sequence[Step], original: Variant, prepared: Future[Variant]) -> None:
        self._context, self._steps = context, steps
        self._original, self._prepared = original, prepared
        self._distrust_prepared = False
        self._started_early: dict[str, Future[TrialResult]] = {}
        self._misses: list[Attempt] = []
        self.best: Candidate | None = None  # kept up to date, so that an interrupted run can deliver it

    @property
    def fits(self) -> bool:
        return self.best is not None and self.best.seconds <= self._context.budget

    @property
    def failed(self) -> bool:
        """Whether the model cannot be built at all, as opposed to not in time."""
        return bool(self._misses) and self._misses[-1].result.status in ("failed", "crashed", "out_of_memory")

    def climb(self) -> None:
        for index, step in enumerate(self._steps):
            if reason := self._reason_to_skip(step, self._steps[index + 1 :]):
                self._context.emit(StepSkipped(step.name, reason))
            elif step.action == "split":
                self._split(step)
            else:
                self._build(step, self._steps[index + 1 :])
            if self.fits:
                break
        for trial in self._started_early.values():
            self._context.gate.stop(trial)
        if self.failed and not self.best:
            miss = self._misses[-1]
            finding = describe_failure(miss.result, miss.variant.model)
            self._context.report(finding.code, finding.message, "error")

    def _cannot_apply(self, step: Step) -> str | None:
        context = self._context
        return cannot_apply(step, context.builder, context.settings, context.max_pieces, first=step is self._steps[0])

    def _reason_to_skip(self, step: Step, later: Sequence[Step]) -> str | None:
        context = self._context
        if step.name in self._started_early and not self.failed:
            return None
        if reason := self._cannot_apply(step) or self._ruled_out_by_evidence(step):
            return reason
        essential = [
            it for it in later if not (it.optional or self._cannot_apply(it) or self._ruled_out_by_evidence(it))
        ]
        needed = context.budget * (1 + _BUDGETS_KEPT_FOR_A_STEP * len(essential))
        if step.optional and essential and context.seconds_left < needed:
            return f"the time left is kept for '{essential[0].name}'; a longer --deadline would let this run"
        variant = self._variant(step)
        if context.seconds_left <= 0:
            return "the deadline has passed"
        if step.action == "build":
            for miss in self._misses:
                if miss.settings == self._settings(step) and _same_graph(miss.variant, variant):
                    return "simplifying changed nothing" if not step.set else "it would repeat an earlier trial"
        return None

    def _ruled_out_by_evidence(self, step: Step) -> str | None:
        if not self._misses:
            return None
        miss = self._misses[-1]
        if miss.result.status != "failed":
            return cannot_reach(step, miss.result.timeline)
        is_simplifying = step.action == "build" and not step.set and miss.variant is self._original
        if is_simplifying and folding_might_help(miss.result, miss.variant.model):
            return None
        if step.action == "build" and "workspace_bytes" in step.set and miss.result.parsed:
            return None
        return "the build fails, and this would not change that"

    def _variant(self, step: Step) -> Variant:
        if step.model == "original" or self._distrust_prepared:
            return self._original
        while not self._prepared.done() and self._context.seconds_left > 0:
            wait([self._prepared], 0.1)
        return self._prepared.result() if self._prepared.done() else self._original

    def _settings(self, step: Step) -> Settings:
        return replace(self._context.settings, **step.changes(self._context.settings, self._context.builder))

    def _start(self, step: Step) -> Future[TrialResult]:
        subject = self._variant(step).whole().subject
        return self._context.gate.start(Trial(step.name, subject, self._settings(step), self._context.budget))

    def _build(self, step: Step, later: Sequence[Step]) -> None:
        trial = self._started_early.pop(step.name, None) or self._start(step)
        if step.model == "original" and later:
            self._start_early(later[0], beside=trial)
        result = self._context.result_of(trial)
        attempt = Attempt(self._variant(step), self._settings(step), result)
        if result.built:
            pieces = [attempt.variant.whole()]
            self._offer(Candidate(step.name, attempt.variant, attempt.settings, pieces, [result], jobs=1))
        if result.status == "stopped":
            return
        if result.status == "failed" and self._misses and not self.failed:
            self._set_aside(step, attempt)
            return
        if not self._misses or (self.failed and not result.built):
            self._blame(attempt)
        if not self.fits:
            self._misses.append(attempt)

    def _start_early(self, step: Step, beside: Future[TrialResult]) -> None:
        context = self._context
        # Two builds that time tactics on one GPU slow each other down, and spoil each other's timings.
        if context.gate.jobs < 2 or context.builder.kind != "rtx" or step.action != "build" or self._cannot_apply(step):
            return
        context.gate.wait([beside], _HEAD_START * context.budget)
        while not (beside.done() or self._prepared.done()):
            context.gate.wait([beside], 0.1)
        if not beside.done() and not _same_graph(self._original, self._variant(step)):
            self._started_early[step.name] = self._start(step)

    def _set_aside(self, step: Step, attempt: Attempt) -> None:
        """The step broke a build that was only slow."""
        error = error_text(attempt.result)
        if attempt.settings == self._context.settings and attempt.variant is not self._original:
            self._distrust_prepared = True
            message = (
                f"The simplified model was set aside, since it fails to build ({error}). The run goes on without it."
            )
            self._context.report("simplifier_set_aside", message)
        else:
            self._context.report("step_failed", f"The step '{step.name}' made the build fail ({error}), and was left.")

    def _blame(self, attempt: Attempt) -> None:
        result, model = attempt.result, attempt.variant.model
        if result.status == "failed":
            nodes = tuple(user for name in guilty_nodes(result, model) for user in model.user_names([name]) or [name])
            explanation = "The builder's error names the nodes at fault." if nodes else "The error names no node."
            bottleneck = Bottleneck(
                "region" if nodes else "unknown", nodes, explanation=explanation, trial=result.number
            )
        else:
            bottleneck = read_from_log(result, model, fits=self.fits)
        self._context.emit(Blamed(bottleneck))

    def _split(self, step: Step) -> None:
        splitter = Splitter(self._context, self._variant(step), self._settings(step), step.name)
        try:
            self._offer(splitter.search())
        except CannotSplit as reason:
            self._context.report("split_failed", f"The step '{step.name}' found no pieces that fit: {reason}.")
        finally:
            self._offer(splitter.over_budget)

    def _offer(self, candidate: Candidate | None) -> None:
        if candidate and (self.best is None or candidate.seconds < self.best.seconds):
            self.best = candidate


def _same_graph(one: Variant, other: Variant) -> bool:
    return one.model.size == other.model.size and one.model.inputs == other.model.inputs
