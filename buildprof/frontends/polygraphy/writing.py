"""Settings as the arguments of `polygraphy convert`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from buildprof.schema.settings import Rules, split_format
from buildprof.schema.shapes import POINTS, Profile

from ..versions import Version, default_previews, known_tactic_sources
from . import flags

_FLAG_OF = {
    **{name: flag for flag, name in (flags.SWITCHES | flags.NUMBERS).items()},
    **{name: flag for flag, (name, _) in flags.CHOICES.items()},
    "calibration_cache": "--calibration-cache",
}


def write_polygraphy(
    onnx: str, engine: str, changes: dict[str, Any], profiles: Sequence[Profile], version: Version, *, rtx: bool
) -> tuple[list[str], list[str]]:
    """The words of the command, and the names of the settings that it cannot express."""
    words = ["polygraphy", "convert", _path(onnx), "--convert-to", "trt", "-o", _path(engine)]
    words += [] if onnx.endswith(".onnx") else ["--model-type", "onnx"]
    for profile in filter(None, profiles):
        for flag, point in zip(flags.SHAPES, POINTS, strict=True):
            words += [flag, *(f"{name}:[{','.join(map(str, getattr(it, point)))}]" for name, it in profile.items())]
    # Polygraphy's defaults for these are not the builder's. On RTX it leaves TF32 on, and has no way to turn it off.
    changes = {"profiling_verbosity": "layer_names_only"} | ({} if rtx else {"tf32": True}) | changes
    if pools := changes.pop("memory_pools", ()):
        words += ["--pool-limit", *(f"{pool.lower()}:{_size(size)}" for pool, size in pools)]
    if "input_formats" in changes or "output_formats" in changes:
        changes["I/O formats"] = changes.pop("input_formats", ()), changes.pop("output_formats", ())
    left_out = []
    for name, value in changes.items():
        found = None if rtx and name == "tf32" else _arguments(name, value, version)
        if found is None:
            left_out.append(name)
        else:
            words += found
    return words, left_out


def _path(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def _size(size: int) -> str:
    for unit, bits in (("G", 30), ("M", 20)):
        if size % (1 << bits) == 0:
            return f"{size >> bits}{unit}"
    return str(size)


def _arguments(name: str, value: Any, version: Version) -> list[str] | None:
    flag = _FLAG_OF.get(name)
    if flag in flags.SWITCHES:
        return [flag] if value else []
    if flag in flags.CHOICES:
        return [flag, next(word for word, meaning in flags.CHOICES[flag][1].items() if meaning == value)]
    if flag:
        return [flag, _path(str(value))]
    if name == "tactic_sources":
        return ["--tactic-sources", *(it for it in value if it in known_tactic_sources(version))]
    if name == "timing_cache":
        return ["--load-timing-cache", _path(value), "--save-timing-cache", _path(value)]
    if name == "plugins":
        return ["--plugins", *map(_path, value)]
    if name == "preview_features":  # the list replaces the defaults
        wanted = dict.fromkeys(default_previews(version), True) | dict(value)
        return ["--preview-features", *(feature for feature, on in wanted.items() if on)]
    if name == "builder_flags":
        found = [flag for flag, builder_flag in flags.BUILDER_FLAGS.items() if builder_flag in value]
        return found if len(found) == len(value) else None
    if name == "layer_precisions" and _plain_names(value):
        return ["--layer-precisions", *(f"{layer}:{flags.TYPE_NAMES.get(it, it)}" for layer, it in value)]
    if name == "I/O formats":
        return _formats(*value)
    return ["--use-dla"] if (name, value) == ("dla_core", 0) else None


def _plain_names(rules: Rules) -> bool:
    return not any(re.search(r"\*|^(re:|type:|tensor:|#\d|-)", name) for name, _ in rules)


def _formats(inputs: Rules, outputs: Rules) -> list[str] | None:
    if not _plain_names(inputs + outputs):
        return None
    types, layouts = [], []
    for name, text in inputs + outputs:
        data_type, names = split_format(text)
        types += [f"{name}:{flags.TYPE_NAMES.get(data_type, data_type)}"] if data_type else []
        layouts.append(f"{name}:[{','.join('linear' if it == 'chw' else it for it in names)}]")
    return [*(["--tensor-dtypes", *types] if types else []), "--tensor-formats", *layouts]
