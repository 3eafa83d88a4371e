"""Running a program that builds an engine, and giving each of its lines a time."""

from __future__ import annotations

import contextlib
import re
import subprocess
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from buildprof.buildlog.saved.milestones import WATCH_ENDED
from buildprof.buildlog.saved.prefixes import WATCH_STAMP
from buildprof.buildlog.saved.source import LONGEST_LINE
from buildprof.report.live_status import Footer
from buildprof.schema.logs import LogAccount
from buildprof.store.run_folder import RunFolder, default_folder
from buildprof.util.errors import InputError
from buildprof.util.output_relay import RelayedProgram, find_program, streams_are_one
from buildprof.util.process_usage import UsageMeter
from buildprof.util.secrets import mask_secrets

from .log.follow import LogInput
from .log.status import STATUS_SECONDS, status_of

_TOOLS = ("trtexec", "tensorrt_rtx", "polygraphy")
# These run the rest of their command line; the second kind, in a process that is not their child.
_LAUNCHERS = ("env", "time", "nice", "nohup", "timeout", "taskset", "numactl", "sudo", "mpirun", "uv", "conda", "pixi")
_REMOTE = ("docker", "podman", "nerdctl", "kubectl", "ssh", "srun")
# The other control bytes come from binary output, which may have no line end before the next line of text.
_LINE_END = re.compile(rb"[\r\n\x01-\x06\x0e-\x19]+|[\xf8-\xff]{8,}")


def _name(word: str) -> str:
    return PureWindowsPath(word).stem.lower()


def made_verbose(command: Sequence[str]) -> list[str] | None:
    """The command with TensorRT's verbose log turned on; None if it is not a tool whose flag for that is known."""
    words = list(command)
    launched = _name(words[0]) in (*_LAUNCHERS, *_REMOTE) and not any(it.endswith((".py", ".sh")) for it in words)
    for index, word in enumerate(words):
        tool, rest = _name(word), words[index + 1 :]
        runs = not index or launched or words[index - 1 : index] == ["-m"]
        if not (runs and tool in _TOOLS and rest):
            continue
        given = rest.count("--verbose") + sum(it.count("v") for it in rest if re.fullmatch("-v+", it))
        if tool != "polygraphy" and rest[0].startswith("-"):
            return words if given else [*words, "--verbose"]
        if rest[0] in ("run", "convert"):  # the first shows only Polygraphy's own lines
            return words + ["--verbose"] * (2 - given)
    return None


class WatchedLog:
    """Both streams' lines, each with the seconds since the start."""

    def __init__(self, path: Path) -> None:
        self.error: OSError | None = None
        self.last_line = self._began = time.monotonic()
        self._file = path.open("wb", buffering=0)
        self._lock = threading.Lock()
        self._unfinished: dict[int, bytes] = {}

    def add(self, stream: int, data: bytes) -> None:
        """No data: the stream has ended."""
        data = data.replace(b"\0", b"") if data else b"\n"
        *lines, rest = _LINE_END.split(self._unfinished.get(stream, b"") + data)
        self._unfinished[stream] = rest[:LONGEST_LINE]
        if text := b"\n".join(filter(None, lines)).decode(errors="replace"):
            with self._lock:
                self.last_line = time.monotonic()
                stamp = WATCH_STAMP.format(self.last_line - self._began)
                self._write("".join(f"{stamp}{mask_secrets(line)}\n" for line in text.split("\n")))

    def end(self, how: str) -> None:
        self.add(0, f"{WATCH_ENDED}{how}\n".encode())

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _write(self, text: str) -> None:
        try:
            if not (self.error or self._file.closed):
                self._file.write(text.encode())
        except OSError as error:  # a full disk costs the report, and not the build
            self.error = error


@dataclass(frozen=True)
class Watched:
    exit_status: int  # as a shell would give it
    account: LogAccount | None  # None if there was no line of TensorRT's
    problem: OSError | None  # why the log or the reports could not be written


class Watch:
    """All that can be refused is refused here, before the program starts."""

    def __init__(self, command: Sequence[str], out: Path | None, overwrite: bool) -> None:
        find_program(command[0])
        verbose = made_verbose(command)
        self.command, self.is_known_tool = verbose or list(command), verbose is not None
        self.folder = RunFolder(out or default_folder("watch", "", resume=False, overwrite=overwrite))
        self.log = self.folder.log(0).with_name("build.log")
        self._overwrite = overwrite
        self._inputs = [Path(word.rpartition("=")[2]) for word in command if len(word) < 255]
        self.folder.check_free(resume=False, overwrite=overwrite, inputs=self._inputs)
        if self.log.exists() and not overwrite:  # of a watch that was killed, or saw no build
            raise InputError(f"{self.log} exists. Give another --out, or --overwrite to replace it.")

    def run(self) -> Watched:
        with self.folder.claimed(resume=False, overwrite=self._overwrite, inputs=self._inputs):
            self.folder.will_write(self.folder.name_of(self.log))
            stamped, log, ended = WatchedLog(self.log), LogInput(self.log), threading.Event()
            reading = threading.Thread(target=log.read_until, args=(ended,), daemon=True)
            reading.start()
            try:
                status = self._run(stamped, log)
            finally:
                stamped.close()
                ended.set()
            reading.join()
            from .log.entry import write_watched  # which takes seconds of CPU, so not during the build

            account, problem = write_watched(self.folder, log)
            return Watched(status, account, stamped.error or problem)

    def _run(self, stamped: WatchedLog, log: LogInput) -> int:
        footer, meter = Footer(streams_are_one=streams_are_one()), UsageMeter()
        is_here = not any(_name(word) in _REMOTE for word in self.command[:2])

        def relay(stream: int, data: bytes) -> None:
            stamped.add(stream, data)
            footer.relay(stream, data)

        program = RelayedProgram(self.command, relay)
        try:
            while program.process.poll() is None:
                usage = meter.measure(program.processes())
                quiet = time.monotonic() - stamped.last_line
                footer.show(status_of(log.reader.current, quiet, usage if is_here else None))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    program.process.wait(STATUS_SECONDS)
            program.drain()
            status = program.process.returncode
            stamped.end(f"exited with status {status}")
            return status if status >= 0 else 128 - status
        except SystemExit as signalled:
            stamped.end("was interrupted")
            program.stop(interrupt=signalled.code == 130)
            program.drain()
            return int(signalled.code or 130)
        finally:
            footer.close()
