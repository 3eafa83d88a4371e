"""The whole model, with exact rewrites of the culprits that probes have located."""

from __future__ import annotations

from ..attempts import Proposal
from ..evidence import Answer, Evidence, Need, Probe, Skip
from ..strategy import Step
from .skip_reasons import cannot_apply, is_due, ruled_out

DOES = "rewrite what was located, and build that"


def propose(step: Step, seen: Evidence) -> Answer:
    diagnosis = seen.diagnosis
    if reason := cannot_apply(step, seen.options, first=False):
        return Skip(reason)
    if seen.attempts_of(step) or not is_due(seen) or any(it.only_explains for it in seen.busy):
        return ()
    if not (diagnosis and diagnosis.culprits):
        return Skip(ruled_out(step, seen) or "no culprit was located")
    if reason := ruled_out(step, seen):
        return Skip(reason)
    if diagnosis.cure is None:
        # Folding shows a rewrite its constants, but merging common subexpressions can break up a loop's steps.
        simplified = seen.simplified()
        return simplified if isinstance(simplified, Need) else Probe(tuple(dict.fromkeys([simplified, ()])))
    if not diagnosis.cure:
        return Skip("no rewrite made the culprit faster")
    return [
        Proposal(seen.plan_for(step, diagnosis.cure), compiler_bound=seen.compiler_bound, goes_on=not step.optional)
    ]
