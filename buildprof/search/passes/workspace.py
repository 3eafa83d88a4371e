"""A larger workspace, for a build that the user's limit leaves without a tactic. It grows until the model builds."""

from __future__ import annotations

import dataclasses
import re

from msgspec.structs import replace

from buildprof.schema.findings import Finding
from buildprof.transforms.base import Change
from buildprof.util.units import format_seconds

from ..attempts import Attempt, Proposal
from ..evidence import Answer, Evidence, Skip
from ..strategy import Step
from . import Facts

FACTS = Facts("if yours is too small, find one that will do (only offered, unless you give --allow workspace)")
_SMALLEST, _LARGEST, _GROWTH = 16 << 20, 256 << 30, 4
_STATED_NEED = re.compile(r"requested size of (\d+)", re.IGNORECASE)


def propose(step: Step, seen: Evidence) -> Answer:
    """Without --allow, the build is only timed."""
    if seen.options.settings.workspace_bytes is None:
        raise Skip("you have not limited the workspace")
    own, allowed = seen.attempts_of(step), "workspace" in seen.options.allowed
    last = own[-1] if own else next((it for it in seen.misses if _needs_more(it)), None)
    if last is None:
        raise Skip
    if last.outcome is None:
        return None
    if not _needs_more(last):
        raise Skip(finding=_offer(last))
    tried = last.plan.settings.workspace_bytes
    assert last.worst and tried
    needed = max([_SMALLEST, _GROWTH * tried, *map(int, _STATED_NEED.findall(last.worst.error))])
    if tried >= (seen.options.builder.gpu_memory or _LARGEST):
        raise Skip("no workspace was large enough")
    size = 1 << (needed - 1).bit_length()
    # Once allowed, it is the user's own build again, and speaks for later steps.
    changes = last.plan.changes | frozenset[Change](() if allowed else ["contract"])
    plan = dataclasses.replace(last.plan, settings=replace(last.plan.settings, workspace_bytes=size), changes=changes)
    return Proposal(plan, f"{step.name} ({_as_a_flag(size)})", may_overrun=allowed, only_timed=not allowed)


def _as_a_flag(size: int) -> str:
    return f"{size >> 30}GiB" if size >> 30 else f"{size >> 20}MiB"


def _needs_more(attempt: Attempt) -> bool:
    return attempt.outcome == "out_of_memory" and attempt.worst is not None and attempt.worst.short_of == "workspace"


def _offer(attempt: Attempt) -> Finding | None:
    size = attempt.plan.settings.workspace_bytes
    if not (size and attempt.proposal.only_timed and attempt.is_built):
        return None
    message = f"With --workspace {_as_a_flag(size)} the model builds in {format_seconds(attempt.seconds)}."
    return Finding("offer", f"{message} If that will do, give it, or add --allow workspace.")
