"""Writing and reading events.jsonl."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from buildprof.schema.events import FORMAT, AnyEvent, Emit, RunStarted
from buildprof.schema.run import Run
from buildprof.util.errors import InputError
from buildprof.util.files import append_line, read_bytes, write_bytes
from buildprof.util.secrets import masked


class Journal:
    """Appends each event to the file as it happens, and keeps the run's state. Safe to share between threads."""

    def __init__(self, path: Path, start: RunStarted, began: float, listener: Emit, earlier: Run | None = None) -> None:
        self.run = earlier or Run(start)
        self._origin = began - self.run.seconds
        self._listener = listener
        self._lock = threading.Lock()
        if earlier:  # rewritten whole: its last line may be cut short, and its first states the format of all
            opening, *rest = _read_events(path)
            write_bytes(path, encoded([msgspec.structs.replace(opening, format=FORMAT), *rest]))
        self._file = path.open("ab", buffering=0)
        self.emit(start)

    def emit(self, event: AnyEvent) -> None:
        with self._lock:
            if self._file.closed:
                return
            event.at = round(time.monotonic() - self._origin, 3)
            append_line(self._file, encoded([event]))
            self.run.apply(event)
            self._listener(event)

    def close(self) -> None:
        with self._lock:
            self._file.close()


def encoded(events: Iterable[AnyEvent]) -> bytes:
    """As lines of the record, which gets passed around, and so holds no password or token."""
    return msgspec.json.Encoder().encode_lines(masked(msgspec.to_builtins(event)) for event in events)


class _Model(msgspec.Struct):
    digest: str


class _Opening(msgspec.Struct, tag="run_started", tag_field="event"):
    buildprof: str
    model: _Model


def _lines(path: Path) -> list[str]:
    text = read_bytes(path, "run record").decode("utf-8-sig", "replace")
    return [line for line in text.split("\n") if line.strip()]


def model_digest_of(path: Path) -> str | None:
    """Of the model that a record is about. None if there is no such file, or it is not a record of buildprof's."""
    with contextlib.suppress(InputError, msgspec.DecodeError):
        return msgspec.json.decode("".join(_lines(path)[:1]), type=_Opening).model.digest
    return None


def readable_events(path: Path) -> list[AnyEvent]:
    """All that can be read of a record, however damaged."""
    events, decoder = [], msgspec.json.Decoder(AnyEvent)
    for line in _lines(path) if path.is_file() else ():
        with contextlib.suppress(msgspec.DecodeError):
            events.append(decoder.decode(line))
    return events


class _FormatOnly(msgspec.Struct):
    format: int = FORMAT


def read_run(path: Path) -> Run:
    events = _read_events(path)
    if not events or not isinstance(events[0], RunStarted):
        raise InputError(f"{path} does not hold the start of a run. Name the --out folder of one.")
    return replayed(events)


def replayed(events: Sequence[AnyEvent]) -> Run:
    assert isinstance(events[0], RunStarted)
    run = Run(events[0])
    for event in events:
        run.apply(event)
    return run


def _read_events(path: Path) -> list[AnyEvent]:
    lines = _lines(path)
    decoder = msgspec.json.Decoder(AnyEvent)
    events: list[AnyEvent] = []
    for number, line in enumerate(lines, 1):
        try:
            if number == 1 and msgspec.json.decode(line, type=_FormatOnly).format > FORMAT:
                raise InputError(f"{path} was written by a newer buildprof. Upgrade buildprof to read it.")
            events.append(decoder.decode(line))
        except msgspec.DecodeError as error:
            if number < len(lines):  # a run that was killed may leave half a last line
                raise InputError(f"{path} is damaged at event {number}: {error}. Restore it, or run again.") from None
    return events
