"""Differences between TensorRT's versions. The stand-ins hold only names: no test here builds anything."""

import ast
import enum
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import msgspec
import pytest

import buildprof.worker
from buildprof import Settings
from buildprof.worker import configure
from buildprof.worker.stamped_log import StampedLog
from buildprof.worker.timing_cache import TimingCache

CLASSIC_FLAGS = "FP16 INT8 FP8 TF32 OBEY_PRECISION_CONSTRAINTS PREFER_PRECISION_CONSTRAINTS"
CLASSIC_SOURCES = "CUBLAS CUBLAS_LT CUDNN EDGE_MASK_CONVOLUTIONS JIT_CONVOLUTIONS"


def tensorrt(flags, network_flags, sources, **more):
    names = {"BuilderFlag": flags, "NetworkDefinitionCreationFlag": network_flags, "TacticSource": sources}
    enums = {name: enum.IntEnum(name, members, start=0) for name, members in names.items()}
    return SimpleNamespace(**enums, MemoryPoolType=SimpleNamespace(WORKSPACE="workspace"), **more)


V8 = tensorrt(CLASSIC_FLAGS, "EXPLICIT_BATCH", CLASSIC_SOURCES, IInt8EntropyCalibrator2=object)
V10 = tensorrt(
    f"{CLASSIC_FLAGS} BF16", "EXPLICIT_BATCH STRONGLY_TYPED", CLASSIC_SOURCES, IInt8EntropyCalibrator2=object
)
V11 = tensorrt("TF32", "STRONGLY_TYPED", "EDGE_MASK_CONVOLUTIONS JIT_CONVOLUTIONS")
OLD_CONFIG = SimpleNamespace(builder_optimization_level=3, avg_timing_iterations=1)
NEW_CONFIG = SimpleNamespace(**vars(OLD_CONFIG), max_num_tactics=-1)


def test_each_version_says_what_it_lacks():
    assert set(configure.missing_settings(V8, OLD_CONFIG, True)) == {"bf16", "max_tactics", "strongly_typed"}
    assert configure.missing_settings(V10, NEW_CONFIG, True) == []
    assert {"fp16", "precision_constraints", "calibration_cache"} < set(
        configure.missing_settings(V11, NEW_CONFIG, True)
    )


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


@pytest.mark.parametrize(("accepted", "content"), [(True, b"new"), (False, b"old")])
def test_only_an_accepted_timing_cache_is_written_back(tmp_path, accepted, content):
    path, config = tmp_path / "cache", Mock()
    path.write_bytes(b"old")
    config.set_timing_cache.return_value = accepted
    config.get_timing_cache().serialize.return_value = b"new"
    TimingCache(config, str(path), StampedLog()).save()
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    "path", sorted(Path(buildprof.worker.__file__).parent.glob("*.py")), ids=lambda path: path.name
)
def test_the_worker_stands_alone_in_python_38(path):
    tree = ast.parse(path.read_text(), feature_version=(3, 8))
    imported = [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert not [name for name in imported if name.startswith("buildprof")]
