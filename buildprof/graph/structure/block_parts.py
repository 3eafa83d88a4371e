"""The parts of a repeated block that a person would name: its attention core, its MLP, and whatever is unusual."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..dataflow import Dataflow
from ..ops import listed_ops
from ..walk import reachable
from .block_layout import weight_behind

_PRODUCTS = ("MatMul", "Gemm", "Conv", "Einsum")
_WHOLE_ATTENTIONS = ("Attention", "MultiHeadAttention", "GroupQueryAttention")
_SMALLEST_MAIN_WEIGHT = 1 / 16  # of the block's largest
_LONGEST_CORE = 8  # nodes from a Softmax to the product on either side
# What norms, biases, activations and the joining of heads are made of, and the most nodes that one of them takes.
_ORDINARY_OPS = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "ReduceMean", "LayerNormalization", "RMSNormalization"),
    *("Erf", "Gelu", "Relu", "Sigmoid", "Tanh", "Reshape", "Transpose"),
    *("Cast", "Identity", "QuantizeLinear", "DequantizeLinear"),
)
_MOST_ORDINARY_NODES = 14
_MOST_UNUSUAL_PARTS = 3


@dataclass(frozen=True)
class BlockPart:
    what: str
    places: frozenset[int]  # counted from the start of a block


def parts_of_a_block(flow: Dataflow, block: range) -> list[BlockPart]:
    """`block` has its like before it, so that a part may reach from one into the next."""
    return _Block(flow, block).parts()


class _Block:
    def __init__(self, flow: Dataflow, block: range) -> None:
        self._flow, self._nodes = flow, flow.data_nodes[block.start : block.stop]
        self._sources: list[list[int]] = []
        self._readers: list[list[int]] = [[] for _ in block]
        for place, at in enumerate(block):
            writers = (flow.position.get(name, -len(block) - 1) - block.start for name in flow.reads[at])
            self._sources.append([it % len(block) for it in writers if it >= -min(len(block), block.start)])
            for source in self._sources[-1]:
                self._readers[source].append(place)
        self._modules = _children([flow.model.user_name(it).rpartition("/")[0] for it in self._nodes])

    def parts(self) -> list[BlockPart]:
        core, products = self._attention_core(), self._main_products()
        apart = core | products | self._residual_sums(core | products)
        norms = self._norms(apart)
        stretches = self._stretches(set(range(len(self._nodes))) - apart - norms) + self._stretches(norms)
        before_core = [it for it in stretches if _touches(it, core, self._readers)]
        after_core = [it for it in stretches if _touches(it, core, self._sources)]
        attention = core.union(*before_core, *after_core)
        mlp = {at for at in products if attention.isdisjoint((*self._sources[at], *self._readers[at]))}
        others = [it for it in stretches if it not in before_core]
        unusual = sorted(filter(self._is_unusual, others), key=len, reverse=True)[:_MOST_UNUSUAL_PARTS]
        sides = (self._readers, self._sources)
        inside_mlp = [it for it in others if it not in unusual and all(_touches(it, mlp, side) for side in sides)]
        preparing = set[int]().union(*before_core)
        named = [
            ("the attention core", core),
            (f"the arithmetic on queries, keys and values ({self._ops(preparing)})", preparing),
            ("the MLP", mlp.union(*inside_mlp)),
            *((self._described(it), it) for it in unusual),
        ]
        return [BlockPart(what, frozenset(places)) for what, places in named if 0 < len(places) < len(self._nodes)]

    def _weight_size(self, place: int) -> int:
        weights = (weight_behind(self._flow, name) for name in self._nodes[place].input[:2])
        return max((math.prod(it.dims) for it in weights if it is not None), default=0)

    def _main_products(self) -> set[int]:
        sizes = {at: self._weight_size(at) for at, node in enumerate(self._nodes) if node.op_type in _PRODUCTS}
        return {at for at, size in sizes.items() if size > _SMALLEST_MAIN_WEIGHT * max(sizes.values())}

    def _attention_core(self) -> set[int]:
        core = {at for at, node in enumerate(self._nodes) if node.op_type in _WHOLE_ATTENTIONS}
        for softmax in (at for at, node in enumerate(self._nodes) if node.op_type == "Softmax"):
            ways = [self._way_to_a_product(softmax, it) for it in (self._sources, self._readers)]
            if all(ways):
                core.update(*ways)
        return core

    def _way_to_a_product(self, start: int, neighbours: list[list[int]]) -> list[int]:
        """The shortest, to one of two computed tensors."""
        ways, seen = [[start]], {start}
        for way in ways:  # grows as it is walked
            if self._nodes[way[-1]].op_type in _PRODUCTS:
                if not self._weight_size(way[-1]):
                    return way
            elif len(way) < _LONGEST_CORE:
                ways += [[*way, at] for at in neighbours[way[-1]] if at not in seen]
                seen.update(neighbours[way[-1]])
        return []

    def _residual_sums(self, main: Collection[int]) -> set[int]:
        """Those whose operands have come through different numbers of `main` nodes."""
        depths: list[int] = []
        sums = set()
        for place, sources in enumerate(self._sources):
            own = {depths[source] if source < place else 0 for source in sources}
            depths.append(max(own, default=0) + (place in main))
            if self._nodes[place].op_type == "Add" and len(own) > 1:
                sums.add(place)
        return sums

    def _norms(self, apart: set[int]) -> set[int]:
        """One op, or the little arithmetic that follows from a mean."""
        norms = {at for at, node in enumerate(self._nodes) if node.op_type.endswith("Normalization")}
        for mean in (at for at, node in enumerate(self._nodes) if node.op_type == "ReduceMean"):
            following = reachable([mean], lambda at: set(self._readers[at]) - apart)
            if not self._is_unusual(following):
                norms.update(following, (at for at in self._sources[mean] if self._nodes[at].op_type == "Pow"))
        return norms

    def _stretches(self, places: set[int]) -> list[set[int]]:
        """Connected nodes of one submodule."""

        def joined(at: int) -> list[int]:
            near = places.intersection((*self._sources[at], *self._readers[at]))
            return [it for it in near if self._modules[it] == self._modules[at]]

        stretches = []
        while places:
            stretches.append(reachable([min(places)], joined))
            places -= stretches[-1]
        return stretches

    def _is_unusual(self, stretch: set[int]) -> bool:
        return len(stretch) > _MOST_ORDINARY_NODES or any(
            self._nodes[at].op_type not in _ORDINARY_OPS for at in stretch
        )

    def _ops(self, places: Collection[int]) -> str:
        """The uncommon ones first, since they tell the most."""
        counts = Counter(self._nodes[at].op_type for at in sorted(places)).most_common()
        return listed_ops(sorted(counts, key=lambda it: it[0] in _ORDINARY_OPS))

    def _described(self, stretch: set[int]) -> str:
        module = self._modules[min(stretch)]
        return f"the {self._ops(stretch)} in '{module}'" if module else f"the {self._ops(stretch)}"


def _touches(stretch: set[int], others: set[int], neighbours: list[list[int]]) -> bool:
    return any(not others.isdisjoint(neighbours[at]) for at in stretch)


def _children(modules: Sequence[str]) -> list[str]:
    """For each path, its first step below the block's own."""
    paths = [path.split("/") for path in modules]
    usual = Counter(tuple(path[:depth]) for path in paths for depth in range(1, len(path) + 1))
    own = max((path for path, count in usual.items() if count > 0.9 * len(paths)), key=len, default=())
    return ["".join(path[len(own) : len(own) + 1]) for path in paths]
