"""Telling an architecture's constants from what training or calibration may have set. In doubt, it is a weight."""

from __future__ import annotations

import functools
import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, TensorProto

from ..io.weights import array_of
from ..model import Model
from ..ops import STRUCTURAL_TYPES, quantizes
from ..partition.cuts import MOST_DIMENSIONS
from ..walk import bodies_of

# Of GELU, of position tables, and of masks.
_FAMOUS = (0.044715, math.sqrt(2 / math.pi), 1.702, math.log(10000), math.log(2), math.pi, 2 * math.pi, 0.0, math.inf)
_LARGEST_VALUES = (65504.0, 3.3895313892515355e38, 3.4028234663852886e38, 1.7976931348623157e308)
_POWERS_OF_A_WIDTH = (1, -1, 0.5, -0.5, 0.25, -0.25)
_LONGEST_TEXT = 256


@functools.cache
def _plain_values(dtype: np.dtype[Any]) -> NDArray[Any]:
    """Fewer for 16 bits, where a trained value would often be one of them by chance."""
    is_wide = dtype.itemsize > 2
    widths = range(1, 16385) if is_wide else (2, 3, 6, *range(8, 257, 8))
    decimals = [float(f"{digits}e{power}") for digits in range(1, 1000 if is_wide else 10) for power in range(-32, 31)]
    values = [*_FAMOUS, *_LARGEST_VALUES, *decimals, *(it**power for it in widths for power in _POWERS_OF_A_WIDTH)]
    with np.errstate(all="ignore"):
        return np.array(values).astype(dtype).astype(np.float64)


def is_a_plain_scalar(tensor: TensorProto, model: Model) -> bool:
    """A round number, a root of a width or the like. One that was computed in FP32 may be off by its last bit."""
    array = array_of(tensor, model.source)
    if array.size == 0:
        return True
    value = abs(float(array.astype(np.float64).item()))
    return bool(np.isclose(_plain_values(array.dtype), value, rtol=1.2e-7, atol=0).any())


def is_a_regular_table(tensor: TensorProto, model: Model) -> bool:
    """Sizes, a range or a causal mask: a table that says next to nothing."""
    if math.prod(tensor.dims) <= MOST_DIMENSIONS:
        return True
    steps = np.diff(array_of(tensor, model.source).reshape(-1).astype(np.int64))
    changes = np.diff(np.flatnonzero(np.diff(steps)))
    return len(zlib.compress(changes.tobytes() + np.unique(steps).tobytes(), 1)) <= 40 + steps.size / 32


def hides_weights(model: Model) -> bool:
    """In places that no refit reaches: attributes, bodies, functions, zero points and integer biases."""
    graph = model.proto.graph
    stored = {it.name: it for it in graph.initializer}
    for node in (*graph.node, *(node for function in model.proto.functions for node in function.node)):
        if bodies_of(node) or any(_may_be_trained(it, model) for it in node.attribute):
            return True
        fixed = (stored[name] for name in node.input[::2] if name in stored) if quantizes(node) else ()
        if any(array_of(it, model.source).astype(np.float64).any() for it in fixed):
            return True
    return bool(graph.sparse_initializer)


def _may_be_trained(attribute: AttributeProto, model: Model) -> bool:
    if attribute.type == AttributeProto.TENSOR:
        if attribute.t.data_type in STRUCTURAL_TYPES:
            return not is_a_regular_table(attribute.t, model)
        return math.prod(attribute.t.dims) > 1 or not is_a_plain_scalar(attribute.t, model)
    is_long = max(len(attribute.floats), len(attribute.strings), len(attribute.ints) / 2) > MOST_DIMENSIONS
    return is_long or len(attribute.s) > _LONGEST_TEXT or bool(attribute.tensors) or attribute.HasField("sparse_tensor")
