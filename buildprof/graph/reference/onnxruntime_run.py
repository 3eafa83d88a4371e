"""Running a model in onnxruntime, a section at a time. Only a subprocess should: onnxruntime can crash."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from buildprof.util.cores import spare_cores

from ..dataflow import RANDOM_OPS
from ..io.weights import inline, is_external
from ..model import Model
from ..partition.sections import Sections
from ..walk import all_nodes
from .weight_arrays import weight_arrays
from .wider_types import widen, widen_tensor, widened_array, wider

Arrays = dict[str, NDArray[Any]]
Feeds = Mapping[str, NDArray[Any]]
NEWEST_SAFE_IR = 10  # onnx stamps new models with versions that onnxruntime has not heard of yet
_NUMPY_TYPES = range(TensorProto.FLOAT, TensorProto.UINT64 + 1)
_FP8_TYPES = range(TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2FNUZ + 1)
_NODES_IN_A_SECTION = 2000  # onnxruntime's set-up grows faster than the graph does
_WEIGHT_BYTES_IN_A_SECTION = 256 << 20
_NO_MEMORY = re.compile(r"bad.alloc|failed to allocate", re.IGNORECASE)


def brief(error: Exception) -> str:
    return " ".join(str(error).rpartition("[ONNXRuntimeError] : ")[2].split())[:300]


def evaluate(model: Model, feeds: Sequence[Feeds]) -> list[Arrays]:
    """The outputs for each of `feeds`."""
    results = run_each(model, feeds)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return [result for result in results if not isinstance(result, Exception)]


def run_each(model: Model, feeds: Sequence[Feeds]) -> list[Arrays | Exception]:
    """The outputs for each of `feeds`, or why there are none. Only running out of memory raises.

    FP16 and BF16 are computed in FP32. An input in those or FP8 may be given as FP32, and such an output comes as FP32.
    """
    whole = model.with_weights_as_inputs()
    widen(whole)
    sections, start = Sections(whole), 0
    sizes = {name: math.prod(it.dims) * _dtype(wider(it.data_type)).itemsize for name, it in model.weights.items()}
    runs: dict[int, _Run] = {}
    errors: dict[int, Exception] = {}

    @contextmanager
    def failing(*numbers: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # onnxruntime's errors share no other base class
            if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
                raise MemoryError(str(error)) from None
            for number in numbers:
                errors[number] = error.with_traceback(None)  # which would keep a section's weights
                runs.pop(number, None)

    for number, given in enumerate(feeds):
        with failing(number):
            runs[number] = _Run(model, given)
    while runs and start < len(sections):
        span = range(start, sections.reach(start, _NODES_IN_A_SECTION, sizes, _WEIGHT_BYTES_IN_A_SECTION))
        proto, start = sections.model(span, {}), span.stop
        if not proto.graph.output:  # nothing needs these nodes
            continue
        with failing(*runs):
            section = _Section(proto, model)
            for number, run in list(runs.items()):
                with failing(number):
                    run.take(section.run(run.live), sections, start)
            del section  # before the next one's weights are read
        live = next((run.live for run in runs.values()), {})
        sections.values.update((name, _described(name, live[name])) for name in live.keys() - sections.values.keys())
    return [errors.get(at) or {name: runs[at].outputs[name] for name in sections.outputs} for at in range(len(feeds))]


class _Run:
    """Tensors stay in onnxruntime's own form between sections, since numpy lacks some of their types."""

    def __init__(self, model: Model, feeds: Feeds) -> None:
        self.live = {it.name: _ort_value(feeds[it.name], it.type.tensor_type.elem_type) for it in model.inputs}
        self.outputs: Arrays = {}

    def take(self, results: Mapping[str, Any], sections: Sections, position: int) -> None:
        self.outputs.update((name, _array(it)) for name, it in results.items() if name in sections.outputs)
        self.live = {
            name: value
            for name, value in (self.live | dict(results)).items()
            if sections.is_read_from(position, name) or (name in sections.outputs and name not in self.outputs)
        }


def _dtype(elem_type: int) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(elem_type))


def _ort_value(array: NDArray[Any], elem_type: int) -> Any:
    from onnxruntime import OrtValue

    if array.dtype.kind == "V":  # an .npz file keeps only the bytes of a type that numpy lacks
        array = array.view(_dtype(elem_type))
    array, elem_type = np.asarray(widened_array(array, elem_type), order="C"), wider(elem_type)
    if elem_type in _FP8_TYPES:
        return OrtValue.ortvalue_from_numpy_with_onnx_type(array.astype(_dtype(elem_type)).view(np.uint8), elem_type)
    return OrtValue.ortvalue_from_numpy(array)


def _array(value: Any) -> NDArray[Any]:
    array = np.array(value.numpy())
    return array.view(_dtype(value.element_type())).astype(np.float32) if value.element_type() in _FP8_TYPES else array


class _Section:
    def __init__(self, proto: ModelProto, model: Model) -> None:
        import onnxruntime

        proto.ir_version = min(proto.ir_version, NEWEST_SAFE_IR)
        graph = proto.graph
        weights = [model.weights[value.name] for value in graph.input if value.name in model.weights]
        fed = [it for it in weights if wider(it.data_type) in _NUMPY_TYPES]
        arrays = weight_arrays(fed, model.source)
        self._weights = {it.name: _ort_value(array, wider(it.data_type)) for it, array in zip(fed, arrays, strict=True)}
        for weight in (it for it in weights if it.name not in self._weights):
            graph.initializer.append(weight)
            if is_external(weight):
                inline(graph.initializer[-1], model.source)
            widen_tensor(graph.initializer[-1])
        for node in all_nodes(graph):
            if node.op_type in RANDOM_OPS and not any(attribute.name == "seed" for attribute in node.attribute):
                node.attribute.append(helper.make_attribute("seed", float(zlib.crc32(node.output[0].encode()) % 9973)))
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # Shape nodes first, which frees tensors
        options.enable_cpu_mem_arena = False  # a tensor that is passed on would keep the whole arena alive
        options.log_severity_level = 4
        options.intra_op_num_threads = spare_cores()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, others need the cores
        options.enable_mem_pattern = False  # no shape is run twice
        self._inputs = [value.name for value in graph.input if value.name not in model.weights]
        self._outputs = [value.name for value in graph.output]
        self._session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])

    def run(self, known: Mapping[str, Any]) -> dict[str, Any]:
        feeds = self._weights | {name: known[name] for name in self._inputs}
        return dict(zip(self._outputs, self._session.run_with_ort_values(self._outputs, feeds), strict=True))


def _described(name: str, value: Any) -> ValueInfoProto:
    describe = helper.make_tensor_sequence_value_info if value.is_tensor_sequence() else helper.make_tensor_value_info
    return describe(name, value.element_type(), None)
