"""No hang and no traceback, whatever the model, the terminal or the folder."""

import contextlib
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from typer.testing import CliRunner

import buildprof
from buildprof import InputError
from buildprof.api.diagnose import dry_run
from buildprof.cli.main import app
from buildprof.examples.patterns import gather_add
from buildprof.graph.io.expansion_limits import may_never_end
from buildprof.graph.io.load import load_model
from buildprof.schema.shapes import parse_profiles
from tests.hostile_models import doubling_functions, endless_loop, nested_ifs, nested_loops
from tests.support import cli, command, eventually, mlp, model_of


@pytest.fixture(scope="module")
def unwatched(tmp_path_factory):
    """A run whose reader left after the first line, and its exit status."""
    folder = tmp_path_factory.mktemp("unwatched")
    onnx.save(model_of(mlp, 2), folder / "model.onnx")
    arguments = command("diagnose", folder / "model.onnx", "--out", folder / "run", "--deadline", "90s", "--json")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.readline()
        process.stdout.close()
    return folder / "run", process.returncode


def test_a_lost_terminal_does_not_cost_the_run(unwatched):
    run, status = unwatched
    assert (status, json.loads((run / "report.json").read_text())["outcome"]) == (0, "built")


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGHUP")
@pytest.mark.parametrize(("closed", "status", "outcome"), [(True, 0, "built"), (False, 143, "interrupted")])
def test_a_hang_up_stops_the_run_only_if_its_terminal_is_still_there(saved, tmp_path, closed, status, outcome):
    window, terminal = os.openpty()
    arguments = command("diagnose", saved(model_of(gather_add, 16)), "--out", tmp_path / "run", "--strategy", "profile")
    with subprocess.Popen(arguments, stdin=terminal, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        record = tmp_path / "run/events.jsonl"
        eventually(lambda: record.exists() and "trial_started" in record.read_text())
        if closed:
            os.close(window)
        process.send_signal(signal.SIGHUP)
        if not closed:
            with contextlib.suppress(OSError), open(window, "rb") as screen:
                screen.read()
    assert (process.returncode, json.loads((tmp_path / "run/report.json").read_text())["outcome"]) == (status, outcome)


def test_a_copied_run_builds_again(unwatched, tmp_path):
    copy = shutil.copytree(unwatched[0], tmp_path / "far/away")
    arguments = [copy / "recipe.json", "--model", unwatched[0].parent / "model.onnx", "--out", tmp_path / "again"]
    assert CliRunner().invoke(app, ["build", *map(str, arguments)]).exit_code == 0


def test_json_is_printed_from_a_folder_that_is_read_only(unwatched, monkeypatch):
    def refuse(*arguments):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert json.loads(CliRunner().invoke(app, ["report", str(unwatched[0]), "--json"]).stdout)["outcome"] == "built"


@pytest.mark.parametrize("proto", [endless_loop(), nested_loops(12)], ids=["endless", "nested"])
def test_a_dry_run_does_not_wait_for_a_loop(saved, monkeypatch, proto):
    monkeypatch.setattr(dry_run, "_SECONDS_IF_IT_MAY_NEVER_END", 1.0)
    done = CliRunner().invoke(app, ["diagnose", str(saved(proto)), "--dry-run", "--json"])
    assert "had not finished" in json.loads(done.stdout)["cannot_split"]


def test_ordinary_loops_and_functions_are_not_suspected(saved):
    assert not may_never_end(load_model(saved(nested_loops(2, 500))))
    assert load_model(saved(doubling_functions(10))).size == 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (doubling_functions(24).SerializeToString(), "once its functions are expanded"),
        (doubling_functions(3, last="F0").SerializeToString(), "calls itself"),
        (nested_ifs(40).SerializeToString(), "nests If and Loop over 24 deep"),
        *(
            (nested_loops(1).SerializeToString().replace(name, name[:-1] + b"\xff"), "not UTF-8")
            for name in (b"w1", b"Tanh", b"trips")
        ),
        (model_of(mlp, 1).SerializeToString().replace(b"Tanh", b"Tan\xff", 1), "not UTF-8"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_model_that_cannot_be_worked_on_is_refused_with_the_cause(tmp_path, data, message):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "model.onnx")


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
def test_external_data_that_is_a_loop_of_links_is_refused(saved, tmp_path):
    path = saved(model_of(mlp, 1), save_as_external_data=True, location="data")
    (tmp_path / "data").unlink()
    (tmp_path / "data").symlink_to("other")
    (tmp_path / "other").symlink_to("data")
    with pytest.raises(InputError, match="loop of links"):
        buildprof.diagnose(path, out=tmp_path / "run")


@pytest.mark.parametrize("digits", [10, 20, 5000])
def test_a_dimension_that_tensorrt_cannot_hold_is_refused(digits):
    with pytest.raises(InputError, match="TensorRT's largest"):
        parse_profiles(f"x:{'9' * digits}x8", None, None, None)


def test_a_tensorrt_that_does_not_start_is_not_swapped_for_another_compiler(saved, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/tensorrt.py").write_text("raise ImportError('libnvinfer.so.10: cannot open shared object file')")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    done = cli("diagnose", saved(model_of(mlp, 1)), "--dry-run", env=environment)
    assert (done.returncode, "libnvinfer.so.10" in done.stderr, "--builder rtx" in done.stderr) == (2, True, True)
