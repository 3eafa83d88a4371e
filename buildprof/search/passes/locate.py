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
    if options.traits.times_tactics:  # there, a probe's time varies by more than a part of a block costs
        return None
    return None if is_explained or (options.first and not options.always_locate) else Probe(of_blocks=True)


def _may_have_a_culprit(diagnosis: Diagnosis, seen: Evidence) -> bool:
    """Where one block and all else built quickly, only a part that is most of a block is worth narrowing down."""
    if seen.options.always_locate or not diagnosis.is_explained_by_its_blocks:
        return True
    costs = diagnosis.block_costs
    return not seen.options.traits.times_tactics and diagnosis.blocks_probed and bool(not costs or dearest_part(costs))
