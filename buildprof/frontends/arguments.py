"""Tables of flags, and reading --flag=value arguments as trtexec and DriveWorks take them."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping
from typing import TypeVar

from buildprof.util.errors import InputError

from .command import Effect, Reading

T = TypeVar("T")
Argument = tuple[str, str | None]
_LIKENESS_OF_A_TYPO = 0.75


def by_flag(groups: Mapping[T, str], prefix: str = "--") -> dict[str, T]:
    """Turns a table of what groups of flags have in common into one with a row for each flag."""
    return {prefix + name.rstrip("=?+"): common for common, names in groups.items() for name in names.split()}


def arguments_of(reading: Reading, known: Collection[str], switches: Collection[str]) -> list[Argument]:
    """Flags and their values. Mistakes whose meaning is plain are corrected, and reported."""
    arguments: list[Argument] = []
    strays: list[str] = []
    for word in reading.call.words:
        flag, value = arguments[-1] if arguments else ("", None)
        unknown = reading.unknown_in(word.partition("=")[0])
        if unknown and (word.startswith("-") or value is not None or flag in switches or not flag):
            reading.report_variable("The command", unknown)
        elif flag == "--setBuildRoute" and re.match(r"-[a-z][\w:]*=", word):  # a log echoes it with no quotes
            arguments[-1] = flag, f"{value or ''} {word}".strip()
        # After a comma, one dash starts the next item of a list: -CUDNN.
        elif re.match("--[A-Za-z]" if (value or "").endswith(",") else "--?[A-Za-z]", word):
            name, equals, text = word.partition("=")
            if name not in known and f"-{name}" in known:
                reading.report("syntax", f"{name} needs two dashes. It was read as -{name}.")
                name = f"-{name}"
            arguments.append((name, text if equals else None))
        elif flag and (joined := _joined(value, word, switch=flag in switches)) is not None:
            arguments[-1] = flag, joined
            message = f"The tool stops at the space in {flag}'s value. Write {flag}=VALUE with no spaces, or quote it."
            reading.report("syntax", message)
        elif word.endswith(".onnx"):
            reading.refuse(f"'{word}' is not a flag. Give the model as --onnx=FILE.")
        elif word:
            strays.append(word)
    reading.report_strays(strays)
    return arguments


def _joined(value: str | None, word: str, *, switch: bool) -> str | None:
    if value is None:
        return word.removeprefix("=") if word.startswith("=") or not switch else None
    if not value or value.endswith((",", ":")) or word.startswith(","):
        return value + word
    if all(re.search(r":\d+(x\d+)*$", it) for it in (value, word)):  # the next input's shape, or the next pool
        return f"{value},{word}"
    if value.count("[") > value.count("]"):
        return value + word
    # An unquoted path with a space, as a log echoes it.
    unfinished = not re.search(r"\.[A-Za-z]\w*$", value) and re.search(r"[/\\]", value + word)
    return f"{value} {word}" if unfinished else None


def unknown_flag(flag: str, tool: str, known: Collection[str]) -> tuple[Effect, str]:
    """A typo is refused, since a build without the flag that was meant is another build. Any other is left out."""
    plain = {re.sub("[-_]", "", it).lower(): it for it in known}
    if close := difflib.get_close_matches(re.sub("[-_]", "", flag[:80]).lower(), plain, 1, _LIKENESS_OF_A_TYPO):
        return "refused", f"{tool} has no such flag. Did you mean {plain[close[0]]}?"
    return "unsupported", f"No {tool} that buildprof knows has it. If yours lacks it too, it stops there: remove it."


def required(value: str | None) -> str:
    if not value:
        raise InputError("It needs a value, after an = sign.")
    return value
