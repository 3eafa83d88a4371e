"""Reading a log from a file or stdin, to its end or while it grows."""

from __future__ import annotations

import contextlib
import io
import os
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

import psutil

from buildprof.buildlog.saved.reader import LogReader
from buildprof.buildlog.saved.source import Lines
from buildprof.util.errors import InputError
from buildprof.util.process_usage import UsageMeter, is_alive, with_descendants, writers_of

from .status import STATUS_SECONDS, status_of

_POLL_SECONDS = 0.2
_QUIET_AFTER_A_BUILD = 3.0  # another build may follow in the same log
_QUIET_AFTER_AN_ENGINE = 30.0  # from a program that has not said that it is done
_LOOK_FOR_WRITERS_EVERY = 10.0


class LogInput:
    def __init__(self, path: Path) -> None:
        self.path, self.from_stdin = path, str(path) == "-"
        self.name = "The input" if self.from_stdin else str(path)
        self.reader = LogReader()
        self.damaged = self.wrapped_at_words = False
        self.silence = 0.0  # since the last line, when following
        self._last_growth = time.monotonic()
        self._writers: list[psutil.Process] = []
        self._next_look = 0.0

    def read(self) -> None:
        self.reader = LogReader()
        with self._opened() as file:
            self._read(Lines(file))

    def read_until(self, ended: threading.Event) -> None:
        """Read a file as it grows, up to the end that it has once `ended` is set."""
        last_look = False

        def wait() -> bool:
            nonlocal last_look
            if last_look:
                return False
            last_look = ended.wait(_POLL_SECONDS)
            return True

        with self._opened() as file:
            self._read(Lines(file, wait))
            if self.reader.has_sources:
                self.read()

    def follow(self, show: Callable[[str], None]) -> None:
        """Read until the build has ended, and `show` its status from another thread."""
        stop, meter = threading.Event(), UsageMeter()

        def report() -> None:
            while not stop.wait(STATUS_SECONDS):
                usage = meter.measure(with_descendants(self._writers))
                show(status_of(self.reader.current, time.monotonic() - self._last_growth, usage))

        reporter = threading.Thread(target=report, daemon=True)
        reporter.start()
        try:
            while self._follow_one_file():
                self.reader, self._writers, self._next_look = LogReader(), [], 0.0
        finally:
            stop.set()
            reporter.join()
        if not self.from_stdin and self.reader.has_sources and self.path.is_file():
            self.read()

    def _follow_one_file(self) -> bool:
        """True if it ended because another file took its name."""
        with self._opened() as file:
            is_file = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            try:
                self._read(Lines(file, lambda: is_file and self._wait(file)))
            finally:
                self.silence = _quiet(file) if is_file else time.monotonic() - self._last_growth
            return is_file and self._is_replaced(file)

    def _is_replaced(self, file: io.BufferedReader) -> bool:
        """An empty file does not count: after a rotation, the build may go on writing to the old one."""
        try:
            named = self.path.stat()
        except OSError:
            return False
        return not self.from_stdin and named.st_size > 0 and not os.path.samestat(named, os.fstat(file.fileno()))

    def _read(self, lines: Lines) -> None:
        for batch in lines:
            if batch:
                self.reader.read(batch)
                self._last_growth = time.monotonic()
        self.reader.read_unfinished(lines.unfinished)
        self.damaged, self.wrapped_at_words = lines.damaged, lines.repair.at_words

    @contextlib.contextmanager
    def _opened(self) -> Iterator[io.BufferedReader]:
        if self.from_stdin:
            if sys.stdin is None or sys.stdin.isatty():
                raise InputError("Nothing is piped in. Name a log file, or pipe a build's output to `buildprof log -`.")
            yield cast(io.BufferedReader, sys.stdin.buffer)
            return
        if self.path.is_dir():
            raise InputError(f"{self.path} is a folder. Name a log file; a run folder is for `buildprof report`.")
        try:
            # With no name, its content decides how it is unpacked: browsers unpack a .gz and keep the name.
            file = os.fdopen(os.open(self.path, os.O_RDONLY), "rb")
        except OSError as error:
            raise InputError(f"Cannot read the log {self.path}: {error.strerror}. Check the path.") from None
        with file:
            yield file

    def _wait(self, file: io.BufferedReader) -> bool:
        if self._is_replaced(file):
            return False
        if os.fstat(file.fileno()).st_size < file.tell():  # the build was started again
            file.seek(0)
            self.reader = LogReader()
        quiet, build = _quiet(file), self.reader.current
        self._last_growth = time.monotonic() - quiet
        gone = self._writers_have_gone()
        # trtexec goes on to run the engine, and then says that it is done.
        done = build.closed and (not build.stated.command or not build.seen.isdisjoint(("exited", "watched")))
        patience = _QUIET_AFTER_A_BUILD if gone or done else _QUIET_AFTER_AN_ENGINE
        if (gone or build.ended) and quiet >= patience:
            return os.fstat(file.fileno()).st_size > file.tell()
        time.sleep(_POLL_SECONDS)
        return True

    def _writers_have_gone(self) -> bool:
        """A build that is killed writes no end. False also if it is not known who writes the log."""
        if self.from_stdin or any(map(is_alive, self._writers)):
            return False
        if self._writers or time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_FOR_WRITERS_EVERY
            self._writers = writers_of(self.path) or self._writers
        return bool(self._writers) and not any(map(is_alive, self._writers))


def _quiet(file: io.BufferedReader) -> float:
    return max(0.0, time.time() - os.fstat(file.fileno()).st_mtime)
