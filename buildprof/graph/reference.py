"""Running a model in onnxruntime and comparing outputs. Only a helper process should: onnxruntime can crash."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from buildprof.records.shapes import Dims

from .dataflow import RANDOM_OPS, shape_inputs
from .model import Model
from .walk import all_nodes, all_tensors
from .weights import array_of, inline, is_external

Arrays = dict[str, NDArray[Any]]
_NUMPY_TYPES = range(TensorProto.FLOAT, TensorProto.UINT64 + 1)
NEWEST_SAFE_IR = 10  # onnx stamps new models with versions that onnxruntime has not heard of yet
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2


class Session:
    def __init__(self, model: Model) -> None:
        import onnxruntime

        proto = model.with_weights_as_inputs()
        proto.ir_version = min(proto.ir_version, NEWEST_SAFE_IR)
        self._weights: Arrays = {}
        for weight in model.used_weights:
            if weight.data_type in _NUMPY_TYPES:
                self._weights[weight.name] = array_of(weight, model.source)
                continue
            proto.graph.initializer.append(weight)
            if is_external(weight):
                inline(proto.graph.initializer[-1], model.source)
        for node in all_nodes(proto.graph):
            if node.op_type in RANDOM_OPS and not any(attribute.name == "seed" for attribute in node.attribute):
                node.attribute.append(helper.make_attribute("seed", float(zlib.crc32(node.output[0].encode()) % 9973)))
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # Shape nodes first, which frees tensors
        options.log_severity_level = 4
        options.intra_op_num_threads = max(1, (os.cpu_count() or 1) // 2)  # a timed build may be running
        self._session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
        self._inputs = [value.name for value in model.inputs]
        self._outputs = [value.name for value in proto.graph.output]

    def run(self, tensors: Mapping[str, NDArray[Any]]) -> Arrays:
        feeds = self._weights | {name: tensors[name] for name in self._inputs}
        return dict(zip(self._outputs, self._session.run(self._outputs, feeds), strict=True))


def sample_inputs(model: Model, shapes: Mapping[str, Dims], *, plain: bool = False) -> Arrays:
    """Random inputs. Integers are 0 or 1, valid as tokens, masks and indices alike; `plain` makes them all 1."""
    random, as_values, feeds = np.random.default_rng(0), shape_inputs(model), {}
    for value in model.inputs:
        dtype, dims = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type), shapes[value.name]
        if value.name in as_values:
            data = np.reshape(dims, [dim.dim_value for dim in value.type.tensor_type.shape.dim])
        elif dtype.kind in "iub":
            data = random.integers(plain, 2, dims)
        else:
            data = random.uniform(0.1 if plain else -1, 1, dims)
        feeds[value.name] = np.asarray(data).astype(dtype)
    return feeds


def tolerance_of(model: Model) -> float:
    types = {value.type.tensor_type.elem_type for value in model.inputs}
    types.update(tensor.data_type for tensor in (*model.used_weights, *all_tensors(model.proto.graph)))
    return _HALF_TOLERANCE if types & {TensorProto.FLOAT16, TensorProto.BFLOAT16} else _TOLERANCE


def difference(expected: Arrays, actual: Arrays, tolerance: float) -> str | None:
    """How `actual` differs, or None if it matches."""
    for name, wanted in expected.items():
        got = actual.get(name)
        if got is None:
            return f"the output '{name}' is missing"
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return f"the output '{name}' is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
        if wanted.dtype.kind == "f":
            # The median sets the scale: the largest value may be a mask's -1e9, which would excuse anything.
            sizes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)]).astype(np.float32)
            scale = float(np.median(sizes)) if sizes.size else tolerance
            same = np.isclose(got, wanted, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
        else:
            same = got == wanted
        if not np.all(same):
            return f"{int(np.size(same) - np.sum(same)):,} of the {wanted.size:,} values of the output '{name}' differ"
    return None
