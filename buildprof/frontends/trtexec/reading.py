"""Reading a command of trtexec, or of TensorRT-RTX's tool."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from functools import partial

from buildprof.util.errors import InputError
from buildprof.util.units import listed

from ..arguments import Argument, arguments_of, required, unknown_flag
from ..command import FlagResult, Reading, choose, other_format, whole_number
from ..versions import ELEVEN, LIKELIEST_FIRST, NEVER, RTX_RULES, Version, dotted
from . import flags, values

_OTHER_SWITCHES = ("--noTF32", "--best", "--stripAllWeights", "--safe", "--useCudaGraph", "--useGpu", "--useGPU")
_SWITCHES = {*flags.SWITCHES, *flags.BUILDER_FLAGS, *_OTHER_SWITCHES, "--vc", "--weightless"}
_KNOWN = {
    *_SWITCHES,
    *(*flags.NUMBERS, *flags.TEXTS, *flags.CHOICES, *flags.RULES, *flags.FORMATS, *flags.SYNONYMS, *flags.SHAPES),
    *(*flags.IRRELEVANT, *flags.UNSUPPORTED, *flags.OTHER_MODEL_FORMATS),
    *("--onnx", "--saveEngine", "--loadEngine", "--shapes", "--profile", "--useProfile", "--device", "--iterations"),
    *("--memPoolSize", "--workspace", "--tacticSources", "--preview", "--staticPlugins", "--computeCapabilities"),
}
_REPEATABLE = {
    *("--plugins", "--staticPlugins", "--dynamicPlugins", "--setPluginsToSerialize", "--safetyPlugins", "--profile"),
    *("--refPair", "--loadInputs", "--loadRefOutputs", "--output", "--uffInput"),
}
_TAKE_NO_VALUE = _SWITCHES | {"--verbose", "--skipInference", "--buildOnly", "--explicitBatch"}
_WHAT_REPLACED: dict[Version, str] = {
    (9, 0): "Leave it out.",
    (10, 0): "--memPoolSize replaces --workspace, and --skipInference --buildOnly; leave the others out.",
    ELEVEN: "Its networks are strongly typed: convert or quantize the model instead.",
}


def read_trtexec(reading: Reading) -> None:
    arguments = arguments_of(reading, _KNOWN, _TAKE_NO_VALUE)
    if reading.rtx:
        reading.version = RTX_RULES
    else:
        _settle_version(reading, arguments)
        reading.set(timing_iterations=flags.DEFAULT_AVG_TIMING)
    reader = _TrtexecReader(reading)
    for flag, value in arguments:
        reading.take(flag, value, partial(reader.read, flag, value))
    given = Counter(flag for flag, _ in arguments)
    repeatable = _REPEATABLE | set(flags.SHAPES if "--profile" in given else ())
    if repeated := [flag for flag, count in given.items() if count > 1 and flag in _KNOWN - repeatable]:
        message = f"trtexec stops at a flag that is given twice: {listed(repeated)}. The last was used; keep one."
        reading.report("flag_repeated", message)
    reader.finish(set(given))


def _fits(version: Version, flag: str, value: str) -> bool:
    if flag in flags.FORMATS and value:
        return (":" in value) == (version < ELEVEN)
    if flag == "--tacticSources" and re.search("(?i)cublas|cudnn", value):
        return version < ELEVEN
    return version < (10, 0) if flag == "--preview" and "0805" in value else flags.takes(version, flag)


def _settle_version(reading: Reading, arguments: list[Argument]) -> None:
    """Takes the likeliest version that has all the flags, unless one is stated, and says which versions lack any."""
    if reading.basis != "stated":
        candidates = (reading.version, *LIKELIEST_FIRST)
        fitting = max(candidates, key=lambda it: sum(_fits(it, flag, value or "") for flag, value in arguments))
        if fitting != reading.version:
            reading.version, reading.basis = fitting, "flags"
    dropped: dict[Version, list[str]] = defaultdict(list)
    for flag in dict.fromkeys(flag for flag, _ in arguments):
        added, gone = flags.lifetime(flag)
        if reading.version < added:
            message = f"trtexec {dotted(reading.version)} stops at {flag}, which came in {dotted(added)}. Leave it out."
            reading.report("flag_not_in_version", message, "error")
        elif gone != NEVER:
            dropped[gone].append(flag)
        elif not flags.takes(reading.version, flag):
            message = f"trtexec {dotted(reading.version)} stops at {flag}, though earlier and later ones take it."
            reading.report("flag_not_in_version", message, "error")
    for gone, names in sorted(dropped.items()):
        message = (
            f"trtexec {gone[0]} dropped {listed(names, 16)}, and stops at a flag that it lacks. {_WHAT_REPLACED[gone]}"
        )
        if reading.version >= gone:
            reading.report("flag_not_in_version", message, "error")
        elif reading.basis != "stated":
            reading.report("flag_dropped_later", message, "note")


class _TrtexecReader:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._shapes: dict[int, dict[str, str]] = defaultdict(dict)
        self._profile = self._profile_run = 0
        self._run_shapes = ""

    def read(self, written: str, value: str | None) -> FlagResult:
        flag = flags.SYNONYMS.get(written, written)
        if flag not in _KNOWN:
            return unknown_flag(flag, self._reading.call.tool, _KNOWN)
        if flag in flags.OTHER_MODEL_FORMATS:
            raise other_format("UFF and Caffe")
        if flag in flags.IRRELEVANT:
            return "irrelevant", flags.IRRELEVANT[flag]
        if flag in flags.UNSUPPORTED:
            return "unsupported", flags.UNSUPPORTED[flag]
        if flag not in _SWITCHES:
            return self._valued(flag, required(value))
        if value is not None and value.lower() not in ("1", "true", "on", "yes"):
            message = f"{written}={value} is the same as {written}: trtexec ignores the value."
            self._reading.report("value_ignored", f"{message} To turn it off, leave it out.")
        return _switch(self._reading, flag)

    def _valued(self, flag: str, value: str) -> FlagResult:
        reading = self._reading
        if flag == "--onnx":
            reading.onnx = value
            return "the model"
        if flag == "--saveEngine":
            reading.engine = value
            return "where the engine goes"
        if flag == "--loadEngine":
            reading.builds = False
            return "irrelevant", "runs a finished engine, so nothing is built"
        if flag == "--iterations":
            reading.test_run["iterations"] = whole_number(value, 0) or None
            return "irrelevant", "only affects the test run"
        if flag == "--useProfile":
            self._profile_run = whole_number(value, 0)
            return "irrelevant", "only affects the test run"
        if flag == "--device":
            reading.device = whole_number(value, 0)
            return f"GPU {value}"
        if flag == "--computeCapabilities":
            reading.targets = tuple(f"sm{whole_number(it.lower().removeprefix('sm'), 0)}" for it in values.items(value))
            return f"builds for {', '.join(reading.targets)}"
        if flag == "--profile":
            self._profile = whole_number(value, 0)
            return f"the shapes that follow are profile {value}"
        if flag == "--shapes":
            values.check_spelling(reading, flag, value)
            self._run_shapes = value
            return "fixed shapes for the inputs that have no range"
        if flag in flags.SHAPES:
            values.check_spelling(reading, flag, value)
            self._shapes[self._profile][flag] = value
            return f"{flag[2:5]} shapes"
        _setting(reading, flag, value)
        return None

    def finish(self, given: set[str]) -> None:
        reading, settings = self._reading, self._reading.values
        if {"--best", "--stronglyTyped"} <= given or (settings.get("fp8") and settings.get("int8")):
            pair = "--best with --stronglyTyped" if settings.get("strongly_typed") else "FP8 with INT8"
            reading.report("flags_conflict", f"trtexec stops at {pair}. Keep one.", "error")
        typed = settings.get("strongly_typed") or reading.version >= ELEVEN
        if settings.get("dla_core") is not None and not (typed or settings.get("int8") or settings.get("fp16")):
            reading.set(fp16=True)
            reading.report("implied", "--useDLACore turns FP16 on, unless --int8 is given.", "note")
        constrained = settings.get("precision_constraints", "none") != "none"
        if constrained and not given & {"--layerPrecisions", "--layerOutputTypes"}:
            message = "--precisionConstraints binds only layers with a set precision, and --layerPrecisions names none."
            reading.report("constraints_unused", message, "note")
        if "--avgTiming" not in given and not reading.rtx and reading.builds:
            message = (
                "trtexec times each tactic 8 times, where Polygraphy and the API time it once. --avgTiming=1 does so."
            )
            reading.report("tool_default", message, "note")
        if self._run_shapes:
            self._shapes[self._profile_run if self._profile_run in self._shapes else 0]["--shapes"] = self._run_shapes
        if sorted(self._shapes) != list(range(len(self._shapes))):
            raise InputError(
                "--profile: the profiles must be numbered from 0 with no gap, each followed by its shapes."
            )
        reading.profiles = [values.combine_shapes(reading, texts) for _, texts in sorted(self._shapes.items())]


def _switch(reading: Reading, flag: str) -> FlagResult:
    if flag in flags.SWITCHES:
        reading.set(**{flags.SWITCHES[flag]: True})
    elif flag in flags.BUILDER_FLAGS:
        reading.add("builder_flags", flags.BUILDER_FLAGS[flag])
    elif flag == "--noTF32":
        reading.set(tf32=False)
    elif flag == "--best":
        reading.set(fp16=True, int8=True, **({"bf16": True} if reading.version >= (9, 0) else {}))
    elif flag == "--stripAllWeights":
        reading.set(refit=True, strip_weights=True)
    elif flag == "--useCudaGraph":
        reading.test_run["cuda_graph"] = True
        return "irrelevant", "only affects the test run"
    elif flag == "--safe":
        if not any(word.startswith("--useDLACore") for word in reading.call.words):
            return "unsupported", flags.UNSUPPORTED["--consistency"]
        reading.set(dla_standalone=True)
    else:
        reading.targets = ("current",)
        return "builds for this GPU"
    return None


def _setting(reading: Reading, flag: str, value: str) -> None:
    if flag in flags.NUMBERS:
        reading.set_number(flags.NUMBERS[flag], value)
    elif flag in flags.TEXTS:
        reading.set(**{flags.TEXTS[flag]: value})
    elif flag in flags.CHOICES:
        reading.set(**{flags.CHOICES[flag][0]: choose(value, flags.CHOICES[flag][1])})
        if value == "force":
            message = "--sparsity=force also zeroes weights, so its engine is only good for timing."
            reading.report("flag_unsupported", f"{message} buildprof keeps them.")
    elif flag in flags.RULES:
        values.read_rules(reading, flags.RULES[flag], value)
    elif flag in flags.FORMATS:
        values.read_formats(reading, flags.FORMATS[flag], value)
    elif flag == "--staticPlugins":
        reading.add("plugins", value)
    elif flag == "--workspace":
        reading.set_pool("WORKSPACE", values.pool_bytes(value, (8, 6)), f"--workspace={value}", "It is in MiB.")
    elif flag == "--memPoolSize":
        values.read_pools(reading, value)
    elif flag == "--preview":
        reading.set(preview_features=list(values.read_edits(value, flags.PREVIEWS).items()))
    else:
        values.read_tactic_sources(reading, value)
