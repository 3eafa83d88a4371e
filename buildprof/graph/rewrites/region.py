"""What a rewrite is given, and what it gives back."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from ..dataflow import Dataflow
from ..fp16.conversion import types_in
from ..index import GraphIndex
from ..io.weights import array_of
from ..model import Model, copy_of, unnamed
from ..ops import attribute_of, opset_of
from ..shapes.propagation import Propagator, Scope, known_shape, known_tensor
from ..shapes.tensor_table import Tensor, TensorTable
from ..walk import NEW_NAMES, all_graphs, all_nodes, live_nodes, prune, reads, writes


class Region:
    """Some data nodes, and what is known of the tensors around them. Unlike a Subgraph's, they stay in their model."""

    def __init__(self, flow: Dataflow, table: TensorTable, positions: Collection[int]) -> None:
        self.flow, self._table = flow, table
        self.positions = sorted(positions)
        self.nodes = [flow.data_nodes[at] for at in self.positions]
        self._folded: Scope = ChainMap()
        self._parts: dict[str, dict[str, range]] = {}
        self.opset = opset_of(flow.model.proto)

    def writer(self, name: str) -> NodeProto | None:
        return self.flow.data_nodes[self.flow.position[name]] if name in self.flow.position else None

    def any_writer(self, name: str) -> NodeProto | None:
        """A data or a shape node."""
        return self.writer(name) or self.flow.shape_nodes.get(name)

    @cached_property
    def live_nodes(self) -> list[tuple[NodeProto, list[str]]]:
        return live_nodes(self.flow.model.proto.graph.node, self.flow.outputs)

    @cached_property
    def inferred_types(self) -> dict[str, TypeProto]:
        """Of shape nodes' tensors and constants too, which `tensor` does not know."""
        return types_in(self.flow.model.with_weights_as_inputs())

    def tensor(self, name: str) -> Tensor | None:
        return self._table.tensors.get(name)

    def dims(self, name: str) -> list[int | None] | None:
        """None for a dimension that varies, or in place of the list if the shape is unknown."""
        tensor = self.tensor(name)
        return None if tensor is None else unnamed(tensor.dims)

    def parts_of(self, split: NodeProto) -> dict[str, range]:
        """Where each output of a Split lies along its axis. Empty unless all are of a fixed length."""
        if split.name not in self._parts:
            axis = attribute_of(split, "axis", 0)
            lengths = [size for dims in map(self.dims, split.output) if dims and (size := dims[axis]) is not None]
            spans = itertools.starmap(range, itertools.pairwise(itertools.accumulate(lengths, initial=0)))
            is_fixed = len(lengths) == len(split.output)
            self._parts[split.name] = dict(zip(split.output, spans, strict=True)) if is_fixed else {}
        return self._parts[split.name]

    def constant(self, name: str) -> NDArray[Any] | None:
        tensor = self.flow.model.constants.get(name)
        return None if tensor is None else array_of(tensor, self.flow.model.source)

    def folded(self, name: str) -> NDArray[Any] | None:
        """A constant, or a small tensor that is computed from constants and fixed shapes."""
        if (constant := self.constant(name)) is not None:
            return constant
        model, known, pending, seen = self.flow.model, self._folded, [name], {""}
        while pending:
            if (last := pending[-1]) in known:
                pending.pop()
            elif last in model.constants:
                known[last] = known_tensor(model.constants[last])
            elif (tensor := self.tensor(last)) and tensor.fixed:
                known[last] = known_shape(tensor.elem_type, tensor.shapes[0])
            elif last not in self.flow.shape_nodes:
                return None
            elif last in seen:
                Propagator(model.proto).step(self.flow.shape_nodes[last], known)
                if last not in known:
                    return None
            else:
                seen.add(last)
                pending.extend(reads(self.flow.shape_nodes[last]))
        return None if (value := known[name].value) is None else numpy_helper.to_array(value)

    def operand(self, node: NodeProto, slot: int, attribute: str, default: Any = None) -> Any:
        """A value that older opsets hold in an attribute and newer ones in an input. None if it is computed."""
        if slot < len(node.input) and node.input[slot]:
            array = self.constant(node.input[slot])
            return None if array is None else array.tolist()
        return attribute_of(node, attribute, default)


@dataclass
class Edit:
    """Nodes to take out, and new ones that write the same tensors."""

    region: Region
    removed: dict[str, NodeProto] = field(default_factory=dict)
    bypassed: dict[str, NodeProto] = field(default_factory=dict)  # left for other readers, if there are any
    added: list[NodeProto] = field(default_factory=list)
    constants: list[TensorProto] = field(default_factory=list)
    rolled_from: dict[str, list[str]] = field(default_factory=dict)  # a node of a new body -> its likes at each step
    outer: Edit | None = None  # of which this is an attempt

    def __post_init__(self) -> None:
        # Unique also among the names of other edits, and of the graph around a body.
        prefix = f"{NEW_NAMES}{self.region.flow.model.digest[:6]}"
        self._names = (f"{prefix}_{count}" for count in itertools.count())

    def fresh_name(self) -> str:
        return self.outer.fresh_name() if self.outer else next(self._names)

    @contextmanager
    def attempt(self) -> Iterator[Edit]:
        """An edit that becomes part of this one, unless it raises."""
        yield (attempt := Edit(self.region, outer=self))
        self.removed |= attempt.removed
        self.bypassed |= attempt.bypassed
        self.rolled_from |= attempt.rolled_from
        self.added += attempt.added
        self.constants += attempt.constants

    def has_removed(self, node: NodeProto) -> bool:
        return node.name in self.removed or (self.outer is not None and self.outer.has_removed(node))

    def remove(self, *nodes: NodeProto) -> None:
        self.removed.update((node.name, node) for node in nodes)

    def add(self, op_type: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or self.fresh_name()
        self.added.append(helper.make_node(op_type, inputs, [output], self.fresh_name(), **attributes))
        return output

    def constant(self, data: Any, dtype: Any = np.int64) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(data, dtype), self.fresh_name()))
        return self.constants[-1].name

    def along(self, op_type: str, x: str, axes: Sequence[int], output: str | None = None, **attributes: Any) -> str:
        """Squeeze, Unsqueeze or ReduceSum, whose axes became an input in opset 13."""
        if self.region.opset < 13:
            return self.add(op_type, x, output=output, axes=list(axes), **attributes)
        return self.add(op_type, x, self.constant(axes), output=output, **attributes)

    def applied_to(self, model: Model) -> Model:
        """`model` with this edit made, in whichever of its graphs the nodes are."""
        old_writer = {name: node.name for node in self.removed.values() for name in writes(node)}
        # A new node stands for, and where, the old one whose tensor it goes on to make.
        stands_for: dict[str, str] = {}
        for node in reversed(self.added):
            owner = next((old_writer[name] for name in node.output if name in old_writer), next(iter(self.removed)))
            stands_for[node.name] = owner
            old_writer.update((name, owner) for name in reads(node) if name not in old_writer)
        proto = copy_of(model.proto)
        graphs = all_graphs(proto.graph)
        self._change(next(it for it in graphs if any(node.name in self.removed for node in it.node)), stands_for)
        origins = {it.name: model.origins.get(stands_for.get(it.name, it.name), ()) for it in proto.graph.node}
        for node in all_nodes(proto.graph):
            if node.name not in origins and (users := model.user_names(self.rolled_from.get(node.name, [node.name]))):
                origins[node.name] = users
        return model.with_proto(proto, origins)

    def _change(self, graph: GraphProto, stands_for: dict[str, str]) -> None:
        """Whatever the edit leaves unused is taken out too."""
        rank = {node.name: index for index, node in enumerate(graph.node)}
        nodes = [*(node for node in graph.node if node.name not in self.removed), *self.added]
        ranks = [rank[stands_for.get(it.name, it.name)] for it in nodes]
        prune(graph, GraphIndex(nodes).running_order(ranks), [*graph.initializer, *self.constants])
