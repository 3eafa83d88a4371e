"""Folding a block's arithmetic on fixed sizes, which an exporter may have done in one block and not the next."""

from __future__ import annotations

import functools
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator

from onnx import ModelProto, NodeProto, TensorProto, helper

from ..io.weights import is_external
from ..model import Model, copy_named
from ..ops import STRUCTURAL_TYPES, constant_value, node_like, quantizes
from ..shapes.propagation import Propagator, known_tensor

_MOST_VALUES = 64


def folded(nodes: Iterable[NodeProto], model: Model) -> Iterator[NodeProto]:
    """Of `model`'s nodes, or those that stand for them. What is computed from a trained weight stays as it is."""
    values = {name: it for name, it in model.constants.items() if name not in model.weights and _is_a_setting(it)}
    outputs = {value.name for value in model.outputs}
    opsets = ModelProto(opset_import=model.proto.opset_import).SerializeToString()
    for node in nodes:
        inputs, result = node.input[:], None
        if node.op_type == "Constant":
            result = constant_value(node)
        elif inputs and all(name in values for name in inputs) and len(node.output) == 1 and not quantizes(node):
            plain = node_like(node, [str(at) for at in range(len(inputs))], ["y"])
            operands = tuple(copy_named(values[name], "").SerializeToString() for name in inputs)
            result = _evaluated(plain.SerializeToString(), operands, opsets)
        if result is not None and node.output[0] not in outputs and _is_a_setting(result):
            values[node.output[0]] = result
            if node.op_type != "Constant":
                node = helper.make_node("Constant", [], node.output, node.name, value=result)
        yield node


def _is_a_setting(tensor: TensorProto) -> bool:
    most = _MOST_VALUES if tensor.data_type in STRUCTURAL_TYPES else 1
    return math.prod(tensor.dims) <= most and not is_external(tensor)


@functools.lru_cache(maxsize=1024)  # every block asks the same
def _evaluated(node: bytes, operands: tuple[bytes, ...], opsets: bytes) -> TensorProto | None:
    scope = ChainMap({str(at): known_tensor(TensorProto.FromString(it)) for at, it in enumerate(operands)})
    Propagator(ModelProto.FromString(opsets)).step(NodeProto.FromString(node), scope)
    return scope["y"].value if "y" in scope else None
