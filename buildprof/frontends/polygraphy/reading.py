"""Reading a `polygraphy convert` or `polygraphy run` command."""

from __future__ import annotations

import re
from functools import partial

from buildprof.schema.settings import MEMORY_POOLS, TACTIC_SOURCES
from buildprof.util.errors import InputError
from buildprof.util.units import listed

from ..arguments import unknown_flag
from ..command import FlagResult, Reading, choose, other_format, whole_number
from ..trtexec.flags import PREVIEWS
from ..versions import ELEVEN, RTX_RULES, default_previews, default_tactic_sources
from . import flags, values

_ENGINE_SUFFIXES = (".engine", ".plan")
_WEAK_TYPING = ("--fp16", "--bf16", "--int8", "--fp8", "--precision-constraints", "--layer-precisions")
_SHORT = {"v": "--verbose", "q": "--quiet", "h": "--help", "o": "-o"}


def read_polygraphy(reading: Reading) -> None:
    reading.rtx = reading.call.environment.get("POLYGRAPHY_USE_TENSORRT_RTX", "0") != "0"
    if reading.rtx:
        reading.version = RTX_RULES
    elif reading.basis != "stated" and any(word.endswith("_0805") for word in reading.call.words):
        reading.version, reading.basis = (8, 6), "flags"
    reading.set(tf32=reading.rtx, profiling_verbosity="detailed")
    positional, arguments = _arguments(reading)
    while positional and (unknown := reading.unknown_in(positional[0])):
        reading.report_variable("The command", unknown)
        del positional[0]
    subcommand, others = "".join(positional[:1]), positional[1:]
    if subcommand not in ("convert", "run"):
        reading.builds = False
        raise InputError("Of Polygraphy's commands, only `polygraphy convert` and `polygraphy run` build an engine.")
    models = [it for it in others if it.endswith((".onnx", *_ENGINE_SUFFIXES))] or others[:1]
    strays = [it for it in others if it not in models]
    for unknown in filter(None, map(reading.unknown_in, strays)):
        reading.report_variable("The command", unknown)
    reading.report_strays([it for it in strays if not reading.unknown_in(it)])
    if len(models) > 1:
        reading.refuse(
            f"'{models[1]}' is neither a flag nor a flag's value, and the model is '{models[0]}'. Remove one."
        )
    if models:
        reading.take("model", models[0], partial(_model, reading, models[0]))
    reader = _PolygraphyReader(reading)
    for flag, words in arguments:
        reading.take(flag, " ".join(words) or None, partial(reader.read, flag, words))
    reader.finish(subcommand)


def _model(reading: Reading, path: str) -> str:
    if path.endswith((".uff", ".prototxt")):
        raise other_format("UFF and Caffe")
    if path.endswith(_ENGINE_SUFFIXES):
        reading.builds = False
        return "a finished engine, so nothing is built"
    reading.onnx = path
    return "the model"


def _full_name(flag: str) -> str:
    """As argparse has it, any unique start of a name will do."""
    if short := re.fullmatch(r"--?([vqho])\1*", flag):
        return _SHORT[short[1]]
    longer = {flags.SYNONYMS.get(it, it) for it in flags.ARITY if it.startswith(flag)}
    return longer.pop() if flag not in flags.ARITY and len(longer) == 1 else flag


def _arguments(reading: Reading) -> tuple[list[str], list[tuple[str, list[str]]]]:
    positional: list[str] = []
    arguments: list[tuple[str, list[str]]] = []
    room, words = 0, reading.call.words
    for word in words:
        if word.startswith("-") and (unknown := reading.unknown_in(word.partition("=")[0])):
            reading.report_variable("The command", unknown)
            room = 0
        elif re.match("--?[A-Za-z]", word):
            flag, equals, value = word.partition("=")
            arguments.append((_full_name(flag), [value] if equals else []))
            room = 0 if equals else {"": 0, "=": 1, "?": 1, "+": len(words)}[flags.ARITY.get(arguments[-1][0], "+")]
        elif arguments and (given := arguments[-1][1]) and given[-1].count("[") > given[-1].count("]"):
            given[-1] += word  # a shape with spaces in it
        elif room and not (room > 1 and word.endswith(".onnx")):
            arguments[-1][1].append(word)
            room -= 1
        else:
            positional.append(word)
    return positional, arguments


class _PolygraphyReader:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._given: dict[str, list[str]] = {}
        self._shapes: dict[str, list[values.Shapes]] = {flag: [] for flag in ("--input-shapes", *flags.SHAPES)}
        self._types: dict[str, str] = {}
        self._layouts: dict[str, str] = {}

    def read(self, written: str, words: list[str]) -> FlagResult:
        flag, reading = flags.SYNONYMS.get(written, written), self._reading
        if flag not in flags.ARITY:
            return unknown_flag(flag, "polygraphy", flags.ARITY)
        if flag in flags.IRRELEVANT:
            return "irrelevant", flags.IRRELEVANT[flag]
        if flag in flags.UNSUPPORTED:
            return "unsupported", flags.UNSUPPORTED[flag]
        if words and not flags.ARITY[flag]:
            raise InputError("It takes no value. To turn it off, leave it out.")
        if flags.ARITY[flag] and not any(words) and flag not in ("--tactic-sources", "--preview-features"):
            raise InputError("It needs a value.")
        self._given[flag] = words
        if flag in self._shapes:
            self._shapes[flag].append(values.shapes_of(reading, words))
            return "shapes"
        if flag in ("--tensor-dtypes", "--all-tensor-dtypes"):
            self._types = values.types_of(words if flag == "--tensor-dtypes" else [f"*:{words[0]}"])
            return "the types of inputs and outputs"
        if flag in ("--tensor-formats", "--all-tensor-formats"):
            self._layouts = values.layouts_of(words if flag == "--tensor-formats" else [f"*:[{','.join(words)}]"])
            return "the layouts of inputs and outputs"
        if flag == "--output":
            reading.engine = words[0]
            return "where the engine goes"
        if flag == "--iterations":
            reading.test_run["iterations"] = whole_number(words[0], 1)
            return "irrelevant", "only affects the test run"
        if flag in ("--use-gpu", "--compute-capabilities"):
            reading.targets = tuple(f"sm{whole_number(it.replace('.', ''), 0)}" for it in words) or ("current",)
            reading.rtx = True
            return f"builds for {', '.join(reading.targets)}"
        if flag == "--model-type" and words[0] not in ("onnx", "engine"):
            raise InputError(f"buildprof reads only ONNX models, not '{words[0]}'. Export the network as ONNX.")
        if flag in ("--model-type", "--convert-to", "--trt"):
            return "what to read" if flag == "--model-type" else "what to make"
        if flag == "--engine-capability" and words[0].lower() == "safety":
            return "unsupported", "Safety builds need DRIVE OS's own builder: make the final build there."
        _setting(reading, flag, words)
        return None

    def finish(self, subcommand: str) -> None:
        reading, given = self._reading, self._given
        target, output = "".join(given.get("--convert-to", ())), reading.engine or ""
        makes_onnx = target != "trt" if target else output.endswith(".onnx")
        if given.get("--model-type") == ["engine"] or (makes_onnx if subcommand == "convert" else "--trt" not in given):
            reading.builds = False
        elif subcommand == "convert" and not target and not output.endswith(_ENGINE_SUFFIXES):
            reading.report("syntax", "Polygraphy stops unless -o names an .engine or .plan file. Add --convert-to trt.")
        if not reading.values["tf32"] and reading.builds:
            message = "Polygraphy turns TF32 off unless --tf32 is given. trtexec and the API leave it on."
            reading.report("tool_default", message, "note")
        if (gone := [flag for flag in _WEAK_TYPING if flag in given]) and reading.version >= ELEVEN:
            message = (
                f"This TensorRT is strongly typed, so Polygraphy stops at {listed(gone)}. Convert the model instead."
            )
            reading.report("flag_not_in_version", message, "error")
        if "--load-timing-cache" in given and given["--load-timing-cache"] != given.get("--save-timing-cache"):
            message = f"buildprof both reads and updates one timing cache: {reading.values.get('timing_cache')}."
            reading.report("timing_cache_updated", message, "note")
        reading.profiles = values.combine_shapes(self._shapes)
        values.set_formats(reading, self._types, self._layouts)


def _setting(reading: Reading, flag: str, words: list[str]) -> None:
    if flag in flags.SWITCHES:
        reading.set(**{flags.SWITCHES[flag]: True})
    elif flag in flags.BUILDER_FLAGS:
        reading.add("builder_flags", flags.BUILDER_FLAGS[flag])
    elif flag in flags.NUMBERS:
        reading.set_number(flags.NUMBERS[flag], words[0])
    elif flag in flags.CHOICES:
        reading.set(**{flags.CHOICES[flag][0]: choose(words[0], flags.CHOICES[flag][1])})
    elif flag in ("--pool-limit", "--workspace"):
        for word in words if flag == "--pool-limit" else [f"workspace:{words[0]}"]:
            name, _, size = word.rpartition(":")
            pool = choose(name, [it.lower() for it in ("WORKSPACE", *MEMORY_POOLS)]).upper()
            advice = "A bare number is bytes here, but MiB in trtexec. Add a unit, as in workspace:2G."
            reading.set_pool(pool, values.size_of(size), f"In Polygraphy, {word}", advice)
    elif flag == "--tactic-sources":
        chosen = {choose(word, TACTIC_SOURCES) for word in words}
        reading.set(tactic_sources=[it for it in TACTIC_SOURCES if it in chosen])
        if off := [it for it in default_tactic_sources(reading.version) if it not in chosen]:
            message = f"--tactic-sources replaces the default set, so it turns off {listed(off)}. trtexec's edits it."
            reading.report("tactic_sources_replaced", message, "note")
    elif flag == "--preview-features":
        features = dict.fromkeys(default_previews(reading.version), False)
        features |= {choose(word, list(PREVIEWS.values())): True for word in words}
        reading.set(preview_features=list(features.items()))
    elif flag == "--layer-precisions":
        reading.set(layer_precisions=list(values.types_of(words).items()))
    elif flag == "--plugins":
        reading.add("plugins", *words)
    elif flag == "--calibration-cache":
        reading.set(calibration_cache=words[0])
    elif flag == "--use-dla":
        reading.set(dla_core=0)
    elif flag.endswith("timing-cache"):
        reading.set(timing_cache=words[0])
    else:  # the older --strict-types and --obey-precision-constraints
        reading.set(precision_constraints="prefer" if flag == "--strict-types" else "obey")
