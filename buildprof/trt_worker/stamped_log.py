"""The logger and progress monitor. Both write `seconds<TAB>severity<TAB>message` lines to the trial's log."""

from __future__ import annotations

import mmap
import re
import struct
import time
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO, Callable, Iterator

PAUSED_SECONDS = struct.Struct("<d")
NO_GPU_MEMORY = re.compile(r"out of memory|OutOfMemory|oom error|MemoryAllocation|could not be allocated", re.I)
_SEVERITIES = "FEWIV"  # TensorRT's, from INTERNAL_ERROR to VERBOSE; P marks a phase
_ERRORS_KEPT = 20
_NEXT_LAYER = "=============== Computing "
_WANTED_MEMORY = re.compile(r"insuff?icient memory|oom error|out of memory|mem budget|could not be allocated", re.I)


class StampedLog:
    def __init__(self) -> None:
        self.errors: list[str] = []
        self._file: BinaryIO | None = None
        self.wanted_memory = ""  # why a tactic of the layer in hand could not run; a failure's error leaves that out
        self._unwritten: OSError | None = None
        self._began = 0.0
        self._pauses: mmap.mmap | None = None
        self._held: list[tuple[str, str]] | None = None
        self.between_layers: Callable[[], None] | None = None
        self.cancelled: Callable[[], bool] = lambda: False

    @contextmanager
    def writing_to(self, path: str, pauses: str | None = None) -> Iterator[None]:
        """buildprof keeps in the file `pauses` for how long it has suspended this process."""
        self.errors, self.wanted_memory, self._unwritten = [], "", None
        with ExitStack() as files:
            # Unbuffered: the last line before a long silence is the one that matters, and the worker may be killed.
            self._file = files.enter_context(open(path, "ab", buffering=0))
            if pauses:
                number = files.enter_context(open(pauses, "rb")).fileno()
                self._pauses = files.enter_context(mmap.mmap(number, 0, access=mmap.ACCESS_READ))
            self._began = self._clock()
            try:
                yield
            finally:
                self._file = self._pauses = None
        if self._unwritten:
            raise self._unwritten

    @contextmanager
    def held_back(self) -> Iterator[list[tuple[str, str]]]:
        """Collects severities and messages in place of writing them."""
        outer, self._held = self._held, []
        try:
            yield self._held
        finally:
            self._held = outer

    def seconds(self) -> float:
        return self._clock() - self._began

    def _clock(self) -> float:
        pauses = self._pauses
        while pauses:
            paused, now = pauses[:], time.perf_counter()
            if pauses[:] == paused:  # or else a pause came between the two readings
                return float(now - PAUSED_SECONDS.unpack(paused)[0])
        return time.perf_counter()

    def write(self, severity: str, message: str) -> None:
        if self._held is not None:
            self._held.append((severity, message))
            return
        if severity in "FE" and len(self.errors) < _ERRORS_KEPT:
            self.errors.append(message)
        file = self._file
        if file:
            # A message's later lines are indented, so that none can pass for a new entry.
            text = message.rstrip().replace("\n", "\n\t")
            try:
                file.write(f"{self.seconds():.3f}\t{severity}\t{text}\n".encode(errors="replace"))
            except OSError as error:  # TensorRT swallows what its logger raises
                self._file, self._unwritten = None, error
        if message.startswith(_NEXT_LAYER):
            self.wanted_memory = ""
            if self.between_layers:
                self.between_layers()
        elif (severity == "W" or "Skipping tactic" in message) and _WANTED_MEMORY.search(message):
            self.wanted_memory = message.strip()[:400]

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.write("P", f"start {name}")
        yield
        self.write("P", f"finish {name}")

    def logger(self, trt: Any) -> Any:
        write = self.write

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                write(_SEVERITIES[int(severity)], message)

        return Logger()

    def monitor(self, trt: Any) -> Any:
        write, log = self.write, self

        class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
            def phase_start(self, name: str, parent: str | None, steps: int) -> None:
                write("P", f"start {name}")

            def step_complete(self, name: str, step: int) -> bool:
                return not log.cancelled()  # anything but True cancels the build

            def phase_finish(self, name: str) -> None:
                write("P", f"finish {name}")

        return Monitor()
