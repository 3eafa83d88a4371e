"""buildprof's settings in TensorRT's terms. Features are found by name, since their numbers move between versions."""

from __future__ import annotations

import re
from typing import Any

from .channel import Message, Refusal

_FLAGS = {"fp16": "FP16", "bf16": "BF16", "int8": "INT8", "fp8": "FP8"}
_CONFIG_FIELDS = {
    "optimization_level": "builder_optimization_level",
    "max_tactics": "max_num_tactics",
    "timing_iterations": "avg_timing_iterations",
}
_LAYER_TYPES = {"fp32": "FLOAT", "fp16": "HALF", "bf16": "BF16", "int8": "INT8", "fp8": "FP8"}


def missing_settings(trt: Any, config: Any, times_tactics: bool) -> list[str]:
    constraints = hasattr(trt.BuilderFlag, "OBEY_PRECISION_CONSTRAINTS")
    present = {
        **{name: hasattr(trt.BuilderFlag, flag) for name, flag in _FLAGS.items()},
        **{name: hasattr(config, field) for name, field in _CONFIG_FIELDS.items()},
        # A builder with no FP16 flag is always strongly typed.
        "strongly_typed": hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")
        or not hasattr(trt.BuilderFlag, "FP16"),
        "precision_constraints": constraints,
        "layer_precisions": constraints,
        "calibration_cache": hasattr(trt, "IInt8EntropyCalibrator2"),
        "timing_cache": times_tactics,
    }
    return [name for name, found in present.items() if not found]


def tactic_source_bits(trt: Any) -> dict[str, int]:
    return {name: 1 << int(source) for name, source in trt.TacticSource.__members__.items()}


def network_flags(trt: Any, settings: Message) -> int:
    wanted = "STRONGLY_TYPED" if settings.get("strongly_typed") else "EXPLICIT_BATCH"
    flag = getattr(trt.NetworkDefinitionCreationFlag, wanted, None)
    return 0 if flag is None else 1 << int(flag)


def apply_settings(trt: Any, builder: Any, config: Any, settings: Message) -> None:
    for name, flag in _FLAGS.items():
        if settings.get(name):
            config.set_flag(getattr(trt.BuilderFlag, flag))
    if not settings["tf32"]:
        config.clear_flag(trt.BuilderFlag.TF32)
    if settings.get("precision_constraints", "none") != "none":
        config.set_flag(getattr(trt.BuilderFlag, f"{settings['precision_constraints'].upper()}_PRECISION_CONSTRAINTS"))
    for name, field in _CONFIG_FIELDS.items():
        if settings.get(name) is not None:
            setattr(config, field, settings[name])
    if settings["workspace_bytes"] is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings["workspace_bytes"])
    if settings["tactic_sources"] is not None:
        bits = tactic_source_bits(trt)
        if not config.set_tactic_sources(sum(bits.get(name, 0) for name in set(settings["tactic_sources"]))):
            raise Refusal("TensorRT refused these tactic sources.")
    builder.max_threads = settings["threads"] or 1


def apply_targets(trt: Any, config: Any, targets: list[str]) -> None:
    if targets:
        config.num_compute_capabilities = len(targets)
    for index, target in enumerate(targets):
        config.set_compute_capability(getattr(trt.ComputeCapability, target.upper()), index)


def apply_profiles(builder: Any, network: Any, config: Any, profiles: list[Message]) -> None:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    if not any(tensor.is_shape_tensor or -1 in tuple(tensor.shape) for tensor in inputs):
        return
    for shapes in profiles:
        profile = builder.create_optimization_profile()
        for tensor in inputs:
            given = shapes.get(tensor.name, {})
            points = [given.get(point) for point in ("min", "opt", "max")]
            if tensor.is_shape_tensor:
                if not given.get("values"):
                    raise Refusal(f"TensorRT reads the input '{tensor.name}' as a shape, but its values are unknown.")
                profile.set_shape_input(tensor.name, *points)
            elif -1 in tuple(tensor.shape):
                profile.set_shape(tensor.name, *points)
        if config.add_optimization_profile(profile) < 0:
            raise Refusal("TensorRT refused the shape profile.")


def apply_layer_precisions(trt: Any, network: Any, rules: list[list[str]]) -> None:
    patterns = [(re.compile(".*".join(map(re.escape, name.split("*")))), precision) for name, precision in rules]
    for index in range(network.num_layers if patterns else 0):
        layer = network.get_layer(index)
        matches = [precision for pattern, precision in patterns if pattern.fullmatch(layer.name)]
        if matches and _computes_floats(layer):
            data_type = getattr(trt.DataType, _LAYER_TYPES[matches[-1]], None)
            if data_type is None:
                raise Refusal(f"This TensorRT has no {matches[-1]} layers.")
            layer.precision = data_type


def _computes_floats(layer: Any) -> bool:
    """Forcing a precision on index or shape arithmetic fails the build."""
    output = layer.get_output(0) if layer.num_outputs else None
    return output is not None and not output.is_shape_tensor and output.dtype.name in ("FLOAT", "HALF", "BF16")


def cache_only_calibrator(trt: Any, path: str) -> Any:
    """A calibrator that has no data, and answers with the scales of an earlier calibration."""
    with open(path, "rb") as file:
        scales = file.read()
    base = trt.IInt8MinMaxCalibrator if b"MinMax" in scales.split(b"\n")[0] else trt.IInt8EntropyCalibrator2

    class Calibrator(base):  # type: ignore[misc, valid-type]
        def get_batch_size(self) -> int:
            return 1

        def get_batch(self, names: list[str]) -> None:
            return None

        def read_calibration_cache(self) -> bytes:
            return scales

        def write_calibration_cache(self, cache: bytes) -> None:
            pass

    return Calibrator()
