"""Types, sizes and small values of a graph's tensors, proved a node at a time while the graph is written."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Iterator, Sequence

import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper

from buildprof.schema.shapes import Profile

from ..dataflow import Dataflow
from ..model import Model
from ..ops import constant_value, opset_of
from ..shapes.size_proofs import Proof
from ..walk import all_graphs, bodies_of, writes


class KnownTensors(Proof):
    """A tensor whose rank is unknown has no fact, but may have a type."""

    def __init__(self, model: Model, profiles: Sequence[Profile]) -> None:
        super().__init__(Dataflow(model), profiles, {})
        self._opset = opset_of(model.proto)
        values = (it for graph in all_graphs(model.proto.graph) for it in (*graph.value_info, *graph.output))
        self._stated = {it.name: it.type.tensor_type.elem_type for it in values}
        self.types = ChainMap({name: fact.elem_type for name, fact in self.facts.items() if fact})
        self.constants = ChainMap(dict(model.constants))
        self.writers = ChainMap[str, NodeProto]()

    def _add_nodes(self, flow: Dataflow) -> None:
        """They come one at a time, through `learn`."""

    def hold(self, name: str, tensor: TensorProto) -> None:
        self.constants[name], self.types[name], self.facts[name] = tensor, tensor.data_type, self._constant(tensor)

    def learn(self, node: NodeProto) -> None:
        self.writers.update(dict.fromkeys(writes(node), node))
        held = self.constants.get(node.input[0]) if node.op_type == "Identity" else constant_value(node)
        if held is not None:
            self.hold(node.output[0], held)
            return
        self._add(node, node.output[:], self.facts)
        for at, name in enumerate(node.output):
            if name:
                self.types[name] = fact.elem_type if (fact := self.facts.get(name)) else self._type_alone(node, at)

    def _type_alone(self, node: NodeProto, at: int) -> int:
        if bodies_of(node) or not onnx.defs.has(node.op_type, node.domain):
            return self._stated.get(node.output[at], 0)
        with contextlib.suppress(Exception):  # anything may be wrong with a node
            schema = onnx.defs.get_schema(node.op_type, self._opset, node.domain)
            if node.op_type == "Cast":
                return int(helper.get_node_attr_value(node, "to"))
            given = {name: helper.make_tensor_type_proto(self.types[name], None) for name in node.input if name}
            return onnx.shape_inference.infer_node_outputs(schema, node, given)[node.output[at]].tensor_type.elem_type
        return 0

    @contextlib.contextmanager
    def inside(self, body: GraphProto) -> Iterator[None]:
        """What is learnt in a body does not hold outside it, since the body may never run."""
        outer = self.facts, self.types, self.constants, self.writers
        self.facts = ChainMap(dict.fromkeys(it.name for it in body.input), self.facts)
        self.types = self.types.new_child({it.name: it.type.tensor_type.elem_type for it in body.input})
        self.constants, self.writers = self.constants.new_child(), self.writers.new_child()
        for tensor in body.initializer:
            self.hold(tensor.name, tensor)
        try:
            with self.algebra.in_a_body():
                yield
        finally:
            self.facts, self.types, self.constants, self.writers = outer
