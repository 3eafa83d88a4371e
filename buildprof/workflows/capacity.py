"""How much of this machine a run may use."""

from __future__ import annotations

import os

import psutil

from buildprof.builder.workers import default_memory_limit
from buildprof.records.trials import BuilderInfo
from buildprof.records.units import parse_size

_MOST_DEFAULT_JOBS = 8
_MEMORY_FOR_A_JOB = {"rtx": 1 << 30, "tensorrt": 9 << 30}  # before the weights; classic takes half of it just to start
_COPIES_OF_THE_WEIGHTS = 3  # the parser's, the builder's and the plan's


def memory_limit(memory: str | int | None) -> int:
    return default_memory_limit() if memory is None else parse_size(memory, "--memory")


def default_jobs(builder: BuilderInfo, weight_bytes: int) -> int:
    """RTX takes one core a build. On classic TensorRT, only builds that compile go beyond one to a GPU."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    need = _MEMORY_FOR_A_JOB[builder.kind] + _COPIES_OF_THE_WEIGHTS * weight_bytes
    if builder.kind == "rtx":
        wanted = min(cores, _MOST_DEFAULT_JOBS)
    else:
        wanted = max(len(builder.gpus), min(cores // 2, builder.gpu_memory // need, _MOST_DEFAULT_JOBS))
    return max(1, min(wanted, psutil.virtual_memory().available // need))
