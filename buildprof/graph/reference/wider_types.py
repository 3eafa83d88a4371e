"""A graph in types that onnxruntime's CPU has kernels for. Each wider type holds every value of the narrow one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from ..dataflow import SHAPE_READERS
from ..walk import NEW_NAMES, all_graphs, all_nodes, refill

_WIDER_NAMES = {
    "FLOAT16": "FLOAT",
    "BFLOAT16": "FLOAT",
    "FLOAT8E8M0": "FLOAT",  # only ever a scale
    "FLOAT4E2M1": "FLOAT8E4M3FN",  # DequantizeLinear takes no FLOAT
}
_NUMBERS = dict(TensorProto.DataType.items())  # an older onnx lacks some
_WIDER = {_NUMBERS[narrow]: _NUMBERS[wide] for narrow, wide in _WIDER_NAMES.items() if narrow in _NUMBERS}
_ATTRIBUTES_THAT_ARE_TYPES = ("to", "dtype", "output_dtype", "precision", "softmax_precision", "stash_type")
_ROUNDING = f"{NEW_NAMES}rounding_"
_MAKE_TABLES = ("Range", "ConstantOfShape", "Expand", "Tile")


def rounded(source: str, target: str, elem_type: int = TensorProto.FLOAT16) -> list[NodeProto]:
    """Nodes that still round once the graph is widened."""
    narrow = f"{_ROUNDING}{target}"
    return [
        helper.make_node("Cast", [source], [narrow], narrow, to=elem_type),
        helper.make_node("Cast", [narrow], [target], to=TensorProto.FLOAT),
    ]


def wider(elem_type: int) -> int:
    return _WIDER.get(elem_type, elem_type)


def widened_array(array: NDArray[Any], elem_type: int) -> NDArray[Any]:
    return array.astype(helper.tensor_dtype_to_np_dtype(_WIDER[elem_type])) if elem_type in _WIDER else array


def widen(model: ModelProto) -> None:
    """In place. Data is no longer rounded, so two forms of a model differ only where their arithmetic does."""
    if any(node.op_type == "Cast" and _narrows(node) for node in model.graph.node):
        refill(model.graph.node, _with_scalars_rounded(model.graph))
    for graph in all_graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            _widen_type(value.type)
        for tensor in (*graph.initializer, *(it.values for it in graph.sparse_initializer)):
            widen_tensor(tensor)
    for node in itertools.chain(all_nodes(model.graph), *(function.node for function in model.functions)):
        if not node.name.startswith(_ROUNDING):
            _widen_attributes(node)


def _narrows(cast: NodeProto) -> bool:
    narrow = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
    return any(it.name == "to" and it.i in narrow for it in cast.attribute) and not cast.name.startswith(_ROUNDING)


def _with_scalars_rounded(graph: GraphProto) -> Iterator[NodeProto]:
    """A scale or a mask's value is rounded where it is folded into a constant, so it has to be where it is not."""
    scalars = {"", *(it.name for it in graph.initializer if math.prod(it.dims) == 1)}
    for node in graph.node:
        if node.op_type == "Constant":
            is_scalar = math.prod(node.attribute[0].t.dims) == 1
        else:
            is_scalar = node.op_type not in _MAKE_TABLES and scalars.issuperset(node.input)
        if is_scalar or node.op_type in SHAPE_READERS:
            scalars.update(node.output)
        if is_scalar and node.op_type == "Cast" and _narrows(node):
            yield from rounded(node.input[0], node.output[0], helper.get_node_attr_value(node, "to"))
        else:
            yield node


def widen_tensor(tensor: TensorProto) -> None:
    if tensor.data_type in _WIDER:
        values = widened_array(numpy_helper.to_array(tensor), tensor.data_type)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def _widen_type(kind: TypeProto) -> None:
    if kind.HasField("sequence_type"):
        _widen_type(kind.sequence_type.elem_type)
    elif kind.tensor_type.elem_type in _WIDER:
        kind.tensor_type.elem_type = _WIDER[kind.tensor_type.elem_type]


def _widen_attributes(node: NodeProto) -> None:
    for attribute in node.attribute[:]:
        if attribute.name in _ATTRIBUTES_THAT_ARE_TYPES and attribute.i in _WIDER:
            attribute.i = _WIDER[attribute.i]
        elif attribute.HasField("t"):
            widen_tensor(attribute.t)
