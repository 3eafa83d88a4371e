"""The engine inside a torch2trt checkpoint. The pickle's opcodes are listed, and none is ever run."""

from __future__ import annotations

import pickletools
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, Literal

from buildprof.schema.bindings import Binding

_ZIP = b"PK\x03\x04"
_PICKLE = re.compile(rb"\x80[\x02-\x05][\x8a\x95}c]")
_OLD_FORMAT = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # of torch.save before 1.6
_NAME_LISTS: dict[str, Literal["input", "output"]] = {"input_names": "input", "output_names": "output"}
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, OverflowError, MemoryError)


def is_torch_file(head: bytes) -> bool:
    return head.startswith(_ZIP) or bool(_PICKLE.match(head))


def stored_engines(file: BinaryIO, magic: re.Pattern[bytes]) -> tuple[list[bytes], tuple[Binding, ...]]:
    """Every plan in the file, and the names stored with the first. Raises ValueError for a damaged file."""
    engines: list[bytes] = []
    bindings: list[Binding] = []
    mode = None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # damaged text has bad escapes
            for opcode, value, _ in _opcodes(file):
                if plan := _as_plan(value, magic):
                    engines.append(plan)
                elif opcode.name in ("APPEND", "APPENDS", "NONE"):
                    mode = None
                elif isinstance(value, str) and "UNICODE" in opcode.name and len(engines) <= 1:
                    if (key := value.rpartition(".")[2]) in _NAME_LISTS:
                        mode = _NAME_LISTS[key]
                    elif key in ("engine", "input_flattener", "output_flattener"):
                        mode = None
                    elif mode:
                        bindings.append(Binding(value, mode))
    except _DAMAGE as error:
        raise ValueError(str(error) or type(error).__name__) from None
    return engines, tuple(bindings)


def _as_plan(value: Any, magic: re.Pattern[bytes]) -> bytes | None:
    if isinstance(value, str):  # protocol 2 stores bytes as text, one character for each
        return value.encode("latin-1") if magic.match(value[:8].encode("latin-1", "replace")) else None
    return bytes(value) if isinstance(value, bytes | bytearray) and magic.match(value) else None


def _opcodes(file: BinaryIO) -> Iterator[tuple[pickletools.OpcodeInfo, Any, int | None]]:
    file.seek(0)
    head = file.read(32)
    file.seek(0)
    if not head.startswith(_ZIP):
        for _ in range(4 if _OLD_FORMAT in head else 1):  # there, the fourth pickle is the data
            yield from pickletools.genops(file)
        return
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if name.rpartition("/")[2] == "data.pkl":
                yield from pickletools.genops(archive.read(name))
