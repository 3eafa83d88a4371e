"""The terminal during a run of several models: each one's lines, under its name, as its record grows."""

from __future__ import annotations

import contextlib
import io
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console

from buildprof.schema.events import AnyEvent, Found, RunStarted
from buildprof.store.run_folder import RunFolder
from buildprof.util.units import format_seconds, listed

from .terminal import NOTHING_HAS_CHANGED, Progress, forgiving, heartbeat_is_due, plain


class _Follower:
    def __init__(self, folder: Path, began: float, verbose: bool) -> None:
        self._events, self._text = RunFolder(folder).events, io.StringIO()
        console = Console(file=self._text, color_system=None)
        self._progress = Progress(console, began=began, verbose=verbose, folder=folder)
        self._earlier = self._record()  # of a run before this one
        self.bytes_read, self.reused = 0, ""

    def _record(self, start: int = 0) -> bytes:
        with contextlib.suppress(OSError), self._events.open("rb") as file:
            file.seek(start)
            data = file.read()
            return data[: data.rfind(b"\n") + 1]
        return b""

    def new_lines(self) -> list[str]:
        data = self._record(self.bytes_read)
        if not data or (not self.bytes_read and data == self._earlier):
            return []
        events: list[AnyEvent] = []
        for line in data.splitlines():
            with contextlib.suppress(msgspec.DecodeError):
                events.append(msgspec.json.decode(line, type=AnyEvent))
        self.bytes_read += len(data)
        start = max((at for at, it in enumerate(events) if isinstance(it, RunStarted)), default=0)
        for event in events[start:]:
            if isinstance(event, Found) and event.finding.code == "reused":
                self.reused = event.finding.message
            with contextlib.suppress(KeyError):  # the end of a trial that an earlier run began
                self._progress.show(event)
        lines = self._text.getvalue().splitlines()
        self._text.seek(self._text.truncate(0))
        return lines


class ModelsProgress:
    def __init__(self, out: Path, names: Iterable[str], *, began: float, quiet: bool, verbose: bool) -> None:
        self._out, self._quiet = out, quiet
        self._console = forgiving(Console(stderr=True, quiet=quiet, highlight=False))
        self._followers = {name: _Follower(out / name, began, verbose) for name in names}
        self._began, self._last_line = began, time.monotonic()
        self._running: tuple[str, ...] = ()  # at the last look, once any has begun

    @property
    def has_news(self) -> bool:
        """Shows the new events, and tells whether any model's run has begun."""
        for name, follower in self._followers.items():
            for line in follower.new_lines():
                self._say(f"[{name}] {line.strip()}")
        return any(it.bytes_read for it in self._followers.values())

    def _say(self, text: str, style: str = "") -> None:
        self._last_line = time.monotonic()
        self._console.print(plain(text, style), soft_wrap=True)

    def open(self, left: Mapping[Path, str]) -> None:
        self._say(f"Models: {listed(list(self._followers), 12)}", "bold")
        for line in left_out_lines(left):
            self._say(line)

    def look(self, running: Sequence[str]) -> bool:
        """True when the first model has begun, and whenever one has ended since."""
        before, self._running = self._running, tuple(running) if self.has_news else ()
        if running and heartbeat_is_due(self._began, self._last_line):
            so_far = format_seconds(time.monotonic() - self._began)
            self._say(f"{so_far} into the run; still to end: {listed(list(running), 6)}", "dim")
        return bool(self._running) and self._running != before

    def close(self, index: dict[str, Any]) -> None:
        lines = [plain(""), plain(index["summary"], "bold green" if index["outcome"] == "built" else "bold yellow")]
        for it in index["models"]:
            lines.append(plain(f"  {it['name']}: {it['summary']}", "" if it["outcome"] == "built" else "red"))
            if engines := it["engines"]:
                where = self._out / (engines[0] if len(engines) == 1 else f"{it['folder']}/manifest.json")
                follower = self._followers[it["name"]]
                reused = follower.reused if follower.bytes_read else NOTHING_HAS_CHANGED
                lines += [plain(f"    {text}") for text in (where, f"Check: {it['check']}", reused) if text]
        lines.append(plain(f"Report:  {self._out / 'report.html'}"))
        forgiving(Console(quiet=self._quiet, highlight=False)).print(*lines, sep="\n", soft_wrap=True)


def left_out_lines(left: Mapping[Path, str]) -> list[str]:
    lines = [f"Not built: {path} is {reason}." for path, reason in left.items()]
    return [*lines, "To build such a file, name it on the command line."] if lines else []
