"""Every tensor's dimensions as expressions over those of the inputs. Nodes that are alike are worked out once.

onnx-shape-inference 0.4 and onnxruntime's symbolic inference know nothing of a profile's bounds, which decide whether
a Slice clamps and whether a size stays in a piece's range. The first also loses the rank at a decoder's attention, the
second guesses at broadcasts, and each takes over a second for 10,000 nodes.
"""

from __future__ import annotations

import contextlib
import math
from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from buildprof.schema.shapes import Dims, Profile

from ..dataflow import Dataflow, shape_operands
from ..model import dims_of, is_symbol
from ..ops import DATA_DEPENDENT_OPS, STANDARD_DOMAINS, quantizes, settings_of
from ..walk import bodies_of, reads
from .polynomials import Polynomial, Size, Value, name_for
from .profiles import profile_points
from .propagation import Propagator, deciding_content, known_tensor
from .size_algebra import Algebra, as_size
from .size_facts import Fact, Step
from .size_rules import RULES
from .size_values import elements_of

Facts = MutableMapping[str, Fact | None]
_MOST_SIZES = 64  # in one tensor
_FAILURES = (ArithmeticError, LookupError, TypeError, ValueError)  # anything may be wrong with a node
# Their first output has the shape of their first input, which ONNX does not infer.
_KEEPING_SHAPE = (
    *("GroupNormalization", "MeanVarianceNormalization", "SimplifiedLayerNormalization", "SkipLayerNormalization"),
    *("SkipSimplifiedLayerNormalization", "RotaryEmbedding", "Gelu", "FastGelu", "BiasGelu", "QuickGelu"),
)


class Sampled(NamedTuple):
    elem_type: int
    shapes: tuple[Dims, ...]  # at min, opt and max of each profile


class _Draft(NamedTuple):
    """Of a node's output, with None for what is not known."""

    elem_type: int = 0
    dims: Sequence[Size | None] | None = None
    constant: TensorProto | None = None
    sizes: Sequence[Value] | None = None
    follows_data: bool = False  # so that no sample says anything of its unknown dimensions


class Proof:
    def __init__(
        self, flow: Dataflow, profiles: Sequence[Profile], sampled: Mapping[str, Sampled], *, in_step: bool = False
    ) -> None:
        """`sampled` gives a type and a rank where nothing else does, such as after a plugin."""
        self.algebra = Algebra(len(profiles), in_step=in_step)
        self._sampled, self._onnx = sampled, Propagator(flow.model.proto)
        self._pool: dict[Hashable, Fact] = {}
        self._answers: dict[Hashable, list[Fact | None]] = {}
        self.facts: Facts = {name: self._constant(tensor) for name, tensor in flow.model.constants.items()}
        self._left_to_data = 0  # nodes so far whose shapes may depend on values
        self._add_inputs(flow, profile_points(profiles))
        self._add_nodes(flow)

    def _add_nodes(self, flow: Dataflow) -> None:
        for node in flow.model.proto.graph.node:
            outputs = node.output[:]
            live = (name in flow.position or name in flow.shape_nodes for name in outputs)
            if any(live) and outputs[0] not in self.facts:
                self._add(node, outputs, self.facts)

    def dims(self, fact: Fact) -> list[Size]:
        sizes = (as_size(self.algebra.resolved(dim)) for dim in fact.dims)
        spans = ((it, *self.algebra.bounds(it)) for it in sizes)
        return [low if low == high else it for it, low, high in spans]

    def _add_inputs(self, flow: Dataflow, points: Sequence[Mapping[str, Dims]]) -> None:
        symbols: dict[Hashable, Size] = {}
        for value in flow.model.inputs:
            elem_type, stated = value.type.tensor_type.elem_type, dims_of(value)
            is_a_shape = value.name not in flow.data
            sizes = []
            for axis, samples in enumerate(zip(*(point[value.name] for point in points), strict=True)):
                label = stated[axis] if stated and not is_a_shape else None
                key = label if is_symbol(label) else (value.name, axis)
                name = key if isinstance(key, str) and key.isidentifier() else name_for(key)
                sizes.append(symbols.setdefault((key, samples), self.algebra.symbol(name, samples)))
            dims = ([len(sizes)] if stated else []) if is_a_shape else sizes
            self.facts[value.name] = self._fact(elem_type, dims, None, sizes if is_a_shape else None, False)

    def _constant(self, tensor: TensorProto) -> Fact:
        key = (tensor.data_type, tuple(tensor.dims[:]), deciding_content(tensor))
        if key not in self._pool:
            self._pool[key] = Fact(*key[:2], None if key[2] is None else known_tensor(tensor).value)
        return self._pool[key]

    def _fact(
        self, kind: int, dims: Sequence[Size], constant: TensorProto | None, sizes: Sequence[Value] | None, varies: bool
    ) -> Fact:
        """Tensors of which the same is known share one."""
        if sizes is not None and not any(isinstance(it, Polynomial) for it in sizes):
            array: Any = np.array(sizes).astype(helper.tensor_dtype_to_np_dtype(kind))
            constant = numpy_helper.from_array(array.reshape(dims))
        if constant is not None:
            return self._constant(constant)
        varies = varies or sizes is not None or any(isinstance(it, Polynomial) for it in dims)
        key = (kind, tuple(dims), None, None if sizes is None else tuple(sizes), varies)
        return self._pool.get(key) or self._pool.setdefault(key, Fact(*key))

    def _current(self, fact: Fact | None) -> Fact | None:
        if fact is None or not fact.polynomials:
            return fact
        sizes = fact.sizes and [self.algebra.resolved(it) for it in fact.sizes]
        return self._fact(fact.elem_type, self.dims(fact), None, sizes, True)

    def _add(self, node: NodeProto, outputs: list[str], facts: Facts) -> None:
        if bodies_of(node):
            drafts, before = [_Draft()] * len(outputs), self._left_to_data
            with contextlib.suppress(*_FAILURES):
                drafts = self._through_bodies(node, facts)
            if self._left_to_data > before:
                drafts = [it._replace(follows_data=True) for it in drafts]
            self._left_to_data += any(it.follows_data for it in drafts)
            facts.update(zip(outputs, self._completed(node, drafts, facts), strict=True))
            return
        operands = tuple(facts.get(name) if name else 0 for name in node.input[:])
        written = tuple(map(bool, outputs))
        question = (node.op_type, node.domain, settings_of(node), operands, written, self.algebra.always_runs)
        if (answer := self._answers.get(question)) is None:
            drafts = [_Draft()] * len(outputs) if None in operands else self._drafts(node, facts)
            answer = self._completed(node, drafts, facts)
            # Two unknown sizes are not the same for being unknown in the same way.
            if all(
                it.dims is not None and None not in it.dims for it, name in zip(drafts, outputs, strict=True) if name
            ):
                self._answers[question] = answer
            else:
                self._left_to_data += _reads_unknown_values(node, facts)
        facts.update(zip(outputs, answer, strict=True))

    def _drafts(self, node: NodeProto, facts: Facts) -> list[_Draft]:
        step = Step(node, [self._current(facts[name]) if name else None for name in node.input], self.algebra)
        scope = ChainMap({name: it.for_onnx for name, it in zip(node.input, step.inputs, strict=True) if it})
        self._onnx.step(node, scope)
        named: dict[Any, Size] = {size.name: size for it in step.inputs if it for size in it.polynomials}
        drafts = [_Draft()] * len(node.output)
        for at, known in enumerate(scope.get(name) for name in node.output):
            if known:
                stated = dims_of(ValueInfoProto(type=known.type))
                dims = None if stated is None else [it if isinstance(it, int) else named.get(it) for it in stated]
                drafts[at] = _Draft(known.type.tensor_type.elem_type, dims, known.value)
        with contextlib.suppress(*_FAILURES):
            if drafts[0].dims is None and (node.op_type in _KEEPING_SHAPE or quantizes(node)):
                drafts[0] = _Draft(
                    drafts[0].elem_type or (0 if quantizes(node) else step.input(0).elem_type), step.dims()
                )
            elif node.op_type == "MatMulNBits":
                drafts[0] = _Draft(step.input(0).elem_type, [*step.dims()[:-1], step.setting("N")])
            elif named and node.domain in STANDARD_DOMAINS and node.op_type in RULES:
                for at, shape in enumerate(RULES[node.op_type](step)[: len(drafts)]):
                    drafts[at] = drafts[at]._replace(dims=shape)
        for at, draft in enumerate(drafts if named and node.domain in STANDARD_DOMAINS else ()):
            numbers = [it for it in draft.dims or () if isinstance(it, int)]
            if draft.elem_type and numbers == draft.dims and math.prod(numbers) <= _MOST_SIZES:
                with contextlib.suppress(*_FAILURES):
                    drafts[at] = draft._replace(sizes=elements_of(step, at, draft.elem_type, numbers, self._onnx))
        return drafts

    def _completed(self, node: NodeProto, drafts: Sequence[_Draft], facts: Facts) -> list[Fact | None]:
        varies = any((fact := facts.get(name)) is None or fact.varies for name in reads(node))
        answer: list[Fact | None] = []
        for name, draft in zip(node.output, drafts, strict=True):
            sampled = self._sampled.get(name)
            ranks = {len(it) for it in sampled.shapes} if sampled else set()
            dims = [None] * min(ranks) if draft.dims is None and len(ranks) == 1 else draft.dims
            elem_type = draft.elem_type or (sampled.elem_type if sampled else 0)
            if not name or dims is None or not elem_type:
                answer.append(None)
                continue
            shapes = sampled.shapes if sampled and ranks == {len(dims)} and not draft.follows_data else ()
            sizes = [
                self._unknown(node, facts, name_for((name, axis)), {it[axis] for it in shapes}, varies)
                if dim is None
                else dim
                for axis, dim in enumerate(dims)
            ]
            answer.append(self._fact(elem_type, sizes, draft.constant, draft.sizes, varies))
        return answer

    def _unknown(self, node: NodeProto, facts: Facts, name: str, samples: set[int], varies: bool) -> Size:
        """Where no shape before a node varies, one sample is every case. An op that has no rule is taken to give more
        when it is given more, so that samples bound its output."""
        if len(samples) == 1 and not varies:
            return min(samples)
        inputs = [facts.get(it) for it in reads(node)]
        grows = (
            bool(samples)
            and not _reads_unknown_values(node, facts)
            and all(it and all(map(self.algebra.in_range, it.polynomials)) for it in map(self._current, inputs))
        )
        return self.algebra.unknown(name, min(1, *samples) if grows else 0, grows)

    def _through_bodies(self, node: NodeProto, facts: Facts) -> list[_Draft]:
        step = Step(node, [self._current(facts.get(name)) if name else None for name in node.input], self.algebra)
        if node.op_type == "If":
            branches = [step.setting("else_branch"), step.setting("then_branch")]
            chosen = (step.inputs[0] and step.inputs[0].elements) or [None]
            taken = [branches[chosen[0]]] if isinstance(chosen[0], int) else branches
            return list(map(_either, *(self._results(it, [], facts) for it in taken)))
        if node.op_type == "Loop":
            return list(self._loop(step, facts))
        if node.op_type == "Scan" and not step.setting("scan_input_axes") and not step.setting("scan_output_axes"):
            carried = len(step.inputs) - step.setting("num_scan_inputs")
            stacks = map(step.input, range(carried, len(step.inputs)))
            rows = [self._fact(it.elem_type, it.dims[1:], None, None, it.varies) for it in stacks]
            state = list(map(self._shape_alone, step.inputs[:carried]))
            results = self._results(step.setting("body"), [*state, *rows], facts)
            return list(_after_steps(state, results, step.dims(carried)[0]))
        return [_Draft()] * len(node.output)

    def _loop(self, step: Step, facts: Facts) -> Iterator[_Draft]:
        counter, true = Fact(TensorProto.INT64, ()), self._constant(numpy_helper.from_array(np.array(True)))
        state = list(map(self._shape_alone, step.inputs[2:]))
        condition, *results = self._results(step.setting("body"), [counter, true, *state], facts)
        to_the_end = not step.node.input[1] or all(it and it.elements == [1] for it in (step.inputs[1], condition))
        count = step.inputs[0].elements if to_the_end and step.inputs[0] else None
        for draft in _after_steps(state, results, self.algebra.most(count[0], 0) if count else None):
            yield draft._replace(follows_data=not count)

    def _shape_alone(self, fact: Fact | None) -> Fact | None:
        return fact and replace(fact, constant=None, sizes=None)

    def _results(self, body: GraphProto, inputs: Sequence[Fact | None], outer: Facts) -> list[Fact | None]:
        own: Facts = {tensor.name: self._constant(tensor) for tensor in body.initializer}
        own.update(zip((value.name for value in body.input), inputs, strict=True))
        facts = ChainMap(own, outer)
        with self.algebra.in_a_body():
            for node in body.node:
                self._add(node, node.output[:], facts)
        return [self._current(facts.get(value.name)) for value in body.output]


def _reads_unknown_values(node: NodeProto, facts: Facts) -> bool:
    """Whether its shape depends on any."""
    operands = map(facts.get, shape_operands(node))
    return node.op_type in DATA_DEPENDENT_OPS or not all(it and it.elements is not None for it in operands)


def _either(*branches: Fact | None) -> _Draft:
    known = [it for it in branches if it]
    if len(known) < len(branches):
        return _Draft(follows_data=len(branches) > 1)
    first = known[0]
    if len(known) == 1:
        return _Draft(first.elem_type, _outside(first.dims), first.constant, first.sizes)
    if len({len(it.dims) for it in known}) > 1:
        return _Draft(first.elem_type, follows_data=True)
    dims = [one if one == other else None for one, other in zip(*(it.dims for it in known), strict=True)]
    return _Draft(first.elem_type, dims, follows_data=True)


def _outside(dims: Sequence[Size]) -> list[Size | None]:
    """What is unknown in a body has no samples there, but may have outside it."""
    return [dim if isinstance(dim, int) or all(it.samples or it.grows for it in dim.symbols) else None for dim in dims]


def _after_steps(state: Sequence[Fact | None], results: Sequence[Fact | None], steps: Size | None) -> Iterator[_Draft]:
    """What holds of the first step holds of all, if it leaves the state's shapes as they were."""
    steady = all(old and new and old.dims == new.dims for old, new in zip(state, results, strict=False))
    for at, it in enumerate(results):
        stacked = [steps] if at >= len(state) else []
        dims = stacked + _outside(it.dims) if it and steady else None
        yield _Draft(it.elem_type if it else 0, dims)
