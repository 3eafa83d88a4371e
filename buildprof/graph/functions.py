"""A function's nodes in place of a call. ONNX defines many of its own ops as functions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto

from .walk import all_nodes, bodies_of


def definition_of(
    node: NodeProto, opset: int, types: Iterable[TypeProto], fresh_name: Callable[[], str]
) -> tuple[list[NodeProto], list[str]]:
    """The nodes by which ONNX defines a standard op, if it does, and the new names of their results.

    `types` are those of its inputs, and are read only if the definition depends on them.
    """
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    if versions := [it for it in schema.function_opset_versions if it <= opset]:
        data = schema.get_function_with_opset_version(max(versions))
    elif versions := [it for it in schema.context_dependent_function_opset_versions if it <= opset]:
        given = [it.SerializeToString() for it in types]
        data = schema.get_context_dependent_function_with_opset_version(max(versions), node.SerializeToString(), given)
    else:
        return [], []
    function = FunctionProto.FromString(data)
    bind_attributes(function, [*(it.default_value for it in schema.attributes.values()), *node.attribute])
    names: dict[str, str] = defaultdict(fresh_name, dict.fromkeys(["", *function.input], ""))
    names.update(zip(function.input, node.input, strict=False))
    for inner in all_nodes(function):
        inner.input[:], inner.output[:] = [names[it] for it in inner.input], [names[it] for it in inner.output]
        inner.name = fresh_name()
        for value in (it for body in bodies_of(inner) for it in (*body.input, *body.output, *body.value_info)):
            value.name = names[value.name]
    return list(function.node), [names[it] for it in function.output]


def bind_attributes(body: GraphProto | FunctionProto, given: Iterable[AttributeProto]) -> None:
    """Put a call's attributes in place of the references to them. Of two with one name, the later counts."""
    values = {it.name: it for it in given}
    for node in all_nodes(body):
        for attribute in [it for it in node.attribute if it.ref_attr_name]:
            if value := values.get(attribute.ref_attr_name):
                name = attribute.name
                attribute.CopyFrom(value)
                attribute.name = name
            else:
                node.attribute.remove(attribute)
