"""--fp16 for builders that have no such flag: each file that goes to the builder is converted instead."""

from __future__ import annotations

import copy
import threading
import uuid
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto

from buildprof.schema.events import Emit, Found
from buildprof.schema.findings import Finding
from buildprof.util.cores import in_threads
from buildprof.util.subprocess_call import Subprocess, SubprocessFailed
from buildprof.util.units import counted, listed

from ..index import GraphIndex
from ..io.weights import array_of, is_external
from ..model import Model
from ..shapes.tensor_table import without_stale_shapes
from ..walk import all_nodes, all_tensors
from .conversion import Conversion, convert_file
from .unsafe_nodes import exceeds_fp16

_CHUNK_VALUES = 1 << 18
_SHARE_OF_TIME_LEFT = 0.5
_HOW_TO_CONVERT = (
    'Export it in FP16 (model.half() in PyTorch), or convert it: `pip install "nvidia-modelopt[onnx]"`, then '
    "`python -m modelopt.onnx.autocast --onnx_path MODEL.onnx --output_path fp16.onnx --keep_io_types`. "
    "Give buildprof that file, without --fp16."
)
_HOW_TO_QUANTIZE = (
    'Quantize the float model anew, with the rest in FP16: `pip install "nvidia-modelopt[onnx]"`, then '
    "`python -m modelopt.onnx.quantization --onnx_path FLOAT.onnx --high_precision_dtype fp16`."
)


def has_fp16(model: Model) -> bool:
    """Whether the model already says what runs in 16 bits."""
    graph = model.proto.graph
    types = {tensor.data_type for tensor in (*model.used_weights, *all_tensors(graph))}
    types.update(value.type.tensor_type.elem_type for value in model.inputs)
    casts = (node for node in all_nodes(graph) if node.op_type == "Cast")
    types.update(attribute.i for node in casts for attribute in node.attribute if attribute.name == "to")
    return not types.isdisjoint((TensorProto.FLOAT16, TensorProto.BFLOAT16))


class Fp16Converter:
    """One for a run on the user's `model`. What cannot be converted is built as it is, and a finding says so."""

    def __init__(self, model: Model, folder: Path, emit: Emit) -> None:
        self._user_model, self._folder, self._emit = model, folder, emit
        self._wholes: dict[str, tuple[Model, list[str]]] = {}
        self._huge: dict[tuple[str, str], bool] = {}
        self._weights: dict[tuple[str, str], TensorProto] = {}
        self._reported: set[str] = set()
        self._lock = threading.Lock()
        self._kept: frozenset[str] = frozenset()

    def keeping(self, user_nodes: Collection[str]) -> Fp16Converter:
        """One that also leaves in FP32 whatever stands for these nodes. The two share their converted weights."""
        other = copy.copy(self)
        other._kept, other._wholes = self._kept.union(user_nodes), {}
        return other

    @property
    def has_converted(self) -> bool:
        return "fp16_converted" in self._reported

    def converted(self, subgraph: Model, whole: Model, subproc: Subprocess, seconds: float) -> Model:
        """`subgraph` in FP16, with FP32 inputs and outputs. What is unsafe in `whole` stays FP32 in it too."""
        seconds *= _SHARE_OF_TIME_LEFT
        with self._lock:
            if whole.digest not in self._wholes:
                self._wholes[whole.digest] = self._whole(whole, subproc, seconds)
            fp16, keep = self._wholes[whole.digest]
            if fp16.digest == whole.digest:
                return subgraph
            if subgraph is whole:
                return fp16
            inside = {node.name for node in all_nodes(subgraph.proto.graph)}
            return self._convert(subgraph, [name for name in keep if name in inside], subproc, seconds)[0]

    def _whole(self, model: Model, subproc: Subprocess, seconds: float) -> tuple[Model, list[str]]:
        if has_fp16(model):
            message = "The model already has 16-bit tensors, so --fp16 leaves its precisions as they are."
            self._report(model, Finding("fp16_in_model", message, "note"))
            return model, []
        if model.is_quantized:
            self._refuse(model, "it is quantized, and casts would part its layers from their scales", _HOW_TO_QUANTIZE)
            return model, []
        keep = [name for name, users in model.origins.items() if not self._kept.isdisjoint(users)]
        fp16, conversion = self._convert(model, keep, subproc, seconds)
        if conversion is None:
            return model, []
        if conversion.converted:
            self._report(model, _summary(conversion))
        elif not keep:
            self._refuse(model, f"no node of it is known to be safe in FP16 ({_kinds(conversion)})")
        return fp16, conversion.full_precision

    def _convert(
        self, model: Model, keep: list[str], subproc: Subprocess, seconds: float
    ) -> tuple[Model, Conversion | None]:
        source, target = self._folder / "fp16-input.onnx", self._folder / "fp16-output.onnx"
        onnx.save(without_stale_shapes(model).with_weights_as_inputs(), source)
        weights = [weight.name for weight in model.used_weights]
        huge = [weight.name for weight in model.used_weights if self._is_huge(weight, model)]
        try:
            conversion = subproc.call(seconds, convert_file, source, target, weights, huge, keep)
        except SubprocessFailed as problem:
            if seconds > 0 and not subproc.closed:  # otherwise the run is over, and nothing more is built
                self._refuse(model, f"the converter {problem}")
            return model, None
        if not conversion.converted:
            return model, conversion
        proto = onnx.load(target)
        del proto.graph.input[len(model.inputs) :]
        made = in_threads(lambda name: self._in_fp16(model.weights[name], model), conversion.fp16_weights)
        in_fp16 = dict(zip(conversion.fp16_weights, made, strict=True))
        fp16 = replace(model, proto=proto, weights={**model.weights, **in_fp16}, origins=_origins(model, proto))
        return fp16, conversion

    def _is_huge(self, weight: TensorProto, model: Model) -> bool:
        if (key := (model.source_digest, weight.name)) not in self._huge:
            self._huge[key] = weight.data_type == TensorProto.FLOAT and any(map(exceeds_fp16, _chunks(weight, model)))
        return self._huge[key]

    def _in_fp16(self, weight: TensorProto, model: Model) -> TensorProto:
        """Large weights never pass through the converter, so no model is too large for it."""
        if (key := (model.source_digest, weight.name)) not in self._weights:
            fp16 = TensorProto(name=weight.name, data_type=TensorProto.FLOAT16, dims=weight.dims)
            data = (chunk.astype("<f2").data for chunk in _chunks(weight, model))
            if is_external(weight):
                path = (self._folder / f"fp16-{uuid.uuid4().hex}.data").absolute()
                with path.open("wb") as file:
                    file.writelines(data)
                fp16.data_location = TensorProto.EXTERNAL
                fp16.external_data.add(key="location", value=str(path))
            else:
                fp16.raw_data = b"".join(data)
            self._weights[key] = fp16
        return self._weights[key]

    def _refuse(self, model: Model, reason: str, remedy: str = _HOW_TO_CONVERT) -> None:
        what = "part of the model" if "fp16_converted" in self._reported else "the model"
        message = f"This builder has no FP16 flag, and {what} could not be converted: {reason}. It stays FP32. {remedy}"
        self._report(model, Finding("fp16_not_converted", message))

    def _report(self, model: Model, finding: Finding) -> None:
        """Once, and not for the small models that calibrate probes."""
        if model.source_digest == self._user_model.source_digest and finding.code not in self._reported:
            self._reported.add(finding.code)
            self._emit(Found(finding))


def _chunks(weight: TensorProto, model: Model) -> Iterator[NDArray[Any]]:
    values = np.ravel(array_of(weight, model.source))
    return (values[start : start + _CHUNK_VALUES] for start in range(0, values.size, _CHUNK_VALUES))


def _origins(model: Model, fp16: ModelProto) -> dict[str, tuple[str, ...]]:
    """A new Cast belongs with the node whose result it casts, or else with the first that reads it."""
    old = GraphIndex(node for node in fp16.graph.node if node.name in model.nodes)

    def owner(inputs: Sequence[str], outputs: Sequence[str]) -> tuple[str, ...]:
        node = old.writers.get(inputs[0]) or next(iter(old.readers(outputs[0])), None)
        return model.origins.get(node.name, ()) if node else ()

    casts = {node.name: owner(node.input, node.output) for node in fp16.graph.node if node.name not in model.nodes}
    return {**model.origins, **casts}


def _kinds(conversion: Conversion) -> str:
    return listed([f"{count:,} {op_type}" for op_type, count in conversion.kept.items()] or ["no float node"])


def _summary(conversion: Conversion) -> Finding:
    kept = sum(conversion.kept.values())
    others = f", and so do the nodes that are not known to be safe in FP16: {_kinds(conversion)}" if kept else ""
    counting = listed([f"'{name}'" for name in conversion.counting])
    exact = f" So does what leads into {counting}, as FP16 holds whole numbers only up to 2,048." if counting else ""
    done = (
        f"This builder has no FP16 flag, so the model was converted, and {conversion.converted:,} of "
        f"{counted(conversion.converted + kept, 'float node')} run in FP16. Inputs and outputs stay FP32{others}."
        f"{exact} It is compared with your model only on the inputs that are tried, so give real ones with --inputs."
    )
    if kept > conversion.converted:
        return Finding("fp16_converted", f"{done} More of the model may be fit for FP16. {_HOW_TO_CONVERT}")
    return Finding("fp16_converted", done, "note")
