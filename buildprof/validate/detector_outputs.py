"""Judging the outputs that follow a choice, such as a detector's.

An engine shows only its outputs, not the scores that it chose by, and rounding may tip a near tie either way. So
the model is run again with those scores shaken by the tolerance, which shows what rounding can and cannot explain.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from buildprof.graph.dataflow import Dataflow
from buildprof.graph.io.weights import ModelFile
from buildprof.graph.model import Model, model_like
from buildprof.graph.ops import DATA_DEPENDENT_OPS
from buildprof.graph.reference.check_inputs import source_model
from buildprof.graph.reference.onnxruntime_run import Arrays, evaluate
from buildprof.graph.reference.output_match import UNLIKE, output_error, typical_size
from buildprof.graph.walk import all_nodes, bodies_of, live_nodes, reads, writes
from buildprof.trt_worker.run import load_arrays

Verdict = Literal["matches", "tied", "differs"]
SELECTING_OPS = ("TopK", *DATA_DEPENDENT_OPS)  # these decide which rows, in what order
CHOOSING_OPS = (*SELECTING_OPS, "ArgMax", "ArgMin", "Hardmax")
_TOWARDS_THE_SCORES = frozenset(
    (
        *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "And", "Or", "Not", "Cast"),
        *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice", "Gather"),
    )
)
_SHAKES = 4
_BEYOND_CHANCE = 3  # times the most that shaking did
_SHARE_THAT_MUST_AGREE = 0.9  # the last few rows of a selection are the near ties
_MOST_ROWS = 256


def _holding(model: Model, ops: Collection[str]) -> set[str]:
    """The names of the nodes that are such an op, or have one in a body or a function."""
    kinds = set(ops)

    def holds(node: NodeProto) -> bool:
        return node.op_type in kinds or any(it.op_type in kinds for body in bodies_of(node) for it in all_nodes(body))

    while more := {it.name for it in model.proto.functions if it.name not in kinds and any(map(holds, it.node))}:
        kinds |= more
    return {node.name for node in model.proto.graph.node if holds(node)}


def _following(model: Model, names: set[str]) -> list[NodeProto]:
    if not names:
        return []
    found, nodes = set[str](), []
    for node in model.proto.graph.node:
        if node.name in names or not found.isdisjoint(reads(node)):
            nodes.append(node)
            found.update(writes(node))
    return nodes


def tensors_after(model: Model, ops: Collection[str]) -> set[str]:
    return {name for node in _following(model, _holding(model, ops)) for name in writes(node)}


def judge_choices(source: Path, files: tuple[Path, Path, Path], names: list[str], tolerance: float) -> list[Verdict]:
    """Of the outputs `names`, which differ in place. `files` hold the inputs, the model's outputs and the engine's.

    Runs in a subprocess.
    """
    model, (feeds, expected, actual) = source_model(ModelFile(source)), (load_arrays(str(it)) for it in files)
    shaken, selected = list(_shaken(model, feeds, tolerance / 2)), tensors_after(model, SELECTING_OPS)
    return [
        _verdict(expected[name], actual[name], [it[name] for it in shaken], tolerance, selected=name in selected)
        for name in names
    ]


def _shaken(model: Model, feeds: Arrays, noise: float) -> Iterator[Arrays]:
    """The outputs that follow a choice, with noise on the floats that lead into it."""
    graph, choosing = model.proto.graph, _holding(model, CHOOSING_OPS)
    wanted = set[str]()
    for node in reversed(graph.node):  # a threshold chooses too, and gives only booleans
        if node.name in choosing or (node.op_type in _TOWARDS_THE_SCORES and not wanted.isdisjoint(node.output)):
            choosing.add(node.name)
            wanted.update(reads(node))
    tail = _following(model, choosing)
    written, data = {name for node in tail for name in writes(node)}, Dataflow(model).data
    entering = list(dict.fromkeys(name for node in tail for name in reads(node) if name not in written))
    computed = [name for name in entering if name not in feeds and name not in model.constants]
    given = {name: feeds[name] for name in entering if name in feeds}
    if computed:
        given |= evaluate(_between(model, model.inputs, list(graph.node), computed), [feeds])[0]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in given.items()
    ]
    nodes = [*(it for it in graph.node if it.op_type == "Constant" and it.output[0] not in given), *tail]
    rest = _between(model, inputs, nodes, [it.name for it in graph.output if it.name in written])
    random = np.random.default_rng(0)

    def shake(name: str, array: NDArray[Any]) -> NDArray[Any]:
        if name not in data or array.dtype.kind != "f":
            return array
        return np.asarray(array * (1 + noise * random.standard_normal(array.shape, np.float32)), array.dtype)

    yield from evaluate(rest, [{name: shake(name, it) for name, it in given.items()} for _ in range(_SHAKES)])


def _between(model: Model, inputs: list[ValueInfoProto], nodes: list[NodeProto], outputs: list[str]) -> Model:
    source = model.proto.graph
    graph = GraphProto(
        name=source.name,
        node=[node for node, _ in live_nodes(nodes, outputs)],
        initializer=source.initializer,
        input=inputs,
        output=[ValueInfoProto(name=name) for name in outputs],
    )
    return model.with_proto(model_like(model.proto, graph))


def _verdict(
    wanted: NDArray[Any], got: NDArray[Any], shaken: list[NDArray[Any]], tolerance: float, *, selected: bool
) -> Verdict:
    """Rows may come in another order only if shaking reorders them too: a mixture of experts' stay in place."""
    reorders = selected and any(
        it.shape != wanted.shape or _row_error(wanted, it) < _row_error(wanted, it, in_place=True) / 2 for it in shaken
    )
    measures = [_row_error, _spread_error] if reorders else [output_error]
    errors = [measure(wanted, got) for measure in measures]
    if errors[0] <= tolerance:
        return "matches"
    chance = (max(measure(wanted, it) for it in shaken) for measure in measures)
    beyond = (error > max(tolerance, _BEYOND_CHANCE * most) for error, most in zip(errors, chance, strict=True))
    return "differs" if any(beyond) else "tied"


def _as_rows(wanted: NDArray[Any], got: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """A last axis is a row, such as a box, if the selection lies along an earlier one."""
    if not (wanted.size and got.size and wanted.ndim == got.ndim):
        return None
    is_row = wanted.ndim > 1 and wanted.shape[-1] == got.shape[-1]
    has_no_batch_of_lists = wanted.ndim > 2 or wanted.shape[:1] != got.shape[:1] or wanted.shape[:1] > wanted.shape[-1:]
    width = wanted.shape[-1] if is_row and has_no_batch_of_lists else 1
    return np.nan_to_num(wanted).reshape(-1, width), np.nan_to_num(got).reshape(-1, width)


def _row_error(wanted: NDArray[Any], got: NDArray[Any], *, in_place: bool = False) -> float:
    """How far nine in ten rows of either are from their nearest in the other, and how many are missing."""
    if (rows := _as_rows(wanted, got)) is None:
        return 0.0 if wanted.shape == got.shape else UNLIKE
    if wanted.dtype.kind != "f":
        ours, theirs = (Counter(map(tuple, it.tolist())) for it in rows)
        shared = np.all(rows[0] == rows[1], 1).sum() if in_place else (ours & theirs).total()
        return max(0.0, _SHARE_THAT_MUST_AGREE - float(shared) / max(map(len, rows)))
    typical = np.array([typical_size(column) for column in rows[0].T])  # a row may hold pixels and a score
    worst = max(0.0, _SHARE_THAT_MUST_AGREE - min(map(len, rows)) / max(map(len, rows)))
    for these, those in (rows, rows[::-1]):
        nearest = []
        for at in range(0, len(these), math.ceil(len(these) / _MOST_ROWS)):
            row, others = these[at].astype(np.float64), those[at : at + 1] if in_place else those
            nearest.append(np.sqrt(np.mean(((others - row) / (np.abs(row) + typical)) ** 2, 1)).min())
        worst = max(worst, float(np.quantile(nearest, _SHARE_THAT_MUST_AGREE, method="higher")))
    return worst


def _spread_error(wanted: NDArray[Any], got: NDArray[Any]) -> float:
    """Of each float column's sorted values, which hold whichever way ties fall."""
    if (rows := _as_rows(wanted, got)) is None:
        return 0.0 if wanted.shape == got.shape else UNLIKE
    ours, theirs = (np.quantile(it.astype(np.float64), np.linspace(0.1, 0.9, 9), 0).T for it in rows)
    columns = map(output_error, ours, theirs) if wanted.dtype.kind == "f" else ()
    return max(columns, default=0.0)
