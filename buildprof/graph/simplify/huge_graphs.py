"""Simplifying a huge graph a section at a time, since the simplifiers' work grows faster than the graph does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from ..model import copy_named, copy_of, dims_of, graph_like, model_like
from ..ops import constant_value
from ..partition.sections import Sections
from ..walk import all_graphs, name_uniquely, own_names, prune, rename_tensors

Simplifier = Callable[[ModelProto], ModelProto]


def simplified_in_sections(simplify: Simplifier, model: ModelProto, nodes_in_each: int) -> ModelProto:
    """Shapes and folded constants pass from each section to the next."""
    sections, nodes, start = Sections(model), list[NodeProto](), 0
    dim_names = {dim for value in model.graph.input for dim in dims_of(value) or () if isinstance(dim, str)}
    while start < len(sections):
        span, described = _next_section(sections, start, nodes_in_each, dim_names)
        before, start = sections.model(span, described), span.stop
        if not before.graph.output:
            continue
        after = simplify(copy_of(before))
        _keep_names_apart(before.graph, after.graph, f"section{span.start}_")
        refined = _inferred(after, dim_names)
        leaving = {value.name for value in before.graph.output}
        sections.values.update((name, refined.get(name) or described[name]) for name in leaving & described.keys())
        # Copies, so that the section's whole model can be freed.
        sections.constants.update((tensor.name, copy_of(tensor)) for tensor in after.graph.initializer)
        for node in after.graph.node:
            if (value := constant_value(node)) and node.output[0] in leaving:
                sections.constants[node.output[0]] = copy_named(value, node.output[0])
            else:
                nodes.append(copy_of(node))
    return _joined(model, nodes, sections.constants)


def _next_section(
    sections: Sections, start: int, size: int, dim_names: Collection[str]
) -> tuple[range, dict[str, ValueInfoProto]]:
    """It is longer than `size` only where it cannot end sooner: the simplifiers need each input's type and rank."""
    while True:
        span = range(start, min(len(sections), start + size))
        described = _inferred(sections.model(span, {}), dim_names)
        if end := span.stop if span.stop == len(sections) else sections.narrowest_end(span, described):
            return range(start, end), described
        size *= 2


def _inferred(model: ModelProto, dim_names: Collection[str]) -> dict[str, ValueInfoProto]:
    """The tensors whose rank can be inferred. A made-up name of a dimension could mean another one elsewhere."""
    model = copy_of(model)
    model.graph.ClearField("output")
    model.graph.ClearField("value_info")
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    return {
        value.name: onnx.helper.make_tensor_value_info(
            value.name,
            value.type.tensor_type.elem_type,
            [dim if isinstance(dim, int) or dim in dim_names else None for dim in dims],
        )
        for value in model.graph.value_info
        if (dims := dims_of(value)) is not None and value.type.tensor_type.elem_type
    }


def _names(graph: GraphProto) -> set[str]:
    return {name for it in all_graphs(graph) for name in own_names(it)}


def _keep_names_apart(before: GraphProto, after: GraphProto, prefix: str) -> None:
    """Other sections may use a name that the simplifier made up, or the constant that it changed."""
    old = {tensor.name: tensor for tensor in before.initializer}
    changed = {it.name for it in after.initializer if it.name in old and not _same_values(it, old[it.name])}
    rename_tensors(after, {name: prefix + name for name in (_names(after) - _names(before)) | changed})


def _same_values(one: TensorProto, other: TensorProto) -> bool:
    if one == other:
        return True
    first, second = map(onnx.numpy_helper.to_array, (one, other))
    return (first.dtype, first.shape, first.tobytes()) == (second.dtype, second.shape, second.tobytes())


def _joined(model: ModelProto, nodes: list[NodeProto], constants: Mapping[str, TensorProto]) -> ModelProto:
    """Without what an earlier section made for a later one, which then folded its use away."""
    graph = graph_like(model.graph, node=[], initializer=[], value_info=[])
    prune(graph, nodes, constants.values())
    name_uniquely(graph.node)
    return model_like(model, graph)
