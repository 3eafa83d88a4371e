"""Reading text as users save it, and writing files that are whole or absent."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from .errors import InputError

StrPath = str | os.PathLike[str]
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_HASHED_AT_ONCE = 8 << 20
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def read_bytes(path: Path, what: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from None


def read_text(path: Path, what: str) -> str:
    """For files that users write or edit. Our own are UTF-8."""
    return as_text(read_bytes(path, what))


def as_text(data: bytes) -> str:
    """A user's text, whatever its encoding, line ends and colour codes."""
    text = _COLOUR_CODE.sub("", data.decode(encoding_of(data), "replace")).lstrip("\ufeff").rstrip("\x00\x1a")
    return re.sub(r"\r+\n|\r", "\n", text)


def encoding_of(data: bytes) -> str:
    """Of a user's text, or of its start."""
    import chardet  # slow to import, and most commands read no text

    return chardet.detect(data, include_encodings=_ENCODINGS, no_match_encoding="utf-8")["encoding"] or "utf-8"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to write to, which takes the place of `path` if nothing goes wrong."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}-{threading.get_ident()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


def append_line(file: FileIO, line: bytes) -> None:
    """Whole or not at all: a later line may find room again, and half a line before it would spoil the file."""
    size = file.seek(0, os.SEEK_END)
    try:
        while line:
            line = line[file.write(line) :]
    except OSError:
        file.truncate(size)
        raise


def files_digest(paths: list[Path]) -> str:
    """One buffer is read into while the other is hashed."""
    digest, size = hashlib.sha256(), min(_HASHED_AT_ONCE, sum(path.stat().st_size for path in paths) + 4096)
    ready, spare = (memoryview(bytearray(size)) for _ in range(2))
    with ThreadPoolExecutor(1) as reader:
        for path in paths:
            with path.open("rb") as file:
                count = file.readinto(ready)
                while count:
                    reading = reader.submit(file.readinto, spare)
                    digest.update(ready[:count])
                    count, ready, spare = reading.result(), spare, ready
    return digest.hexdigest()


def copy_file(source: Path, target: Path, *, link: bool = False) -> None:
    with replacing(target) as partial:
        if link:
            with suppress(OSError):  # not every file system has links
                os.link(source, partial)
                return
        shutil.copyfile(source, partial)
