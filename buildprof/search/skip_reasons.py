"""Reasons not to spend time on a step, which hold for every pass."""

from __future__ import annotations

import math
from collections.abc import Sequence

from buildprof.buildlog.findings.remedies import what_ran_out
from buildprof.graph.structure.block_layout import Layout
from buildprof.schema.options import Options
from buildprof.schema.settings import PRECISION_FLAGS
from buildprof.schema.timeline import WORK_NAMES, Work, main_work_in
from buildprof.schema.traits import COPIES_OF_THE_WEIGHTS
from buildprof.schema.trials import TrialResult

from .build_pace import expected_work
from .evidence import Evidence, Skip
from .passes import facts_of
from .strategy import Step

RENAMES_WEIGHTS = "it would rename weights, and your own ONNX must be able to refit the engine"
_LEAST_SHARE_WORTH_REACHING = 0.15
_LEAST_SHARE_REPEATED = 0.5
_ROOM_FOR_WEIGHTS = 0.7  # of the memory that a build was seen to have
# What is left of a ForeignNode's time on 8.6, at the least: at level 0, and with one precision in place of two.
_LEFT_BY_A_LOWER_LEVEL, _LEFT_BY_NO_MIXED_PRECISION = 0.6, 0.4


def cannot_apply(step: Step, options: Options, *, first: bool, among: Sequence[Step] = ()) -> str | None:
    """What rules a step out before anything is built. The first step is a baseline, so it need change nothing."""
    builder, applies = options.builder, facts_of(step).applies
    if builder.kind not in step.builders:
        if options.traits.times_tactics:
            return "it is for TensorRT-RTX only"
        return "TensorRT-RTX times no tactics, so this changes nothing" if step.set else "it is for classic TensorRT"
    if applies and applies.cuts_the_model and options.max_pieces == 1:
        return "--max-pieces 1 forbids splits"
    if options.keeps_weight_names and (applies.renames_weights if applies else step.only_simplifies and not first):
        return RENAMES_WEIGHTS
    changes = step.changes(options.settings, builder)
    forces_16_bits = step.no_mixed_precision and "layer_precisions" in changes
    if step.concedes == "precision" and not changes:
        return "there is no choice of precision to narrow"
    if (
        step.no_mixed_precision
        and not (forces_16_bits or step.set or first)
        and (reason := _adds_nothing(step, options, among))
    ):
        return reason
    if forces_16_bits and (cannot_run := builder.cannot_run or options.settings.why_not_runnable(builder.lacks)):
        return f"its outputs could not be checked: {cannot_run}"
    if step.set and not (step.pieces or facts_of(step).is_a_last_resort or first or changes):
        main = next(iter(step.set))
        lacking = f"this builder has no setting for {main.replace('_', ' ')}"
        return lacking if main in builder.lacks else "your settings already do this"
    return None


def needs_a_budget(step: Step, options: Options) -> bool:
    """With none, nothing is given up for as long as the user's build may end."""
    gives_up = step.narrows_the_search or facts_of(step).is_a_last_resort
    return gives_up and options.stated_budget is None and step.concedes not in options.allowed


def _adds_nothing(step: Step, options: Options, among: Sequence[Step]) -> str | None:
    """Of a step that finds no precision to narrow. Where there is only one already, the rest of it still applies."""
    if any(getattr(options.settings, name) for name in PRECISION_FLAGS) and not options.traits.strongly_typed:
        return "there is no choice of precision to narrow"
    for other in among:
        is_plain = (
            not (other.no_mixed_precision or other.set or other.concedes) and options.builder.kind in other.builders
        )
        if is_plain and (other.action, other.model, other.pieces) == (step.action, step.model, step.pieces):
            return f"the network is strongly typed, so '{other.name}' is the same build"
    return None


def _reached_work(step: Step, seen: Evidence) -> frozenset[Work]:
    inside = "tactics" in step.reaches and seen.options.traits.tactics_in_compiler
    return step.reached_work | {"compiler"} if inside else step.reached_work


def check_it_can_help(step: Step, seen: Evidence) -> None:
    """Raises Skip by how the whole model has fared. Whether a step may cure an error is for its own pass to say."""
    baseline, result = seen.baseline, seen.slow_build
    if baseline and baseline.outcome == "wrong" and step.concedes != "precision" and not step.from_command:
        raise Skip("the engine's outputs are wrong, and this would not change that")
    if step.reaches == ("gpu_memory",) and not (result and result.status == "out_of_memory"):
        raise Skip("the build did not run out of GPU memory")
    if result and result.status == "failed":
        raise Skip("the build fails, and this would not change that")
    if result and result.status == "out_of_memory":
        if _may_cure_memory(step, result, seen):
            return
        if seen.misses[0].outcome == "out_of_memory":  # otherwise time is a problem too
            raise Skip(f"the build ran out of {what_ran_out(result)}, and this would not change that")
    if not (result and step.reaches and seen.is_slow):
        return
    timeline, reached = result.timeline, _reached_work(step, seen)
    has_only_begun = not timeline.layers and result.seconds < seen.options.traits.seconds_for_a_block
    if result.status == "stopped" and has_only_begun:  # parsing comes first in any build, and says nothing of the rest
        return
    # Without a forecast, nothing bounds the layer that the build is stuck in.
    if not timeline.forecast and any(not it.finished and it.work in reached for it in timeline.layers):
        return
    work = expected_work(timeline)
    total, main = sum(work.values()), main_work_in(work)
    if sum(work.get(kind, 0.0) for kind in reached) < _LEAST_SHARE_WORTH_REACHING * total:
        raise Skip(f"{work[main] / total:.0%} of the time went into {WORK_NAMES[main]}, which this does not reach")


def _may_cure_memory(step: Step, result: TrialResult, seen: Evidence) -> bool:
    """Pieces hold fewer weights, and smaller shapes make smaller tensors. The rest depends on what ran out."""
    applies = facts_of(step).applies
    if (applies and applies.cuts_the_model) or step.concedes == "shapes" or step.from_command:
        return True
    if (workspace := step.set.get("workspace_bytes")) is not None:
        lower = workspace < (seen.options.settings.workspace_bytes or math.inf)
        return result.short_of == ("gpu" if lower else "workspace")
    if step.set.get("optimization_level") == 0:  # it stops at the first tactic that fits
        return result.short_of == "gpu"
    return step.only_simplifies and pieces_for_the_weights(result, seen.original.model.weight_bytes) <= 1


def pieces_for_the_weights(result: TrialResult, weight_bytes: int) -> int:
    """How many pieces leave each one's weights room, in the host memory that this build had."""
    if result.status != "out_of_memory" or result.short_of != "host" or not result.peak_memory:
        return 1
    return math.ceil(COPIES_OF_THE_WEIGHTS * weight_bytes / (_ROOM_FOR_WEIGHTS * result.peak_memory))


def has_compiled_blocks(layout: Layout) -> bool:
    """The graph compiler takes each block that holds attention. Others are timed by layer, and twins only once."""
    return layout.share_repeated >= _LEAST_SHARE_REPEATED and any(
        it.op_type in ("Softmax", "Attention") for it in layout.nodes_in_runs()
    )


def blocks_are_slow(step: Step, seen: Evidence) -> bool:
    """Whether compiling each kind of block once would help. Raises Skip if it cannot; False until that is known."""
    if seen.layout.share_repeated < _LEAST_SHARE_REPEATED:
        raise Skip("the model has too few repeated blocks")
    is_compiled = has_compiled_blocks(seen.layout)
    if not is_compiled or seen.failure or step.narrows_the_search or (seen.baseline and seen.baseline.outcome):
        check_it_can_help(step, seen)
    return is_compiled or seen.compiler_bound or seen.is_slow or seen.baseline is None


def share_of_compiling_saved(step: Step, seen: Evidence) -> float:
    """At best."""
    if seen.options.traits.tactics_in_compiler or not (step.set or step.no_mixed_precision):
        return step.saves
    left = (_LEFT_BY_A_LOWER_LEVEL if step.set else 1) * (_LEFT_BY_NO_MIXED_PRECISION if step.no_mixed_precision else 1)
    return min(step.saves, 1 - left)


def seconds_at_best(step: Step, seen: Evidence) -> float | None:
    """By the baseline's forecast, or by the time that it has taken already."""
    if not (step.reaches and seen.baseline and (result := seen.baseline.worst)) or seen.failure:
        return None
    saved = dict.fromkeys(_reached_work(step, seen), step.saves)
    saved |= {"compiler": share_of_compiling_saved(step, seen)} if "compiler" in saved else {}
    return sum(seconds * (1 - saved.get(kind, 0.0)) for kind, seconds in expected_work(result.timeline).items())
