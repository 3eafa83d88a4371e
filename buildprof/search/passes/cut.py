"""Two engines, for a model that the builder refuses and that computes a size from its data."""

from __future__ import annotations

from buildprof.graph.dataflow import shape_operands
from buildprof.graph.partition.data_sizes import sizes_from_data, sizes_seen
from buildprof.schema.findings import Finding
from buildprof.transforms.cut_at_sizes import CutAtSizes

from ..attempts import Proposal
from ..evidence import Answer, Evidence, Skip
from ..strategy import Step
from . import Facts

FACTS = Facts("if it is refused, cut it where a size is computed from the data", CutAtSizes)
_ROOM_FOR_OTHER_INPUTS = 2


def propose(step: Step, seen: Evidence) -> Answer:
    if seen.attempts_of(step) or not (seen.failure and seen.failure.outcome == "failed"):
        raise Skip
    variant, most = seen.variant(()), seen.options.max_data_size
    if variant.flow.position.keys().isdisjoint(
        it for node in variant.model.nodes.values() for it in shape_operands(node)
    ):
        raise Skip
    if not (sizes := seen.known((sizes_from_data, variant), lambda: sizes_from_data(variant))):
        raise Skip
    values = seen.known((sizes_seen, variant), lambda: sizes_seen(variant, sizes, seen.examples))
    for name, each in values.items():
        if min(each) < 1 or max(each) > (most or max(each)):
            inputs = "your --inputs" if seen.examples else "made-up inputs"
            found = f"'{name}' is a size that is computed from the data: {min(each):,} to {max(each):,} for {inputs}."
            remedy = "For two engines it must lie between 1 and --max-data-size. Raise that, or give other --inputs."
            raise Skip(finding=Finding("data_size_out_of_range", f"{found} {remedy}"))
    bounds = ((name, (1, each[0], most or _ROOM_FOR_OTHER_INPUTS * max(each))) for name, each in values.items())
    return Proposal(seen.plan_for(step, (CutAtSizes(tuple(bounds)),)), may_overrun=True)
