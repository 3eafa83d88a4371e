"""Where a model can be cut, and where it is best cut. A cut at position p falls just before data node p."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection
from functools import cached_property

import numpy as np
from onnx import TensorProto

from ..dataflow import Dataflow, tensors_read_as_shapes
from ..ops import STRUCTURAL_TYPES, quantizes
from ..shapes.tensor_table import Tensor, TensorTable
from ..structure.repeats import Repeat, find_repeats

_BINDABLE_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, *STRUCTURAL_TYPES)
MOST_DIMENSIONS = 8
_LARGEST_SHAPE_TENSOR = 64  # elements
# What makes a cut worse, in units of one more tensor crossing it.
_COST_OF_A_SHAPE = 0.5
_COST_INSIDE_A_BLOCK = 1.25
_COST_OF_DOUBLING_THE_BYTES = 0.1
_COST_OF_MISSING_BY_A_PIECE = 6.0
_REACH = 0.6  # of a piece
_NUMBERED_MODULE = re.compile(r".*?[./_]\d+/")


class CutPlanner:
    def __init__(self, flow: Dataflow, table: TensorTable) -> None:
        self.flow, self.table = flow, table
        self.size = len(flow)
        self._as_shapes = tensors_read_as_shapes(flow.model)
        # Each tensor adds to every cut from just after its writer to its last reader.
        changes = np.zeros((4, self.size + 2))
        for name, last in flow.last_read.items():
            measured = flow.shapes_taken.get(name)
            first = flow.position[measured or name]
            if barred := not self.can_cross(name):
                width, size = 1.0, 0
            elif measured:
                width, size = (0.0 if table.tensors[measured].fixed else _COST_OF_A_SHAPE), 0
            else:
                width, size = 1.0, math.prod(table.tensors[name].shapes[1])
            changes[:, first + 1] += (width, size, barred, not measured)
            changes[:, last + 1] -= (width, size, barred, not measured)
        widths, elements, barriers, tensors = np.cumsum(changes, axis=1)[:, : self.size + 1]
        of_the_bytes = _COST_OF_DOUBLING_THE_BYTES * np.log2(np.maximum(elements, 1))
        self._narrowness = widths + of_the_bytes
        self.traffic = tensors + of_the_bytes  # for pieces that take every shape from their own inputs
        self.allowed = barriers < 0.5

    def can_cross(self, name: str) -> bool:
        """Whether a data tensor, or the shape taken of one, can be an engine's input."""
        measured = self.flow.shapes_taken.get(name)
        tensor = self.table.tensors.get(measured or name)
        if tensor is None or not self._has_ranges(tensor):
            return False
        if measured:
            return True
        # This also finds DequantizeLinear, whose reader has to see it to run quantized.
        quantized = quantizes(self.flow.data_nodes[self.flow.position[name]])
        decides_a_shape = name in self._as_shapes and math.prod(tensor.shapes[1]) <= _LARGEST_SHAPE_TENSOR
        bindable = tensor.elem_type in _BINDABLE_TYPES and len(tensor.dims) <= MOST_DIMENSIONS
        return bindable and not quantized and not decides_a_shape

    def _has_ranges(self, tensor: Tensor) -> bool:
        """TensorRT needs a piece's shapes to fit together at min and at max, so a range cannot just be widened."""
        return tensor.in_range and all(tensor.range_in(profile).ordered for profile in range(self.table.profiles))

    @cached_property
    def repeats(self) -> list[Repeat]:
        return find_repeats([(node.op_type, len(node.input)) for node in self.flow.data_nodes])

    @cached_property
    def block_starts(self) -> list[int]:
        """Where a numbered module (`/layer.7/`) begins, or else the narrowest point of each repeat."""
        modules = [(match := _NUMBERED_MODULE.match(node.name)) and match[0] for node in self.flow.data_nodes]
        named = {at for at in range(1, self.size) if modules[at] and modules[at] != modules[at - 1]}
        starts = set(named)
        for repeat in self.repeats:
            if not any(repeat.start < at < repeat.stop for at in named):
                # Judged in the second block, since the first may lean on what comes before it.
                second = range(repeat.start + repeat.period, repeat.start + 2 * repeat.period)
                best = min(second, key=lambda at: (not self.allowed[at], round(self._narrowness[at], 6)))
                starts.update(range(best - repeat.period, repeat.stop + 1, repeat.period))
        return sorted(starts)

    @cached_property
    def _cost(self) -> np.ndarray:
        cost = np.where(self.allowed, self._narrowness + _COST_INSIDE_A_BLOCK, np.inf)
        cost[self.block_starts] -= _COST_INSIDE_A_BLOCK
        return cost

    def best_near(self, target: float, scale: float, start: int, stop: int, avoid: Collection[int] = ()) -> int | None:
        """The best cut strictly between `start` and `stop`, given that it should lie within `scale` of `target`."""
        positions = np.arange(start + 1, stop)
        cost = self._cost[positions] + _COST_OF_MISSING_BY_A_PIECE * np.abs(positions - target) / scale
        cost[np.isin(positions, list(avoid))] = np.inf
        return int(positions[np.argmin(cost)]) if np.isfinite(cost).any() else None

    def divide(self, start: int, stop: int, pieces: int, avoid: Collection[int] = ()) -> list[int]:
        """Cuts that divide a range into about equal pieces; fewer if it has too few places to cut."""
        cuts: list[int] = []
        for left in range(pieces, 1, -1):
            begin = cuts[-1] if cuts else start
            share = (stop - begin) / left
            # However narrow a far place is, cutting there would hardly make the piece smaller.
            near = max(begin, int(begin + share * (1 - _REACH))), min(stop, math.ceil(begin + share * (1 + _REACH)))
            target = begin + share
            cut = self.best_near(target, share, *near, avoid) or self.best_near(target, share, begin, stop, avoid)
            if cut is None:
                break
            cuts.append(cut)
        return cuts


def ranges_between(cuts: Collection[int], size: int) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise([0, *sorted(cuts), size])))
