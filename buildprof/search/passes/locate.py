"""Probe builds, to name the ops in a silent gap."""

from __future__ import annotations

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
    if not diagnosis.probed and (options.always_locate or not diagnosis.is_explained_by_its_blocks):
        return Probe()
    # Timing a block's parts takes a minute. Where tactics are timed, a probe varies by more than a part costs.
    is_wanted = options.always_locate and not options.traits.times_tactics
    is_explained = diagnosis.blocks_probed or diagnosis.is_narrowed_down or diagnosis.broke
    return Probe(of_blocks=True) if is_wanted and not is_explained else None
