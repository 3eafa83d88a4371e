"""A model's outline: its modules and its slices, each with its share of the build's cost."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

from buildprof.schema.findings import Bottleneck, Cost
from buildprof.schema.outline import Cell, CostSource, Module, Outline, Share

from ..model import Model
from ..structure.modules import Group, Modules
from .parameters import count_parameters
from .sketch import sketch_of

_MOST_MODULES = 400
_DEEPEST = 8
_CELLS = 160
_NEARLY_ALL = 0.9
_TOO_WIDE_TO_SAY_MUCH = 0.6  # of the model: such a module's cells are labelled by its parts
_MOST_SKETCHES = 3
_OPS_NAMED = 4
_LONGEST_NAME = 160


def outline_of(
    model: Model,
    bottleneck: Bottleneck,
    seconds: Mapping[str, float],
    source: CostSource | None,
    cuts: Sequence[str] = (),
) -> Outline:
    """`seconds` is for nodes that were timed alone, and `cuts` the first node of each piece after the first."""
    culprits = bottleneck.nodes if bottleneck.verdict == "region" else ()
    timed = [cost for cost in bottleneck.costs if cost.nodes] if source == "probes" else []
    if not culprits and bottleneck.blocks and len(timed) > 1:  # the dearest part of each block
        part, *_, blocks = sorted((cost.nodes for cost in timed), key=len)
        culprits = part if set(part) <= set(blocks) else ()
    modules = Modules(model.proto.graph, frozenset(culprits))
    tally = _Tally(modules, {} if timed else seconds, timed, count_parameters(model).by_node, cuts)
    root = modules.descend(Group("", list(range(len(modules.nodes))), 0))
    _expand(root, modules, tally)
    regions = [region.nodes for region in bottleneck.regions] or [culprits]
    sketches = (sketch_of(index, modules.nodes, nodes) for index, nodes in enumerate(regions[:_MOST_SKETCHES]))
    module = tally.module(root)
    return Outline(module, tally.cells(root), source if module.share.seconds else None, tuple(filter(None, sketches)))


def _expand(root: Group, modules: Modules, tally: _Tally) -> None:
    """The parts that matter most are divided first, until the outline is full."""
    order, room = itertools.count(), _MOST_MODULES
    pending = [((0, 0.0, 0), next(order), 0, root)]
    while pending and room > 0:
        *_, level, group = heapq.heappop(pending)
        group.children = modules.divide(group)
        room -= len(group.children)
        if level + 1 == _DEEPEST:
            continue
        for child in group.children:
            share = tally.share(child.members)
            heapq.heappush(pending, ((-share.blamed, -share.seconds, -share.nodes), next(order), level + 1, child))


class _Tally:
    def __init__(
        self,
        modules: Modules,
        seconds: Mapping[str, float],
        timed: Sequence[Cost],
        parameters: Mapping[str, int],
        cuts: Sequence[str],
    ) -> None:
        self._modules = modules
        places = {name: at for at, name in enumerate(modules.names)}
        self._timed = [({places[name] for name in cost.nodes if name in places}, cost.seconds) for cost in timed]
        self._seconds = [seconds.get(name, 0.0) for name in modules.names]
        self._parameters = [parameters.get(name, 0) for name in modules.names]
        pieces = {name: number for number, name in enumerate(cuts, 2)}
        self._cuts = {at: pieces[name] for at, name in enumerate(modules.names) if name in pieces}

    def share(self, members: Sequence[int]) -> Share:
        return Share(
            len(members),
            sum(map(self._parameters.__getitem__, members)),
            round(sum(map(self._seconds.__getitem__, members)) + self._timed_within(members), 4),
            sum(map(self._modules.blamed.__getitem__, members)),
            tuple(self._cuts[at] for at in sorted(self._cuts.keys() & members)),
        )

    def _timed_within(self, members: Sequence[int]) -> float:
        """What was timed as a whole counts only where it lies whole: its time is never shared out."""
        fitting = (it for it in self._timed if it[0] and len(members) >= _NEARLY_ALL * len(it[0]))
        return sum(
            seconds for nodes, seconds in fitting if len(nodes.intersection(members)) >= _NEARLY_ALL * len(nodes)
        )

    def module(self, group: Group) -> Module:
        ops = Counter(map(self._modules.op_types.__getitem__, group.members)).most_common(_OPS_NAMED)
        children = tuple(map(self.module, group.children))
        return Module(group.name[-_LONGEST_NAME:], self.share(group.members), dict(ops), group.copies, children)

    def cells(self, root: Group) -> tuple[Cell, ...]:
        owner: dict[int, str] = {}
        total, groups = len(root.members), list(root.children)
        for group in groups:  # grows as it is walked
            copies = f"{group.copies:,} \u00d7 " if group.copies > 1 else ""
            owner.update(dict.fromkeys(group.members, copies + group.name[-_LONGEST_NAME:]))
            if group.copies == 1 and len(group.members) > _TOO_WIDE_TO_SAY_MUCH * total:
                groups += group.children
        count = min(total, _CELLS)
        slices = (range(total * index // count, total * (index + 1) // count) for index in range(count))
        return tuple(
            Cell(
                Counter(owner.get(at, "") for at in members).most_common(1)[0][0],
                self._modules.names[members[0]][-_LONGEST_NAME:],
                self.share(members),
            )
            for members in slices
        )
