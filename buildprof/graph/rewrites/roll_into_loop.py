"""An unrolled recurrence as a Loop, whose body the builder compiles once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper

from ..blocks import find_repeats
from ..walk import subgraphs
from .joined_products import join_products
from .region import Edit, Region, attributes_of

_FEWEST_STEPS = 8
_Slot = tuple[int, int]  # a node of the step, and one of its outputs
Value = tuple[str, int]  # a tensor's name and type


class _NotALoop(Exception):
    pass


def rewrite(region: Region) -> Edit:
    return rolled(region, Roller)


def rolled(region: Region, roller: type[Roller]) -> Edit:
    nodes = _with_side_results(region)
    for repeat in sorted(find_repeats(list(map(_kind, nodes))), key=lambda it: it.start - it.stop):
        # A region's first or last step may be only a look-alike.
        for first, last in ((0, 0), (1, 0), (0, 1), (1, 1)):
            starts = range(repeat.start, repeat.stop - repeat.period + 1, repeat.period)[first : repeat.count - last]
            try:
                return roller(region, [nodes[at : at + repeat.period] for at in starts]).edit()
            except _NotALoop:
                continue
    return Edit(region)


def _kind(node: NodeProto) -> Hashable:
    return node.op_type, tuple(it.SerializeToString() for it in node.attribute)


def _with_side_results(region: Region) -> list[NodeProto]:
    """The region, and the nodes among and after its own that only tidy a step's result for a stack."""
    flow, names = region.flow, {node.name for node in region.nodes}
    written = {name for node in region.nodes for name in node.output}
    return [
        node
        for node in flow.working
        if node.name in names or (node.op_type in ("Unsqueeze", "Reshape") and node.input[0] in written)
    ]


class Roller:
    def __init__(self, region: Region, steps: Sequence[Sequence[NodeProto]]) -> None:
        if len(steps) < _FEWEST_STEPS or any(map(subgraphs, steps[0])):
            raise _NotALoop
        self._region, self._steps, self._edit = region, steps, Edit(region)
        self._places = {
            name: (step, (index, output))
            for step, nodes in enumerate(steps)
            for index, node in enumerate(nodes)
            for output, name in enumerate(node.output)
        }
        self._step_number = self._edit.fresh_name()
        self._results = {slot: self._edit.fresh_name() for step, slot in self._places.values() if step == 0}
        self._carried: dict[tuple[_Slot, str], str] = {}  # with its starting value -> its name in the body
        self._operands: dict[tuple[str, ...], str] = {}
        self._copied: set[str] = set()  # floating nodes that the body has its own copy of
        self._body: list[NodeProto] = []
        self._stacks: dict[str, NDArray[Any]] = {}  # every step's weights, by the name of one row in the body

    def edit(self) -> Edit:
        edit = self._edit
        for index, first in enumerate(self._steps[0]):
            nodes = [step[index] for step in self._steps]
            self._add_to_body(nodes, [self._results[index, output] for output in range(len(first.output))])
            edit.remove(*nodes)
        if not self._carried:
            raise _NotALoop
        join_products(self._body, self._stacks, edit)
        self._add_loop()
        return edit

    def _add_to_body(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> None:
        """One node for its like at every step."""
        if len({(_kind(node), len(node.input), len(node.output)) for node in nodes}) > 1:
            raise _NotALoop
        first = nodes[0]
        inputs = [self._operand(names) for names in zip(*(node.input for node in nodes), strict=True)]
        self._body.append(
            helper.make_node(first.op_type, inputs, outputs, self._edit.fresh_name(), domain=first.domain)
        )
        self._body[-1].attribute.extend(first.attribute)

    def _operand(self, names: tuple[str, ...]) -> str:
        """What one operand, given as it is at every step, becomes in the body."""
        if names not in self._operands:
            self._operands[names] = self._new_operand(names)
        return self._operands[names]

    def _new_operand(self, names: tuple[str, ...]) -> str:
        places = [self._places.get(name) if name else None for name in names]
        if len(set(names)) == 1 and not places[0]:
            return names[0]
        slot = places[1][1] if places[1] else (-1, -1)
        if places == [(step, slot) for step in range(len(names))]:
            return self._results[slot]
        if places == [None, *((step, slot) for step in range(len(names) - 1))]:
            if len({self._region.tensor(name) for name in names}) > 1:  # a Loop's state keeps one shape
                raise _NotALoop
            return self._carried.setdefault((slot, names[0]), self._edit.fresh_name())
        values = [array for name in names if (array := self._region.constant(name)) is not None]
        if len(values) < len(names):
            return self._computed(names)
        if len({array.shape for array in values}) > 1:
            raise _NotALoop
        if all(np.array_equal(array, values[0]) for array in values):
            return names[0]
        self._stacks[row := self._edit.fresh_name()] = np.stack(values)
        return row

    def _computed(self, names: tuple[str, ...]) -> str:
        """Shape arithmetic that each step does for itself."""
        writers = [node for name in names if (node := self._region.flow.floating.get(name))]
        if len(writers) < len(names) or len(writers[0].output) > 1 or subgraphs(writers[0]):
            raise _NotALoop
        self._add_to_body(writers, [result := self._edit.fresh_name()])
        self._copied.update(node.name for node in writers)
        return result

    def _read_outside(self, name: str) -> bool:
        readers = (node for node in self._region.readers[name] if node.name not in self._edit.removed)
        return name in self._region.flow.outputs or any(
            node.name not in self._copied or self._read_outside(node.output[0]) for node in readers
        )

    def _add_loop(self) -> None:
        edit, last = self._edit, len(self._steps) - 1
        needed = list(filter(self._read_outside, self._places))
        finals = {slot: edit.fresh_name() for slot, _ in self._carried}
        read_at_the_end = {name for name in needed if self._places[name][0] == last and self._places[name][1] in finals}
        scans = {self._places[name][1]: edit.fresh_name() for name in needed if name not in read_at_the_end}

        state = [(name, self._type(slot)) for (slot, _), name in self._carried.items()]
        given = [(self._results[slot], self._type(slot)) for slot in (*(slot for slot, _ in self._carried), *scans)]
        node = self._repeat(state, [start for _, start in self._carried], given)
        unclaimed = dict(finals)  # one result may be carried twice, from different starting values
        node.output.extend(
            [*(unclaimed.pop(slot, "") or edit.fresh_name() for slot, _ in self._carried), *scans.values()]
        )
        node.name = edit.fresh_name()
        edit.added.append(node)
        for name in needed:
            step, slot = self._places[name]
            if name in read_at_the_end:
                edit.add("Identity", finals[slot], output=name)
            else:
                edit.add("Gather", scans[slot], edit.constant(step), output=name)
        for slot, scan in scans.items():
            self._restack(slot, scan)

    def _repeat(self, state: Sequence[Value], starts: Sequence[str], given: Sequence[Value]) -> NodeProto:
        """The node that runs the body, still without its outputs."""
        edit = self._edit
        self._body[:0] = [
            helper.make_node("Gather", [edit.constant(stack, stack.dtype), self._step_number], [row], edit.fresh_name())
            for row, stack in self._stacks.items()
        ]
        going = (edit.fresh_name(), TensorProto.BOOL)
        body = self._graph([(self._step_number, TensorProto.INT64), going, *state], [going, *given])
        for scalar in body.input[:2]:
            scalar.type.tensor_type.shape.SetInParent()
        operands = [edit.constant(len(self._steps)), edit.constant(True, bool), *starts]
        return helper.make_node("Loop", operands, [], body=body)

    def _graph(self, inputs: Sequence[Value], given: Sequence[Value]) -> GraphProto:
        fresh, outputs = self._edit.fresh_name, []
        for name, elem_type in given:
            self._body.append(helper.make_node("Identity", [name], [fresh()], fresh()))
            outputs.append(helper.make_tensor_value_info(self._body[-1].output[0], elem_type, None))
        described = [helper.make_tensor_value_info(name, elem_type, None) for name, elem_type in inputs]
        return helper.make_graph(self._body, fresh(), described, outputs)

    def _type(self, slot: _Slot) -> int:
        tensors = {self._region.tensor(step[slot[0]].output[slot[1]]) for step in self._steps}
        if len(tensors) > 1 or (tensor := tensors.pop()) is None:
            raise _NotALoop
        return tensor.elem_type

    def _restack(self, slot: _Slot, scan: str) -> None:
        """A Concat of every step's result is the Loop's own stack of them, with its first axis moved."""
        names = [step[slot[0]].output[slot[1]] for step in self._steps]
        dims = self._region.dims(names[0]) or []
        for concat in self._region.readers[names[0]]:
            if concat.op_type != "Concat" or concat.name in self._edit.removed:
                continue
            inputs, axis = list(concat.input), attributes_of(concat)["axis"] % len(dims)
            start = inputs.index(names[0])
            if inputs[start : start + len(names)] == names and dims[axis] == 1:
                order = [*range(1, axis + 1), 0, *range(axis + 1, len(dims))]
                stacked = self._edit.add("Transpose", self._edit.along("Squeeze", scan, [axis + 1]), perm=order)
                inputs[start : start + len(names)] = [stacked]
                self._edit.remove(concat)
                self._edit.add("Concat", *inputs, output=concat.output[0], axis=axis)
