"""Climbing a strategy's steps until a build fits the budget."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future

from msgspec.structs import replace

from buildprof.graph.variant import Variant
from buildprof.records.events import Found, StepSkipped
from buildprof.records.trials import Role, Trial, TrialResult
from buildprof.records.units import format_seconds

from .context import Candidate, Context
from .curing import cure
from .failures import describe_failure, error_text
from .forms import Forms
from .head_start import HeadStart
from .improving import look_for_a_faster_engine, wants_a_faster_engine
from .inquiry import Attempt, Inquiry
from .skipping import Skipper
from .splitting import split
from .standing import Standing
from .strategy import Step

_WHAT_IS_GIVEN_UP = {"shapes": "takes only the opt shapes", "precision": "computes in FP32, and so runs more slowly"}


class Ladder:
    def __init__(self, context: Context, steps: Sequence[Step], forms: Forms) -> None:
        self._context, self._steps, self._forms = context, list(steps), forms
        if context.always_locate and not any(step.action == "locate" for step in steps):
            self._steps.append(Step("locate", "locate"))
        self.standing = Standing(context)
        self._skipper = Skipper(self.standing, forms, self._steps[0])
        self._early = HeadStart(context, forms, self._start)
        self._tried: set[str] = set()

    def climb(self) -> None:
        standing, only_to_offer = self.standing, []
        actions = {"build": self._build, "roll": self._roll, "rewrite": self._rewrite, "split": self._split}
        for index, step in enumerate(self._steps):
            later = self._steps[index + 1 :]
            if step.action == "locate":
                self._locate(step)
            elif standing.fits:
                continue
            elif step.concedes and step.concedes not in self._context.allowed:
                only_to_offer.append(step)
            elif not self._skips(step, later):
                actions[step.action](step, later)
        for step in only_to_offer:
            if not standing.fits and not self._skips(step, []):
                self._measure_for_offer(step)
        if standing.failed and not standing.best:
            self._context.emit(Found(describe_failure(standing.misses[-1].result, standing.misses[-1].variant.model)))
        elif short := next((it for it in standing.misses if it.result.status == "out_of_memory"), None):
            self._context.emit(Found(replace(describe_failure(short.result, short.variant.model), severity="warning")))
        with self._context.dispensable("Looking for a faster engine"):
            look_for_a_faster_engine(self._skipper, self._steps, self._tried)

    def _skips(self, step: Step, later: Sequence[Step]) -> bool:
        early = self._early.builds.get(step.name)
        if early and early.done():
            return False
        if ahead := self._early.overtakes(step, later):
            self._context.emit(StepSkipped(step.name, f"'{ahead}' is building already, and an engine comes first"))
            return True
        waiting = [it for it in later if it.name not in self._early.builds]  # no time need be kept for the others
        if reason := self._skipper.reason(step, waiting, started=early is not None):
            self._context.emit(StepSkipped(step.name, reason))
            self._early.stop(step.name)
        return bool(reason)

    def _start(self, step: Step, variant: Variant, role: Role = "whole", *, early: bool = False) -> Future[TrialResult]:
        context = self._context
        trial = Trial(
            step.name, variant.whole().subject, context.settings_for(step), context.budget, role, cpu_bound=early
        )
        followed = any(map(self._could_follow, self._steps[self._steps.index(step) + 1 :]))
        return context.start(trial, may_stop_early=followed, listener=self._early.hear)

    def _could_follow(self, step: Step) -> bool:
        return step.action != "locate" and not self._skipper.ruled_out(step)

    def _build(self, step: Step, later: Sequence[Step]) -> None:
        context, standing = self._context, self.standing
        variant = self._forms.for_step(step, context)
        self._tried.add(step.name)
        trial = self._early.builds.pop(step.name, None) or self._start(step, variant)
        if step is self._steps[0] and step.model == "original":
            self._early.run_beside(trial, list(filter(self._could_follow, later)))
        result = context.result_of(trial)
        if step.action == "roll" and result.status in ("failed", "crashed") and self._forms.roll_as_a_loop(context):
            context.report(
                "scan_set_aside", f"A Scan fails to build ({error_text(result)}), so a Loop is tried.", "note"
            )
            self._build(step, later)
            return
        attempt = Attempt(variant, context.settings_for(step), result)
        if result.built:
            if result.seconds <= context.budget:
                self._early.stop_all()
            standing.offer(Candidate(step.name, variant, attempt.settings, [variant.whole()], [result], jobs=1))
        if standing.fits and step.concedes:
            context.report("contract_changed", f"As --allow permits, the engine {_WHAT_IS_GIVEN_UP[step.concedes]}.")
        if result.status == "stopped" and not result.doomed:
            return
        if result.status == "failed" and standing.misses and not standing.failed:
            self._set_aside(step, attempt)
            return
        # A step that gets past a failure shows what else there is to explain.
        if not standing.inquiry or (standing.misses and standing.misses[-1].result.status == "failed" != result.status):
            standing.inquiry = Inquiry(context, attempt)
        fitted = result.built and result.seconds <= context.budget
        # Later steps go on from the unrolled model with the user's contract, so only its misses speak for them.
        if not fitted and not (standing.misses and (step.concedes or step.action == "roll")):
            standing.misses.append(attempt)

    def _set_aside(self, step: Step, attempt: Attempt) -> None:
        """The step broke a build that was only slow."""
        error, forms, report = error_text(attempt.result), self._forms, self._context.report
        if attempt.variant is forms.rewritten and step.action == "rewrite":
            forms.rewritten = None
            report("rewrite_set_aside", f"The rewritten model fails to build ({error}), and was set aside.")
        elif step.only_simplifies and attempt.variant is not forms.original:
            forms.distrust_prepared = True
            report("simplifier_set_aside", f"The simplified model fails to build ({error}), and was set aside.")
        else:
            report("step_failed", f"The step '{step.name}' made the build fail ({error}), and was left.")

    def _locate(self, step: Step) -> None:
        inquiry, best, fits = self.standing.inquiry, self.standing.best, self.standing.fits
        reason = inquiry.why_not_probe if inquiry else "no build has run"
        if self._context.seconds_left <= 0:
            reason = reason or "the deadline has passed"
        if inquiry and not reason:
            with self._context.dispensable("Probing"):
                inquiry.probe(has_engine=fits and not wants_a_faster_engine(self.standing))
        elif reason and not fits:
            self._context.emit(StepSkipped(step.name, reason))
        if inquiry and best and fits and any(it.name == best.step and it.action == "roll" for it in self._steps):
            inquiry.learn_from_rolling(best)

    def _roll(self, step: Step, later: Sequence[Step]) -> None:
        if reason := self._forms.why_not_rolled:
            self._context.emit(StepSkipped(step.name, reason))
        else:
            self._build(step, later)

    def _rewrite(self, step: Step, later: Sequence[Step]) -> None:
        forms, standing = self._forms, self.standing
        if standing.inquiry and standing.culprits:
            variants = list(dict.fromkeys([forms.simplified(self._context), forms.original]))
            with self._context.dispensable("Rewriting"):
                forms.rewritten = cure(standing.inquiry.bench(leave_time=False), standing.culprits, variants)
        if forms.rewritten:
            self._build(step, later)
        else:
            self._context.emit(StepSkipped(step.name, "no rewrite made the culprit faster"))

    def _split(self, step: Step, later: Sequence[Step]) -> None:
        split(self.standing, step, self._forms.for_step(step, self._context), once_they_fit=self._early.stop_all)

    def _measure_for_offer(self, step: Step) -> None:
        result = self._context.result_of(self._start(step, self._forms.for_step(step, self._context), "probe"))
        if result.built and step.concedes:
            message = (
                f"An engine that {_WHAT_IS_GIVEN_UP[step.concedes]} builds in {format_seconds(result.seconds)}. "
                f"If that will do, add --allow {step.concedes}."
            )
            self._context.report("offer", message)
