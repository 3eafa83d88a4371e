"""The arithmetic in a model's convolutions, matrix products and recurrent layers. A multiply-add is two FLOPs."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Sequence
from pathlib import Path

import onnx
from msgspec import Struct
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from buildprof.schema.shapes import Profile

from ..functions import bind_attributes
from ..ops import STANDARD_DOMAINS, attribute_of
from ..shapes.propagation import Known, Propagator, Scope, known_input, known_shape, known_type, open_scope
from ..walk import bodies_of
from .multiply_adds import MULTIPLY_ADDS, Operands, UnknownShape

_ENDLESS = 2**31 - 1  # exporters write a `while` as a Loop with the largest trip count


class Flops(Struct, frozen=True):
    """By node of the main graph. A node in `incomplete` does more than `by_node` says."""

    by_node: dict[str, int]
    incomplete: list[str]


def count_flops(graph_file: Path, profile: Profile) -> Flops:
    """At the profile's opt shapes. Runs in a subprocess, since ONNX's inference can crash on a bad node."""
    model = onnx.load(graph_file, load_external_data=False)
    inputs = {
        it.name: known_input(it, shape.opt, shape.values) for it in model.graph.input if (shape := profile.get(it.name))
    }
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
        if bodies := bodies_of(node):
            if node.op_type == "If":
                return self._branch(node, scope)
            if node.op_type in ("Loop", "Scan"):
                return self._repeated(node, bodies[0], scope)
        if function := self._functions.get((node.domain, node.op_type)):
            arguments = [scope.get(name) for name in node.input]
            return _returned(node, scope, *self._run(_body_of(function, node), ChainMap(), arguments))
        self._propagator.step(node, scope)
        if node.domain not in STANDARD_DOMAINS and node.op_type != "MatMulNBits":
            self.gaps += 1
        elif formula := MULTIPLY_ADDS.get(node.op_type):
            try:
                return 2 * formula(Operands(node, scope))
            except (UnknownShape, IndexError, ValueError):
                self.gaps += 1
        return 0

    def _run(self, body: GraphProto, scope: Scope, arguments: Sequence[Known | None]) -> tuple[int, list[Known | None]]:
        given = {value.name: known for value, known in zip(body.input, arguments, strict=False) if known}
        inner = open_scope(body, scope, given)
        return sum(self.node(node, inner) for node in body.node), [inner.get(value.name) for value in body.output]

    def _branch(self, node: NodeProto, scope: Scope) -> int:
        """The branch that these shapes select, or else the costlier one."""
        branches = [helper.get_node_attr_value(node, name) for name in ("else_branch", "then_branch")]
        if (condition := _number(scope, node.input[0])) is not None:
            return _returned(node, scope, *self._run(branches[bool(condition)], scope, []))
        (one, ones), (other, others) = (self._run(body, scope, []) for body in branches)
        for name, left, right in zip(node.output, ones, others, strict=False):
            if left and right and left.dims is not None and left.dims == right.dims:
                scope[name] = known_type(left.type)
        return max(one, other)

    def _repeated(self, node: NodeProto, body: GraphProto, scope: Scope) -> int:
        starts = [known_type(scope[name].type) if name in scope else None for name in node.input]
        if node.op_type == "Loop":
            trips, states = _number(scope, node.input[0]), starts[2:]
            flops, results = self._run(body, scope, [None, None, *states])
            results = results[1:]
        else:
            count = attribute_of(node, "num_scan_inputs")
            states, axes = starts[:-count], attribute_of(node, "scan_input_axes", [0] * count)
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
            elif trips is not None and not any(attribute_of(node, "scan_output_axes", ())):
                scope[name] = known_shape(result.type.tensor_type.elem_type, (trips, *result.dims))
        self.gaps += trips is None and flops > 0
        return flops * (1 if trips is None else trips)


def _returned(node: NodeProto, scope: Scope, flops: int, results: Sequence[Known | None]) -> int:
    scope.update((name, known) for name, known in zip(node.output, results, strict=False) if known)
    return flops


def _body_of(function: FunctionProto, call: NodeProto) -> GraphProto:
    """With the call's attributes in place of the references to them."""
    inputs, outputs = ([ValueInfoProto(name=name) for name in names] for names in (function.input, function.output))
    body = helper.make_graph(function.node, function.name, inputs, outputs)
    bind_attributes(body, [*function.attribute_proto, *call.attribute])
    return body


def _number(scope: Scope, name: str) -> int | None:
    value = scope[name].value if name in scope else None
    return int(numpy_helper.to_array(value).item()) if value and math.prod(value.dims) == 1 else None


def _slice(known: Known | None, axis: int) -> tuple[int | None, Known | None]:
    """How many slices a Scan takes of a tensor, and what each is."""
    if not known or not known.dims:
        return None, None
    dims = list(known.dims)
    return dims.pop(axis), known_shape(known.type.tensor_type.elem_type, dims)
