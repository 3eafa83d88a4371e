"""A KV cache that the model itself wrote.

A trained decoder makes no sense of random keys and values, and then magnifies rounding ten to a hundred times.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from buildprof.schema.shapes import Dims

from ..model import Model, dims_of
from ..shapes.kv_cache import masks_over_all_tokens, past_axes, tokens_axis
from .onnxruntime_run import Arrays, run_each
from .sample_inputs import Sampler

_TOKENS = 19


def prefilled(model: Model, like: Mapping[str, Dims], sample: Sampler) -> Arrays:
    """What a short prompt leaves in each of the cache's inputs. Empty unless the model can run on one."""
    pasts, tokens = dict(past_axes(model.inputs)), tokens_axis(model.inputs)
    declared = {value.name: dims_of(value) or [] for value in model.inputs}
    if not (pasts and tokens) or isinstance(declared[tokens[0]][tokens[1]], int):
        return {}
    length = declared[tokens[0]][tokens[1]]
    sizes = {
        (name, at): _TOKENS for name, dims in declared.items() for at, it in enumerate(dims) if it and it == length
    }
    sizes |= {(name, len(like[name]) - 1): _TOKENS for name in masks_over_all_tokens(model.inputs)}
    sizes |= {tokens: _TOKENS} | dict.fromkeys(pasts.items(), 0)
    shapes = {name: tuple(sizes.get((name, at), it) for at, it in enumerate(dims)) for name, dims in like.items()}
    (outputs,) = run_each(model, [sample(shapes, False)])
    if isinstance(outputs, Exception):
        return {}
    grown = {name: (*shapes[name][:axis], _TOKENS, *shapes[name][axis + 1 :]) for name, axis in pasts.items()}
    presents = [it for it in outputs.values() if it.shape in grown.values() and np.isfinite(it).all()]
    # Exporters give them back in the order in which they take them.
    return dict(zip(grown, presents, strict=True)) if [it.shape for it in presents] == [*grown.values()] else {}


def with_history(feeds: Arrays, history: Arrays, model: Model) -> Arrays:
    """It is repeated to fill each cache, but for the first token, on which attention rests."""
    filled = dict(feeds)
    for name, past in past_axes(model.inputs):
        places = [np.arange(size) % held for size, held in zip(feeds[name].shape, history[name].shape, strict=True)]
        places[past][1:] = 1 + np.arange(len(places[past][1:])) % (_TOKENS - 1)
        filled[name] = history[name][np.ix_(*places)].astype(feeds[name].dtype)
    return filled
