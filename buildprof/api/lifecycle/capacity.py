"""How much of this machine a run may use."""

from __future__ import annotations

from buildprof.executor.worker_pool import default_memory_limit
from buildprof.schema.traits import traits_of
from buildprof.schema.trials import BuilderInfo
from buildprof.util.cores import usable_cores
from buildprof.util.errors import InputError
from buildprof.util.units import parse_size

_MOST_DEFAULT_JOBS = 8


def check_positive(value: int | None, flag: str) -> None:
    if value is not None and value < 1:
        raise InputError(f"{flag} {value} is too low: give 1 or more.")


def memory_limit(memory: str | int | None) -> int:
    return default_memory_limit() if memory is None else parse_size(memory, "--memory")


def jobs_on_a_gpu() -> int:
    return max(2, min(usable_cores() // 2, _MOST_DEFAULT_JOBS))


def default_jobs(builder: BuilderInfo) -> int:
    """By cores alone, since the scheduler limits builds by memory. One of RTX takes one core."""
    if traits_of(builder).times_tactics:
        return max(len(builder.gpus), jobs_on_a_gpu())
    return min(usable_cores(), _MOST_DEFAULT_JOBS)
