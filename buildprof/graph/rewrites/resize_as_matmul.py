"""A cubic Resize between known sizes is a fixed linear map along each axis, which a MatMul applies."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray
from onnx import NodeProto, helper

from ..ops import attribute_of
from ..resize_matrix import resize_matrix
from .region import Edit, Region

_LONGEST_SIDE = 4096  # beyond this the matrices cost more at run time than is reasonable


def rewrite(region: Region) -> Edit:
    edit = Edit(region)
    for node in region.nodes:
        tensor = region.tensor(node.output[0])
        if node.op_type == "Resize" and tensor and (matrices := _matrices(region, node)):
            dtype, x = helper.tensor_dtype_to_np_dtype(tensor.elem_type), node.input[0]
            for axis, matrix in matrices.items():
                operands = (x, edit.constant(matrix.T, dtype)) if axis == -1 else (edit.constant(matrix, dtype), x)
                x = edit.add("MatMul", *operands, output=node.output[0] if axis == max(matrices) else None)
            edit.remove(node)
    return edit


def _matrices(region: Region, node: NodeProto) -> dict[int, NDArray[Any]] | None:
    """For the last two axes, which are all that TensorRT resizes cubically."""
    old, new = region.dims(node.input[0]), region.dims(node.output[0])
    is_cubic = attribute_of(node, "mode") == b"cubic" and not attribute_of(node, "antialias")
    if not is_cubic or attribute_of(node, "axes") is not None or not old or not new or len(old) < 2:
        return None
    if len({it.dims[:-2] for it in map(region.tensor, (node.input[0], node.output[0])) if it}) > 1:
        return None
    by_size = len(node.input) > 3 and node.input[3]
    scales = None if by_size else region.operand(node, 2, "scales")
    matrices = {}
    for axis in (-2, -1):
        before, after = old[axis], new[axis]
        if not before or not after or max(before, after) > _LONGEST_SIDE or not (by_size or scales):
            return None
        if (matrix := resize_matrix(node, before, after, scales[axis] if scales else after / before)) is None:
            return None
        matrices[axis] = matrix
    return matrices
