"""The command that a tool echoed in its log: the settings that it gives, and the flags that the tool rejected."""

from __future__ import annotations

import functools
import re
from pathlib import PureWindowsPath

import msgspec

from buildprof.frontends.command import Command
from buildprof.frontends.reading import read_command
from buildprof.schema.logs import Stated
from buildprof.schema.settings import Settings, settings_from
from buildprof.schema.shapes import Profile
from buildprof.util.errors import InputError

_SUCCESSORS = {"--workspace": "--memPoolSize", "--buildOnly": "--skipInference"}  # trtexec 10 dropped the first ones
_OTHER_NAME = _SUCCESSORS | {new: old for old, new in _SUCCESSORS.items()}
_MEBIBYTES = re.compile(r"(?:workspace:)?(\d{1,9})(?:M|MB|MiB)?")


def settings_of(stated: Stated) -> tuple[Settings, tuple[Profile, ...]]:
    command = command_of(stated)
    asked = msgspec.structs.asdict(command.settings) if command else {}
    # What trtexec printed is what it understood. Polygraphy prints defaults too, such as the whole GPU as workspace.
    printed = {} if command and stated.tool == "polygraphy" else stated.settings
    profiles = tuple(profile for _, profile in sorted(stated.profiles.items()))
    return settings_from({**asked, **printed}), (command.profiles if command else ()) or profiles


def command_of(stated: Stated) -> Command | None:
    banner = "&&&& RUNNING TensorRT.trtexec # " if stated.tool == "trtexec" else ""
    return _read(banner + stated.command, stated.version) if stated.command else None


@functools.lru_cache(maxsize=32)
def _read(text: str, version: str | None) -> Command | None:
    try:
        return read_command(text, version)
    except InputError:  # a sample program prints the same banner
        return None


def advice_on_flags(stated: Stated) -> str:
    rejected, command = stated.rejected_flags, command_of(stated)
    known = [it.message for it in command.findings if it.severity == "error"] if command else []
    reasons = [message for message in known if any(re.search(rf"{re.escape(it)}\b", message) for it in rejected)][:3]
    for flag in rejected:
        if (other := _OTHER_NAME.get(flag)) and not any(other in reason for reason in reasons):
            reasons.append(f"Write {other} in place of {flag}.")
    return " ".join(reasons) or "Check the spelling against the tool's --help."


def trtexec_words(stated: Stated) -> list[str]:
    """The command that trtexec echoed, with what it rejected renamed or left out. Empty if it is another program's."""
    # The echo has lost its quotes, so a space inside a path is told from one between flags by what follows it.
    program, *arguments = re.split(r"\s+(?=--?[A-Za-z])", stated.command.strip())
    if PureWindowsPath(program).stem.lower() not in ("trtexec", "tensorrt_rtx") or stated.tool != "trtexec":
        return []
    words = [program]
    for argument in arguments:
        flag, _, value = re.sub(r"^([^\s=]+)\s+", r"\1=", argument).partition("=")
        other, size = _OTHER_NAME.get(flag), _MEBIBYTES.fullmatch(value)
        if flag not in stated.rejected_flags:
            words += [argument] if argument.startswith(f"{flag}=") else argument.split()
        elif other and other not in stated.command and (size or not value):
            pool = "workspace:" if flag == "--workspace" else ""
            words.append(f"{other}={pool}{size[1]}" if size else other)
    return words
