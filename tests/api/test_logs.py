import json
import signal
import subprocess
import sys

import pytest

from buildprof.api.log.entry import evidence_from_log, explain_log, run_from_log
from buildprof.api.log.follow import LogInput
from buildprof.util.errors import InputError
from tests.buildlog.logs import network_of
from tests.buildlog.saved_logs import BANNER, PASSED, explained, said, stamped, trtexec_log
from tests.support import cli, codes, command, parse

LINES = trtexec_log()
STUCK = LINES[: 1 + max(at for at, line in enumerate(LINES) if "Timing Runner: {Foreign" in line)]
FAILED = BANNER.replace("RUNNING", "FAILED")


def test_an_unfinished_log_says_where_and_how_far(tmp_path):
    report = explained(tmp_path, stamped(it for it in network_of([("Conv", n, 2.0) for n in range(60)]) if it[0] < 31))
    (build,) = report["builds"]
    assert (build["finished"], build["stuck_in"], build["layers_done"]) == (False, "n15", {"done": 15, "of": 60})
    assert build["forecast"]["seconds"] == pytest.approx(120, rel=0.15)
    assert "unfinished" in codes(report) and report["next_command"].startswith("buildprof diagnose MODEL.onnx --log")


def test_half_a_name_is_no_layer(tmp_path):
    text = "\n".join(STUCK)[:-60]
    (build,) = explained(tmp_path, text.encode())["builds"]
    assert build["stuck_in"] == build["layers"][0]["name"] and len(build["layers"]) == 2


@pytest.mark.parametrize(
    ("ending", "status", "code"),
    [
        (["Killed"], "out_of_memory", "out_of_memory"),
        (["./build.sh: line 3:  4242 Killed    trtexec --onnx=bert.onnx"], "out_of_memory", "out_of_memory"),
        (["Segmentation fault (core dumped)"], "crashed", "builder_crashed"),
        ([*said("Cuda Runtime (out of memory)", severity="E"), FAILED], "out_of_memory", "out_of_memory"),
        ([*said("Error Code 4: shapes differ", severity="E"), FAILED], "failed", "build_failed"),
    ],
)
def test_why_it_ended(tmp_path, ending, status, code):
    report = explained(tmp_path, [*STUCK, *ending])
    assert ([build["status"] for build in report["builds"]], codes(report)[0]) == ([status], code)


def test_no_implementation_for_want_of_workspace(tmp_path):
    skipped = said("Skipping tactic 0 due to insuficient memory on requested size of 9 detected", severity="W")
    error = said("Error Code 10: Internal Error (Could not find any implementation for node conv.)", severity="E")
    message = explained(tmp_path, [BANNER, *skipped, *error, FAILED])["findings"][0]["message"]
    assert "no way to run conv." in message and "Raise the workspace" in message


def test_several_builds(tmp_path):
    report = explained(tmp_path, [*LINES, *STUCK, *LINES])
    assert [(it["finished"], it["seconds"]) for it in report["builds"]] == [(True, 122.9), (False, 82), (True, 122.9)]
    assert report["findings"][codes(report).index("unfinished")]["message"].startswith("Build 2: ")
    run = run_from_log(tmp_path / "build.log")
    assert [trial.result.status for trial in run.trials.values()] == ["built", "stopped", "built"]
    assert (run.start.command, run.outcome, run.bottleneck.trial) == ("log", "interrupted", 2)


def test_strategies_and_calibration_are_one_build_and_the_next_is_another(tmp_path):
    engine = [
        "Local timing cache in use.",
        "Detected 1 inputs and 1 output",
        "Engine generation completed in 9 seconds.",
    ]
    peak = "[MemUsageStats] Peak memory usage of TRT CPU/GPU memory allocators: CPU 1 MiB, GPU 2 MiB"
    lines = said(*engine, peak, "Starting Calibration.", *engine, *engine, peak, *engine, peak)
    assert [build["generation_seconds"] for build in explained(tmp_path, lines)["builds"]] == [[9, 9, 9], [9]]


def test_the_model_gives_a_foreign_node_its_members(tmp_path, saved):
    nodes = "[a] p = Relu(x)\n [b] q = Tanh(p)\n [c] r = Exp(q)\n [d] s = Neg(r)\n [e] y = Abs(s)"
    model = saved(parse(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"))
    names = ["PWN(a) (PointWiseV2)", "{ForeignNode[b...d]} (Myelin)", "PWN(e) (PointWiseV2)"]
    lines = said(
        *(f"--------------- Timing Runner: {name}" for name in names), "Engine generation completed", severity="V"
    )
    report = explained(tmp_path, lines, onnx=model, out=tmp_path / "out")
    assert [layer["nodes"] for layer in report["builds"][0]["layers"]] == [["a"], ["b", "c", "d"], ["e"]]
    assert json.loads((tmp_path / "out/report.json").read_text())["bottleneck"]["nodes"] == list("abcde")
    assert "model_mismatch" not in codes(report) and "model_mismatch" in codes(explained(tmp_path, LINES, onnx=model))


def test_evidence_for_diagnose(tmp_path):
    banner = f"{BANNER} --minShapes=ids:1x1 --optShapes=ids:1x8 --maxShapes=ids:4x64 --noTF32"
    banner += " --plugins=x.so --timingCacheFile=x.cache"
    explained(tmp_path, [banner, *STUCK[1:]])
    evidence = evidence_from_log(tmp_path / "build.log")
    assert evidence.model.endswith(".onnx") and evidence.settings.fp16 and not evidence.settings.tf32
    assert evidence.profiles[0]["ids"].max == (4, 64)
    assert (evidence.settings.plugins, evidence.settings.timing_cache) == ((), None)
    assert "x.so" in next(it.message for it in evidence.findings if it.code == "log_files_left_out")
    result = evidence.result
    assert (result.cut_short, result.seconds, result.timeline.main_work) == (True, 82, "compiler")


def test_secrets_stay_out(tmp_path):
    report = explained(
        tmp_path, [f"{BANNER} --remoteAutoTuningConfig=ssh://me:hunter2@board", PASSED], out=tmp_path / "o"
    )
    assert "hunter2" not in json.dumps(report) + (tmp_path / "o/events.jsonl").read_text()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not a TensorRT build log"),
        (b"Epoch 1\nKilled\nERROR: out of memory\n", "not a TensorRT build log"),
        (bytes(range(256)) * 50, "not a TensorRT build log"),
        (b"&&&& RUNNING TensorRT.trtexec # trtexec --loadEngine=a.plan\n", "no build"),
    ],
    ids=["empty", "training", "binary", "inference"],
)
def test_what_is_no_build_log_is_refused(tmp_path, data, words):
    with pytest.raises(InputError, match=words):
        explained(tmp_path, data, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_command_reads_stdin_and_its_folder_is_redrawn(tmp_path):
    text, out = "\n".join(LINES).replace("Normalization", "[/bold]"), tmp_path / "out"
    first = cli("log", "-", "--out", out, input=text)
    assert first.returncode == 0 and "[[/bold]]" in first.stdout and "once per precision" in first.stdout
    again = cli("log", "-", "--out", out, input=text)
    assert again.returncode == 2 and "--overwrite" in again.stderr
    (out / "report.html").unlink()
    assert json.loads(cli("report", out, "--json").stdout)["trials"][0]["seconds"] == 122.9
    assert (out / "report.html").exists()


@pytest.mark.parametrize("interrupt", [False, True])
def test_following_a_running_build(tmp_path, interrupt):
    if interrupt and sys.platform == "win32":
        pytest.skip("Windows cannot send Ctrl-C to one process")
    path = tmp_path / "build.log"
    path.write_text("\n".join(STUCK) + "\n")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command("log", path, "--follow", "--json"), **pipes) as process:
        assert "layer 2 of 2" in process.stderr.readline()
        if interrupt:
            process.send_signal(signal.SIGINT)
        else:
            with path.open("a") as file:
                file.write("\n".join(LINES[len(STUCK) :]) + "\n")
        report = json.loads(process.communicate(timeout=60)[0])
    (build,) = report["builds"]
    assert interrupt or report == explain_log(path)
    assert (process.returncode, build["finished"]) == ((130, False) if interrupt else (0, True))
    assert build["seconds"] > 82


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who writes to a file")
def test_following_shows_the_builder_s_load_and_ends_when_it_is_killed(tmp_path):
    path = tmp_path / "build.log"
    path.write_text("\n".join(STUCK) + "\n")
    with path.open("a") as file:
        builder = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, stdout=file)
    shown, log = [], LogInput(path)
    with builder:
        log.follow(lambda status: shown.append(status) or ("CPU" in status and builder.kill()))
    assert [build.status for build in log.reader.builds()] == ["stopped"] and any("MiB" in it for it in shown)
