"""The whole model in one engine, with a step's settings."""

from __future__ import annotations

import math

from buildprof.bottleneck.failures import folding_did_help, folding_might_help
from buildprof.schema.findings import Finding
from buildprof.schema.settings import Settings
from buildprof.schema.shapes import pinned_profiles
from buildprof.transforms.base import Plan, Transforms
from buildprof.transforms.simplify import PinShapes, Simplify
from buildprof.util.units import format_seconds

from ..attempts import Attempt, Proposal
from ..evidence import Answer, Evidence, Skip
from ..skip_reasons import check_it_can_help, has_compiled_blocks, seconds_at_best
from ..strategy import GIVES_UP, Step
from . import Facts

FACTS = Facts("build the {model} model")
_FAR_PAST_THE_BUDGET = 2
_MOST_NODES_LEFT_TO_FIT = 0.8
_MOST_NODES_LEFT_TO_OVERTAKE = 0.5  # with no budget, it has to end before the user's build, which began earlier


def propose(step: Step, seen: Evidence) -> Answer:
    if own := seen.attempts_of(step):
        if own[-1].outcome is None:
            return None
        if step.concedes or own[-1].outcome != "wrong" or own[-1].plan.transforms in ((), seen.mended):
            raise Skip(finding=_offer(step, own[-1]))
    # Each precision is another compile of all the blocks, so that saving is known before the user's build looks slow.
    is_from_the_graph = step.only_drops_mixed_precision and seen.baseline is not None and not seen.is_slow
    if is_from_the_graph and not has_compiled_blocks(seen.layout):
        return None
    if step.only_simplifies and seen.baseline and not seen.failure:
        seen.simplified()  # every later step starts from it
    if not _may_get_past_the_error(step, seen):
        check_it_can_help(step, seen)
    plan = seen.plan_for(step, () if is_from_the_graph else _base(step, seen))
    only_offered = step.concedes not in (None, *seen.options.allowed)
    if reason := _evidence_against(step, plan, seen):
        raise Skip("" if own else reason)
    if only_offered and seen.fits:
        raise Skip
    is_early = step.only_simplifies and seen.baseline and not seen.is_slow
    if is_early and not seen.compiler_bound:
        return None
    return Proposal(
        plan,
        expected_seconds=seconds_at_best(step, seen),
        compiler_bound=is_from_the_graph or (seen.baseline is not None and seen.compiler_bound and not step.set),
        may_overrun=not (step.optional or step.from_command or only_offered)
        or not (seen.baseline and seen.options.stated_budget),
        only_timed=only_offered,
    )


def _base(step: Step, seen: Evidence) -> Transforms:
    if step.concedes != "shapes":
        return seen.base_for(step)
    if pinned_profiles(seen.original.profiles) == seen.original.profiles:
        raise Skip("the shapes are fixed already")
    return PinShapes(), Simplify(() if seen.options.keeps_weight_names else seen.options.simplifiers)


def _may_get_past_the_error(step: Step, seen: Evidence) -> bool:
    miss = next(reversed(seen.misses), None)
    if not (miss and miss.worst and miss.variant and miss.worst.status == "failed"):
        return False
    model = miss.variant.model
    is_the_start = miss.plan.transforms == seen.mended if seen.mended else not seen.is_a_copy(miss)
    if step.from_command or "workspace_bytes" in step.set:
        return miss.worst.parsed and step.reaches != ("gpu_memory",)
    # The first tests need no wait for the simplifiers, so that a hopeless model ends at once.
    if not (step.only_simplifies and is_the_start and folding_might_help(miss.worst, model)):
        return False
    return (base := seen.base_for(step)) != seen.mended and folding_did_help(
        miss.worst, model, seen.variant(base).model
    )


def _evidence_against(step: Step, plan: Plan, seen: Evidence) -> str | None:
    budget, diagnosis = seen.options.budget, seen.diagnosis
    if seen.attempt_at(plan):
        return "simplifying changed nothing" if step.only_simplifies else "it would repeat an earlier trial"
    for other in seen.attempts:
        if other.missed and other.outcome not in ("failed", "out_of_memory") and _is_no_slower(other, plan, budget):
            return f"'{other.label}' has less to do, and did not fit"
    if seen.fits and any(it.is_whole and it.missed and it.rank >= seen.best.rank for it in seen.attempts if seen.best):
        return "a later step has missed"
    if not (step.only_simplifies and step.optional and seen.baseline) or seen.failure:
        return None
    variant, before = seen.variant(plan.transforms), seen.original.model
    most = _MOST_NODES_LEFT_TO_FIT if seen.options.stated_budget else _MOST_NODES_LEFT_TO_OVERTAKE
    if variant.model.size > most * before.size and variant.model.inputs == before.inputs:
        return "simplifying leaves most of the model as it is"
    if diagnosis and any(
        it.seconds > seen.options.slow_seconds and it.survives_in(variant) for it in diagnosis.culprits
    ):
        return "simplifying leaves the culprit as it is"
    if seen.fits and diagnosis and diagnosis.located and diagnosis.located.seconds > _FAR_PAST_THE_BUDGET * budget:
        return "by the probes, it cannot fit"
    return None


def _is_no_slower(other: Attempt, plan: Plan, budget: float) -> bool:
    """Whether it is the same model, or one block of it, with settings that are at least as quick."""
    if other.plan.compiles_repeats_once:
        is_no_larger = any(build.seconds >= budget for build in other.builds)
    else:
        is_no_larger = other.plan.transforms == plan.transforms
    mine, theirs = _effort(plan.settings), _effort(other.plan.settings)
    narrower = all(a <= b for a, b in zip(theirs, mine, strict=True))
    return is_no_larger and (other.plan.settings == plan.settings or (narrower and theirs != mine))


def _effort(settings: Settings) -> tuple[float, ...]:
    """What a build has to do, in each of the ways that steps narrow."""
    level = 3 if settings.optimization_level is None else settings.optimization_level
    sources = math.inf if settings.tactic_sources is None else len(settings.tactic_sources)
    tactics = (settings.max_tactics or math.inf, sources) if level else (0, 0)
    precisions = 1 if settings.layer_precisions else 1 + settings.fp16 + settings.bf16 + settings.int8
    return level, precisions, settings.tiling_level or 0, *tactics


def _offer(step: Step, attempt: Attempt) -> Finding | None:
    if not (step.concedes and attempt.proposal.only_timed and attempt.is_built):
        return None
    message = f"An engine that {GIVES_UP[step.concedes]} builds in {format_seconds(attempt.seconds)}."
    return Finding("offer", f"{message} If that will do, add --allow {step.concedes}.")
