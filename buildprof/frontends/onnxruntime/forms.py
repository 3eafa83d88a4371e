"""Finding the options of onnxruntime's TensorRT provider: in Python, JSON, variables, a config.pbtxt or a scrap."""

from __future__ import annotations

import difflib
import itertools
import re
from typing import Any

from buildprof.schema.findings import Finding
from buildprof.util.errors import InputError
from buildprof.util.units import listed

from ..invocation import Invocation, OptionsForm
from ..scripts.python_script import Call, PythonScript
from ..scripts.python_values import UNKNOWN, constant, is_known, unknown
from ..scripts.shell import QUOTED, REFERENCES, Dialect
from ..scripts.statements import Script
from . import options

Options = dict[str, Any]
_LIKENESS_OF_A_TYPO = 0.9
_NEVER_A_PATH = {*options.BOOLEANS, *options.NUMBERS, "trt_max_workspace_size", "device_id"}
_TRITON_PAIR = re.compile(rf"\bkey\s*:\s*({QUOTED})[\s,;]*value\s*:\s*((?:(?:{QUOTED})\s*)+)")
_TRITON_NAME = re.compile(r"""\bname\s*:\s*["'](\w+)["']""")
_TRITON_KEYS = (options.TRITON_PRECISION, *options.TRITON_NAMES)
_VARIABLE = re.compile(
    rf"""\b({options.VARIABLE_PREFIX}\w+)["'\]]*(?:[ \t]*\n\s*value:|[ \t]*[=:,]|[ \t](?=[\d"']))[ \t]*"""
    rf"""({QUOTED}|\$\(\([^\n]*?\)\)|[^\s"';)]*)"""
)
# name = value as any language writes it, or name|value as onnxruntime_perf_test does.
_LOOSE_PAIR = re.compile(
    rf"""(?:(?P<quote>["'])|\b)(?P<name>trt_\w+|device_id)(?:(?(quote)["']\]?|(?!))\s*,|["']?\]?\s*(?:=>|[:=])(?!=)|\|)"""
    rf"[ \t]*(?P<value>{QUOTED}|(?:(?![ \t]+trt_\w+[|=:])(?:[^,;}}\n#\"']|,(?=[+-]|[^\s,]+:\d)))*)"
)


def find_provider_options(text: str, python: PythonScript | None, dialect: Dialect) -> list[Invocation]:
    if not re.search(rf"trt_|{options.VARIABLE_PREFIX}|{options.PROVIDER}|{'|'.join(_TRITON_KEYS)}|accelerator", text):
        return []
    if python and (found := _in_python(python)):
        return found
    live = re.sub(rf"""(?im)({QUOTED})|(?:^|\s)(?:#|//\s|^::|^@?rem\s).*""", lambda it: it[1] or "", text)
    if found := _in_a_triton_config(live):
        return found
    session = re.search(rf"InferenceSession\(\s*({QUOTED})", live)
    given, variables = _loose_options(live), _variables(live, dialect)
    if given or variables or (session and options.PROVIDER in live):
        return [_session(session[1][1:-1] if session else None, given, variables, "other")]
    return []


def _session(model: Any, given: Options, variables: Options, form: OptionsForm) -> Invocation:
    findings = []
    if given and variables:
        message = (
            f"No effect: {listed(list(variables))}. onnxruntime reads its variables only when it is given no provider "
            "options. Write them as options."
        )
        findings.append(Finding("setting_ignored", message))
    pairs = ({"model": model} if isinstance(model, str) else {}) | (given or variables)
    words = tuple(
        f"{name}={unknown('a list') if isinstance(value, list | dict) else value}" for name, value in pairs.items()
    )
    patterns = (UNKNOWN,) if given or not variables else REFERENCES.values()
    unexpanded = tuple(dict.fromkeys(it for word in words for pattern in patterns for it in pattern.findall(word)))
    form = "environment" if variables and not given else form
    return Invocation("onnxruntime", words, unexpanded, findings=tuple(findings), form=form)


def _in_python(script: PythonScript) -> list[Invocation]:
    variables = {name: it for name, it in script.environment.items() if name.startswith(options.VARIABLE_PREFIX)}
    calls = [call for call in script.calls if call.name in ("InferenceSession", "set_providers", "from_pretrained")]
    models = list(dict.fromkeys(filter(None, map(_model_of, calls))))
    only_model = models[0] if len(models) == 1 else None
    sessions = [(_model_of(call) or only_model, given) for call in calls if (given := _options_of(call)) is not None]
    form: OptionsForm = "python" if calls or not script.is_json else "other"
    if not any(given for _, given in sessions):
        for it in script.dicts:
            if it.get("name") == "tensorrt" and isinstance(it.get("parameters"), dict):  # Triton's config, as JSON
                return [_session(None, it["parameters"], {}, "triton")]
        kept = [it for it in script.dicts if _holds_options(it)][-200:]
        # One that another has taken in is only a step on the way there.
        whole = [it for it in kept if not any(it.keys() < other.keys() for other in kept)]
        sessions = [(only_model, it) for it in whole] or sessions
    if variables and not sessions:
        sessions = [(only_model, {})]
    return [_session(model, given, variables, form) for model, given in sessions]


def _holds_options(value: Options) -> bool:
    """Other libraries have names that start with trt_ too, so one has to be the provider's, or a typo from it."""
    names = [name[:80] for name in value if name.startswith("trt_")]
    return any(difflib.get_close_matches(name, options.KNOWN, 1, _LIKENESS_OF_A_TYPO) for name in names[:50])


def _model_of(call: Call) -> str | None:
    model = next(iter(call.arguments), call.keywords.get("path_or_bytes"))
    return model if call.name == "InferenceSession" and isinstance(model, str) else None


def _options_of(call: Call) -> Options | None:
    """None if the call does not show that it asks for TensorRT."""
    first = {"InferenceSession": 2, "set_providers": 0}.get(call.name, len(call.arguments))
    given = dict(zip(("providers", "provider_options"), call.arguments[first:], strict=False)) | call.keywords
    providers, beside = (
        it if isinstance(it, list) else [it]
        for it in (given.get("providers", given.get("provider")), given.get("provider_options"))
    )
    for provider, separate in itertools.zip_longest(providers, beside):
        match provider, separate:
            case ([options.PROVIDER, found], _) | (options.PROVIDER, found):
                if isinstance(found, dict):
                    return found
                return {} if is_known(found) else {str(found): ""}
    return None


def _in_a_triton_config(text: str) -> list[Invocation]:
    given: Options = {}
    sections = _TRITON_NAME.split(text)
    for name, section in zip(["", *sections[1::2]], sections[::2], strict=True):
        for key, value in _TRITON_PAIR.findall(section):
            if name == "tensorrt" or key[1:-1] in _TRITON_KEYS or key[1:-1] in options.KNOWN - {"device_id"}:
                given[key[1:-1]] = "".join(str(constant(it) or "") for it in re.findall(QUOTED, value))
    if not given and not ("gpu_execution_accelerator" in text and "tensorrt" in sections[1::2]):
        return []
    if re.search(r"""\b(?:platform|backend)\s*:\s*["']tensorflow""", text):
        raise InputError("This configuration is for TensorFlow's TensorRT. Export the model as ONNX, and give that.")
    file = re.search(rf"\bdefault_model_filename\s*:\s*({QUOTED})", text)
    gpu = re.search(r"\bgpus\s*:\s*\[?\s*(\d+)", text)
    return [_session(file[1][1:-1] if file else "model.onnx", given | ({"gpus": gpu[1]} if gpu else {}), {}, "triton")]


def _variables(text: str, dialect: Dialect) -> Options:
    if not (written := _VARIABLE.findall(text)):
        return {}
    script = Script(dialect)
    for line in text.split("\n"):
        script.follow(line)
    found = {}
    for name, value in written:
        words = script.variables.words_or_none(value.rstrip(","))
        found[name] = value if words is None else " ".join(words)
    # Where the script itself sets one, it is also known whether that surely happens.
    return found | {name: it for name, it in script.variables.texts.items() if name in found and " " not in it}


def _loose_options(text: str) -> Options:
    lists = [re.findall(r'"[^"\n]*"|[^\s,][^,]*', it) for it in re.findall(r"\{([^{}]*)\}", text)]
    for keys, values in itertools.pairwise(lists):  # the C API takes them as two arrays
        names = [key.strip('"') for key in keys]
        if len(keys) == len(values) and sum(name in options.KNOWN for name in names) > len(names) / 2:
            return dict(zip(names, (_loose_value(it.strip()) for it in values), strict=True))
    given = {}
    for pair in _LOOSE_PAIR.finditer(text):
        name, written = pair["name"], pair["value"].strip()
        if name in options.KNOWN or pair["quote"]:
            written = written.rstrip(")]") if written.count(")") > written.count("(") else written
            given[name] = _loose_value(written, is_code=bool(pair["quote"]) or name in _NEVER_A_PATH)
    return given if _holds_options(given) else {}


def _loose_value(written: str, *, is_code: bool = True) -> Any:
    """Outside code, as in YAML, a path needs no quotes, and may look like a variable's field."""
    if written in ("nullptr", "NULL"):
        return ""
    value = constant(re.sub(r"(?i)(?<=\d)U?L{1,2}\b", "", written))  # as C++ marks a long number
    if value is not None and is_known(value) and not isinstance(value, list | dict):
        return value
    is_a_truth = written.lower() in ("on", "off", "true", "false")
    is_an_expression = is_code and not is_a_truth and re.match(r"[A-Za-z_(!]|\d+\s*[*<]", written)
    is_a_name = re.fullmatch(r"[A-Za-z_][\w.]*(\(.*\))?", written) and "." not in written[-7:]
    return unknown(written) if is_an_expression or is_a_name else written
