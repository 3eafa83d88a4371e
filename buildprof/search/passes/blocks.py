"""When it is worth compiling a model's repeated blocks only once, whether by rolling or by sharing them."""

from __future__ import annotations

from buildprof.graph.structure.block_layout import Layout

from ..evidence import Answer, Evidence, NeedStructure, Skip
from ..strategy import Step
from .skip_reasons import cannot_apply, is_due, ruled_out

_LEAST_SHARE_REPEATED = 0.5


def has_few_blocks(seen: Evidence) -> bool:
    """Known to have too few for compiling each kind once to be a cure."""
    return seen.structure is not None and seen.structure.share_repeated < _LEAST_SHARE_REPEATED


def repeated_blocks(step: Step, seen: Evidence) -> Layout | Answer:
    """The model's blocks, as soon as the baseline looks slow in the compiler. Until then, what to answer."""
    if reason := cannot_apply(step, seen.options, first=False, among=seen.steps):
        return Skip(reason)
    if (not is_due(seen) and not seen.looks_slow) or any(it.action in ("loops", "workspace") for it in seen.busy):
        return ()
    if seen.structure is None:
        return NeedStructure()
    if has_few_blocks(seen):
        return Skip("the model has too few repeated blocks")
    if reason := ruled_out(step, seen):
        return Skip(reason)
    return seen.structure if seen.compiler_bound or is_due(seen) else ()
