"""Every tensor's shape for one set of input shapes, found without running the model or reading its weights.

ONNX's inference of a whole graph loses track where an export computes shapes. Here it is applied one node at a time,
and the small tensors that hold shapes are evaluated along the way.
"""

from __future__ import annotations

import contextlib
import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from buildprof.schema.shapes import Dims

from ..dataflow import RANDOM_OPS, SHAPE_READERS
from ..io.weights import is_external
from ..model import Dim, dims_of, static_dims
from ..ops import STRUCTURAL_TYPES, constant_value

_MOST_VALUES = 1024  # larger tensors are data, not shapes
_MOST_FLOATS_IN_A_SHAPE = 8  # as in the scales of a Resize


class Known(NamedTuple):
    type: TypeProto
    dims: Dims | None
    value: TensorProto | None = None


Scope = ChainMap[str, Known]


def known_type(kind: TypeProto) -> Known:
    return Known(kind, static_dims(ValueInfoProto(type=kind)))


def known_shape(elem_type: int, dims: Sequence[Dim]) -> Known:
    return known_type(helper.make_tensor_type_proto(elem_type, dims))


def known_input(value: ValueInfoProto, dims: Dims, is_a_shape: bool) -> Known:
    """Of an input that is a shape itself, `dims` are the values."""
    elem_type = value.type.tensor_type.elem_type
    if not is_a_shape:
        return known_shape(elem_type, dims)
    array = np.array(dims, helper.tensor_dtype_to_np_dtype(elem_type))
    return known_tensor(numpy_helper.from_array(array if dims_of(value) else array.reshape(())))


def known_tensor(tensor: TensorProto) -> Known:
    small = math.prod(tensor.dims) <= _MOST_VALUES and not is_external(tensor)
    kind = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    return Known(kind, tuple(tensor.dims), tensor if small else None)


def deciding_content(tensor: TensorProto) -> bytes | None:
    """Of a constant whose values may decide a shape."""
    if math.prod(tensor.dims) > (_MOST_VALUES if tensor.data_type in STRUCTURAL_TYPES else _MOST_FLOATS_IN_A_SHAPE):
        return None
    return tensor.raw_data or tensor.SerializeToString()


def open_scope(graph: GraphProto, outer: Scope, inputs: Mapping[str, Known]) -> Scope:
    """What is known before the first node runs. The shapes that the file states stand in where inference fails."""
    stated = {value.name: known_type(value.type) for value in (*graph.value_info, *graph.output, *graph.input)}
    written = {name for node in graph.node for name in node.output} | {value.name for value in graph.input}
    stated = {name: known for name, known in stated.items() if name in written}
    return outer.new_child({**stated, **inputs, **{it.name: known_tensor(it) for it in graph.initializer}})


class Propagator:
    def __init__(self, model: ModelProto) -> None:
        self._opsets = {"" if it.domain == "ai.onnx" else it.domain: it.version for it in model.opset_import}
        self._imports = list(model.opset_import)

    def step(self, node: NodeProto, scope: Scope) -> None:
        """Add what can be known of a node's outputs. Anything may be wrong with a node, and then nothing is."""
        if held := constant_value(node):
            scope[node.output[0]] = known_tensor(held)
            return
        if any(name and name not in scope for name in node.input):
            return
        inputs = {name: scope[name] for name in node.input if name}
        with contextlib.suppress(Exception):
            for name, kind in self._infer(node, inputs).items():
                if (known := known_type(kind)).dims is not None or name not in scope or scope[name].dims is None:
                    scope[name] = known
            self._evaluate(node, inputs, scope)

    def _infer(self, node: NodeProto, inputs: dict[str, Known]) -> dict[str, TypeProto]:
        domain = "" if node.domain == "ai.onnx" else node.domain
        if node.op_type == "MatMulNBits":
            left, width = inputs[node.input[0]], helper.get_node_attr_value(node, "N")
            dims = (*left.dims[:-1], width) if left.dims else None
            return {node.output[0]: helper.make_tensor_type_proto(left.type.tensor_type.elem_type, dims)}
        schema = onnx.defs.get_schema(node.op_type, self._opsets[domain], domain)
        if not schema.has_type_and_shape_inference_function:  # such as LessOrEqual, before opset 16
            schema = onnx.defs.get_schema(node.op_type, domain)
        types = {name: known.type for name, known in inputs.items()}
        values = {name: known.value for name, known in inputs.items() if known.value}
        return onnx.shape_inference.infer_node_outputs(schema, node, types, values, opset_imports=self._imports)

    def _evaluate(self, node: NodeProto, inputs: dict[str, Known], scope: Scope) -> None:
        sizes = [scope[name].dims for name in node.output if name]
        if node.op_type in RANDOM_OPS or any(dims is None or math.prod(dims) > _MOST_VALUES for dims in sizes):
            return
        if node.op_type in SHAPE_READERS:
            # A view of one byte has the shape, and takes no memory.
            feeds = {name: np.broadcast_to(np.int8(0), it.dims) for name, it in inputs.items() if it.dims is not None}
        else:
            feeds = {name: numpy_helper.to_array(known.value) for name, known in inputs.items() if known.value}
        if len(feeds) == len(inputs):
            outputs = [ValueInfoProto(name=name) for name in node.output if name]
            graph = helper.make_graph([node], "one", [ValueInfoProto(name=name) for name in feeds], outputs)
            with np.errstate(all="ignore"):  # T5 takes the logarithm of a distance of 0
                results = ReferenceEvaluator(graph, opsets=self._opsets).run(None, feeds)
            for output, result in zip(outputs, results, strict=True):
                dtype = helper.tensor_dtype_to_np_dtype(scope[output.name].type.tensor_type.elem_type)
                scope[output.name] = known_tensor(numpy_helper.from_array(np.asarray(result, dtype)))
