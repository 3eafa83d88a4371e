"""Col2Im to an image of a fixed size: each pixel gathers the few values that fall on it, and sums them."""

from __future__ import annotations

import math

import numpy as np
from onnx import NodeProto

from .draft import Draft, Replacement, check_table, setting


def mend(node: NodeProto, draft: Draft) -> Replacement:
    image = draft.value(node.input[1], "image shape").tolist()
    block = draft.value(node.input[2], "block shape").tolist()
    rank = len(image)
    dilations, strides = (setting(node, name, [1] * rank) for name in ("dilations", "strides"))
    pads = setting(node, "pads", [0] * 2 * rank)
    reaches = [image[at] + pads[at] + pads[rank + at] - dilations[at] * (block[at] - 1) for at in range(rank)]
    steps = [(reach - 1) // stride + 1 for reach, stride in zip(reaches, strides, strict=True)]
    check_table(count := math.prod(block + steps), "its table of places")
    grid = np.indices(block + steps, sparse=True)
    places, inside = np.zeros(block + steps, np.int64), np.ones(block + steps, bool)
    for at, size in enumerate(image):
        place = grid[at] * dilations[at] + grid[rank + at] * strides[at] - pads[at]
        places, inside = places * size + place, inside & (place >= 0) & (place < size)
    sources = np.flatnonzero(inside)[np.argsort(places[inside], kind="stable")]
    places = places.ravel()[sources]
    turns = np.arange(len(places)) - np.searchsorted(places, places)
    check_table((depth := int(turns.max(initial=0)) + 1) * math.prod(image), "its table of places")
    table = np.full((depth, math.prod(image)), count)  # which is where a zero is put
    table[turns, places] = sources
    x = draft.reshape(node.input[0], 0, -1, count)
    if (table == count).any():
        x = draft.add("Pad", x, draft.constant([0, 0, 0, 0, 0, 1]))
    if depth == 1:
        return [draft.add("Gather", x, draft.constant(table.reshape(image), np.int32), axis=2)]
    layers = draft.add("Gather", x, draft.constant(table.reshape(depth, *image), np.int32), axis=2)
    return [draft.along("ReduceSum", layers, [2], keepdims=0)]
