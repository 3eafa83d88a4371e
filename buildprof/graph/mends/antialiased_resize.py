"""An antialiased Resize between known sizes is a fixed linear map along each axis, which a MatMul applies."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto

from ..resize_matrix import resize_matrix
from .draft import CannotMend, Draft, Replacement, check_table, operand, setting


def mend(node: NodeProto, draft: Draft) -> Replacement:
    if not setting(node, "antialias"):
        return None
    if setting(node, "mode", "nearest") == "nearest":  # which has no filter
        return draft.again(node, node.input, antialias=None)
    if draft.dtype(x := node.input[0]).kind in "iu":
        raise CannotMend("it resizes integers")
    for axis, (after, scale) in _changes(node, draft).items():
        check_table((before := draft.fixed(x, axis)) * after, "its matrix")
        if (matrix := resize_matrix(node, before, after, scale)) is None:
            raise CannotMend(f"its coordinates are {setting(node, 'coordinate_transformation_mode')}")
        if axis == draft.rank(x) - 2:
            x = draft.add("MatMul", draft.like(matrix, x), x)
        else:
            x = draft.move_axis(draft.add("MatMul", draft.move_axis(x, axis, -1), draft.like(matrix.T, x)), -1, axis)
    return [x]


def _changes(node: NodeProto, draft: Draft) -> dict[int, tuple[int, float]]:
    """The new size and the scale of each axis that changes."""
    x, old = node.input[0], draft.sizes(node.input[0])
    axes = [it % len(old) for it in setting(node, "axes", range(len(old)))]
    if not (sizes := operand(node, 3)):
        scales = dict(zip(axes, draft.value(node.input[2], "scale"), strict=True))
        return {at: (int(np.float32(draft.fixed(x, at)) * it), float(it)) for at, it in scales.items() if it != 1}
    if not (fact := draft.known.facts.get(sizes)) or fact.elements is None:
        raise CannotMend("the size that it gives is unknown")
    new = dict(zip(axes, fact.elements, strict=True))
    if (policy := setting(node, "keep_aspect_ratio_policy", "stretch")) != "stretch":
        scale = (min if policy == "not_larger" else max)(new[at] / draft.fixed(x, at) for at in axes)
        return {at: (int(scale * draft.fixed(x, at) + 0.5), scale) for at in axes}
    new = {at: it for at, it in new.items() if draft.known.algebra.resolved(it) != old[at]}
    if not all(isinstance(it, int) for it in new.values()):
        raise CannotMend("the size that it gives varies")
    return {at: (it, it / draft.fixed(x, at)) for at, it in new.items()}
