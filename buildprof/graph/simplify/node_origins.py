"""Which of the user's nodes each node of a simplified graph stands for.

Simplifiers keep no such record, but they keep most tensor names, and those anchor the two graphs to each other.
"""

from __future__ import annotations

from collections import defaultdict

from onnx import ModelProto, NodeProto, TensorProto

from ..dataflow import Dataflow
from ..index import GraphIndex
from ..model import Model, copy_named
from ..ops import constant_value, settings_of
from ..walk import name_uniquely, reads, refill, writes


def traced(before: Model, after: ModelProto) -> Model:
    """`after` as a model whose nodes know their origins, and stand in the user's order again."""
    graph = after.graph
    name_uniquely(graph.node)
    sources = _sources(before, list(graph.node))
    rank = {name: index for index, name in enumerate(before.nodes)}
    ranks = [rank[sources[node.name][0]] if sources[node.name] else -1 for node in graph.node]
    refill(graph.node, GraphIndex(graph.node).running_order(ranks))
    return before.with_proto(after, {name: before.user_names(found) for name, found in sources.items()})


def _sources(before: Model, nodes: list[NodeProto]) -> dict[str, list[str]]:
    writers = before.index.writers
    sources = {node.name: _anchors(node, before) for node in nodes}
    claimed = {name for names in sources.values() for name in names}

    # Common subexpressions: a node that vanished lives on in its twin.
    twins = _twins(before)
    for names in sources.values():
        names.extend([twin for name in names for twin in twins[name] if twin not in claimed])
    claimed.update(name for names in sources.values() for name in names)

    # Fusions: the data nodes that vanished just upstream of a survivor were merged into it.
    data_nodes = {node.name for node in Dataflow(before).data_nodes}
    surviving = {name for node in nodes for name in reads(node)}
    for names in sources.values():
        for name in names:  # grows as it is walked
            for tensor in reads(before.nodes[name]):
                upstream = writers[tensor].name if tensor in writers and tensor not in surviving else None
                if upstream in data_nodes and upstream not in claimed:
                    claimed.add(upstream)
                    names.append(upstream)

    # A node that a simplifier made up belongs with the nodes that it feeds.
    readers: dict[str, list[str]] = defaultdict(list)
    for node in reversed(nodes):
        if not sources[node.name]:
            fed = (reader for tensor in writes(node) for reader in readers[tensor])
            sources[node.name] = list(dict.fromkeys(name for reader in fed for name in sources[reader]))
        for tensor in reads(node):
            readers[tensor].append(node.name)
    return sources


def _anchors(node: NodeProto, before: Model) -> list[str]:
    writers = before.index.writers
    names = [writers[tensor].name for tensor in writes(node) if tensor in writers]
    namesake = before.nodes.get(node.name)
    tensors = {*node.input, *node.output}
    if namesake and namesake.op_type == node.op_type and not tensors.isdisjoint((*namesake.input, *namesake.output)):
        names.insert(0, node.name)
    return list(dict.fromkeys(names))


def _twins(model: Model) -> dict[str, list[str]]:
    """Each node's group of nodes that compute the same thing from the same values."""

    def content(tensor: TensorProto) -> int:
        return hash(copy_named(tensor, "").SerializeToString())

    number: dict[str, object] = {tensor.name: content(tensor) for tensor in model.proto.graph.initializer}
    groups: dict[int, list[str]] = defaultdict(list)
    twins = {}
    for node in model.nodes.values():
        if value := constant_value(node):
            key = number[node.output[0]] = content(value)
        else:
            key = hash((node.op_type, settings_of(node), tuple(number.get(name, name) for name in node.input)))
            number.update((name, (key, index)) for index, name in enumerate(writes(node)))
        twins[node.name] = groups[key] if node.op_type != "Constant" else []
        twins[node.name].append(node.name)
    return twins
