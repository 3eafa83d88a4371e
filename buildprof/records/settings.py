"""What the builder is asked to do."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

import msgspec

from .errors import InputError, suggest
from .units import format_bytes

TACTIC_SOURCES = ("CUBLAS", "CUBLAS_LT", "CUDNN", "EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS")
PRECISIONS = ("fp32", "fp16", "bf16", "int8", "fp8")
_LOWEST = {"optimization_level": 0, "max_tactics": 1, "timing_iterations": 1, "threads": 1, "workspace_bytes": 1}


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Builder settings. None, like every other default here, leaves the builder's own default."""

    fp16: bool = False
    bf16: bool = False
    int8: bool = False
    fp8: bool = False
    tf32: bool = True
    strongly_typed: bool = False
    precision_constraints: Literal["none", "prefer", "obey"] = "none"
    layer_precisions: tuple[tuple[str, str], ...] = ()  # (name with * wildcards, precision); the last match wins
    calibration_cache: str | None = None
    workspace_bytes: int | None = None
    tactic_sources: tuple[str, ...] | None = None  # the whole set, not an edit of the default one
    optimization_level: int | None = None
    max_tactics: int | None = None
    timing_iterations: int | None = None
    threads: int | None = None
    timing_cache: str | None = None
    plugins: tuple[str, ...] = ()

    def changes_from(self, other: Settings) -> dict[str, Any]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value != getattr(other, name)}


def describe(changes: dict[str, Any]) -> str:
    """Settings as a phrase: `fp16, optimization level 0`."""
    return ", ".join(_describe_one(name, value) for name, value in changes.items())


def _describe_one(name: str, value: Any) -> str:
    words = name.replace("_", " ")
    if isinstance(value, bool):
        return words if value else f"no {words}"
    if name == "workspace_bytes":
        return f"workspace {format_bytes(value)}"
    if isinstance(value, tuple):
        items = [item if isinstance(item, str) else ":".join(item) for item in value]
        return f"{words} {' '.join(items)}" if items else f"no {words}"
    return f"{words} {value}"


def settings_from(values: dict[str, Any]) -> Settings:
    """Settings whose types and ranges have been checked."""
    for name in values:
        if name not in Settings.__struct_fields__:
            raise InputError(f"'{name}' is not a builder setting. {suggest(name, Settings.__struct_fields__)}")
    try:
        settings = msgspec.convert(msgspec.to_builtins(values, enc_hook=str), Settings)
    except msgspec.ValidationError as error:
        raise InputError(f"Bad builder setting: {error}.") from None
    for name, lowest in _LOWEST.items():
        if (value := getattr(settings, name)) is not None and value < lowest:
            raise InputError(f"{_describe_one(name, value)} is too low: give {lowest} or more.")
    if (settings.optimization_level or 0) > 5:
        raise InputError(f"There is no optimization level {settings.optimization_level}: give 0 to 5.")
    for source in settings.tactic_sources or ():
        if source not in TACTIC_SOURCES:
            raise InputError(f"'{source}' is not a tactic source. {suggest(source.upper(), TACTIC_SOURCES)}")
    for _, precision in settings.layer_precisions:
        if precision not in PRECISIONS:
            raise InputError(f"'{precision}' is not a layer precision. {suggest(precision, PRECISIONS)}")
    return settings


def ready_to_build(settings: Settings) -> Settings:
    """The settings with absolute paths, once they are known to agree with each other and with the disk."""
    settings = settings_from(msgspec.structs.asdict(settings))
    weakly_typed = [name for name in PRECISIONS[1:] if getattr(settings, name)]
    if settings.strongly_typed and (weakly_typed or settings.precision_constraints != "none"):
        raise InputError(
            "A strongly typed network takes its precisions from the model. "
            f"Drop --strongly-typed, or --{(weakly_typed or ['precision-constraints'])[0]}."
        )
    if settings.layer_precisions and settings.precision_constraints == "none":
        raise InputError("TensorRT ignores layer precisions by default. Add --precision-constraints prefer or obey.")
    if settings.calibration_cache and not settings.int8:
        raise InputError("A calibration cache is only used in INT8 builds. Add --int8.")
    timing_cache = Path(settings.timing_cache).absolute() if settings.timing_cache else None
    if timing_cache and (timing_cache.is_dir() or not timing_cache.parent.is_dir()):
        raise InputError(f"The timing cache {timing_cache} cannot be written. Name a file in a folder that exists.")
    return msgspec.structs.replace(
        settings,
        timing_cache=timing_cache and str(timing_cache),
        calibration_cache=settings.calibration_cache and _existing(settings.calibration_cache, "calibration cache"),
        plugins=tuple(_existing(plugin, "plugin library") for plugin in settings.plugins),
    )


def _existing(path: str, what: str) -> str:
    if not Path(path).is_file():
        raise InputError(f"The {what} {path} does not exist. Check the path.")
    return str(Path(path).absolute())
