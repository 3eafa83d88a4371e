"""A model's data nodes in an order that keeps each branch together, and what makes two of them alike."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import cached_property

from onnx import AttributeProto, NodeProto

from ..dataflow import Dataflow
from ..model import tensor_bytes
from ..shapes.tensor_table import TensorTable
from ..walk import all_nodes, bodies_of, writes
from .branches import branch_by_branch
from .recurrences import Recurrence, weights_behind
from .repeats import find_repeats

WIDE = 16  # inputs or outputs of one node
STEPS_OF_A_LOOP = 16  # fewer are not blamed for being unrolled
LEAD_IN = 6  # nodes before a chain that are built with it
_WEIGHT_BYTES_LIKE_A_NODE = 512 << 10  # copying this much costs the builder about what an ordinary node does


def is_wide_concat(node: NodeProto) -> bool:
    return node.op_type == "Concat" and len(node.input) >= WIDE


class Structure:
    """Everything is indexed by position in `flow.data_nodes`."""

    def __init__(self, flow: Dataflow, table: TensorTable, recurrences: list[Recurrence]) -> None:
        self.flow, self._table, self.recurrences = flow, table, recurrences
        self.kinds = [hash(self._kind(node)) for node in flow.data_nodes]
        by_branch = branch_by_branch(flow)
        self.scattered = self._scattered_by(by_branch)
        self.order = self._gathered(by_branch)
        weights = flow.model.weights
        self._sizes = [
            1
            + sum(1 for body in bodies_of(node) for _ in all_nodes(body))
            + sum(tensor_bytes(weights[name]) for name in names if name in weights) / _WEIGHT_BYTES_LIKE_A_NODE
            for node, names in zip(flow.data_nodes, flow.reads, strict=True)
        ]

    def _scattered_by(self, order: Sequence[int]) -> list[Recurrence]:
        """Loops whose steps do not show in `order`: they carry several states, or lie inside a repeated block."""
        repeats = find_repeats([self.kinds[at] for at in order]) if self.recurrences else []
        periods = {at: it.period for it in repeats for at in order[it.start : it.stop]}
        return [
            it
            for it in self.recurrences
            if len(it.alike_steps) >= STEPS_OF_A_LOOP
            and 2 * sum(periods.get(at, math.inf) <= len(it.alike_steps[0]) for at in it.positions) < len(it.positions)
        ]

    def _gathered(self, order: Sequence[int]) -> list[int]:
        """Each scattered loop comes step by step, where its last node was."""
        whole = {it.positions[-1]: it.positions for it in self.scattered}
        moved = {at for positions in whole.values() for at in positions}
        return [at for last in order for at in whole.get(last, () if last in moved else (last,))]

    def steps_around(self, position: int) -> int:
        """Of the unrolled loop that a node is in, if it is in one."""
        return next((it.steps for it in self.recurrences if position in it.positions), 0)

    def _kind(self, node: NodeProto) -> Hashable:
        bodies = tuple(inner.op_type for body in bodies_of(node) for inner in all_nodes(body))
        settings = tuple(it.SerializeToString() for it in node.attribute if it.type != AttributeProto.GRAPH)
        return node.op_type, settings, bodies, tuple(name in self.flow.data for name in node.input)

    def size(self, positions: Sequence[int]) -> float:
        """In ordinary nodes, counting those inside If and Loop, and large weights."""
        return sum(self._sizes[at] for at in positions)

    def fingerprint(self, positions: Sequence[int], *, wired: bool = True) -> int:
        """Equal for subgraphs with the same ops, settings, shapes and wiring, which cost the same to build."""
        index = {at: number for number, at in enumerate(positions)} if wired else {}

        def described(name: str) -> object:
            tensor = self._table.tensors.get(name)
            return tensor and (tensor.elem_type, tensor.shapes)

        def line(at: int) -> Hashable:
            tensors = (*self.flow.reads[at], *writes(self.flow.data_nodes[at]))
            return self.kinds[at], tuple(map(index.get, self.flow.sources[at])), tuple(map(described, tensors))

        return hash(tuple(map(line, positions)))

    def collector(self, step: Sequence[int]) -> int | None:
        """The wide Concat that a step's result goes into, if there is one."""
        flow = self.flow
        readers = (
            reader for at in step for name in writes(flow.data_nodes[at]) for reader in flow.readers.get(name, ())
        )
        return next((at for at in readers if at not in step and is_wide_concat(flow.data_nodes[at])), None)

    def widely_joined(self, position: int, others: Sequence[int]) -> bool:
        """Whether many tensors pass between a node and any one of `others`."""
        sources = self.flow.sources
        return any(sources[position].count(at) + sources[at].count(position) >= WIDE for at in others)

    def is_next_step(self, earlier: Sequence[int], later: Sequence[int]) -> bool:
        """Whether `later` carries on from `earlier` with the same weights, as the steps of an unrolled loop do."""
        carries = any(source in earlier for at in later for source in self.flow.sources[at])
        return carries and self._weights(earlier) == self._weights(later)

    def _weights(self, positions: Sequence[int]) -> set[Hashable]:
        return {it for at in positions for name in self.flow.reads[at] for it in self._weights_behind.get(name, ())}

    @cached_property
    def _weights_behind(self) -> dict[str, frozenset[Hashable]]:
        return weights_behind(self.flow)
