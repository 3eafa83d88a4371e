"""The first node at which a graph's shapes cannot work out, found without running it.

Only what ONNX's rules forbid counts, between sizes that are known for certain. Where they are not, nothing is said.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, numpy_helper

from buildprof.schema.shapes import Dims, format_dims

from ..model import Model
from ..ops import BROADCASTING, INDEX_TYPES, REARRANGING, STANDARD_DOMAINS, attribute_of, opset_of
from ..walk import live_nodes
from .shape_inference import shapes_at

_FIRST_OPSET_THAT_BROADCASTS = 7
_MOST_NODES_BACK = 8


@dataclass(frozen=True)
class Conflict:
    place: int  # of the node in the graph
    words: str
    has: Dims  # the sizes that meet there
    wants: Dims


def conflicts_at(model: Model, points: Sequence[Mapping[str, Dims]]) -> list[Conflict | None]:
    """For each set of input shapes, its first conflict."""
    found: list[Conflict | None] = [None] * len(points)
    if 0 < opset_of(model.proto) < _FIRST_OPSET_THAT_BROADCASTS:
        return found
    facts, sound = shapes_at(model, points), set[tuple[object, ...]]()
    views = [_Point(model, facts, at) for at in range(len(points))]
    for place, node in enumerate(model.proto.graph.node):
        if (rule := _RULES.get(kind := node.op_type)) is None or node.domain not in STANDARD_DOMAINS:
            continue
        # Tensors with the same facts share one object, so a repeated block is judged once.
        question = (kind, *(id(facts.get(it)) for it in node.input[:]), *(it.i for it in node.attribute[:]))
        if question in sound:
            continue
        clashes = [None if found[at] else _judged(rule, node, view) for at, view in enumerate(views)]
        is_traced = kind == "Gather" and len(node.input) > 1 and any(it.value(node.input[-1]) is None for it in views)
        if not any(clashes) and not is_traced:  # indices that were not evaluated are known only by what wrote them
            sound.add(question)
        for at, clash in enumerate(clashes):
            if clash and views[at].is_certain(node):
                words, has, wants = clash
                found[at] = Conflict(place, f"{_named(node, model)} {words}{_after(node, model)}", has, wants)
        if all(found):
            break
    return found


class _Point:
    """What is known of the tensors at one set of input shapes."""

    def __init__(self, model: Model, facts: Mapping[str, Sequence[Any]], at: int) -> None:
        self._model, self._facts, self._at = model, facts, at
        self._certain: set[str] | None = None

    def dims(self, name: str) -> Dims | None:
        known = self._facts[name][self._at] if name in self._facts else None
        return known.dims if known else None

    def value(self, name: str) -> NDArray[Any] | None:
        known = self._facts[name][self._at] if name in self._facts else None
        return numpy_helper.to_array(known.value) if known and known.value else None

    def numbers(self, node: NodeProto, attribute: str) -> list[int]:
        """Its second input, which older opsets hold in an attribute. Empty if it is not known."""
        value = self.value(node.input[1]) if len(node.input) > 1 else None
        return list(attribute_of(node, attribute, []) if value is None else value.reshape(-1).tolist())

    def operands(self, node: NodeProto, count: int | None = None) -> list[Dims]:
        """Empty unless all are known. Runtimes excuse an empty tensor from the rules, so that counts as unknown."""
        shapes = [self.dims(name) for name in node.input[:count]]
        known = [dims for dims in shapes if dims is not None and all(size > 0 for size in dims)]
        return known if len(known) == len(shapes) else []

    def largest(self, name: str, steps: int = _MOST_NODES_BACK) -> int | None:
        """Of a tensor of indices, which may be too long to have been evaluated."""
        if (value := self.value(name)) is not None:
            return int(value.max()) if value.size and value.dtype.kind == "i" else None
        if not steps or name in self._model.constants or (node := self._model.index.writers.get(name)) is None:
            return None
        if node.op_type in REARRANGING or (node.op_type == "Cast" and attribute_of(node, "to") in INDEX_TYPES):
            return self.largest(node.input[0], steps - 1)
        if node.op_type == "Range":
            start, limit, step = (self.largest(it, 0) for it in node.input)
            return limit - 1 if start is not None and limit is not None and step == 1 and start < limit else None
        if node.op_type == "Add" and any(self.dims(it) in ((), (1,)) for it in node.input):
            left, right = (self.largest(it, steps - 1) for it in node.input)
            return None if left is None or right is None else left + right
        return None

    def is_certain(self, node: NodeProto) -> bool:
        """Whether an output needs the node, and no size before it is one on which runtimes and ONNX may differ."""
        if self._certain is None:
            graph, doubtful, self._certain = self._model.proto.graph, set[str](), set()
            for other, reads in live_nodes(graph.node, [it.name for it in graph.output]):
                if doubtful.isdisjoint(reads) and not self._is_doubtful(other):
                    self._certain.add(other.name)
                else:
                    doubtful.update(other.output)
        return node.name in self._certain

    def _is_doubtful(self, node: NodeProto) -> bool:
        kind = node.op_type
        if kind in ("MaxPool", "AveragePool", "LpPool") and attribute_of(node, "ceil_mode", 0):
            before, after = (self.dims(it) or () for it in (node.input[0], node.output[0]))
            strides = attribute_of(node, "strides", [1] * len(before))
            pads = attribute_of(node, "pads", [0] * len(before))
            windows = zip(before[2:], after[2:], strides, pads, strict=False)
            return any((count - 1) * stride >= size + pad for size, count, stride, pad in windows)  # one is all padding
        if kind in ("Resize", "Upsample"):
            scales = (it for it in map(self.value, node.input[1:]) if it is not None and it.dtype.kind == "f")
            return any(np.any(it * 64 % 1) for it in scales)  # the product is rounded before its floor is taken
        if kind == "Range":
            return self.largest(node.input[2], 0) is None
        if kind == "ConvTranspose":
            return bool(attribute_of(node, "auto_pad", b"NOTSET") != b"NOTSET")
        return kind in ("STFT", "DFT")


_Clash = tuple[str, Dims, Dims] | None


def _judged(rule: Callable[[NodeProto, _Point], _Clash], node: NodeProto, point: _Point) -> _Clash:
    """A node that lacks an operand, or has one of the wrong type, is left for the parser to refuse."""
    with contextlib.suppress(LookupError, TypeError, ValueError, ArithmeticError):
        return rule(node, point)
    return None


def _named(node: NodeProto, model: Model) -> str:
    return f"the {node.op_type} '{model.user_name(node)}'"


def _after(node: NodeProto, model: Model) -> str:
    """A Reshape to 1x-1 takes any batch, and it is a later node that cannot."""
    if node.op_type == "Reshape":
        return ""
    writers = model.index.writers
    for _ in range(_MOST_NODES_BACK):
        if not node.input or node.input[0] not in writers:
            break
        node = writers[node.input[0]]
        if node.op_type == "Reshape":
            target = node.input[1]
            if target in model.constants or (target in writers and writers[target].op_type == "Constant"):
                return f", after {_named(node, model)} to a fixed shape"
    return ""


def _reshape(node: NodeProto, point: _Point) -> _Clash:
    if not (shapes := point.operands(node, 1)) or (value := point.value(node.input[1])) is None:
        return None
    dims, asked = shapes[0], value.reshape(-1).tolist()
    wanted = tuple(dims[axis] if size == 0 and axis < len(dims) else size for axis, size in enumerate(asked))
    volume = math.prod(size for size in wanted if size != -1)
    if volume <= 0 or (math.prod(dims) % volume == 0 if -1 in wanted else math.prod(dims) == volume):
        return None
    return f"cannot turn {format_dims(dims)} into {format_dims(wanted)}", dims, wanted


def _mismatch(shapes: Sequence[Dims]) -> _Clash:
    for left, right in itertools.combinations(shapes, 2):
        if any(a != b and min(a, b) > 1 for a, b in zip(left[::-1], right[::-1], strict=False)):
            return f"cannot broadcast {format_dims(left)} with {format_dims(right)}", left, right
    return None


def _broadcast(node: NodeProto, point: _Point) -> _Clash:
    return _mismatch(point.operands(node))


def _expand(node: NodeProto, point: _Point) -> _Clash:
    value = point.value(node.input[1])
    return None if value is None else _mismatch([*point.operands(node, 1), tuple(value.reshape(-1).tolist())])


def _product(node: NodeProto, point: _Point) -> _Clash:
    if len(shapes := point.operands(node, 2)) < 2 or not all(shapes):
        return None
    left, right = (
        it[::-1] if attribute_of(node, f"trans{side}", 0) else it for it, side in zip(shapes, "AB", strict=True)
    )
    inner = right[max(0, len(right) - 2)]
    words = f"cannot multiply {format_dims(left)} by {format_dims(right)}"
    if left[-1] != inner:
        return words, left[-1:], (inner,)
    return (words, left[:-2], right[:-2]) if _mismatch([left[:-2], right[:-2]]) else None


def _convolution(node: NodeProto, point: _Point) -> _Clash:
    if not (shapes := point.operands(node, 2)):
        return None
    has, wants = shapes[0][1], shapes[1][1] * attribute_of(node, "group", 1)
    return None if has == wants else (f"takes {wants} channels, and not {has}", (has,), (wants,))


def _concat(node: NodeProto, point: _Point) -> _Clash:
    shapes, axis = point.operands(node), attribute_of(node, "axis", 0)
    for other in shapes[1:]:
        pairs = enumerate(zip(shapes[0], other, strict=False))
        if len(other) == len(shapes[0]) and any(a != b and at != axis % len(other) for at, (a, b) in pairs):
            return f"cannot join {format_dims(shapes[0])} and {format_dims(other)} on axis {axis}", shapes[0], other
    return None


def _split(node: NodeProto, point: _Point) -> _Clash:
    size, total = _along_its_axis(node, point), sum(point.numbers(node, "split"))
    if size and 0 < total != size:
        return f"cannot cut {size} into parts that add up to {total}", (size,), (total,)
    return None


def _squeeze(node: NodeProto, point: _Point) -> _Clash:
    for dims in point.operands(node, 1):
        for axis in point.numbers(node, "axes"):
            if -len(dims) <= axis < len(dims) and dims[axis] != 1:
                return f"cannot drop axis {axis} of {format_dims(dims)}", (dims[axis],), (1,)
    return None


def _gather(node: NodeProto, point: _Point) -> _Clash:
    size = _along_its_axis(node, point)
    largest = point.largest(node.input[1]) if size and len(point.operands(node)) == 2 else None
    if size and largest is not None and largest >= size:
        return f"reads entry {largest} of a table that has {size}", (largest + 1,), (size,)
    return None


def _along_its_axis(node: NodeProto, point: _Point) -> int | None:
    axis = attribute_of(node, "axis", 0)
    return next((dims[axis] for dims in point.operands(node, 1) if -len(dims) <= axis < len(dims)), None)


_RULES: dict[str, Callable[[NodeProto, _Point], _Clash]] = {
    **dict.fromkeys(BROADCASTING, _broadcast),
    **dict.fromkeys(("MatMul", "Gemm"), _product),
    "Conv": _convolution,
    "Reshape": _reshape,
    "Expand": _expand,
    "Concat": _concat,
    "Split": _split,
    "Squeeze": _squeeze,
    "Gather": _gather,
}
