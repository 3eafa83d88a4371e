"""The values that Polygraphy's flags take: shapes, sizes, types and layouts."""

from __future__ import annotations

import re
from collections.abc import Mapping

from buildprof.schema.settings import LAYOUTS, TENSOR_TYPES
from buildprof.schema.shapes import Dims, Profile, ShapeRange, format_dims
from buildprof.util.errors import InputError
from buildprof.util.units import listed

from ..command import Reading, choose
from . import flags

Shapes = dict[str, Dims]
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
_TYPES = {flags.TYPE_NAMES.get(it, it): it for it in TENSOR_TYPES}
_LAYOUTS = {"linear" if it == "chw" else it: it for it in LAYOUTS}


def _named(word: str, example: str) -> tuple[str, str]:
    name, _, value = word.rpartition(":")
    if not name:
        raise InputError(f"It cannot read '{word}'. Write it like name:{example}.")
    return name, value


def _list(word: str, example: str) -> tuple[str, list[str]]:
    name, value = _named(word, example)
    if not (value.startswith("[") and value.endswith("]")):
        raise InputError(f"It cannot read '{word}'. Write it like {name}:{example}, with spaces between inputs.")
    return name, [item.strip() for item in value[1:-1].split(",") if item.strip()]


def shapes_of(reading: Reading, words: list[str]) -> Shapes:
    shapes = {}
    for word in words:
        if word.endswith(":auto"):
            continue
        name, dims = _list(word, "[1,3,224,224]")
        if "]," in name or not all(re.fullmatch(r"[0-9]{1,18}|-1|[A-Za-z_]\w*", dim) for dim in dims):
            raise InputError(f"It cannot read '{word}'. Write it like img:[1,3,224,224], with spaces between inputs.")
        shapes[name] = tuple(int(dim) if dim.isdigit() else 1 for dim in dims)
        if not all(map(str.isdigit, dims)):
            message = f"Polygraphy sets the dynamic dimensions of {word} to 1. Give sizes."
            reading.report("dynamic_without_shapes", message)
    return shapes


def combine_shapes(given: Mapping[str, list[Shapes]]) -> list[Profile]:
    """Each flag starts from the shapes before it, so the minimum stands in for a missing optimum, and so on."""
    current: Shapes = dict(*given["--input-shapes"][-1:])
    profiles = []
    for index in range(max(1, *(len(given[flag]) for flag in flags.SHAPES))):
        points = []
        for flag in flags.SHAPES:
            current = current | dict(*given[flag][index : index + 1])
            points.append(current)
        low, opt, high = points
        if lacking := [name for name in current if name not in low]:
            raise InputError(
                f"Polygraphy needs the smallest shape of {listed(lacking)} too. Add it to --trt-min-shapes."
            )
        profile = {name: ShapeRange(low[name], opt[name], high[name]) for name in current}
        for name, shape in profile.items():
            if not shape.ordered:
                bounds = " / ".join(map(format_dims, shape.points))
                raise InputError(f"The shapes of '{name}' are no range ({bounds}). They need min <= opt <= max.")
        profiles.append(profile)
    return profiles


def size_of(text: str) -> int:
    match = re.fullmatch(r"((?:\d+(?:\.\d*)?|\.\d+)(?:e\+?\d\d?)?)([kmg]?)", text.lower(), re.ASCII)
    if not match:
        raise InputError(f"'{text}' is not a size to Polygraphy. Give bytes, or end it in K, M or G: workspace:2G.")
    return int(float(match[1]) * _UNITS[match[2]])


def types_of(words: list[str]) -> dict[str, str]:
    return {name: choose(value, _TYPES) for name, value in (_named(word, "float16") for word in words)}


def layouts_of(words: list[str]) -> dict[str, str]:
    lists = (_list(word, "[linear,chw4]") for word in words)
    return {name: "+".join(choose(it, _LAYOUTS) for it in names) for name, names in lists}


def set_formats(reading: Reading, types: Mapping[str, str], layouts: Mapping[str, str]) -> None:
    """Only the model can tell an input from an output. Until then, a tensor with no shapes counts as an output."""
    formats = {
        name: f"{types.get('*') or types.get(name, '')}:{layouts.get('*') or layouts.get(name, 'chw')}".lstrip(":")
        for name in {**types, **layouts}
    }
    inputs = {name for profile in reading.profiles for name in profile}
    reading.set(
        input_formats=[it for it in formats.items() if it[0] in inputs or it[0] == "*"],
        output_formats=[it for it in formats.items() if it[0] not in inputs],
    )
