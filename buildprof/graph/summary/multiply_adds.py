"""How many multiply-adds one node does, from the shapes of its tensors."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnx import NodeProto

from buildprof.schema.shapes import Dims

from ..ops import attribute_of
from ..shapes.propagation import Scope


class UnknownShape(Exception):
    pass


class Operands:
    def __init__(self, node: NodeProto, scope: Scope) -> None:
        self.node, self._scope = node, scope

    def _dims(self, name: str) -> Dims:
        if name not in self._scope or (dims := self._scope[name].dims) is None:
            raise UnknownShape
        return dims

    def __getitem__(self, slot: int) -> Dims:
        return self._dims(self.node.input[slot])

    @property
    def outputs(self) -> int:
        return math.prod(self._dims(self.node.output[0]))


def _einsum(op: Operands) -> int:
    terms = attribute_of(op.node, "equation").decode().replace(" ", "").split("->")[0].split(",")
    sizes: dict[object, int] = {}
    for slot, term in enumerate(terms):
        before, _, after = term.partition("...")
        labels = [*before, *reversed(range(len(op[slot]) - len(before) - len(after))), *after]
        sizes.update((label, max(size, sizes.get(label, 0))) for label, size in zip(labels, op[slot], strict=True))
    return math.prod(sizes.values()) if len(terms) > 1 else 0


def _attention(op: Operands) -> int:
    past = op[4][-2] if len(op.node.input) > 4 and op.node.input[4] else 0
    return (math.prod(op[0]) + op.outputs) * (op[1][-2] + past)


MULTIPLY_ADDS: dict[str, Callable[[Operands], int]] = {
    **dict.fromkeys(("Conv", "ConvInteger", "DeformConv"), lambda op: op.outputs * math.prod(op[1][1:])),
    **dict.fromkeys(("MatMul", "MatMulInteger", "QLinearMatMul", "MatMulNBits"), lambda op: op.outputs * op[0][-1]),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), lambda op: math.prod(op[0][:2]) * (math.prod(op[1]) + math.prod(op[2]))),
    "QLinearConv": lambda op: op.outputs * math.prod(op[3][1:]),
    "ConvTranspose": lambda op: math.prod(op[0]) * math.prod(op[1][1:]),
    "Gemm": lambda op: op.outputs * op[0][0 if attribute_of(op.node, "transA") else 1],
    "Einsum": _einsum,
    "Attention": _attention,
}
