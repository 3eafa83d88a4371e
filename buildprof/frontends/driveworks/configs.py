"""The three JSON files of DriveWorks' tensorRT_optimization."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from buildprof.schema.settings import PRECISIONS
from buildprof.util.errors import InputError
from buildprof.util.files import read_text
from buildprof.util.units import counted

from ..command import Reading, choose
from ..paths import locate

T = TypeVar("T")
_TYPES = {it: it for it in PRECISIONS} | {"float": "fp32", "float32": "fp32", "half": "fp16", "float16": "fp16"}
_LAYER_TYPES = """
    ACTIVATION ASSERTION CAST CONCATENATION CONDITION CONDITIONALINPUT CONDITIONALOUTPUT CONSTANT CONVOLUTION CUMULATIVE
    DECONVOLUTION DEQUANTIZE EINSUM ELEMENTWISE FILL FULLYCONNECTED GATHER GRIDSAMPLE IDENTITY ITERATOR LOOPOUTPUT LRN
    MATRIXMULTIPLY NMS NONZERO NORMALIZATION ONEHOT PADDING PARAMETRICRELU PLUGIN PLUGINV2 PLUGINV3 POOLING QUANTIZE
    RAGGEDSOFTMAX RECURRENCE REDUCE RESIZE REVERSESEQUENCE RNNV2 SCALE SCATTER SELECT SHAPE SHUFFLE SLICE SOFTMAX
    SQUEEZE TOPK TRIPLIMIT UNARY UNSQUEEZE"""


class _LayerConfig(Struct, forbid_unknown_fields=True):
    precision: str | None = None
    output_types: dict[str, str] = {}


class _OnGpu(Struct, forbid_unknown_fields=True, rename={"types": "layerTypesOnGPU", "layers": "layersOnGPU"}):
    types: list[str | int] = []
    layers: list[str | int] = []


def _load(path: Path) -> Any:
    def without_comments(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in pairs if not key.startswith("__comment")}

    try:
        return json.loads(read_text(path, "config file"), object_pairs_hook=without_comments)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). Correct it.") from None


def _convert(data: Any, kind: type[T], where: object, example: str) -> T:
    try:
        return msgspec.convert(data, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"In {where}: {error}. Write it like {example}.") from None


def _selector(key: str) -> str:
    """A key is a layer's name or a regular expression. A dot alone is common in names, and makes no expression."""
    try:
        re.compile(key)
    except (re.error, OverflowError, RecursionError):
        return key
    return f"re:{key}" if re.search(r"[*+?\[\](){}|^$\\]", key) else key


def read_precisions(reading: Reading, path: Path) -> str:
    example = '{"conv1": {"precision": "fp16", "output_types": {"conv1_out": "fp32"}}, "tensor_scales": {"x": 6.0}}'
    entries = _convert(_load(path), dict[str, Any], path, example)
    scales = _convert(entries.pop("tensor_scales", {}), dict[str, float], f"tensor_scales of {path}", example)
    precisions, by_tensor = [], []
    # Names go after expressions, so that they win.
    for key in sorted(entries, key=lambda key: _selector(key) == key and "*" not in key):
        layer = _convert(entries[key], _LayerConfig, f"'{key}' of {path}", example)
        if layer.precision:
            precisions.append((_selector(key), choose(layer.precision, _TYPES)))
        by_tensor += [(f"tensor:{name}", choose(it, _TYPES)) for name, it in layer.output_types.items()]
    reading.set(
        layer_precisions=precisions, layer_output_types=precisions + by_tensor, tensor_ranges=sorted(scales.items())
    )
    if precisions or by_tensor:
        reading.set(precision_constraints="prefer")
    if scales:
        message = "Each of tensor_scales is taken as the largest magnitude of its tensor, such as 6.0 after a Relu6."
        reading.report("scales_as_ranges", message, "note")
    return f"{counted(len(entries), 'layer rule')} and {counted(len(scales), 'tensor scale')}"


def enable_layer_precisions(reading: Reading) -> None:
    """TensorRT refuses a layer precision that the build as a whole does not allow."""
    used = {precision for _, precision in reading.values.get("layer_output_types", ())}
    for precision in PRECISIONS[1:]:
        if precision in used and not reading.values.get(precision):
            reading.set(**{precision: True})
            message = f"The precision config uses {precision}, so that is turned on. Other layers may then use it too."
            reading.report("implied", message, "note")
    if not reading.values.get("int8"):
        reading.drop(["tensor_ranges"], "Scales only matter with INT8.")


def _layer_type(written: str | int) -> str:
    """TensorRT's LayerType, by number or by name: kSOFTMAX, SoftMax."""
    text = str(written).strip()
    return text if text.isdigit() else choose(re.sub("^k|_", "", text), _LAYER_TYPES.split())


def read_dla_layers(reading: Reading, path: Path) -> str:
    config = _convert(_load(path), _OnGpu, path, '{"layerTypesOnGPU": ["kSOFTMAX"], "layersOnGPU": [0, 7]}')
    selectors = [f"type:{_layer_type(it)}" for it in config.types if it != ""]
    selectors += [f"#{it}" if str(it).isdigit() else str(it) for it in config.layers if it != ""]
    reading.set(layer_devices=[(selector, "gpu") for selector in selectors])
    if any(it.startswith("#") for it in selectors):
        message = "Layer numbers count the layers of the model as it is. Add --no-simplify, and --max-pieces 1."
        reading.report("layers_by_number", message)
    return f"{counted(len(selectors), 'rule')} for layers that stay on the GPU"


def read_plugins(reading: Reading, path: Path) -> str:
    libraries = _convert(_load(path), dict[str, list[str]], path, '{"libplugin.so": [""]}')
    reading.add("plugins", *(str(locate(library, path.parent)) for library in libraries))
    if libraries:
        message = (
            "The libraries of --pluginConfig are loaded as TensorRT plugins. One that has only DriveWorks' dwDNNPlugin "
            "interface registers nothing, and its layers will not parse: port it to IPluginV2 or IPluginV3."
        )
        reading.report("driveworks_plugins", message)
    return counted(len(libraries), "plugin file")
