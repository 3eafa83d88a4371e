"""Inputs such as a sampling rate, which choose a branch and have one value in practice."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

from ..dataflow import SHAPE_READERS
from ..model import Model, copy_of, dims_of
from ..walk import NEW_NAMES, all_nodes


def mode_inputs(model: Model) -> list[str]:
    """Those that hold one whole number or boolean, on which the condition of an If depends."""
    nodes = list(all_nodes(model.proto.graph))
    deciding = {node.input[0] for node in nodes if node.op_type == "If"}
    for node in reversed(nodes):
        if node.op_type not in SHAPE_READERS and not deciding.isdisjoint(node.output):
            deciding.update(node.input)
    return [
        it.name for it in model.inputs if it.name in deciding and dims_of(it) in ([], [1]) and _dtype(it).kind in "iub"
    ]


def _dtype(value: ValueInfoProto) -> np.dtype[np.generic]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))


def with_values_pinned(model: Model, values: Mapping[str, int]) -> Model:
    """The inputs stay, and nothing reads them."""
    proto, new = copy_of(model.proto), {name: f"{NEW_NAMES}pinned_{name}" for name in values}
    for it in (it for it in model.inputs if it.name in values):
        array = np.full([1] * len(dims_of(it) or []), values[it.name], _dtype(it))
        proto.graph.initializer.append(numpy_helper.from_array(array, new[it.name]))
    for node in all_nodes(proto.graph):
        node.input[:] = [new.get(name, name) for name in node.input]
    return model.with_proto(proto)
