"""Probe builds, to name the ops in a silent gap."""

from __future__ import annotations

from buildprof.bottleneck.block_verdict import dearest_part
from buildprof.bottleneck.diagnosis import Diagnosis

from ..evidence import Answer, Evidence, Probe, Skip
from ..strategy import Step
from . import Facts

FACTS = Facts("probe for the ops behind a silent gap", only_explains=True)


def propose(step: Step, seen: Evidence) -> Answer:
    diagnosis, options = seen.diagnosis, seen.options
    if diagnosis is None:
        return None
    may_be_pointless = not diagnosis.probed or diagnosis.result.status == "out_of_memory"
    if may_be_pointless and (reason := diagnosis.why_not_probe(always=options.always_locate)):
        raise Skip(reason)
    if not diagnosis.probed and _may_have_a_culprit(diagnosis, seen):
        return Probe()
    is_explained = diagnosis.blocks_probed or diagnosis.is_narrowed_down or diagnosis.broke
    is_asked_for = options.always_locate or not (options.first or options.traits.times_tactics)
    return Probe(of_blocks=True) if is_asked_for and not is_explained else None


def _may_have_a_culprit(diagnosis: Diagnosis, seen: Evidence) -> bool:
    """Where one block and all else built quickly, only a part that is most of a block is worth narrowing down."""
    if not diagnosis.is_explained_by_its_blocks:
        return True
    if seen.options.traits.times_tactics:
        return False
    costs = diagnosis.block_costs
    return seen.options.always_locate or (diagnosis.blocks_probed and bool(not costs or dearest_part(costs)))
