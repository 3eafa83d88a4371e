"""The settings that go on a parsed network's layers and tensors."""

from __future__ import annotations

import re
from typing import Any

from .channel import Message, Refusal

_TYPE_NAMES = {"fp32": "FLOAT", "fp16": "HALF"}  # the others are spelled alike


def member(trt: Any, enum: str, name: str) -> Any:
    found = getattr(getattr(trt, enum), name.upper(), None)
    if found is None:
        raise Refusal(f"This TensorRT has no {enum}.{name.upper()}. Leave that setting out, or use a newer one.")
    return found


def selects(selector: str, name: str) -> bool:
    if selector.startswith("re:"):
        return name == selector[3:] or re.fullmatch(selector[3:], name) is not None
    return fits_wildcard(selector, name)


def fits_wildcard(pattern: str, name: str) -> bool:
    if "*" not in pattern:
        return name == pattern
    return re.fullmatch(".*".join(map(re.escape, re.split(r"\*+", pattern))), name) is not None


def _allow_the_models_int8(trt: Any, network: Any, config: Any) -> None:
    """TensorRT 8 refuses Q/DQ layers without the flag, which quantizes nothing else in a network that has them."""
    if not hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED") and hasattr(trt.BuilderFlag, "INT8"):
        kinds = (network.get_layer(index).type.name for index in range(network.num_layers))
        if any(kind in ("QUANTIZE", "DEQUANTIZE") for kind in kinds):
            config.set_flag(trt.BuilderFlag.INT8)


def apply_to_network(trt: Any, network: Any, config: Any, settings: Message) -> None:
    if not settings.get("fp8"):
        _allow_the_models_int8(trt, network, config)
    wanted = ("layer_precisions", "layer_output_types", "layer_devices", "tensor_ranges")
    count = network.num_layers if any(settings.get(name) for name in wanted) else 0
    layers = [network.get_layer(index) for index in range(count)]
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    # Found before any type is set, since setting one changes those that TensorRT infers after it.
    floats = [[place for place, tensor in enumerate(_outputs(layer)) if _is_float(tensor)] for layer in layers]
    _apply_ranges([*inputs, *(it for layer in layers for it in _outputs(layer))], settings.get("tensor_ranges", ()))
    precisions, output_types, devices = (_Rules(settings.get(name, ())) for name in wanted[:3])
    for index, layer in enumerate(layers):
        precision = precisions.value_for(layer, index)
        if precision and 0 in floats[index]:
            layer.precision = _data_type(trt, precision)
        places = [] if layer.type.name == "CAST" else floats[index]  # a Cast has its own type, and refuses another
        for place in places:
            types = output_types.value_for(layer, index, place).split("+")
            if types[0]:
                layer.set_output_type(place, _data_type(trt, types[min(place, len(types) - 1)]))
        device = devices.value_for(layer, index)
        if device:
            config.set_device_type(layer, member(trt, "DeviceType", device))
    _apply_formats(trt, inputs, outputs, settings)


def _outputs(layer: Any) -> list[Any]:
    return [layer.get_output(place) for place in range(layer.num_outputs)]


def _is_float(tensor: Any) -> bool:
    """Forcing a precision on index or shape arithmetic fails the build."""
    return tensor is not None and not tensor.is_shape_tensor and tensor.dtype.name in ("FLOAT", "HALF", "BF16")


def _data_type(trt: Any, name: str) -> Any:
    return member(trt, "DataType", _TYPE_NAMES.get(name, name))


class _Rules:
    """The last one that matches holds. Hundreds may each name one layer, so those are looked up."""

    def __init__(self, rules: list[list[str]]) -> None:
        self._values = [value for _, value in rules]
        self._by_name = {selector: at for at, (selector, _) in enumerate(rules)}
        self._patterns = [(at, it) for at, (it, _) in enumerate(rules) if re.search(r"\*|^(re:|type:|tensor:)", it)]

    def value_for(self, layer: Any, index: int, place: int = 0) -> str:
        found = [self._by_name.get(name, -1) for name in (layer.name, f"#{index}")]
        found += [at for at, selector in self._patterns if _matches(selector, layer, place)]
        return self._values[max(found)] if max(found) >= 0 else ""


def _matches(selector: str, layer: Any, place: int) -> bool:
    kind, _, rest = selector.partition(":")
    return (
        selects(selector, layer.name)
        or (kind == "type" and _is_of_type(layer, rest))
        or (kind == "tensor" and place < layer.num_outputs and layer.get_output(place).name == rest)
    )


def _is_of_type(layer: Any, wanted: str) -> bool:
    """By its number, or by its name in Python or C++."""
    name = layer.type.name.replace("_", "")
    return wanted.replace("_", "").upper() in (name, f"K{name}", str(int(layer.type)))


def _apply_ranges(tensors: list[Any], rules: list[tuple[str, float]]) -> None:
    ranges = dict(rules)
    for tensor in filter(_is_float, tensors if ranges else ()):
        magnitude = ranges.get(tensor.name, ranges.get("*"))
        if magnitude:
            tensor.dynamic_range = (-magnitude, magnitude)


def _apply_formats(trt: Any, inputs: list[Any], outputs: list[Any], settings: Message) -> None:
    """A name counts on both sides, since an output of one piece may be an input of the next."""
    own_rules = dict(settings.get("input_formats", ())), dict(settings.get("output_formats", ()))
    named = {**own_rules[0], **own_rules[1]}
    typed_by_model = settings.get("strongly_typed") or not hasattr(trt.BuilderFlag, "FP16")
    for tensors, rules in zip((inputs, outputs), own_rules):
        for index, tensor in enumerate(tensors):
            text = named.get(tensor.name) or rules.get(f"#{index}") or rules.get("*")
            if not text:
                continue
            wanted, _, layouts = text.rpartition(":")
            if wanted and tensor.dtype != _data_type(trt, wanted):
                if typed_by_model:
                    raise Refusal(f"'{tensor.name}' cannot be {wanted} in a strongly typed network. Convert the model.")
                tensor.dtype = _data_type(trt, wanted)
            names = {"linear" if name == "chw" else name for name in layouts.split("+")}
            tensor.allowed_formats = sum(1 << int(member(trt, "TensorFormat", name)) for name in names)
