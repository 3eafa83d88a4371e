"""An engine that finds no GPU memory is not a wrong one."""

from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from msgspec import to_builtins

from buildprof.runtime import buildprof_runtime
from buildprof.runtime.buildprof_runtime import OutOfGpuMemory
from buildprof.schema.trials import ChainPiece
from buildprof.trt_worker import run
from buildprof.trt_worker.stamped_log import StampedLog
from tests.support import parse
from tests.trt_worker import host_runtime

ALLOCATOR = "[defaultAllocator.cpp::allocate::57] Error Code 1: Cuda Runtime (In allocate at defaultAllocator.cpp:57)"
NO_MEMORY = "[executionContext.cpp::initializeExecutionContext::625] Error Code 2: OutOfMemory (Requested size was 9.)"
NOT_RUN = {"unsupported": str(OutOfGpuMemory())}  # the executor knows it by these words


@pytest.fixture
def log():
    return StampedLog()


@pytest.fixture
def answer(tmp_path, monkeypatch, log):
    monkeypatch.setattr(run, "Cuda", host_runtime.HostCuda)
    monkeypatch.setattr(run, "_WARM_UP_SECONDS", 0)
    onnx.save(parse("g (float[n,3] x) => (float[n,3] y) { y = Neg(x) }"), plan := tmp_path / "model.engine")
    run.save_arrays(inputs := str(tmp_path / "in.npz"), {"x": np.ones((2, 3))})
    request = {"pieces": to_builtins([ChainPiece(str(plan))]), "outputs": ["y"], "iterations": 1, "cuda_graph": False}
    request["cases"] = [(inputs, str(tmp_path / "out.npz"))]
    return lambda **more: run.run_engines(host_runtime.tensorrt(10), None, log, request | more)


def failing(log, *errors):
    def call(*_):
        for error in errors:
            log.write("E", error)

    return call


@pytest.mark.parametrize(
    ("owner", "call"), [(host_runtime.Engine, "create_execution_context"), (host_runtime.Context, "execute_async_v3")]
)
def test_any_of_tensorrts_errors_may_say_that_memory_ran_out(answer, log, monkeypatch, owner, call):
    monkeypatch.setattr(owner, call, failing(log, ALLOCATOR, NO_MEMORY))
    assert answer() == NOT_RUN


def test_another_error_is_still_the_engines(answer, log, monkeypatch):
    monkeypatch.setattr(host_runtime.Context, "execute_async_v3", failing(log, "an illegal memory access"))
    assert answer() == {"failed": "model.engine failed to run (an illegal memory access)"}


def test_so_may_the_driver(answer, monkeypatch):
    driver = Mock(**{"cuMemAlloc_v2.return_value": 2})
    for call in ("DeviceGet", "DevicePrimaryCtxRetain", "CtxPushCurrent_v2", "CtxPopCurrent_v2", "StreamCreate"):
        getattr(driver, f"cu{call}").return_value = 0
    monkeypatch.setattr(buildprof_runtime, "driver", lambda: driver)
    monkeypatch.setattr(run, "Cuda", buildprof_runtime.Cuda)
    assert answer() == NOT_RUN


@pytest.mark.parametrize(("automatic", "budget"), [(400, 400), (-5, 0)])
def test_an_engine_that_streams_its_weights_gets_a_budget_before_its_context(answer, monkeypatch, automatic, budget):
    budgets = []

    class Streaming(host_runtime.Engine):
        streamable_weights_size = weight_streaming_budget_v2 = 1000

        def get_weight_streaming_automatic_budget(self):
            return automatic

        def create_execution_context(self, *strategy):
            budgets.append(self.weight_streaming_budget_v2)
            return super().create_execution_context(*strategy)

    monkeypatch.setattr(host_runtime, "Engine", Streaming)
    assert (answer(cuda_graph=True)["cuda_graph"], budgets) == (False, [budget])
