"""2:4 sparsity: of every four values along an axis, at least two are zero. The builder looks for it in the weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from ..io.weights import array_of
from ..model import Model, tensor_bytes

_GROUP, _KEPT = 4, 2
_AXES = (0, 1)  # the input channels of a MatMul, Gemm, Conv or ConvTranspose are one of these


def sparse_axes(tensors: Sequence[TensorProto], model: Model) -> tuple[int, ...]:
    """Those along which all of `tensors`, which are of one shape, have the pattern."""
    dims = tensors[0].dims
    if len(dims) < 2 or not 0 < math.prod(dims) <= tensor_bytes(tensors[0]):  # 4-bit types have no sparse kernels
        return ()
    whole_groups = (axis for axis in _AXES if dims[axis] % _GROUP == 0)
    return tuple(axis for axis in whole_groups if all(_is_sparse(array_of(it, model.source), axis) for it in tensors))


def _is_sparse(array: NDArray[Any], axis: int) -> bool:
    groups = (array != 0).reshape(*array.shape[:axis], -1, _GROUP, *array.shape[axis + 1 :])
    return bool(groups.sum(axis + 1, np.uint8).max() <= _KEPT)


def make_sparse(array: NDArray[Any], axes: Sequence[int]) -> None:
    """Changes `array`, so that it has the pattern along each of `axes`."""
    if axes:
        positions = np.ix_(*map(np.arange, array.shape))
        zeros = sum((positions[axis] % _GROUP).astype(np.uint8) for axis in axes) % _GROUP >= _KEPT
        array[np.broadcast_to(zeros, array.shape)] = 0
