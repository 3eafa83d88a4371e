"""One trial in a worker: following its log, ending it at its limits, and saying how it ended."""

from __future__ import annotations

import math
import os
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import msgspec

from buildprof.buildlog.stamped import LogFollower
from buildprof.buildlog.tracker import Tracker
from buildprof.schema.bindings import Binding
from buildprof.schema.timeline import MemorySample, Timeline
from buildprof.schema.trials import OomKind, Status, StopEarly, Trial, TrialResult
from buildprof.trt_worker.stamped_log import NO_GPU_MEMORY, PAUSED_SECONDS
from buildprof.util.child_process import Reply
from buildprof.util.host_load import HostLoad
from buildprof.util.units import format_bytes

from .pool_protocol import Worker

_Ending = Literal["stopped", "timeout"]
_LOG_LIMIT_BYTES = 2 << 30
_LAYERS_RECORDED = 2000  # the rest are in the trial's log
_SECONDS_TO_CANCEL = 2.0
_GROWTH_BETWEEN_TIMELINES = 1.02  # of a build's time: drawing up a long one's timeline is slow
_FLOODED_LOG_KEPT_BYTES = 16 << 20
_NO_WORKSPACE = re.compile(r"within workspace limit|insufficient workspace", re.IGNORECASE)
_NO_TACTIC = re.compile(r"Could not find any implementation")
_NO_HOST_MEMORY = re.compile(r"bad_alloc|bad allocation", re.IGNORECASE)


@dataclass
class Running:
    """A trial in progress, for those who show it and steer it."""

    trial: Trial
    stop_early: StopEarly | None
    gpu_is_wanted: Callable[[], bool] = lambda: False
    place_is_wanted: Callable[[], bool] = lambda: False  # by a trial that waits for a node
    on_pause: Callable[[Timeline], object] | None = None
    number: int = 0
    tracker: Tracker | None = None
    seconds: float = 0.0
    told_to_pause: bool = False
    paused: bool = False
    reason_to_stop: str | None = None
    killed: bool = False
    fills_the_cache: bool = False
    reading: threading.Lock = field(default_factory=threading.Lock)  # held while the tracker changes
    _timeline: tuple[float, Timeline] = (-math.inf, Timeline())

    @property
    def is_building(self) -> bool:
        return self.tracker is not None and not self.paused

    def stop(self, reason: str) -> None:
        self.reason_to_stop = reason if self.reason_to_stop is None else self.reason_to_stop

    def so_far(self) -> TrialResult | None:
        if self.tracker is None:
            return None
        seconds = self.seconds
        if seconds > self._timeline[0] * _GROWTH_BETWEEN_TIMELINES:
            with self.reading:
                self._timeline = seconds, self.tracker.timeline(seconds)
        return TrialResult(self.number, "stopped", seconds, timeline=self._timeline[1])


class BuildMonitor:
    def __init__(
        self, running: Running, child: Worker, log_path: Path, until: float, cancel: Path | None, pauses: Path
    ) -> None:
        """With a `cancel` file, the builder is first asked to stop, so that it can save what it has timed.

        The file `pauses` tells the worker for how long it has been paused, which its clock leaves out.
        """
        self._running, self._until, self._cancel = running, until, cancel
        self._log, self._log_path = LogFollower(log_path), log_path
        self._ending: _Ending | None = None
        self._ending_since = 0.0
        self._forecast_reason = ""
        self._child = child
        self._memory: list[MemorySample] = []
        self._pauses, self._paused_for, self._paused_at = pauses, 0.0, 0.0
        self._load = HostLoad(child.cpu_seconds)
        pauses.write_bytes(PAUSED_SECONDS.pack(0.0))
        running.tracker = self._log.tracker

    def __call__(self, elapsed: float) -> _Ending | None:
        running = self._running
        if not running.paused:
            running.seconds = elapsed - self._paused_for
        seconds = running.seconds
        with running.reading:
            self._log.read_some()
        self._sample_memory(seconds)
        self._load.sample()
        if running.killed or self._flooded():
            return "stopped"
        if self._log.tracker.done:  # only saving is left
            self.resume()
            return None
        if time.monotonic() >= self._until:
            return "timeout"
        if self._ending is None and (ending := self._reason_to_end(seconds)):
            self._ending, self._ending_since = ending, seconds
            if self._cancel:
                self._cancel.touch()
        if self._ending and (not self._cancel or seconds > self._ending_since + _SECONDS_TO_CANCEL):
            return self._ending
        if not self._ending and (running.told_to_pause or running.gpu_is_wanted()):
            self._pause()
        else:
            self.resume()
        return None

    def _pause(self) -> None:
        if not self._running.paused:
            self._child.suspend(True)
            self._running.paused, self._paused_at = True, time.monotonic()
            if self._running.on_pause:
                with self._running.reading:
                    self._log.read_some()
                    self._running.on_pause(self._log.tracker.timeline(self._running.seconds))

    def resume(self) -> None:
        if self._running.paused:
            self._paused_for += time.monotonic() - self._paused_at
            with self._pauses.open("r+b") as file:  # in place, since the worker has it mapped
                file.write(PAUSED_SECONDS.pack(self._paused_for))
            self._child.suspend(False)
            self._running.paused = False

    def _flooded(self) -> bool:
        """By the file's size: a flood is written faster than it is read."""
        return self._log_path.exists() and self._log_path.stat().st_size > _LOG_LIMIT_BYTES

    def _sample_memory(self, seconds: float) -> None:
        """Ever more thinly, so that a build of hours leaves a few hundred samples."""
        last = self._memory[-1].at if self._memory else 0.0
        if self._running.trial.role != "probe" and seconds >= last + max(1.0, last / 40):
            self._memory.append(MemorySample(round(seconds, 1), self._child.memory() or None))

    def _reason_to_end(self, seconds: float) -> _Ending | None:
        running = self._running
        stopped, trial = running.reason_to_stop is not None, running.trial
        if seconds >= trial.limit and (stopped or not trial.may_overrun or running.place_is_wanted()):
            return "timeout"
        self._forecast_reason = running.reason_to_stop or ""
        may_stop_early = not (stopped or trial.may_overrun)
        if running.stop_early and may_stop_early and (forecast := self._log.tracker.forecast(seconds)):
            self._forecast_reason = running.stop_early(forecast) or ""
        return "stopped" if stopped or self._forecast_reason else None

    def result(self, number: int, reply: Reply, memory: int) -> TrialResult:
        reply = replace(reply, seconds=max(0.0, reply.seconds - self._paused_for))
        if self._flooded():
            self._child.kill()
            os.truncate(self._log_path, min(_FLOODED_LOG_KEPT_BYTES, _LOG_LIMIT_BYTES))
            reply = Reply("error", reply.seconds, reply.peak_memory, error="The builder flooded its log.")
        else:
            with self._running.reading:
                self._log.read_all()
        if self._ending and reply.status == "done" and reply.value.get("cancelled"):
            reply = Reply(self._ending, reply.seconds, reply.peak_memory)
        timeline = self._log.tracker.timeline(None if reply.status == "done" else reply.seconds)
        answer = reply.value or {}
        error = answer.get("error", reply.error)
        status: Status
        wanted = answer.get("wanted_memory", "") if _NO_TACTIC.search(error) else ""
        if short_of := self._oom_kind(reply, error, wanted):
            status, error = "out_of_memory", f"{error} {wanted}".strip()
        elif reply.status == "done" or reply.status == "error":
            status = "failed" if error or "error" in answer else "built"
        else:
            status = reply.status
        if reply.status == "out_of_memory" and not error:
            error = f"It reached {format_bytes(reply.peak_memory)}; the limit is {format_bytes(memory)}."
        stopped_by_forecast = bool(self._forecast_reason) and status == "stopped"
        cpu_seconds = answer.get("cpu_seconds", self._load.cpu_seconds)
        return TrialResult(
            number,
            status,
            math.ceil(answer.get("seconds", reply.seconds) * 1000) / 1000,
            reply.peak_memory,
            msgspec.structs.replace(timeline, layers=timeline.layers[:_LAYERS_RECORDED], memory=tuple(self._memory)),
            self._forecast_reason if stopped_by_forecast else error[:3000],
            tuple(answer.get("rejected_nodes", ())),
            answer.get("parsed", True),
            stopped_by_forecast,
            bindings=msgspec.convert(answer.get("bindings", ()), tuple[Binding, ...]),
            short_of=short_of,
            cpu_seconds=None if cpu_seconds is None else round(cpu_seconds, 3),
            host_was_loaded=self._load.starved(reply.seconds),
        )

    def _oom_kind(self, reply: Reply, error: str, wanted: str) -> OomKind | None:
        if reply.status == "out_of_memory" or _NO_HOST_MEMORY.search(error):
            return "host"
        if NO_GPU_MEMORY.search(f"{error} {wanted}"):
            return "gpu"
        if not (wanted or _NO_WORKSPACE.search(error)):
            return None
        # With no limit of the user's, the workspace is the whole GPU.
        return "gpu" if self._running.trial.settings.workspace_bytes is None else "workspace"
