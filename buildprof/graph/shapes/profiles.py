"""Checking the user's shapes against the model, and choosing the ones that they left out."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from onnx import ValueInfoProto

from buildprof.schema.findings import Finding
from buildprof.schema.shapes import Dims, Profile, ShapeRange, format_dims, inputs_by_range
from buildprof.util.errors import InputError, suggest
from buildprof.util.units import listed

from ..dataflow import shape_inputs
from ..model import Dim, Model, copy_of, describe_value, dims_of, is_symbol, static_dims
from .kv_cache import Axis, masks_over_all_tokens, past_axes, tokens_axis

Bounds = tuple[int, int, int]
Guesses = dict[str, Bounds]  # by dimension; unnamed ones that are guessed alike share an entry
BATCH: Bounds = (1, 1, 4)
LENGTH: Bounds = (1, 64, 128)
_PAST: Bounds = (0, 64, 128)  # a prefill has none
_MOST_GUESSES_LISTED = 6
_IMAGE_SIDE: Bounds = (224, 224, 224)  # fixed: most vision models take only some sizes
_GUESSES_BY_NAME: tuple[tuple[str, Bounds], ...] = (
    (r"batch|^(b|bs|n)$", BATCH),
    (r"height|width|^[hw]$", _IMAGE_SIDE),
    (r"channel", (3, 3, 3)),
    (r"sample|audio|wave", (16000, 16000, 32000)),
    (r"seq|len|token|time|frame", LENGTH),
)


class Hint(NamedTuple):
    """The range of an axis, from somewhere better than a guess."""

    bounds: Bounds
    source: str


Hints = dict[Axis, Hint]


def complete_profiles(
    model: Model, given: Sequence[Profile], guesses: Sequence[Guesses] = ()
) -> tuple[tuple[Profile, ...], list[Finding]]:
    """Profiles with a range for every input, and a finding if any had to be guessed.

    `guesses`, one for each profile, take the place of the usual ones.
    """
    dynamic = dynamic_inputs(model)
    profiles: list[Profile] = []
    guessed: Profile = {}
    for index, partial in enumerate(given or [{}]):
        named = with_wildcards_expanded(model, partial)
        profile = complete_profile(model, named, guesses[index] if guesses else {})
        profiles.append(profile)
        guessed.update((name, profile[name]) for name in dynamic if name not in named)
    if not guessed:
        return tuple(profiles), []
    alike = inputs_by_range(guessed)
    groups = [f"{listed(names, 1 if len(names) > 3 else 3)} {shape}" for shape, names in alike.items()]
    choices = "; ".join(groups[:_MOST_GUESSES_LISTED]) + ("; and more" if len(groups) > _MOST_GUESSES_LISTED else "")
    message = (
        f"No shapes were given for some dynamic inputs, so buildprof chose them (min / opt / max): {choices}. "
        "The engine accepts nothing else. Give your real ones with --min-shapes, --opt-shapes and --max-shapes."
    )
    return tuple(profiles), [Finding("shapes_guessed", message)]


def dynamic_inputs(model: Model) -> list[str]:
    """Those for which a profile has a choice."""
    as_values = shape_inputs(model)
    return [value.name for value in model.inputs if value.name in as_values or static_dims(value) is None]


def with_wildcards_expanded(model: Model, given: Profile) -> Profile:
    names = [value.name for value in model.inputs]
    profile = {name: shape for name, shape in given.items() if name in names}
    for pattern, shape in given.items():
        if not (matches := _matching(pattern, model)):
            raise InputError(f"The model has no input named '{pattern}'. {suggest(pattern, names)}")
        profile = dict.fromkeys(matches, shape) | profile
    return profile


def _matching(pattern: str, model: Model) -> list[str]:
    return [it.name for it in model.inputs if re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), it.name)]


def for_inputs_of(model: Model, given: Profile) -> Profile:
    """The part of shapes that were given for several models."""
    return {pattern: shape for pattern, shape in given.items() if _matching(pattern, model)}


def hints_by_dimension(model: Model, given: Profile, hints: Hints) -> dict[str, Hint]:
    """Those for dimensions that neither the model nor the user has settled, under their names in `Guesses`."""
    given, as_values = with_wildcards_expanded(model, given), shape_inputs(model)
    sums = masks_over_all_tokens(model.inputs) if past_axes(model.inputs) and tokens_axis(model.inputs) else ()
    settled = {dim for it in model.inputs if it.name in given for dim in dims_of(it) or () if is_symbol(dim)}
    return {
        _dimension(value.name, axis, dim): hints[value.name, axis]
        for value in model.inputs
        if value.name not in given and value.name not in as_values
        for axis, dim in enumerate(dims_of(value) or ())
        if (value.name, axis) in hints and not isinstance(dim, int) and dim not in settled
        if not (value.name in sums and axis == len(dims_of(value) or ()) - 1)
    }


def _dimension(name: str, axis: int, dim: Dim) -> str:
    return dim if is_symbol(dim) else f"axis {axis} of {name}"


def complete_profile(model: Model, given: Profile, guesses: Guesses) -> Profile:
    """What `guesses` lacks is guessed, and added to it."""
    given, as_values = with_wildcards_expanded(model, given), shape_inputs(model)
    named: dict[str, Bounds] = {}
    profile, pasts = {}, past_axes(model.inputs)
    caches = {name for name, _ in pasts}
    for value in sorted(model.inputs, key=lambda value: (value.name not in given, value.name not in caches)):
        dims, shape = dims_of(value), given.get(value.name)
        if not value.type.HasField("tensor_type") or dims is None:
            raise InputError(
                f"The input '{value.name}' is not a tensor of known rank, as TensorRT needs. Export it so."
            )
        if value.name in as_values:
            profile[value.name] = _values(value.name, int(dims[0] or 0) if dims else 1, shape)
        elif shape:
            _check(value, dims, shape, named)
            profile[value.name] = shape
        else:
            bounds = []
            for axis, dim in enumerate(dims):
                if not is_symbol(dim) and (own := _dimension(value.name, axis, dim)) in guesses:
                    bounds.append(guesses[own])
                elif (value.name, axis) in pasts:
                    name = dim if is_symbol(dim) else "? past"
                    bounds.append(named.get(name) or guesses.setdefault(name, _PAST))
                else:
                    bounds.append(_bounds(dim, axis, len(dims), named, guesses))
            profile[value.name] = _range(bounds)
    if pasts and (tokens := tokens_axis(model.inputs)) and tokens[0] not in as_values:
        low, opt, high = map(sum, zip(_along(pasts[0], profile), _along(tokens, profile), strict=True))
        for name in set(masks_over_all_tokens(model.inputs)) - given.keys():
            profile[name] = _range([*list(zip(*profile[name].points, strict=True))[:-1], (low, opt, high)])
    return {value.name: profile[value.name] for value in model.inputs}


def _range(axes: Sequence[Sequence[int]]) -> ShapeRange:
    low, opt, high = (tuple(axis[point] for axis in axes) for point in range(3))
    return ShapeRange(low, opt, high)


def _along(axis: Axis, profile: Profile) -> list[int]:
    return [dims[axis[1]] for dims in profile[axis[0]].points]


def _values(name: str, count: int, given: ShapeRange | None) -> ShapeRange:
    if given and len(given.opt) != count:
        raise InputError(
            f"The input '{name}' is a shape itself. Give its {count} values, not {format_dims(given.opt)}."
        )
    ones = (1,) * count
    return ShapeRange(*(given.points if given else (ones, ones, ones)), values=True)


def _check(value: ValueInfoProto, dims: list[Dim], shape: ShapeRange, named: dict[str, Bounds]) -> None:
    declared = f"The input '{value.name}' is {describe_value(value)}"
    if len(shape.opt) != len(dims):
        raise InputError(f"{declared}, of rank {len(dims)}, but {format_dims(shape.opt)} has rank {len(shape.opt)}.")
    for axis, (dim, bounds) in enumerate(zip(dims, zip(*shape.points, strict=True), strict=True)):
        if isinstance(dim, int) and bounds != (dim,) * 3:
            raise InputError(
                f"{declared}: axis {axis} is fixed at {dim}, so {shape} cannot be built. Give {dim} there."
            )
        if is_symbol(dim) and named.setdefault(dim, bounds) != bounds:
            raise InputError(
                f"{declared}, and TensorRT takes every '{dim}' to be one number, but it is given both "
                f"{named[dim]} and {bounds} (min, opt, max). Make them equal, or rename one in the model."
            )


def _bounds(dim: Dim, axis: int, rank: int, named: dict[str, Bounds], guesses: Guesses) -> Bounds:
    if isinstance(dim, int):
        return dim, dim, dim
    name = dim if is_symbol(dim) else ""
    if known := named.get(name) or guesses.get(name):
        return known
    if len(terms := name.split("+")) > 1:  # such as past_sequence_length + sequence_length
        parts = [
            _bounds(int(term) if term.strip().isdigit() else term.strip(), axis, rank, named, guesses) for term in terms
        ]
        low, opt, high = map(sum, zip(*parts, strict=True))
        return low, opt, high
    by_axis = BATCH if axis == 0 else LENGTH if rank < 4 else (3, 3, 3) if axis == 1 else _IMAGE_SIDE
    bounds = next((guess for pattern, guess in _GUESSES_BY_NAME if re.search(pattern, name.lower())), by_axis)
    return guesses.setdefault(name or f"? {bounds}", bounds)


def pinned(model: Model, samples: Sequence[dict[str, Dims]]) -> Model:
    """The model with each input dimension fixed that has one value in all the samples."""
    proto, as_values, fixed = copy_of(model.proto), shape_inputs(model), {}
    for value in proto.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim if value.name not in as_values else ()):
            if len(sizes := {sample[value.name][axis] for sample in samples}) == 1:
                symbol, dim.dim_value = dim.dim_param, sizes.pop()
                if is_symbol(symbol or None):
                    fixed[symbol] = dim.dim_value
    for value in proto.graph.value_info:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in fixed:
                dim.dim_value = fixed[dim.dim_param]
    return model.with_proto(proto)


def profile_points(profiles: Sequence[Profile]) -> list[dict[str, Dims]]:
    """Every input's shape at min, opt and max, for each profile in turn."""
    return [{name: shape.points[point] for name, shape in it.items()} for it in profiles for point in range(3)]
