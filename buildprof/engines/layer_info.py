"""An engine's layer list: the JSON of TensorRT's inspector, which `trtexec --exportLayerInfo` saves."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec

from buildprof.schema.bindings import Binding

_METADATA = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f\s]*(?:\[|$))", re.DOTALL)
_DTYPES = {
    r"bf16|bfloat16": "bfloat16",
    r"fp16|half|float16": "float16",
    r"fp8|e4m3": "float8e4m3fn",
    r"fp4|e2m1": "float4e2m1",
    r"fp32|float|float32": "float32",
    **{name: name for name in ("uint8", "int8", "int4", "int32", "int64", "bool")},
}
_WEIGHT_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "float8e4m3fn": 8, "float4e2m1": 4, "int8": 8, "int4": 4}
# Outside strings: inf and nan as C++ prints them, and the comma that an edit leaves at the end of a list.
_FLAWS = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")|(-?\b(?:inf|nan)\b)|,(?=\s*[\]}])')
_MODES: dict[str, Literal["input", "output"]] = {"input": "input", "output": "output"}


class Weights(NamedTuple):
    dtype: str
    values: int

    @property
    def bytes(self) -> int:
        return self.values * _WEIGHT_BITS[self.dtype] // 8


@dataclass(frozen=True)
class EngineLayer:
    name: str
    kind: str | None = None
    nodes: tuple[str, ...] = ()  # the ONNX nodes that its metadata names
    weights: tuple[Weights, ...] | None = None  # None: the list does not say
    precision: str | None = None  # of its first output

    @property
    def parameters(self) -> int:
        return sum(it.values for it in self.weights or ())

    @property
    def compiled(self) -> bool:
        """Made by TensorRT's graph compiler, which may keep weights without listing them."""
        return self.kind == "Myelin" or "{ForeignNode[" in self.name or "_myl" in self.name


@dataclass(frozen=True)
class LayerList:
    layers: tuple[EngineLayer, ...] = ()
    bindings: tuple[Binding, ...] | None = None
    cut_short: bool = False


def parse_layer_info(text: str) -> LayerList:
    """Raises ValueError, which completes the sentence "It ...", for text that is no layer list."""
    text = text.replace("\xa0", " ")
    start = re.search(r'\A\s*\[\s*[{"]|\{\s*"', text)  # after any heading
    text = _FLAWS.sub(lambda it: it[1] or ("null" if it[2] else ""), text[start.start() if start else 0 :].lstrip())
    decoder = json.JSONDecoder(strict=False)  # 8.6 leaves the separators in Metadata unescaped
    cut_short = False
    try:
        data = decoder.raw_decode(text)[0]
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    except json.JSONDecodeError as error:
        data, cut_short = {"Layers": list(_leading_layers(text, decoder))}, True
        if not data["Layers"]:
            problem = f"is not JSON (line {error.lineno}: {error.msg})" if text.strip() else "is empty"
            raise ValueError(problem) from None
    top = data if isinstance(data, dict) else {"Layers": data}
    seen: set[str] = set()
    layers = tuple(filter(None, (_layer(item, seen) for item in _items(top, "Layers"))))
    if not layers and not (top is data and top.get("Layers") == []):
        raise ValueError('has no list of "Layers"')
    return LayerList(layers, _bindings(top), cut_short)


def dtype_in(text: object) -> str | None:
    """From `Half`, or from `Channel major FP16 format where channel % 8 == 0`."""
    return next((name for words, name in _DTYPES.items() if re.search(rf"\b(?:{words})\b", str(text), re.I)), None)


def _leading_layers(text: str, decoder: json.JSONDecoder) -> Iterator[Any]:
    """The layers that are whole in a list that is not."""
    gap = re.compile(r"\s*,\s*")
    found = re.search(r'"Layers"\s*:\s*\[\s*', text)
    while found:
        try:
            item, end = decoder.raw_decode(text, found.end())
        except (ValueError, RecursionError):
            return
        yield item
        found = gap.match(text, end)


def _items(holder: dict[str, Any], key: str) -> list[Any]:
    return value if isinstance(value := holder.get(key), list) else []


def _tensors(holder: dict[str, Any], key: str) -> list[dict[str, Any]]:
    return [it for it in _items(holder, key) if isinstance(it, dict) and isinstance(it.get("Name"), str)]


def _dtype(tensor: dict[str, Any]) -> str | None:
    return dtype_in(tensor.get("Format/Datatype") or tensor.get("Datatype") or tensor.get("DataType"))


def _shape(tensor: dict[str, Any]) -> tuple[int, ...] | None:
    try:
        return tuple(max(-1, it) for it in msgspec.convert(tensor.get("Dimensions"), list[int], strict=False))
    except (msgspec.ValidationError, UnicodeError):
        return None


def _count(value: Any) -> int:
    try:
        return msgspec.convert(value.get("Count"), int, strict=False) if isinstance(value, dict) else 0
    except (msgspec.ValidationError, UnicodeError):
        return 0


def _layer(item: Any, seen: set[str]) -> EngineLayer | None:
    if isinstance(item, dict) and "Name" not in item and "timeMs" in item:  # trtexec --exportProfile
        item = item.get("name")
    if isinstance(item, str):
        return EngineLayer(item)
    if not isinstance(item, dict) or not isinstance(item.get("Name"), str):
        return None
    kind, outputs = item.get("LayerType"), _tensors(item, "Outputs")
    return EngineLayer(
        item["Name"],
        kind if isinstance(kind, str) else None,
        tuple(dict.fromkeys(_METADATA.findall(str(item.get("Metadata", ""))))),
        tuple(sorted(_weights(item, seen))) if kind else None,
        _dtype(outputs[0]) if outputs else None,
    )


def _weights(layer: dict[str, Any], seen: set[str]) -> Iterator[Weights]:
    """Indices and lone numbers are left out, as they are from the model's count."""
    least = 2 if layer.get("LayerType") == "Constant" else 1
    for value in layer.values():
        if (count := _count(value)) >= least and (dtype := dtype_in(value.get("Type"))) in _WEIGHT_BITS:
            yield Weights(dtype, count)
    for constant in _tensors(layer, "Constants"):
        dtype, shape = _dtype(constant), _shape(constant)
        if constant["Name"] not in seen and dtype in _WEIGHT_BITS and shape and min(shape) > 0 and max(shape) > 1:
            seen.add(constant["Name"])
            yield Weights(dtype, math.prod(shape))


def _bindings(top: dict[str, Any]) -> tuple[Binding, ...] | None:
    if "I/O Tensors" in top:  # TensorRT 11
        return tuple(
            Binding(it["Name"], _MODES.get(str(it.get("IOMode")).lower().removeprefix("k")), _dtype(it), _shape(it))
            for it in _tensors(top, "I/O Tensors")
        )
    if not isinstance(top.get("Bindings"), list):
        return None
    # TensorRT 8 repeats every binding for each profile.
    names = (re.sub(r" \[profile \d+\]$", "", name) for name in top["Bindings"] if isinstance(name, str))
    bindings = {name: Binding(name) for name in names}
    for mode, key in zip(_MODES.values(), ("Inputs", "Outputs"), strict=True):
        for layer in _tensors(top, "Layers"):
            for tensor in _tensors(layer, key):
                if (known := bindings.get(tensor["Name"])) and (known.mode != mode or known.shape is None):
                    # The compiler's kernels, which give no Location, see tensors in shapes of their own.
                    shape = _shape(tensor) if "Location" in tensor else None
                    bindings[known.name] = Binding(known.name, mode, _dtype(tensor), shape)
    return tuple(bindings.values())
