"""The user's cache: files that outlast a run, each under a key of all that decided it.

An entry is one file: a line with its digest, a line of JSON, and perhaps an engine. It appears whole or not at all, so
runs need no lock. Whatever goes wrong here is a miss, which costs only time.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import stat
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, TypeVar

import msgspec
import platformdirs

from buildprof.util.files import replacing
from buildprof.util.units import parse_size

T = TypeVar("T")
EntryKind = Literal["engine", "plan", "builder"]
DEFAULT_LIMIT = 10 << 30
_ENTRY = re.compile(r"[0-9a-f]{32}\.(engine|plan|builder)(\.\d+-\d+\.partial)?")
_DIGEST_LINE_BYTES = 65
_LONGEST_FACTS = 64 << 20
_CHUNK_BYTES = 4 << 20
_SECONDS_UNTIL_ABANDONED = 3600  # of a half-written file


def cache_home() -> Path:
    return Path(os.environ.get("BUILDPROF_CACHE") or platformdirs.user_cache_dir("buildprof", appauthor=False))


def cache_limit() -> int:
    text = os.environ.get("BUILDPROF_CACHE_LIMIT")
    return parse_size(text, "BUILDPROF_CACHE_LIMIT") if text else DEFAULT_LIMIT


def entry_name(kind: EntryKind, *decided_by: object) -> str:
    return f"{hashlib.sha256(msgspec.json.encode(decided_by, order='sorted')).hexdigest()[:32]}.{kind}"


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit: int = DEFAULT_LIMIT

    @staticmethod
    def of_the_user() -> Cache:
        return Cache(cache_home() / "compiled", cache_limit())

    @property
    def is_open_to_all(self) -> bool:
        """An engine is code, so none is taken from a folder that anyone on the machine could have put it in."""
        if sys.platform == "win32" or not os.path.isdir(self.folder):
            return False
        own, home = self.folder.stat(), self.folder.parent.stat()
        is_a_strangers = home.st_mode & stat.S_IWOTH and own.st_uid != os.getuid()
        return bool(own.st_mode & stat.S_IWOTH or is_a_strangers)

    def get(self, name: str, kind: type[T], engine: Path | None = None) -> T | None:
        """The entry's facts, if it is as it was written. Its engine is then at `engine`."""
        path = self.folder / name
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            if self.is_open_to_all or not path.is_file():
                return None
            with path.open("rb") as file, contextlib.ExitStack() as stack:
                stated, facts = file.readline(_DIGEST_LINE_BYTES), file.readline(_LONGEST_FACTS)
                target = stack.enter_context(stack.enter_context(replacing(engine)).open("wb")) if engine else None
                if _copied(name, facts, file, target) != stated:
                    raise ValueError(f"{name} is damaged")
            with contextlib.suppress(OSError):  # it may be read-only
                os.utime(path)
            return msgspec.json.decode(facts, type=kind)
        return None

    def put(self, name: str, facts: object, engine: Path | None = None) -> None:
        with contextlib.suppress(OSError):
            line = msgspec.json.encode(facts) + b"\n"
            size = _DIGEST_LINE_BYTES + len(line) + (engine.stat().st_size if engine else 0)
            self._make_folder()
            # The run itself may need the same disk.
            if self.is_open_to_all or size > min(self.limit, shutil.disk_usage(self.folder).free / 2):
                return
            self.trim(self.limit - size)
            with (
                replacing(self.folder / name) as partial,
                partial.open("xb") as file,
                open(engine or os.devnull, "rb") as source,
            ):
                with contextlib.suppress(OSError):  # not every file system has modes
                    partial.chmod(self.folder.stat().st_mode & 0o664)
                file.write(bytes(_DIGEST_LINE_BYTES) + line)
                digest = _copied(name, line, source, file)
                file.seek(0)
                file.write(digest)
            self.trim(self.limit)  # another run may have written meanwhile

    def _make_folder(self) -> None:
        """It is its user's alone, unless it lies in a folder that they have opened to a group."""
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self.folder.mkdir(0o700)
            home = self.folder.parent.stat().st_mode
            if home & stat.S_ISGID and home & stat.S_IWGRP and not home & stat.S_IWOTH:
                self.folder.chmod(0o2770)

    def files(self) -> list[tuple[Path, os.stat_result]]:
        """Only those that buildprof wrote, the least recently used first."""
        found = []
        for path in self.folder.glob("*"):
            with contextlib.suppress(OSError):  # another run has just dropped it
                if _ENTRY.fullmatch(path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                    found.append((path, status))
        return sorted(found, key=lambda it: it[1].st_mtime_ns)

    def trim(self, size: int) -> None:
        files, abandoned = self.files(), time.time() - _SECONDS_UNTIL_ABANDONED
        total = sum(status.st_size for _, status in files)
        for path, status in files:
            if total > size or (path.suffix == ".partial" and status.st_mtime < abandoned):
                with contextlib.suppress(OSError):
                    path.unlink(missing_ok=True)
                    total -= status.st_size


def _copied(name: str, facts: bytes, source: BinaryIO, target: BinaryIO | None) -> bytes:
    """Gives the digest's line. It covers the name too, so that no entry can stand in for another."""
    digest = hashlib.sha256(name.encode() + facts)
    while chunk := source.read(_CHUNK_BYTES):
        digest.update(chunk)
        if target:
            target.write(chunk)
    return digest.hexdigest().encode() + b"\n"
