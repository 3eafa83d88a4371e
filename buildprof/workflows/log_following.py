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

from buildprof.records.errors import InputError
from buildprof.records.units import format_seconds
from buildprof.timeline.saved.reader import LogReader
from buildprof.timeline.saved.source import Lines, cleaned

_POLL_SECONDS = 0.2
_STATUS_SECONDS = 1.0
_QUIET_AFTER_A_BUILD = 3.0  # another build may follow in the same log
_QUIET_AFTER_AN_ENGINE = 30.0  # from a program that does not say when it is done
_SILENCE_TO_MENTION = 5.0


class LogInput:
    def __init__(self, path: Path) -> None:
        self.path, self.from_stdin = path, str(path) == "-"
        self.name = "The input" if self.from_stdin else str(path)
        self.reader = LogReader()
        self.damaged = False
        self.silence = 0.0  # since the last line, when following
        self._last_growth = time.monotonic()

    def read(self) -> None:
        with self._opened() as file:
            self._read(Lines(file, self.name))

    def follow(self, show: Callable[[str], None]) -> None:
        """Read until the build has ended, and `show` its status from another thread."""
        stop = threading.Event()

        def report() -> None:
            while not stop.wait(_STATUS_SECONDS):
                show(self._status())

        reporter = threading.Thread(target=report, daemon=True)
        with self._opened() as file:
            is_file = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            reporter.start()
            try:
                self._read(Lines(file, self.name, (lambda: self._wait(file)) if is_file else None))
            finally:
                self.silence = self._quiet(file) if is_file else time.monotonic() - self._last_growth
                stop.set()
                reporter.join()

    def _read(self, lines: Lines) -> None:
        for batch in lines:
            if batch:
                self.reader.read(batch)
                self._last_growth = time.monotonic()
        self.reader.read_unfinished(cleaned(lines.unfinished))
        self.damaged = lines.damaged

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
            file = self.path.open("rb")
        except OSError as error:
            raise InputError(f"Cannot read the log {self.path}: {error.strerror}. Check the path.") from None
        with file:
            yield file

    def _wait(self, file: io.BufferedReader) -> bool:
        if os.fstat(file.fileno()).st_size < file.tell():  # the build was started again
            file.seek(0)
            self.reader = LogReader()
        quiet, build = self._quiet(file), self.reader.current
        self._last_growth = time.monotonic() - quiet
        if (build.closed and quiet >= _QUIET_AFTER_A_BUILD) or (build.finished and quiet >= _QUIET_AFTER_AN_ENGINE):
            return False
        time.sleep(_POLL_SECONDS)
        return True

    @staticmethod
    def _quiet(file: io.BufferedReader) -> float:
        return max(0.0, time.time() - os.fstat(file.fileno()).st_mtime)

    def _status(self) -> str:
        build, quiet = self.reader.current, time.monotonic() - self._last_growth
        tracker = build.tracker
        if build.finished or build.closed:
            return "The build has ended."
        if not build.seen:
            return "Waiting for a build to start."
        parts = [format_seconds(tracker.now + quiet)] if build.clock.stamped else []
        parts.append(tracker.phase or "Starting")
        if (progress := tracker.progress) and progress.layers_done < progress.layers:
            parts.append(f"layer {progress.layers_done + 1} of {progress.layers}")
        if build.clock.stamped and tracker.verbose and (forecast := tracker.forecast(tracker.now + quiet)):
            parts.append(f"about {format_seconds(forecast.seconds - tracker.now - quiet)} left")
        if quiet >= _SILENCE_TO_MENTION:
            parts.append(f"silent for {format_seconds(round(quiet))}")
        return ", ".join(parts) + f": {tracker.searching[:200]}" * bool(tracker.searching)
