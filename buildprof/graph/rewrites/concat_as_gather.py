"""A Concat of many parts of one tensor only reorders that tensor, which a single Gather does."""

from __future__ import annotations

from onnx import NodeProto

from ..ops import attribute_of
from ..structure.fingerprints import is_wide_concat
from .region import Edit, Region


def rewrite(region: Region) -> Edit:
    edit = Edit(region)
    for concat in region.nodes:
        dims = region.dims(concat.output[0])
        if not is_wide_concat(concat) or not dims:
            continue
        tracer = _Tracer(region, attribute_of(concat, "axis") % len(dims), len(dims))
        parts = [tracer.trace(name) for name in concat.input]
        if all(parts) and len(sources := {part[0] for part in parts if part}) == 1:
            indices = edit.constant([index for part in parts if part for index in part[1]])
            edit.remove(concat)
            edit.bypassed.update(tracer.visited)
            edit.add("Gather", sources.pop(), indices, output=concat.output[0], axis=tracer.axis)
    return edit


class _Tracer:
    def __init__(self, region: Region, axis: int, rank: int) -> None:
        self._region, self.axis, self._rank = region, axis, rank
        self.visited: dict[str, NodeProto] = {}

    def _writer(self, name: str) -> NodeProto | None:
        if node := self._region.writer(name):
            self.visited[node.name] = node
        return node

    def trace(self, name: str) -> tuple[str, list[int]] | None:
        """The tensor that `name` is part of, and its indices there along the axis."""
        node = self._writer(name)
        if node and node.op_type == "Unsqueeze" and self._along_axis(self._region.operand(node, 1, "axes")):
            inner = self._writer(node.input[0])  # torch.stack of what unbind or indexing gave
            if inner and inner.op_type == "Squeeze" and self._along_axis(self._region.operand(inner, 1, "axes")):
                return self.trace(inner.input[0])
            return self._gathered(inner, 0) if inner and inner.op_type == "Gather" else None
        if node is None or (length := self._length(node.input[0])) is None:
            return None
        if node.op_type == "Split" and self._along_axis([attribute_of(node, "axis", 0)]):
            parts = self._region.parts_of(node)
            return (node.input[0], list(parts[name])) if parts else None
        if node.op_type == "Slice" and self._along_axis(self._region.operand(node, 3, "axes", [0])):
            bounds = [self._region.operand(node, *it) for it in ((1, "starts"), (2, "ends"), (4, "steps", [1]))]
            if all(bound and len(bound) == 1 for bound in bounds):
                return node.input[0], list(range(length)[slice(*(bound[0] for bound in bounds))])
        return self._gathered(node, 1) if node.op_type == "Gather" else None

    def _along_axis(self, axes: list[int] | None) -> bool:
        return axes is not None and [axis % self._rank for axis in axes] == [self.axis]

    def _length(self, name: str) -> int | None:
        dims = self._region.dims(name)
        return dims[self.axis] if dims and len(dims) == self._rank else None

    def _gathered(self, node: NodeProto, index_rank: int) -> tuple[str, list[int]] | None:
        indices, length = self._region.constant(node.input[1]), self._length(node.input[0])
        if indices is None or indices.ndim != index_rank or not length:
            return None
        along_axis = self._along_axis([attribute_of(node, "axis", 0)])
        return (node.input[0], (indices.reshape(-1) % length).tolist()) if along_axis else None
