"""A Scatter with a reduction: each place takes, from all the updates, those whose index is its own."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, TensorProto

from .draft import CannotMend, Draft, Replacement, check_table, setting

_OPS = {
    "add": ("Add", "ReduceSum"),
    "mul": ("Mul", "ReduceProd"),
    "min": ("Min", "ReduceMin"),
    "max": ("Max", "ReduceMax"),
}
_TABLE = "its one-hot table"


def mend(node: NodeProto, draft: Draft) -> Replacement:
    if (reduction := setting(node, "reduction")) is None:
        return None
    if reduction == "none":  # TensorRT 8 refuses the attribute itself
        return draft.again(node, node.input, reduction=None)
    x, indices, updates = node.input
    if draft.dtype(x).kind == "b":
        raise CannotMend("it reduces booleans")
    indices = draft.cast(indices, TensorProto.INT64)
    if node.op_type == "ScatterND":
        gathered = _by_rows(x, indices, updates, reduction, draft)
    else:
        gathered = _by_elements(x, indices, updates, setting(node, "axis", 0) % draft.rank(x), reduction, draft)
    return [draft.add(_OPS[reduction][0], x, gathered)]


def _from_the_start(indices: str, size: str, draft: Draft) -> str:
    return draft.add("Where", draft.add("Less", indices, draft.constant(0)), draft.add("Add", indices, size), indices)


def _one_hot(indices: str, size: str, draft: Draft) -> str:
    """From [..., updates] to [..., places, updates]."""
    places = draft.along("Unsqueeze", draft.add("Range", draft.constant(0), size, draft.constant(1)), [1])
    return draft.add("Equal", places, draft.along("Unsqueeze", indices, [-2]))


def _neutral(reduction: str, like: str, draft: Draft) -> str:
    dtype = draft.dtype(like)
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-np.inf, np.inf)
    return draft.like({"add": 0, "mul": 1, "min": high, "max": low}[reduction], like)


def _reduced(hot: str, updates: str, reduction: str, draft: Draft) -> str:
    """From [..., places, updates] and [..., updates] to [..., places]."""
    chosen = draft.add("Where", hot, draft.along("Unsqueeze", updates, [-2]), _neutral(reduction, updates, draft))
    return draft.along(_OPS[reduction][1], chosen, [-1], keepdims=0)


def _rows(hot: str, rows: str, reduction: str, pairs: float, width: float, draft: Draft) -> str:
    """From [places, updates] and [updates, width] to [places, width]."""
    try:
        check_table(pairs * width, _TABLE)
    except CannotMend:
        if reduction != "add" or draft.dtype(rows).kind in "iu":
            raise
        check_table(pairs, _TABLE)  # only as a last resort: a MatMul spreads an infinite update to every place
        return draft.add("MatMul", draft.cast(hot, draft.type_of(rows)), rows)
    columns = _reduced(hot, draft.add("Transpose", rows, perm=[1, 0]), reduction, draft)
    return draft.add("Transpose", columns, perm=[1, 0])


def _by_rows(x: str, indices: str, updates: str, reduction: str, draft: Draft) -> str:
    depth, flat, count = draft.fixed(indices, -1), draft.constant(0), draft.constant(1)
    for axis in range(depth):
        size, index = draft.size(x, axis), draft.add("Gather", indices, draft.constant(axis), axis=-1)
        flat = draft.add("Add", draft.add("Mul", flat, size), _from_the_start(index, size, draft))
        count = draft.add("Mul", count, size)
    flat, sizes = draft.reshape(flat, -1), draft.sizes(x)
    rows = draft.add("Flatten", updates, axis=draft.rank(indices) - 1)
    pairs = draft.most([*sizes[:depth], *draft.sizes(indices)[:-1]])
    result = _rows(_one_hot(flat, count, draft), rows, reduction, pairs, draft.most(sizes[depth:]), draft)
    return draft.add("Reshape", result, draft.add("Shape", x))


def _by_elements(x: str, indices: str, updates: str, axis: int, reduction: str, draft: Draft) -> str:
    size, sizes, given = draft.size(x, axis), draft.sizes(x), draft.sizes(updates)
    pairs, width = draft.most([sizes[axis], given[axis]]), draft.most(given[:axis] + given[axis + 1 :])
    if line := _one_line(indices, axis, draft):
        hot, first = _one_hot(_from_the_start(line, size, draft), size, draft), draft.move_axis(updates, axis, 0)
        rows = _rows(hot, draft.add("Flatten", first, axis=1), reduction, pairs, width, draft)
        result = draft.move_axis(draft.reshape(rows, 0, draft.shape(first, 1, len(sizes))), 0, axis)
    else:
        check_table(pairs * width, _TABLE)
        hot = _one_hot(draft.move_axis(_from_the_start(indices, size, draft), axis, -1), size, draft)
        result = draft.move_axis(_reduced(hot, draft.move_axis(updates, axis, -1), reduction, draft), -1, axis)
    if all(at == axis or one == other for at, (one, other) in enumerate(zip(sizes, given, strict=True))):
        return result
    lacking = draft.add("Sub", draft.add("Shape", x), draft.add("Shape", result))
    pads = draft.add("Concat", draft.constant([0] * len(sizes)), lacking, axis=0)
    return draft.add("Pad", result, pads, _neutral(reduction, x, draft))


def _one_line(indices: str, axis: int, draft: Draft) -> str:
    """The indices along the axis, if they are only repeated along the others, as in a graph network."""
    if not (expand := draft.writer(indices, "Expand")) or (rank := draft.rank(indices)) == 1:
        return ""
    sizes = [1] * (rank - draft.rank(expand.input[0])) + draft.sizes(expand.input[0])
    is_a_line = all(size == (draft.sizes(indices)[at] if at == axis else 1) for at, size in enumerate(sizes))
    return draft.reshape(expand.input[0], -1) if is_a_line else ""
