"""An op that is newer than the builder, and that ONNX defines by other ops, is written out as those."""

from __future__ import annotations

import onnx
from onnx import NodeProto, TypeProto, helper

from ..functions import definition_of
from .draft import CannotMend, Draft, Replacement


def mend(node: NodeProto, draft: Draft) -> Replacement:
    if node.domain or not onnx.defs.has(node.op_type, draft.opset):
        return None
    nodes, results = definition_of(node, draft.opset, (_type_of(it, draft) for it in node.input), draft.fresh_name)
    if not nodes or any(it.op_type == "Loop" for it in nodes):  # as Range's definition is, which helps none
        return None
    for inner in nodes:
        if inner.op_type.startswith("Reduce"):  # a parser wants its axes as a constant, and a definition computes them
            values = ((name, draft.value_if_known(name)) for name in inner.input[1:])
            inner.input[1:] = [name if value is None else draft.constant(value) for name, value in values]
        if inner.op_type == "CastLike" and (target := draft.type_of(inner.input[1])):  # which is new itself
            draft.add("Cast", inner.input[0], to=target, output=inner.output[0])
        else:
            draft.visit(inner)
    return results


def _type_of(name: str, draft: Draft) -> TypeProto:
    if name and not draft.type_of(name):
        raise CannotMend("the type of its input is unknown")
    if fact := draft.known.facts.get(name):
        return fact.for_onnx.type
    return helper.make_tensor_type_proto(draft.type_of(name), None) if name else TypeProto()
