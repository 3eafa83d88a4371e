"""Where sizes are taken from. Exporters measure any tensor that has the size, which ties one block to another."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from ..dataflow import Dataflow
from ..index import GraphIndex
from ..model import Dim, Model, copy_of
from ..ops import PRODUCT_PREFIXES, asked_axes, node_like, opset_of
from ..shapes.tensor_table import TensorTable
from ..walk import bodies_of

_FIRST_OPSET_WITH_WHOLE_MIN = 12
_DEEPEST_FORMULA = 6


class _Axis(NamedTuple):
    tensor: str
    axis: int


class _Computed(NamedTuple):
    op_type: str
    left: _Size
    right: _Size


_Size = int | _Axis | _Computed


def with_inputs_measured_before_casts(flow: Dataflow) -> Dataflow:
    """A block that measures another's cache after its Cast to FP16 would have to wait for that block."""
    writers = flow.model.index.writers
    sources = {shape: _before_casts(name, writers) for shape, name in flow.shapes_taken.items()}
    inputs = {shape: name for shape, name in sources.items() if name in flow.data and name not in writers}
    if not inputs:
        return flow
    proto = copy_of(flow.model.proto)
    for node in proto.graph.node:
        if node.output[0] in inputs:
            node.input[0] = inputs[node.output[0]]
    return flow.of(flow.model.with_proto(proto))


def with_tables_sized_by_inputs(flow: Dataflow, table: TensorTable) -> Dataflow:
    """A mask or a position bias that measures the first block's keys cannot be computed before that block."""
    axes: dict[Dim, _Size] = {}
    for name in (value.name for value in flow.model.inputs if value.name in table.tensors):
        for axis, dim in enumerate(table.tensors[name].dims):
            axes.setdefault(dim, _Axis(name, axis))
    copies: dict[str, str] = {}
    new: list[NodeProto] = []
    tables = {flow.data_nodes[at].name for at in _sized_from_elsewhere(flow)}
    behind = flow.shape_nodes_behind(name for node in flow.data_nodes if node.name in tables for name in node.input)
    for node in (node for node in flow.model.nodes.values() if node.name in behind):
        renamed = [name and f"{name}_buildprof_early" for name in node.output]
        tensor = table.tensors.get(flow.shapes_taken.get(node.output[0], ""))
        if node.op_type == "Shape" and tensor:
            sizes: list[Any] = [_from(axes, dim, table, flow.model) for dim in tensor.dims[asked_axes(node)]]
            if not sizes or None in sizes:
                continue
            new += _shape_made_of(sizes, renamed[0], renamed[0])
        elif copies.keys().isdisjoint(node.input):
            continue
        else:
            new.append(node_like(node, [copies.get(name, name) for name in node.input], renamed, max(renamed)))
        copies.update((old, name) for old, name in zip(node.output, renamed, strict=True) if old)
    if not new:
        return flow
    old = list(copy_of(flow.model.proto).graph.node)
    for node in (node for node in old if node.name in tables):
        node.input[:] = [copies.get(name, name) for name in node.input]
    return flow.of(flow.model.with_parts(node=GraphIndex([*new, *old]).running_order()))


def with_shapes_from_own_inputs(
    model: Model, table: TensorTable, dims: Mapping[str, Sequence[Dim]]
) -> Iterator[NodeProto]:
    """An export may take every block's lengths from the first block's cache. Each then takes them from its own."""
    holders: dict[Dim, _Size] = {}
    for name in (name for node in model.nodes.values() if node.op_type != "Shape" for name in node.input[:]):
        for axis, dim in enumerate(dims.get(name, ())):
            holders.setdefault(dim, _Axis(name, axis))
    holders.pop(None, None)
    for node in model.nodes.values():
        measured = _before_casts(node.input[0], model.index.writers) if node.op_type == "Shape" else ""
        tensor = table.tensors.get(measured)
        known = (
            _from(holders, dim, table, model)
            for dim in (tensor.dims if tensor and tensor.fixed else dims.get(measured, ()))
        )
        sizes = [_Axis(measured, axis) if size is None else size for axis, size in enumerate(known)]
        asked = sizes[asked_axes(node)] if sizes else []
        yield from _shape_made_of(asked, node.output[0], node.name) if asked else [node]


def _from(holders: Mapping[Dim, _Size], dim: Dim, table: TensorTable, model: Model, depth: int = 0) -> _Size | None:
    """How to get a size from the axes that are at hand, if it can be got."""
    if isinstance(dim, int):
        return dim
    if dim in holders or dim not in table.formulas or depth == _DEEPEST_FORMULA:
        return holders.get(dim)
    op_type, *operands = table.formulas[dim]
    if op_type in ("Min", "Max") and opset_of(model.proto) < _FIRST_OPSET_WITH_WHOLE_MIN:
        return None
    left, right = (_from(holders, it, table, model, depth + 1) for it in operands)
    return None if left is None or right is None else _Computed(op_type, left, right)


def _before_casts(name: str, writers: Mapping[str, NodeProto]) -> str:
    while (node := writers.get(name)) and node.op_type == "Cast":
        name = node.input[0]
    return name


def _sized_from_elsewhere(flow: Dataflow) -> Iterator[int]:
    """Data nodes that come before any product, and need the shape of a tensor that they are not computed from."""
    ancestors: dict[int, int] = {}  # as bits
    for at, node in enumerate(flow.data_nodes):
        sources = flow.sources[at]
        if node.op_type.startswith(PRODUCT_PREFIXES) or bodies_of(node) or not all(it in ancestors for it in sources):
            continue
        ancestors[at] = 1 << at
        for source in sources:
            ancestors[at] |= ancestors[source]
        if not all(ancestors[at] >> flow.position[flow.shapes_taken[it]] & 1 for it in flow.shape_reads[at]):
            yield at


def _shape_made_of(sizes: Sequence[_Size], output: str, name: str) -> list[NodeProto]:
    names, nodes = (f"{output}_buildprof_{number}" for number in itertools.count()), []

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op_type, inputs, [result := next(names)], result, **attributes))
        return result

    def made(size: _Size) -> str:
        if isinstance(size, int):
            return add("Constant", value=numpy_helper.from_array(np.array([size], np.int64)))
        if isinstance(size, _Axis):
            return add("Gather", add("Shape", size.tensor), made(size.axis))
        return add(size.op_type, made(size.left), made(size.right))

    whole = helper.make_node("Concat", list(map(made, sizes)), [output], name, axis=0)
    return [*nodes, whole]
