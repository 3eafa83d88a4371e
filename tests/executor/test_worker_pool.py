"""Which worker a job gets, and how many are kept."""

import importlib.util
import math
import threading
from contextlib import closing

import psutil
import pytest
from msgspec.structs import replace

from buildprof.executor import memory_meter, worker_pool
from buildprof.executor.worker_pool import BuilderChoice, Workers
from tests.support import eventually
from tests.trt_worker import host_tensorrt


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(worker_pool, "_SECONDS_BEFORE_A_SPARE", 600)
    with closing(Workers(BuilderChoice("rtx"))) as workers:
        workers.builder(math.inf)
        yield workers


@pytest.mark.parametrize("kind", ["rtx", "auto"])
def test_workers_start_beside_the_first_and_take_the_kind_that_it_finds(kind, monkeypatch):
    if kind == "auto" and importlib.util.find_spec("tensorrt"):
        pytest.skip("the first kind tried is installed")
    monkeypatch.setattr(worker_pool, "available_memory", lambda: 1 << 40)
    with closing(Workers(BuilderChoice(kind))) as pool:
        pool.keep_ready(3)
        assert pool.builder(math.inf).kind == "rtx"
        eventually(lambda: len(pool._idle) == 3)
        assert len(pool._living()) == 3


def test_an_early_worker_that_the_gpu_has_no_room_for_costs_no_job_its_worker(tmp_path, monkeypatch):
    host_tensorrt.offer(tmp_path, monkeypatch)
    monkeypatch.setattr(worker_pool, "available_memory", lambda: 1 << 40)
    monkeypatch.setattr(worker_pool, "ASSUMED_CONTEXT", 1 << 40)
    with closing(Workers(BuilderChoice("tensorrt"))) as pool:
        pool.keep_ready(3)
        taken = [pool.take(), pool.take()]
        assert all(it.result(120).alive for it in taken)
        eventually(lambda: not pool._starting)
        assert len(pool._living()) == 2 and pool.room().gpu == 1 << 36


def test_a_build_gets_the_worker_that_has_compiled_and_another_job_the_other(pool):
    warm, cold = pool.take(), pool.take()
    cold.result()
    pool.give_back(warm, has_compiled=True)
    pool.give_back(cold)
    build = pool.take(to_compile=True)
    assert build.result() is warm.result()
    pool.give_back(build)
    assert pool.take().result() is cold.result()


def test_a_worker_that_is_killed_while_it_starts_is_replaced(pool, monkeypatch):
    pool.take().result()
    ask, killed = worker_pool.Child.ask, []

    def kill_the_first(child, *arguments):
        if not killed:
            killed.append(child)
            psutil.Process(child.pids()[0]).kill()
        return ask(child, *arguments)

    monkeypatch.setattr(worker_pool.Child, "ask", kill_the_first)
    assert pool.take(to_compile=True).result(120).alive and not killed[0].alive


def test_a_job_does_not_wait_for_a_start_when_a_worker_comes_free(pool):
    first = pool.take()
    with pool._lock:  # so that the new worker cannot arrive first
        second = pool.take()
        pool.give_back(first)
    assert second.result(0) is first.result()


@pytest.mark.parametrize(("growth", "kept"), [(1.1, True), (3, False)])
def test_a_worker_is_retired_only_for_more_than_a_first_compile_takes(pool, monkeypatch, growth, kept):
    worker = pool.take()
    started = pool._started[worker.result()]
    started.memory = 4 << 30
    monkeypatch.setattr(worker.result(), "memory", lambda: (4 + growth) * (1 << 30))
    pool.give_back(worker, has_compiled=True)
    assert worker.result().alive == kept


@pytest.mark.parametrize("obstacle", [None, "integrated", "short", "stopped"])
def test_a_spare_is_kept_only_where_memory_allows(pool, monkeypatch, obstacle):
    pool.take()
    pool._meter.integrated = obstacle == "integrated"
    free = pool.need(0).host * (1.5 if obstacle == "short" else 10)
    monkeypatch.setattr(memory_meter, "available_memory", lambda: free)
    eventually(lambda: pool._meter.free().host == free)
    if obstacle == "stopped":
        pool.stop_idle()
    pool._start_a_spare()
    eventually(lambda: not pool._starting)
    assert len(pool._living()) == (1 if obstacle else 2)


def test_stopping_idle_workers_leaves_the_busy_one(pool):
    busy = pool.take().result()
    pool.keep_ready(1)
    eventually(lambda: pool._idle)
    pool.keep_ready(2)
    pool.stop_idle()
    eventually(lambda: not pool._starting and pool._living() == [busy])
    assert pool.take().result().alive


def test_workers_that_only_refit_answer_for_the_builder_if_it_is_the_one_expected(pool, monkeypatch):
    known, find = pool.builder(math.inf), Workers._find
    held = threading.Event()
    monkeypatch.setattr(Workers, "_find", lambda self, kinds: held.wait(120) and find(self, kinds))
    with closing(Workers(BuilderChoice("rtx"))) as second:
        try:
            second.start_to_refit(1, replace(known, version="0.1"))
            eventually(lambda: second._starting == 1)
            assert not second.has_a_builder()
            second.start_to_refit(1, known)
            assert second.builder(math.inf) == known and second.take().result(60).alive
        finally:
            held.set()
