"""Repeated blocks as one Scan or Loop over their stacked weights: one engine, of which one block is compiled."""

from __future__ import annotations

from msgspec.structs import replace

from buildprof.graph.scratch import TransformError
from buildprof.transforms.base import Transforms
from buildprof.transforms.roll import RollBlocks, can_scan
from buildprof.transforms.simplify import Simplify

from ..attempts import Attempt, Proposal
from ..evidence import Answer, Evidence, Skip
from ..skip_reasons import blocks_are_slow, cannot_apply
from ..strategy import Step
from . import Facts

FACTS = Facts("roll its identical blocks into one, and build that", RollBlocks, plans_from_the_graph=True)
# Each turn copies a block's weights out of the stack. Above this, that costs more than running the block does.
_MOST_BYTES_IN_A_BLOCK = 4 << 20


def propose(step: Step, seen: Evidence) -> Answer:
    if own := seen.attempts_of(step):
        return _follow_up(step, own[-1], seen)
    if not blocks_are_slow(step, seen):
        return None
    if (
        step.optional
        and (run := seen.layout.longest)
        and seen.layout.weight_bytes_of_a_block(run) > _MOST_BYTES_IN_A_BLOCK
    ):
        raise Skip("its blocks are so wide that a rolled engine would run several times slower")
    how = RollBlocks(can_scan(seen.options.traits, seen.original.profiles))
    transforms: Transforms = (Simplify(()), how)
    try:
        seen.variant(transforms)
    except TransformError:
        # Folding does away with differences between blocks, but a quicker cure should not wait for that.
        if seen.best or (seen.baseline and not seen.is_slow) or not (base := seen.base_for(step)):
            raise
        seen.variant(transforms := (*base, how))
    return _proposal(step, transforms, seen)


def _proposal(step: Step, transforms: Transforms, seen: Evidence, label: str = "") -> Proposal:
    return Proposal(seen.plan_for(step, transforms), label, compiler_bound=True, may_overrun=True)


def _follow_up(step: Step, last: Attempt, seen: Evidence) -> Answer:
    *base, how = last.plan.transforms
    if last.outcome in ("failed", "wrong") and how == RollBlocks(scan=True) and "numerics" not in last.plan.changes:
        return _proposal(step, (*base, RollBlocks(scan=False)), seen)
    # Casts between precisions cost at every turn, and a second precision costs a second compilation.
    narrower = replace(step, no_mixed_precision=True, set={})
    is_wanted = (last.fits and last.latency) or (last.missed and last.outcome in (None, "too_slow", "accepted"))
    if (
        is_wanted
        and not step.no_mixed_precision
        and not cannot_apply(narrower, seen.options, first=False, among=[step])
    ):
        label = f"{step.name}, no mixed precision"
        return _proposal(replace(step, no_mixed_precision=True), last.plan.transforms, seen, label)
    return None
