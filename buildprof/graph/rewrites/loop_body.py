"""One body for alike steps. An operand that differs between them is carried, computed, or a row of a stack."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TypeProto, helper

from ..dataflow import SHAPE_READERS, shape_operands
from ..functions import definition_of
from ..joined_products import join_products
from ..ops import attribute_of, node_like, quantizes, settings_of
from ..shared_blocks.identity_removal import is_a_copy
from ..walk import bodies_of, reachable, reads, rewire
from .region import Edit

Slot = tuple[int, int]  # a node of the step, and one of its outputs
Steps = Sequence[Sequence[NodeProto]]
_NOT_IN_A_LOOP = ("Attention",)  # TensorRT compiles these only at the top of a graph


class NotALoop(Exception):
    pass


def kind_of(node: NodeProto) -> Hashable:
    return node.op_type, settings_of(node)


class Body:
    def __init__(self, edit: Edit, steps: Steps) -> None:
        self._edit, self._region = edit, edit.region
        self.places = {
            name: (step, (index, output))
            for step, nodes in enumerate(steps)
            for index, node in enumerate(nodes)
            for output, name in enumerate(node.output)
            if name
        }
        self.results = {slot: edit.fresh_name() for step, slot in self.places.values() if step == 0}
        self.carried: dict[tuple[Slot, str], str] = {}  # with its starting value -> its name in the body
        self.stacks: dict[str, NDArray[Any]] = {}  # every step's constants, by the name of one row in the body
        self.copied: set[str] = set()  # nodes outside the steps that the body has its own copy of
        self.nodes: list[NodeProto] = []
        self._operands: dict[tuple[str, ...], str] = {}
        for index, alike in enumerate(zip(*steps, strict=True)):
            self._add(alike, [self.results.get((index, output), "") for output in range(len(alike[0].output))])
        if not self.carried or self._shapes_vary() or self._needs_its_own_results():
            raise NotALoop

    def join_products(self) -> None:
        edit, columns = self._edit, {row: stack.shape[2] for row, stack in self.stacks.items() if stack.ndim == 3}
        for products, rows, split, constants in join_products(self.nodes, columns, self._region.opset):
            self.stacks[rows[0]] = np.concatenate([self.stacks.pop(row) for row in rows], -1)
            likes = [name for node in products for name in edit.rolled_from[node.name]]
            edit.rolled_from.update({products[0].name: likes, split.name: likes})
            edit.constants += constants

    def _add(self, alike: Sequence[NodeProto], outputs: Sequence[str]) -> None:
        """One node for its like at every step."""
        first = alike[0]
        if bodies_of(first) or len({(kind_of(node), len(node.input), len(node.output)) for node in alike}) > 1:
            raise NotALoop
        if quantizes(first):  # TensorRT needs a quantized layer next to its scales, and those next to constants
            raise NotALoop
        if first.op_type == "Slice" and (nodes := self._slices_as_gathers(alike, outputs[0])):
            self._keep(nodes, alike)
            return
        inputs = [self._operand(names) for names in zip(*(node.input for node in alike), strict=True)]
        self._keep(self._decomposed(node_like(first, inputs, outputs, self._edit.fresh_name()), first), alike)

    def _decomposed(self, node: NodeProto, original: NodeProto) -> list[NodeProto]:
        """The nodes that stand for `node` in a body. `original` is its like in the model, whose types are known."""
        region = self._region
        if node.op_type not in _NOT_IN_A_LOOP or node.domain or not onnx.defs.has(node.op_type, region.opset):
            return [node]
        if not all(name in region.inferred_types for name in original.input if name):
            raise NotALoop
        types = (region.inferred_types.get(name, TypeProto()) for name in original.input)
        nodes, results = definition_of(node, region.opset, types, self._edit.fresh_name)
        if not nodes:
            raise NotALoop
        names = {result: name for result, name in zip(results, node.output, strict=False) if name}
        for inner in nodes:
            rewire(inner, names)
        return nodes

    def _keep(self, nodes: Sequence[NodeProto], alike: Sequence[NodeProto]) -> None:
        self.nodes += nodes
        self._edit.rolled_from.update({node.name: [it.name for it in alike] for node in nodes})

    def _operand(self, names: tuple[str, ...]) -> str:
        """What one operand, given as it is at every step, becomes in the body."""
        names = tuple(map(self._unaliased, names))
        if names not in self._operands:
            self._operands[names] = self._new_operand(names)
        return self._operands[names]

    def _unaliased(self, name: str) -> str:
        """PyTorch writes equal weights once, and an Identity for each further use. Steps may copy their data too."""
        while name not in self.places and (node := self._region.any_writer(name)) and is_a_copy(node):
            if self._region.writer(name):
                self._edit.bypassed[node.name] = node
                self.copied.add(node.name)
            name = node.input[0]
        return name

    def _new_operand(self, names: tuple[str, ...]) -> str:
        region, places = self._region, [self.places.get(name) for name in names]
        if len(set(names)) == 1 and not places[0]:
            if (writer := region.any_writer(names[0])) and quantizes(writer):
                raise NotALoop
            return names[0]
        slot = places[1][1] if places[1] else (-1, -1)
        if places == [(step, slot) for step in range(len(names))]:
            return self.results[slot]
        if places == [None, *((step, slot) for step in range(len(names) - 1))]:
            if len({region.tensor(name) for name in names}) > 1:  # a Loop's state keeps one shape
                raise NotALoop
            return self.carried.setdefault((slot, names[0]), self._edit.fresh_name())
        if any(places):
            raise NotALoop
        values = [array for name in names if (array := region.constant(name)) is not None]
        return self._row_of(values, names[0]) if len(values) == len(names) else self._computed(names)

    def _row_of(self, values: Sequence[NDArray[Any]], if_equal: str | None = None) -> str:
        if len({(array.shape, array.dtype) for array in values}) > 1:
            raise NotALoop
        if if_equal and all(np.array_equal(array, values[0]) for array in values):
            return if_equal
        self.stacks[row := self._edit.fresh_name()] = np.stack(values)
        return row

    def _computed(self, names: tuple[str, ...]) -> str:
        """Shape arithmetic that each step does for itself, or its input, which was taken out ahead of the loop."""
        region, result = self._region, self._edit.fresh_name()
        writers = [node for name in names if (node := region.any_writer(name))]
        if len(writers) < len(names):
            raise NotALoop
        data_nodes = {node.name: node for node in writers if node.output[0] not in region.flow.shape_nodes}
        if writers[0].op_type == "Split" and len({node.name for node in writers}) == 1:
            self._keep([self._parts_as_a_gather(writers[0], names, result)], writers[:1])
        # A node that is needed at two steps is part of another recurrence.
        elif len(writers[0].output) > 1 or not self._edit.bypassed.keys().isdisjoint(data_nodes):
            raise NotALoop
        else:
            self._edit.bypassed.update(data_nodes)
            self._add(writers, [result])
        self._edit.bypassed.update(data_nodes)
        self.copied.update(node.name for node in writers)
        return result

    def _parts_as_a_gather(self, split: NodeProto, names: Sequence[str], result: str) -> NodeProto:
        if not (parts := self._region.parts_of(split)):
            raise NotALoop
        indices = [np.array(parts[name], np.int64) for name in names]
        operands = [self._operand((split.input[0],) * len(names)), self._row_of(indices)]
        axis = attribute_of(split, "axis", 0)
        return helper.make_node("Gather", operands, [result], self._edit.fresh_name(), axis=axis)

    def _slices_as_gathers(self, alike: Sequence[NodeProto], result: str) -> list[NodeProto]:
        """TensorRT cannot tell that x[i : i + 1] has one shape at every step. Empty for a Slice that stays put."""
        edit, bounds = self._edit, [self._bounds(node) for node in alike]
        if not all(bounds) or len({tuple(it) for it in bounds}) > 1 or all(it == bounds[0] for it in bounds):
            return []
        x, nodes = self._operand(tuple(node.input[0] for node in alike)), []
        for axis, first in bounds[0].items():
            part = edit.fresh_name()
            if all(it[axis] == first for it in bounds):
                operands = [edit.constant([it]) for it in (first.start, first.stop, axis, first.step)]
                nodes.append(helper.make_node("Slice", [x, *operands], [part], part))
            else:
                indices = [self._indices(node, axis, it[axis]) for node, it in zip(alike, bounds, strict=True)]
                nodes.append(helper.make_node("Gather", [x, self._row_of(indices)], [part], part, axis=axis))
            x = part
        nodes[-1].output[0] = result
        return nodes

    def _bounds(self, node: NodeProto) -> dict[int, slice]:
        """By axis; empty if they are not known."""
        given = [self._region.folded(name) if name else () for name in [*node.input[1:], "", "", "", ""][:4]]
        known = [np.asarray(it).tolist() for it in given if it is not None]
        if len(known) < len(given):
            return {}
        starts, ends, axes, steps = known
        slices = map(slice, starts, ends, steps or [1] * len(starts))
        return dict(zip(axes or range(len(starts)), slices, strict=True))

    def _indices(self, node: NodeProto, axis: int, bounds: slice) -> NDArray[Any]:
        tensor, constant = self._region.tensor(node.input[0]), self._region.flow.model.constants.get(node.input[0])
        shapes = tensor.shapes if tensor else [tuple(constant.dims)] if constant else []
        if len(choices := {range(shape[axis])[bounds] for shape in shapes}) != 1:
            raise NotALoop
        indices = choices.pop()
        # Counted from the start, what is picked from the shortest and the longest is picked from all between.
        shortest = min(it[axis] for it in shapes)
        from_the_start = min(bounds.start, bounds.stop, bounds.step) >= 0 and bounds.stop <= shortest
        if tensor and not isinstance(tensor.dims[axis], int) and not (tensor.in_range and from_the_start):
            raise NotALoop
        return np.array(indices, np.int64)

    def _shapes_vary(self) -> bool:
        """Whether a row of a stack decides a shape. TensorRT needs each to be the same at every step."""
        varying = set(self.stacks)
        for node in self.nodes:
            if not varying.isdisjoint(shape_operands(node)):
                return True
            if node.op_type not in SHAPE_READERS and not varying.isdisjoint(node.input):
                varying.update(node.output)
        return False

    def _needs_its_own_results(self) -> bool:
        """As when every step reads a shape that was taken once, of a tensor in the first."""
        flow = self._region.flow
        first = min(flow.position[name] for name in self.places)

        def made_from(name: str) -> list[str]:
            node = self._region.any_writer(name)
            return reads(node) if node and flow.position.get(name, first) >= first else []

        needed = [*(name for node in self.nodes for name in node.input), *(start for _, start in self.carried)]
        return not reachable(needed, made_from).isdisjoint(self.places)
