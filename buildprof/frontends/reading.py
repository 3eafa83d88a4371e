"""From pasted text to commands."""

from __future__ import annotations

from pathlib import Path

from buildprof.util.errors import InputError

from .command import Command, Reading, VersionBasis
from .driveworks.reading import read_driveworks
from .invocation import Invocation
from .onnxruntime.reading import read_provider_options
from .pasted import find_invocations
from .polygraphy.reading import read_polygraphy
from .trtexec.reading import read_trtexec
from .versions import LIKELIEST_FIRST, Version, parse_version

_READERS = {"polygraphy": read_polygraphy, "driveworks": read_driveworks, "onnxruntime": read_provider_options}
_MOST_COMMANDS = 200


def read_command(text: str, version: str | None = None) -> Command:
    """The first build command in the text, such as the line that trtexec echoes in its log.

    InputError means that there is none. A flag that cannot be read is only a `flag_refused` finding.
    """
    return read_commands(text, version)[0]


def read_commands(
    text: str, version: str | None = None, *, script: Path | None = None, assumed: Version = LIKELIEST_FIRST[0]
) -> list[Command]:
    """The different commands in the text: those that build, if any does. `script` is the file that it came from."""
    commands: list[Command] = []
    for call in find_invocations(text, script.suffix if script else "")[:_MOST_COMMANDS]:
        if (command := _read(call, version, script, assumed)) not in commands:
            commands.append(command)
    return [it for it in commands if it.builds and it.onnx] or [it for it in commands if it.builds] or commands


def _read(call: Invocation, version: str | None, script: Path | None, assumed: Version) -> Command:
    stated = version or call.version
    basis: VersionBasis = "stated" if stated else "assumed"
    reading = Reading(call, parse_version(stated) if stated else assumed, basis, script.parent if script else None)
    try:
        _READERS.get(call.tool, read_trtexec)(reading)
    except InputError as error:
        reading.refuse(str(error))
    if not reading.builds:
        reading.report("builds_nothing", "This command builds no TensorRT engine. Give the one that does.")
    return reading.finish()


def check_accepted(command: Command, *codes: str) -> None:
    """Raises the command's refusals, and its other errors with these codes."""
    errors = [it for it in command.findings if it.code in ("flag_refused", *codes) and it.severity == "error"]
    if errors:
        raise InputError("\n".join(it.message for it in errors[:10]))
