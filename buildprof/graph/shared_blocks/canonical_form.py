"""A piece written in a form that is equal for twins, whatever their names, their order of nodes and their weights."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from onnx import NodeProto, TensorProto

from buildprof.schema.shapes import Profile

from ..dataflow import RANDOM_OPS, tensors_read_as_shapes
from ..index import GraphIndex
from ..io.weights import raw_bytes
from ..model import Dim, Model
from ..ops import STRUCTURAL_TYPES, node_like, quantizes, settings_of
from ..partition.cuts import MOST_DIMENSIONS
from ..partition.subgraphs import Subgraph
from ..shapes.tensor_table import TensorTable
from ..structure.block_layout import constant_behind
from ..walk import post_order
from .constant_folding import folded
from .size_sources import with_shapes_from_own_inputs

_ZERO_POINT = 2  # the operand of Q and DQ that TensorRT wants to be a constant zero


@dataclass
class Form:
    """Each use of a weight is a slot of its own, so that weights which the exporter merged come apart."""

    model: Model
    profiles: tuple[Profile, ...]
    outputs: list[str]
    inputs: list[str] = field(default_factory=list)
    nodes: list[NodeProto] = field(default_factory=list)
    slots: list[TensorProto] = field(default_factory=list)  # the nodes read them as `slot_name(index)`
    constants: dict[str, TensorProto] = field(default_factory=dict)
    key: str = ""


def slot_name(index: int) -> str:
    return f"buildprof_w{index}"


def form_of(subgraph: Subgraph, table: TensorTable, dims: Mapping[str, Sequence[Dim]]) -> Form:
    """`dims` are those of the subgraph's inputs, in which equal names mean equal sizes."""
    model = subgraph.model
    form = Form(model, subgraph.profiles, [value.name for value in model.outputs])
    index = GraphIndex(folded(with_shapes_from_own_inputs(model, table, dims), model))
    as_shapes = tensors_read_as_shapes(model)
    numbers: dict[str, int] = {"": -1}  # of each tensor, by when it was first met
    first_names: dict[Hashable, list[str]] = {}
    renamed: dict[str, str] = {}
    lines: list[Hashable] = []

    def meet(name: str, line: Hashable) -> str:
        numbers[name] = len(lines)
        lines.append(line)
        return name

    def operand(name: str, is_a_zero_point: bool) -> str:
        constant = constant_behind(model, index.writers, name)
        if constant is None:
            if name not in numbers and name not in renamed:
                form.inputs.append(meet(name, "input"))
            return renamed.get(name, name)
        described = (constant.data_type, tuple(constant.dims[:]))
        decides_a_shape = name in as_shapes and math.prod(constant.dims) <= MOST_DIMENSIONS
        # The builder needs the values of these, so no refit can change them.
        if not (constant.data_type in STRUCTURAL_TYPES or decides_a_shape or is_a_zero_point):
            form.slots.append(constant)
            return meet(slot_name(len(form.slots) - 1), described)
        content = (*described, content_digest(constant, model))
        if content not in first_names:
            first_names[content] = [meet(f"buildprof_c{len(form.constants)}", content)]
            form.constants[first_names[content][0]] = constant
        return first_names[content][0]

    for node in _by_operand_order(form.outputs, index, model):
        zero_points = node.input[_ZERO_POINT:] if quantizes(node) else ()
        inputs = [operand(name, name in zero_points) for name in node.input[:]]
        wiring = tuple(map(numbers.get, inputs)), tuple(map(bool, node.output))
        line = (node.op_type, node.domain, settings_of(node), *wiring)
        # One exporter computes a shape twice where another, or the same in the next block, does it once.
        if line in first_names and node.op_type not in RANDOM_OPS and set(node.output).isdisjoint(form.outputs):
            renamed.update(zip(node.output, first_names[line], strict=True))
            continue
        first_names[line] = [name and meet(name, line) for name in node.output]
        form.nodes.append(node_like(node, inputs, node.output, node.name))

    types = {value.name: value.type.tensor_type.elem_type for value in model.inputs}
    ranges = [[profile[name] for profile in subgraph.profiles] for name in form.inputs]
    boundary = ([types[name] for name in form.inputs], numbered_dims(form, dims), ranges)
    form.key = hashlib.sha256(repr((lines, boundary, list(map(numbers.get, form.outputs)))).encode()).hexdigest()
    return form


def numbered_dims(form: Form, dims: Mapping[str, Sequence[Dim]]) -> list[list[Dim]]:
    """Of each input, with names that depend only on which of them are equal."""
    names: dict[str, str] = {}
    return [
        [names.setdefault(dim, f"dim{len(names)}") if isinstance(dim, str) else dim for dim in dims[name]]
        for name in form.inputs
    ]


def content_digest(tensor: TensorProto, model: Model) -> bytes:
    return hashlib.sha256(raw_bytes(tensor, model.source)).digest()


def _by_operand_order(outputs: Sequence[str], index: GraphIndex, model: Model) -> list[NodeProto]:
    def operands(at: int) -> list[int]:
        written = (it for it in index.nodes[at].input[:] if it in index.position)
        return [index.position[it] for it in written if constant_behind(model, index.writers, it) is None]

    return [index.nodes[at] for at in post_order([index.position[name] for name in outputs], operands)]
