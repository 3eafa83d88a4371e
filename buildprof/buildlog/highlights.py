"""The few moments of a build that are worth storing: long stretches on one layer, silences, and memory in use."""

from __future__ import annotations

import heapq

from buildprof.schema.timeline import MemorySample, Stretch, Work

_SAMPLES_KEPT = 100
_SAMPLE_EVERY = 1.0
_NAME_LENGTH = 300


class LongestStretches:
    def __init__(self, most: int, shortest: float) -> None:
        self._most, self._shortest = most, shortest
        self._kept: list[Stretch] = []

    def add(self, name: str, work: Work, start: float, end: float) -> None:
        if end - start >= self._shortest:
            self._kept.append(stretch(name, work, start, end))
        if len(self._kept) > self._most:
            self._kept = heapq.nlargest(self._most, self._kept, key=lambda it: it.seconds)

    def in_order(self, *ongoing: Stretch) -> tuple[Stretch, ...]:
        last = [it for it in ongoing if it.seconds >= self._shortest]
        return tuple(sorted([*self._kept, *last], key=lambda it: it.start))


def stretch(name: str, work: Work, start: float, end: float) -> Stretch:
    return Stretch(name[:_NAME_LENGTH], work, round(start, 3), round(end - start, 3))


def add_sample(samples: list[MemorySample], sample: MemorySample) -> None:
    """Neighbours are merged into their peak, so that the list stays short."""
    samples.append(sample)
    if len(samples) > 1 and sample.at - samples[-2].at < _SAMPLE_EVERY:
        samples[-2:] = [_peak(samples[-2:])]
    if len(samples) > _SAMPLES_KEPT:
        samples[:] = [_peak(samples[index : index + 2]) for index in range(0, len(samples), 2)]


def _peak(samples: list[MemorySample]) -> MemorySample:
    host, gpu = max(it.host_bytes or 0 for it in samples), max(it.gpu_bytes or 0 for it in samples)
    return MemorySample(samples[0].at, host, gpu)
