"""Settings as the options of onnxruntime's TensorRT provider."""

from __future__ import annotations

import fnmatch
import json
import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from buildprof.schema.settings import Settings
from buildprof.schema.shapes import POINTS, Profile, format_dims

from ..versions import Version, default_tactic_sources, effective
from . import options

Options = dict[str, bool | int | str]
_OPTION_OF = {name: option for option, name in (options.SWITCHES | options.NUMBERS).items()}


def provider_options(settings: Settings, profiles: Sequence[Profile], version: Version) -> tuple[Options, list[str]]:
    """The options, and the names of the settings that none can express. Both caches are always on."""
    # onnxruntime chooses the typing by the precisions.
    changes = effective(replace(settings, strongly_typed=False), version).changes_from(effective(Settings(), version))
    if changes.get("dla_core") is not None and not changes.pop("gpu_fallback", False):
        changes["a DLA with no GPU fallback"] = True
    found: Options = {}
    left_out = []
    for name, value in changes.items():
        if (more := _options(name, value, version)) is None:
            left_out.append(name)
        found |= more or {}
    shapes = [(name, shape) for profile in profiles for name, shape in profile.items() if shape.opt]
    if any("," in name for name, _ in shapes):
        left_out.append("the shapes of an input with a comma in its name")
    if shapes:
        for option, point in zip(options.SHAPES, POINTS, strict=True):
            found[option] = ",".join(f"{name}:{format_dims(getattr(shape, point))}" for name, shape in shapes)
    return found | {"trt_engine_cache_enable": True, "trt_timing_cache_enable": True}, left_out


def write_session(onnx: str, given: Options) -> str:
    pairs = ", ".join(f"{_literal(name)}: {_literal(value)}" for name, value in given.items())
    providers = f'[("{options.PROVIDER}", {{{pairs}}}), "CUDAExecutionProvider"]'
    return f"onnxruntime.InferenceSession({_literal(onnx)}, providers={providers})"


def _literal(value: bool | int | str) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _options(name: str, value: Any, version: Version) -> Options | None:
    match name, value:
        case _ if name in _OPTION_OF:
            return {_OPTION_OF[name]: value}
        case "workspace_bytes", _:
            return {"trt_max_workspace_size": value}
        case "plugins", _:
            return {"trt_extra_plugin_lib_paths": ";".join(value)}
        case "dla_core", _:
            return {"trt_dla_enable": True, "trt_dla_core": value}
        case "hardware_compatibility", "ampere_plus":
            return {"trt_engine_hw_compatible": True}
        case "calibration_cache", _:
            return {"trt_int8_calibration_table_name": value, "trt_int8_use_native_calibration_table": True}
        case "preview_features", [(options.PREVIEW, True)]:
            return {"trt_preview_features": options.PREVIEW}
        case "tactic_sources", _ if set(default := default_tactic_sources(version)) <= set(value):
            return {"trt_tactic_sources": ",".join(f"+{it}" for it in value if it not in default)}
        case "timing_cache", _:
            *folder, file = re.split(r"[/\\](?=[^/\\]*$)", value)
            if fnmatch.fnmatch(file, options.TIMING_CACHE_FILES):
                return {"trt_timing_cache_path": "".join(folder) or "."}
    return None
