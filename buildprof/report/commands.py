"""Commands, and their differences, as terminal text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console

from buildprof.frontends.command import Command
from buildprof.frontends.differences import Difference, differences
from buildprof.frontends.versions import dotted
from buildprof.schema.settings import Settings, describe
from buildprof.schema.shapes import Profile

from .summary import by_importance
from .terminal import finding_line, indented, plain, table

_NAMES = {
    "polygraphy": "Polygraphy",
    "driveworks": "DriveWorks tensorRT_optimization",
    "onnxruntime": "onnxruntime's TensorRT provider",
}
_LONGEST_WHOLE_WORD = 24
_BASES = {"stated": "", "flags": ", going by its flags", "assumed": " (for another, give --tensorrt)"}


def print_commands(console: Console, commands: Sequence[Command]) -> None:
    if len(commands) == 2:
        _print_command(console, commands[0], "First: ")
        _print_command(console, commands[1], "\nSecond: ")
        _print_differences(console, differences(*commands))
    else:
        _print_command(console, commands[0], "")


def _print_command(console: Console, command: Command, title: str) -> None:
    rules = f", read for TensorRT {dotted(command.version)}{_BASES[command.version_basis]}"
    rules = "" if command.rtx or command.tool == "driveworks" else rules
    console.print(plain(f"{title}{_NAMES.get(command.tool, command.tool)}{rules}", "bold"))
    facts = {
        "Model": command.onnx or "none",
        "Engine": command.engine or "not saved",
        "Settings": describe(command.settings.changes_from(Settings())) or "the builder's defaults",
        "Shapes": _shapes(command.profiles),
    }
    if command.tool == "onnxruntime":
        del facts["Engine"]
    _print_rows(console, ("", ""), facts.items())
    console.print()
    notes = ((it.flag, it.effect, it.note if it.effect != "unsupported" else "see below") for it in command.flags)
    if command.flags:
        _print_rows(console, ("Flag", "Effect", "Meaning"), notes)
    if command.findings:
        console.print()
    for finding in by_importance(command.findings):
        console.print(finding_line(finding))


def _print_differences(console: Console, found: Sequence[Difference]) -> None:
    console.print(plain("\nDifferences" if found else "\nThe commands ask for the same build.", "bold"))
    if found:
        rows = [
            (it.setting.replace("_", " "), _value(it.setting, it.first), _value(it.setting, it.second), it.why)
            for it in found
        ]
        _print_rows(console, ("Setting", "First", "Second", "Why it can matter"), rows)
        console.print(plain("\nTo test them one at a time: buildprof diagnose --command SLOW --command FAST"))
    console.print(plain("Each tool may load a TensorRT of its own: compare their versions."))


def _print_rows(console: Console, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Columns are wide enough that flags and names are seldom broken."""
    grid = table(header, rows)
    longest = [max((len(word) for cell in it.cells for word in str(cell).split()), default=0) for it in grid.columns]
    widths = [min(length, _LONGEST_WHOLE_WORD) for length in longest]
    if sum(widths) + 2 * len(widths) <= console.width:  # otherwise the last columns would be cut off
        for column, width in zip(grid.columns, widths, strict=True):
            column.min_width = width
    console.print(indented(grid))


def _shapes(profiles: Sequence[Profile]) -> str:
    return "\n".join(", ".join(f"{name} {shape}" for name, shape in it.items()) for it in profiles) or "none given"


def _value(setting: str, value: Any) -> str:
    if setting == "shapes":
        return _shapes(value)
    if isinstance(value, bool):
        return "on" if value else "off"
    if value is None or value == ():
        return "the device's memory" if setting == "workspace_bytes" else "none" if value == () else "not set"
    return describe({setting: value}).removeprefix("workspace ").removeprefix(setting.replace("_", " ")).strip()
