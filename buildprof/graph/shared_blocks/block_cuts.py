"""A model cut into a stem, its blocks, and a head."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from buildprof.schema.shapes import Profile

from ..dataflow import SHAPE_READERS, Dataflow, tensors_read_as_shapes
from ..fp16.conversion import types_in
from ..model import Model
from ..partition.cuts import CutPlanner, ranges_between
from ..scratch import TransformError
from ..shapes.tensor_table import TensorTable, table_without_running, without_stale_shapes
from ..structure.block_layout import Layout, layout_of
from .rejoined_slices import without_rejoined_slices
from .size_sources import with_tables_sized_by_inputs


@dataclass(frozen=True)
class BlockCuts:
    flow: Dataflow  # of the model with its nodes in the layout's order
    table: TensorTable
    spans: list[range]
    blocks: set[range]  # those of the spans that are repeated
    longest_run: list[range]  # its periods, which are all alike; one may hold blocks of several kinds


def cut_at_blocks(
    model: Model, profiles: tuple[Profile, ...], blocks_in_a_piece: int, measured: Callable[[], TensorTable]
) -> BlockCuts:
    """`measured` runs the model, as it was before any conversion to FP16. It is called only if inference fails."""
    flow, table = _flow_and_table(model, profiles, measured)
    layout = layout_of(without_rejoined_slices(flow))
    if (untied := with_tables_sized_by_inputs(layout.flow, table)) is not layout.flow:
        layout = max(layout, layout_of(untied), key=lambda it: it.nodes_in_whole_blocks)
    flow = flow.of(_reordered(layout))
    planner = CutPlanner(flow, table)
    blocks = layout.blocks(np.where(planner.allowed, planner.traffic, np.inf).tolist())
    pieces = blocks.pieces(blocks.stages(layout.repeats), blocks_in_a_piece)
    if len(pieces) < 2:
        raise TransformError("it has no run of repeated blocks that can be cut apart")
    cuts = {end for piece in pieces for end in (piece.start, piece.stop)}
    cuts.update(cut for shares in blocks.between(pieces) for cut in _cuts_between(shares, planner))
    longest = max(map(blocks.periods, layout.runs), key=lambda run: sum(map(len, run)), default=[])
    return BlockCuts(flow, table, ranges_between(cuts - {0, len(flow)}, len(flow)), set(pieces), longest)


def _cuts_between(shares: Sequence[range], planner: CutPlanner) -> Iterator[int]:
    """Blocks that have no twin are compiled side by side."""
    for before, after in itertools.pairwise(shares):
        start, stop = (it.start + len(it) // 2 for it in (before, after))
        if cut := planner.best_near(after.start, len(before) + len(after), start, stop):
            yield cut


def _flow_and_table(
    model: Model, profiles: tuple[Profile, ...], measured: Callable[[], TensorTable]
) -> tuple[Dataflow, TensorTable]:
    flow = Dataflow(model)
    candidates = frozenset(_shared_tensors_made_from_shapes(flow))
    widest = Dataflow(model, candidates) if candidates else flow
    with np.errstate(all="ignore"):  # what the model's own arithmetic makes of sample shapes is no news to the user
        table, complete = table_without_running(widest, profiles)
    if not complete:
        return flow, _after_conversion(measured(), model)
    # A mask or a rotary table is computed once. Every piece may have its own copy of a list of sizes or a constant.
    known = {name: table.tensors[name] for name in candidates if name in table.tensors}
    tables = frozenset(name for name, it in known.items() if len(it.dims) > 1 and it.in_range and not it.fixed)
    return widest if tables == candidates else Dataflow(model, tables), table


def _after_conversion(table: TensorTable, model: Model) -> TensorTable:
    """Converting changes types, and adds a Cast before or after a tensor that was there."""
    shapes = dict(table.tensors)
    for sides in ((node.input[0], node.output[0]) for node in model.nodes.values() if node.op_type == "Cast"):
        if known := next((shapes[name] for name in sides if name in shapes), None):
            shapes.update(dict.fromkeys(sides, known))
    if len(shapes) == len(table.tensors):
        return table
    inferred = types_in(without_stale_shapes(model).with_weights_as_inputs())
    tensors = {
        name: replace(it, elem_type=inferred[name].tensor_type.elem_type)
        for name, it in shapes.items()
        if name in inferred
    }
    return replace(table, tensors=tensors)


def _shared_tensors_made_from_shapes(flow: Dataflow) -> Iterator[str]:
    as_shapes, varying = tensors_read_as_shapes(flow.model), set[str]()
    for name, node in flow.shape_nodes.items():
        if node.op_type in SHAPE_READERS or not varying.isdisjoint(node.input):
            varying.add(name)
            if len(flow.model.index.readers(name)) > 1 and name not in as_shapes and node.op_type not in SHAPE_READERS:
                yield name


def _reordered(layout: Layout) -> Model:
    flow = layout.flow
    places = {flow.data_nodes[at].name: place for place, at in enumerate(layout.order)}
    return flow.model.with_parts(
        node=flow.model.index.running_order([places.get(name, -1) for name in flow.model.nodes])
    )
