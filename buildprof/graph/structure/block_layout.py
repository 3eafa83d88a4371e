"""A model's runs of repeated blocks, known from its graph alone, and an order of its nodes that keeps each together."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from onnx import NodeProto, TensorProto

from ..dataflow import Dataflow
from ..model import Model, tensor_bytes
from ..ops import PRODUCT_PREFIXES, constant_value, settings_of
from ..shared_blocks.identity_removal import without_copies
from ..shared_blocks.size_sources import with_inputs_measured_before_casts
from ..walk import post_order
from .branches import depths
from .recurrences import carried_at_each_node
from .repeats import Repeat, find_repeats
from .single_blocks import FEWEST_BLOCKS, FEWEST_NODES_IN_A_BLOCK, Blocks

_LONGEST_SIDE_OUTPUT = 4  # nodes, such as the Cast and the Identity that hand a block's new keys out


@dataclass(frozen=True)
class Layout:
    flow: Dataflow
    order: list[int]  # of the flow's data nodes
    kinds: list[int]  # by place in `order`; equal where nodes are alike
    repeats: list[Repeat]  # of places in `order`, each of two periods or more

    @property
    def runs(self) -> list[Repeat]:
        return [it for it in self.repeats if it.count >= FEWEST_BLOCKS]

    def nodes_in_runs(self) -> Iterator[NodeProto]:
        return (self.flow.data_nodes[at] for run in self.runs for at in self.order[run.start : run.stop])

    @property
    def longest(self) -> Repeat | None:
        return max(self.runs, key=lambda run: run.stop - run.start, default=None)

    @property
    def share_repeated(self) -> float:
        """Of the nodes: those that need no compiling if one block of each kind is compiled."""
        blocks = [tuple(self.kinds[it.start : it.stop]) for stage in self._stages for it in stage]
        # Sizes often make a whole block of a run's unfinished period.
        unfinished = sum((run.stop - run.start) % run.period for run in self.runs)
        saved = min(sum(map(len, blocks)) + unfinished, len(self.order)) - sum(map(len, set(blocks)))
        return saved / max(1, len(self.order))

    def pieces(self, blocks_in_a_piece: int) -> int:
        """The most that sharing makes. Sizes may move the cuts, and bring to light blocks that lie between stages."""
        pieces = self._blocks.pieces(self._stages, blocks_in_a_piece)
        return len(pieces) + self._blocks.room_between(pieces) + len(self._stages) + 1

    @property
    def compiles(self) -> int:
        """About how many sharing needs: one for each kind of block, and one for each stretch between blocks."""
        pieces = self._blocks.pieces(self._stages, 1)
        kinds = {
            (number, tuple(self.kinds[it.start : it.stop])) for number, stage in enumerate(self._stages) for it in stage
        }
        return len(kinds) + sum(map(len, self._blocks.between(pieces)))

    def blocks(self, traffic: Sequence[float]) -> Blocks:
        nodes = enumerate(self.flow.data_nodes[at] for at in self.order)
        products = {
            place: _weight_sizes(it, self.flow) for place, it in nodes if it.op_type.startswith(PRODUCT_PREFIXES)
        }
        return Blocks(self.kinds, products, traffic)

    @cached_property
    def _blocks(self) -> Blocks:
        """As far as the graph shows them, without its sizes."""
        return self.blocks(carried_at_each_node(self.order, self.flow))

    @cached_property
    def _stages(self) -> list[list[range]]:
        return self._blocks.stages(self.repeats) if self.repeats else []

    @property
    def nodes_in_whole_blocks(self) -> int:
        return sum(run.count * run.period for run in self.runs)

    def node_names(self, run: Repeat) -> list[str]:
        """They hold in the flow that was laid out too, where positions may differ."""
        return [self.flow.data_nodes[at].name for at in self.order[run.start : run.stop]]

    def weight_bytes_of_a_block(self, run: Repeat) -> int:
        names = {name for at in self.order[run.start : run.start + run.period] for name in self.flow.reads[at]}
        return sum(tensor_bytes(it) for name in names if (it := weight_behind(self.flow, name)) is not None)


def layout_of(flow: Dataflow) -> Layout:
    flow = with_inputs_measured_before_casts(without_copies(flow))
    sources = [
        [*read, *sorted(flow.position[flow.shapes_taken[shape]] for shape in shapes)]
        for read, shapes in zip(flow.sources, flow.shape_reads, strict=True)
    ]
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(_kind(node, flow), len(numbers)) for node in flow.data_nodes]
    layout = _tidied(_laid_out(flow, _depth_first(sources, ()), kinds), sources, kinds)
    if any(_streams(run, layout) > 1 for run in layout.repeats):  # depth first, one stream runs ahead of the other
        # A converter puts a Cast after its operand, which may be in the block before its reader's.
        as_written = (at for at, node in enumerate(flow.data_nodes) if node.op_type != "Cast")
        exported = _tidied(_laid_out(flow, _depth_first(sources, as_written), kinds), sources, kinds)
        return max(layout, exported, key=lambda it: it.nodes_in_whole_blocks)
    return layout


def _streams(run: Repeat, layout: Layout) -> int:
    """The fewest tensors that one block can hand to the next."""
    carried = carried_at_each_node(layout.order[run.start : min(run.stop, run.start + 3 * run.period)], layout.flow)
    return min(carried[run.period // 2 : run.period // 2 + run.period])


def _tidied(layout: Layout, sources: Sequence[Sequence[int]], kinds: Sequence[int]) -> Layout:
    """With each run's first block in the order of the others, after all that they share."""
    first, claimed = list[int](), set[int]()
    for run in reversed(layout.repeats):  # a mask that only later blocks use parts a run in two
        if layout.order[(run.start + run.stop) // 2] not in claimed:
            before, blocks = _leading_into(run, layout, sources, kinds)
            first[:0] = [*before, *(at for at in blocks if at not in claimed)]
            claimed.update(blocks)
    return _laid_out(layout.flow, _depth_first(sources, first), kinds) if first else layout


def constant_behind(model: Model, writers: Mapping[str, NodeProto], name: str) -> TensorProto | None:
    """An exporter that finds two weights equal keeps one, and makes the other an Identity of it."""
    while name not in model.constants and name in writers and writers[name].op_type == "Identity":
        name = writers[name].input[0]
    if name not in model.constants and (node := writers.get(name)):
        return constant_value(node)
    return model.constants.get(name)


def weight_behind(flow: Dataflow, name: str) -> TensorProto | None:
    """Also through the Transpose, Cast or DequantizeLinear that prepares it."""
    while name not in flow.model.constants and name in flow.shape_nodes and flow.shape_nodes[name].input:
        name = flow.shape_nodes[name].input[0]
    return flow.model.constants.get(name)


def _kind(node: NodeProto, flow: Dataflow) -> Hashable:
    """The sizes of its weights tell one stage's blocks from the next stage's."""
    constants = (constant_behind(flow.model, flow.shape_nodes, name) for name in node.input[:])
    operands = tuple(tuple(it.dims[:]) if it is not None and len(it.dims) > 1 else None for it in constants)
    return node.op_type, settings_of(node), operands


def _weight_sizes(product: NodeProto, flow: Dataflow) -> Hashable:
    constants = (weight_behind(flow, name) for name in product.input[:2])
    return tuple(tuple(it.dims[:]) for it in constants if it is not None)


def _laid_out(flow: Dataflow, order: list[int], kinds: Sequence[int]) -> Layout:
    def is_a_run_of_blocks(run: Repeat) -> bool:
        block = order[run.start : run.start + run.period]
        written = {name for at in block for name in flow.data_nodes[at].output}
        following = order[run.start + run.period : run.start + 2 * run.period]
        return (
            run.period >= FEWEST_NODES_IN_A_BLOCK
            and any(flow.data_nodes[at].op_type.startswith(PRODUCT_PREFIXES) for at in block)
            and any(not written.isdisjoint(flow.reads[at]) for at in following)
        )

    in_order = [kinds[at] for at in order]
    return Layout(flow, order, in_order, list(filter(is_a_run_of_blocks, find_repeats(in_order))))


def _leading_into(
    run: Repeat, layout: Layout, sources: Sequence[Sequence[int]], kinds: Sequence[Hashable]
) -> tuple[list[int], list[int]]:
    """What a run needs from before it, and its blocks, the first of which are found by following operands back.

    Until then those are mingled with the stem, and with the masks and tables that they are first to need.
    """
    if run.count > 2:  # its first node may be a mask that happens to be of the right kind
        run = replace(run, start=run.start + run.period)
    flow, place_of = layout.flow, {at: place for place, at in enumerate(layout.order)}
    places = {layout.order[place]: place for place in range(run.start, run.stop)}
    nodes = {place: at for at, place in places.items()}
    before = {source for at in places for source in sources[at]}

    def operands(at: int) -> list[int]:
        """In place, so that a tensor that only one block computes shifts no other. Then what is only measured."""
        measured = (flow.shapes_taken[shape] for shape in flow.shape_reads[at])
        unread = {flow.position[name] for name in measured if not flow.readers[name]}
        return [*(flow.position.get(name, -1) for name in flow.reads[at]), *sorted(unread, key=place_of.__getitem__)]

    for place in itertools.count(run.start + run.period - 1, -1):
        if place < run.start and place + run.period not in nodes:  # the later block is not whole, so it is the first
            break
        if place not in nodes:
            continue
        before.update(sources[nodes[place]])
        for source, other in zip(operands(nodes[place]), operands(nodes[place + run.period]), strict=False):
            is_free = source >= 0 and source not in places and place_of[source] < run.start
            if is_free and other in places and kinds[source] == kinds[other]:
                places[source] = places[other] - run.period
                nodes.setdefault(places[source], source)
    earlier = (at for at in before - places.keys() if place_of[at] < run.start)
    return sorted(earlier, key=place_of.__getitem__), sorted(places, key=places.__getitem__)


def _depth_first(sources: Sequence[Sequence[int]], first: Iterable[int]) -> list[int]:
    """The longest way first, so that each side branch comes just before the node that needs it."""
    depth = depths(sources)
    read = {source for own in sources for source in own}
    ends = sorted((at for at in range(len(sources)) if at not in read), key=lambda at: -depth[at])
    places: dict[int, tuple[int, int]] = {}

    def unplaced(positions: Iterable[int]) -> list[int]:
        return sorted((at for at in positions if at not in places), key=lambda at: -depth[at])

    for root in (*first, *ends):
        cone = list(post_order(unplaced([root]), lambda at: unplaced(sources[at])))
        before = [places[it][0] for at in cone for it in sources[at] if it in places]
        is_side_output = root not in read and root != ends[0] and before and len(cone) <= _LONGEST_SIDE_OUTPUT
        for at in cone:
            places[at] = (max(before) if is_side_output else len(places), len(places))
    return sorted(places, key=places.__getitem__)
