"""Finding the repeated blocks of a model, such as a transformer's layers, from its ops alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

_CONTEXTS = (2, 8, 32, 128)  # lengths of the runs of ops whose recurrences suggest a period
_PERIODS_TRIED = 24


@dataclass(frozen=True)
class Repeat:
    """The nodes from `start` up to `stop` repeat every `period` nodes."""

    start: int
    stop: int
    period: int

    @property
    def count(self) -> int:
        return (self.stop - self.start) // self.period


def find_repeats(signatures: Sequence[Hashable]) -> list[Repeat]:
    """Stretches that do not overlap, in order. Where two could be had, the one that explains more nodes wins."""
    numbers: dict[Hashable, int] = {}
    sequence = [numbers.setdefault(signature, len(numbers)) for signature in signatures]
    array = np.array(sequence)
    candidates = []
    for period in _likely_periods(sequence):
        edges = np.flatnonzero(np.diff(np.concatenate(([False], array[period:] == array[:-period], [False]))))
        starts, stops = edges[::2], edges[1::2]
        twice = stops - starts >= period
        candidates += [
            Repeat(int(a), int(b) + period, period) for a, b in zip(starts[twice], stops[twice], strict=True)
        ]

    free = np.ones(len(sequence), bool)
    repeats = []
    for repeat in sorted(candidates, key=lambda it: (it.period - (it.stop - it.start), it.period)):
        unclaimed = np.flatnonzero(free[repeat.start : repeat.stop]) + repeat.start
        if len(unclaimed) >= 2 * repeat.period and unclaimed[-1] - unclaimed[0] + 1 == len(unclaimed):
            free[unclaimed] = False
            repeats.append(Repeat(int(unclaimed[0]), int(unclaimed[-1]) + 1, repeat.period))
    return sorted(repeats, key=lambda it: it.start)


def _likely_periods(sequence: list[int]) -> list[int]:
    votes: Counter[int] = Counter()
    for length in _CONTEXTS:
        last_seen: dict[int, int] = {}
        for position in range(len(sequence) - length + 1):
            context = hash(tuple(sequence[position : position + length]))
            if context in last_seen:
                votes[position - last_seen[context]] += 1
            last_seen[context] = position
    return [period for period, _ in votes.most_common(_PERIODS_TRIED)]
