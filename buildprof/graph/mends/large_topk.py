"""TensorRT's TopK finds at most 3,840. So the best are found, struck out, and the next are found."""

from __future__ import annotations

import ml_dtypes
import numpy as np
from onnx import NodeProto

from .draft import CannotMend, Draft, Replacement, operand, setting

MOST_IN_A_TURN, _MOST_TURNS = 3840, 64


def mend(node: NodeProto, draft: Draft) -> Replacement:
    x, axis, largest = node.input[0], setting(node, "axis", -1), setting(node, "largest", 1)
    if (k := draft.value(node.input[1], "K").item() if operand(node, 1) else setting(node, "k")) <= MOST_IN_A_TURN:
        return None
    if k > MOST_IN_A_TURN * _MOST_TURNS or draft.opset < 11:
        raise CannotMend(f"K is over {MOST_IN_A_TURN * _MOST_TURNS:,}, or the opset is older than 11")
    sign, dtype = -1 if largest else 1, draft.dtype(x)
    if dtype.kind in "iu":
        struck: float = np.iinfo(dtype).min if largest else np.iinfo(dtype).max
        worst = struck - sign
    else:
        struck, worst = sign * np.inf, sign * float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
    # A masked score of -inf must still rank before one that was struck out.
    keys, found = draft.add("Max" if largest else "Min", x, draft.like(worst, x)), []
    for start in range(0, k, MOST_IN_A_TURN):
        count = draft.constant([min(MOST_IN_A_TURN, k - start)])
        found.append(draft.again(node, [keys, count], sorted=None)[1])
        marks = draft.add("Expand", draft.like(struck, x), draft.add("Shape", found[-1]))
        keys = draft.add("ScatterElements", keys, found[-1], marks, axis=axis)
    indices = draft.add("Concat", *found, axis=axis)
    return [draft.add("GatherElements", x, indices, axis=axis), indices]
