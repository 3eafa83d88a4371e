"""A list of tensors whose length is known is followed through the graph, and its readers take the tensors."""

from __future__ import annotations

import itertools

from onnx import NodeProto, TensorProto

from .draft import CannotMend, Draft, Replacement, operand, setting

_LONGEST = 4096


def mend(node: NodeProto, draft: Draft) -> Replacement:
    """A node that makes a list is left in place, and is pruned once nothing reads it."""
    op_type, known = node.op_type, draft.stand_ins.get(("list", operand(node, 0)))
    if op_type in ("SequenceEmpty", "SequenceConstruct"):
        items = node.input[:]
    elif op_type == "SplitToSequence":
        items = _parts(node, draft)
    elif op_type == "Identity" and known is None:
        return None
    elif known is None and (split := draft.writer(node.input[0], "SplitToSequence")) and op_type == "SequenceAt":
        return [_one_of_any_number(split, node.input[1], draft)]
    elif known is None:
        raise CannotMend("the length of its list varies, or the list comes from a Loop, an If or an input")
    elif op_type == "SequenceAt":
        return [known[draft.value(node.input[1], "position").item()]]
    elif op_type == "SequenceLength":
        return [draft.constant(len(known))]
    elif op_type == "ConcatFromSequence":
        axis = setting(node, "axis")
        parts = [draft.along("Unsqueeze", it, [axis]) for it in known] if setting(node, "new_axis") else known
        return [draft.add("Concat", *parts, axis=axis)]
    else:
        items = list(known)
        if op_type == "SequenceInsert":
            position = draft.value(node.input[2], "position").item() if operand(node, 2) else len(items)
            items.insert(position, node.input[1])
        elif op_type == "SequenceErase":
            del items[draft.value(node.input[1], "position").item() if operand(node, 1) else -1]
    draft.stand_ins["list", node.output[0]] = items
    return None


def _parts(node: NodeProto, draft: Draft) -> list[str]:
    x, axis, split = node.input[0], setting(node, "axis", 0), operand(node, 1)
    if split and draft.rank(split) == 1 and draft.value_if_known(split) is None:
        lengths = draft.cast(split, TensorProto.INT64)
        edges = [draft.constant([0])]
        for at in range(draft.fixed(split, 0)):
            edges.append(draft.add("Add", edges[-1], draft.slice(lengths, 0, at, at + 1)))
        return [draft.add("Slice", x, *pair, draft.constant([axis])) for pair in itertools.pairwise(edges)]
    step = draft.value(split, "length of a part").tolist() if split else 1
    stops = (
        list(itertools.accumulate(step)) if isinstance(step, list) else range(step, draft.fixed(x, axis) + step, step)
    )
    if len(stops) > _LONGEST:
        raise CannotMend(f"its list has {len(stops):,} tensors, and the limit is {_LONGEST:,}")
    if not split and not setting(node, "keepdims", 1):
        return [draft.add("Gather", x, draft.constant(at), axis=axis) for at in range(len(stops))]
    return [draft.slice(x, axis, start, stop) for start, stop in itertools.pairwise([0, *stops])]


def _one_of_any_number(split: NodeProto, position: str, draft: Draft) -> str:
    """Of equal parts along an axis whose size varies."""
    x, axis, step = split.input[0], setting(split, "axis", 0), operand(split, 1)
    if not step:
        item = draft.add("Gather", x, position, axis=axis)
        return draft.along("Unsqueeze", item, [axis]) if setting(split, "keepdims", 1) else item
    if (at := draft.value(position, "position").item()) < 0 or draft.rank(step):
        raise CannotMend("it counts from the end of a list whose length varies")
    length = draft.reshape(draft.cast(step, TensorProto.INT64), 1)
    start, stop = (draft.add("Mul", length, draft.constant([it])) for it in (at, at + 1))
    return draft.add("Slice", x, start, stop, draft.constant([axis]))
