"""Every tensor's shapes at several points, without running the model. Nodes that are alike are inferred once."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence

from onnx import NodeProto, TensorProto

from buildprof.schema.shapes import Dims

from ..dataflow import shape_inputs
from ..model import Model
from ..ops import settings_of
from ..walk import bodies_of
from .propagation import Known, Propagator, deciding_content, known_input, known_tensor

Facts = tuple[Known | None, ...]  # of one tensor, at each point


def shapes_at(model: Model, points: Sequence[Mapping[str, Dims]]) -> dict[str, Facts]:
    """Tensors with the same facts share one object. What a plugin, an If or a Loop gives stays unknown."""
    pool, propagator = _Pool(len(points)), Propagator(model.proto)
    facts = {name: pool.of_constant(tensor) for name, tensor in model.constants.items()}
    as_values = shape_inputs(model)
    for value in model.inputs:
        facts[value.name] = pool.shared(
            tuple(known_input(value, it[value.name], value.name in as_values) for it in points)
        )
    answers: dict[Hashable, list[Facts]] = {}
    for node in model.proto.graph.node:
        outputs = node.output[:]
        if (node.op_type == "Constant" and outputs[0] in facts) or bodies_of(node):
            continue
        operands = tuple(id(facts.get(name)) if name else 0 for name in node.input[:])
        question = (node.op_type, node.domain, settings_of(node), operands, tuple(map(bool, outputs)))
        if question not in answers:
            answers[question] = list(map(pool.shared, _step(propagator, node, facts, len(points))))
        facts.update(zip(outputs, answers[question], strict=True))
    return facts


def _step(propagator: Propagator, node: NodeProto, facts: Mapping[str, Facts], points: int) -> list[Facts]:
    scopes = [
        ChainMap({name: known for name in node.input if name and name in facts and (known := facts[name][at])})
        for at in range(points)
    ]
    for scope in scopes:
        propagator.step(node, scope)
    return [tuple(scope.get(name) for scope in scopes) for name in node.output]


class _Pool:
    def __init__(self, points: int) -> None:
        self._points = points
        self._facts: dict[Hashable, Facts] = {}

    def shared(self, facts: Facts) -> Facts:
        content = tuple(it and (it.type.SerializeToString(), it.value and _content(it.value)) for it in facts)
        return self._facts.setdefault(content, facts)

    def of_constant(self, tensor: TensorProto) -> Facts:
        key = (tensor.data_type, tuple(tensor.dims[:]), deciding_content(tensor))
        if key not in self._facts:
            known = known_tensor(tensor)
            self._facts[key] = self.shared((known if key[2] else known._replace(value=None),) * self._points)
        return self._facts[key]


def _content(tensor: TensorProto) -> bytes:
    return tensor.raw_data or tensor.SerializeToString()
