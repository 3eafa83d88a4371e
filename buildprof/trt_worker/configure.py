"""buildprof's settings in TensorRT's terms. Features are found by name, since their numbers move between versions."""

from __future__ import annotations

import platform
from typing import Any

from .channel import Message, Refusal
from .gpu import first_gpu
from .network import member

_FLAGS = {
    "fp16": "FP16",
    "bf16": "BF16",
    "int8": "INT8",
    "fp8": "FP8",
    "int4": "INT4",
    "sparsity": "SPARSE_WEIGHTS",
    "refit": "REFIT",
    "strip_weights": "STRIP_PLAN",
    "version_compatible": "VERSION_COMPATIBLE",
    "gpu_fallback": "GPU_FALLBACK",
}
_CONFIG_FIELDS = {
    "optimization_level": "builder_optimization_level",
    "max_tactics": "max_num_tactics",
    "timing_iterations": "avg_timing_iterations",
    "max_aux_streams": "max_aux_streams",
    "tiling_l2_bytes": "l2_limit_for_tiling",
}
_CONFIG_ENUMS = {
    "profiling_verbosity": ("profiling_verbosity", "ProfilingVerbosity"),
    "hardware_compatibility": ("hardware_compatibility_level", "HardwareCompatibilityLevel"),
    "runtime_platform": ("runtime_platform", "RuntimePlatform"),
    "tiling_level": ("tiling_optimization_level", "TilingOptimizationLevel"),
}
_FIRST_WITH_BF16 = 80
_WITHOUT_INT8 = "sm103"
_TILING_LEVELS = ("NONE", "FAST", "MODERATE", "FULL")
_DLA = ("dla_core", "gpu_fallback", "dla_standalone", "layer_devices")
_NAMED_BUT_UNUSABLE_ON_RTX = ("version_compatible", "hardware_compatibility", "input_formats", "output_formats")
_PREVIEWS_THAT_BECAME_THE_RULE = ("_0805", "_0806")


def missing_settings(trt: Any, config: Any, times_tactics: bool) -> list[str]:
    constraints = hasattr(trt.BuilderFlag, "OBEY_PRECISION_CONSTRAINTS")
    present = {
        **{name: hasattr(trt.BuilderFlag, flag) for name, flag in _FLAGS.items()},
        **{name: hasattr(config, field) for name, field in _CONFIG_FIELDS.items()},
        **{name: hasattr(trt, enum) for name, (_, enum) in _CONFIG_ENUMS.items()},
        # A builder with no FP16 flag is always strongly typed.
        "strongly_typed": hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")
        or not hasattr(trt.BuilderFlag, "FP16"),
        "precision_constraints": constraints,
        "layer_precisions": constraints,
        "layer_output_types": constraints,
        "tensor_ranges": hasattr(trt.BuilderFlag, "INT8"),
        "calibration_cache": hasattr(trt, "IInt8EntropyCalibrator2"),
        "timing_cache": times_tactics,
        "build_route": hasattr(config, "all_build_routes") and bool(config.all_build_routes),  # RTX has none to offer
    }
    gpu = first_gpu()
    if gpu and int(gpu.target[2:]) < _FIRST_WITH_BF16:  # there the flag fails the build, so trtexec's --best omits it
        present["bf16"] = False
    if gpu and gpu.target == _WITHOUT_INT8:  # trtexec (10.16) leaves it out of --best there
        present.update(int8=False, tensor_ranges=False, calibration_cache=False)
    if not times_tactics or platform.machine() != "aarch64":  # only Jetson and DRIVE boards have a DLA
        present.update(dict.fromkeys(_DLA, False))
    if not times_tactics:
        present.update(dict.fromkeys(_NAMED_BUT_UNUSABLE_ON_RTX, False))
    if not times_tactics and gpu is None:  # without one, such a build fails
        present.update(refit=False, strip_weights=False)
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
    if settings.get("build_route"):
        config.build_route = settings["build_route"]
        if not config.build_route:  # the bindings do not pass on a refusal
            raise Refusal("TensorRT refused the build route. `trtexec --helpBuildRoute` lists the knobs that it has.")
    builder.max_threads = settings["threads"] or 1
    _apply_named(trt, config, settings)
    if settings.get("dla_core") is not None:
        _apply_dla(trt, builder, config, settings)


def _apply_named(trt: Any, config: Any, settings: Message) -> None:
    for name, (field, enum) in _CONFIG_ENUMS.items():
        value = settings.get(name)
        if value is not None:
            setattr(config, field, member(trt, enum, _TILING_LEVELS[value] if name == "tiling_level" else value))
    for flag in settings.get("builder_flags", ()):
        config.set_flag(member(trt, "BuilderFlag", flag))
    for pool, size in settings.get("memory_pools", ()):
        if settings.get("dla_core") is not None or not pool.startswith("DLA"):
            config.set_memory_pool_limit(member(trt, "MemoryPoolType", pool), size)
    for feature, wanted in settings.get("preview_features", ()):
        if hasattr(trt.PreviewFeature, feature) or (wanted and not feature.endswith(_PREVIEWS_THAT_BECAME_THE_RULE)):
            config.set_preview_feature(member(trt, "PreviewFeature", feature), wanted)


def _apply_dla(trt: Any, builder: Any, config: Any, settings: Message) -> None:
    """With the flags that trtexec and Polygraphy both add for a DLA."""
    if settings["dla_core"] >= builder.num_DLA_cores:
        raise Refusal(f"There is no DLA core {settings['dla_core']}: this device has {builder.num_DLA_cores}.")
    config.default_device_type = trt.DeviceType.DLA
    config.DLA_core = settings["dla_core"]
    if settings.get("dla_standalone"):
        config.engine_capability = trt.EngineCapability.DLA_STANDALONE
    if settings.get("precision_constraints") == "none":
        config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
    if not settings.get("gpu_fallback") and hasattr(trt.BuilderFlag, "DIRECT_IO"):  # reformatting runs on the GPU
        config.set_flag(trt.BuilderFlag.DIRECT_IO)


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
