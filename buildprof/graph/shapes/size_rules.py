"""The dimensions of the ops that compute new ones or force two to be equal. ONNX's own inference only copies them."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from buildprof.schema.shapes import LARGEST_DIM

from ..ops import BROADCASTING
from .polynomials import Size, product
from .size_algebra import Algebra
from .size_facts import Step, Unproved
from .size_values import whole_number

Shapes = Sequence[Sequence[Size | None]]  # of the first outputs; None for a dimension that is unknown


def _broadcast(algebra: Algebra, *shapes: Sequence[Size]) -> list[Size]:
    return [algebra.broadcast(*it) for it in itertools.zip_longest(*(it[::-1] for it in shapes), fillvalue=1)][::-1]


def _elementwise(step: Step) -> Shapes:
    return [_broadcast(step.algebra, *map(step.dims, range(len(step.inputs))))]


def _matmul(step: Step) -> Shapes:
    left, right = step.dims(0), step.dims(1)
    step.algebra.same(left[-1], right[-2:][0])
    return [[*_broadcast(step.algebra, left[:-2], right[:-2]), *left[-2:-1], *right[1:][-1:]]]


def _gemm(step: Step) -> Shapes:
    left, right = (step.dims(at)[:: -1 if step.setting(it) else 1] for at, it in enumerate(("transA", "transB")))
    step.algebra.same(left[1], right[0])
    return [[left[0], right[1]]]


def _einsum(step: Step) -> Shapes:
    given, arrow, result = step.setting("equation").decode().replace(" ", "").replace("...", ".").partition("->")
    sizes, batches = defaultdict(list), []
    for slot, term in enumerate(given.split(",")):
        dims = step.dims(slot)
        if "." in term:
            batches.append(dims[(batch := slice(term.index("."), term.index(".") + len(dims) - len(term) + 1))])
            del dims[batch]
        for letter, dim in zip(term.replace(".", ""), dims, strict=True):
            sizes[letter].append(dim)
    parts = {letter: [step.algebra.broadcast(*dims)] for letter, dims in sizes.items()}
    parts["."] = _broadcast(step.algebra, *batches)
    letters = result if arrow else [".", *sorted(letter for letter, dims in sizes.items() if len(dims) == 1)]
    return [[dim for letter in letters for dim in parts[letter]]]


def _attention(step: Step) -> Shapes:
    query, key, value = map(step.dims, range(3))
    result = [*query[:-1], value[-1]]
    if len(query) == 3:
        heads = step.setting("kv_num_heads")
        key, value = ([it[0], heads, it[1], step.algebra.quotient(it[2], heads)] for it in (key, value))
        result[-1] = value[-1] * step.setting("q_num_heads")
    length = key[2] + (step.dims(4)[2] if step.has(4) else 0)
    return [result, *([*it[:2], length, it[3]] for it in (key, value))]


def _concat(step: Step) -> Shapes:
    axes = list(zip(*map(step.dims, range(len(step.inputs))), strict=True))
    joined = step.setting("axis") % len(axes)
    return [[sum(sizes, 0) if axis == joined else step.algebra.same(*sizes) for axis, sizes in enumerate(axes)]]


def _split(step: Step) -> Shapes:
    dims, count = step.dims(), len(step.node.output)
    axis = step.setting("axis", 0) % len(dims)
    if parts := step.operand(1, "split"):
        step.algebra.same(sum(parts), dims[axis])
    elif step.setting("num_outputs"):
        parts = [step.algebra.rounded_up(dims[axis], count)] * (count - 1)
        parts.append(dims[axis] - sum(parts))
    else:
        parts = [step.algebra.quotient(dims[axis], count)] * count
    return [[*dims[:axis], part, *dims[axis + 1 :]] for part in parts]


def _reshape(step: Step) -> Shapes:
    algebra, old, new = step.algebra, step.dims(), step.operand(1, "shape")
    for axis, size in enumerate(new):
        if size != -1 and not algebra.at_most(0, size):
            raise Unproved
        copies = not step.setting("allowzero") and axis < len(old) and size != old[axis]
        if copies and algebra.may_be(size, 0):
            new[axis] = size + old[axis] * (1 - algebra.least(size, 1))
    shared = Counter(old) & Counter(new)
    before, after = (product(it for it in (Counter(dims) - shared).elements() if it != -1) for dims in (old, new))
    if -1 in new:
        new[new.index(-1)] = algebra.quotient(before, after)
    elif all(algebra.at_most(1, it) for it in shared):
        algebra.same(before, after)
    return [new]


def _flatten(step: Step) -> Shapes:
    dims, axis = step.dims(), step.setting("axis", 1)
    return [[product(dims[:axis]), product(dims[axis:])]]


def _squeeze(step: Step) -> Shapes:
    dims = step.dims()
    if not (axes := step.operand(1, "axes")):
        if any(dim != 1 and step.algebra.may_be(dim, 1) for dim in dims):
            raise Unproved
        return [[dim for dim in dims if dim != 1]]
    return [[dim for axis, dim in enumerate(dims) if axis not in axes and axis - len(dims) not in axes]]


def _slice(step: Step) -> Shapes:
    dims: list[Any] = step.dims()
    count = step.dims(1)[0] if step.has(1) else len(step.setting("starts"))
    axes = step.operand(3, "axes") or range(int(count))  # type: ignore[arg-type]
    try:
        limits = step.operand(1, "starts"), step.operand(2, "ends"), step.operand(4) or [1] * len(axes)
    except Unproved:
        return [[None if axis in axes or axis - len(dims) in axes else dim for axis, dim in enumerate(dims)]]
    for axis, start, end, stride in zip(axes, *limits, strict=True):
        dims[axis] = _sliced(step.algebra, dims[axis], start, end, stride)
    return [dims]


def _sliced(algebra: Algebra, length: Size, start: Size, end: Size, stride: int) -> Size:
    def place(index: Size, first: int, last: Size) -> Size:
        if isinstance(index, int) and abs(index) >= LARGEST_DIM:
            return last if index > 0 else first
        if algebra.at_most(0, index):
            return algebra.least(index, last)
        return algebra.least(algebra.most(index + length * algebra.is_negative(index), first), last)

    if stride > 0:
        return algebra.most(algebra.rounded_up(place(end, 0, length) - place(start, 0, length), stride), 0)
    count = algebra.rounded_up(place(start, 0, length - 1) - place(end, -1, length - 1), -stride)
    return algebra.least(algebra.most(count, 0), length)


def _pad(step: Step) -> Shapes:
    dims, pads = step.dims(), step.operand(1, "pads")
    axes = step.operand(3) or range(len(dims))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        dims[axis] += before + after
    return [dims]


def _range(step: Step) -> Shapes:
    given = [step.operand(slot)[0] for slot in range(3)]
    start, limit, delta = (whole_number(step.algebra, it) for it in given)
    if start is None or limit is None or delta is None:
        count = step.algebra.computed("Range", lambda a, b, c: np.int64(np.ceil((b - a) / np.float64(c))), *given)
        return [[step.algebra.most(count, 0)]]
    return [[step.algebra.most(step.algebra.rounded_up(limit - start, delta), 0)]]


def _top_k(step: Step) -> Shapes:
    dims = step.dims()
    dims[step.setting("axis", -1)] = step.operand(1)[0] if step.has(1) else step.setting("k")
    return [dims, dims]


def _resize(step: Step) -> Shapes:
    dims, algebra = step.dims(), step.algebra
    axes = step.setting("axes") or range(len(dims))
    cropped = step.setting("coordinate_transformation_mode") == b"tf_crop_and_resize"
    if step.setting("keep_aspect_ratio_policy", b"stretch") != b"stretch" or (cropped and not step.has(3)):
        raise Unproved
    sizes = step.operand(3) or [
        dims[axis] * int(scale)
        if isinstance(scale, float) and scale.is_integer()
        else algebra.computed("Scaled", lambda a, b: np.int64(np.float32(a) * np.float32(b)), dims[axis], scale)
        for axis, scale in zip(axes, step.operand(2 if len(step.inputs) > 2 else 1, "scales"), strict=True)
    ]
    for axis, size in zip(axes, sizes, strict=True):
        dims[axis] = size
    return [dims]


def _windows(step: Step) -> Shapes:
    """Convolutions and pooling."""
    algebra, op, (batch, channels, *sides) = step.algebra, step.node.op_type, step.dims()
    rank, mode = len(sides), step.setting("auto_pad", b"NOTSET")
    kernel = step.setting("kernel_shape") or step.dims(1)[2:]
    strides, dilations = (step.setting(name, [1] * rank) for name in ("strides", "dilations"))
    pads = step.setting("pads", [0] * 2 * rank)
    for at, (side, stride) in enumerate(zip(sides, strides, strict=True)):
        overhang = (kernel[at] - 1) * dilations[at] + 1 - pads[at] - pads[rank + at]
        if op == "ConvTranspose":
            grown = (side - 1) * stride + overhang + step.setting("output_padding", [0] * rank)[at]
            sides[at] = side * stride if mode.startswith(b"SAME") else grown
        elif mode.startswith(b"SAME"):
            sides[at] = algebra.rounded_up(side, stride)
        elif step.setting("ceil_mode"):  # no window starts in the padding at the end
            count = algebra.rounded_up(side - overhang, stride) + 1
            sides[at] = algebra.least(count, algebra.rounded_up(side + pads[at], stride))
        else:
            sides[at] = _truncated(algebra, side - overhang, stride) + 1
    if op == "ConvTranspose":
        algebra.same(channels, step.dims(1)[0])
        channels, sides = step.dims(1)[1] * step.setting("group", 1), step.setting("output_shape", sides)[-rank:]
    elif op.startswith("Conv"):
        algebra.same(channels, step.dims(1)[1] * step.setting("group", 1))
        channels = step.dims(1)[0]
    return [[batch, channels, *sides]] * 2


def _truncated(algebra: Algebra, room: Size, stride: int) -> Size:
    """Runtimes differ on a window that is larger than its input: some round towards zero, and give one."""
    if stride > 1 and not algebra.at_most(0, room) and algebra.samples(room):
        return algebra.quotient(room + (stride - 1) * algebra.is_negative(room), stride)
    return algebra.quotient(room, stride)


def _depth_to_space(step: Step) -> Shapes:
    (batch, channels, *sides), block = step.dims(), step.setting("blocksize")
    return [[batch, step.algebra.quotient(channels, block * block), *(side * block for side in sides)]]


def _space_to_depth(step: Step) -> Shapes:
    (batch, channels, *sides), block = step.dims(), step.setting("blocksize")
    return [[batch, channels * block * block, *(step.algebra.quotient(side, block) for side in sides)]]


RULES: dict[str, Callable[[Step], Shapes]] = {
    **dict.fromkeys(BROADCASTING, _elementwise),
    **dict.fromkeys(("Conv", "ConvInteger", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"), _windows),
    **dict.fromkeys(("MatMul", "MatMulInteger"), _matmul),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Attention": _attention,
    "Concat": _concat,
    "ConstantOfShape": lambda step: [step.operand(0)],
    "DepthToSpace": _depth_to_space,
    "Einsum": _einsum,
    "Expand": lambda step: [_broadcast(step.algebra, step.dims(), step.operand(1))],
    "Flatten": _flatten,
    "Gemm": _gemm,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda step: [[dim * times for dim, times in zip(step.dims(), step.operand(1), strict=True)]],
    "TopK": _top_k,
}
