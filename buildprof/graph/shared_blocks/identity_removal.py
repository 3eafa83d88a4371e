"""Removing nodes that only copy a tensor, which an exporter leaves in one block and not in the next."""

from __future__ import annotations

from onnx import NodeProto

from ..dataflow import Dataflow
from ..walk import bodies_of, reads, rewire


def without_copies(flow: Dataflow) -> Dataflow:
    captured = {name for node in flow.data_nodes if bodies_of(node) for name in reads(node)}
    names: dict[str, str] = {}
    outputs: dict[str, str] = {}  # a tensor -> the model's output whose name it takes
    for node in filter(is_a_copy, flow.data_nodes):
        source, target = names.get(node.input[0], node.input[0]), node.output[0]
        if captured & {source, target} or flow.also_data_nodes & {source, target}:
            continue
        if target not in flow.outputs:
            names[target] = source
        elif source in flow.position and source not in flow.outputs and source not in outputs:
            names[target], outputs[source] = source, target
    if not names:
        return flow
    model = flow.model.with_parts(node=[it for it in flow.model.proto.graph.node if names.keys().isdisjoint(it.output)])
    renamed = outputs | {copy: outputs.get(source, source) for copy, source in names.items()}
    for node in model.proto.graph.node:
        rewire(node, renamed)
    return flow.of(model)


def is_a_copy(node: NodeProto) -> bool:
    return node.op_type in ("Identity", "Concat") and len(node.input) == 1
