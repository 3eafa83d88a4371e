"""A nearest or linear Resize by scales, at any size, is one or two Gathers along each axis that it scales."""

from __future__ import annotations

from onnx import NodeProto, TensorProto

from .draft import CannotMend, Draft, Replacement, operand, setting

_ROUNDING = {
    "floor": ("Floor", 0),
    "ceil": ("Ceil", 0),
    "round_prefer_floor": ("Ceil", -0.5),
    "round_prefer_ceil": ("Floor", 0.5),
}


def mend(node: NodeProto, draft: Draft) -> Replacement:
    x, mode = node.input[0], setting(node, "mode", "nearest")
    if draft.opset < 11 or mode == "cubic" or operand(node, 3) or (mode == "linear" and draft.dtype(x).kind in "iu"):
        return None
    rank = draft.rank(x)
    for axis, scale in zip(setting(node, "axes", range(rank)), draft.value(node.input[2], "scale"), strict=True):
        if scale != 1:
            x = _along(node, x, axis % rank, draft.constant(scale, "float32"), draft)
    return [x]


def _along(node: NodeProto, x: str, axis: int, scale: str, draft: Draft) -> str:
    """Places are worked out in FP32, as runtimes do."""

    def number(value: float) -> str:
        return draft.constant(value, "float32")

    def values_at(places: str) -> str:
        return draft.add("Gather", x, draft.cast(places, TensorProto.INT64), axis=axis)

    def inside(places: str) -> str:
        return draft.add("Min", draft.add("Max", places, number(0)), last)

    before = draft.cast(draft.size(x, axis), TensorProto.FLOAT)
    last, after = draft.add("Sub", before, number(1)), draft.add("Floor", draft.add("Mul", before, scale))
    steps = draft.add("Range", draft.constant(0), draft.cast(after, TensorProto.INT64), draft.constant(1))
    steps = draft.cast(steps, TensorProto.FLOAT)
    coordinates = setting(node, "coordinate_transformation_mode", "half_pixel")
    if coordinates == "asymmetric":
        places = draft.add("Div", steps, scale)
    elif coordinates == "align_corners":
        gaps = draft.add("Max", draft.add("Sub", after, number(1)), number(1))
        places = draft.add("Div", draft.add("Mul", steps, last), gaps)
    elif coordinates in ("half_pixel", "pytorch_half_pixel"):
        places = draft.add("Sub", draft.add("Div", draft.add("Add", steps, number(0.5)), scale), number(0.5))
        if coordinates == "pytorch_half_pixel":
            places = draft.add("Where", draft.add("Greater", after, number(1)), places, number(0))
    else:
        raise CannotMend(f"its coordinates are {coordinates}")
    if setting(node, "mode", "nearest") == "nearest":
        rounding, shift = _ROUNDING[setting(node, "nearest_mode", "round_prefer_floor")]
        return values_at(inside(draft.add(rounding, draft.add("Add", places, number(shift)))))
    below = draft.add("Floor", places := inside(places))
    share = draft.reshape(
        draft.cast(draft.add("Sub", places, below), draft.type_of(x)), -1, *[1] * (draft.rank(x) - axis - 1)
    )
    low = draft.add("Mul", values_at(below), draft.add("Sub", draft.like(1, x), share))
    return draft.add("Add", low, draft.add("Mul", values_at(inside(draft.add("Add", below, number(1)))), share))
