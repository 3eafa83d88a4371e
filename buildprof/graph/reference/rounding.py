"""Rounding, put into a graph: onnxruntime's CPU computes FP16 in FP32, and so hides overflow and lost digits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper

from buildprof.trt_worker.run import load_arrays

from ..model import Model, copy_of
from ..ops import PRODUCTS
from ..walk import NEW_NAMES, all_graphs, refill
from .check_inputs import CheckInput
from .onnxruntime_run import run_each
from .wider_types import rounded

Measure = Callable[[NDArray[Any], NDArray[Any]], float]
_SHAKES, _BEYOND_CHANCE = 3, 4
_ONLY_MOVE = (
    "Constant",
    "Identity",
    "Reshape",
    "Transpose",
    "Squeeze",
    "Unsqueeze",
    "Expand",
    "Slice",
    "Concat",
    "Split",
)


def _with_results_changed(model: Model, change: Callable[[NodeProto, str, str], Sequence[NodeProto]]) -> Model:
    """`change` gives the nodes that make a node's output from its raw result, or none to leave it."""

    def changed(node: NodeProto) -> Iterator[NodeProto]:
        after: list[NodeProto] = []
        for at, name in enumerate(node.output[:]):
            if name and (nodes := change(node, raw := f"{NEW_NAMES}raw_{name}", name)):
                node.output[at] = raw
                after += nodes
        yield from (node, *after)

    proto = copy_of(model.proto)
    for graph in reversed(list(all_graphs(proto.graph))):  # bodies first, since their nodes are copied with them
        refill(graph.node, (it for node in graph.node for it in changed(node)))
    return model.with_proto(proto)


def in_16_bits(model: Model) -> Model:
    """Every FP16 result is rounded, which is the most that an engine does. Sums are taken in FP32, as in an engine."""
    graphs = all_graphs(onnx.shape_inference.infer_shapes(model.with_weights_as_inputs()).graph)
    values = (value for graph in graphs for value in (*graph.value_info, *graph.output))
    halves = {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT16}
    return _with_results_changed(
        model, lambda node, raw, name: rounded(raw, name) if name in halves and node.op_type not in _ONLY_MOVE else ()
    )


def explained_by_rounding(
    model: Model, given: CheckInput, errors: Mapping[str, float], size: float, measure: Measure
) -> set[str]:
    """The outputs that the model itself moves about as far, when each product is off by a share of up to `size`.

    On made-up inputs, a deep trained model may magnify that many thousand times, whatever computes it.
    """

    def shake(node: NodeProto, raw: str, name: str) -> Sequence[NodeProto]:
        if node.op_type not in PRODUCTS:
            return ()
        noise = helper.make_node("RandomUniformLike", [raw], [f"{raw}_noise"], low=1 - size, high=1 + size)
        return noise, helper.make_node("Mul", [raw, noise.output[0]], [name])

    feeds, expected = load_arrays(str(given.inputs)), load_arrays(str(given.expected))
    runs = [it for it in run_each(_with_results_changed(model, shake), [feeds] * _SHAKES) if isinstance(it, dict)]
    moved = {name: max((measure(expected[name], run[name]) for run in runs), default=0.0) for name in errors}
    return {name for name, error in errors.items() if error <= _BEYOND_CHANCE * moved[name]}
