"""`x[mask] = new` is exported as a ScatterND at NonZero(mask). A Where needs no size that the data decide."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
from onnx import NodeProto, TensorProto

from ..ops import settings_of
from ..walk import reachable
from .draft import CannotMend, Draft, Replacement, operand, setting

ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Neg", "Abs", "Sqrt", "Exp", "Log", "Reciprocal", "Relu"),
    *("Tanh", "Sigmoid", "Sin", "Cos", "Erf", "Floor", "Ceil", "Round", "Sign", "Clip", "Cast", "Identity", "Where"),
    *("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual", "Not", "And", "Or", "LeakyRelu", "Softplus"),
)
_REDUCTIONS = {"add": "Add", "mul": "Mul", "min": "Min", "max": "Max"}
_DEEPEST_MASK = 6


def mend(node: NodeProto, draft: Draft) -> Replacement:
    x, at, updates = node.input
    if not (mask := _mask_of(at, draft)):
        return None
    if draft.sizes(mask) != draft.sizes(x)[: draft.rank(mask)]:
        raise CannotMend("its mask is not known to have the tensor's shape")
    chosen, rest = draft.cast(mask, TensorProto.BOOL), draft.rank(x) - draft.rank(mask)
    new = _everywhere(updates, mask, rest, draft) or _in_turn(updates, chosen, draft)
    if reduction := _REDUCTIONS.get(setting(node, "reduction")):
        new = draft.add(reduction, x, new)
    return [draft.add("Where", draft.along("Unsqueeze", chosen, range(-rest, 0)) if rest else chosen, new, x)]


def _mask_of(indices: str, draft: Draft) -> str:
    transpose = draft.writer(indices, "Transpose")
    found = transpose and setting(transpose, "perm", [1, 0]) == [1, 0] and draft.writer(transpose.input[0], "NonZero")
    return found.input[0] if found else ""


def origin(name: str, draft: Draft, depth: int = _DEEPEST_MASK) -> Hashable:
    """Equal for two tensors that are computed alike: an export may make one mask anew for each use."""
    node, value = draft.writer(name), draft.value_if_known(name)
    if value is not None and value.size == 1:
        return value.dtype.name, value.shape, value.item()
    if node and node.op_type in ("Identity", "Expand", "Cast"):
        source = node.input[0]
        if draft.type_of(source) == draft.type_of(name) and draft.sizes(source) == draft.sizes(name):
            return origin(source, draft, depth)
    if not (node and depth and node.op_type in ELEMENTWISE):
        return name
    return node.op_type, settings_of(node), tuple(origin(it, draft, depth - 1) for it in node.input)


def _everywhere(name: str, mask: str, rest: int, draft: Draft) -> str:
    """A tensor that holds each of these values at its place under the mask. Empty if there is none."""
    node, fact = draft.writer(name), draft.known.facts.get(name)
    if fact and (len(fact.dims) <= rest or (len(fact.dims) == rest + 1 and fact.dims[0] == 1)):
        return name  # the same for every place
    if node is None:
        return ""
    if node.op_type == "GatherND" and not setting(node, "batch_dims") and (other := _mask_of(node.input[1], draft)):
        is_alike = origin(other, draft) == origin(mask, draft) and draft.rank(node.input[0]) == draft.rank(mask) + rest
        return node.input[0] if is_alike else ""
    if node.op_type == "ConstantOfShape":
        return draft.again(node, [draft.constant([1])])[0]
    if node.op_type == "Expand" or (not rest and (_flattens(node, draft) or _takes_the_first(node, draft))):
        return _everywhere(node.input[0], mask, rest, draft)
    # Outside the mask a divisor may be zero, which only floats bear.
    if node.op_type not in ELEMENTWISE or (node.op_type == "Div" and draft.dtype(node.input[0]).kind in "iu"):
        return ""
    inputs = [it and _everywhere(it, mask, rest, draft) for it in node.input]
    return draft.again(node, inputs)[0] if list(map(bool, inputs)) == list(map(bool, node.input)) else ""


def _flattens(node: NodeProto, draft: Draft) -> bool:
    return node.op_type == "Reshape" and draft.rank(node.input[1]) == 1 and draft.sizes(node.input[1]) == [1]


def _takes_the_first(node: NodeProto, draft: Draft) -> bool:
    starts_axes_steps = ((operand(node, slot), usual) for slot, usual in ((1, 0), (3, 0), (4, 1)))
    return node.op_type == "Slice" and all(
        not name or np.array_equal(draft.value_if_known(name), [usual])  # type: ignore[arg-type]
        for name, usual in starts_axes_steps
    )


def needs_nonzero(name: str, draft: Draft) -> bool:
    behind = reachable([name], lambda it: node.input if (node := draft.writer(it)) else ())
    return any(draft.writer(it, "NonZero") for it in behind)


def _in_turn(updates: str, chosen: str, draft: Draft) -> str:
    """As masked_scatter does: the nth place under the mask gets the nth value."""
    node = draft.writer(updates)
    values = node.input[0] if node and _takes_the_first(node, draft) else updates
    if needs_nonzero(values, draft):
        raise CannotMend("the values that it assigns are not computed place by place")
    ones = draft.reshape(draft.cast(chosen, TensorProto.INT32), -1)
    turns = draft.add("Sub", draft.add("CumSum", ones, draft.constant(0)), ones)
    turns = draft.add("Reshape", draft.add("Mul", turns, ones), draft.add("Shape", chosen))
    return draft.add("Gather", values, turns)
