"""The arithmetic in a model's convolutions, matrix products and recurrent layers. A multiply-add is two FLOPs."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from msgspec import Struct
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from buildprof.records.shapes import Dims, Profile

from .propagation import Known, Propagator, Scope, known_tensor, known_type, open_scope
from .walk import subgraphs

_ENDLESS = 2**31 - 1  # exporters write a `while` as a Loop with the largest trip count


class Flops(Struct, frozen=True):
    """By node of the main graph. A node in `incomplete` does more than `by_node` says."""

    by_node: dict[str, int]
    incomplete: list[str]


class _UnknownShape(Exception):
    pass


class _Operands:
    def __init__(self, node: NodeProto, scope: Scope) -> None:
        self.node, self._scope = node, scope

    def _dims(self, name: str) -> Dims:
        if name not in self._scope or (dims := self._scope[name].dims) is None:
            raise _UnknownShape
        return dims

    def __getitem__(self, slot: int) -> Dims:
        return self._dims(self.node.input[slot])

    @property
    def outputs(self) -> int:
        return math.prod(self._dims(self.node.output[0]))

    def attribute(self, name: str, default: Any = None) -> Any:
        return next((helper.get_attribute_value(it) for it in self.node.attribute if it.name == name), default)


def _einsum(op: _Operands) -> int:
    terms = op.attribute("equation").decode().replace(" ", "").split("->")[0].split(",")
    sizes: dict[object, int] = {}
    for slot, term in enumerate(terms):
        before, _, after = term.partition("...")
        labels = [*before, *reversed(range(len(op[slot]) - len(before) - len(after))), *after]
        sizes.update((label, max(size, sizes.get(label, 0))) for label, size in zip(labels, op[slot], strict=True))
    return math.prod(sizes.values()) if len(terms) > 1 else 0


def _attention(op: _Operands) -> int:
    past = op[4][-2] if len(op.node.input) > 4 and op.node.input[4] else 0
    return (math.prod(op[0]) + op.outputs) * (op[1][-2] + past)


_MULTIPLY_ADDS: dict[str, Callable[[_Operands], int]] = {
    **dict.fromkeys(("Conv", "ConvInteger", "DeformConv"), lambda op: op.outputs * math.prod(op[1][1:])),
    **dict.fromkeys(("MatMul", "MatMulInteger", "QLinearMatMul", "MatMulNBits"), lambda op: op.outputs * op[0][-1]),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), lambda op: math.prod(op[0][:2]) * (math.prod(op[1]) + math.prod(op[2]))),
    "QLinearConv": lambda op: op.outputs * math.prod(op[3][1:]),
    "ConvTranspose": lambda op: math.prod(op[0]) * math.prod(op[1][1:]),
    "Gemm": lambda op: op.outputs * op[0][0 if op.attribute("transA") else 1],
    "Einsum": _einsum,
    "Attention": _attention,
}


def count_flops(graph_file: Path, profile: Profile) -> Flops:
    """At the profile's opt shapes. Runs in a helper process, since ONNX's inference can crash on a bad node."""
    model = onnx.load(graph_file, load_external_data=False)
    inputs = {}
    for value in model.graph.input:
        if shape := profile.get(value.name):
            elem_type, declared = value.type.tensor_type.elem_type, known_type(value.type).dims or ()
            inputs[value.name] = (
                known_tensor(helper.make_tensor(value.name, elem_type, declared, shape.opt))
                if shape.values
                else known_type(helper.make_tensor_type_proto(elem_type, shape.opt))
            )
    counter, scope = _Counter(model), open_scope(model.graph, ChainMap(), inputs)
    by_node, incomplete = {}, []
    for node in model.graph.node:
        gaps = counter.gaps
        if flops := counter.node(node, scope):
            by_node[node.name] = flops
        if counter.gaps > gaps:
            incomplete.append(node.name)
    return Flops(by_node, incomplete)


class _Counter:
    def __init__(self, model: ModelProto) -> None:
        self.gaps = 0
        self._propagator = Propagator(model)
        self._functions = {(it.domain, it.name): it for it in model.functions}

    def node(self, node: NodeProto, scope: Scope) -> int:
        if bodies := subgraphs(node):
            if node.op_type == "If":
                return self._branch(node, scope)
            if node.op_type in ("Loop", "Scan"):
                return self._repeated(node, bodies[0], scope)
        if function := self._functions.get((node.domain, node.op_type)):
            inputs, outputs = (
                [onnx.ValueInfoProto(name=it) for it in names] for names in (function.input, function.output)
            )
            body = helper.make_graph(function.node, "", inputs, outputs)
            return self._enter(node, body, scope, [scope.get(name) for name in node.input])
        self._propagator.step(node, scope)
        if node.domain not in ("", "ai.onnx") and node.op_type != "MatMulNBits":
            self.gaps += 1
        elif formula := _MULTIPLY_ADDS.get(node.op_type):
            try:
                return 2 * formula(_Operands(node, scope))
            except (_UnknownShape, IndexError, ValueError):
                self.gaps += 1
        return 0

    def _run(self, body: GraphProto, scope: Scope, arguments: Sequence[Known | None]) -> tuple[int, list[Known | None]]:
        given = {value.name: known for value, known in zip(body.input, arguments, strict=False) if known}
        inner = open_scope(body, scope, given)
        return sum(self.node(node, inner) for node in body.node), [inner.get(value.name) for value in body.output]

    def _enter(self, node: NodeProto, body: GraphProto, scope: Scope, arguments: Sequence[Known | None]) -> int:
        flops, results = self._run(body, scope, arguments)
        scope.update((name, known) for name, known in zip(node.output, results, strict=False) if known)
        return flops

    def _branch(self, node: NodeProto, scope: Scope) -> int:
        """The branch that these shapes select, or else the costlier one."""
        branches = [helper.get_node_attr_value(node, name) for name in ("else_branch", "then_branch")]
        if (condition := _number(scope, node.input[0])) is not None:
            return self._enter(node, branches[bool(condition)], scope, [])
        (one, ones), (other, others) = (self._run(body, scope, []) for body in branches)
        for name, left, right in zip(node.output, ones, others, strict=False):
            if left and right and left.dims is not None and left.dims == right.dims:
                scope[name] = known_type(left.type)
        return max(one, other)

    def _repeated(self, node: NodeProto, body: GraphProto, scope: Scope) -> int:
        op = _Operands(node, scope)
        starts = [known_type(scope[name].type) if name in scope else None for name in node.input]
        if node.op_type == "Loop":
            trips, states = _number(scope, node.input[0]), starts[2:]
            flops, results = self._run(body, scope, [None, None, *states])
            results = results[1:]
        else:
            count = op.attribute("num_scan_inputs")
            states, axes = starts[:-count], op.attribute("scan_input_axes", [0] * count)
            sliced = [_slice(known, axis) for known, axis in zip(starts[-count:], axes, strict=True)]
            trips = sliced[0][0]
            flops, results = self._run(body, scope, [*states, *(known for _, known in sliced)])
        trips = trips if trips is not None and trips < _ENDLESS else None
        for index, (name, result) in enumerate(zip(node.output, results, strict=False)):
            if result is None or result.dims is None:
                continue
            if index < len(states):
                if (start := states[index]) and start.dims == result.dims:
                    scope[name] = start
            elif trips is not None and not any(op.attribute("scan_output_axes", ())):
                elem_type = result.type.tensor_type.elem_type
                scope[name] = known_type(helper.make_tensor_type_proto(elem_type, (trips, *result.dims)))
        self.gaps += trips is None and flops > 0
        return flops * (1 if trips is None else trips)


def _number(scope: Scope, name: str) -> int | None:
    value = scope[name].value if name in scope else None
    return int(numpy_helper.to_array(value).item()) if value and np.prod(value.dims) == 1 else None


def _slice(known: Known | None, axis: int) -> tuple[int | None, Known | None]:
    """How many slices a Scan takes of a tensor, and what each is."""
    if not known or not known.dims:
        return None, None
    dims = list(known.dims)
    return dims.pop(axis), known_type(helper.make_tensor_type_proto(known.type.tensor_type.elem_type, dims))
