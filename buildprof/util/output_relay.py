"""Running the user's own program so that its output reaches us at once, and reaches them as it would have."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence

import psutil

from .errors import InputError
from .process_usage import is_alive, with_descendants

if sys.platform != "win32":
    import fcntl
    import termios
    import tty

_CHUNK_BYTES = 1 << 16
_POLL_SECONDS = 0.05
_DRAIN_SECONDS = 1.0  # a server that the program left behind may hold its streams open for ever


def find_program(name: str) -> str:
    if found := shutil.which(name):
        return found
    if os.path.isfile(name):
        how = f"python {name}" if name.endswith(".py") else os.path.join(".", name) + ", once it is executable"
        raise InputError(f"{name} is not a program on the PATH. Write it as you would run it, such as: {how}")
    raise InputError(f"There is no program named '{name}'. Give its path, and its arguments as separate words.")


class RelayedProgram:
    """`relay(stream, data)` gets what it writes to stream 1 or 2, from a thread for each, and b"" at the end."""

    def __init__(self, command: Sequence[str], relay: Callable[[int, bytes], None]) -> None:
        self._relay, self._relaying = relay, {1: False, 2: False}
        # One channel keeps the two streams in order.
        channels = {stream: _channel(stream) for stream in ((1,) if streams_are_one() else (1, 2))}
        program = find_program(command[0])
        # C's stdio and Python hold back what they write to a pipe, which would give a screenful of lines one time.
        unbuffer = shutil.which("stdbuf") if sys.platform == "linux" and not os.isatty(1) else None
        try:
            self.process = subprocess.Popen(
                [unbuffer, "-oL", "--", *command] if unbuffer else command,
                executable=None if unbuffer else program,
                stdout=channels[1][1],
                stderr=channels.get(2, channels[1])[1],
                env={**os.environ, "PYTHONUNBUFFERED": "1"},
                close_fds=False,  # the shell's <(...) is an inherited descriptor
            )
        except OSError as error:
            raise InputError(f"Cannot run {command[0]}: {error.strerror}. Check the file.") from None
        finally:
            for _, writing_end in channels.values():
                os.close(writing_end)
        self._root = psutil.Process(self.process.pid)
        self._known = {self._root}
        self._pumps = [
            threading.Thread(target=self._pump, args=(stream, reading_end), daemon=True)
            for stream, (reading_end, _) in channels.items()
        ]
        for pump in self._pumps:
            pump.start()

    def processes(self) -> set[psutil.Process]:
        """Also those whose parent has ended since the last call."""
        self._known = with_descendants([self._root]) | set(filter(is_alive, self._known))
        return self._known

    def _pump(self, stream: int, source: int) -> None:
        data = b"."
        while data:
            try:
                data = os.read(source, _CHUNK_BYTES)
            except OSError:  # how a terminal says that its last writer has gone
                data = b""
            self._relaying[stream] = True
            self._relay(stream, data)
            self._relaying[stream] = False
        os.close(source)

    def drain(self) -> None:
        """Wait until the output of a program that has ended is passed on, however slowly that is read."""
        patience = _DRAIN_SECONDS
        for pump in self._pumps:
            while pump.is_alive() and patience > 0:
                pump.join(_POLL_SECONDS)
                patience -= 0 if any(self._relaying.values()) else _POLL_SECONDS

    def stop(self, *, interrupt: bool) -> None:
        """End it and all that it started, as gently as it allows."""
        # Each step has its seconds to work. A script cannot act on Ctrl-C until TensorRT's build has ended.
        steps: list[tuple[Callable[[psutil.Process], None], float]]
        steps = [(psutil.Process.terminate, 2.0), (psutil.Process.kill, 2.0)]
        if interrupt:  # the terminal's Ctrl-C may have reached it already
            steps = [(lambda process: None, 0.5), (_interrupt, 4.0), *steps]
        for step, grace in steps:
            processes, until = self.processes(), time.monotonic() + grace
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    step(process)
            while any(map(is_alive, processes)) and time.monotonic() < until:
                time.sleep(_POLL_SECONDS)
        self.process.poll()


def _interrupt(process: psutil.Process) -> None:
    if sys.platform != "win32":  # where Ctrl-C has reached every process of the console
        process.send_signal(signal.SIGINT)


def streams_are_one() -> bool:
    """Whether stdout and stderr are the same terminal, pipe or file."""
    out, err = os.fstat(1), os.fstat(2)
    return os.path.samestat(out, err) and bool(out.st_ino or (os.isatty(1) and os.isatty(2)))


def _channel(stream: int) -> tuple[int, int]:
    """The reading and writing ends of a terminal if our own stream is one, so that colours and progress bars stay."""
    if sys.platform != "win32" and os.isatty(stream):
        with contextlib.suppress(OSError):
            ours, theirs = os.openpty()
            tty.setraw(theirs)
            fcntl.ioctl(theirs, termios.TIOCSWINSZ, fcntl.ioctl(stream, termios.TIOCGWINSZ, bytes(8)))
            return ours, theirs
    return os.pipe()
