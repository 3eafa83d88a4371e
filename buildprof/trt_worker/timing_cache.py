"""A timing cache that trials, pieces and runs share through one file.

A build in progress leaves snapshots beside that file, so what it has timed outlives a kill. Whoever comes next
merges them in, under a lock.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import struct
import time
import zlib
from typing import Any

from .locking import locked, write_whole
from .stamped_log import StampedLog

CACHE_REJECTED = "The timing cache will not be used"  # TensorRT's own words, so that one pattern finds both
REPLACEABLE = ".replaceable"  # a file with this added to its name marks a cache as buildprof's own
_OF_ONE_PLAN = re.compile(r"\.[0-9a-f]{24}\.snapshot$")  # as the executor names the cache of a plan's builds
SECONDS_BETWEEN_SNAPSHOTS = 3.0
_MOST_TIME_IN_SNAPSHOTS = 0.02
_SECONDS_FOR_A_LOCK_TO_READ, _SECONDS_FOR_A_LOCK_TO_SAVE = 0.5, 3.0


class TimingCache:
    """It stays in memory between a worker's builds. Call `attach` before each."""

    def __init__(self, path: str, log: StampedLog, of_the_run: str | None = None) -> None:
        """From when the file `of_the_run` exists, `path` is only read, and all is saved there instead."""
        self.path, self._log, self._of_the_run = path, log, of_the_run
        self._cache: Any = None
        self._merged: set[int] = set()  # checksums of what is in `_cache` already
        self._read: dict[str, tuple[int, ...]] = {}  # each file as it was when last read or written
        self._rejected = self._warm = False
        self._set_aside = ""
        self._next_snapshot = 0.0

    def attach(self, config: Any) -> bool:
        """Whether the build starts with anything in its cache."""
        with self._log.held_back() as lines:  # what TensorRT says of this housekeeping would pass for the build's own
            warm = self._attach(config)
        loaded = {re.sub(r"\d+", "", line[1]): line for line in reversed(lines) if line[1].startswith("Loaded ")}
        for line in loaded.values():  # the first count of entries, and of compiled kernels
            self._log.write(*line)
        if self._set_aside:
            self._log.write("W", f"The timing cache did not suit this builder, and is now {self._set_aside}")
            self._set_aside = ""
        if self._rejected:
            self._log.write("W", f"{CACHE_REJECTED}: this builder does not accept {self.path}")
        self._next_snapshot = time.monotonic() + SECONDS_BETWEEN_SNAPSHOTS
        return warm

    def _attach(self, config: Any) -> bool:
        try:
            with locked(self.path, _SECONDS_FOR_A_LOCK_TO_READ):
                self._merge_files(config)
        except OSError:  # a cache in a read-only place can still be read, as can one whose lock a paused worker holds
            self._merge_files(config)
        empty = config.create_timing_cache(b"")
        if self._cache is not None and not config.set_timing_cache(self._cache, ignore_mismatch=False):
            self._cache, self._warm = None, False
            self._reject()
        if self._cache is None:
            self._cache = empty
            config.set_timing_cache(empty, ignore_mismatch=False)
        # With compiled kernels in it a cache is large, and this is inside the trial's time.
        self._warm = self._warm or len(bytes(self._cache.serialize())) > len(bytes(empty.serialize()))
        return self._warm

    def _reject(self) -> None:
        """buildprof's own cache makes way, or every later run would be cold. A user's file is never touched."""
        if _OF_ONE_PLAN.search(self.path):  # the next save replaces it
            return
        if os.path.exists(self.path + REPLACEABLE):
            with contextlib.suppress(OSError):
                if os.path.exists(self.path):  # another worker may have been first
                    os.replace(self.path, f"{self.path}.rejected")
                    self._set_aside = f"{self.path}.rejected"
                return
        self._rejected = True

    @property
    def _target(self) -> str:
        return self._of_the_run if self._of_the_run and os.path.exists(self._of_the_run) else self.path

    def _merge_files(self, config: Any) -> None:
        files = [it for cache in dict.fromkeys([self.path, self._target]) for it in (cache, *_snapshots_of(cache))]
        for path in files:
            try:
                if self._read.get(path) == _identity(path):
                    continue
                self._read[path] = _identity(path)
                with open(path, "rb") as file:
                    data = file.read()
            except (FileNotFoundError, NotADirectoryError):  # not yet written, or just merged by another worker
                continue
            if data and zlib.crc32(data) not in self._merged:
                self._merged.add(zlib.crc32(data))
                if not self._merge(config, data) and path == self.path:
                    self._reject()

    def _merge(self, config: Any, data: bytes) -> bool:
        for attempt in dict.fromkeys([data, _without_compiler_timings(data)]):
            # TensorRT may hand back a cache that it has just declared unusable.
            with self._log.held_back() as lines:
                loaded = config.create_timing_cache(attempt)
            if loaded is None or any(severity in "FE" for severity, _ in lines):
                continue
            for line in lines:
                self._log.write(*line)
            if self._cache is None:
                self._cache = loaded
                return True
            return bool(self._cache.combine(loaded, ignore_mismatch=False))
        return False

    def snapshot(self) -> None:
        """Call it between two layers, on the builder's own thread."""
        began = time.monotonic()
        if began >= self._next_snapshot:
            self._write_a_snapshot()
            pause = max(SECONDS_BETWEEN_SNAPSHOTS, (time.monotonic() - began) / _MOST_TIME_IN_SNAPSHOTS)
            self._next_snapshot = time.monotonic() + pause

    def _write_a_snapshot(self) -> None:
        self._write(f"{self._target}.{os.getpid()}.snapshot")

    def save(self, config: Any) -> None:
        target = self._target
        try:
            with locked(self.path, _SECONDS_FOR_A_LOCK_TO_SAVE):
                snapshots = _snapshots_of(target)
                with self._log.held_back():
                    self._merge_files(config)
                if self._write(self._target, quietly=False) and self._target == target:
                    for snapshot in snapshots:
                        os.remove(snapshot)
        except TimeoutError:
            self._write_a_snapshot()
        except OSError as error:
            self._log.write("W", f"Could not save the timing cache: {error}")

    def _write(self, path: str, *, quietly: bool = True) -> bool:
        if self._rejected:  # the file may be another GPU's cache, or no cache at all, so it is left as it is
            return False
        with self._log.held_back() as lines:
            data = bytes(self._cache.serialize())
        if not quietly:
            for line in lines:
                self._log.write(*line)
        self._merged.add(zlib.crc32(data))
        try:
            write_whole(path, data)
            self._read[path] = _identity(path)
        except OSError as error:
            self._log.write("W", f"Could not save the timing cache: {error}")
            return False
        return True


def _snapshots_of(path: str) -> list[str]:
    return glob.glob(f"{glob.escape(path)}.*.snapshot")


def _identity(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _without_compiler_timings(data: bytes) -> bytes:
    """TensorRT 8.6.0 cannot read back the text that its graph compiler puts last in a cache, and refuses it all."""
    text = data.rfind(b"file_format_version=")
    if not data.startswith(b"ptrt") or text < 50 or data[text - 8 : text] != struct.pack("<Q", len(data) - text):
        return data
    emptied = bytearray(data[:text])
    for length_at in (text - 8, text - 22):
        struct.pack_into("<Q", emptied, length_at, 0)
    struct.pack_into("<Q", emptied, 16, len(emptied) - 24)
    return bytes(emptied)
