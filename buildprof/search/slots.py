"""Which builds run now: jobs, host memory and turns on the GPUs, handed out in order of priority."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from buildprof.schema.options import Options

# Builds that time tactics spoil each other's timings. Level 0 takes the first tactic that runs, and times `nothing`.
GpuUse = Literal["tactics", "compiling", "nothing"]


@dataclass(frozen=True)
class Claim:
    owner: Hashable
    gpu_use: GpuUse
    memory: int
    started: bool  # it holds its memory, whether or not it runs
    missed: bool = False  # the budget


@dataclass(frozen=True)
class Allotment:
    running: list[Claim]
    short_of_memory: list[Claim]


def allot(claims: Sequence[Claim], options: Options, kept: Claim | None = None) -> Allotment:
    """A job is held back for `kept`, wherever it stands among `claims`, if it can then run."""
    if kept and options.jobs > 1 and kept in (allotment := _allot(claims, options, kept)).running:
        return allotment
    return _allot(claims, options, None)


def _allot(claims: Sequence[Claim], options: Options, kept: Claim | None) -> Allotment:
    running, short = list[Claim](), list[Claim]()
    memory = sum(claim.memory for claim in claims if claim.started)
    for claim in claims:
        held_back = kept is not None and kept is not claim and kept not in running
        rivals = [it for it in running if not _may_share(claim, it, kept)]
        lacks_a_gpu = claim.gpu_use != "nothing" and not _gpus_suffice([*rivals, claim], options.gpus)
        if len(running) + held_back >= options.jobs or lacks_a_gpu:
            continue
        if claim.started or not memory or memory + claim.memory <= options.free_memory:
            running.append(claim)
            memory += 0 if claim.started else claim.memory
        else:
            short.append(claim)
    return Allotment(running, short)


def _may_share(claim: Claim, running: Claim, kept: Claim | None) -> bool:
    """The kept build may time tactics beside builds that only compile.

    It does not wait for them, which might never end. Once it has missed the budget, those that have begun go on too.
    """
    if claim is kept:
        return running.gpu_use == "compiling"
    return running is kept and running.missed and claim.started and claim.gpu_use == "compiling"


def _gpus_suffice(claims: Sequence[Claim], gpus: int) -> bool:
    uses = [claim.gpu_use for claim in claims]
    return not gpus or uses.count("tactics") + ("compiling" in uses) <= gpus
