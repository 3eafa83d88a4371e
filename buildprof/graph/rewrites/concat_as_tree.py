"""A very wide Concat as a tree of narrow ones, with fusion barriers so that the compiler keeps it so."""

from __future__ import annotations

import math

from ..ops import attribute_of
from .fusion_barriers import fusion_barrier
from .region import Edit, Region

_WIDE = 64  # inputs


def rewrite(region: Region) -> Edit:
    edit = Edit(region)
    for concat in region.nodes:
        tensor = region.tensor(concat.output[0])
        if concat.op_type == "Concat" and len(concat.input) >= _WIDE and tensor:
            width, axis = math.isqrt(len(concat.input)), attribute_of(concat, "axis")
            groups = [
                fusion_barrier(edit, edit.add("Concat", *concat.input[start : start + width], axis=axis), tensor)
                for start in range(0, len(concat.input), width)
            ]
            edit.remove(concat)
            edit.add("Concat", *groups, output=concat.output[0], axis=axis)
    return edit
