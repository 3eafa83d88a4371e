"""What `diagnose` takes from a pasted command, or from two whose differences it is to test."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from buildprof.frontends.binding import as_the_tool_builds
from buildprof.frontends.command import CheckRun, Command
from buildprof.frontends.differences import differences
from buildprof.frontends.paths import locate
from buildprof.frontends.reading import check_accepted
from buildprof.report.provider_options import FROM_PROVIDER_OPTIONS
from buildprof.schema.findings import Finding
from buildprof.schema.settings import Settings, check_agreement, describe, ready_to_build
from buildprof.schema.shapes import Profile
from buildprof.schema.trials import BuilderInfo
from buildprof.search.strategy import Step, Strategy, load_strategy
from buildprof.util.errors import InputError
from buildprof.util.files import StrPath
from buildprof.util.units import counted

from ..explain import Opened, open_commands

_ABOUT_THE_TOOL_ALONE = ("flag_dropped_later", "continuation_missing")
_PRECISIONS = (
    *("fp16", "bf16", "int8", "fp8", "int4", "strongly_typed", "precision_constraints", "layer_precisions"),
    *("layer_output_types", "calibration_cache", "tensor_ranges"),
)
_DLA = ("dla_core", "gpu_fallback", "dla_standalone", "layer_devices")


@dataclass(frozen=True)
class FromCommand:
    model: Path
    settings: Settings
    profiles: list[Profile]
    device: int | None
    builder: str  # rtx for RTX's own tool, else auto
    targets: tuple[str, ...]
    engine: Path | None  # where the command saves its engine
    test_run: CheckRun
    findings: tuple[Finding, ...]
    strategy: Strategy | None  # for two commands


class _Swap(Step, frozen=True):
    """A step that takes settings from the user's second command, so it may also raise one that the first lowered."""

    @property
    def from_command(self) -> bool:
        return True

    def changes(self, base: Settings, builder: BuilderInfo) -> dict[str, Any]:
        return {name: it for name, it in self.set.items() if it != getattr(base, name) and name not in builder.lacks}


def from_command(
    commands: str | Sequence[str], *, model: StrPath | None = None, then: StrPath = "default"
) -> FromCommand:
    """Each command is its text, or @FILE, and `model` replaces the one that it names.

    Of two, the first is the slow one. The strategy builds it, then takes each differing setting from the second in
    turn, then all of them, and goes on with the steps of `then`.
    """
    opened = open_commands([commands] if isinstance(commands, str) else commands, None, model)
    first, *others = (_ready(it) for it in opened)
    findings = [it for it in first.findings if it.code not in _ABOUT_THE_TOOL_ALONE]
    if first.tool == "onnxruntime":
        message = "onnxruntime builds engines of its own, from the options and the model that this run ends with."
        findings.append(Finding(FROM_PROVIDER_OPTIONS, message, "note"))
    path, folder, strategy = opened[0].model_path, opened[0].folder, None
    assert path
    for second in others:
        if not os.path.samefile(path, opened[1].model_path or path):
            raise InputError(f"The commands name different models ({path}, {second.onnx}). Name one for both.")
        plugins = tuple(dict.fromkeys(first.settings.plugins + second.settings.plugins))  # loaded once, for all trials
        first, second = (replace(it, settings=replace(it.settings, plugins=plugins)) for it in (first, second))
        swaps = _swaps(first, second)
        findings += [it for it in second.findings if it.code == "flag_unsupported"] + _compared(first, second, swaps)
        later = [step for step in load_strategy(os.fspath(then)).steps if step.model != "original" or step.set]
        strategy = Strategy((Step("first command", model="original"), *swaps, *later))
    test_file = first.test_run.test_file and str(locate(first.test_run.test_file, folder))
    if test_file and not os.path.isfile(test_file):
        raise InputError(f"The test file {test_file} does not exist. Check the path.")
    return FromCommand(
        path,
        first.settings,
        list(first.profiles),
        first.device,
        "rtx" if first.rtx else "auto",
        first.targets,
        _engine_path(first, folder),
        replace(first.test_run, test_file=test_file),
        tuple(dict.fromkeys(findings)),
        strategy,
    )


def _ready(opened: Opened) -> Command:
    """The command with its files found, once nothing that it asks for is in doubt."""
    command, folder = opened.command, opened.folder
    check_accepted(command, "variable_unknown", "config_missing", "model_mismatch")
    if not opened.model_path:
        raise InputError("The command names no ONNX model. Name yours too: buildprof diagnose MODEL.onnx --command ...")
    if not opened.model:
        raise InputError(
            f"The command's model, {command.onnx}, is missing here or is not ONNX. "
            "Name yours before it: buildprof diagnose MODEL.onnx --command ..."
        )
    command = as_the_tool_builds(command, opened.model)
    settings = command.settings
    located = replace(
        settings,
        calibration_cache=settings.calibration_cache and str(locate(settings.calibration_cache, folder)),
        timing_cache=settings.timing_cache and str(locate(settings.timing_cache, folder)),
        plugins=tuple(str(locate(it, folder)) for it in settings.plugins),
    )
    return replace(command, settings=ready_to_build(located))


def _engine_path(command: Command, folder: Path | None) -> Path | None:
    engine = command.engine
    return locate(engine, folder) if engine and not any(it in engine for it in command.unexpanded) else None


def _swaps(first: Command, second: Command) -> list[Step]:
    wanted = {it.setting: it.second for it in differences(first, second) if it.setting != "shapes"}
    sets: list[dict[str, Any]] = []
    for name, value in wanted.items():
        changes = {name: value}
        partners = next((group for group in (_PRECISIONS, _DLA) if name in group), ())
        if name in ("int8", "tensor_ranges", *_DLA) or not _agree(replace(first.settings, **changes)):
            changes = {other: it for other, it in wanted.items() if other in partners}  # it cannot change alone
        if changes not in sets:
            sets.append(changes)
    steps = [_Swap(describe(changes)[:80], model="original", set=changes) for changes in sets]
    return [*steps, _Swap("second command", model="original", set=wanted)] if len(steps) > 1 else [*steps]


def _agree(settings: Settings) -> bool:
    try:
        check_agreement(settings)
    except InputError:
        return False
    return True


def _compared(first: Command, second: Command, swaps: list[Step]) -> list[Finding]:
    message = "The commands ask for the same settings. Check that both tools load the same version of TensorRT."
    if swaps:
        message = (
            f"If the first command is slow, up to {counted(len(swaps), 'trial')} take settings from the "
            f"second, until one fits: {'; '.join(step.name for step in swaps)}."
        )
    findings = [Finding("commands_compared", message, "note")]
    if first.profiles != second.profiles:
        message = (
            "The commands also differ in their shapes. Every trial has the first's: diagnose the second by itself."
        )
        findings.append(Finding("shapes_differ", message))
    return findings
