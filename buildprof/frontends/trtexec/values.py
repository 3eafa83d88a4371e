"""The lists that trtexec's flags take: sizes, edits of sets, per-layer rules, formats and shapes."""

from __future__ import annotations

import re
from collections.abc import Mapping

from buildprof.schema.settings import PRECISIONS, TACTIC_SOURCES, TENSOR_TYPES
from buildprof.schema.shapes import Profile, parse_profiles
from buildprof.util.errors import InputError
from buildprof.util.units import format_bytes, listed

from ..command import Reading, choose
from ..scripts.shell import DASHES
from ..versions import ELEVEN, Version, default_tactic_sources, dotted, known_tactic_sources
from . import flags

_UNITS = {"B": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_MIB = _UNITS["M"]
_SOURCES = {**{it: it for it in TACTIC_SOURCES}, "CUBLASLT": "CUBLAS_LT"}


def items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def pool_bytes(text: str, version: Version) -> int:
    """Up to 9 a unit is ignored. From 10.0 only the last letter counts, and 10.0 takes the result as MiB."""
    match = re.fullmatch(r"((?:\d+(?:\.\d*)?|\.\d+)(?:e\+?\d\d?)?)([a-z]*)", text, re.IGNORECASE | re.ASCII)
    unit = match[2][-1:].upper() if match else ""
    if not match or (unit and unit not in _UNITS and version >= (10, 0)):
        raise InputError(f"'{text}' is not a size. Give a number of MiB, such as workspace:2048.")
    if version < (10, 0) or not unit:
        return int(float(match[1]) * _MIB)
    return int(float(match[1]) * _UNITS[unit] * (_MIB if version == (10, 0) else 1))


def read_pools(reading: Reading, text: str) -> None:
    for item in items(text):
        name, colon, size = item.rpartition(":")
        if not colon:
            raise InputError(f"'{item}' names no pool. Write it like workspace:{item}.")
        pool, count = choose(name, flags.POOLS), pool_bytes(size, reading.version)
        advice = "Write a bare number of MiB, which every version reads alike."
        written = f"In trtexec {dotted(reading.version)}, {item}"
        if size[-1].isalpha() and size[-1].upper() in _UNITS:
            old, middle, new = (format_bytes(pool_bytes(size, it)) for it in ((8, 6), (10, 0), (10, 1)))
            advice = f"It means {old} in 8.6, {middle} in 10.0, and {new} from 10.1. {advice}"
            if _MIB <= count < 1 << 40:
                meant = size[-1].upper() in "MB" or reading.version > (10, 0)
                reading.report("size_unit", f"{item} depends on the version. {advice}", "note" if meant else "warning")
        reading.set_pool(pool, count, written, advice)


def read_edits(text: str, names: Mapping[str, str] = _SOURCES) -> dict[str, bool]:
    edits: dict[str, bool] = {}
    for item in items(text):
        if item[0] not in f"+-{DASHES}":
            raise InputError(f"'{item}' needs a sign: +{item} turns it on, and -{item} off.")
        on = item[0] == "+"
        if edits.setdefault(choose(item[1:], names), on) != on:
            raise InputError(f"'{item[1:]}' is turned both on and off. Keep one.")
    return edits


def read_tactic_sources(reading: Reading, text: str) -> None:
    edits = read_edits(text)
    default, known = default_tactic_sources(reading.version), known_tactic_sources(reading.version)
    reading.set(tactic_sources=[it for it in known if edits.get(it, it in default)])
    if gone := [it for it in edits if it not in known]:
        message = f"trtexec 11 has no tactic source {' or '.join(gone)}, and stops at the name. Leave it out."
        reading.report("flag_not_in_version", message, "error")
    if any(edits.values()) and (kept := [it for it in default if it not in edits]):
        message = (
            f"--tacticSources edits the default set, so {listed(kept)} stay on. "
            "Polygraphy's --tactic-sources replaces the set."
        )
        reading.report("tactic_sources_edited", message, "note")


def read_rules(reading: Reading, name: str, text: str) -> None:
    rules = {}
    for item in items(text):
        layer, _, value = item.rpartition(":")
        if not layer:
            raise InputError(f"'{item}' names no layer. Write it like layer_name:{item}, or *:{item} for all.")
        layer, value = layer.replace("'", ""), value.lower()
        if name == "layer_precisions" and value in TENSOR_TYPES and value not in PRECISIONS:
            reading.report("flag_unsupported", f"The rule {item} is not applied: integer layers keep their own type.")
        elif reading.version < (9, 0) and "*" in layer and (layer != "*" or name == "layer_devices"):
            reading.report("setting_ignored", f"No effect: {item}. Before trtexec 9, a * in a name is no wildcard.")
        else:
            rules[layer] = value
    if "*" in rules and len({value for layer, value in rules.items() if "*" in layer}) > 1:
        message = "Where wildcards overlap, trtexec picks any one. buildprof lets the others win over a bare *."
        reading.report("wildcards_overlap", message)
    # An exact name wins in trtexec, and the last match in Settings.
    reading.set(**{name: sorted(rules.items(), key=lambda rule: (rule[0] != "*", "*" not in rule[0]))})


def read_formats(reading: Reading, name: str, text: str) -> None:
    formats = items(text.lower())
    reading.set(**{name: [("*" if len(formats) == 1 else f"#{at}", it) for at, it in enumerate(formats)]})
    if any((":" in it) == (reading.version >= ELEVEN) for it in formats):
        message = (
            f"trtexec {dotted(reading.version)} stops at '{text}'. A format is fp16:chw up to 10, and chw from 11."
        )
        reading.report("flag_not_in_version", message, "error")


def check_shapes(text: str) -> list[str]:
    """The inputs that the text names."""
    try:
        return list(parse_profiles(text, None, None, None)[0])
    except InputError as error:
        raise InputError(re.sub("^--shapes:?", "It", str(error))) from None


def check_spelling(reading: Reading, flag: str, text: str) -> None:
    check_shapes(text)
    if re.search(r":\s*\[[\d,\s]*\]", text):
        reading.report("syntax", f"trtexec stops at Polygraphy's brackets in {flag}. Write shapes like img:1x3x8x8.")


def combine_shapes(reading: Reading, texts: Mapping[str, str]) -> Profile:
    """One profile, from its shape flags."""
    names = {flag: set(check_shapes(texts[flag])) for flag in flags.SHAPES if flag in texts}
    if uneven := sorted({name for one in names.values() for other in names.values() for name in one - other}):
        message = f"trtexec needs every shape flag to name the same inputs. Some lack {listed(uneven)}: add it there."
        reading.report("shapes_incomplete", message)
    if 0 < len(names) < 3 and list(names) != ["--optShapes"]:
        missing = " and ".join(flag for flag in flags.SHAPES if flag not in names)
        reading.report("shapes_copied", f"{missing} will be copied from the shapes given. Give all three.", "note")
    return parse_profiles(*(texts.get(flag, "") for flag in ("--shapes", *flags.SHAPES)))[0]
