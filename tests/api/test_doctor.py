import json
import math
import os
import venv
from contextlib import closing

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from buildprof.api.doctor import selftest
from buildprof.api.doctor.selftest import judge_cache, judge_cancel, judge_run
from buildprof.cli.main import app
from buildprof.executor.worker_pool import BuilderChoice, Workers
from buildprof.schema.engine_checks import EngineCheck
from buildprof.schema.timeline import CacheUse, Timeline
from buildprof.schema.trials import BuilderInfo, TrialResult
from tests.support import cli
from tests.trt_worker import host_runtime, host_tensorrt

BUILT, STOPPED = TrialResult(1, "built", 6.0), TrialResult(2, "timeout", 1.5)


@pytest.fixture
def bare_python(tmp_path):
    venv.create(tmp_path / "bare env", symlinks=os.name != "nt")
    return tmp_path / "bare env" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def test_it_names_the_builder_that_works():
    done = cli("doctor")
    assert done.returncode == 0
    assert "TensorRT-RTX 1." in done.stdout and "builds for sm" in done.stdout
    assert "onnxruntime 1." in done.stdout and "--selftest" in done.stdout


@pytest.fixture
def few_blocks(monkeypatch):
    monkeypatch.setattr(selftest, "_DEPTHS", (1, 3))


def test_the_selftest_builds_and_cancels_and_says_why_it_cannot_do_more(few_blocks):
    done = CliRunner().invoke(app, ["doctor", "--selftest", "--json"])
    rtx = json.loads(done.stdout)["builders"][1]
    statuses = {step["name"]: step["status"] for step in rtx["selftest"]}
    ran = "passed" if rtx["runs_engines"] else "not_possible"
    passed = dict.fromkeys(("build", "cancel", "share", "gain"), "passed")
    assert statuses == passed | {"cache": "not_possible", "run": ran, "refit": ran, "chain": ran}
    assert rtx["runs_engines"] or rtx["problem"] in rtx["selftest"][3]["detail"]
    assert done.exit_code == 0


@pytest.mark.parametrize("misses_a_weight", [False, True])
def test_the_selftest_fails_if_a_refit_silently_misses_a_weight(few_blocks, tmp_path, monkeypatch, misses_a_weight):
    host_tensorrt.offer(tmp_path, monkeypatch)
    monkeypatch.setenv(host_tensorrt.OVERLOOKED, host_runtime.LAST if misses_a_weight else "")
    with closing(Workers(BuilderChoice("tensorrt"))) as workers:
        statuses = {it.name: it.status for it in selftest.run_selftest(workers, workers.builder(math.inf))}
    assert (statuses["refit"], statuses["chain"]) == ("passed", "failed" if misses_a_weight else "passed")


@pytest.mark.parametrize(
    ("last", "shared", "words"),
    [("built", 10, "4.0 times as fast"), ("timeout", 10, "over 4.0 times"), ("built", 39, "no gain")],
)
def test_the_gain_is_stated_only_as_far_as_it_was_measured(last, shared, words):
    plain = [TrialResult(1, "built", 3), TrialResult(2, "built", 9), TrialResult(3, last, 40)]
    assert words in selftest.judge_gain(plain, shared).detail


def test_with_no_builder_it_gives_the_commands_for_that_python(bare_python):
    done = cli("doctor", "--builder-python", bare_python, "--selftest", "--json")
    classic, rtx = json.loads(done.stdout)["builders"]
    assert (done.returncode, classic["works"], rtx["works"]) == (2, False, False)
    assert rtx["problem"] == f"tensorrt_rtx is not installed in {bare_python}"
    assert str(bare_python) in classic["remedy"] and "-m pip install tensorrt" in classic["remedy"]
    assert "pip install tensorrt-rtx" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("source", "problem", "remedy"),
    [
        ("__version__ = '8.4.1'", "TensorRT 8.4.1 is too old", "--upgrade tensorrt"),
        ("raise ImportError('libnvinfer.so.10: cannot open')", "libnvinfer.so.10", "--force-reinstall"),
        ("__version__ = '10.13.2'", "needs a GPU", "nvidia-smi"),
    ],
)
def test_a_tensorrt_that_cannot_start_gets_its_own_remedy(tmp_path, source, problem, remedy):
    (tmp_path / "tensorrt.py").write_text(source)
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    done = cli("doctor", "--json", env=os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": "-1"})
    classic = json.loads(done.stdout)["builders"][0]
    assert done.returncode == 0
    assert problem in classic["problem"] and remedy in classic["remedy"]


def test_a_missing_python_is_bad_input(tmp_path):
    done = cli("doctor", "--builder-python", tmp_path / "nothing")
    assert (done.returncode, done.stdout) == (2, "")
    assert "--builder-python" in done.stderr


def test_a_build_that_overruns_or_leaves_no_worker_fails_the_cancel_step():
    assert judge_cancel([STOPPED], BUILT).status == "passed"
    assert judge_cancel([replace(STOPPED, seconds=20.0), STOPPED], BUILT).status == "failed"
    assert judge_cancel([replace(STOPPED, status="crashed")], BUILT).status == "failed"
    assert judge_cancel([STOPPED], replace(BUILT, status="crashed")).status == "failed"
    assert judge_cancel([replace(BUILT, seconds=1.0)], BUILT).status == "not_possible"


def test_a_cache_passes_only_if_a_new_worker_took_something_from_it():
    classic, warm = BuilderInfo("tensorrt", "10.13"), replace(BUILT, seconds=1.0, cold_seconds=6.0)
    rejected = replace(warm, timeline=Timeline(cache=CacheUse(rejected=True)))
    statuses = [judge_cache(classic, BUILT, second, replaced=True).status for second in (warm, BUILT, rejected)]
    assert statuses == ["passed", "failed", "failed"]
    assert judge_cache(classic, BUILT, warm, replaced=False).status == "not_possible"


@pytest.mark.parametrize(
    ("check", "step"),
    [("matches", "passed"), ("differs", "failed"), ("failed", "failed"), ("not_compared", "not_possible")],
)
def test_only_an_engine_that_matches_passes_the_run_step(check, step):
    assert judge_run(EngineCheck(label="", status=check, error=1e-4, latency_ms=0.02)).status == step
