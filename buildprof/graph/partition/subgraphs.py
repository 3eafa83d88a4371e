"""Cutting some of a model's nodes out as a model of their own, with the shape ranges of its inputs."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, TensorProto, ValueInfoProto, helper, numpy_helper

from buildprof.schema.shapes import Profile, ShapeRange

from ..dataflow import Dataflow
from ..index import GraphIndex
from ..model import Dim, Model, copy_of, dims_of, unnamed
from ..ops import asked_axes
from ..shapes.tensor_table import Tensor, TensorTable
from ..structure.fingerprints import is_wide_concat
from ..walk import reads, refill, writes


@dataclass(frozen=True)
class Subgraph:
    """Nodes cut out as a model that TensorRT can build: with the constants and shape arithmetic that they need."""

    model: Model
    profiles: tuple[Profile, ...]


def with_concats_trimmed(subgraph: Subgraph) -> Subgraph:
    """A wide Concat at the end of a probe or a reproducer keeps only the inputs that are computed in it, so that its
    cost can grow with theirs. The inputs and weights that only the others needed go too."""
    if not any(map(is_wide_concat, subgraph.model.nodes.values())):
        return subgraph
    import onnx_graphsurgeon as surgeon

    graph = surgeon.import_onnx(subgraph.model.proto)
    for node in (it for it in graph.nodes if is_wide_concat(subgraph.model.nodes[it.name])):
        computed = [tensor for tensor in node.inputs if tensor.inputs]
        if 1 < len(computed) < len(node.inputs) and not node.outputs[0].outputs:
            node.inputs, node.outputs[0].shape = computed, None
    trimmed = surgeon.export_onnx(graph.cleanup(remove_unused_graph_inputs=True), do_type_check=False).graph
    profiles = tuple({it.name: profile[it.name] for it in trimmed.input} for profile in subgraph.profiles)
    return Subgraph(subgraph.model.with_graph(trimmed), profiles)


def with_entry_casts(subgraph: Subgraph) -> Subgraph:
    """Each FP32 or FP16 input goes through a Cast to its own type and a Where, neither of which changes it.

    TensorRT 8.6 builds the middle layers of a decoder op by op, which takes far longer than its graph compiler does.
    It hands them to that compiler when they hold an op that only the compiler has. A KV cache that is updated in
    place is left alone, since TensorRT needs it to be an input.
    """
    proto = copy_of(subgraph.model.proto)
    graph, entries, always = proto.graph, [], "buildprof_always"
    for value in graph.input:
        readers = [node for node in graph.node if value.name in node.input]
        in_place = any(node.op_type == "TensorScatter" and node.input[0] == value.name for node in readers)
        elem_type = value.type.tensor_type.elem_type
        if readers and not in_place and elem_type in (TensorProto.FLOAT, TensorProto.FLOAT16):
            cast, entry = f"{value.name}_buildprof_cast", f"{value.name}_buildprof_entry"
            entries.append(helper.make_node("Cast", [value.name], [cast], cast, to=elem_type))
            entries.append(helper.make_node("Where", [always, cast, cast], [entry], entry))
            for node in readers:
                node.input[:] = [entry if name == value.name else name for name in node.input]
    if entries:
        graph.initializer.append(numpy_helper.from_array(np.array(True), always))
    refill(graph.node, [*entries, *graph.node])
    return Subgraph(subgraph.model.with_proto(proto), subgraph.profiles)


def with_bridges(subgraph: Subgraph, sources: Mapping[str, str]) -> Subgraph:
    """Each input in `sources` is fed by that tensor instead, which need then be no output."""
    graph = subgraph.model.proto.graph
    known = subgraph.model.index.writers.keys() | {it.name for it in graph.input}
    bridged = {it.name: sources[it.name] for it in graph.input if sources.get(it.name) in known}
    bridges = [helper.make_node("Identity", [old], [new], f"{new}_bridge") for new, old in bridged.items()]
    model = subgraph.model.with_parts(
        node=GraphIndex([*graph.node, *bridges]).running_order(),
        input=[it for it in graph.input if it.name not in bridged],
        output=[it for it in graph.output if it.name not in bridged.values()],
    )
    profiles = tuple({name: it for name, it in profile.items() if name not in bridged} for profile in subgraph.profiles)
    return Subgraph(model, profiles)


class Extractor:
    def __init__(self, flow: Dataflow, table: TensorTable, profiles: tuple[Profile, ...]) -> None:
        self._flow, self._tensors, self._profiles = flow, table.tensors, profiles
        self._unshaped = table.unshaped
        graph = flow.model.proto.graph
        self._inputs = {value.name: value for value in graph.input}
        self._outputs = {value.name: value for value in graph.output}
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._rank = {name: index for index, name in enumerate(flow.model.nodes)}

    def chain(self, ranges: Sequence[range]) -> list[Subgraph]:
        """Pieces that together are the whole model, joined by tensor name."""
        flow = self._flow
        unread = [name for name in self._inputs if not flow.model.index.readers(name) and name not in self._outputs]
        available: set[str] = set()
        subgraphs = []
        for span in ranges:
            written = [name for at in span for name in writes(flow.data_nodes[at])]
            outputs = [name for name in self._outputs if flow.position.get(name, len(flow) - 1) in span]
            outputs += [
                name for name in written if flow.last_read.get(name, -1) >= span.stop and name not in self._outputs
            ]
            available.update(outputs)
            outputs += [
                shape
                for shape, name in flow.shapes_taken.items()
                if flow.position[name] in span and flow.last_read.get(shape, -1) >= span.stop
                if name not in available and not self._tensors[name].fixed
            ]
            # An input that nothing reads is still one of the model's bindings.
            subgraphs.append(self.extract(span, outputs, available, unread if span.start == 0 else ()))
        return subgraphs

    def extract(
        self,
        positions: Iterable[int],
        outputs: Sequence[str],
        available: Collection[str] = (),
        unread: Sequence[str] = (),
    ) -> Subgraph:
        """The data nodes at `positions`, with copies of the constants and shape arithmetic that they need.

        Of a tensor from elsewhere that is needed only for its shape, it takes the tensor if that is `available`,
        and otherwise just the shape.
        """
        flow = self._flow
        nodes = {flow.data_nodes[at].name: flow.data_nodes[at] for at in positions}
        inside = {name for node in nodes.values() for name in writes(node)}
        by_value = {name for node in nodes.values() for name in reads(node)}
        incoming, constants, shapes = dict.fromkeys(unread), [], {}
        pending, seen = [*outputs, *by_value], set(inside)
        while pending:
            if (name := pending.pop()) in seen:
                continue
            seen.add(name)
            measured = flow.shapes_taken.get(name)
            if measured and measured not in inside and measured not in by_value:
                values = self._shape_values(name, measured)
                if values.fixed:
                    array = np.array(values.shapes[0], np.int64)
                    constants.append(numpy_helper.from_array(array if self._dims(name) else array.reshape(()), name))
                    continue
                if measured not in available:
                    shapes[name] = values
                    continue
            if name in flow.shape_nodes:
                nodes[flow.shape_nodes[name].name] = flow.shape_nodes[name]
                pending.extend(reads(flow.shape_nodes[name]))
            elif name in self._constants:
                constants.append(self._constants[name])
            elif name in self._inputs or name in flow.position:
                incoming[name] = None

        inputs = [name for name in self._inputs if name in incoming]
        inputs += sorted({*incoming, *shapes} - self._inputs.keys())
        source = flow.model.proto.graph
        graph = GraphProto(
            name=source.name,
            node=sorted(nodes.values(), key=lambda node: self._rank[node.name]),
            initializer=sorted(constants, key=lambda tensor: tensor.name),
            sparse_initializer=[tensor for tensor in source.sparse_initializer if tensor.values.name in seen],
            input=[self._inputs.get(name) or self._declare(name) for name in inputs],
            output=[self._outputs.get(name) or self._declare(name) for name in outputs],
        )
        profiles = tuple(
            {name: profile.get(name) or self._range(name, shapes.get(name), index) for name in inputs}
            for index, profile in enumerate(self._profiles)
        )
        return Subgraph(flow.model.with_graph(graph), profiles)

    def _range(self, name: str, values: Tensor | None, profile: int) -> ShapeRange:
        if values:
            return ShapeRange(*values.range_in(profile).points, values=True)
        return self._tensors[name].range_in(profile)

    def _shape_values(self, shape: str, measured: str) -> Tensor:
        """What a Shape or Size node gives in each sample."""
        node, tensor = self._flow.shape_nodes[shape], self._tensors[measured]
        if node.op_type == "Shape":
            asked = asked_axes(node)
            return Tensor(TensorProto.INT64, tuple(dims[asked] for dims in tensor.shapes), tensor.dims[asked])
        counts = tuple((math.prod(dims),) for dims in tensor.shapes)
        return Tensor(TensorProto.INT64, counts, counts[0] if tensor.fixed else (shape,))

    def _dims(self, name: str) -> list[Dim]:
        if measured := self._flow.shapes_taken.get(name):
            scalar = self._flow.shape_nodes[name].op_type == "Size"
            return [] if scalar else [len(self._shape_values(name, measured).dims)]
        return list(self._tensors[name].dims)  # their names let TensorRT drop checks and broadcasts

    def input_dims(self, value: ValueInfoProto) -> list[Dim]:
        """Of an input of a subgraph, with the sizes that never vary as numbers. Equal names mean equal sizes."""
        if value.name in self._tensors:
            return self._dims(value.name)
        return [*unnamed(dims_of(value) or ())]

    def _declare(self, name: str) -> ValueInfoProto:
        if name not in self._tensors and name not in self._flow.shapes_taken:  # only ever a probe's output
            return helper.make_tensor_value_info(name, self._unshaped.get(name) or TensorProto.FLOAT, None)
        elem_type = TensorProto.INT64 if name in self._flow.shapes_taken else self._tensors[name].elem_type
        return helper.make_tensor_value_info(name, elem_type, self._dims(name))
