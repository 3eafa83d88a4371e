"""Shrinking a run of nodes that shows a problem to the part that causes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from .probes import in_parallel

Shows = Callable[[Sequence[int]], bool]
_EDGE_PRECISION = 16  # an edge is placed to within this fraction of what is left


def first_true(test: Callable[[int], bool], known_true: int, jobs: int, precision: float = math.inf) -> int:
    """The least n in 1..`known_true` that passes, to within a `precision`th of it, trying `jobs` at a time."""
    low, high = 0, known_true
    while high - low > max(1, high // precision):
        tries = sorted({low + (high - low) * (share + 1) // (jobs + 1) for share in range(jobs)} - {low})
        passed = dict(zip(tries, in_parallel(test, tries, jobs), strict=True))
        high = min([high, *(n for n in tries if passed[n])])
        low = max([low, *(n for n in tries if n < high)])
    return high


def core_of(
    nodes: Sequence[int], shows: Shows, jobs: int, progress: Callable[[Sequence[int]], None], *, last: bool = False
) -> Sequence[int]:
    """The first, or the last, shortest run within `nodes` that still shows the problem."""

    def trimmed(run: Sequence[int], precision: int, *, keep_start: bool) -> Sequence[int]:
        def part(n: int) -> Sequence[int]:
            return run[:n] if keep_start else run[-n:]

        shortest = part(first_true(lambda n: shows(part(n)), len(run), min(jobs, 3), precision))
        progress(shortest)
        return shortest

    # The first edge found bounds the second search, so a small core needs it exact.
    return trimmed(trimmed(nodes, 8 * _EDGE_PRECISION, keep_start=not last), _EDGE_PRECISION, keep_start=last)


def guilty_in(nodes: Sequence[int], shows: Shows, jobs: int, kinds: Sequence[int], found: list[int]) -> None:
    """Put in `found` every node of `nodes` that shares in the problem. It holds the best answer so far throughout."""

    def keep(narrower: Sequence[int]) -> None:
        found[:] = narrower

    keep(nodes)
    first = core_of(nodes, shows, jobs, keep)
    rest = nodes[nodes.index(first[0]) + 1 :]
    if not shows(rest):
        return
    # A chain is slow in many overlapping runs, and separate culprits in runs far apart: so find the other end too.
    last = core_of(rest, shows, jobs, lambda narrower: None, last=True)
    between = nodes[nodes.index(first[-1]) + 1 : nodes.index(last[0])]
    blamed = {kinds[at] for at in (*first, *last)}
    keep(list(dict.fromkeys([*first, *(at for at in between if kinds[at] in blamed), *last])))
    if shows(others := [at for at in between if kinds[at] not in blamed]):
        more: list[int] = []
        guilty_in(others, shows, jobs, kinds, more)
        found.extend(more)
