"""`x[:, mask] = new` is exported as a ScatterND at NonZero(mask), broadcast with every index of the axes before it."""

from __future__ import annotations

from onnx import NodeProto, TensorProto

from buildprof.schema.shapes import LARGEST_DIM

from ..shapes.polynomials import Size
from .draft import CannotMend, Draft, Replacement, setting
from .masked_assignment import ELEMENTWISE, needs_nonzero, origin

_RESHAPING = ("Reshape", "Squeeze", "Unsqueeze", "Identity")


def mend(node: NodeProto, draft: Draft) -> Replacement:
    x, at, updates = node.input
    if not (concat := draft.writer(at, "Concat")) or setting(node, "reduction", "none") != "none":
        return None
    *others, chosen = (_before(_before(it, draft, "Unsqueeze"), draft, "Expand") for it in concat.input)
    if not (mask := _mask_of(chosen, draft)):
        return None
    sizes, axis, (length,) = draft.sizes(x), len(others), draft.sizes(mask)
    rest, is_one_row = len(sizes) - axis - 1, all(it == 1 for it in (*sizes[:axis], *sizes[axis + 1 :]))
    is_last = all(it == 1 for it in draft.sizes(chosen)[:-1])
    is_a_grid = all(_is_every_index(it, sizes[at], axis - at, draft) for at, it in enumerate(others))
    if not (is_a_grid and (is_one_row or is_last) and draft.known.algebra.at_most(length, sizes[axis])):
        raise CannotMend("its mask is not known to lie along one axis of the tensor")

    def under_the_mask(tensor: str) -> str:
        return draft.add("Slice", tensor, draft.constant([0]), draft.add("Shape", mask), draft.constant([-1 - rest]))

    def everywhere(name: str) -> str:
        inner = draft.writer(name)
        if not needs_nonzero(name, draft) and draft.rank(name) <= rest:
            return name
        if inner and inner.op_type == "Gather" and (other := _mask_of(inner.input[1], draft)):
            is_lined_up = (setting(inner, "axis", 0) + 1 + rest) % draft.rank(inner.input[0]) == 0
            is_alike = is_lined_up and origin(other, draft) == origin(mask, draft)
            if is_alike and (is_one_row or draft.rank(inner.input[1]) == 1):
                return under_the_mask(inner.input[0])
        if inner and inner.op_type in ELEMENTWISE and (inner.op_type != "Div" or draft.dtype(name).kind == "f"):
            return draft.again(inner, [it and everywhere(it) for it in inner.input])[0]
        raise CannotMend("the values that it assigns are not computed place by place")

    chosen = draft.reshape(draft.cast(mask, TensorProto.BOOL), -1, *[1] * rest)
    new = everywhere(_before(_before(updates, draft, "Reshape"), draft, "Expand"))
    new = draft.add("Where", chosen, new, under_the_mask(x))
    if length == sizes[axis]:
        return [new]
    tail = draft.add("Slice", x, draft.add("Shape", mask), draft.constant([LARGEST_DIM]), draft.constant([axis]))
    return [draft.add("Concat", new, tail, axis=axis)]


def _before(name: str, draft: Draft, op_type: str) -> str:
    return _before(node.input[0], draft, op_type) if (node := draft.writer(name, op_type)) else name


def _unshaped(name: str, draft: Draft, *others: str) -> str:
    while node := draft.writer(name, *_RESHAPING, *others):
        name = node.input[0]
    return name


def _mask_of(indices: str, draft: Draft) -> str:
    node = draft.writer(_unshaped(indices, draft, "Transpose"), "NonZero")
    return node.input[0] if node and draft.rank(node.input[0]) == 1 else ""


def _is_every_index(name: str, size: Size, axes_after: int, draft: Draft) -> bool:
    if size != 1 and draft.sizes(name) != [size, *[1] * axes_after]:
        return False
    if (value := draft.value_if_known(name := _unshaped(name, draft))) is not None:
        return value.size == size and value.ravel().tolist() == list(range(value.size))
    node = draft.writer(name, "Range")
    return bool(node and [draft.value_if_known(it) for it in node.input[::2]] == [0, 1] and draft.sizes(name) == [size])
