"""Runs each trial in a worker under hard limits, records it, and never runs the same one twice.

Whatever it is given starts at once: how many builds run, and which share a GPU, is its caller's choice.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from buildprof.runtime.buildprof_runtime import OutOfGpuMemory
from buildprof.schema.events import Found, TrialFinished, TrialStarted
from buildprof.schema.findings import Finding
from buildprof.schema.trials import Memory, StopEarly, Trial, TrialResult
from buildprof.store.engines import EngineCache
from buildprof.store.journal import Journal
from buildprof.store.run_folder import RunFolder
from buildprof.store.trials import TrialStore
from buildprof.util.child_process import Reply, killed_from_outside
from buildprof.util.files import copy_file
from buildprof.util.waiting import wait_for_any

from .build_monitor import BuildMonitor, Running
from .pool_protocol import NodeLost, Pool, Worker
from .timing_cache import SharedCache
from .worker_pool import WorkerFailed

T = TypeVar("T")
_RETRIES_AFTER_A_LOST_NODE = 2
_SECONDS_TO_PAUSE = 1.0
_SECONDS_FOR_TASKS_TO_END = 1.0


class _Gpus:
    """Shared by the models of one run, so that they spread over its GPUs, and all pause while a latency is measured."""

    def __init__(self, indices: Iterable[int]) -> None:
        self.users = Counter(dict.fromkeys(indices, 0))
        self.measuring, self._choosing = threading.Lock(), threading.Lock()

    @contextlib.contextmanager
    def least_used(self) -> Iterator[int]:
        with self._choosing:
            gpu = min(self.users, key=self.users.__getitem__, default=0)
            self.users[gpu] += 1
        try:
            yield gpu
        finally:
            with self._choosing:
                self.users[gpu] -= 1


_GPUS_BY_POOL = weakref.WeakKeyDictionary[Pool[Any], _Gpus]()


class BuildExecutor:
    def __init__(
        self,
        workers: Pool[Any],
        folder: RunFolder,
        journal: Journal,
        *,
        memory: int,
        until: float,
        cache: SharedCache | None = None,
        engines: EngineCache | None = None,
    ) -> None:
        self.can_pause = workers.slots is None
        self.running: dict[Future[TrialResult], Running] = {}
        self._workers, self._folder, self._journal = workers, folder, journal
        self._memory, self._until, self._cache = memory, until, cache
        self._engines, self._being_kept = engines, list[Future[None]]()
        builder = workers.builder(math.inf)
        self._gpus = _GPUS_BY_POOL.setdefault(workers, _Gpus(builder.gpus if builder.kind == "tensorrt" else ()))
        self._builder_cancels = builder.cancels
        self._tasks: set[Future[Any]] = set()
        self._numbers = itertools.count(max(journal.run.trials, default=0) + 1)
        self.store = TrialStore(folder, journal.run, memory)

    @staticmethod
    def clock() -> float:
        return time.monotonic()

    def background(self, work: Callable[[], T]) -> Future[T]:
        """In a thread that the end of the run waits for only briefly."""
        future: Future[T] = Future()
        self._tasks.add(future)
        future.add_done_callback(self._tasks.discard)

        def run() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

    def room(self) -> Memory:
        """What this run's workers may hold together: what is free, and what they hold. About a second old."""
        return self._workers.room()

    def need(self, weight_bytes: int) -> Memory:
        """For one build: what a started worker holds, and the weights' share. On a Jetson, `host` covers both."""
        return self._workers.need(weight_bytes)

    def keep_ready(self, workers: int) -> None:
        self._workers.keep_ready(workers)

    def stop_idle_workers(self) -> None:
        """For their memory. No spare is kept from now on."""
        self._workers.stop_idle()

    def has_an_engine_of(self, kind: str) -> bool:
        return kind in self.store.engines

    def start(self, trial: Trial, stop_early: StopEarly | None = None) -> Future[TrialResult]:
        """Its limit counts from when a worker takes it up."""
        running = Running(trial, stop_early, place_is_wanted=self._lacks_nodes)
        if self.can_pause:
            running.gpu_is_wanted = self._gpus.measuring.locked
        future = self.background(lambda: self._run(running))
        self.running[future] = running
        future.add_done_callback(self.running.pop)
        return future

    def _lacks_nodes(self) -> bool:
        """Once one has left, a build that is past its limit would keep the others queued until the deadline."""
        return len(self.running) > (self._workers.slots or math.inf)

    def wait(self, futures: Collection[Future[Any]], seconds: float = math.inf) -> None:
        """Return when any of them has ended, or after `seconds`."""
        wait_for_any(futures, seconds)

    def so_far(self, trial: Future[TrialResult]) -> TrialResult | None:
        """What the trial's result would be if it were stopped now. None until a worker has taken it up."""
        running = self.running.get(trial)
        return running.so_far() if running else None

    def pause(self, trial: Future[TrialResult], paused: bool) -> None:
        """A paused build keeps its memory, and its clock stands still."""
        if running := self.running.get(trial):
            running.told_to_pause = paused
            self._note_sharing()

    def _note_sharing(self) -> None:
        building = [it for it in list(self.running.values()) if it.tracker and not it.told_to_pause]
        if self._cache and 0 < len(self._gpus.users) < len(building) and any(it.fills_the_cache for it in building):
            self._cache.note_a_shared_gpu()

    def stop(self, trial: Future[TrialResult], reason: str = "") -> None:
        """With a `reason`, the trial counts as one that could not have ended within its limit."""
        if running := self.running.get(trial):
            running.stop(reason)

    def close(self) -> None:
        self._until = -math.inf  # for a trial that another thread is starting just now
        for running in (trials := dict(self.running)).values():
            running.killed = True
        wait(trials)
        wait(self._being_kept)
        wait(set(self._tasks), _SECONDS_FOR_TASKS_TO_END)  # or they would leave files in a scratch folder that is gone

    def adopt(self, trial: Trial, result: TrialResult) -> int:
        """Record a build that was made elsewhere, so that it need not be made again. Gives its number."""
        key = self.store.key_of(trial)
        number = self.store.number_of(key)
        if number is None:
            number = self._record_start(key, trial)
            self._record_end(key, replace(result, number=number))
        return number

    def _record_start(self, key: str, trial: Trial) -> int:
        number, limit = next(self._numbers), None if math.isinf(trial.limit) else trial.limit
        nodes = trial.build_input.nodes
        self._journal.emit(TrialStarted(number, trial.label, trial.role, key, limit, nodes, trial.settings))
        return number

    def _record_end(self, key: str, result: TrialResult) -> None:
        self.store.remember(key, result)
        self._journal.emit(TrialFinished(result))

    def ask_alone(self, request: Mapping[str, Any]) -> Reply:
        """Give a worker a job that is no build. The builds pause meanwhile, so that it has the GPU to itself."""
        reply = self._ask_alone_once(request)
        if reply.status == "done" and reply.value.get("unsupported") == str(OutOfGpuMemory()):
            self.stop_idle_workers()
        elif not killed_from_outside(reply.error):
            return reply
        return self._ask_alone_once(request)

    def _ask_alone_once(self, request: Mapping[str, Any]) -> Reply:
        with self._worker(stopped=lambda: False) as worker:
            if worker is None:
                return Reply("timeout", 0.0, 0)
            with self._gpus.measuring:
                until = time.monotonic() + (_SECONDS_TO_PAUSE if self.can_pause else 0)
                while time.monotonic() < until and any(it.is_building for it in list(self.running.values())):
                    time.sleep(0.02)
                try:
                    reply = worker.result().ask(request, self._until - time.monotonic(), self._memory)
                except (WorkerFailed, NodeLost) as error:
                    return Reply("stopped", 0.0, 0, error=str(error))
            if reply.status != "done" or "failed" in reply.value or "unsupported" in reply.value:
                worker.result().kill()  # a CUDA error stays with its process, as does what a half-loaded chain took
            return reply

    @contextlib.contextmanager
    def _worker(self, stopped: Callable[[], bool], to_compile: bool = False) -> Iterator[Future[Worker] | None]:
        """One that has started, or failed to. None if it is no longer wanted."""

        def unwanted() -> bool:
            return stopped() or time.monotonic() >= self._until

        if unwanted():
            yield None
            return
        with self._gpus.least_used() as gpu:
            pool = self._workers.on_gpu(gpu)
            worker, used = pool.take(to_compile), False
            try:
                wait_for_any([worker], unless=unwanted)
                used = not unwanted()
                yield worker if used else None
            finally:
                pool.give_back(worker, to_compile and used)

    def _run(self, running: Running) -> TrialResult:
        trial = running.trial
        key = self.store.key_of(trial)
        if known := self.store.recall(key, trial, running.stop_early) or self._compiled_earlier(key, trial):
            return known
        result = self._run_on_any_node(key, running)
        if killed_from_outside(result.error):
            message = f"{result.error} So the build '{trial.label}' is tried once more."
            self._journal.emit(Found(Finding("builder_killed", message)))
            result = self._run_on_any_node(key, running)
        if self._engines and trial.build_input.weightless_digest:
            keep = functools.partial(self._engines.keep, trial, result, self._folder.trial_engine(result.number))
            self._being_kept.append(self.background(keep))
        return result

    def _compiled_earlier(self, key: str, trial: Trial) -> TrialResult | None:
        """By the run that wrote the recipe, or by any that left its engine in the user's cache."""
        engine = self._folder.work / f"trial-{threading.get_ident()}.cached"
        result = TrialResult(0, "built", 0.0, cached=True)
        if trial.kind in self.store.engines and not trial.repeat:
            copy_file(self.store.engines[trial.kind], engine)
        elif self._engines and (found := self._engines.fetch(trial, engine)):
            result = replace(result, cold_seconds=found.cold_seconds, bindings=found.bindings)
        else:
            return None
        result = replace(result, number=self._record_start(key, trial))
        engine.replace(self._folder.trial_engine(result.number))
        self._record_end(key, result)
        return result

    def _run_on_any_node(self, key: str, running: Running) -> TrialResult:
        for _ in range(_RETRIES_AFTER_A_LOST_NODE):
            with contextlib.suppress(NodeLost):
                return self._run_once(key, running, may_retry=True)
        return self._run_once(key, running, may_retry=False)

    def _run_once(self, key: str, running: Running, *, may_retry: bool) -> TrialResult:
        to_compile = running.trial.refit is None
        with self._worker(lambda: running.killed or running.reason_to_stop is not None, to_compile) as worker:
            if worker is None:
                return TrialResult(0, "stopped", 0.0)
            number = running.number = self._record_start(key, running.trial)
            try:
                result = self._build(number, key, running, worker.result())
            except WorkerFailed as error:
                result = TrialResult(number, "crashed", 0.0, error=f"The builder did not start: {error}")
            except NodeLost:
                result = TrialResult(number, "stopped", round(running.seconds, 3), error="Its node left the cluster.")
                if may_retry:
                    self._record_end(key, result)
                    raise
        self._record_end(key, result)
        return result

    def _build(self, number: int, key: str, running: Running, child: Worker) -> TrialResult:
        trial, log_path = running.trial, self._folder.log(number)
        log_path.unlink(missing_ok=True)
        # A cache would make a second probe look quicker, and level 0 ignores one.
        times_nothing = trial.refit or trial.settings.optimization_level == 0
        cache = None if trial.role == "probe" or times_nothing else self._cache
        running.fills_the_cache = cache is not None
        cancel, pauses = ((self._folder.work / f"trial-{number:03}.{it}").absolute() for it in ("cancel", "pauses"))
        cancels = cache and self._builder_cancels
        watch = BuildMonitor(running, child, log_path, self._until, cancel if cancels else None, pauses)
        cache_file, cache_of_the_run = cache.files_for(key, trial) if cache else (None, None)
        running.on_pause = functools.partial(cache.note_a_pause, cache_of_the_run) if cache else None
        self._note_sharing()
        request = {
            **self._job_for(trial),
            "timing_cache": cache_file and str(cache_file),
            "cache_of_the_run": cache_of_the_run and str(cache_of_the_run),
            "cancel": str(cancel),
            "pauses": str(pauses) if self.can_pause else None,
            "log": str(log_path.absolute()),
            "engine": None if trial.role == "probe" else str(self._folder.trial_engine(number).absolute()),
        }
        reply = child.ask(request, memory=self._memory, watch=watch)
        watch.resume()
        if reply.status != "done" or ("error" in reply.value and reply.value.get("parsed", True)):
            child.kill()  # after a failure, the builder's state cannot be trusted; a parser's refusal never reached it
        result = watch.result(number, reply, self._memory)
        if trial.role == "probe" and result.status in ("built", "timeout", "stopped"):
            with contextlib.suppress(OSError):  # Windows frees a killed worker's files a moment after it has gone
                log_path.unlink()
        if cache is None:
            return result
        for other in list(self.running.values()):  # this build may owe its speed to one that has not ended
            if other is not running and other.fills_the_cache and (so_far := other.so_far()):
                cache.note(other.trial.build_input, so_far.timeline)
        warm = result.built and reply.value["warm_cache"]
        cold = cache.cold_seconds(key, trial.build_input, result, log_path, warm=warm)
        return replace(result, cold_seconds=cold)

    def _job_for(self, trial: Trial) -> dict[str, Any]:
        refittable = trial.build_input.refittable
        if refit := trial.refit:
            base = self._folder.trial_engine(refit.base) if isinstance(refit.base, int) else refit.base
            return {
                "job": "refit",
                "base": str(base.absolute()),
                "weights": msgspec.to_builtins(refit.weights()),
                "constants": msgspec.to_builtins(refittable.constants if refittable else ()),
            }
        return {
            "job": "build",
            "model": str(trial.build_input.path.absolute()),
            "weights_home": trial.build_input.weights_home and str(trial.build_input.weights_home),
            "profiles": msgspec.to_builtins(trial.build_input.profiles),
            "settings": msgspec.to_builtins(trial.settings),
            "refittable": msgspec.to_builtins(refittable),
        }
