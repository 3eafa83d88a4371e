"""What a command asks for, and the notes that a reader keeps on its way there."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from buildprof.schema.findings import Finding
from buildprof.schema.settings import PRECISION_FLAGS, Settings, check_agreement, describe, settings_from
from buildprof.schema.shapes import Profile
from buildprof.util.errors import InputError, suggest
from buildprof.util.secrets import MASK, mask_secrets, names_a_secret
from buildprof.util.units import format_bytes

from .invocation import Invocation, Tool
from .versions import Version

Effect = Literal["applied", "irrelevant", "unsupported", "refused"]
FlagResult = str | tuple[Effect, str] | None  # a note on what a flag did, or another effect with its reason
VersionBasis = Literal["stated", "flags", "assumed"]
_TINY_WORKSPACE, _LARGEST_POOL = 1 << 20, (1 << 63) - 1


class FlagUse(Struct, frozen=True):
    flag: str
    value: str | None
    effect: Effect
    note: str


class CheckRun(Struct, frozen=True):
    """The test run that the tool makes after building. None leaves the choice to whoever runs it."""

    iterations: int | None = None
    cuda_graph: bool = False
    test_file: str | None = None


class Command(Struct, frozen=True, kw_only=True):
    tool: Tool
    version: Version  # of TensorRT, whose rules it was read by
    version_basis: VersionBasis
    builds: bool
    onnx: str | None
    engine: str | None
    settings: Settings
    profiles: tuple[Profile, ...]
    batch_size: int | None
    device: int | None
    rtx: bool
    targets: tuple[str, ...]
    test_run: CheckRun
    unexpanded: tuple[str, ...]  # shell variables that stayed in its values
    flags: tuple[FlagUse, ...]
    findings: tuple[Finding, ...]


class Reading:
    """A command in the making. A flag that cannot be read becomes a `flag_refused` finding, and the rest go on."""

    def __init__(self, call: Invocation, version: Version, basis: VersionBasis, folder: Path | None) -> None:
        self.call, self.version, self.basis, self.folder = call, version, basis, folder
        self.values: dict[str, Any] = {}
        self.test_run: dict[str, Any] = {}
        self.profiles: list[Profile] = []
        self.onnx: str | None = None
        self.engine: str | None = None
        self.device: int | None = None
        self.batch_size: int | None = None
        self.targets: tuple[str, ...] = ()
        self.builds, self.rtx = True, call.tool == "tensorrt_rtx"
        self._flags: list[FlagUse] = []
        self._findings = list(call.findings)

    def take(self, flag: str, value: str | None, read: Callable[[], FlagResult]) -> None:
        """Applies one flag by calling `read`, and notes what that did."""
        before, places = dict(self.values), (self.onnx, self.engine)
        unknown = self.unknown_in(value or "")
        try:
            outcome = read()
        except (InputError, ValueError, OverflowError) as error:
            outcome = "refused", str(error) if isinstance(error, InputError) else "The number is too large. Correct it."
        changes = {name: it for name, it in self.values.items() if name not in before or before[name] != it}
        effect, note = outcome if isinstance(outcome, tuple) else ("applied", outcome or describe(changes))
        if unknown and effect in ("applied", "refused"):
            if places == (self.onnx, self.engine):
                self.values, effect, note = before, "refused", f"its value depends on {unknown}"
            self.report_variable(flag, unknown, "error" if effect == "refused" else "warning")
        elif effect == "refused":
            self.refuse(f"{flag}: {note}")
        elif effect == "unsupported":
            self.report("flag_unsupported", f"{flag} is not applied. {note}")
        shown = value and (MASK if names_a_secret(flag) else mask_secrets(value))
        self._flags.append(FlagUse(flag, shown, effect, mask_secrets(note)))

    def unknown_in(self, text: str) -> str:
        """The variables in the text whose values are not known."""
        return ", ".join(it for it in self.call.unexpanded if it in text)

    def set(self, **values: Any) -> None:
        checked = settings_from(values)
        self.values.update((name, getattr(checked, name)) for name in values)

    def add(self, name: str, *items: Any) -> None:
        self.set(**{name: tuple(dict.fromkeys((*self.values.get(name, ()), *items)))})

    def set_pool(self, pool: str, size: int, written: str, advice: str) -> None:
        size = min(size, _LARGEST_POOL)
        if pool != "WORKSPACE":
            self.add("memory_pools", (pool, size))
            return
        self.set(workspace_bytes=max(size, 1))
        if size < _TINY_WORKSPACE:
            message = f"{written} is {size} bytes, which rules out nearly every tactic that needs scratch memory."
            self.report("workspace_tiny", f"{message} {advice}")
            if size and re.search(rf"[:=]{size}([MG]i?B)?$", written, re.IGNORECASE):  # its unit was lost
                self.report("workspace_not_meant", "If the build needs a larger workspace, it gets one.", "note")
        elif size >= 1 << 40:
            self.report("workspace_huge", f"{written} is {format_bytes(size)}, which is no limit at all. {advice}")

    def set_number(self, name: str, text: str) -> None:
        number = whole_number(text)
        if name == "optimization_level" and number > 5:
            self.report("level_too_high", f"There is no optimization level {number}: it acts as 5.", "note")
            number = 5
        self.set(**{name: None if number == -1 else number})

    def report(self, code: str, message: str, severity: Literal["note", "warning", "error"] = "warning") -> None:
        self._findings.append(Finding(code, mask_secrets(message), severity))

    def refuse(self, message: str) -> None:
        self.report("flag_refused", message, "error")

    def report_variable(self, where: str, names: str, severity: Literal["warning", "error"] = "warning") -> None:
        message = f"{where} uses {names}, which only running the script could give. Write the value in its place."
        self.report("variable_unknown", message, severity)

    def report_strays(self, words: Sequence[str]) -> None:
        secrets = {word for flag, word in itertools.pairwise(self.call.words) if names_a_secret(flag)}
        if words := [MASK if word in secrets else word for word in words]:
            message = f"Left out, as neither a flag nor a flag's value: {' '.join(words)[:200]}"
            self.report("word_unknown", message)

    def drop(self, names: Iterable[str], why: str) -> None:
        """Settings that the tool itself would not act on."""
        given = {name: self.values.pop(name) for name in names if name in self.values}
        if given := Settings(**given).changes_from(Settings()):
            self.report("setting_ignored", f"No effect: {describe(given)}. {why}")

    def finish(self) -> Command:
        self._drop_what_has_no_effect()
        settings = Settings(**self.values)
        try:
            check_agreement(settings)
        except InputError as error:
            self.refuse(str(error))
        return Command(
            tool=self.call.tool,
            version=self.version,
            version_basis=self.basis,
            builds=self.builds,
            onnx=self.onnx,
            engine=self.engine,
            settings=settings,
            profiles=tuple(filter(None, self.profiles)),
            batch_size=self.batch_size,
            device=self._physical_device(),
            rtx=self.rtx,
            targets=self.targets,
            test_run=CheckRun(**self.test_run),
            unexpanded=self.call.unexpanded,
            flags=tuple(self._flags),
            findings=tuple(dict.fromkeys(self._findings)),
        )

    def _drop_what_has_no_effect(self) -> None:
        values, per_layer = self.values, ("layer_precisions", "layer_output_types")
        if values.get("strongly_typed"):
            why = "A strongly typed network takes its precisions from the model."
            self.drop((*PRECISION_FLAGS, "precision_constraints", *per_layer), why)
        if values.get("precision_constraints", "none") == "none":
            self.drop(per_layer, "Set the precision constraints to prefer or obey.")
        if not values.get("int8"):
            self.drop(["calibration_cache"], "Add --int8.")
        if values.get("dla_core") is None:
            self.drop(["gpu_fallback", "dla_standalone"], "The command does not ask for a DLA.")
        if "DISABLE_TIMING_CACHE" in values.get("builder_flags", ()):
            self.drop(["timing_cache"], "--noBuilderCache overrides it.")

    def _physical_device(self) -> int | None:
        visible = dict(enumerate(self.call.environment.get("CUDA_VISIBLE_DEVICES", "").split(",")))
        chosen = visible.get(self.device or 0, "")
        return int(chosen) if re.fullmatch("[0-9]{1,3}", chosen) else self.device


def whole_number(text: str, lowest: int = -1) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,9}", text.strip()) or int(text) < lowest:
        raise InputError(f"'{text}' is not a whole number of {max(lowest, 0)} or more. Correct it.")
    return int(text)


def choose(text: str, choices: Mapping[str, Any] | Sequence[str]) -> Any:
    """The choice that the text names in any case, or what a mapping says that it means."""
    for word in choices:
        if word.lower() == text.strip().lower():
            return choices[word] if isinstance(choices, Mapping) else word
    raise InputError(f"'{text}' is not one of its values. {suggest(text, choices)}")


def other_format(name: str) -> InputError:
    return InputError(
        f"{name} models are not supported: TensorRT 9 dropped their parsers. "
        "Export the network as ONNX (tf2onnx for TensorFlow, caffe2onnx for Caffe), and give that file."
    )
