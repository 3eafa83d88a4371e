"""The body of an If or a Loop as a model of its own, so that it can be probed like any other."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from ..walk import bodies_of, name_uniquely
from .subgraphs import Subgraph


def unwrapped_bodies(subgraph: Subgraph, node: NodeProto) -> Iterator[Subgraph]:
    """`subgraph`, which holds `node`, with each of that node's bodies in its place in turn. A Loop runs once."""
    if node.op_type not in ("If", "Loop"):
        return
    model, outer = subgraph.model, subgraph.model.proto.graph
    before = outer.node[: list(model.nodes).index(node.name)]
    for body in bodies_of(node):
        unwrapped = model.with_parts(
            node=[*before, *_first_iteration(node, body), *body.node],
            initializer=[*outer.initializer, *body.initializer],
            output=body.output[1:] if node.op_type == "Loop" else body.output,
        )
        name_uniquely(unwrapped.proto.graph.node)
        origins = {inner.name: (inner.name,) for inner in body.node} | dict(model.origins)
        yield Subgraph(replace(unwrapped, origins=origins), subgraph.profiles)


def _first_iteration(node: NodeProto, body: GraphProto) -> list[NodeProto]:
    if node.op_type != "Loop":
        return []
    step, condition, *carried = (value.name for value in body.input)
    return [
        helper.make_node("Constant", [], [step], value=numpy_helper.from_array(np.array(0, np.int64))),
        helper.make_node("Constant", [], [condition], value=numpy_helper.from_array(np.array(True))),
        *(helper.make_node("Identity", [start], [name]) for start, name in zip(node.input[2:], carried, strict=True)),
    ]
