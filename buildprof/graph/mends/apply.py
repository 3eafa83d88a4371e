"""One walk through a graph and its bodies, which offers each node to the mends."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx.inliner
from onnx import GraphProto, NodeProto, helper

from buildprof.schema.shapes import Profile

from ..model import Model, copy_of
from ..shapes.tensor_table import drop_stale_shapes
from ..walk import all_graphs, all_nodes, bodies_of, name_uniquely, prune, rewire, writes
from .catalogue import KINDS, Kind
from .draft import CannotMend, Draft, Replacement
from .known_tensors import KnownTensors


@dataclass(frozen=True)
class Mended:
    model: Model
    replaced: dict[Kind, dict[str, str]]  # the user's nodes, each with its op
    declined: dict[str, str]  # those that are left though a mend is of their kind, each with the reason


def mended(
    model: Model, profiles: Sequence[Profile], refused: Collection[str], kinds: Sequence[Kind] = KINDS
) -> Mended:
    """`refused` are the ops that the builder has refused."""
    calls = {it.name: it.op_type for it in all_nodes(model.proto.graph) if it.op_type in refused}
    functions = {it.name for it in model.proto.functions}
    if not (KINDS[-1] in kinds and functions.intersection(refused)):
        return _GraphWalk(model, profiles, refused, kinds).run()
    proto = onnx.inliner.inline_local_functions(model.proto)
    name_uniquely(list(all_nodes(proto.graph)))
    result = _GraphWalk(model.with_proto(proto), profiles, refused, kinds).run()
    result.replaced.setdefault(KINDS[-1], {}).update((name, op) for name, op in calls.items() if op in functions)
    return result


class _GraphWalk:
    def __init__(
        self, model: Model, profiles: Sequence[Profile], refused: Collection[str], kinds: Sequence[Kind]
    ) -> None:
        self._model, self._refused = model, refused
        self._mends = {kind: importlib.import_module(f"{__package__}.{kind.name}").mend for kind in kinds}
        self._known = KnownTensors(model, profiles)
        self._draft = Draft(model, self._known, self._visit)
        self._users = {it.name for it in all_nodes(model.proto.graph)}
        self._nodes: list[NodeProto] = []  # of the graph or body that is being written
        self._at_work: list[tuple[Kind, NodeProto]] = []  # each mend that has begun, and the user's node for it
        self._made_by: dict[str, tuple[Kind, NodeProto]] = {}
        self._declined: dict[str, str] = {}

    def run(self) -> Mended:
        proto = copy_of(self._model.proto)
        self._rewrite(proto.graph)
        nodes, replaced = list(all_nodes(proto.graph)), dict[Kind, dict[str, str]]()
        for kind, source in (self._made_by[it.name] for it in nodes if it.name in self._made_by):
            replaced.setdefault(kind, {})[source.name] = source.op_type
        left = {self._source_of(it) for it in nodes}
        declined = {name: reason for name, reason in self._declined.items() if name in left}
        for graph in all_graphs(proto.graph):
            drop_stale_shapes(graph)
        origins = {it.name: self._model.origins.get(name := self._source_of(it), (name,)) for it in proto.graph.node}
        return Mended(self._model.with_proto(proto, origins), replaced, declined)

    def _source_of(self, node: NodeProto) -> str:
        return self._made_by[node.name][1].name if node.name in self._made_by else node.name

    def _rewrite(self, graph: GraphProto) -> None:
        draft, outer = self._draft, (self._nodes, self._draft.new_constants, self._draft.outputs)
        self._nodes, draft.new_constants, draft.outputs = [], [], {it.name for it in graph.output}
        for node in graph.node:
            self._visit(node)
        if self._made_by and not self._at_work and len(self._known.types.maps) == 1:
            self._restore_output_types(graph)
        prune(graph, self._nodes, [*graph.initializer, *draft.new_constants])
        self._nodes, draft.new_constants, draft.outputs = outer

    def _restore_output_types(self, graph: GraphProto) -> None:
        """A repair may have changed the type in which an output is computed."""
        for value in graph.output:
            stated, writer = value.type.tensor_type.elem_type, self._known.writers.get(value.name)
            if writer and stated and self._draft.type_of(value.name) not in (0, stated):
                inner = self._draft.fresh_name()
                for node in (node for it in self._nodes for node in _with_inner(it)):
                    rewire(node, {value.name: inner})
                self._nodes.append(helper.make_node("Cast", [inner], [value.name], inner, to=stated))
                self._made_by[inner] = self._made_by.get(writer.name) or next(iter(self._made_by.values()))

    def _visit(self, node: NodeProto) -> None:
        is_the_users = node.name in self._users
        source = node if is_the_users or not self._at_work else self._at_work[-1][1]
        for kind, mend in self._mends.items():
            is_of_its_kind = not kind.ops or node.op_type in kind.ops
            if not is_of_its_kind or (kind.only_if_refused and node.op_type not in self._refused):
                continue
            if kind.is_a_repair and not is_the_users and self._at_work and self._at_work[-1][0] is kind:
                continue  # it has just written this node
            self._at_work.append((kind, source))
            try:
                if self._replace(node, mend(node, self._draft)):
                    return
            except CannotMend as reason:
                self._declined[source.name] = str(reason)
            except (ArithmeticError, LookupError, TypeError, ValueError):  # anything may be wrong with a node
                self._declined[source.name] = "its attributes do not suit its inputs"
            finally:
                self._at_work.pop()
        for body in bodies_of(node):
            with self._known.inside(body):
                self._rewrite(body)
        self._keep(node)

    def _replace(self, node: NodeProto, results: Replacement) -> bool:
        if results is None:
            return False
        for name, result in [(name, results[at]) for at, name in enumerate(node.output) if name]:
            if name != result:
                self._draft.add("Identity", result, output=name)
        return bool(writes(node))

    def _keep(self, node: NodeProto) -> None:
        if self._at_work and node.name not in self._users:
            self._made_by[node.name] = self._at_work[-1]
        self._nodes.append(node)
        self._known.learn(node)


def _with_inner(node: NodeProto) -> list[NodeProto]:
    return [node, *(inner for body in bodies_of(node) for inner in all_nodes(body))]
