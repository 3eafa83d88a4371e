"""Keeping an attention mask finite in the pieces of an FP16 build.

Exports mask with FP32's lowest value, which TensorRT clamps to FP16's. But in a refittable engine 8.6.0 makes it -inf
(NVIDIA/TensorRT#2902), as does any engine that takes the mask from another in FP32. Both give NaN.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from onnx import TensorProto, numpy_helper

from ..io.weights import array_of
from ..model import Model, copy_of
from .unsafe_nodes import LARGEST, PRODUCTS, exceeds_fp16


def huge_mask_constants(model: Model) -> frozenset[str]:
    """The tensors beyond FP16's range that go into an attention's Softmax, other than through a product."""
    nodes = model.nodes.values()
    tensors = [it.input[0] for it in nodes if it.op_type == "Softmax"]
    tensors += [name for it in nodes if it.op_type == "Attention" for name in it.input[3:4]]
    seen = set(tensors)
    for name in tensors:  # grows as it is walked
        if (node := model.index.writers.get(name)) and node.op_type not in (*PRODUCTS, "Shape"):
            tensors += (new := set(node.input) - seen)
            seen |= new
    values = _held_values(model)
    floats = (name for name in seen & values.keys() if values[name].data_type == TensorProto.FLOAT)
    return frozenset(name for name in floats if exceeds_fp16(array_of(values[name], model.source)))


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
