"""The gate: it runs each trial in a worker under hard limits, records it, and never runs the same one twice."""

from __future__ import annotations

import hashlib
import itertools
import math
import re
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from buildprof.processes.child import Child, Reply
from buildprof.records.events import TrialFinished, TrialStarted
from buildprof.records.folder import RunFolder
from buildprof.records.journal import Journal
from buildprof.records.timeline import Timeline
from buildprof.records.trials import Status, Trial, TrialResult
from buildprof.records.units import format_bytes
from buildprof.timeline.stamped import LogFollower
from buildprof.timeline.tracker import Tracker

from .workers import WorkerFailed, Workers

StopEarly = Callable[[float, Tracker], bool]

_LOG_LIMIT_BYTES = 2 << 30
_LAYERS_RECORDED = 2000  # the rest are in the trial's log
_GROWTH_BEFORE_RETIRING = 1 << 30  # memory that a worker keeps would count against its next trial
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|bad_alloc|cudaErrorMemoryAllocation", re.IGNORECASE)


@dataclass
class Running:
    """A trial in progress, for those who show it."""

    trial: Trial
    stop_early: StopEarly | None
    stopped: threading.Event = field(default_factory=threading.Event)
    tracker: Tracker | None = None
    seconds: float = 0.0


class LocalGate:
    def __init__(
        self, workers: Workers, folder: RunFolder, journal: Journal, *, jobs: int, memory: int, until: float
    ) -> None:
        self.jobs = jobs
        self.running: dict[Future[TrialResult], Running] = {}
        self._workers, self._folder, self._journal = workers, folder, journal
        self._memory, self._until = memory, until
        self._slots = ThreadPoolExecutor(jobs, "trial")
        self._numbers = itertools.count(max(journal.run.trials, default=0) + 1)
        self._past = {it.start.key: it.result for it in journal.run.trials.values() if it.finished}

    def start(self, trial: Trial, stop_early: StopEarly | None = None) -> Future[TrialResult]:
        """Queue a trial. Its limit counts from when a worker takes it up."""
        running = Running(trial, stop_early)
        future = self._slots.submit(self._run, running)
        self.running[future] = running
        future.add_done_callback(self.running.pop)
        return future

    def wait(self, trials: Collection[Future[TrialResult]], seconds: float = math.inf) -> None:
        """Return when any of the trials has ended, or after `seconds`."""
        until = time.monotonic() + seconds
        # In short waits, because on Windows a long one does not hear Ctrl-C.
        while trials and (left := until - time.monotonic()) > 0:
            if wait(trials, min(left, 0.2), FIRST_COMPLETED).done:
                return

    def stop(self, trial: Future[TrialResult]) -> None:
        if running := self.running.get(trial):
            running.stopped.set()

    def close(self) -> None:
        self._until = -math.inf  # for a trial that another thread is starting just now
        for trial in list(self.running):
            self.stop(trial)
        self._slots.shutdown()

    def _run(self, running: Running) -> TrialResult:
        trial, key = running.trial, _key(running.trial)
        if past := self._recall(key, trial):
            return past
        worker = self._workers.take()
        while not (unwanted := running.stopped.is_set() or time.monotonic() >= self._until) and not worker.done():
            wait([worker], 0.05)
        if unwanted:
            self._workers.give_back(worker)
            return TrialResult(0, "stopped", 0.0)
        number = next(self._numbers)
        limit = None if math.isinf(trial.limit) else trial.limit
        self._journal.emit(
            TrialStarted(number, trial.label, trial.role, key, limit, trial.subject.nodes, trial.settings)
        )
        try:
            result = self._build(number, running, worker.result())
            self._workers.give_back(worker)
        except WorkerFailed as error:
            result = TrialResult(number, "crashed", 0.0, error=f"The builder did not start: {error}")
        self._past[key] = result
        self._journal.emit(TrialFinished(result))
        return result

    def _recall(self, key: str, trial: Trial) -> TrialResult | None:
        """A past result that answers this trial. A timeout holds only up to the limit that it ran under."""
        past = self._past.get(key)
        if past is None or trial.repeat:
            return None
        if past.built:
            usable = trial.role == "probe" or self._folder.trial_engine(past.number).exists()
        else:
            usable = past.status == "failed" or (past.status == "timeout" and past.seconds >= trial.limit)
        return past if usable else None

    def _build(self, number: int, running: Running, child: Child) -> TrialResult:
        trial, log_path = running.trial, self._folder.log(number)
        log_path.unlink(missing_ok=True)
        log = LogFollower(log_path)
        running.tracker = log.tracker

        def watch(seconds: float) -> Literal["stopped", "timeout"] | None:
            running.seconds = seconds
            log.read_some()
            if running.stopped.is_set() or log.size > _LOG_LIMIT_BYTES:
                return "stopped"
            if log.tracker.done:  # only saving is left
                return None
            if seconds >= trial.limit or time.monotonic() >= self._until:
                return "timeout"
            return "stopped" if running.stop_early and running.stop_early(seconds, log.tracker) else None

        request = {
            "job": "build",
            "model": str(trial.subject.path.absolute()),
            "profiles": msgspec.to_builtins(trial.subject.profiles),
            "settings": msgspec.to_builtins(trial.settings),
            "log": str(log_path.absolute()),
            "engine": None if trial.role == "probe" else str(self._folder.trial_engine(number).absolute()),
        }
        memory_before = child.memory()
        reply = child.ask(request, memory=self._memory, watch=watch)
        if reply.status != "done" or "error" in reply.value or child.memory() > memory_before + _GROWTH_BEFORE_RETIRING:
            child.kill()  # after a failure, the builder's state cannot be trusted
        if log.size > _LOG_LIMIT_BYTES:
            reply = Reply("error", reply.seconds, reply.peak_memory, error="The builder flooded its log.")
        else:
            log.read_all()
        if trial.role == "probe" and reply.status in ("done", "timeout", "stopped"):
            log_path.unlink(missing_ok=True)
        return self._result(number, reply, log.tracker.timeline(None if reply.status == "done" else reply.seconds))

    def _result(self, number: int, reply: Reply, timeline: Timeline) -> TrialResult:
        answer = reply.value or {}
        error = answer.get("error", reply.error)
        status: Status
        if reply.status in ("done", "error", "crashed") and _OUT_OF_MEMORY.search(error):
            status = "out_of_memory"
        elif reply.status == "done" or reply.status == "error":
            status = "failed" if error or "error" in answer else "built"
        else:
            status = reply.status
        if reply.status == "out_of_memory" and not error:
            error = f"The builder reached {format_bytes(reply.peak_memory)}; the limit is {format_bytes(self._memory)}."
        return TrialResult(
            number,
            status,
            math.ceil(answer.get("seconds", reply.seconds) * 1000) / 1000,
            reply.peak_memory,
            msgspec.structs.replace(timeline, layers=timeline.layers[:_LAYERS_RECORDED]),
            error[:3000],
            tuple(answer.get("rejected_nodes", ())),
            answer.get("parsed", True),
        )


def _key(trial: Trial) -> str:
    identity = (trial.subject.digest, trial.subject.profiles, trial.settings)
    return hashlib.sha256(msgspec.json.encode(identity, order="sorted")).hexdigest()[:24]
