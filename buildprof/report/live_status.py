"""The status of a running build: by itself, or under the output of the program that builds."""

from __future__ import annotations

import contextlib
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator

from rich.cells import set_cell_size
from rich.console import Console
from rich.live import Live
from rich.text import Text

_HEARTBEAT_SECONDS = 10


@contextlib.contextmanager
def status_line(console: Console) -> Iterator[Callable[[str], None]]:
    """A way to show a status: redrawn in a terminal, and as a heartbeat when piped."""
    due = 0.0

    def beat(status: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _HEARTBEAT_SECONDS
            console.print(Text(status), soft_wrap=True)

    if console.is_terminal:
        with Live(console=console, transient=True, auto_refresh=False) as live:
            yield lambda status: live.update(Text(status), refresh=True)
    else:
        yield beat


class Footer:
    """Redrawn in a terminal, and a line now and then elsewhere. It never breaks into a line of the program's."""

    def __init__(self, *, streams_are_one: bool) -> None:
        self._shared = (1, 2) if streams_are_one else (2,)
        self._terminal = os.isatty(2)
        self._lock = threading.Lock()
        self._line = b""
        self._columns_drawn = self._columns = 0
        self._mid_line = False
        self._due = time.monotonic() + _HEARTBEAT_SECONDS

    def relay(self, stream: int, data: bytes) -> None:
        if stream not in self._shared:
            _write(stream, data)
        elif data:
            with self._lock:
                self._mid_line = not data.endswith(b"\n")
                _write(stream, self._erased() + data + self._drawn())

    def show(self, status: str) -> None:
        text = "".join(letter if letter.isprintable() else "?" for letter in f"buildprof: {status}")
        with self._lock:
            if self._terminal:
                erased = self._erased()
                with contextlib.suppress(OSError):  # the terminal has hung up
                    self._columns = (os.get_terminal_size(2).columns or 80) - 1
                self._line = _encoded(set_cell_size(text, self._columns))
                _write(2, erased + self._drawn())
            elif time.monotonic() >= self._due and not self._mid_line:
                self._due = time.monotonic() + _HEARTBEAT_SECONDS
                _write(2, _encoded(text + os.linesep))

    def close(self) -> None:
        with self._lock:
            _write(2, self._erased() + (os.linesep.encode() if self._mid_line else b""))
            self._line, self._mid_line = b"", False

    def _erased(self) -> bytes:
        columns, self._columns_drawn = self._columns_drawn, 0
        return b"\r" + b" " * columns + b"\r" if columns else b""

    def _drawn(self) -> bytes:
        if self._mid_line or not self._line:
            return b""
        self._columns_drawn = self._columns
        return self._line


def _encoded(text: str) -> bytes:
    return text.encode(sys.stderr.encoding or "utf-8", "replace")


def _write(stream: int, data: bytes) -> None:
    """A reader that has gone away must not end a build that has run for hours."""
    while data:
        try:
            data = data[os.write(stream, data) :]
        except BlockingIOError:  # Node.js, which runs many CI jobs, leaves its pipes so
            select.select([], [stream], [])
        except OSError:
            return
