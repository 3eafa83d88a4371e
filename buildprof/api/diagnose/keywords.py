"""The flags of `buildprof diagnose` as Python keywords."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from msgspec import structs

from buildprof.schema.settings import Settings, settings_from
from buildprof.schema.shapes import Shapes, as_flag
from buildprof.util.errors import InputError, suggest
from buildprof.util.files import StrPath
from buildprof.util.units import parse_size


class _SettingFlags(TypedDict, total=False):
    fp16: bool
    bf16: bool
    int8: bool
    fp8: bool
    tf32: bool
    strongly_typed: bool
    precision_constraints: str
    layer_precisions: str | Mapping[str, str]
    calibration_cache: StrPath | None
    workspace: str | int | None
    tactic_sources: str | Sequence[str] | None
    level: int | None
    max_tactics: int | None
    timing_iterations: int | None
    threads: int | None
    timing_cache: StrPath | None
    plugins: StrPath | Sequence[StrPath] | None


class _ShapeFlags(TypedDict, total=False):
    shapes: Shapes | Sequence[Shapes] | None
    min_shapes: Shapes | Sequence[Shapes] | None
    opt_shapes: Shapes | Sequence[Shapes] | None
    max_shapes: Shapes | Sequence[Shapes] | None


class Flags(_SettingFlags, _ShapeFlags, total=False):
    out: StrPath | None
    budget: str | float | None
    deadline: str | float | None
    settings: Settings | None
    strategy: StrPath
    simplify: bool
    locate: bool
    allow: str | Sequence[str]
    real_weights: bool
    random_weights: bool
    max_pieces: int
    max_data_size: int | None
    jobs: int | None
    memory: str | int | None
    builder: str
    builder_python: StrPath | None
    target: str | Sequence[str] | None
    device: int | None
    resume: bool
    overwrite: bool
    replace_engine: bool
    progress: bool
    verbose: bool
    first: bool
    baseline: bool
    inputs: StrPath | None
    tolerance: float | None
    cold: bool
    command: str | Sequence[str] | None
    log: StrPath | None
    cluster: str | None


SHAPE_FLAGS = tuple(_ShapeFlags.__annotations__)


def arguments_from(flags: Mapping[str, Any]) -> dict[str, Any]:
    """As one model's `diagnose` takes them. A setting's own keyword wins over `settings`."""
    for name in flags.keys() - Flags.__annotations__.keys():
        in_settings = name in Settings.__struct_fields__
        remedy = f"Give settings=Settings({name}=...)." if in_settings else suggest(name, Flags.__annotations__)
        raise TypeError(f"diagnose() has no keyword '{name}'. {remedy}")
    of_settings = _SettingFlags.__annotations__
    changes = dict(_setting(name, value) for name, value in flags.items() if name in of_settings and value is not None)
    return {
        **{name: value for name, value in flags.items() if name not in of_settings},
        **{name: as_flag(flags.get(name), name) for name in SHAPE_FLAGS},
        "settings": settings_from(structs.asdict(flags.get("settings") or Settings()) | changes),
    }


def _setting(flag: str, value: Any) -> tuple[str, Any]:
    match flag:
        case "level":
            return "optimization_level", value
        case "workspace":
            return "workspace_bytes", parse_size(value, "--workspace")
        case "precision_constraints":
            return flag, str(value).lower()
        case "layer_precisions":
            rules = value.items() if isinstance(value, Mapping) else map(_layer_rule, _items(value))
            return flag, [(name, str(precision).lower()) for name, precision in rules]
        case "tactic_sources":
            return flag, _sources(value)
        case "plugins":
            return flag, list(value) if isinstance(value, list | tuple) else [value]
    return flag, value


def _items(texts: str | Sequence[str]) -> list[str]:
    text = texts if isinstance(texts, str) else ",".join(texts)
    return [item.strip() for item in text.split(",") if item.strip()]


def _layer_rule(rule: str) -> tuple[str, str]:
    name, _, precision = rule.rpartition(":")
    if not name:
        raise InputError(f"--layer-precisions: cannot read '{rule}'. Write rules like '*norm*:fp32,head:fp16'.")
    return name, precision


def _sources(texts: str | Sequence[str]) -> list[str]:
    names = [name.upper() for name in _items(texts)]
    if any(name[0] in "+-" for name in names):
        raise InputError(
            "--tactic-sources takes the whole set, with no + or -: such as CUBLAS,JIT_CONVOLUTIONS, or none."
        )
    return [name for name in names if name != "NONE"]
