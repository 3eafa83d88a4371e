"""Reading the options of onnxruntime's TensorRT provider."""

from __future__ import annotations

import os
import posixpath
import re
import struct
from collections import defaultdict
from functools import partial
from pathlib import Path

from buildprof.schema.settings import TACTIC_SOURCES
from buildprof.schema.shapes import Profile, parse_profiles
from buildprof.util.errors import InputError
from buildprof.util.units import counted, listed

from ..arguments import unknown_flag
from ..command import FlagResult, Reading, choose, whole_number
from ..paths import locate
from ..trtexec.values import check_shapes, items, read_edits
from ..versions import default_tactic_sources
from . import options

_TRUTHS = {"true": True, "false": False, "1": True, "0": False, "on": True, "off": False}
_TRITON_PRECISIONS = {"FP32": None, "FP16": "fp16", "BF16": "bf16", "INT8": "int8"}


def read_provider_options(reading: Reading) -> None:
    reader = _ProviderReader(reading)
    for word in reading.call.words:
        name, _, value = word.partition("=")
        if unknown := reading.unknown_in(name):
            reading.report_variable("The options' dict", unknown)
        else:
            reading.take(name, value, partial(reader.read, name, value))
    reader.finish()


class _ProviderReader:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._form = reading, reading.call.form
        self._texts: dict[str, str] = {}
        self._on: set[str] = set()
        self._unknown: set[str] = set()

    def read(self, written: str, value: str) -> FlagResult:
        reading = self._reading
        if written == "model":
            reading.onnx = _in_triton_repository(value, reading.folder) if self._form == "triton" else value
            return "the model"
        if self._form == "triton" and written == options.TRITON_PRECISION:
            precision = choose(value, _TRITON_PRECISIONS)
            if precision:
                reading.set(**{precision: True})
            return precision or "FP32, the default"
        names = self._names()
        if written not in names:
            return unknown_flag(written, "Triton" if self._form == "triton" else "onnxruntime", names)
        if self._form == "triton" and written in options.NOT_IN_TRITON:
            message = f"Triton stops at {written}, which its onnxruntime backend does not pass on."
            own = {name: it for it, name in options.TRITON_NAMES.items()}.get(written)
            hint = options.TRITON_PRECISION if written in options.PRECISIONS else own
            reading.report("syntax", f"{message} {f'Use {hint}.' if hint else 'Leave it out.'}")
        name = names[written]
        if reading.unknown_in(value):
            self._unknown.add(name)
            if name == "device_id":
                return "irrelevant", "is not known here; diagnose takes --device"
        elif name in options.BOOLEANS:
            if self._is_on(written, value):
                self._on.add(name)
        elif value:
            self._texts[name] = value
        return self._apply(name, value)

    def _names(self) -> dict[str, str]:
        if self._form == "environment":
            return options.VARIABLES
        triton = {**options.TRITON_NAMES, options.TRITON_PRECISION: "", "gpus": "device_id"}
        return {it: it for it in options.KNOWN} | (triton if self._form == "triton" else {})

    def _is_on(self, written: str, value: str) -> bool:
        on = bool(int(value)) if re.fullmatch("[0-9]{1,9}", value) else choose(value or "0", _TRUTHS)
        if self._form == "python" and value not in ("True", "true", "False", "false"):
            message = f"onnxruntime's Python takes only True or False for {written}, and else runs without TensorRT."
            self._reading.report("syntax", f"{message} Write {on}.")
        elif self._form == "environment" and value and not value.isdigit():
            message = f"onnxruntime takes only a number for {written}, and else skips it and the variables after it."
            self._reading.report("syntax", f"{message} Write {on:d}.")
        return bool(on)

    def _apply(self, name: str, value: str) -> FlagResult:
        reading = self._reading
        if name in options.IRRELEVANT:
            return "irrelevant", options.IRRELEVANT[name]
        if name not in self._on | self._texts.keys() | self._unknown:
            return "off" if name in options.BOOLEANS else "not set"
        if name in options.UNSUPPORTED:
            return "unsupported", options.UNSUPPORTED[name]
        if name in options.DEPENDENT:
            return options.DEPENDENT[name]
        if name in options.SHAPES:
            _by_profile(value)
            return f"{name.split('_')[2]} shapes"
        if name == "device_id":
            reading.device = whole_number(value, 0)
            return f"GPU {value}"
        if name == "trt_max_workspace_size":
            return _read_workspace(reading, value)
        if name in options.SWITCHES:
            reading.set(**{options.SWITCHES[name]: True})
        elif name in options.NUMBERS:
            reading.set_number(options.NUMBERS[name], value)
        elif name == "trt_extra_plugin_lib_paths":
            reading.add("plugins", *filter(None, value.split(";")))
        elif name == "trt_tactic_sources":
            _read_tactic_sources(reading, value)
        else:
            reading.set(preview_features=[(choose(it, [options.PREVIEW]), True) for it in items(value)])
        return None

    def finish(self) -> None:
        reading, on = self._reading, self._on
        reduced = [name for name in options.PRECISIONS.values() if reading.values.get(name)]
        if not reduced and not self._unknown & options.PRECISIONS.keys() and reading.version >= (9, 0):
            reading.set(strongly_typed=True)
            message = "With none of FP16, BF16 and INT8 on, onnxruntime builds a strongly typed network."
            reading.report("implied", message, "note")
        if "trt_dla_enable" in on and {"fp16", "int8"} & set(reduced):
            reading.set(dla_core=max(0, whole_number(self._texts.get("trt_dla_core", "0"))), gpu_fallback=True)
        elif "trt_dla_enable" in on:
            reading.report("setting_ignored", "No effect: trt_dla_enable. A DLA needs FP16 or INT8.")
        if {"trt_engine_hw_compatible", "trt_engine_cache_enable"} <= on:
            reading.set(hardware_compatibility="ampere_plus")
        elif "trt_engine_hw_compatible" in on:
            reading.report("setting_ignored", "No effect: trt_engine_hw_compatible. It needs trt_engine_cache_enable.")
        if "trt_int8_calibration_table_name" in self._texts:
            self._calibration_table(self._texts["trt_int8_calibration_table_name"])
        self._caches()
        reading.profiles = self._profiles()

    def _calibration_table(self, name: str) -> None:
        reading = self._reading
        written = name if re.match(r"\w:", name) else posixpath.join(self._texts.get("trt_engine_cache_path", ""), name)
        if "trt_int8_use_native_calibration_table" in self._on:
            reading.set(calibration_cache=written)
        elif not reading.values.get("int8"):
            reading.report("setting_ignored", f"No effect: the calibration table {name}. INT8 is off.")
        elif os.path.isfile(path := locate(written, reading.folder)):
            reading.set(tensor_ranges=_ranges_in(path))
        else:
            message = (
                f"The calibration table {written} does not exist here, so its scales are left out. Check the path."
            )
            reading.report("config_missing", message, "error")

    def _caches(self) -> None:
        reading, texts = self._reading, self._texts
        if "trt_timing_cache_enable" in self._on:
            # None is begun there: onnxruntime stops at one from another TensorRT, and buildprof's may be another.
            folder = texts.get("trt_timing_cache_path") or texts.get("trt_engine_cache_path") or "."
            place = locate(folder, reading.folder)
            if os.path.isdir(place) and len(files := list(place.glob(options.TIMING_CACHE_FILES))) == 1:
                reading.set(timing_cache=posixpath.join(folder, files[0].name))
        if not (self._on | self._unknown) & {"trt_engine_cache_enable", "trt_dump_ep_context_model"}:
            message = "Every new session builds its engines again. Turn on trt_engine_cache_enable to keep them."
            reading.report("engine_cache_off", message, "note")

    def _profiles(self) -> list[Profile]:
        try:
            given = {name: _by_profile(self._texts.get(name, "")) for name in options.SHAPES}
        except InputError:  # refused already
            return []
        counts = {len(texts) for texts in given.values()} - {0}
        if len(counts) > 1:
            numbers = ", ".join(f"{name} {counted(len(texts), 'profile')}" for name, texts in given.items())
            raise InputError(
                f"The shapes do not agree: {numbers}. Name each input once for each profile, in all three."
            )
        names = [[sorted(check_shapes(it)) for it in texts] for texts in given.values()]
        if names.count(names[0]) < len(names) and not self._unknown & set(options.SHAPES):
            message = (
                "onnxruntime ignores its trt_profile_*_shapes unless all three name the same inputs, and then builds "
                "again for each new shape. Give all three. buildprof copies the missing ones from those given."
            )
            self._reading.report("shapes_incomplete", message)
        return parse_profiles(None, *given.values())


def _read_workspace(reading: Reading, value: str) -> FlagResult:
    """onnxruntime reads the digits at the start, and ignores the rest."""
    if not (digits := re.match("[0-9]{1,20}", value.strip())):
        raise InputError(f"'{value}' is not a number of bytes. Write it like 2147483648.")
    if not int(digits[0]):
        return "the GPU's whole memory"
    advice = "onnxruntime takes a plain number of bytes, such as 2147483648."
    reading.set_pool("WORKSPACE", int(digits[0]), f"In onnxruntime, {value}", advice)
    return None


def _read_tactic_sources(reading: Reading, value: str) -> None:
    edits, default = read_edits(value), default_tactic_sources(reading.version)
    reading.set(tactic_sources=[it for it in TACTIC_SOURCES if it in default or edits.get(it)])
    if kept := [it for it in default if edits.get(it) is False]:
        message = f"No effect: turning off {listed(kept)}. onnxruntime only adds to the default tactic sources."
        reading.report("setting_ignored", message)


def _by_profile(text: str) -> list[str]:
    """An input that is named again is in the next profile."""
    profiles: dict[int, list[str]] = defaultdict(list)
    seen: dict[str, int] = defaultdict(int)
    for item in re.findall(r"(?:\[[^\[\]]*\]|[^,])+", text):
        for name in check_shapes(item):
            profiles[seen[name]].append(item)
            seen[name] += 1
    return [",".join(it) for it in profiles.values()]


def _in_triton_repository(file: str, folder: Path | None) -> str:
    """In the newest version's folder. A model with external data is a folder of that name."""
    versions = [it for it in folder.iterdir() if re.fullmatch("[0-9]{1,9}", it.name)] if folder else []
    if not versions:
        return f"1/{file}"
    newest = max(versions, key=lambda it: int(it.name))
    return f"{newest.name}/{file}/model.onnx" if os.path.isdir(newest / file) else f"{newest.name}/{file}"


def _ranges_in(path: Path) -> list[tuple[str, float]]:
    """The largest magnitude of each tensor, from the table that onnxruntime's calibrator writes."""
    from onnxruntime.quantization.CalTableFlatBuffers.TrtTable import TrtTable  # takes a second to load

    try:
        table = TrtTable.GetRootAs(path.read_bytes(), 0)
        pairs = [(it.Key().decode(), float(it.Value())) for it in map(table.Dict, range(table.DictLength()))]
    except (OSError, ValueError, TypeError, AttributeError, IndexError, struct.error):
        pairs = []
    if not pairs:
        raise InputError(
            f"{path} is not a calibration table of onnxruntime's. "
            "If it is TensorRT's own cache, turn on trt_int8_use_native_calibration_table."
        )
    return [(name, magnitude) for name, magnitude in pairs if magnitude > 0]
