"""An order of a model's data nodes in which branches that the file interleaves come apart."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..dataflow import Dataflow
from ..walk import post_order


def depths(sources: Sequence[Sequence[int]]) -> list[int]:
    """The number of nodes on the longest way to each. `sources` has those that each one needs."""
    depth: list[int] = []
    for own in sources:
        depth.append(1 + max((depth[source] for source in own), default=0))
    return depth


def branch_by_branch(flow: Dataflow) -> list[int]:
    """Depth first from the outputs, the longest way first."""
    depth = depths(flow.sources)

    def longest_first(positions: Iterable[int]) -> list[int]:
        return sorted(positions, key=lambda at: (-depth[at], at))

    return list(post_order(longest_first(range(len(flow))), lambda at: longest_first(flow.sources[at])))
