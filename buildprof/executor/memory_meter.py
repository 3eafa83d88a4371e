"""How much memory a run's workers may hold, and how much one needs.

What cannot be measured falls back in this order. The workers' share of a GPU: NVML's figure for each process; all
that has been taken since before they started. A GPU's free memory: NVML's figure; CUDA's when the first worker had
started; the whole GPU. A worker's context: its share of what starting took; `ASSUMED_CONTEXT`.
"""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Struct

from buildprof.schema.traits import COPIES_OF_THE_WEIGHTS
from buildprof.schema.trials import Memory
from buildprof.trt_worker import nvml
from buildprof.util.child_process import Child
from buildprof.util.memory import available_memory

ASSUMED_CONTEXT = 3 << 29  # TensorRT 8.6 with its kernels; 10 takes a third of that
_SMALLEST_CONTEXT, _LARGEST_CONTEXT = 1 << 28, 1 << 31  # beyond these, another process has changed the reading
_FOR_TIMING_TACTICS = 1 << 29
_SECONDS_FRESH = 1.0


class GpuAtStart(Struct, frozen=True):
    """As a worker found a GPU that it builds on."""

    uuid: str
    total: int
    integrated: bool
    free_before: int | None  # it had a context
    free_after: int | None


class _Reading(NamedTuple):
    at: float
    free: Memory
    room: Memory


class MemoryMeter:
    """Its figures mean something once a worker has been noted."""

    def __init__(self, workers: Callable[[], Sequence[Child]]) -> None:
        self.has_measured = self.integrated = False
        self._workers = workers
        self._gpus: Sequence[GpuAtStart] = ()
        self._free_without_us: dict[str, int] = {}
        self._worker_on_host, self._context = 0, math.inf
        self._reading = _Reading(-math.inf, Memory(0, 0), Memory(0, 0))
        self._measuring = threading.Lock()

    def note_started(
        self, worker: Child, gpus: Sequence[GpuAtStart], started_workers: int, can_build: bool = True
    ) -> None:
        """`gpus` is empty for a builder that needs none. One that has yet to load its builder will grow."""
        with self._measuring:
            if not self.has_measured:
                self.integrated = any(gpu.integrated for gpu in gpus)
                self._gpus = () if self.integrated else gpus
                self._free_without_us = {it.uuid: it.free_before for it in gpus if it.free_before is not None}
            self._worker_on_host = max(self._worker_on_host, worker.memory(), 1)
            if self._gpus and gpus:
                context = self._context_of(worker, gpus[0].uuid, started_workers) if can_build else ASSUMED_CONTEXT
                self._context = min(self._context, context)
            self._measure()
            self.has_measured = True

    def _context_of(self, worker: Child, uuid: str, started_workers: int) -> float:
        """Workers that are still starting, or building already, can only make it look larger."""
        if held := _held_by([worker], uuid):
            return held
        before, now = self._free_without_us.get(uuid), nvml.free_memory(uuid)
        if before is None or now is None:
            return ASSUMED_CONTEXT
        return min(max((before - now) / started_workers, _SMALLEST_CONTEXT), _LARGEST_CONTEXT)

    def need(self, weight_bytes: int) -> Memory:
        host = self._worker_on_host + COPIES_OF_THE_WEIGHTS * weight_bytes
        on_gpu = weight_bytes + _FOR_TIMING_TACTICS
        if self.integrated:  # where the context is in the worker's resident memory
            return Memory(host + on_gpu, 0)
        return Memory(host, self._context + on_gpu if self._gpus else 0)

    def room(self) -> Memory:
        return self._latest().room

    def free(self) -> Memory:
        return self._latest().free

    def _latest(self) -> _Reading:
        if time.monotonic() > self._reading.at + _SECONDS_FRESH and self._measuring.acquire(blocking=False):
            threading.Thread(target=self._measure_and_release, daemon=True).start()
        return self._reading

    def _measure_and_release(self) -> None:
        try:
            self._measure()
        finally:
            self._measuring.release()

    def _measure(self) -> None:
        workers = self._workers()
        held, free = sum(it.memory() for it in workers), available_memory()
        gpus = [self._free_and_room(gpu, workers) for gpu in self._gpus]
        free_on_gpus, room_on_gpus = map(sum, zip(*gpus, strict=True)) if gpus else (math.inf, math.inf)
        self._reading = _Reading(time.monotonic(), Memory(free, free_on_gpus), Memory(free + held, room_on_gpus))

    def _free_and_room(self, gpu: GpuAtStart, workers: Sequence[Child]) -> tuple[float, float]:
        free = nvml.free_memory(gpu.uuid)
        if free is None:
            room = gpu.total if gpu.free_after is None else min(gpu.total, gpu.free_after + self._context)
            return room - self._context * len(workers) / len(self._gpus), room
        if held := _held_by(workers, gpu.uuid):
            return free, free + held
        before = self._free_without_us.get(gpu.uuid, free + self._context) if workers else free
        self._free_without_us[gpu.uuid] = int(room := max(before, free))
        return free, room


def how_many_fit(need: Memory, within: Memory) -> int:
    return int(max(0, min([sys.maxsize, *(has / wants for has, wants in zip(within, need, strict=True) if wants)])))


def _held_by(workers: Sequence[Child], uuid: str) -> int:
    by_process = nvml.memory_by_process(uuid)
    return sum(by_process.get(pid, 0) for it in workers for pid in it.pids()) if by_process else 0
