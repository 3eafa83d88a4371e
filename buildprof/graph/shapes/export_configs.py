"""The sizes that an exporter's JSON files state: those of Transformers and Diffusers, beside the model."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from onnx import ValueInfoProto

from buildprof.schema.shapes import Profile
from buildprof.util.errors import InputError
from buildprof.util.files import as_text

from ..model import Model, dims_of
from ..ops import INDEX_TYPES
from .kv_cache import Axis, encoder_axes, masks_over_all_tokens, past_axes
from .profiles import LENGTH, Bounds, Hint, Hints

_LONGEST_CONTEXT = 1024  # beyond this, how much of it to build for is a choice of cost
_LARGEST_SIZE, _LARGEST_FILE = 1 << 20, 8 << 20
_SECONDS_OF_AUDIO = (1, 5, 30)
_NARROWEST_IMAGE = 4  # under a longest edge, a very wide image falls short of the shortest
_POSITIONS = ("max_target_positions", "max_position_embeddings", "n_positions")
_VISION_PARTS = ("", "vision_config.", "encoder.")
_CONFIGS = ("config.json", "preprocessor_config.json", "tokenizer_config.json")
_OF_DENOISERS = ("unet/config.json", "transformer/config.json")


class _Stated(NamedTuple):
    size: int
    source: str


class _Config:
    """Empty if it is missing or cannot be read, since a guess can still be made."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name, self._data = name, None
        with contextlib.suppress(OSError, ValueError, RecursionError, InputError):
            if os.path.isfile(path := folder / name) and path.stat().st_size < _LARGEST_FILE:
                data = path.read_bytes()
                self._data = json.loads(data if data.isascii() else as_text(data))

    @property
    def is_read(self) -> bool:
        return isinstance(self._data, dict)

    def get(self, key: str) -> Any:
        value: Any = self._data
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def size(self, *keys: str) -> _Stated | None:
        """By the first of the keys that holds one."""
        return next((_Stated(it, f"{key} in {self.name}") for key in keys if _is_a_size(it := self.get(key))), None)

    def sides(self, *keys: str) -> list[Hint]:
        for key in keys:
            value = self.get(key)
            pair = [value.get("height"), value.get("width")] if isinstance(value, dict) else value
            pair = pair if isinstance(pair, list) else [pair, pair]
            if len(pair) == 2 and all(map(_is_a_size, pair)):
                return [_fixed(it, f"{key} in {self.name}") for it in pair]
        return []


def _is_a_size(value: Any) -> bool:
    return type(value) is int and 0 < value <= _LARGEST_SIZE


def _fixed(size: int, source: str) -> Hint:
    return Hint((size, size, size), source)


def config_folder(model: Path) -> Path:
    """Hugging Face repositories keep their models in onnx/, below the configs."""
    folder = model.parent
    return folder.parent if folder.name == "onnx" and not os.path.exists(folder / "config.json") else folder


def config_files(model: Path) -> list[Path]:
    """Those that may bear on its shapes."""
    folder = config_folder(model.absolute())
    paths = [*(folder / it for it in _CONFIGS), *(folder.parent / it for it in _OF_DENOISERS)]
    return list(filter(os.path.isfile, paths))


def unreadable_configs(model: Path) -> list[Path]:
    return [it for it in config_files(model) if not _Config(it.parent, it.name).is_read]


def stated_sizes(model: Model, given: Profile) -> Hints:
    folder = config_folder(model.source)
    config, preprocessor, tokenizer = (_Config(folder, it) for it in _CONFIGS)
    hints = dict(_tokens(model, given, config, tokenizer))
    for value in model.inputs:
        rank, name = len(dims_of(value) or ()), value.name
        if rank == 4 and ("pixel" in name or "image" in name):
            sides = _resized(preprocessor) or config.sides(*(f"{it}image_size" for it in _VISION_PARTS))
            hints |= {(name, axis): it for axis, it in enumerate(sides, 2)}
            if channels := config.size(*(f"{it}num_channels" for it in _VISION_PARTS)):
                hints[name, 1] = _fixed(*channels)
        elif rank == 4 and name in ("sample", "latent_sample", "hidden_states"):
            hints |= {(name, axis): it for axis, it in enumerate(_diffused(name, folder, config), 2)}
            if channels := config.size("latent_channels" if name == "latent_sample" else "in_channels"):
                hints[name, 1] = _fixed(*channels)
        elif rank == 3 and name == "input_features" and (frames := preprocessor.size("nb_max_frames")):
            hints[name, 2] = _fixed(*frames)
            if features := preprocessor.size("feature_size"):
                hints[name, 1] = _fixed(*features)
        elif rank == 2 and name == "input_values" and (rate := preprocessor.size("sampling_rate")):
            low, opt, high = (rate.size * it for it in _SECONDS_OF_AUDIO)
            seconds = f"{_SECONDS_OF_AUDIO[0]} to {_SECONDS_OF_AUDIO[-1]} s"
            hints[name, 1] = hints["attention_mask", 1] = Hint((low, opt, high), f"{seconds} at {rate.source}")
    return hints


def _resized(preprocessor: _Config) -> list[Hint]:
    if preprocessor.get("do_center_crop") and (cropped := preprocessor.sides("crop_size")):
        return cropped
    if preprocessor.get("do_resize") is False:
        return []
    shortest = preprocessor.size("size.shortest_edge", "size")
    longest = preprocessor.size("size.longest_edge", "max_size")
    source = f"size in {preprocessor.name}"
    if shortest and longest and shortest.size <= longest.size:
        return [Hint((max(1, shortest.size // _NARROWEST_IMAGE), shortest.size, longest.size), source)] * 2
    if shortest and not preprocessor.get("crop_pct") and not preprocessor.sides("size"):
        return [Hint((shortest.size, shortest.size, 2 * shortest.size), f"{source}, for sides up to 2:1")] * 2
    return preprocessor.sides("pad_size", "size", "size.shortest_edge", "size.longest_edge")


def _diffused(name: str, folder: Path, config: _Config) -> list[Hint]:
    """A VAE works at the size of its pipeline's denoiser, which need not be the one that it was trained at."""
    if config.get("latent_channels") is None:
        return config.sides("sample_size")
    levels = config.get("block_out_channels")
    scale = 2 ** (len(levels) - 1) if isinstance(levels, list) and 0 < len(levels) < 8 else 1
    denoisers = (_Config(folder.parent, it).sides("sample_size") for it in _OF_DENOISERS)
    if latents := next(filter(None, denoisers), None):
        return [_fixed(it.bounds[1] * (1 if name == "latent_sample" else scale), it.source) for it in latents]
    pixels = config.sides("sample_size")
    return [_fixed(max(1, it.bounds[1] // (scale if name == "latent_sample" else 1)), it.source) for it in pixels]


def _tokens(model: Model, given: Profile, config: _Config, tokenizer: _Config) -> Iterator[tuple[Axis, Hint]]:
    """A decoder's past and new tokens share its positions."""
    pasts, of_encoder = past_axes(model.inputs), encoder_axes(model.inputs)
    apart = {*(name for name, _ in of_encoder), *(masks_over_all_tokens(model.inputs) if pasts else ())}
    rows = [it.name for it in model.inputs if _is_a_row_of_tokens(it) and it.name not in apart]
    limit = _context(config, tokenizer, "decoder" if pasts or of_encoder else "encoder")
    if not limit or limit.size < 2 or not (ids := next((it for it in model.inputs if "input_ids" in it.name), None)):
        return
    if any(name in given for name, _ in pasts) or ids.name not in rows:
        return
    most, source = limit.size, limit.source
    if pasts:
        names = [it.name for it in model.inputs]
        follows_a_prefill = "use_cache_branch" not in names and any("past" in name for name, _ in of_encoder)
        declared = given[ids.name].max[-1:] if ids.name in given else (dims_of(ids) or [])[-1:]
        usual = 1 if follows_a_prefill else min(LENGTH[2], most // 2)
        most = next((it for it in declared if isinstance(it, int)), usual)
        room = max(limit.size - most, int(follows_a_prefill))
        past: Bounds = (int(follows_a_prefill), min(LENGTH[1], room), room)
        yield from ((axis, Hint(past, source)) for axis in pasts)
        if not follows_a_prefill and most == LENGTH[2]:
            return
        source = "one token a step" if follows_a_prefill else source
    bounds = (1, most if most <= LENGTH[2] else LENGTH[1], most)
    yield from (((name, 1), Hint(bounds, source)) for name in rows)


def _is_a_row_of_tokens(value: ValueInfoProto) -> bool:
    is_whole = value.type.tensor_type.elem_type in INDEX_TYPES
    return len(dims_of(value) or ()) == 2 and ("attention_mask" in value.name or (is_whole and "_ids" in value.name))


def _context(config: _Config, tokenizer: _Config, part: str) -> _Stated | None:
    positions = config.size(*(f"{within}{key}" for within in (f"{part}.", "text_config.", "") for key in _POSITIONS))
    if positions and positions.size % 64 == 2:  # RoBERTa's first two are for padding
        positions = positions._replace(size=positions.size - 2)
    stated = filter(None, (positions, tokenizer.size("model_max_length")))
    least = min(stated, key=lambda it: it.size, default=None)
    return least if least and least.size <= _LONGEST_CONTEXT else None
