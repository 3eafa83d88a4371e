"""Each recurrence that the export unrolled as one Scan or Loop, of which one step is compiled. It needs no probe."""

from __future__ import annotations

from buildprof.bottleneck.verdict import recurrence_finding
from buildprof.graph.scratch import TransformError
from buildprof.transforms.base import Transforms
from buildprof.transforms.roll import RollLoops, can_scan

from ..attempts import Proposal
from ..evidence import Answer, Evidence, Skip
from ..skip_reasons import check_it_can_help
from ..strategy import Step
from . import Facts

FACTS = Facts("roll the loops that its export unrolled, and build that", RollLoops, plans_from_the_graph=True)


def propose(step: Step, seen: Evidence) -> Answer:
    """From the user's own graph first: merging common subexpressions can break up a loop's steps."""
    if not (own := seen.attempts_of(step)):
        check_it_can_help(step, seen)
        return _rolled(step, (), seen, scan=can_scan(seen.options.traits, seen.original.profiles))
    last, (*base, how) = own[-1], own[-1].plan.transforms[len(seen.mended) :]
    if last.outcome in ("failed", "wrong") and how == RollLoops(scan=True) and not base:
        return _rolled(step, (), seen, scan=False)
    is_too_slow = last.missed and last.outcome not in ("failed", "wrong")
    if is_too_slow and not base and step.model == "simplified" and (simplified := seen.simplified()):
        return _rolled(step, simplified, seen, scan=how == RollLoops(scan=True))
    if last.outcome:
        raise _naming_the_loops(seen)
    return None


def _rolled(step: Step, base: Transforms, seen: Evidence, *, scan: bool) -> Proposal:
    try:
        seen.variant(transforms := (*base, RollLoops(scan)))
    except TransformError as reason:
        raise _naming_the_loops(seen, str(reason)) from None
    label = f"{step.name} and simplified" if base else ""
    return Proposal(seen.plan_for(step, transforms), label, compiler_bound=True, may_overrun=True)


def _naming_the_loops(seen: Evidence, reason: str = "") -> Skip:
    found = seen.original.recurrences  # known by now
    return Skip(reason, recurrence_finding(seen.original, found) if found and seen.is_slow else None)
