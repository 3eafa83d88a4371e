"""Reasons not to spend a budget on a step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from buildprof.records.settings import Settings
from buildprof.records.timeline import WORK_NAMES, Timeline, main_work_in
from buildprof.records.trials import BuilderInfo
from buildprof.records.units import format_seconds

from .failures import folding_did_help, folding_might_help
from .forms import Forms, same_graph
from .shortage import may_cure, what_ran_out
from .standing import Standing
from .strategy import Step

_LEAST_SHARE_WORTH_REACHING = 0.15
_BUDGETS_KEPT_FOR_A_STEP = 0.6  # for each later build or split that is not optional


def cannot_apply(step: Step, builder: BuilderInfo, settings: Settings, max_pieces: int, *, first: bool) -> str | None:
    """What rules a step out before anything is built. The first step is a baseline, so it need change nothing."""
    if builder.kind not in step.builders:
        if builder.kind != "rtx":
            return "it is for TensorRT-RTX only"
        return "TensorRT-RTX times no tactics, so this changes nothing" if step.set else "it is for classic TensorRT"
    if step.action == "split" and max_pieces == 1:
        return "--max-pieces 1 forbids splits"
    if step.action == "split" and not step.pieces:
        return None
    changes = step.changes(settings, builder)
    if (step.concedes == "precision" and not changes) or (step.one_precision and "layer_precisions" not in changes):
        return "there is no choice of precision to narrow"
    if step.one_precision and builder.cannot_run:
        return f"its outputs could not be checked: {builder.cannot_run}"
    if step.set and step.action != "split" and not first and not changes:
        lacking = [name.replace("_", " ") for name in step.set if name in builder.lacks]
        return f"this builder has no setting for {' or '.join(lacking)}" if lacking else "your settings already do this"
    return None


def cannot_reach(step: Step, timeline: Timeline) -> str | None:
    work = timeline.forecast.work if timeline.forecast else timeline.work
    total, reached = sum(work.values()), sum(work.get(kind, 0.0) for kind in step.reached_work)
    # Without a forecast, nothing bounds the layer that the build was stuck in.
    if not timeline.forecast and any(not it.finished and it.work in step.reached_work for it in timeline.layers):
        return None
    if not step.reaches or not total or reached >= _LEAST_SHARE_WORTH_REACHING * total:
        return None
    main = main_work_in(work)
    return f"{work[main] / total:.0%} of the time went into {WORK_NAMES[main]}, which this does not reach"


@dataclass(frozen=True)
class Skipper:
    standing: Standing
    forms: Forms
    first: Step

    def reason(self, step: Step, later: Sequence[Step], *, started: bool) -> str | None:
        """`started`: its build is running already, so only the evidence can count against it."""
        if reason := self.ruled_out(step) or self._leaves_the_culprit(step):
            return reason
        if started:
            return None
        return self._saves_too_little(step) or self._time_is_kept(step, later) or self.repeats_a_miss(step)

    def ruled_out(self, step: Step) -> str | None:
        standing, context = self.standing, self.standing.context
        first = step is self.first
        if reason := cannot_apply(step, context.builder, context.settings, context.max_pieces, first=first):
            return reason
        if step.concedes == "shapes" and self.forms.pinned_profiles == self.forms.original.profiles:
            return "the shapes are fixed already"
        if not standing.misses:
            wrong_as_given = standing.wrong and step.concedes != "precision" and not step.from_command
            return "the engine's outputs are wrong, and this would not change that" if wrong_as_given else None
        miss = standing.misses[-1]
        if step.reaches == ("gpu_memory",) and miss.result.status != "out_of_memory":
            return "the build did not run out of GPU memory"
        if miss.result.status == "failed":
            return None if self._may_cure_the_failure(step) else "the build fails, and this would not change that"
        if step.pieces and step.optional and miss.result.status == "out_of_memory":
            return "pieces that build at once need no less memory"
        if miss.result.status == "out_of_memory":
            if may_cure(step, miss.result, context.settings, miss.variant.model.weight_bytes):
                return None
            if standing.misses[0].result.status == "out_of_memory":  # otherwise time is a problem too
                return f"the build ran out of {what_ran_out(miss.result)}, and this would not change that"
        if step.action == "rewrite" and not standing.culprits:
            return "no culprit was located"
        return cannot_reach(step, miss.result.timeline) or self._pieces_would_queue(step)

    def _pieces_would_queue(self, step: Step) -> str | None:
        standing, context = self.standing, self.standing.context
        pieces = min(step.pieces or 0, context.max_pieces)
        if not step.optional or context.jobs_for(cpu_bound=standing.compiler_bound) >= pieces:
            return None
        if context.gate.jobs < pieces:
            return f"it needs --jobs {pieces}, so that its pieces build at once"
        return "its pieces would time tactics, so they could not share a GPU"

    def _may_cure_the_failure(self, step: Step) -> bool:
        miss = self.standing.misses[-1]
        if (step.from_command or (step.action == "build" and "workspace_bytes" in step.set)) and miss.result.parsed:
            return True
        model = miss.variant.model
        # The first tests need no wait for the simplifiers, so that a hopeless model ends at once.
        return (
            step.only_simplifies
            and miss.variant is self.forms.original
            and folding_might_help(miss.result, model)
            and folding_did_help(miss.result, model, self.forms.for_step(step, self.standing.context).model)
        )

    def _leaves_the_culprit(self, step: Step) -> str | None:
        standing = self.standing
        slow = [culprit for culprit in standing.culprits if culprit.seconds > standing.context.budget]
        if not slow or not step.only_simplifies or standing.failed:
            return None
        variant = self.forms.for_step(step, standing.context)
        survives = not variant.rewrites and any(culprit.survives_in(variant) for culprit in slow)
        return "simplifying leaves the culprit as it is" if survives else None

    def _saves_too_little(self, step: Step) -> str | None:
        misses = self.standing.misses
        forecast = misses[0].result.timeline.forecast if misses and not self.standing.failed else None
        if forecast is None or not step.optional or not step.reaches:
            return None
        at_best = forecast.seconds - step.saves * sum(forecast.work.get(kind, 0.0) for kind in step.reached_work)
        if at_best <= self.standing.context.budget:
            return None
        return f"by the forecast, it would still take {format_seconds(at_best)} at best"

    def _time_is_kept(self, step: Step, later: Sequence[Step]) -> str | None:
        context = self.standing.context
        essential = [it for it in later if it.action in ("build", "split") and not (it.optional or self.ruled_out(it))]
        needed = context.budget * (1 + _BUDGETS_KEPT_FOR_A_STEP * len(essential))
        if step.optional and essential and context.seconds_left < needed:
            return f"the time left is kept for '{essential[0].name}'; a longer --deadline would let this run"
        return None

    def repeats_a_miss(self, step: Step) -> str | None:
        context = self.standing.context
        variant = None if step.concedes == "shapes" else self.forms.for_step(step, context)
        if context.seconds_left <= 0:
            return "the deadline has passed"
        alike = [miss.variant for miss in self.standing.misses if miss.settings == context.settings_for(step)]
        if step.action == "build" and variant and any(same_graph(other, variant) for other in alike):
            return "it would repeat an earlier trial" if step.set else "simplifying changed nothing"
        return None
