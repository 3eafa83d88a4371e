"""Fusion barriers along a chain of re-indexings.

TensorRT's compiler inlines a Gather, Transpose or Slice into whatever reads it. In a chain such as
x = x + x[:, perm] that doubles the expression at every step. It does not inline through a reduction, and a sum
over an axis of length one changes no value, so a few of those keep every expression short. A one-hot MatMul would
serve too, but is not exact: TF32 and FP16 round its inputs, and one infinity turns a whole row into NaN.
"""

from __future__ import annotations

from onnx import TensorProto

from ..model import copy_of
from ..partition.cuts import MOST_DIMENSIONS
from ..shapes.tensor_table import Tensor
from .region import Edit, Region

_REINDEXING = ("Gather", "GatherElements", "GatherND", "Transpose", "Slice", "Pad", "DepthToSpace", "SpaceToDepth")
_SUMMABLE = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.INT32, TensorProto.INT64)
_REINDEXINGS_BETWEEN_BARRIERS = 3


def fusion_barrier(edit: Edit, name: str, tensor: Tensor, output: str | None = None) -> str:
    rank = len(tensor.dims)
    if tensor.elem_type not in _SUMMABLE or rank >= MOST_DIMENSIONS:
        return edit.add("Identity", name, output=output)
    return edit.along("ReduceSum", edit.along("Unsqueeze", name, [rank]), [rank], output, keepdims=0)


def rewrite(region: Region) -> Edit:
    edit = Edit(region)
    depth: dict[str, int] = {}  # re-indexings since the last barrier
    for node in region.nodes:
        reached = max((depth.get(name, 0) for name in node.input), default=0) + (node.op_type in _REINDEXING)
        tensor = region.tensor(node.output[0])
        # Where branches join, one barrier serves them all.
        joins = len({name for name in node.input if name in region.flow.data}) > 1
        if reached >= _REINDEXINGS_BETWEEN_BARRIERS * (1 if joins else 3) and tensor and len(node.output) == 1:
            moved = copy_of(node)
            moved.output[0] = edit.fresh_name()
            edit.remove(node)
            edit.added.append(moved)
            fusion_barrier(edit, moved.output[0], tensor, node.output[0])
            reached = 0
        depth.update(dict.fromkeys(node.output, reached))
    return edit
