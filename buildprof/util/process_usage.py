"""The CPU and memory that another program is using."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

_COPIERS = ("tee", "ts", "cat")


class UsageMeter:
    def __init__(self) -> None:
        self._at = 0.0
        self._cpu_seconds: dict[psutil.Process, float] = {}

    def measure(self, processes: Iterable[psutil.Process]) -> tuple[float, int] | None:
        """Cores in use since the last call, and resident bytes. None on the first call, and with no processes."""
        now, cpu_seconds, resident = time.monotonic(), {}, 0
        for process in processes:
            with contextlib.suppress(psutil.Error):
                cpu_seconds[process] = sum(process.cpu_times()[:2])
                resident += process.memory_info().rss
        before, interval = self._cpu_seconds, now - self._at
        self._cpu_seconds, self._at = cpu_seconds, now
        if not (before and cpu_seconds and interval):
            return None
        return sum(seconds - before.get(it, 0.0) for it, seconds in cpu_seconds.items()) / interval, resident


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def with_descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    found = set(filter(is_alive, processes))
    for process in list(found):
        with contextlib.suppress(psutil.Error):
            found.update(process.children(recursive=True))
    return found


def writers_of(path: Path) -> list[psutil.Process]:
    """The processes that write to a file, or to the `tee` that does. Only Linux tells, and only of our own user's."""
    if sys.platform != "linux":
        return []
    writers, name = [], str(path.resolve())
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and any(it.path == name and it.mode != "r" for it in process.open_files()):
                writers += [process, *(_feeding(process) if process.name() in _COPIERS else ())]
    return writers


def _feeding(copier: psutil.Process) -> list[psutil.Process]:
    pipe, feeders = os.readlink(f"/proc/{copier.pid}/fd/0"), []
    for process in psutil.process_iter() if pipe.startswith("pipe:") else ():
        with contextlib.suppress(OSError):
            if pipe in (os.readlink(f"/proc/{process.pid}/fd/{stream}") for stream in (1, 2)):
                feeders.append(process)
    return feeders
