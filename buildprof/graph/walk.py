"""Walking a graph, with the bodies of If, Loop and Scan taken into account."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto

T = TypeVar("T")
NEW_NAMES = "buildprof_"  # how the names of the nodes and tensors that are added to a model begin
_GRAPH_ATTRIBUTES = (AttributeProto.GRAPH, AttributeProto.GRAPHS)
_OPS_WITH_BODIES = frozenset(("If", "Loop", "Scan", "SequenceMap"))


def bodies_of(node: NodeProto) -> list[GraphProto]:
    if node.op_type not in _OPS_WITH_BODIES and not node.domain:  # looking through attributes is slow
        return []
    return [
        graph
        for attribute in node.attribute
        if attribute.type in _GRAPH_ATTRIBUTES
        for graph in (attribute.graphs or [attribute.g])
    ]


def all_nodes(graph: GraphProto | FunctionProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for body in bodies_of(node):
            yield from all_nodes(body)


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    yield from (body for node in all_nodes(graph) for body in bodies_of(node))


def all_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute[:] if attribute.type == AttributeProto.TENSOR)
        for body in bodies_of(node):
            yield from all_tensors(body)


def given_names(graph: GraphProto) -> set[str]:
    """The tensors that exist before any node has run."""
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    return {value.name for value in graph.input} | {tensor.name for tensor in (*graph.initializer, *sparse)}


def own_names(graph: GraphProto) -> set[str]:
    """Of all its tensors but those that it captures."""
    return given_names(graph).union(*(node.output for node in graph.node)) - {""}


def reads(node: NodeProto) -> list[str]:
    """Every tensor that a node needs: its inputs, and what its bodies capture."""
    names = list(filter(None, node.input[:]))  # protobuf gives a slice far faster than it iterates
    for body in bodies_of(node):
        local = own_names(body)
        wanted = [*(name for inner in body.node for name in reads(inner)), *(value.name for value in body.output)]
        names.extend(name for name in wanted if name not in local)
    return names


def writes(node: NodeProto) -> list[str]:
    return list(filter(None, node.output[:]))


def live_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[tuple[NodeProto, list[str]]]:
    """Those of `nodes`, which are in running order, that `outputs` need, each with what it reads."""
    wanted, live = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            live.append((node, reads(node)))
            wanted.update(live[-1][1])
    return live[::-1]


def post_order(starts: Sequence[T], neighbours: Callable[[T], Sequence[T]]) -> Iterator[T]:
    """Depth first, each after its neighbours. Graphs are too deep for recursion."""
    seen, stack = set[T](), [(it, False) for it in reversed(starts)]
    while stack:
        item, neighbours_done = stack.pop()
        if neighbours_done:
            yield item
        elif item not in seen:
            seen.add(item)
            stack.append((item, True))
            stack.extend((it, False) for it in reversed(neighbours(item)))


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """`starts` are among them."""
    return set(post_order(list(starts), lambda it: list(neighbours(it))))


def refill(field: Any, values: Iterable[Any]) -> None:
    """Protobuf cannot assign to a list of messages. `values` may come from that list."""
    kept = list(values)
    del field[:]
    field.extend(kept)


def prune(graph: GraphProto, nodes: Sequence[NodeProto], constants: Iterable[TensorProto]) -> None:
    """Give `graph` those of `nodes` and `constants` that its outputs need, in place of its own."""
    outputs = [value.name for value in graph.output]
    live = live_nodes(nodes, outputs)
    wanted = set(outputs).union(*(needs for _, needs in live))
    refill(graph.initializer, (tensor for tensor in constants if tensor.name in wanted))
    refill(graph.node, (node for node, _ in live))


def rewire(node: NodeProto, names: Mapping[str, str]) -> None:
    """Rename its inputs and outputs."""
    node.input[:] = [names.get(name, name) for name in node.input[:]]
    node.output[:] = [names.get(name, name) for name in node.output[:]]


def rename_tensors(graph: GraphProto, names: Mapping[str, str]) -> None:
    """In its bodies too."""
    for each in all_graphs(graph):
        for value in (*each.input, *each.output, *each.value_info):
            value.name = names.get(value.name, value.name)
        for tensor in each.initializer:
            tensor.name = names.get(tensor.name, tensor.name)
        for node in each.node:
            rewire(node, names)


def name_uniquely(nodes: Sequence[NodeProto]) -> None:
    """Name unnamed nodes as TensorRT's parser does, and number the repeats of a name."""
    taken, seen = {node.name for node in nodes}, defaultdict[str, int](int)
    for node in nodes:
        stem = node.name or f"node_of_{next(iter(writes(node)), node.op_type)}"
        seen[stem] += 1
        if node.name and seen[stem] == 1:
            continue
        while (name := stem if seen[stem] == 1 else f"{stem}#{seen[stem]}") in taken:
            seen[stem] += 1
        taken.add(name)
        node.name = name
