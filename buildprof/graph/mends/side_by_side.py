"""Comparing each replacement with the node that it replaces, on the values that the user's model gives that node."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, helper

from buildprof.trt_worker.run import load_arrays

from ..io.weights import ModelFile
from ..model import Model, copy_of
from ..reference.check_inputs import CheckInput, source_model
from ..reference.onnxruntime_run import evaluate
from ..walk import NEW_NAMES, prune, refill, writes

_TWIN = f"{NEW_NAMES}mended_"
_LARGER_VALUES = 0.9  # a quantile; the very largest may be a mask's


def side_by_side(original: Model, mended: Model) -> ModelProto:
    """The user's graph with the new nodes beside it. Its outputs are each tensor that both compute, in pairs."""
    proto, own = copy_of(original.proto), original.index.writers
    new = [it for it in copy_of(mended.proto).graph.node if it.name not in original.nodes]
    both = [name for node in new for name in writes(node) if name in own]
    for node in new:
        node.output[:] = [_TWIN + it if it in own else it for it in node.output]
    refill(proto.graph.output, (helper.make_empty_tensor_value_info(name) for it in both for name in (it, _TWIN + it)))
    constants = {it.name: it for model in (original, mended) for it in model.proto.graph.initializer}
    prune(proto.graph, [*original.proto.graph.node, *new], constants.values())
    return proto


def pairs_match(source: ModelFile, graph: Path, inputs: list[CheckInput], tolerance: float) -> bool:
    """Runs in a subprocess."""
    runs = evaluate(source_model(source).with_proto(onnx.load(graph)), [load_arrays(str(it.inputs)) for it in inputs])
    alike = [_alike(run[it], run[_TWIN + it], tolerance) for run in runs for it in run if _TWIN + it in run]
    return bool(alike) and all(alike)


def _alike(wanted: NDArray[Any], got: NDArray[Any], tolerance: float) -> bool:
    """A sum's rounding goes by its terms, so a small value is judged by the larger ones around it."""
    if (wanted.shape, wanted.dtype) != (got.shape, got.dtype) or wanted.dtype.kind != "f":
        return wanted.dtype == got.dtype and np.array_equal(wanted, got)
    scale = np.quantile(np.abs(np.append(wanted[np.isfinite(wanted)], 0)), _LARGER_VALUES)
    return np.allclose(got, wanted, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
