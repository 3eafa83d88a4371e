"""What a command means for its model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from buildprof.schema.findings import Finding
from buildprof.schema.settings import Rules, split_format
from buildprof.schema.shapes import Dims, Profile, ShapeRange
from buildprof.trt_worker.network import fits_wildcard, selects
from buildprof.util.errors import suggest
from buildprof.util.units import listed

from .command import Command
from .interface import Interface

_MADE_UP_RANGE = 4.0  # trtexec's own choice for most tensors
_REBUILDS = (
    "onnxruntime builds at the first inference, and again for each shape outside those that it has seen. "
    "Give trt_profile_min_shapes, trt_profile_opt_shapes and trt_profile_max_shapes."
)


def bind(command: Command, model: Interface | None) -> Command:
    """The command with formats by tensor name, the batch size as shapes, and the traps that only the model shows."""
    findings = list(command.findings)
    if command.builds and _lacks_scales(command, model):
        message = (
            f"INT8 has no calibration cache, so{'' if model else ' unless the model has Q/DQ nodes,'} its scales "
            "are made up, and the engine is only good for timing. Give a cache, or a quantized model."
        )
        findings.append(Finding("int8_uncalibrated", message))
    if model is None:
        if command.builds and not command.profiles and command.batch_size is None:
            fate = _REBUILDS if command.tool == "onnxruntime" else "each dynamic dimension becomes 1 for good."
            message = f"No shapes are given. If the model has dynamic inputs, {fate}"
            findings.append(Finding("dynamic_without_shapes", message, "note"))
        return replace(command, findings=tuple(findings))
    if command.batch_size:
        command = _with_batch(command, command.batch_size, model, findings)
    settings = command.settings
    named = dict(settings.input_formats + settings.output_formats)
    if unknown := [name for name in named if name not in model.types and name[0] not in "*#"]:
        message = f"The model has no input or output named '{unknown[0]}'. {suggest(unknown[0], model.types)}"
        findings.append(Finding("model_mismatch", message, "error"))
    settings = replace(
        settings,
        input_formats=_by_name(settings.input_formats, named, list(model.inputs), model, findings),
        output_formats=_by_name(settings.output_formats, named, model.outputs, model, findings),
    )
    findings += [*_shape_findings(command, model), *_unmatched(command, model)]
    return replace(command, settings=settings, findings=tuple(findings))


def as_the_tool_builds(command: Command, model: Interface) -> Command:
    """With what the tools make up where a command is silent: dynamic dimensions of 1, and INT8 ranges."""
    profiles = command.profiles
    if command.tool != "onnxruntime":  # which takes the shapes that it is fed
        profiles = tuple(it | _made_up_shapes(it, model) for it in profiles or [{}])
    settings = command.settings
    if _lacks_scales(command, model):
        settings = replace(settings, tensor_ranges=(("*", _MADE_UP_RANGE),))
    return replace(command, settings=settings, profiles=tuple(filter(None, profiles)))


def _lacks_scales(command: Command, model: Interface | None) -> bool:
    settings = command.settings
    return settings.int8 and not (settings.calibration_cache or settings.tensor_ranges or (model and model.quantized))


def _fixed(dims: Dims) -> ShapeRange:
    return ShapeRange(dims, dims, dims)


def _ones(model: Interface, name: str) -> Dims:
    return tuple(dim if isinstance(dim, int) else 1 for dim in model.inputs[name])


def _made_up_shapes(profile: Profile, model: Interface) -> Profile:
    unshaped = [name for name in model.dynamic if not any(fits_wildcard(given, name) for given in profile)]
    return {name: _fixed(_ones(model, name)) for name in unshaped}


def _with_batch(command: Command, size: int, model: Interface, findings: list[Finding]) -> Command:
    batched = [name for name in model.dynamic if not isinstance(model.inputs[name][0], int)]
    if not batched and any(dims[:1] not in ([], [size]) for dims in model.inputs.values()):
        message = f"No effect: --batchSize={size}. The model fixes its batch size: export it with this one, or dynamic."
        findings.append(Finding("setting_ignored", message))
    if vague := [name for name in batched if not all(isinstance(dim, int) for dim in model.inputs[name][1:])]:
        message = f"Besides the batch, the dynamic dimensions of {listed(vague)} become 1. Give diagnose --shapes."
        findings.append(Finding("dynamic_without_shapes", message))
    profile = {name: _fixed((size, *_ones(model, name)[1:])) for name in batched}
    return replace(command, profiles=(profile,) if profile else ())


def _by_name(
    rules: Rules, named: dict[str, str], tensors: Sequence[str], model: Interface, findings: list[Finding]
) -> Rules:
    """A format for each of the tensors, or none at all where that changes nothing."""
    own = dict(rules)
    if (count := sum(name.startswith("#") for name in own)) not in (0, len(tensors)):
        message = f"{count} formats are given for {listed(list(tensors))}. Give one for each, or one for all."
        findings.append(Finding("model_mismatch", message, "error"))
    formats = []
    for index, name in enumerate(tensors):
        data_type, layouts = split_format(named.get(name) or own.get(f"#{index}") or own.get("*") or "chw")
        formats.append((name, f"{data_type or model.types[name]}:{'+'.join(layouts)}"))
    return () if all(text == f"{model.types[name]}:chw" for name, text in formats) else tuple(formats)


def _shape_findings(command: Command, model: Interface) -> Iterator[Finding]:
    for given in dict.fromkeys(name for profile in command.profiles for name in profile):
        if not any(fits_wildcard(given, name) for name in model.inputs):
            message = f"The model has no input '{given}'. {suggest(given, model.inputs)}"
            yield Finding("model_mismatch", message, "error")
    if unshaped := dict(item for it in command.profiles or [{}] for item in _made_up_shapes(it, model).items()):
        shapes = listed([f"{name} {shape}" for name, shape in unshaped.items()])
        message = f"Dynamic inputs have no shapes, so the engine takes only {shapes}. Give your real shapes."
        if command.tool == "onnxruntime":
            fate = "onnxruntime stops. Add them to all three trt_profile_*_shapes." if command.profiles else _REBUILDS
            message = f"No shapes are given for {listed(list(unshaped))}, so {fate}"
        yield Finding("dynamic_without_shapes", message)
    all_static = all(
        shape.opt == _ones(model, name) for it in command.profiles for name, shape in it.items() if name in model.inputs
    )
    if command.profiles and not model.dynamic and command.tool == "trtexec":
        remedy = "Leave them out." if all_static else "Export the model with dynamic axes."
        yield Finding("shapes_on_static_model", f"trtexec stops when a static model is given shapes. {remedy}")


def _unmatched(command: Command, model: Interface) -> Iterator[Finding]:
    settings = command.settings
    rules = settings.layer_precisions + settings.layer_output_types + settings.layer_devices
    selectors = [it for it, _ in rules] + [f"tensor:{name}" for name, _ in settings.tensor_ranges]
    nodes = set(model.nodes)

    def matches(selector: str) -> bool:
        if selector.startswith("tensor:"):
            return selector.removeprefix("tensor:") in model.tensors
        return selector in nodes or selector.startswith(("#", "type:")) or any(selects(selector, it) for it in nodes)

    if idle := [it.removeprefix("re:").removeprefix("tensor:") for it in dict.fromkeys(selectors) if not matches(it)]:
        message = (
            f"Nothing in the model is named {listed(idle)}, so that rule may do nothing. Use the ONNX names, whole."
        )
        yield Finding("rule_matches_nothing", message)
