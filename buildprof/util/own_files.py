"""The list of the files that a run wrote. Nothing else in its folder is ever deleted or written over."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from .files import append_line, write_bytes

LIST_NAME = ".buildprof-files"
_SAMPLES, _SAMPLE_BYTES = 256, 4096


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """Listed before the file is written, so that a kill leaves none unlisted. This is a stored format."""

    path: str
    fingerprint: str = ""  # empty for a file that grows: any content is the run's
    in_result: bool = False
    digest: str = ""  # of a trial's finished engine; for the record, of what was asked for
    model: str = ""  # for the record: where its model was, so that a copy of the folder finds it too
    delivery: int = 0  # for a folder in which a result is staged: which of the record's deliveries that is


def fingerprint(path: Path) -> str:
    """Tells a file from one that took its place, without reading gigabytes. One of up to 1 MiB is read whole."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:24]


def files_under(folder: Path) -> Iterator[Path]:
    """Links are listed, never followed."""
    for parent, folders, names in os.walk(folder) if not folder.is_symlink() else ():
        yield from (Path(parent, name) for name in names)
        yield from (Path(parent, name) for name in folders if Path(parent, name).is_symlink())


def unused_name(path: Path, suffix: str = "") -> Path:
    names = (path.name + suffix + (f"-{count}" if count > 1 else "") for count in itertools.count(1))
    return next(it for it in map(path.with_name, names) if not os.path.lexists(it))


@dataclass(frozen=True)
class OwnFiles:
    root: Path

    @property
    def path(self) -> Path:
        return self.root / LIST_NAME

    def entries(self) -> list[Entry]:
        found = []
        for line in self.path.read_bytes().splitlines() if self.path.is_file() else ():
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):  # a kill may leave half a line
                found.append(msgspec.json.decode(line, type=Entry))
        return found

    def add(self, entries: Iterable[Entry]) -> None:
        with self.path.open("ab", buffering=0) as file:
            append_line(file, b"\n" + b"\n".join(map(msgspec.json.encode, entries)))

    def seal(self, *growing: str) -> None:
        """Once nothing is writing: a file that later takes the place of a log or an engine is not the run's."""

        def sealed(entry: Entry) -> Entry:
            if entry.fingerprint or entry.delivery or entry.path in growing:
                return entry
            is_there = self.holds(entry.path) and (self.root / entry.path).is_file()
            mark = fingerprint(self.root / entry.path) if is_there else "gone"
            return msgspec.structs.replace(entry, fingerprint=mark)

        write_bytes(self.path, msgspec.json.Encoder().encode_lines(map(sealed, self.entries())))

    def holds(self, name: str) -> bool:
        """Run folders get passed around, so a listed name counts only if it stays inside, by no link."""
        path = self.root / name
        return ".." not in path.parts[len(self.root.parts) :] and (
            os.path.realpath(path) == os.path.normpath(f"{os.path.realpath(self.root)}/{name}")
        )

    def present(self, entries: Iterable[Entry]) -> set[str]:
        """The names of those of `entries` that are still as the run left them."""
        marks: dict[str, set[str]] = {}
        for entry in entries:
            marks.setdefault(entry.path, set()).add(entry.fingerprint)
        return {
            name
            for name, known in marks.items()
            if os.path.isfile(self.root / name)
            and self.holds(name)
            and ("" in known or fingerprint(self.root / name) in known)
        }

    def make_way(self, names: Iterable[str]) -> None:
        """Whatever the user has put where the run must write is kept beside it, as NAME.yours."""
        wanted = set(names)
        own = self.present(it for it in self.entries() if it.path in wanted)
        for name in wanted - own:
            blocked = (self.root / it for it in Path(name).parents if not (self.root / it).is_dir())
            for path in (*blocked, self.root / name):
                if os.path.lexists(path):
                    path.rename(unused_name(path, ".yours"))

    def delete(self, names: Iterable[str]) -> None:
        """Also the folders that this empties."""
        for name in names:
            (self.root / name).unlink(missing_ok=True)
            self.prune(Path(name).parent)

    def prune(self, folder: Path) -> None:
        with contextlib.suppress(OSError):
            for each in (folder, *folder.parents)[:-1]:
                (self.root / each).rmdir()
