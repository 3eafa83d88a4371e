"""A child process that answers requests, and is killed when one of them goes past its limits."""

from __future__ import annotations

import collections
import contextlib
import json
import math
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal

import psutil

from buildprof.trt_worker.channel import Obstacle

from .errors import DISK_FULL
from .memory import kills_for_memory
from .windows_jobs import end_with_this_process

_POLL_SECONDS = 0.02
_MEMORY_POLL_SECONDS = 0.05
_STDERR_LINES = 3
_KILLED = -9
_FROM_OUTSIDE = "The process was killed from outside"
# By exit status. A fault raises none of these signals. A shell that wraps the process gives 128 more.
_SENT_BY_OTHERS = {
    status: name
    for number, name in {1: "SIGHUP", 2: "SIGINT", 9: "SIGKILL", 15: "SIGTERM"}.items()
    for status in (-number, 128 + number)
}
_NICENESS = 12
_OPEN_FILES_CANNOT_BE_REMOVED = psutil.WINDOWS


@dataclass(frozen=True)
class Reply:
    status: Literal["done", "error", "timeout", "out_of_memory", "crashed", "stopped"]
    seconds: float
    peak_memory: int
    value: Any = None
    error: str = ""
    obstacle: Obstacle = "other"  # of a refusal


def killed_from_outside(error: str) -> bool:
    """By a reply's error, also where a record holds it. Such an end says nothing of the job."""
    return _FROM_OUTSIDE in error


class Child:
    """The parent's end of `trt_worker.channel.Channel`. One request at a time; `kill` may come from any thread."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        self._replies: queue.Queue[dict[str, Any] | None] = queue.Queue()
        self._stderr: collections.deque[str] = collections.deque(maxlen=_STDERR_LINES)
        self._killed = False
        spawned: Future[None] = Future()
        # Linux ends the child when the thread that spawned it ends, so that has to be the one that outlasts it.
        threading.Thread(target=self._spawn_and_listen, args=(command, env, spawned), daemon=True).start()
        spawned.result()

    def _spawn_and_listen(self, command: Sequence[str], env: Mapping[str, str] | None, spawned: Future[None]) -> None:
        try:
            # In a group of its own, Ctrl-C reaches only buildprof, which then stops its children in order.
            process = self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=env,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            self._handle = psutil.Process(process.pid)
            end_with_this_process(process.pid)
        except (OSError, psutil.Error) as error:
            spawned.set_exception(error)
            return
        self._stderr_reader = threading.Thread(target=self._keep_stderr_tail, daemon=True)
        self._stderr_reader.start()
        spawned.set_result(None)
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                with contextlib.suppress(ValueError):  # a wrapper script may print a banner
                    if isinstance(reply := json.loads(line), dict):
                        self._replies.put(reply)
        self._replies.put(None)

    def _keep_stderr_tail(self) -> None:
        stream = self._process.stderr
        assert stream
        with stream:
            while line := stream.readline(2000):
                if text := line.decode(errors="replace").strip():
                    self._stderr.append(text)

    @property
    def alive(self) -> bool:
        return not self._killed and self._process.poll() is None

    def _family(self) -> list[psutil.Process]:
        try:
            return [self._handle, *self._handle.children(recursive=True)]
        except psutil.Error:
            return []

    def pids(self) -> list[int]:
        return [process.pid for process in self._family()]

    def memory(self) -> int:
        return _resident(self._family())

    def cpu_seconds(self) -> float | None:
        with contextlib.suppress(psutil.Error):
            return sum(self._handle.cpu_times()[:2])
        return None

    def ask(
        self,
        request: Mapping[str, Any],
        seconds: float = math.inf,
        memory: int | None = None,
        watch: Callable[[float], Literal["stopped", "timeout"] | None] = lambda elapsed: None,
    ) -> Reply:
        """Wait for the reply. `watch` is called many times a second, and ends the request by returning a status.

        Raises OSError if the child found the disk full.
        """
        family, kills = self._family(), kills_for_memory()
        began = time.monotonic()
        peak, next_memory_poll, next_family_poll = 0, 0.0, 1.0
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # a child that has died is noticed below
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        while True:
            elapsed = time.monotonic() - began
            if elapsed >= next_family_poll:  # listing children scans every process, so it is done less often
                family, next_family_poll = self._family(), elapsed + 1.0
            if elapsed >= next_memory_poll:
                peak, next_memory_poll = max(peak, _resident(family)), elapsed + _MEMORY_POLL_SECONDS
            over_memory = memory is not None and peak > memory
            if status := ("out_of_memory" if over_memory else "timeout" if elapsed >= seconds else watch(elapsed)):
                self.kill()
                return Reply(status, elapsed, peak)
            try:
                reply = self._replies.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if self._process.poll() is None:
                    continue
                reply = None  # it has died, but something that it started holds the pipe open
            elapsed = time.monotonic() - began
            if reply is None:
                return self._ended(elapsed, peak, kills)
            if reply.get("errno") in DISK_FULL:  # no fault of the job's, and no later one would fare better
                raise OSError(reply["errno"], os.strerror(reply["errno"]))
            if "error" not in reply:
                return Reply("done", elapsed, peak, reply.get("value"))
            if reply.get("out_of_memory"):
                return Reply("out_of_memory", elapsed, peak, error=reply["error"])
            return Reply("error", elapsed, peak, error=reply["error"], obstacle=reply.get("obstacle", "other"))

    def _ended(self, elapsed: float, peak: int, kills_before: int) -> Reply:
        if self._killed:
            return Reply("stopped", elapsed, peak)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self.kill()
        self._stderr_reader.join(1)
        code = self._process.returncode
        if code == _KILLED and kills_for_memory() > kills_before:
            return Reply("out_of_memory", elapsed, peak, error=f"{_FROM_OUTSIDE}, to free the system's memory.")
        if code in _SENT_BY_OTHERS:
            return Reply("crashed", elapsed, peak, error=f"{_FROM_OUTSIDE}, by {_SENT_BY_OTHERS[code]}.")
        return Reply("crashed", elapsed, peak, error="\n".join([_describe_exit(code), *self._stderr.copy()]))

    def suspend(self, suspended: bool) -> None:
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                if suspended:
                    process.suspend()
                else:
                    process.resume()

    def lower_priority(self) -> None:
        """So that it does not slow the builds that are being timed."""
        with contextlib.suppress(psutil.Error):
            self._handle.nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", None) or self._handle.nice() + _NICENESS)

    def kill(self) -> None:
        self._killed = True
        family = self._family()
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        if _OPEN_FILES_CANNOT_BE_REMOVED:  # in a venv python.exe only launches the process that holds them
            with contextlib.suppress(psutil.Error):
                psutil.wait_procs(family[1:], 5)
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.close()


def _resident(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def _describe_exit(code: int | None) -> str:
    if code is not None and code < 0:
        return f"The process was ended by signal {-code} ({signal.strsignal(-code)})."
    return f"The process ended with status {hex(code) if code and sys.platform == 'win32' else code}."
