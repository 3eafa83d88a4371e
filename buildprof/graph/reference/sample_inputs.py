"""Inputs that a model could really be given, for every check of a graph or an engine."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import onnx.inliner
from numpy.typing import NDArray
from onnx import NodeProto, helper

from buildprof.schema.shapes import Dims

from ..dataflow import shape_inputs
from ..model import Model, dims_of
from ..ops import REARRANGING, WHOLE_NUMBERS, constant_value
from ..shapes.propagation import known_tensor
from ..shapes.shape_inference import shapes_at
from ..walk import all_graphs, all_nodes
from .onnxruntime_run import Arrays

Sampler = Callable[[Mapping[str, Dims], bool], Arrays]
# Nothing in a graph tells a mask from any other integer, or positions from tokens, so these go by convention.
_MASK, _PADDING, _PAST = (re.compile(word, re.IGNORECASE) for word in ("mask", "padding", "past"))
_POSITIONS = re.compile(r"position|(?<![a-z])pos(?![a-z])", re.IGNORECASE)
# By op, the inputs whose values come out again unchanged; None for all.
_PASSED_ON: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys((*REARRANGING, "Cast", "CastLike"), (0,)),
    **dict.fromkeys(("Slice", "Split", "Pad", "Clip", "Gather", "GatherElements", "GatherND"), (0,)),
    **dict.fromkeys(("Concat", "Min", "Max")),
    "Where": (1, 2),
}
# By op and the input that holds indices: the input that they index.
_TABLES = {
    **{(op, 1): 0 for op in ("Gather", "GatherElements", "GatherND", "GatherBlockQuantized", "ScatterElements")},
    ("RotaryEmbedding", 3): 1,
    ("RotaryEmbedding", 1): 2,  # onnxruntime's own op of that name
    ("EmbedLayerNormalization", 0): 2,
    ("EmbedLayerNormalization", 1): 4,
    ("EmbedLayerNormalization", 8): 3,
}


def sample_inputs(model: Model, shapes: Mapping[str, Dims], *, plain: bool = False) -> Arrays:
    """Random, but for masks and positions. `plain` is for a model that fails on those: floats above 0, integers 1."""
    return sampler(model)(shapes, plain)


def sampler(model: Model) -> Sampler:
    """`sample_inputs` for any number of shapes, after one study of the graph."""
    as_values = shape_inputs(model)
    dtypes = {it.name: helper.tensor_dtype_to_np_dtype(it.type.tensor_type.elem_type) for it in model.inputs}
    integers = [name for name, dtype in dtypes.items() if dtype.kind in "iu" and name not in as_values]
    floats = [name for name, dtype in dtypes.items() if dtype.kind == "f" and _becomes_whole(model, name)]
    limits_at = _index_limits(model, integers + floats) if integers or floats else lambda shapes: {}
    return lambda shapes, plain: _sampled(model, shapes, limits_at(shapes), as_values, plain=plain)


def _sampled(
    model: Model, shapes: Mapping[str, Dims], limits: Mapping[str, int], as_values: Collection[str], *, plain: bool
) -> Arrays:
    random, feeds = np.random.default_rng(0), {}
    for value in model.inputs:
        name, dims = value.name, shapes[value.name]
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        limit = limits.get(name)
        data: NDArray[Any]
        if name in as_values:
            data = np.reshape(dims, [dim.dim_value for dim in value.type.tensor_type.shape.dim])
        elif dtype.kind == "b" or (_MASK.search(name) and (limit or 0) <= 2):
            data = _mask(dims, padded=not plain) ^ bool(_PADDING.search(name))
        elif dtype.kind not in "iu" and limit is None:  # Keras takes token ids as floats
            data = random.uniform(0.1 if plain else -1, 1, dims)
        elif plain:
            data = np.full(dims, int(limit != 1))
        elif _POSITIONS.search(name) and dims:
            data = _positions(dims, _past_length(model, shapes, dims[-1]), limit)
        elif limit or dtype.itemsize == 1:  # tokens, or pixels
            data = random.integers(0, min(limit or 256, np.iinfo(dtype if dtype.kind != "f" else int).max + 1), dims)
        else:  # it may be a mask, a length or an index
            data = random.integers(0, 2, dims) | (np.arange(dims[-1]) == 0 if dims else 1)
        feeds[name] = np.asarray(data).astype(dtype)
    return feeds


def _becomes_whole(model: Model, name: str) -> bool:
    tensors = [name]
    for tensor in tensors:  # grows as it is walked
        for node in model.index.readers(tensor):
            if node.op_type == "Cast" and helper.get_node_attr_value(node, "to") in WHOLE_NUMBERS:
                return True
            shifts = node.op_type == "Add" and node.input[1] in model.constants
            if node.input[0] == tensor and (shifts or node.op_type in _PASSED_ON):
                tensors += node.output
    return False


def _mask(dims: Dims, *, padded: bool) -> NDArray[Any]:
    """Padded at the end: hiding the start would leave a causal row with nothing to attend to, which gives NaN."""
    if not dims or not padded:
        return np.ones(dims, bool)
    return np.broadcast_to(np.arange(dims[-1]) < dims[-1] - (dims[-1] + 2) // 4, dims)


def _positions(dims: Dims, past: int, limit: int | None) -> NDArray[Any]:
    counted = np.arange(dims[-1])
    return np.broadcast_to((counted + max(0, min(past, limit - dims[-1]))) % limit if limit else counted + past, dims)


def _past_length(model: Model, shapes: Mapping[str, Dims], length: int) -> int:
    """How many tokens a key-value cache holds. One of a fixed size may be a buffer that the positions write into."""
    masked = [dims[-1] - length for name, dims in shapes.items() if _MASK.search(name) and dims]
    cached = [
        shapes[it.name][-2]
        for it in model.inputs
        if _PAST.search(it.name) and len(dims := dims_of(it) or []) > 2 and not isinstance(dims[-2], int)
    ]
    return max(0, min([*cached[:1], *masked], default=0))


def _index_limits(model: Model, names: list[str]) -> Callable[[Mapping[str, Dims]], dict[str, int]]:
    """For each input that indexes tables: how many values, from 0, lie inside all of them."""
    if model.proto.functions:
        model = model.with_proto(onnx.inliner.inline_local_functions(model.proto))
    graph, readers, constants = model.proto.graph, defaultdict(list), dict(model.constants)
    for body in all_graphs(graph):
        constants.update((it.name, it) for it in body.initializer)
    for node in all_nodes(graph):
        if value := constant_value(node):
            constants[node.output[0]] = value
        for slot, name in enumerate(node.input[:]):
            readers[name].append((node, slot))

    def lookups(start: str) -> Iterator[tuple[NodeProto, str, int]]:
        """Each node that takes it as indices, its table, and what was added on the way."""
        pending, seen = [(start, 0)], {start}
        while pending:
            name, added = pending.pop()
            for node, slot in readers[name]:
                if (table := _TABLES.get((node.op_type, slot), len(node.input))) < len(node.input):
                    yield node, node.input[table], added
                step = 0
                if node.op_type == "Add" and (other := constants.get(node.input[1 - slot])):
                    if not (known := known_tensor(other).value):
                        continue
                    step = int(onnx.numpy_helper.to_array(known).max(initial=0))
                elif slot not in (_PASSED_ON.get(node.op_type, (-1,)) or (slot,)):
                    continue
                pending += [(it, added + step) for it in node.output if it not in seen]
                seen.update(node.output)

    found = {name: list(lookups(name)) for name in names}
    tables = {table for each in found.values() for _, table, _ in each}
    fixed = {it: tuple(constants[it].dims) for it in tables if it in constants}

    def limits_at(shapes: Mapping[str, Dims]) -> dict[str, int]:
        dims, limits = fixed | _computed_dims(model, shapes, tables - fixed.keys()), dict[str, int]()
        for name, each in found.items():
            for node, table, added in each:
                axis = next((it.i for it in node.attribute if it.name in ("axis", "gather_axis", "batch_dims")), 0)
                if table in dims and -len(dims[table]) <= axis < len(dims[table]):
                    room = max(1, dims[table][axis] - added)
                    limits[name] = min(room, limits.get(name, room))
        return limits

    return limits_at


def _computed_dims(model: Model, shapes: Mapping[str, Dims], tables: set[str]) -> dict[str, Dims]:
    """Of tables that are dequantized, or cut to the sequence's length, before they are read."""
    if not tables:
        return {}
    facts = shapes_at(model.computing(tables), [shapes])
    return {it: known.dims for it in tables if it in facts and (known := facts[it][0]) and known.dims is not None}
