"""The axes of a decoder's inputs that count its past tokens. Only names tell a key-value cache from another input."""

from __future__ import annotations

import re
from collections.abc import Sequence

from onnx import ValueInfoProto

from ..model import dims_of, is_symbol

Axis = tuple[str, int]  # an input's name, and which of its axes
_CACHE = re.compile(r"past|(kv|key|value|[kv])_?cache|cache_?[kv]", re.IGNORECASE)
_OF_THE_ENCODER = re.compile("encoder|cross", re.IGNORECASE)
_MASK = re.compile("mask", re.IGNORECASE)


def past_axes(inputs: Sequence[ValueInfoProto]) -> list[Axis]:
    """Those that are empty in a prefill. One that another input shares is a buffer's length."""
    caches = [it for it in inputs if _CACHE.search(it.name) and not _OF_THE_ENCODER.search(it.name)]
    shared = _symbols([it for it in inputs if it not in caches])
    return [
        (name, axis)
        for name, dims in ((it.name, dims_of(it) or []) for it in caches)
        for axis, dim in enumerate(dims)
        if not isinstance(dim, int) and dim not in shared and "+" not in str(dim)
        if "past" in str(dim).lower() or (len(dims) >= 4 and axis == len(dims) - 2)
    ]


def encoder_axes(inputs: Sequence[ValueInfoProto]) -> list[Axis]:
    """Those that count what an encoder gave: of its states, their mask, and a cache of their keys and values."""
    ranks = {it.name: len(dims_of(it) or []) for it in inputs if _OF_THE_ENCODER.search(it.name)}
    return [(name, 2 if rank == 4 else 1) for name, rank in ranks.items() if 2 <= rank <= 4]


def tokens_axis(inputs: Sequence[ValueInfoProto]) -> Axis | None:
    others = (it for it in inputs if not any(words.search(it.name) for words in (_CACHE, _OF_THE_ENCODER, _MASK)))
    return next(((it.name, 1) for it in others if len(dims_of(it) or []) in (2, 3)), None)


def masks_over_all_tokens(inputs: Sequence[ValueInfoProto]) -> list[str]:
    """Their last axis covers the past and the new tokens, even where the export calls it `past + 1`."""
    shared = _symbols([it for it in inputs if not _MASK.search(it.name)])
    last_dims = {it.name: dims[-1] for it in inputs if _MASK.search(it.name) and len(dims := dims_of(it) or []) > 1}
    return [
        name
        for name, dim in last_dims.items()
        if not isinstance(dim, int) and dim not in shared and not _OF_THE_ENCODER.search(f"{name} {dim}")
    ]


def _symbols(inputs: Sequence[ValueInfoProto]) -> set[str]:
    return {dim for it in inputs for dim in dims_of(it) or [] if is_symbol(dim)}
