"""Rolled steps laid flat in the graph around them, so that they are judged and converted like any other nodes."""

from __future__ import annotations

from collections.abc import Collection

from onnx import GraphProto, NodeProto, TensorProto, helper

from ..index import GraphIndex
from ..walk import NEW_NAMES, bodies_of, reads, refill


def is_rolled(node: NodeProto) -> bool:
    """A loop of the user's own may reuse names, and carry anything."""
    return node.op_type in ("Loop", "Scan") and node.name.startswith(NEW_NAMES)


class OpenLoops:
    """Changes `graph`. Identities stand for what passes into and out of each body; its state stays FP32."""

    def __init__(self, graph: GraphProto) -> None:
        self._loops = [_Loop(node) for node in graph.node if is_rolled(node)]
        self.back_edges = [node for loop in self._loops for node in loop.back_edges]
        if flat := {loop.node.name: loop.flat for loop in self._loops}:
            refill(graph.node, (it for node in graph.node for it in flat.get(node.name, [node])))

    def also_unsafe(self, unsafe: Collection[str]) -> set[str]:
        """The ends of each body, and the rows of stacked weights that a node in FP32 reads."""
        found: set[str] = set()
        for loop in self._loops:
            in_full = {name for node in loop.flat if node.name in unsafe for name in reads(node)}
            gathers = [node for node in loop.body.node if node.op_type == "Gather" and node.input[1] == loop.step]
            found.update(node.name for node in (*loop.rows, *gathers) if node.output[0] in in_full)
            found.update(node.name for node in (*loop.entries, *loop.exits))
        return found

    def close(self, graph: GraphProto) -> None:
        """Put each body back, with the Casts of its own tensors. Those of outer tensors stay outside."""
        if not self._loops:
            return
        nodes = list(graph.node)
        in_fp16 = {it.name for it in graph.initializer if it.data_type == TensorProto.FLOAT16}
        for loop in self._loops:
            nodes = loop.closed(nodes, in_fp16)
        refill(graph.node, GraphIndex(nodes).running_order())


class _Loop:
    def __init__(self, node: NodeProto) -> None:
        self.node, self.body = node, bodies_of(node)[0]
        inputs, outputs = ([value.name for value in each] for each in (self.body.input, self.body.output))
        if node.op_type == "Loop":
            self.step, stacked, outputs = inputs[0], 0, outputs[1:]
        else:
            self.step, stacked = "", helper.get_node_attr_value(node, "num_scan_inputs")
        passed = [_passing(*pair) for pair in zip(node.input, inputs, strict=True) if pair[0]]
        self.entries, self.rows = passed[: len(passed) - stacked], passed[len(passed) - stacked :]
        self.exits = [_passing(*pair) for pair in zip(outputs, node.output, strict=True)]
        state = [entry.output[0] for entry in self.entries if entry.output[0] != self.step]
        self.back_edges = [_passing(*pair) for pair in zip(outputs, state, strict=False)]
        self.flat = [*passed, *self.body.node, *self.exits]

    def closed(self, nodes: list[NodeProto], in_fp16: Collection[str]) -> list[NodeProto]:
        ends = {node.name for node in (*self.entries, *self.rows, *self.exits)}
        own = {node.name for node in self.body.node}
        local, inside, outside = {value.name for value in self.body.input}, [], []
        for node in nodes:
            if node.name == self.exits[0].name:
                outside.append(self.node)
            elif node.name not in ends and (node.name in own or not local.isdisjoint(node.input)):
                inside.append(node)
                local.update(node.output)
            elif node.name not in ends:
                outside.append(node)
        refill(self.body.node, inside)
        for value, given in zip(self.body.input, self.node.input, strict=True):
            if given in in_fp16:
                value.type.tensor_type.elem_type = TensorProto.FLOAT16
        return outside


def _passing(source: str, target: str) -> NodeProto:
    return helper.make_node("Identity", [source], [target], f"{NEW_NAMES}into_{target}")
