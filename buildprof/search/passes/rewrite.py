"""The whole model, with exact rewrites of the culprits that probes have located."""

from __future__ import annotations

from buildprof.transforms.rewrite import Rewrite

from ..attempts import Proposal
from ..evidence import Answer, Evidence, Probe, Skip
from ..skip_reasons import check_it_can_help
from ..strategy import Step
from . import Facts

FACTS = Facts("rewrite what was located, and build that", Rewrite)


def propose(step: Step, seen: Evidence) -> Answer:
    if seen.attempts_of(step):
        return None
    check_it_can_help(step, seen)
    if not ((diagnosis := seen.diagnosis) and diagnosis.culprits):
        raise Skip("no culprit was located")
    if diagnosis.cure is None:
        # Folding shows a rewrite its constants, but merging common subexpressions can break up a loop's steps.
        return Probe(tuple(dict.fromkeys([seen.simplified() or seen.mended, seen.mended])))
    if not diagnosis.cure:
        raise Skip("no rewrite made the culprit faster")
    return Proposal(
        seen.plan_for(step, diagnosis.cure), compiler_bound=seen.compiler_bound, may_overrun=not step.optional
    )
