"""Odd inputs and odd moments, at which a command once crashed, waited for ever or miscounted."""

import json
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import msgspec
import pytest

from buildprof import InputError, compare, diagnose, explain, explain_log
from buildprof.api.log.follow import LogInput
from buildprof.api.watch import Watch
from buildprof.graph.io.load import load_model
from tests.buildlog.saved_logs import BANNER, PASSED, message_of, said
from tests.report.records import delivered, drawn, started, trial
from tests.support import eventually, mlp, model_of, parse

BUILD = "\n".join([BANNER, *said("Start parsing network model", "Engine built in 9.5 sec."), PASSED, ""])
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs signals, or renames an open file")


def test_json_s_escapes_in_provider_options():
    data = explain(f"@{Path(__file__).parents[1]}/data/scripts/provider_escapes.json")
    assert data["settings"]["fp16"] and data["settings"]["optimization_level"] == 2
    assert "cache \U0001f469\u200d\U0001f4bb \u2705" in [it["value"] for it in data["flags"]]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (r'{"trt_engine_cache_path": "a\/b \ud83d"}', "a/b \ufffd"),
        (r'x = 1; {"trt_engine_cache_path": "\ud83d\ude80",,', "\U0001f680"),
        (r'CMD ["trtexec", "--onnx=\ud83d\ude80.onnx"]', "\U0001f680.onnx"),
    ],
    ids=["half a pair", "a scrap", "a Dockerfile"],
)
def test_escapes_in_other_places(text, value):
    assert value in [it["value"] for it in explain(text)["flags"]]


@pytest.mark.parametrize(
    "noise", [random.Random(1).randbytes(2048), b"\x01\0" * 1024, b"\xff" * 2048], ids=["random", "zeros", "ones"]
)
def test_a_build_after_binary_output_is_watched(tmp_path, noise, capfdbinary):
    (tmp_path / "printed").write_bytes(noise + BUILD.encode())
    code = "import sys; sys.stdout.buffer.write(open(sys.argv[1], 'rb').read())"
    Watch([sys.executable, "-c", code, str(tmp_path / "printed")], tmp_path / "out", overwrite=False).run()
    (build,) = json.loads((tmp_path / "out/report.json").read_text())["builds"]
    assert (build["status"], build["seconds"], build["tool"]) == ("built", 9.5, "trtexec")


def test_a_saved_log_may_start_with_binary_output(tmp_path):
    (tmp_path / "log").write_bytes(random.Random(1).randbytes(2048) + b"\n" + BUILD.encode())
    assert [build["seconds"] for build in explain_log(tmp_path / "log")["builds"]] == [9.5]


@posix_only
def test_following_goes_on_in_the_file_that_takes_the_log_s_name(tmp_path):
    path = tmp_path / "build.log"
    path.write_text(BUILD.partition("Start")[0] + "Start parsing network model\n")
    log = LogInput(path)
    following = threading.Thread(target=log.follow, args=(lambda status: None,), daemon=True)
    following.start()
    eventually(lambda: log.reader.current.begun)
    path.rename(tmp_path / "build.log.1")
    path.write_text(BUILD)
    following.join(60)
    assert not following.is_alive() and [build.seconds for build in log.reader.builds()] == [9.5]


def test_a_fixed_dimension_over_the_largest_is_refused(saved):
    def model(size):
        return saved(parse(f"g (float[1, {size}] x) => (float[1, {size}] y) {{ y = Relu(x) }}"))

    assert load_model(model(2**31 - 1)).size == 1
    with pytest.raises(InputError, match=r"'x' has a dimension of 2,147,483,648.*2,147,483,647"):
        load_model(model(2**31))


@posix_only
@pytest.mark.parametrize("module", ["typer", "buildprof.api.log.entry"])
def test_ctrl_c_during_the_imports(module):
    code = f"""
import runpy, signal, sys
class Interrupts:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except BaseException as error:
                raise ImportError("initialization failed") from error  # as pybind11 does
sys.meta_path.insert(0, Interrupts())
runpy.run_module("buildprof", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", code, "log", "none.log"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (128 + signal.SIGINT, "")


def test_compare_counts_a_shared_block_once(tmp_path):
    drawn(tmp_path / "plain", [started(), *trial(1, "as given", "built", 40), *delivered(1, 40)])
    twin = delivered(1, 10)[0].delivery.pieces[0]
    twins = tuple(msgspec.structs.replace(twin, engine=f"engines/{at}.engine") for at in range(4))
    drawn(tmp_path / "chain", [started(), *trial(1, "shared", "built", 10), *delivered(1, 10, pieces=twins)])
    data = compare(tmp_path / "plain", tmp_path / "chain")
    assert data["work"] == [{"name": "convolution", "a": 40, "b": 10}]
    assert {"name": "engines", "a": 1, "b": 4} in data["differences"]


def test_a_strategy_whose_one_step_does_not_apply_says_why(saved, tmp_path):
    (tmp_path / "one.toml").write_text('format = 2\n[[step]]\nname = "roll"\naction = "loops"\n')
    report = diagnose(saved(model_of(mlp, 1)), out=tmp_path / "run", strategy=tmp_path / "one.toml", budget=60).report
    assert (report["outcome"], [it["step"] for it in report["skipped"]]) == ("failed", ["roll"])
    assert report["skipped"][0]["reason"].rstrip(".") in message_of(report, "no_step_applied")
    assert "--budget" not in (tmp_path / "run/report.md").read_text("utf-8")
