"""The flags of `buildprof diagnose`: as Python keywords, and as the request that they make."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from msgspec import structs

from buildprof.executor.worker_pool import BuilderChoice
from buildprof.schema.findings import Finding
from buildprof.schema.settings import Settings, settings_from
from buildprof.schema.shapes import Profile, Shapes, as_flag, parse_profiles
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


@dataclass(frozen=True)
class Request:
    settings: Settings
    profiles: list[Profile]
    choice: BuilderChoice
    findings: tuple[Finding, ...] = ()
    out: StrPath | None = None
    budget: str | float | None = None
    deadline: str | float | None = None
    strategy: StrPath = "default"
    simplify: bool = True
    locate: bool = False
    allow: str | Sequence[str] = ""
    real_weights: bool = False
    max_pieces: int = 64
    max_data_size: int | None = None
    jobs: int | None = None
    memory: str | int | None = None
    resume: bool = False
    overwrite: bool = False
    replace_engine: bool = False
    progress: bool = False
    verbose: bool = False
    first: bool = False
    baseline: bool = False
    inputs: StrPath | None = None
    tolerance: float | None = None
    cold: bool = False
    command: str | Sequence[str] | None = None
    log: StrPath | None = None
    cluster: str | None = None


def request_from(flags: Mapping[str, Any]) -> Request:
    """A setting's own keyword wins over `settings`."""
    for name in flags.keys() - Flags.__annotations__.keys():
        in_settings = name in Settings.__struct_fields__
        remedy = f"Give settings=Settings({name}=...)." if in_settings else suggest(name, Flags.__annotations__)
        raise TypeError(f"diagnose() has no keyword '{name}'. {remedy}")
    rest = {name: value for name, value in flags.items() if value is not None}
    if rest.pop("random_weights", False) and rest.get("real_weights"):
        raise InputError("culprit.onnx has either real weights or random ones. Drop one of the two flags.")
    changes = dict(_setting(name, rest.pop(name)) for name in _SettingFlags.__annotations__ if name in rest)
    settings = settings_from(structs.asdict(rest.pop("settings", Settings())) | changes)
    shapes = {name: as_flag(rest.pop(name, None), name) for name in _ShapeFlags.__annotations__}
    profiles = parse_profiles(*shapes.values())
    choice = BuilderChoice.of(
        rest.pop("builder", "auto"), *(rest.pop(name, None) for name in ("builder_python", "target", "device"))
    )
    return Request(settings, profiles, choice, _about_a_missing_bound(shapes), **rest)


def _about_a_missing_bound(shapes: Mapping[str, Sequence[str]]) -> tuple[Finding, ...]:
    """trtexec warns of it too. --max-shapes alone reads as "up to", and means "exactly"."""
    if bool(shapes["min_shapes"]) == bool(shapes["max_shapes"]):
        return ()
    given, missing, beyond = ("min", "max", "larger") if shapes["min_shapes"] else ("max", "min", "smaller")
    stand_in = "opt" if shapes["opt_shapes"] else given
    message = (
        f"There is no --{missing}-shapes, so the engine accepts nothing {beyond} than your --{stand_in}-shapes. "
        "For a whole range, give --min-shapes, --opt-shapes and --max-shapes."
    )
    return (Finding("shapes_bound_missing", message),)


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
