"""Differences between TensorRT's versions. The stand-ins hold only names: no test here builds anything."""

import ast
import enum
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import msgspec
import pytest

import buildprof.trt_worker
from buildprof import Settings
from buildprof.trt_worker import configure
from buildprof.trt_worker.channel import Refusal
from buildprof.trt_worker.gpu import Gpu
from buildprof.trt_worker.network import apply_to_network

LASTING_FLAGS = "TF32 SPARSE_WEIGHTS REFIT VERSION_COMPATIBLE GPU_FALLBACK DIRECT_IO"
CLASSIC_FLAGS = f"{LASTING_FLAGS} FP16 INT8 FP8 OBEY_PRECISION_CONSTRAINTS PREFER_PRECISION_CONSTRAINTS"
CLASSIC_SOURCES = "CUBLAS CUBLAS_LT CUDNN EDGE_MASK_CONVOLUTIONS JIT_CONVOLUTIONS"


def tensorrt(flags, network_flags, sources, **more):
    names = {"BuilderFlag": flags, "NetworkDefinitionCreationFlag": network_flags, "TacticSource": sources}
    names |= {"ProfilingVerbosity": "LAYER_NAMES_ONLY NONE DETAILED", "HardwareCompatibilityLevel": "NONE AMPERE_PLUS"}
    names |= {"DeviceType": "GPU DLA", "EngineCapability": "STANDARD SAFETY DLA_STANDALONE"}
    names |= {"DataType": "FLOAT HALF INT8 INT32", "TensorFormat": "LINEAR CHW2 HWC8"}
    names |= {"LayerType": "CONVOLUTION ACTIVATION SHAPE", "PreviewFeature": "PROFILE_SHARING_0806"}
    if "STRONGLY_TYPED" in network_flags:
        names |= {
            "RuntimePlatform": "SAME_AS_BUILD WINDOWS_AMD64",
            "TilingOptimizationLevel": "NONE FAST MODERATE FULL",
        }
    enums = {name: enum.IntEnum(name, members, start=0) for name, members in names.items()}
    return SimpleNamespace(**enums, MemoryPoolType=SimpleNamespace(WORKSPACE="workspace"), **more)


V8 = tensorrt(CLASSIC_FLAGS, "EXPLICIT_BATCH", CLASSIC_SOURCES, IInt8EntropyCalibrator2=object)
V10 = tensorrt(
    f"{CLASSIC_FLAGS} BF16 INT4 STRIP_PLAN",
    "EXPLICIT_BATCH STRONGLY_TYPED",
    CLASSIC_SOURCES,
    IInt8EntropyCalibrator2=object,
)
V11 = tensorrt(LASTING_FLAGS, "STRONGLY_TYPED", "EDGE_MASK_CONVOLUTIONS JIT_CONVOLUTIONS")
OLD_CONFIG = SimpleNamespace(builder_optimization_level=3, avg_timing_iterations=1, max_aux_streams=-1)
NEW_CONFIG = SimpleNamespace(**vars(OLD_CONFIG), max_num_tactics=-1, l2_limit_for_tiling=0)


def test_each_version_says_what_it_lacks(monkeypatch):
    monkeypatch.setattr(configure, "first_gpu", lambda: Gpu("A10", "sm86"))
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    assert "dla_core" in configure.missing_settings(V10, NEW_CONFIG, True)
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    newer = {"bf16", "int4", "max_tactics", "strongly_typed", "runtime_platform", "tiling_level"}
    newer |= {"strip_weights", "tiling_l2_bytes", "build_route"}
    assert set(configure.missing_settings(V8, OLD_CONFIG, True)) == newer
    assert configure.missing_settings(V10, NEW_CONFIG, True) == ["build_route"]
    assert {"fp16", "precision_constraints", "calibration_cache"} < set(
        configure.missing_settings(V11, NEW_CONFIG, True)
    )


@pytest.mark.parametrize(("target", "lacked"), [("sm75", {"bf16"}), ("sm80", set()), ("sm103", {"int8"})])
def test_a_precision_needs_a_gpu_that_has_it(monkeypatch, target, lacked):
    monkeypatch.setattr(configure, "first_gpu", lambda: Gpu("", target))
    assert {"bf16", "int8"}.intersection(configure.missing_settings(V10, NEW_CONFIG, True)) == lacked


def test_a_build_route_is_set_where_there_are_any_and_a_refusal_is_heard():
    for routes, lacked in (("", True), ('{"knobs": 1}', False)):
        config = SimpleNamespace(all_build_routes=routes)
        assert ("build_route" in configure.missing_settings(V11, config, True)) == lacked
    config, _ = configured(V11, build_route="-a=1 -b=2", tiling_l2_bytes=4096)
    assert (config.build_route, config.l2_limit_for_tiling) == ("-a=1 -b=2", 4096)
    type(config).build_route = property(lambda _: "", lambda *_: None)
    with pytest.raises(Refusal, match="build route"):
        configure.apply_settings(V11, Mock(), config, msgspec.to_builtins(Settings(build_route="-c=3")))


@pytest.mark.parametrize(("trt", "strong", "flags"), [(V8, False, 1), (V10, True, 2), (V11, False, 0), (V11, True, 1)])
def test_network_flags(trt, strong, flags):
    assert configure.network_flags(trt, {"strongly_typed": strong}) == flags


@pytest.mark.parametrize(("trt", "mask"), [(V10, 16), (V11, 2)])
def test_tactic_sources_are_found_by_name(trt, mask):
    config, settings = Mock(), Settings(tactic_sources=("JIT_CONVOLUTIONS",), tf32=False, max_tactics=2)
    configure.apply_settings(trt, Mock(), config, msgspec.to_builtins(settings))
    config.set_tactic_sources.assert_called_once_with(mask)
    config.clear_flag.assert_called_once_with(trt.BuilderFlag.TF32)
    assert config.max_num_tactics == 2


def configured(trt, **values):
    config = Mock()
    configure.apply_settings(trt, Mock(num_DLA_cores=2), config, msgspec.to_builtins(Settings(**values)))
    return config, {call.args[0].name for call in config.set_flag.call_args_list}


def test_named_settings_reach_the_config():
    config, flags = configured(
        V10,
        refit=True,
        builder_flags=("DIRECT_IO",),
        tiling_level=2,
        profiling_verbosity="detailed",
        preview_features=(("FASTER_DYNAMIC_SHAPES_0805", True), ("PROFILE_SHARING_0806", False)),
    )
    assert flags == {"REFIT", "DIRECT_IO"}
    assert (config.tiling_optimization_level.name, config.profiling_verbosity.name) == ("MODERATE", "DETAILED")
    config.set_preview_feature.assert_called_once_with(V10.PreviewFeature.PROFILE_SHARING_0806, False)
    with pytest.raises(Refusal, match="SAME_COMPUTE_CAPABILITY"):
        configured(V8, hardware_compatibility="same_compute_capability")


def test_a_dla_gets_the_flags_that_it_needs():
    config, flags = configured(V10, dla_core=1, dla_standalone=True)
    assert flags == {"PREFER_PRECISION_CONSTRAINTS", "DIRECT_IO"}
    assert (config.DLA_core, config.engine_capability.name) == (1, "DLA_STANDALONE")
    assert configured(V10, dla_core=0, gpu_fallback=True, precision_constraints="obey")[1] == {
        "OBEY_PRECISION_CONSTRAINTS",
        "GPU_FALLBACK",
    }
    with pytest.raises(Refusal, match="no DLA core 2"):
        configured(V10, dla_core=2)


def applied_to_network(trt, **values):
    """x -> conv -> a -> relu -> y, and a -> size -> n."""
    tensors = {
        name: SimpleNamespace(name=name, dtype=trt.DataType[kind], is_shape_tensor=name == "n", dynamic_range=None)
        for name, kind in {"x": "FLOAT", "a": "FLOAT", "y": "FLOAT", "n": "INT32"}.items()
    }
    layers = {}
    for name, kind, output in [("conv", "CONVOLUTION", "a"), ("relu", "ACTIVATION", "y"), ("size", "SHAPE", "n")]:
        layers[name] = Mock(type=trt.LayerType[kind], num_outputs=1, precision=None)
        layers[name].name, layers[name].get_output = name, [tensors[output]].__getitem__
    network, config = Mock(num_layers=3, num_inputs=1, num_outputs=1), Mock()
    network.get_layer = list(layers.values()).__getitem__
    network.get_input, network.get_output = [tensors["x"]].__getitem__, [tensors["y"]].__getitem__
    apply_to_network(trt, network, config, msgspec.to_builtins(Settings(**values)))
    return layers, tensors, config


@pytest.mark.parametrize("selector", ["conv", "c*", "re:c.n[uv]", "#0", "type:kConvolution", "tensor:a"])
def test_each_kind_of_selector_finds_its_layer(selector):
    layers, _, config = applied_to_network(
        V10,
        layer_precisions=(("*", "fp16"), (selector, "fp32")),
        layer_output_types=((selector, "fp16"),),
        layer_devices=((selector, "gpu"),),
    )
    assert [layer.precision for layer in layers.values()] == [V10.DataType.FLOAT, V10.DataType.HALF, None]
    layers["conv"].set_output_type.assert_called_once_with(0, V10.DataType.HALF)
    layers["relu"].set_output_type.assert_not_called()
    config.set_device_type.assert_called_once_with(layers["conv"], V10.DeviceType.GPU)


@pytest.mark.parametrize(("trt", "kind", "is_set"), [(V8, "DEQUANTIZE", 1), (V8, "SHAPE", 0), (V10, "DEQUANTIZE", 0)])
def test_version_8_gets_the_int8_flag_for_a_network_with_q_dq_layers(trt, kind, is_set):
    network, config = Mock(num_layers=1, num_inputs=0, num_outputs=0), Mock()
    network.get_layer(0).type.name = kind
    apply_to_network(trt, network, config, msgspec.to_builtins(Settings()))
    assert [call.args for call in config.set_flag.call_args_list] == [(trt.BuilderFlag.INT8,)] * is_set


def test_formats_and_ranges_reach_their_tensors():
    formats = {"input_formats": (("#0", "fp16:chw+hwc8"),), "output_formats": (("elsewhere", "int8:chw"),)}
    _, tensors, _ = applied_to_network(V10, tensor_ranges=(("a", 6.0), ("*", 4.0)), **formats)
    assert (tensors["x"].dtype.name, tensors["x"].allowed_formats, tensors["y"].dtype.name) == ("HALF", 5, "FLOAT")
    assert [tensors[name].dynamic_range for name in "xan"] == [(-4, 4), (-6, 6), None]
    with pytest.raises(Refusal, match="strongly typed"):
        applied_to_network(V11, **formats)


@pytest.mark.parametrize(
    "path", sorted(Path(buildprof.trt_worker.__file__).parent.glob("*.py")), ids=lambda path: path.name
)
def test_the_worker_stands_alone_in_python_38(path):
    tree = ast.parse(path.read_text(), feature_version=(3, 8))
    imported = [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert not [name for name in imported if name.startswith("buildprof")]
