"""Digests of a model that leave its weights out."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from onnx import AttributeProto, GraphProto, TensorProto, ValueInfoProto

from .io.weights import array_of
from .model import Model, dims_of
from .ops import settings_of
from .walk import all_graphs


def template_digest(model: Model) -> str:
    """Of all that a builder reads in a graph with no bodies, but for `model.weights`' values and the inner names."""
    graph = model.proto.graph
    numbers = {it: it for it in ("", *model.weights, *(value.name for value in (*graph.input, *graph.output)))}

    def numbered(names: Iterable[str]) -> list[str]:
        return [numbers.setdefault(name, f"\0{len(numbers)}") for name in names]

    nodes = [(it.op_type, it.domain, numbered(it.input), numbered(it.output), [*settings_of(it)]) for it in graph.node]
    constants = [
        (numbered([it.name]), _shape(it), hashlib.sha256(array_of(it, model.source).tobytes()).digest())
        for it in graph.initializer
    ]
    weights = [(it.name, _shape(it)) for it in model.used_weights]
    return _digest(model, nodes, sorted(constants), weights, _bindings(graph))


def architecture_digest(model: Model) -> str:
    """Of the nodes, their names, wiring and attributes, and the sizes of all constants. Retraining keeps it."""
    lines: list[object] = []
    for graph in all_graphs(model.proto.graph):
        sizes = {it.name: _shape(it) for it in (*graph.initializer, *model.weights.values())}
        lines.append(_bindings(graph))
        for node in graph.node:
            operands = [sizes.get(name, name) for name in node.input]
            lines.append((node.name, node.op_type, operands, node.output[:], *map(_plain, node.attribute)))
    return _digest(model, lines)


def _plain(attribute: AttributeProto) -> object:
    if attribute.type == AttributeProto.TENSOR:
        return _shape(attribute.t)
    return attribute.name if attribute.type == AttributeProto.GRAPH else attribute.SerializeToString()


def _shape(tensor: TensorProto) -> tuple[int, ...]:
    return tensor.data_type, *tensor.dims


def _bindings(graph: GraphProto) -> object:
    """Of the dimensions' names, only which are equal counts."""
    names: dict[str, str] = {}

    def described(value: ValueInfoProto) -> object:
        dims = dims_of(value)
        numbered = dims and [names.setdefault(it, str(len(names))) if isinstance(it, str) else it for it in dims]
        return value.name, value.type.tensor_type.elem_type, numbered

    return [list(map(described, side)) for side in (graph.input, graph.output)]


def _digest(model: Model, *parts: object) -> str:
    opsets = sorted((it.domain, it.version) for it in model.proto.opset_import)
    functions = [it.SerializeToString(deterministic=True) for it in model.proto.functions]
    return hashlib.sha256(repr((parts, opsets, functions)).encode()).hexdigest()
