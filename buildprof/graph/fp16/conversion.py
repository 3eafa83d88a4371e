"""Converting a graph to FP16. It runs in a subprocess, on a graph whose large weights are inputs.

onnxruntime's converter has a block list, but rounds to FP16 even between two blocked nodes, which overflows inside a
normalization. So it is shown only the nodes to convert, as a model whose inputs and outputs stay FP32.
"""

from __future__ import annotations

from pathlib import Path

import onnx
from msgspec import Struct
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper

from ..index import GraphIndex
from ..model import dims_of, graph_like, model_like
from ..ops import constant_value, op_counts
from ..walk import bodies_of, reads, writes
from .loops import OpenLoops, is_rolled
from .unsafe_nodes import counting_nodes, is_float, unsafe_nodes


class Conversion(Struct, frozen=True):
    full_precision: list[str] = []  # nodes
    fp16_weights: list[str] = []
    converted: int = 0  # nodes that now compute in FP16
    kept: dict[str, int] = {}  # op types that compute on floats or unknown types, and were left alone
    counting: list[str] = []  # nodes that were left alone since they make whole numbers


def convert_file(
    source: Path, target: Path, weights: list[str], huge_weights: list[str], keep: list[str]
) -> Conversion:
    """`keep` names nodes that are unsafe for a reason outside this graph: in the rest of the model, or in its data."""
    model = onnx.load(source)
    graph, types = model.graph, types_in(model)
    loops = OpenLoops(graph)
    unsafe = unsafe_nodes(model, types, huge_weights, loops.back_edges).union(keep)
    unsafe |= loops.also_unsafe(unsafe)

    # A constant is converted if only converted nodes read it.
    read_in_full = {name for node in graph.node for name in _read_in_full(node, unsafe)}
    read_in_full.update(value.name for value in graph.output)
    inside = [node for node in graph.node if constant_value(node) and node.output[0] not in read_in_full]
    inside += [node for node in graph.node if node.op_type != "Constant" and node.name not in unsafe]
    names = {node.name for node in inside}
    outside = [node for node in graph.node if node.name not in names]
    fp16_weights = [name for name in weights if name not in read_in_full and is_float(types[name])]
    fp16 = _converted(model, inside, types, read_in_full, fp16_weights)

    rank = {node.name: index for index, node in enumerate(graph.node)}
    nodes = [*outside, *fp16.node]
    ranks = [rank.get(node.name, -1) for node in nodes]  # a new Cast comes as soon as it can
    in_fp16 = set(fp16_weights)
    result = graph_like(
        graph,
        node=GraphIndex(nodes).running_order(ranks),
        initializer=[*(it for it in graph.initializer if it.name in read_in_full), *fp16.initializer],
        input=[_as_fp16(value) if value.name in in_fp16 else value for value in graph.input],
    )
    loops.close(result)
    _check_types(model_like(model, result))
    onnx.save(model_like(model, result), target)

    computing = [
        node
        for node in graph.node
        if node.op_type not in ("Constant", "Identity")
        and any(name not in types or is_float(types[name]) for name in writes(node))
    ]
    kept = op_counts(node for node in computing if node.name in unsafe)
    converted = len(computing) - kept.total()
    return Conversion(sorted(unsafe), fp16_weights, converted, dict(kept.most_common()), counting_nodes(model, types))


def _read_in_full(node: NodeProto, unsafe: set[str]) -> list[str]:
    return reads(node) if node.name in unsafe else _resize_settings(node)


def _resize_settings(node: NodeProto) -> list[str]:
    """Rounded to FP16, a scale of 1/3 gives another size."""
    return list(node.input[1:]) if node.op_type == "Resize" else []


def _converted(
    model: ModelProto, nodes: list[NodeProto], types: dict[str, TypeProto], read_in_full: set[str], weights: list[str]
) -> GraphProto:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    constants = [it for it in model.graph.initializer if it.name not in read_in_full]
    part = GraphProto(node=nodes, initializer=constants)
    settings = {node.name: _resize_settings(node) for node in part.node if node.op_type == "Resize"}
    for node in part.node:
        if node.name in settings:
            del node.input[1:]
    written = [name for node in part.node for name in writes(node)]
    own = {*written, *weights, *(it.name for it in constants)}
    incoming = dict.fromkeys(name for node in part.node for name in reads(node) if name not in own)
    part.input.extend(helper.make_value_info(name, types[name]) for name in incoming)
    part.output.extend(helper.make_value_info(name, types[name]) for name in written if name in read_in_full)
    fp16: GraphProto = convert_float_to_float16(
        model_like(model, part), keep_io_types=True, disable_shape_infer=True, op_block_list=[]
    ).graph
    for node in fp16.node:
        node.input.extend(settings.get(node.name, ()))
    return fp16


def types_in(model: ModelProto) -> dict[str, TypeProto]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    graphs = [graph, *(body for node in filter(is_rolled, graph.node) for body in bodies_of(node))]
    values = [value for it in graphs for value in (*it.value_info, *it.input, *it.output)]
    types = {it.name: it.type for it in values if it.type.tensor_type.elem_type or it.type.HasField("sequence_type")}
    return types | {it.name: helper.make_tensor_type_proto(it.data_type, it.dims) for it in graph.initializer}


def _as_fp16(value: ValueInfoProto) -> ValueInfoProto:
    return helper.make_tensor_value_info(value.name, TensorProto.FLOAT16, dims_of(value))


def _check_types(model: ModelProto) -> None:
    """Without shapes, since those of many a working model do not pass strict inference."""
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    onnx.shape_inference.infer_shapes(model, check_type=True)
