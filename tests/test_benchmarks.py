"""The parts of the benchmarks that only a GPU would reach, where a fault costs a long run its results."""

import sys
from contextlib import closing

import onnx

import buildprof
from benchmarks.latency import LatencyMeter
from benchmarks.timed import save, saved
from buildprof.examples.patterns import LENGTH, WIDTH
from tests.support import mlp, model_of
from tests.trt_worker import host_tensorrt


def test_the_latency_meter_times_a_run_and_a_bare_engine(tmp_path, monkeypatch):
    host_tensorrt.offer(tmp_path, monkeypatch)
    onnx.save(model_of(mlp, 2), model := tmp_path / "model.onnx")
    buildprof.diagnose(model, out=(run := tmp_path / "run"))
    save(options := tmp_path / "options.json", {"shapes": {"x": {"opt": [1, LENGTH, WIDTH]}}})
    engines = [(run, tmp_path / "run.json"), (run / "engines/model.engine", tmp_path / "bare.json")]
    with closing(LatencyMeter("tensorrt", sys.executable, 60)) as meter:
        meter.measure(model, options, engines)
    assert all(saved(result)["ms"] > 0 for _, result in engines)
