"""Scraps of logs, as people paste them: what they show, and no more than they show."""

import datetime
import json
import textwrap

import pytest

from buildprof.api.log.entry import explain_log
from buildprof.buildlog.saved.durations import build_time_in
from buildprof.util.errors import InputError
from tests.buildlog.logs import DATA, network_of
from tests.buildlog.saved_logs import (
    BANNER,
    NOON,
    PASSED,
    explained,
    message_of,
    said,
    short_bert,
    stamped,
    trtexec_log,
)
from tests.support import codes

FAILED = BANNER.replace("RUNNING", "FAILED")
SEARCH = said("Local timing cache in use.")
ASSERTION = said("Error[2]: [a.cpp::f::1] Error Code 2: Internal Error (Assertion n > 0 failed. )", severity="E")


def case(name):
    report = explain_log(DATA / "pasted" / f"{name}.log")
    (build,) = report["builds"]
    return build, report


def test_an_empty_engine_is_a_failure():
    build, report = case("empty_engine_assertion")
    assert (build["status"], build["seconds"]) == ("failed", 880.21)
    assert "Assertion !n13->cost.empty() failed" in message_of(report, "build_failed")


@pytest.mark.parametrize(
    ("lines", "status"),
    [
        ([*SEARCH, *ASSERTION, *said("Engine built in 9 sec.")], "failed"),
        ([*SEARCH, *ASSERTION, "TensorRT engine built in 9.1 s"], "failed"),
        ([*SEARCH, *said("Created engine with size: 0 MiB", "Engine built in 9 sec.")], "failed"),
        ([*said("Engine built in 9 sec."), *said("Attempting to access an empty engine!", severity="E")], "failed"),
        ([*said("Detected 1 inputs and 1 output network tensors."), *ASSERTION], "failed"),
        ([*SEARCH, *ASSERTION, *said("Detected 1 inputs and 1 output", "Engine built in 9 sec.")], "built"),
        ([*said("Created engine with size: 0.02 MiB", "Engine built in 9 sec.", "Loaded engine size: 0 MiB")], "built"),
        ([*said("Engine built in 9 sec."), *said("Error occurred during inference", severity="E"), FAILED], "built"),
        ([*said("Throughput: 90 qps"), PASSED], "built"),
    ],
)
def test_built_means_that_there_is_an_engine(tmp_path, lines, status):
    assert [build["status"] for build in explained(tmp_path, lines)["builds"]] == [status]


def test_the_closing_banner_gives_the_version_and_the_command():
    build, report = case("tail_banner_noimpl")
    assert (build["tool"], build["tensorrt_version"], build["model"]) == ("trtexec", "8.2.4", "otter.onnx")
    assert "Add --verbose" in message_of(report, "not_verbose") and "otter.onnx" in report["next_command"]


def test_a_few_lines_wrapped_between_words(tmp_path):
    lines = (DATA / "pasted/tail_banner_noimpl.log").read_text().splitlines()
    report = explained(tmp_path, [piece for line in lines for piece in textwrap.wrap(line, 120)])
    assert {"no_implementation", "log_wrapped"} <= set(codes(report))


def test_stated_times_count():
    assert case("tail_stated_seconds")[0]["seconds"] == 61


@pytest.mark.parametrize(
    ("message", "seconds"),
    [
        ("Total time of building all engines: 01:01:15", 3675),
        ("TensorRT: export success ✅ 123.4s, saved as 'a.engine' (8.1 MB)", 123.4),
        ("Building the engine took 2m 5s", 125),
        ("TRT engine build time: 4.5 minutes", 270),
        ("Building the engine, this may take up to 10 minutes", None),
        ("Loaded the built engine in 3 s", None),
        ("Engine build started at time 12:00:05", None),
        ("Built wheel in 20 s", None),
    ],
)
def test_a_program_s_own_words_for_the_time(message, seconds):
    assert build_time_in(message) == seconds


@pytest.mark.parametrize("words", ["Time taken to build: 95.5 seconds", "Build time: 95.5 s"])
def test_a_failed_build_has_the_time_that_its_program_states(tmp_path, words):
    (build,) = explained(tmp_path, ["[!] Invalid Engine. Please ensure the engine was built", words])["builds"]
    assert (build["status"], build["seconds"]) == ("failed", 95.5)
    assert explained(tmp_path, ["[I] Local timing cache in use.", words])["builds"][0]["status"] == "stopped"


def test_calibration_counts_in_a_log_that_starts_near_its_end(tmp_path):
    report = explained(tmp_path, said("Calibrated batch 90 in 2 seconds.", "Calibration completed in 200.5 seconds."))
    assert report["builds"][0]["seconds"] == 200.5 and "slow_calibration" in codes(report)


def test_a_short_gpu_is_not_a_short_workspace():
    build, report = case("excerpt_device_memory_8")
    assert (build["skipped_tactics"]["for_memory"], build["skipped_tactics"]["for_gpu_memory"]) == (1, 1)
    assert "free memory" in message_of(report, "tactics_skipped") and "workspace" not in json.dumps(report["findings"])


def test_a_few_lines_of_error():
    assert "out_of_memory" in codes(case("excerpt_ort_cuda_oom")[1])
    assert "run (Unnamed Layer* 31) [Convolution]. " in message_of(case("excerpt_trt6_noimpl")[1], "no_implementation")


def test_any_twenty_lines_of_a_verbose_log_are_explained(tmp_path):
    lines = stamped(short_bert())
    for start in range(0, len(lines) - 20, 7):
        (build,) = explained(tmp_path, lines[start : start + 20])["builds"]
        assert build["finished"] == any("Engine generation completed" in line for line in lines[: start + 20]), start


def test_a_tail_that_starts_inside_a_layer_has_its_time(tmp_path):
    done = "{ForeignNode[a...b]} (Myelin[0x80000023]) profiling completed in 512.5 seconds. Fastest Tactic: 0x0 Time: 1"
    (build,) = explained(tmp_path, said(done, severity="V"))["builds"]
    assert (build["layers"][0]["name"], build["layers"][0]["seconds"]) == ("{ForeignNode[a...b]}", 512.5)


def test_errors_of_a_running_engine_are_no_build(tmp_path):
    with pytest.raises(InputError, match="loaded or run"):
        explained(tmp_path, said("IExecutionContext::enqueueV3: Error Code 1: Cuda Runtime (oops)", severity="E"))


def test_lines_that_were_run_together():
    build, report = case("lines_run_together")
    assert (build["status"], build["seconds"], codes(report)[0]) == ("failed", 159, "no_implementation")


def test_rejected_flags_are_not_offered_again():
    _, report = case("dropped_flags")
    assert all(flag in message_of(report, "flags_rejected") for flag in ("--memPoolSize", "--skipInference"))
    assert report["next_command"] == "trtexec --onnx=finch.onnx --fp16 --memPoolSize=workspace:1024 --skipInference"


def test_a_logged_command_stays_text(tmp_path):
    banner = "&&&& FAILED TensorRT.trtexec [TensorRT v8204] # trtexec --onnx=my $(id).onnx --memPoolSize=workspace:2048"
    report = explained(tmp_path, [*said("Unknown option: --memPoolSize workspace:2048", severity="E"), banner])
    assert report["next_command"].replace('"', "'") == "trtexec '--onnx=my $(id).onnx' --workspace=2048"


def test_loading_libraries_is_not_graph_work(tmp_path):
    build, report = case("startup_libraries")
    assert (build["work"], codes(report)) == ({"libraries": 60}, ["slow_start"])
    explain_log(DATA / "pasted" / "startup_libraries.log", out=tmp_path)
    assert "loading libraries" in json.loads((tmp_path / "report.json").read_text())["bottleneck"]["explanation"]


@pytest.mark.parametrize("start", ["python", "banner", "banner on the cut line"])
def test_the_hours_before_a_rerun_are_no_layer_s(tmp_path, start):
    opening = [
        (0, "V", "Registered plugin creator - ::Clip_TRT version 1"),
        (1, "I", "[MemUsageChange] Init CUDA: CPU +9, GPU +0, now: CPU 20, GPU 300 (MiB)"),
        (21, "I", "[MemUsageChange] Init builder kernel library: CPU +900, GPU +0, now: CPU 920, GPU 300 (MiB)"),
        (21, "I", "Input filename:   a.onnx"),
    ]
    build = [*opening, *((at + 21, *rest) for at, *rest in network_of([("Conv", n, 2.0) for n in range(6)]))]
    killed = "\n".join(stamped(it for it in build if it[0] < 25.5))
    between = {"python": "\n", "banner": f"\n{BANNER}\n", "banner on the cut line": f"{BANNER}\n"}[start]
    rerun = "\n".join(stamped(build, start=NOON + datetime.timedelta(hours=3)))
    first, second = explained(tmp_path, (killed + between + rerun).encode())["builds"]
    assert (first["status"], first["seconds"], first["stuck_in"], second["status"]) == ("stopped", 25, "n2", "built")
    assert max(layer["seconds"] for layer in first["layers"] + second["layers"]) <= 3


def test_hours_of_silence_inside_one_build_still_count(tmp_path):
    lines = trtexec_log()
    at = 1 + max(at for at, line in enumerate(lines) if "Timing Runner: {Foreign" in line)
    late = stamped([(3 * 3600, "W", "Some warning")])
    assert explained(tmp_path, [*lines[:at], *late])["builds"][0]["layers"][0]["seconds"] > 10_000
