"""The whole model, with the nodes that the builder refuses rewritten. It goes on for as long as that changes more."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from buildprof.bottleneck.failures import guilty_nodes
from buildprof.graph.mends.catalogue import KINDS, QUANTIZED_FOR_A_CPU
from buildprof.graph.mends.checked import MendedVariant, NothingToMend
from buildprof.graph.mends.mode_inputs import mode_inputs
from buildprof.graph.scratch import Mismatch
from buildprof.graph.walk import all_nodes
from buildprof.schema.findings import Finding
from buildprof.transforms.mend import Mend
from buildprof.util.child_process import killed_from_outside
from buildprof.util.units import listed

from ..attempts import Attempt, Proposal
from ..evidence import Answer, Evidence, Skip
from ..strategy import Step
from . import Facts

FACTS = Facts("if the builder refuses nodes, rewrite them, and build that", Mend)
_MOST_NODES_NAMED = 3


def propose(step: Step, seen: Evidence) -> Answer:
    last, original = seen.baseline, seen.original.model
    if not (last and last.variant and last.worst and last.outcome in ("failed", "wrong")):
        raise Skip
    if killed_from_outside(last.worst.error) or any(
        it.op_type in QUANTIZED_FOR_A_CPU for it in original.nodes.values()
    ):
        raise Skip
    before, modes = last.plan.transform(Mend) or Mend(), mode_inputs(original)
    values = {
        name: {int(it[name].item()) for it in seen.examples} for name in modes if "values" in seen.options.allowed
    }
    pinned = {name: min(each) for name, each in values.items() if len(each) == 1}
    for refused in _suspects(set(before.refused), last):
        how = Mend(tuple(sorted(refused)), tuple(pinned.items()))
        try:
            variant = seen.variant((how,))
        except NothingToMend as nothing:
            declined = nothing.declined
            continue
        except Mismatch as mismatch:
            raise Skip(finding=Finding("mend_set_aside", f"The model could not be mended: {mismatch}.")) from None
        assert isinstance(variant, MendedVariant)
        if variant.model.digest != last.variant.model.digest:
            return Proposal(seen.plan_for(step, (how,)), may_overrun=True)
        declined = variant.mended.declined
    raise Skip(finding=_what_is_left(declined, [it for it in modes if it not in pinned], last))


def _suspects(refused: set[str], last: Attempt) -> Iterator[set[str]]:
    """Ever more ops: none that is new, those that the parser names, and then any that some builders refuse."""
    assert last.worst and last.variant
    yield refused
    if last.outcome == "failed":
        ops = {it.name: it.op_type for it in all_nodes(last.variant.model.proto.graph)}
        guilty = {ops[name] for name in guilty_nodes(last.worst, last.variant.model)}
        if not last.worst.parsed:  # of a node in a body, it may name only the op
            yield (refused := refused | guilty | set(re.findall(r"\w+", last.worst.error)).intersection(ops.values()))
        yield refused | {op for it in KINDS if it.only_if_refused for op in it.ops}.intersection(ops.values())


def _what_is_left(declined: Mapping[str, str], modes: list[str], last: Attempt) -> Finding | None:
    assert last.worst and last.variant
    if last.outcome != "failed" or not declined:
        return None
    guilty = guilty_nodes(last.worst, last.variant.model)
    names = [it for it in (*guilty, *last.variant.model.user_names(guilty)) if it in declined] or list(declined)
    reasons = [f"'{name}' was not mended: {declined[name]}." for name in list(dict.fromkeys(names))[:_MOST_NODES_NAMED]]
    if modes:
        reasons.append(
            f"If {listed([repr(it) for it in modes])} will always be the same, give an example with --inputs, and add "
            "--allow values: the engine then has only the branch for that."
        )
    return Finding("not_mended", " ".join(reasons))
