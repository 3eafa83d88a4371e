"""Saying what a pasted command asks for."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from buildprof.frontends.binding import bind
from buildprof.frontends.command import Command
from buildprof.frontends.differences import differences
from buildprof.frontends.interface import Interface, read_interface
from buildprof.frontends.onnxruntime.writing import provider_options
from buildprof.frontends.paths import locate
from buildprof.frontends.reading import check_accepted, read_commands
from buildprof.frontends.versions import LIKELIEST_FIRST, Version, dotted
from buildprof.schema.findings import Finding
from buildprof.util.errors import InputError
from buildprof.util.files import StrPath, read_text
from buildprof.util.secrets import masked

_LARGEST_SCRIPT = 4 << 20


@dataclass(frozen=True)
class Opened:
    """A command, with its model where that is on this machine."""

    command: Command
    folder: Path | None  # of its script
    model_path: Path | None
    model: Interface | None


def explain(*commands: str, tensorrt: str | None = None, model: StrPath | None = None) -> dict[str, Any]:
    """What a command, or @FILE, asks for: the JSON of `buildprof explain`. Given two, also how they differ."""
    return as_json([it.command for it in open_commands(commands, tensorrt, model)])


def as_json(commands: Sequence[Command]) -> dict[str, Any]:
    data = _one_as_json(commands[0])
    if len(commands) == 2:
        data |= {"second": _one_as_json(commands[1]), "differences": differences(*commands)}
    plain: dict[str, Any] = masked(msgspec.json.decode(msgspec.json.encode(data)))
    return plain


def _one_as_json(command: Command) -> dict[str, Any]:
    shapes = {"shapes": command.profiles[0] if command.profiles else {}, "profiles": command.profiles}
    return {
        "tool": command.tool,
        "tensorrt_version": None if command.rtx else dotted(command.version),
        "version_basis": command.version_basis,
        "onnx": command.onnx,
        "engine": command.engine,
        "device": command.device,
        "settings": msgspec.structs.asdict(command.settings) | shapes,
        "provider_options": provider_options(command.settings, command.profiles, command.version)[0],
        "test_run": command.test_run,
        "flags": command.flags,
        "findings": command.findings,
    }


def open_commands(sources: Sequence[str], tensorrt: str | None, model: StrPath | None) -> list[Opened]:
    """One command, or two to compare. A source is a command's text, or @FILE."""
    if len(sources) not in (1, 2):
        raise InputError(
            f"Give one command, or two to compare, not {len(sources)}. Put each in quotes, or in a file named as @FILE."
        )
    texts = [_text_of(source) for source in sources]
    chosen = _choose(texts, tensorrt, LIKELIEST_FIRST[0])
    # "The same setup" means the same TensorRT, so what one command shows about the version holds for the other.
    if known := [it.version for it, _ in chosen if it.version_basis != "assumed" and len(chosen) == 2]:
        chosen = _choose(texts, tensorrt, known[0])
    opened = []
    for command, script in chosen:
        check_accepted(command)
        folder = script.parent if script else None
        path = Path(model) if model is not None else locate(command.onnx, folder) if command.onnx else None
        interface = read_interface(path) if path else None
        if model is not None and not interface:
            raise InputError(f"{model} is missing, or is not an ONNX model. Check the path.")
        opened.append(Opened(bind(command, interface), folder, path, interface))
    return opened


def _text_of(source: str) -> tuple[str, Path | None]:
    # Where a shell takes the @ for itself, as PowerShell does, the file's name alone will do.
    named = source.startswith("@") and "\n" not in source and not source.lower().startswith("@trtexec -")
    if not named and not os.path.isfile(source):
        return source.encode(errors="replace").decode(), None
    path = Path(os.path.expanduser(source.removeprefix("@")))
    if os.path.isfile(path) and path.stat().st_size > _LARGEST_SCRIPT:
        raise InputError(f"{path} is too large for a script. If it is a build log, use `buildprof log`.")
    return read_text(path, "command file"), path


def _choose(
    texts: Sequence[tuple[str, Path | None]], tensorrt: str | None, assumed: Version
) -> list[tuple[Command, Path | None]]:
    chosen = []
    for text, script in texts:
        first, *rest = read_commands(text, tensorrt, script=script, assumed=assumed)
        if len(texts) == 1 and len(rest) == 1 and rest[0].onnx == first.onnx:
            return [(first, script), (rest[0], script)]
        if rest:
            message = (
                f"There are {len(rest) + 1} build commands here, and only the first was read. Give each by itself."
            )
            first = replace(first, findings=(Finding("several_commands", message), *first.findings))
        chosen.append((first, script))
    return chosen
