"""A model in memory. Large weights are held apart, so that work on the graph never copies them."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard, TypeVar

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from buildprof.schema.shapes import format_dims

from .index import GraphIndex
from .ops import constant_value, op_counts, quantizes
from .walk import all_nodes, all_tensors, prune, reads

_Copied = TypeVar("_Copied", ModelProto, GraphProto, NodeProto, TensorProto)
Dim = int | str | None
NO_NAMES = ("?", "-1")  # what exporters call any dimension that varies
_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4
_PACKED_TYPES = ("INT4", "UINT4", "FLOAT4E2M1")
_PARTS_OF_A_GRAPH = ("name", "node", "initializer", "sparse_initializer", "input", "output", "value_info")


@dataclass(frozen=True)
class Model:
    proto: ModelProto  # nodes have unique names and are in running order; no large weights
    weights: Mapping[str, TensorProto]  # the large ones, shared with every model derived from this one
    source: Path  # the file that the weights came from
    source_digest: str
    origins: Mapping[str, tuple[str, ...]]  # node -> the user's nodes that it stands for, the closest first
    has_data_files: bool = False

    @cached_property
    def inputs(self) -> list[ValueInfoProto]:
        return list(self.proto.graph.input)

    @cached_property
    def outputs(self) -> list[ValueInfoProto]:
        return list(self.proto.graph.output)

    @cached_property
    def nodes(self) -> dict[str, NodeProto]:
        return {node.name: node for node in self.proto.graph.node}

    @cached_property
    def index(self) -> GraphIndex:
        return GraphIndex(self.proto.graph.node)

    @cached_property
    def constants(self) -> dict[str, TensorProto]:
        """Initializers, and the values of Constant nodes."""
        held = {node.output[0]: value for node in self.proto.graph.node if (value := constant_value(node))}
        return {**self.weights, **{tensor.name: tensor for tensor in self.proto.graph.initializer}, **held}

    @cached_property
    def size(self) -> int:
        """Nodes that compute something."""
        return op_counts(all_nodes(self.proto.graph)).total()

    @cached_property
    def is_quantized(self) -> bool:
        return any(map(quantizes, all_nodes(self.proto.graph)))

    @cached_property
    def used_weights(self) -> list[TensorProto]:
        if not self.weights:
            return []
        names = {name for node in self.proto.graph.node for name in reads(node)} | {it.name for it in self.outputs}
        return [tensor for name, tensor in self.weights.items() if name in names]

    @cached_property
    def weight_bytes(self) -> int:
        return sum(map(tensor_bytes, (*self.used_weights, *all_tensors(self.proto.graph))))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(
            self.source_digest.encode() + self.proto.SerializeToString(deterministic=True)
        ).hexdigest()

    def with_proto(self, proto: ModelProto, origins: Mapping[str, tuple[str, ...]] | None = None) -> Model:
        return replace(self, proto=proto, origins=self.origins if origins is None else origins)

    def with_graph(self, graph: GraphProto) -> Model:
        return self.with_proto(model_like(self.proto, graph))

    def with_parts(self, **parts: Any) -> Model:
        """With other nodes, outputs or the like, by the names of GraphProto's fields."""
        return self.with_graph(graph_like(self.proto.graph, **parts))

    def computing(self, tensors: Iterable[str]) -> Model:
        """The part of it that these tensors need, with them as its outputs."""
        part = self.with_parts(node=[], initializer=[], output=[ValueInfoProto(name=name) for name in tensors])
        prune(part.proto.graph, self.proto.graph.node, self.proto.graph.initializer)
        return part

    def with_weights_as_inputs(self) -> ModelProto:
        """A small, valid ONNX model that other tools can work on, however large the weights are."""
        proto = copy_of(self.proto)
        proto.graph.input.extend(
            helper.make_tensor_value_info(it.name, it.data_type, it.dims) for it in self.used_weights
        )
        return proto

    def user_name(self, node: NodeProto) -> str:
        return next(iter(self.origins.get(node.name, ())), node.name)

    def user_names(self, nodes: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for node in nodes for name in self.origins.get(node, ())))


def copy_of(message: _Copied) -> _Copied:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def copy_named(tensor: TensorProto, name: str) -> TensorProto:
    copy = copy_of(tensor)
    copy.name = name
    return copy


def graph_like(template: GraphProto, **parts: Any) -> GraphProto:
    return GraphProto(**{name: getattr(template, name) for name in _PARTS_OF_A_GRAPH} | parts)


def model_like(template: ModelProto, graph: GraphProto) -> ModelProto:
    return ModelProto(
        ir_version=max(template.ir_version, _FIRST_IR_WITH_PLAIN_INITIALIZERS),
        opset_import=template.opset_import,
        functions=template.functions,
        metadata_props=template.metadata_props,
        producer_name="buildprof",
        graph=graph,
    )


def tensor_bytes(tensor: TensorProto) -> int:
    count = math.prod(tensor.dims)
    if TensorProto.DataType.Name(tensor.data_type) in _PACKED_TYPES:
        return (count + 1) // 2
    return int(count * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)


def dims_of(value: ValueInfoProto) -> list[Dim] | None:
    """Numbers where fixed, names where named, None where anonymous. None in place of the list: unknown rank."""
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]


def is_symbol(dim: Dim) -> TypeGuard[str]:
    """Whether it has a name, which says that it equals the others of that name."""
    return isinstance(dim, str) and dim not in NO_NAMES


def unnamed(dims: Iterable[Dim]) -> list[int | None]:
    return [dim if isinstance(dim, int) else None for dim in dims]


def static_dims(value: ValueInfoProto) -> tuple[int, ...] | None:
    """None unless all are fixed."""
    dims = dims_of(value)
    numbers = tuple(dim for dim in dims or () if isinstance(dim, int))
    return numbers if dims is not None and len(numbers) == len(dims) else None


def describe_value(value: ValueInfoProto) -> str:
    dims, kind = dims_of(value), TensorProto.DataType.Name(value.type.tensor_type.elem_type).lower()
    return f"{kind} [{', '.join(format_dims([dim]) for dim in dims)}]" if dims is not None else kind
