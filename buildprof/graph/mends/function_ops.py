"""An op that is newer than the builder, and that ONNX defines by other ops, is written out as those."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import onnx
from onnx import FunctionProto, NodeProto, TypeProto, helper

from ..walk import bodies_of
from .draft import CannotMend, Draft, Replacement


def mend(node: NodeProto, draft: Draft) -> Replacement:
    if node.domain or not onnx.defs.has(node.op_type, draft.opset):
        return None
    schema = onnx.defs.get_schema(node.op_type, draft.opset)
    definition = _definition(schema, node, draft)
    if not definition.node or any(it.op_type == "Loop" for it in definition.node):  # as Range's is, which helps none
        return None
    names: dict[str, str] = defaultdict(draft.fresh_name, {"": ""})
    names.update(zip(definition.input, [*node.input, *[""] * len(definition.input)], strict=False))
    given = {it.name: it for it in (*(it.default_value for it in schema.attributes.values()), *node.attribute)}

    def bind(inner: NodeProto) -> NodeProto:
        inner.input[:], inner.output[:] = [names[it] for it in inner.input], [names[it] for it in inner.output]
        inner.name = draft.fresh_name()
        for attribute in [it for it in inner.attribute if it.ref_attr_name]:
            if (value := given.get(attribute.ref_attr_name)) is None:
                inner.attribute.remove(attribute)
            else:
                name = attribute.name
                attribute.CopyFrom(value)
                attribute.name = name
        for body in bodies_of(inner):
            for each in (*body.input, *body.output, *body.value_info):
                each.name = names[each.name]
            for nested in body.node:
                bind(nested)
        return inner

    for inner in map(bind, definition.node):
        if inner.op_type.startswith("Reduce"):  # a parser wants its axes as a constant, and a definition computes them
            values = ((name, draft.value_if_known(name)) for name in inner.input[1:])
            inner.input[1:] = [name if value is None else draft.constant(value) for name, value in values]
        if inner.op_type == "CastLike" and (target := draft.type_of(inner.input[1])):  # which is new itself
            draft.add("Cast", inner.input[0], to=target, output=inner.output[0])
        else:
            draft.visit(inner)
    return [names[it] for it in definition.output]


def _definition(schema: Any, node: NodeProto, draft: Draft) -> FunctionProto:
    """For the model's opset. It has no nodes if there is none."""
    if versions := [it for it in schema.function_opset_versions if it <= draft.opset]:
        return FunctionProto.FromString(schema.get_function_with_opset_version(max(versions)))
    if not (versions := [it for it in schema.context_dependent_function_opset_versions if it <= draft.opset]):
        return FunctionProto()
    if not all(draft.type_of(name) for name in node.input if name):
        raise CannotMend("the type of its input is unknown")
    types = [_type_of(name, draft).SerializeToString() for name in node.input]
    data = schema.get_context_dependent_function_with_opset_version(max(versions), node.SerializeToString(), types)
    return FunctionProto.FromString(data)


def _type_of(name: str, draft: Draft) -> TypeProto:
    if fact := draft.known.facts.get(name):
        return fact.for_onnx.type
    return helper.make_tensor_type_proto(draft.type_of(name), None) if name else TypeProto()
