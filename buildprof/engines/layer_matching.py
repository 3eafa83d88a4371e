"""Setting an engine's layers beside the nodes that they came from, and saying why their counts differ."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from buildprof.buildlog.names import nodes_of_layers
from buildprof.graph.model import Model
from buildprof.graph.summary.parameters import Constant, Parameters
from buildprof.graph.walk import all_nodes, bodies_of

from .layer_info import EngineLayer

Reason = Literal[
    "fusion", "folded_batchnorm", "shared_weights", "added_bias", "padding", "precision", "not_stated", "unexplained"
]
_KERNEL_SUFFIX = re.compile(r"_myl\d*(_\d+)?$")
_WITH_KERNEL = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_PER_CHANNEL = ("BatchNormalization", "Mul", "Add", "Sub", "Div")
_VECTOR_WIDTHS = (2, 4, 8, 16, 32, 64)


class Match(Struct, frozen=True):
    """Engine layers and the nodes that they stand for. Layers that share a node with weights are one match."""

    layers: tuple[str, ...]  # those that compute come first
    nodes: tuple[str, ...]
    model_parameters: int
    engine_parameters: int | None  # None: the engine does not say
    precision: str | None
    reasons: tuple[Reason, ...]


def match_layers(model: Model, parameters: Parameters, layers: Sequence[EngineLayer]) -> list[Match]:
    """In the engine's order."""
    named = _nodes_of(model, parameters, layers)
    holders = defaultdict(list)
    for index, nodes in enumerate(named):
        for node in filter(parameters.read_by.get, nodes):
            holders[node].append(index)
    matches, done = [], set()
    for first in range(len(layers)):
        if first in done:
            continue
        group = [first]
        done.add(first)
        for index in group:  # grows as it is walked
            linked = {other for node in named[index] for other in holders.pop(node, ())} - done
            done.update(linked)
            group.extend(sorted(linked))
        members = tuple(dict.fromkeys(node for index in group for node in named[index]))
        matches.append(_match(model, parameters, [layers[index] for index in group], members))
    return matches


def _nodes_of(model: Model, parameters: Parameters, layers: Sequence[EngineLayer]) -> list[list[str]]:
    """TensorRT names a layer after its nodes, and a constant after its weight. Its compiler writes `.` as `_`."""
    owners = {it.name: node for node, weights in parameters.owned_by.items() for it in weights}
    for node in model.nodes.values():
        owners.update((inner.name, node.name) for body in bodies_of(node) for inner in all_nodes(body))
        if node.op_type != "Constant":
            owners[node.name] = node.name
    owners = {name.replace(".", "_"): node for name, node in owners.items()} | owners
    spelled = [
        _KERNEL_SUFFIX.sub("", it.name).replace("+", " + ") if _KERNEL_SUFFIX.search(it.name) else it.name
        for it in layers
    ]
    named = nodes_of_layers([name for name in spelled if not name.startswith("Reformatting CopyNode")], owners)
    return [
        list(dict.fromkeys([*(owners[it] for it in layer.nodes if it in owners), *named.get(name, ())]))
        for layer, name in zip(layers, spelled, strict=True)
    ]


def _match(model: Model, parameters: Parameters, layers: list[EngineLayer], nodes: tuple[str, ...]) -> Match:
    ours = sum(parameters.by_node[node] for node in nodes)
    read = [(model.nodes[node].op_type, parameters.read_by[node]) for node in nodes if node in parameters.read_by]
    stated = sum(layer.parameters for layer in layers)
    largest = max((it for layer in layers for it in layer.weights or ()), key=lambda it: it.values, default=None)
    reasons: list[Reason] = ["fusion"] if len(nodes) > 1 else []
    difference = _difference(read, layers, ours, stated)
    hidden = any(layer.weights is None or layer.compiled for layer in layers)
    if (not stated and (hidden or read)) or (hidden and stated < ours and difference == ["unexplained"]):
        theirs = None
        reasons.append("not_stated")
    else:
        theirs = stated
        reasons.extend(difference)
        if largest and read and largest.dtype != _largest([it for _, weights in read for it in weights]).dtype:
            reasons.append("precision")
    layers = sorted(layers, key=lambda it: (it.name.startswith("reshape_"), it.kind in ("Constant", "NoOp")))
    precision = largest.dtype if largest else layers[0].precision
    return Match(tuple(layer.name for layer in layers), nodes, ours, theirs, precision, tuple(reasons))


def _largest(weights: list[Constant]) -> Constant:
    return max(weights, key=lambda it: it.count)


def _difference(
    read: list[tuple[str, list[Constant]]], layers: list[EngineLayer], ours: int, theirs: int
) -> list[Reason]:
    """A reason is given only if it accounts for the engine's count exactly."""
    if ours == theirs:
        return []
    originals = sum(layer.parameters for layer in layers if "_clone_" not in layer.name)
    with_shared = sum(it.count for _, weights in read for it in weights)
    if with_shared in (theirs, originals):
        return ["shared_weights"]
    kernels = [_largest(weights) for op_type, weights in read if op_type in _WITH_KERNEL]
    scalings = [_largest(weights) for op_type, weights in read if op_type in _PER_CHANNEL]
    if not kernels:  # by itself, BatchNorm becomes a scale and a shift
        folded = any(op_type == "BatchNormalization" for op_type, _ in read)
        exact = folded and theirs in (2 * scalings[0].count, 3 * scalings[0].count)
        return ["folded_batchnorm" if exact else "unexplained"]
    kernel_count = sum(it.count for it in kernels)
    folds: list[Reason] = ["folded_batchnorm"] if scalings else []
    for axis in (0, 1):  # where the output channels are
        channels = sum(it.dims[min(axis, len(it.dims) - 1)] for it in kernels)
        if theirs == kernel_count + channels or (scalings and theirs == kernel_count + scalings[0].count):
            return folds or ["added_bias" if theirs > with_shared else "fusion"]
    if len(kernels) == 1 and theirs in _padded_counts(kernels[0].dims):
        return [*folds, "padding"]
    return ["unexplained"]


def _padded_counts(dims: tuple[int, ...]) -> set[int]:
    """Of a kernel, with or without a bias, whose channels are rounded up to fill vectors."""
    if len(dims) < 2:
        return set()
    rows, columns = ({size, *(math.ceil(size / width) * width for width in _VECTOR_WIDTHS)} for size in dims[:2])
    padded = [(row, column) for row in rows for column in columns if (row, column) != dims[:2]]
    return {row * column * math.prod(dims[2:]) + bias for row, column in padded for bias in (0, row, column, *dims[:2])}
