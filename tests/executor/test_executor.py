"""Real builds, with TensorRT-RTX."""

import math
import signal
import time
from contextlib import ExitStack, closing

import msgspec
import psutil
import pytest

from buildprof import InputError, Settings
from buildprof.buildlog.tracker import Tracker
from buildprof.examples.patterns import gather_add
from buildprof.executor import build_monitor, worker_pool
from buildprof.executor.build_executor import BuildExecutor
from buildprof.executor.timing_cache import SharedCache
from buildprof.executor.worker_pool import BuilderChoice, Workers, parse_targets
from buildprof.runtime.buildprof_runtime import OutOfGpuMemory
from buildprof.schema.timeline import Forecast
from buildprof.schema.trials import Memory, Trial
from buildprof.store.journal import Journal, read_run
from buildprof.store.run_folder import RunFolder
from buildprof.util.child_process import Child, Reply
from tests.schema.test_stored_formats import STORED
from tests.support import eventually, is_gone, mlp, model_of


@pytest.fixture
def open_executor(tmp_path):
    with ExitStack() as stack:

        def executor(memory=8 << 30, cache=None):
            folder = RunFolder(tmp_path)
            stack.enter_context(folder.claimed(resume=False, overwrite=False, inputs=()))
            workers = stack.enter_context(closing(Workers(BuilderChoice("rtx"))))
            workers.builder(math.inf)
            start = read_run(STORED / "run/events.jsonl").start
            journal = stack.enter_context(closing(Journal(folder.events, start, time.monotonic(), lambda event: None)))
            limits = {"memory": memory, "until": math.inf}
            return stack.enter_context(closing(BuildExecutor(workers, folder, journal, cache=cache, **limits)))

        yield executor


@pytest.fixture(scope="module")
def quick(variant_of):
    return variant_of(model_of(mlp, 2)).whole().build_input


@pytest.fixture(scope="module")
def endless(variant_of):
    return variant_of(model_of(gather_add, 30)).whole().build_input


def run(executor, build_input, limit=120, settings=None, **options):
    return executor.start(Trial("test", build_input, settings or Settings(), limit), **options).result()


def workers():
    return {child for child in psutil.Process().children() if "worker" in " ".join(child.cmdline()[1:2])}


def test_a_build_gives_an_engine_and_its_profile(open_executor, quick, tmp_path):
    result = run(
        open_executor(), quick, settings=Settings(workspace_bytes=1 << 30, optimization_level=0, threads=2, tf32=False)
    )
    assert RunFolder(tmp_path).trial_engine(result.number).read_bytes().startswith(b"vtrt")
    assert result.peak_memory > 50 << 20
    assert result.timeline.layers[0].work == "compiler"
    assert max(phase.depth for phase in result.timeline.phases) >= 3
    assert sum(result.timeline.work.values()) == pytest.approx(result.seconds, abs=0.05)


def test_workers_stay_warm_with_one_spare(open_executor, quick, monkeypatch):
    monkeypatch.setattr(worker_pool, "_SECONDS_BEFORE_A_SPARE", 0)
    executor = open_executor()
    run(executor, quick)
    before = eventually(lambda: len(workers()) == 2 and workers())
    assert run(executor, quick, settings=Settings(tf32=False)).number == 2
    assert workers() == before


def test_a_timeout_is_a_lower_bound_that_holds_only_up_to_its_limit(open_executor, endless, quick):
    executor = open_executor()
    first = run(executor, endless, limit=1)
    assert (first.status, first.seconds >= 1) == ("timeout", True)
    assert run(executor, endless, limit=0.5) == first
    assert run(executor, endless, limit=first.seconds + 0.2).number == 2
    assert run(executor, quick).built


def test_the_memory_limit_is_hard(open_executor, endless):
    result = run(executor := open_executor(memory=60 << 20), endless)
    assert (result.status, result.short_of, "the limit is 60 MiB" in result.error) == ("out_of_memory", "host", True)
    assert run(executor, endless).number == result.number


def test_a_flooded_log_is_one_failed_trial(open_executor, endless, quick, tmp_path, monkeypatch):
    executor = open_executor()
    with monkeypatch.context() as patch:
        patch.setattr(build_monitor, "_LOG_LIMIT_BYTES", 5000)
        result = run(executor, endless)
    assert (result.status, "flooded" in result.error) == ("failed", True)
    assert (tmp_path / "logs/trial-001.log").stat().st_size == 5000 and run(executor, quick).built


def test_a_forecast_stops_a_trial_early_and_is_remembered(open_executor, endless, monkeypatch):
    monkeypatch.setattr(Tracker, "forecast", lambda self, now: Forecast(900, 600, 0.1, {}))  # RTX times no tactics
    executor = open_executor()
    first, again = (run(executor, endless, stop_early=lambda it: f"needs {it.seconds}") for _ in range(2))
    assert (first.status, first.stopped_by_forecast, first.error, again) == ("stopped", True, "needs 900", first)


def test_a_builds_memory_is_sampled_as_it_runs(open_executor, endless):
    result = run(open_executor(), endless, limit=3)
    assert result.timeline.memory and all(0 < it.at <= 3 and it.host_bytes > 1 << 20 for it in result.timeline.memory)


def test_a_cancelled_build_leaves_its_worker_alive(endless, tmp_path):
    request = {"job": "build", "model": str(endless.path), "profiles": [], "engine": None, "log": str(tmp_path / "log")}
    request |= {"settings": msgspec.to_builtins(Settings()), "cancel": str(tmp_path)}
    with closing(Workers(BuilderChoice("rtx"))) as pool:
        assert pool.builder(math.inf).cancels
        worker = pool.take().result()
        assert worker.ask(request, 60).value["cancelled"] and worker.alive


def test_a_worker_that_dies_is_one_crashed_trial(open_executor, endless, quick):
    executor = open_executor()
    trial = executor.start(Trial("test", endless, Settings(), 120))
    eventually(lambda: executor.running[trial].tracker and executor.running[trial].tracker.layer)
    min(workers(), key=lambda worker: (worker.create_time(), worker.pid)).send_signal(signal.SIGSEGV)  # not the spare
    assert trial.result().status == "crashed"
    assert run(executor, quick).built


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (BuilderChoice("rtx", targets=("sm90",)), "cannot build for the target 'sm90'"),
        (BuilderChoice(python="no-such-python"), "Cannot run no-such-python"),
        (BuilderChoice("rtx", plugins=(__file__,)), "does not load"),
    ],
)
def test_a_builder_that_cannot_start_says_why(choice, message):
    with closing(Workers(choice)) as pool, pytest.raises(InputError, match=message):
        pool.builder(math.inf)


def test_targets_are_read_in_any_spelling():
    assert parse_targets("SM_89, 8.6,120") == ("sm89", "sm86", "sm120")


def test_what_a_running_build_has_timed_is_noted_when_another_ends(open_executor, quick, endless, tmp_path):
    cache, noted = SharedCache(tmp_path / "cache", tmp_path / "costs", "model"), []
    cache.note = lambda build_input, timeline: noted.append((build_input, timeline.main_work))
    executor = open_executor(cache=cache)
    slow = executor.start(Trial("slow", endless, Settings(), 120))
    eventually(lambda: (it := executor.so_far(slow)) and it.timeline.main_work == "compiler")
    assert run(executor, quick).built and noted == [(endless, "compiler")]


def test_workers_are_started_ahead_of_their_builds(open_executor):
    before = workers()
    open_executor()._workers.keep_ready(2)
    eventually(lambda: len(workers() - before) == 2)
    time.sleep(0.5)
    assert len(workers() - before) == 2


def building(executor, build_input, limit=120, **options):
    """A trial that a worker has taken up, and that worker's process."""
    trial = executor.start(Trial("test", build_input, Settings(), limit, **options))
    eventually(lambda: executor.running[trial].tracker and executor.running[trial].tracker.layer)
    return trial, min(workers(), key=lambda worker: (worker.create_time(), worker.pid))  # the other is the spare


def paused(executor, trial):
    executor.pause(trial, True)
    eventually(lambda: executor.running[trial].paused)
    return executor.so_far(trial).seconds


def test_a_paused_build_takes_no_cpu_and_its_clock_stands_still(open_executor, endless):
    executor = open_executor()
    trial, worker = building(executor, endless)
    seconds = paused(executor, trial)
    eventually(lambda: worker.status() == psutil.STATUS_STOPPED)
    used = worker.cpu_times().user
    time.sleep(0.5)
    assert (executor.so_far(trial).seconds, worker.cpu_times().user) == (seconds, used)
    executor.pause(trial, False)
    eventually(lambda: executor.so_far(trial).seconds > seconds and worker.cpu_times().user > used)


def test_a_build_that_was_paused_is_charged_only_for_its_work(open_executor, variant_of):
    executor, build_input = open_executor(), variant_of(model_of(gather_add, 16)).whole().build_input
    began = time.monotonic()
    trial, _ = building(executor, build_input)
    paused(executor, trial)
    time.sleep(1.5)
    executor.pause(trial, False)
    result = trial.result()
    assert result.built and result.seconds < time.monotonic() - began - 1.4
    assert sum(result.timeline.work.values()) == pytest.approx(result.seconds, abs=0.05)


def test_a_paused_build_can_be_stopped(open_executor, endless, quick):
    executor = open_executor()
    trial, worker = building(executor, endless)
    paused(executor, trial)
    executor.stop(trial)
    assert trial.result(30).status == "stopped" and eventually(lambda: is_gone(worker))
    assert run(executor, quick).built


def test_a_build_that_goes_on_passes_its_limit_and_then_ends_as_a_timeout(open_executor, endless):
    executor = open_executor()
    trial, _ = building(executor, endless, limit=0.1, may_overrun=True)
    eventually(lambda: executor.so_far(trial).seconds > 1)
    executor.stop(trial)
    assert (trial.result().status, trial.result().seconds > 1) == ("timeout", True)


def test_builds_pause_while_an_engine_has_the_gpu_to_itself(open_executor, endless, monkeypatch):
    executor = open_executor()
    trial, _ = building(executor, endless)
    eventually(lambda: len(workers()) == 2)
    ask, seen = Child.ask, []

    def noting(child, request, *arguments, **options):
        if request["job"] != "run":
            return ask(child, request, *arguments, **options)
        seen.append(executor.running[trial].paused)
        return Reply("done", 0, 0, {})

    monkeypatch.setattr(Child, "ask", noting)
    executor.ask_alone({"job": "run"})
    assert seen == [True] and eventually(lambda: not executor.running[trial].paused)


def test_warming_up_stops_at_the_room_that_there_is(open_executor, monkeypatch):
    before, executor = workers(), open_executor()
    assert 50 << 20 < executor.need(0).host < executor.room().host
    free = Memory(2.5 * executor.need(0).host, math.inf)
    monkeypatch.setattr(executor._workers._meter, "free", lambda: free)
    executor._workers.keep_ready(9)
    eventually(lambda: len(executor._workers._idle) == 3)  # with the one that was there
    assert len(workers() - before) == 3


def test_a_check_that_finds_no_gpu_memory_is_tried_again_without_the_idle_workers(open_executor, monkeypatch):
    executor = open_executor()
    executor._workers.keep_ready(3)
    eventually(lambda: len(executor._workers._idle) == 3)
    ask = Child.ask

    def running(child, request, *arguments, **options):
        if request["job"] != "run":
            return ask(child, request, *arguments, **options)
        return Reply("done", 0, 0, {"unsupported": str(OutOfGpuMemory())} if len(workers()) > 1 else {"gpu_bytes": 1})

    monkeypatch.setattr(Child, "ask", running)
    assert executor.ask_alone({"job": "run"}).value == {"gpu_bytes": 1}


def test_the_cache_hears_what_a_build_was_doing_when_it_was_paused(open_executor, endless, tmp_path):
    cache = SharedCache(tmp_path / "cache", tmp_path / "costs", "model", tmp_path / "of-the-run", True)
    executor = open_executor(cache=cache)
    trial, _ = building(executor, endless)
    assert not cache.of_the_run.exists()
    paused(executor, trial)
    eventually(cache.of_the_run.exists)
