"""Two pieces, cut where a size is computed from the data, as a speech model computes its number of frames."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from buildprof.schema.shapes import ShapeRange
from buildprof.trt_worker.run import load_arrays
from buildprof.util.subprocess_call import SubprocessFailed

from ..dataflow import Dataflow, shape_operands
from ..io.load import with_weights_of
from ..model import copy_of
from ..ops import WHOLE_NUMBERS
from ..reference.check_inputs import saved_inputs
from ..reference.check_points import check_points
from ..reference.onnxruntime_run import Arrays, evaluate
from ..reference.sample_inputs import sample_inputs
from ..scratch import TransformError
from ..shapes.tensor_table import TensorTable, table_without_running
from ..variant import Piece, Variant
from ..walk import live_nodes, prune
from .cuts import MOST_DIMENSIONS
from .subgraphs import Subgraph

Bounds = tuple[int, int, int]
_ON_SIZES = ("Concat", "Unsqueeze", "Squeeze", "Reshape", "Cast", "Identity", "Add", "Sub", "Mul", "Div")


def sizes_from_data(variant: Variant) -> list[str]:
    """The tensors of one whole number that shapes are made from, but for those that depend on another of them."""
    flow, tensors = variant.flow, _table_of(variant).tensors

    def values_in(name: str) -> float:
        tensor = tensors.get(name)
        if tensor and tensor.fixed and len(tensor.dims) < 2 and tensor.elem_type in WHOLE_NUMBERS:
            return math.prod(tensor.shapes[0])
        return math.inf

    def sources(name: str) -> Iterator[str]:
        node = flow.data_nodes[flow.position[name]]
        operands = [it for it in node.input if it in flow.data]
        are_sizes = all(it in flow.position and values_in(it) <= MOST_DIMENSIONS for it in operands)
        if node.op_type in _ON_SIZES and are_sizes:
            yield from (source for it in operands for source in sources(it))
        elif values_in(name) == 1:
            yield name

    operands = (it for node in variant.model.nodes.values() for it in shape_operands(node) if it in flow.position)
    found = list(dict.fromkeys(source for it in operands for source in sources(it)))
    needs = {
        it: {name for _, reads in live_nodes(variant.model.proto.graph.node, [it]) for name in reads} for it in found
    }
    return [it for it in found if needs[it].isdisjoint(found)]


def sizes_seen(variant: Variant, sizes: Sequence[str], examples: Sequence[Arrays]) -> dict[str, list[int]]:
    """What they are for each example, or with none, for made-up inputs at the profiles' corners."""
    model, scratch = variant.model, variant.scratch
    made_up = (
        sample_inputs(model, it.shapes, plain=True) for it in check_points(model, variant.profiles) if not it.odd
    )
    files = [saved_inputs(it, scratch.folder) for it in examples or made_up]
    try:
        return scratch.call(_evaluated, model.source, scratch.graph_file(model.computing(sizes).proto), files)
    except SubprocessFailed as problem:
        raise TransformError(f"working out its sizes in onnxruntime {problem}") from None


def _evaluated(source: Path, graph: Path, inputs: list[Path]) -> dict[str, list[int]]:
    runs = evaluate(with_weights_of(source, graph), [load_arrays(str(it)) for it in inputs])
    return {name: [run[name].item() for run in runs] for name in runs[0]}


def cut_at_sizes(variant: Variant, sizes: Mapping[str, Bounds]) -> tuple[Variant, list[Piece]]:
    """The model in the order in which it is cut, and its pieces. The second takes each size as a shape tensor."""
    table, proto = _table_of(variant), copy_of(variant.model.proto)
    if not sizes.keys() <= table.tensors.keys() & variant.flow.position.keys():
        raise TransformError("it does not compute the sizes at which it was to be cut")
    early = {node.name for node, _ in live_nodes(proto.graph.node, sizes)}
    prune(proto.graph, sorted(proto.graph.node, key=lambda it: it.name not in early), list(proto.graph.initializer))
    cut = variant.reordered(flow := Dataflow(variant.model.with_proto(proto)), table)
    at = max(flow.position[name] for name in sizes) + 1
    spans = range(at), range(at, len(flow))
    if unknown := [it for it in flow.crossing(at) if it not in sizes and not cut.planner.can_cross(it)]:
        raise TransformError(f"'{unknown[0]}' could not go from one engine to the next")
    first, second = cut.extractor.chain(spans)
    ranges = {name: ShapeRange((low,), (opt,), (high,), values=True) for name, (low, opt, high) in sizes.items()}
    second = Subgraph(second.model, tuple(it | ranges for it in second.profiles))
    return cut, [cut.written(first, spans[0]), replace(cut.written(second, spans[1]), data_sizes=tuple(sizes))]


def _table_of(variant: Variant) -> TensorTable:
    """Running the model would tell nothing of what comes after such a size."""
    with np.errstate(all="ignore"):
        return table_without_running(variant.flow, variant.profiles)[0]
