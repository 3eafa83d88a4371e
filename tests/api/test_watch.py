import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from buildprof.api.log.entry import explain_log
from buildprof.api.watch import made_verbose
from buildprof.examples.patterns import gather_add
from tests.support import cli, codes, command, eventually, is_gone, model_of

BARE_BUILD = Path(__file__).parents[2] / "benchmarks" / "bare_build.py"
STUCK = "print('--------------- Timing Runner: {ForeignNode[a...b]} (Myelin)')"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and terminals")


def python(code):
    return [sys.executable, "-c", f"import os, signal, sys, time\n{code}"]


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


def test_a_bare_script_s_silent_foreign_node_is_named_and_timed(tmp_path, saved):
    script = [sys.executable, BARE_BUILD, saved(model_of(gather_add, 8)), tmp_path / "times.json"]
    done = cli("watch", "--out", tmp_path / "out", "--", *script)
    printed = [entry[2] for entry in json.loads((tmp_path / "times.json").read_text())["entries"]]
    assert (done.returncode, done.stdout.split()) == (0, " ".join(printed).split())
    report = report_in(tmp_path / "out")
    (build,) = report["builds"]
    assert (build["status"], build["basis"], build["layers"][0]["work"]) == ("built", "measured", "compiler")
    assert build["layers"][0]["seconds"] > 0 and "no_timestamps" not in codes(report)
    assert report == explain_log(tmp_path / "out/logs/build.log") and report["next_command"] in done.stderr
    assert (tmp_path / "out/report.html").exists()


def test_output_and_status_pass_through_untouched(tmp_path):
    code = "os.write(1, sys.stdin.buffer.read()); os.write(2, b'--password=hunter2\\n'); sys.exit(7)"
    data = b"no end \xff\r\nhere"
    done = subprocess.run(command("watch", "--out", tmp_path, *python(code)), input=data, capture_output=True)
    assert (done.returncode, done.stdout) == (7, data) and b"hunter2" in done.stderr and b"VERBOSE" in done.stderr
    assert codes(report_in(tmp_path)) == ["no_build_seen"]
    assert b"hunter2" not in (tmp_path / "logs/build.log").read_bytes()


@posix_only
def test_a_kill_is_explained_and_a_closed_pipe_ends_nothing(tmp_path):
    code = f"{STUCK}\nfor _ in range(9999): print('Tactic: 1 Time: 1')\nos.kill(os.getpid(), 9)"
    with subprocess.Popen(command("watch", "--out", tmp_path, "--", *python(code)), stdout=subprocess.PIPE) as process:
        process.stdout.close()
    (build,) = report_in(tmp_path)["builds"]
    assert (process.returncode, build["status"], build["layers"][0]["tactics"]) == (137, "out_of_memory", 9999)


@posix_only
def test_in_a_terminal_it_shows_the_status_and_ctrl_c_writes_the_report(tmp_path):
    code = f"assert os.isatty(1)\n{STUCK}\ntime.sleep(300)"
    ours, theirs = os.openpty()
    with subprocess.Popen(command("watch", "--out", tmp_path, *python(code)), stdout=theirs, stderr=theirs) as process:
        shown = bytearray()
        eventually(lambda: shown.extend(os.read(ours, 4096)) or b"MiB: {ForeignNode" in shown)
        (child,) = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        eventually(lambda: shown.extend(os.read(ours, 4096)) or b"report.html" in shown)
    os.close(ours), os.close(theirs)
    (build,) = report_in(tmp_path)["builds"]
    assert (process.returncode, build["status"], build["stuck_in"]) == (130, "stopped", "{ForeignNode[a...b]}")
    assert b"CPU" in shown and is_gone(child)


def test_an_earlier_watch_is_replaced_only_when_asked(tmp_path):
    out = tmp_path / "buildprof-runs/watch"
    assert cli("watch", "--", *python("print('first')"), cwd=tmp_path).returncode == 0
    assert cli("watch", "--out", out, "--", *python(STUCK)).returncode == 2
    assert "first" in (out / "logs/build.log").read_text()
    for _ in range(2):
        assert cli("watch", "--out", out, "--overwrite", "--", *python(STUCK)).returncode == 0
    assert report_in(out)["builds"] and not list(out.rglob("*.yours*"))


def test_what_cannot_work_is_refused_before_anything_runs(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    taken = cli("watch", "--out", tmp_path, "--", *python("print('ran')"))
    missing = cli("watch", "--out", tmp_path / "new", "--", "no-such-program")
    assert (taken.returncode, taken.stdout, missing.returncode) == (2, "", 2) and not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("given", "added"),
    [
        (r"C:\trt\trtexec.exe --onnx=a.onnx", "--verbose"),
        ("trtexec --onnx=a.onnx --verbose", ""),
        ("docker run --rm image /usr/bin/trtexec --onnx=a.onnx", "--verbose"),
        ("polygraphy convert a.onnx -o a.engine", "--verbose --verbose"),
        ("polygraphy run a.onnx --trt -v", "--verbose"),
        ("polygraphy inspect model a.onnx", None),
        ("python build.py --tool trtexec --fp16", None),
        ("sudo python build.py --tool trtexec --fp16", None),
    ],
)
def test_verbose_is_added_only_for_the_tools_that_take_it(given, added):
    assert made_verbose(given.split()) == (None if added is None else [*given.split(), *added.split()])
