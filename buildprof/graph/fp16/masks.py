"""Keeping an attention mask finite in the pieces of an FP16 build.

Exports mask with FP32's lowest value, which TensorRT clamps to FP16's. But in a refittable engine 8.6.0 makes it -inf
(NVIDIA/TensorRT#2902), as does any engine that takes the mask from another in FP32. Both give NaN.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, numpy_helper

from ..dataflow import SHAPE_READERS
from ..io.weights import array_of
from ..model import Model, copy_of
from ..ops import REARRANGING
from ..walk import writes
from .unsafe_nodes import LARGEST, exceeds_fp16

_MOVING = {
    *(*REARRANGING, "Cast", "CastLike", "Slice", "Gather", "Concat", "Pad", "Trilu", "Where", "ScatterND"),
    *("Min", "Max", "Clip", "Add", "Sub", "Neg"),
}
_LEAST_MASK = 1e8  # a smaller number may be a quantity, such as the seconds in a day
_MASK_OF_ATTENTION = 3


def huge_mask_constants(model: Model) -> frozenset[str]:
    """Huge constants that only ever go, unscaled, into the scores of a Softmax, where all huge values are alike."""
    values = _held_values(model)
    outputs = {value.name for value in model.outputs}
    only_masks: dict[str, bool] = {}

    def masks_with(node: NodeProto, name: str) -> bool:
        if node.op_type == "Attention":
            return name in node.input[_MASK_OF_ATTENTION : _MASK_OF_ATTENTION + 1]
        # A mask is compared with its own value, to find the rows in which all is hidden.
        if node.op_type in ("Softmax", "Equal", *SHAPE_READERS):
            return True
        switches = node.op_type == "Mul" and all(it == name or it not in values for it in node.input)
        return (switches or node.op_type in _MOVING) and all(only_masks[it] for it in writes(node))

    for name in [*(it for node in reversed(model.nodes.values()) for it in writes(node)), *values]:
        only_masks[name] = name not in outputs and all(masks_with(it, name) for it in model.index.readers(name))
    floats = (name for name, it in values.items() if only_masks[name] and it.data_type == TensorProto.FLOAT)
    return frozenset(name for name in floats if _holds_a_mask(array_of(values[name], model.source)))


def _holds_a_mask(values: NDArray[Any]) -> bool:
    huge = values[np.isfinite(values) & (np.abs(values) > LARGEST)]
    return bool(huge.size and huge.min() == huge.max() and abs(huge[0]) >= _LEAST_MASK)


def with_constants_clamped(model: Model, names: Collection[str]) -> Model:
    """The model itself, if it holds none of them that is still beyond FP16's range."""
    held = _held_values(model)
    read = (name for name in names if name in held and model.index.readers(name))
    arrays = {name: it for name in read if exceeds_fp16(it := array_of(held[name], model.source))}
    if not arrays:
        return model
    clamped = {
        name: numpy_helper.from_array(np.where(np.isinf(it), it, np.clip(it, -LARGEST, LARGEST)), held[name].name)
        for name, it in arrays.items()
    }
    proto = copy_of(model.proto)
    proto.metadata_props.add(key="buildprof_masks", value="clamped to FP16")  # a digest does not read large weights
    result = replace(model, proto=proto, weights={name: clamped.get(name, it) for name, it in model.weights.items()})
    own = _held_values(result)
    for name in clamped.keys() - model.weights.keys():
        own[name].CopyFrom(clamped[name])
    return result


def _held_values(model: Model) -> dict[str, TensorProto]:
    """Its constants, and the one value of each ConstantOfShape."""
    fills = (it for it in model.nodes.values() if it.op_type == "ConstantOfShape" and it.attribute)
    return {it.output[0]: it.attribute[0].t for it in fills} | model.constants
