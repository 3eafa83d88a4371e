"""Reading --flag=value arguments, as trtexec and DriveWorks take them."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection

from buildprof.records.errors import InputError

from .command import Reading

Argument = tuple[str, str | None]


def arguments_of(reading: Reading, known: Collection[str], switches: Collection[str]) -> list[Argument]:
    """Flags and their values. Slips whose meaning is plain are mended, and reported."""
    arguments: list[Argument] = []
    for word in reading.call.words:
        flag, value = arguments[-1] if arguments else ("", None)
        # After a comma, one dash starts the next item of a list: -CUDNN.
        if re.match("--[A-Za-z]" if (value or "").endswith(",") else "--?[A-Za-z]", word):
            name, equals, text = word.partition("=")
            if name not in known and f"-{name}" in known:
                reading.report("syntax", f"{name} needs two dashes. It was read as -{name}.")
                name = f"-{name}"
            arguments.append((name, text if equals else None))
        elif word in reading.call.unexpanded and (value is not None or flag in switches or not flag):
            reading.report_variable("The command", word)
        elif flag and (joined := _joined(value, word, switch=flag in switches)) is not None:
            arguments[-1] = flag, joined
            message = f"The tool stops at the space in {flag}'s value. Write {flag}=VALUE with no spaces, or quote it."
            reading.report("syntax", message)
        elif word:
            hint = "Give the model as --onnx=FILE." if word.endswith(".onnx") else "Write each as --flag=value."
            reading.refuse(f"'{word}' is not a flag. {hint}")
    return arguments


def _joined(value: str | None, word: str, *, switch: bool) -> str | None:
    if value is None:
        return word.removeprefix("=") if word.startswith("=") or not switch else None
    if not value or value.endswith((",", ":")) or word.startswith(","):
        return value + word
    # An unquoted path with a space, as a log echoes it.
    unfinished = not re.search(r"\.[A-Za-z]\w*$", value) and re.search(r"[/\\]", value + word)
    return f"{value} {word}" if unfinished else None


def unknown_flag(flag: str, tool: str, known: Collection[str]) -> InputError:
    plain = {re.sub("[-_]", "", it).lower(): it for it in known}
    close = difflib.get_close_matches(re.sub("[-_]", "", flag[:80]).lower(), plain, n=1)
    hint = f"Did you mean {plain[close[0]]}?" if close else f"Remove it, or see `{tool} --help`."
    return InputError(f"{tool} has no such flag. {hint}")


def required(value: str | None) -> str:
    if not value:
        raise InputError("It needs a value, after an = sign.")
    return value
