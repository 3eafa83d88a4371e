"""The sizes that a model is handed by those beside it, such as a decoder by its encoder."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from buildprof.schema.shapes import Profile
from buildprof.util.errors import InputError

from ..io.load import load_model
from ..model import Dim, Model, dims_of
from .export_configs import stated_sizes
from .kv_cache import encoder_axes
from .profiles import BATCH, Bounds, Hint, Hints, dynamic_inputs, for_inputs_of, profile_points, with_wildcards_expanded
from .runnable import runnable_profiles
from .shape_inference import shapes_at

_ENCODED = re.compile(r"(encoder_)?last_hidden_state|encoder_(outputs?|hidden_states)")


def sizes_around(model: Model, given: Sequence[Profile], siblings: Sequence[Path]) -> list[Hints]:
    """For each profile, what the configs and the siblings say. `given` may name the siblings' inputs too."""
    if not dynamic_inputs(model):
        return [{} for _ in given or [{}]]
    others = []
    for path in siblings:
        with contextlib.suppress(InputError, OSError):  # which its own run reports
            others.append(load_model(path, hashed=False))
    return [_sizes(model, it, others) for it in given or [{}]]


def _sizes(model: Model, given: Profile, others: Sequence[Model]) -> Hints:
    hints: Hints = {}
    linked: set[tuple[str, int]] = set()
    for other in sorted(others, key=lambda it: _likelihood(it, model), reverse=True):
        if links := {axis: link for axis, link in _links(other, model).items() if axis not in linked}:
            linked |= links.keys()
            with contextlib.suppress(InputError):
                outputs = _output_sizes(other, given, [it for it in others if it is not other])
                where = other.source.name if other.source.parent == model.source.parent else other.source.parent.name
                hints |= {
                    axis: Hint(bounds, f"{link[0]} of {where}")
                    for axis, link in links.items()
                    if (bounds := outputs.get(link)) and bounds != BATCH
                }
    # The configs win: a pipeline's denoiser and its VAE each have a `sample`, of different sizes.
    return hints | stated_sizes(model, with_wildcards_expanded(model, for_inputs_of(model, given)))


def _likelihood(giver: Model, taker: Model) -> tuple[int, bool]:
    """Of several encoders, the nearest on disk, and then one whose width the taker has."""
    folders = zip(giver.source.parent.parts, taker.source.parent.parts, strict=False)
    gives = {(dims_of(it) or [0])[-1] for it in giver.outputs if _ENCODED.fullmatch(it.name)}
    takes = {(dims_of(it) or [0])[-1] for it in taker.inputs if _ENCODED.fullmatch(it.name)}
    return len(list(itertools.takewhile(lambda it: it[0] == it[1], folders))), bool(gives & takes)


def _links(giver: Model, taker: Model) -> dict[tuple[str, int], tuple[str, int]]:
    """From axes of the taker's inputs to those of the giver's outputs."""
    outputs = {it.name: dims_of(it) or [] for it in giver.outputs}
    inputs, also_taken = {it.name: dims_of(it) or [] for it in taker.inputs}, {it.name for it in giver.inputs}
    links = {
        (name, axis): (name, axis)
        for name, dims in inputs.items()
        if name in outputs and name not in also_taken and _agree(dims, outputs[name])
        for axis in range(len(dims))
    }
    encoded = next((name for name, dims in outputs.items() if _ENCODED.fullmatch(name) and len(dims) == 3), None)
    if encoded and not encoder_axes(giver.inputs):
        for name, axis in encoder_axes(taker.inputs):
            links |= {(name, 0): (encoded, 0), (name, axis): (encoded, 1)}
            links |= {(name, 2): (encoded, 2)} if len(inputs[name]) == 3 else {}
    return links


def _agree(left: Sequence[Dim], right: Sequence[Dim]) -> bool:
    pairs = zip(left, right, strict=False)
    return len(left) == len(right) and not any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)


def _output_sizes(model: Model, given: Profile, others: Sequence[Model]) -> dict[tuple[str, int], Bounds]:
    """Worked out from the graph, or else as declared."""
    (profile,), _ = runnable_profiles(model, [for_inputs_of(model, given)], [_sizes(model, given, others)])
    points, sizes = profile_points([profile]), {}
    facts = shapes_at(model, points)
    symbols = [
        {dim: size for it in model.inputs for dim, size in zip(dims_of(it) or (), point[it.name], strict=False) if dim}
        for point in points
    ]
    for value in model.outputs:
        declared = dims_of(value) or []
        shapes = [
            (known and known.dims) or [it if isinstance(it, int) else named.get(it or "", 0) for it in declared]
            for known, named in zip(facts.get(value.name, [None] * 3), symbols, strict=True)
        ]
        for axis, (low, opt, high) in enumerate(zip(*shapes, strict=False)):
            if 0 < low <= opt <= high:
                sizes[value.name, axis] = low, opt, high
    return sizes
