"""Which nodes do a model's real work, and which only compute constants and shapes.

A *data* node depends on the values of the model's inputs. Cuts fall between data nodes.
A *shape* node depends only on constants and on shapes, so any piece that needs it can have its own copy.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from onnx import NodeProto

from .model import Model, static_dims
from .ops import DATA_DEPENDENT_OPS, INDEX_TYPES, SHAPE_SLOTS, op_counts
from .walk import bodies_of, live_nodes, reachable, reads, writes

SHAPE_READERS = ("Shape", "Size")
RANDOM_OPS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")


def shape_operands(node: NodeProto) -> list[str]:
    slots = SHAPE_SLOTS.get(node.op_type, ())
    return [node.input[slot] for slot in slots if slot < len(node.input) and node.input[slot]]


def tensors_read_as_shapes(model: Model) -> set[str]:
    """Tensors whose values reach a shape operand. TensorRT calls them shape tensors."""
    found: set[str] = set()
    for node in reversed(model.proto.graph.node):
        found.update(shape_operands(node))
        if node.op_type not in SHAPE_READERS and not found.isdisjoint(node.output):
            found.update(reads(node))
    return found


def shape_inputs(model: Model) -> set[str]:
    """The model's inputs that are shapes themselves: a profile gives their values."""
    small = {
        value.name
        for value in model.inputs
        if value.type.tensor_type.elem_type in INDEX_TYPES
        and (dims := static_dims(value)) is not None
        and len(dims) <= 1
    }
    return small & tensors_read_as_shapes(model) if small else set()


class Dataflow:
    def __init__(self, model: Model, also_data_nodes: frozenset[str] = frozenset()) -> None:
        """The nodes that write `also_data_nodes` count as data ones, so that only one piece computes them."""
        self.model, self.also_data_nodes = model, also_data_nodes
        self.outputs = [value.name for value in model.outputs]
        self.data_nodes: list[NodeProto] = []
        self.position: dict[str, int] = {}  # tensor -> the data node that writes it
        self.shape_nodes: dict[str, NodeProto] = {}  # tensor -> the shape node that writes it
        self.reads: list[list[str]] = []  # by position
        # Tensor -> the last position that needs it, for data tensors and for the shapes taken of them.
        self.last_read: dict[str, int] = {}
        self.shapes_taken: dict[str, str] = {}  # a Shape node's output -> the data tensor that it measures
        self.shape_reads: list[frozenset[str]] = []  # by position: the keys of `shapes_taken` that it needs
        self.readers: dict[str, list[int]] = defaultdict(list)

        data = self.data = {value.name for value in model.inputs} - shape_inputs(model)
        shapes_behind: dict[str, frozenset[str]] = {}
        kept = also_data_nodes.union(self.outputs)
        for node, needs in live_nodes(model.proto.graph.node, self.outputs):
            behind = frozenset[str]().union(*(shapes_behind[name] for name in needs if name in shapes_behind))
            takes_shape = node.op_type in SHAPE_READERS
            computes = (not takes_shape and not data.isdisjoint(needs)) or node.op_type in RANDOM_OPS or bodies_of(node)
            if computes or not kept.isdisjoint(node.output):
                self._add_data_node(node, needs, behind)
                data.update(writes(node))
                continue
            if takes_shape and needs[0] in self.position:
                self.shapes_taken[node.output[0]] = needs[0]
                behind = frozenset(node.output)
            for name in writes(node):
                self.shape_nodes[name] = node
                if behind:
                    shapes_behind[name] = behind

    def _add_data_node(self, node: NodeProto, needs: list[str], shapes: frozenset[str]) -> None:
        here = len(self.data_nodes)
        self.data_nodes.append(node)
        self.reads.append(needs)
        self.shape_reads.append(shapes)
        for name in needs:
            self.readers[name].append(here)
        self.last_read.update(dict.fromkeys([*(name for name in needs if name in self.position), *shapes], here))
        self.position.update(dict.fromkeys(writes(node), here))

    def __len__(self) -> int:
        return len(self.data_nodes)

    def of(self, changed: Model) -> Dataflow:
        return Dataflow(changed, self.also_data_nodes)

    @cached_property
    def sources(self) -> list[list[int]]:
        """By position: the data nodes whose tensors it reads."""
        return [[self.position[name] for name in names if name in self.position] for names in self.reads]

    def shape_nodes_behind(self, names: Iterable[str]) -> dict[str, NodeProto]:
        """By their names."""
        tensors = reachable(names, lambda it: self.shape_nodes[it].input if it in self.shape_nodes else ())
        return {node.name: node for node in map(self.shape_nodes.get, tensors) if node}

    def with_shape_nodes(self, positions: Sequence[int]) -> int:
        """The number of these data nodes, and of the shape ones other than constants that they need."""
        behind = self.shape_nodes_behind(name for at in positions for name in self.reads[at])
        return len(positions) + op_counts(behind.values()).total()

    def crossing(self, cut: int) -> list[str]:
        """The tensors that are written before a cut and read after it."""
        return [name for name, last in self.last_read.items() if self.position.get(name, cut) < cut <= last]

    def data_dependent(self, known_shape: set[str]) -> set[str]:
        """Tensors whose shapes depend on data, so that no sample run can bound them."""
        found: set[str] = set()
        for node in self.model.proto.graph.node:
            from_data = any(name in self.position or name in found for name in shape_operands(node))
            has_scan_outputs = node.op_type == "Loop" and len(node.output) > len(node.input) - 2
            if from_data or has_scan_outputs or node.op_type in DATA_DEPENDENT_OPS or not found.isdisjoint(reads(node)):
                # The shape of a Shape is known, but its values are not, and they go on to decide other shapes.
                found.update(
                    name
                    for name in writes(node)
                    if name not in known_shape or (name in self.shape_nodes and not found.isdisjoint(reads(node)))
                )
        return found
