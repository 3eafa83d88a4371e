"""Climbing a strategy's steps until a build fits the budget."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future

from msgspec.structs import replace

from buildprof.graph.variant import CannotSplit, Variant
from buildprof.records.events import Found, StepSkipped
from buildprof.records.settings import Settings
from buildprof.records.trials import Role, Trial, TrialResult
from buildprof.records.units import format_seconds

from .context import Candidate, Context
from .curing import cure
from .failures import describe_failure, error_text, folding_did_help, folding_might_help
from .forms import Forms, same_graph
from .inquiry import Attempt, Inquiry
from .locating.located import Culprit
from .skipping import cannot_apply, cannot_reach
from .splitting import Splitter
from .strategy import Step

_BUDGETS_KEPT_FOR_A_STEP = 0.6  # for each later build or split that is not optional
_HEAD_START = 0.4  # of the budget: after this, a free job starts the next build in case the first misses
_WHAT_IS_GIVEN_UP = {"shapes": "takes only the opt shapes", "precision": "computes in FP32, and so runs more slowly"}


class Ladder:
    def __init__(self, context: Context, steps: Sequence[Step], forms: Forms) -> None:
        self._context, self._steps, self._forms = context, list(steps), forms
        if context.always_locate and not any(step.action == "locate" for step in steps):
            self._steps.append(Step("locate", "locate"))
        self._started_early: dict[str, Future[TrialResult]] = {}
        self._misses: list[Attempt] = []
        # These two are kept up to date, so that an interrupted run can deliver what it has.
        self.best: Candidate | None = None
        self.inquiry: Inquiry | None = None

    @property
    def fits(self) -> bool:
        return self.best is not None and self.best.seconds <= self._context.budget

    @property
    def failed(self) -> bool:
        """Whether the model cannot be built at all, as opposed to not in time."""
        return bool(self._misses) and self._misses[-1].result.status in ("failed", "crashed", "out_of_memory")

    def climb(self) -> None:
        only_to_offer = []
        for index, step in enumerate(self._steps):
            later = self._steps[index + 1 :]
            if step.action == "locate":
                self._locate(step)
            elif self.fits:
                continue
            elif step.concedes and step.concedes not in self._context.allowed:
                only_to_offer.append(step)
            elif not self._skips(step, later):
                {"build": self._build, "rewrite": self._rewrite, "split": self._split}[step.action](step, later)
        for step in only_to_offer:
            if not self.fits and not self._skips(step, []):
                self._measure_for_offer(step)
        if self.failed and not self.best:
            self._context.emit(Found(describe_failure(self._misses[-1].result, self._misses[-1].variant.model)))

    def _skips(self, step: Step, later: Sequence[Step]) -> bool:
        if reason := self._reason_to_skip(step, later):
            self._context.emit(StepSkipped(step.name, reason))
            self._stop_early_start(step.name)
        return bool(reason)

    def _reason_to_skip(self, step: Step, later: Sequence[Step]) -> str | None:
        context = self._context
        early = self._started_early.get(step.name)
        if early and early.done():
            return None
        if reason := self._ruled_out(step) or self._leaves_the_culprit(step):
            return reason
        if early:
            return None
        essential = [
            it for it in later if it.action in ("build", "split") and not it.optional and not self._ruled_out(it)
        ]
        if (
            step.optional
            and essential
            and context.seconds_left < context.budget * (1 + _BUDGETS_KEPT_FOR_A_STEP * len(essential))
        ):
            return f"the time left is kept for '{essential[0].name}'; a longer --deadline would let this run"
        variant = None if step.concedes == "shapes" else self._variant(step)
        if context.seconds_left <= 0:
            return "the deadline has passed"
        alike = [miss.variant for miss in self._misses if miss.settings == self._settings(step)]
        if step.action == "build" and variant and any(same_graph(other, variant) for other in alike):
            return "it would repeat an earlier trial" if step.set else "simplifying changed nothing"
        return None

    def _ruled_out(self, step: Step) -> str | None:
        context = self._context
        if reason := cannot_apply(
            step, context.builder, context.settings, context.max_pieces, first=step is self._steps[0]
        ):
            return reason
        if step.concedes == "shapes" and self._forms.pinned_profiles == self._forms.original.profiles:
            return "the shapes are fixed already"
        if not self._misses:
            return None
        miss = self._misses[-1]
        if miss.result.status != "failed":
            nothing_to_rewrite = step.action == "rewrite" and not self._culprits
            return "no culprit was located" if nothing_to_rewrite else cannot_reach(step, miss.result.timeline)
        if step.action == "build" and "workspace_bytes" in step.set and miss.result.parsed:
            return None
        model = miss.variant.model
        folds = step.action == "build" and not step.set and not step.concedes and miss.variant is self._forms.original
        # The first test needs no wait for the simplifiers, so that a hopeless model ends at once.
        if (
            folds
            and folding_might_help(miss.result, model)
            and folding_did_help(miss.result, model, self._variant(step).model)
        ):
            return None
        return "the build fails, and this would not change that"

    def _leaves_the_culprit(self, step: Step) -> str | None:
        if step.action != "build" or step.set or step.concedes or self.failed:
            return None
        variant = self._variant(step)
        for culprit in self._culprits:
            if culprit.seconds > self._context.budget and not variant.rewrites and culprit.survives_in(variant):
                return "simplifying leaves the culprit as it is"
        return None

    @property
    def _culprits(self) -> list[Culprit]:
        return self.inquiry.located.culprits if self.inquiry and self.inquiry.located else []

    def _variant(self, step: Step) -> Variant:
        if step.concedes == "shapes":
            return self._forms.prepare(self._forms.pinned_profiles)
        return self._forms.original if step.model == "original" else self._forms.furthest(self._context)

    def _settings(self, step: Step) -> Settings:
        return replace(self._context.settings, **step.changes(self._context.settings, self._context.builder))

    def _start(self, step: Step, variant: Variant, role: Role = "whole") -> Future[TrialResult]:
        trial = Trial(step.name, variant.whole().subject, self._settings(step), self._context.budget, role)
        return self._context.gate.start(trial)

    def _build(self, step: Step, later: Sequence[Step]) -> None:
        variant = self._variant(step)
        trial = self._started_early.pop(step.name, None) or self._start(step, variant)
        following = next((it for it in later if it.action != "locate"), None)
        if step.model == "original" and following:
            self._start_early(following, beside=trial)
        result = self._context.result_of(trial)
        attempt = Attempt(variant, self._settings(step), result)
        if result.built:
            self._offer(Candidate(step.name, variant, attempt.settings, [variant.whole()], [result], jobs=1))
        if self.fits:
            self._stop_early_start(*self._started_early)
            if step.concedes:
                self._context.report(
                    "contract_changed", f"As --allow permits, the engine {_WHAT_IS_GIVEN_UP[step.concedes]}."
                )
        if result.status == "stopped":
            return
        if result.status == "failed" and self._misses and not self.failed:
            self._set_aside(step, attempt)
            return
        # A step that gets past a failure shows what else there is to explain.
        if not self.inquiry or (self._misses[-1].result.status == "failed" and result.status != "failed"):
            self.inquiry = Inquiry(self._context, attempt)
        if not self.fits and not (step.concedes and self._misses):
            self._misses.append(attempt)

    def _start_early(self, step: Step, beside: Future[TrialResult]) -> None:
        context = self._context
        # Two builds that time tactics on one GPU slow each other down, and spoil each other's timings.
        if context.gate.jobs < 2 or context.builder.kind != "rtx" or step.action != "build":
            return
        context.gate.wait([beside], _HEAD_START * context.budget)
        while not (beside.done() or self._forms.prepared.done()):
            context.gate.wait([beside], 0.1)
        if beside.done() or step.concedes or self._ruled_out(step):
            return
        if not same_graph(self._forms.original, variant := self._variant(step)):
            self._started_early[step.name] = self._start(step, variant)

    def _stop_early_start(self, *names: str) -> None:
        for name in names:
            if name in self._started_early:
                self._context.gate.stop(self._started_early.pop(name))

    def _set_aside(self, step: Step, attempt: Attempt) -> None:
        """The step broke a build that was only slow."""
        error, forms = error_text(attempt.result), self._forms
        if step.set or step.concedes or attempt.variant is forms.original:
            self._context.report("step_failed", f"The step '{step.name}' made the build fail ({error}), and was left.")
        elif attempt.variant is forms.rewritten:
            forms.rewritten = None
            self._context.report(
                "rewrite_set_aside", f"The rewritten model fails to build ({error}), and was set aside."
            )
        else:
            forms.distrust_prepared = True
            self._context.report(
                "simplifier_set_aside", f"The simplified model fails to build ({error}), and was set aside."
            )

    def _locate(self, step: Step) -> None:
        reason = self.inquiry.why_not_probe if self.inquiry else "no build has run"
        if self._context.seconds_left <= 0:
            reason = reason or "the deadline has passed"
        if self.inquiry and not reason:
            with self._context.dispensable("Probing"):
                self.inquiry.probe(has_engine=self.fits)
        elif reason and not self.fits:
            self._context.emit(StepSkipped(step.name, reason))

    def _rewrite(self, step: Step, later: Sequence[Step]) -> None:
        forms = self._forms
        if self.inquiry and self._culprits:
            variants = list(dict.fromkeys([forms.simplified(self._context), forms.original]))
            with self._context.dispensable("Rewriting"):
                forms.rewritten = cure(self.inquiry.bench(leave_time=False), self._culprits, variants)
        if forms.rewritten:
            self._build(step, later)
        else:
            self._context.emit(StepSkipped(step.name, "no rewrite made the culprit faster"))

    def _split(self, step: Step, later: Sequence[Step]) -> None:
        context, variant = self._context, self._variant(step)
        splitter = Splitter(context, variant, self._settings(step), step.name, whole_missed=bool(self._misses))
        try:
            self._offer(splitter.search(self.inquiry.located if self.inquiry else None))
        except CannotSplit as reason:
            context.report("split_failed", f"The step '{step.name}' found no pieces that fit: {reason}.")
        finally:
            self._offer(splitter.over_budget)

    def _measure_for_offer(self, step: Step) -> None:
        result = self._context.result_of(self._start(step, self._variant(step), "probe"))
        if result.built and step.concedes:
            message = (
                f"An engine that {_WHAT_IS_GIVEN_UP[step.concedes]} builds in {format_seconds(result.seconds)}. "
                f"If that will do, add --allow {step.concedes}."
            )
            self._context.report("offer", message)

    def _offer(self, candidate: Candidate | None) -> None:
        if candidate and (self.best is None or candidate.seconds < self.best.seconds):
            self.best = candidate
