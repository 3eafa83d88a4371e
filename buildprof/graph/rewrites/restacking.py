"""A Concat of the steps' results is the loop's own stack of them, with its first axis moved."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx import NodeProto

from ..ops import attribute_of
from .region import Edit


class _Source(NamedTuple):
    scan: str
    unsqueezed: bool  # as by torch.stack; otherwise the result has the axis already


def restack(edit: Edit, rows: Mapping[str, tuple[str, int]], steps: int) -> None:
    """`rows` gives, for each result of a step, the scan output that holds it and its place there."""
    region, readers = edit.region, edit.region.flow.model.index.readers
    direct = [node for name in rows for node in readers(name)]
    beyond = [node for it in direct if it.op_type == "Unsqueeze" for node in readers(it.output[0])]
    for concat in {node.name: node for node in (*direct, *beyond) if node.op_type == "Concat"}.values():
        if not edit.has_removed(concat) and (dims := region.dims(concat.output[0])):
            _restack(edit, concat, len(dims), rows, steps)


def _restack(edit: Edit, concat: NodeProto, rank: int, rows: Mapping[str, tuple[str, int]], steps: int) -> None:
    region, axis = edit.region, attribute_of(concat, "axis") % rank

    def traced(name: str) -> tuple[_Source | None, int, str]:
        if name in rows and (region.dims(name) or [None] * rank)[axis] == 1:
            return _Source(rows[name][0], False), rows[name][1], name
        node = region.writer(name)
        if node and node.op_type == "Unsqueeze" and node.input[0] in rows:
            axes = region.operand(node, 1, "axes") or ()
            if [it % rank for it in axes] == [axis]:
                return _Source(rows[node.input[0]][0], True), rows[node.input[0]][1], name
        return None, 0, name

    inputs: list[str] = []
    for source, group in itertools.groupby(map(traced, concat.input), lambda it: it[0]):
        _, places, names = zip(*group, strict=True)
        if source is None or len(names) == 1:
            inputs += names
            continue
        inputs.append(_stacked(edit, source, None if places == tuple(range(steps)) else places, axis, rank))
        if source.unsqueezed:
            edit.bypassed.update((node.name, node) for node in map(region.writer, names) if node)
    if inputs != list(concat.input):
        edit.remove(concat)
        edit.add("Concat", *inputs, output=concat.output[0], axis=axis)


def _stacked(edit: Edit, source: _Source, places: Sequence[int] | None, axis: int, rank: int) -> str:
    stack = source.scan if places is None else edit.add("Gather", source.scan, edit.constant(places))
    stack = stack if source.unsqueezed else edit.along("Squeeze", stack, [axis + 1])
    return edit.add("Transpose", stack, perm=[*range(1, axis + 1), 0, *range(axis + 1, rank)])
