"""Settings as the arguments of trtexec, or of TensorRT-RTX's tool."""

from __future__ import annotations

import re
from collections.abc import Sequence
from decimal import Context, Decimal
from typing import Any

from buildprof.schema.settings import Rules, split_format
from buildprof.schema.shapes import POINTS, Profile, format_point
from buildprof.trt_worker.network import selects

from ..versions import ELEVEN, Version, default_tactic_sources, known_tactic_sources
from . import flags

_FLAG_OF = {
    **{name: flag for flag, name in (flags.SWITCHES | flags.NUMBERS | flags.TEXTS).items()},
    **{name: flag for flag, name in (flags.RULES | flags.FORMATS).items()},
    **{name: flag for flag, (name, _) in flags.CHOICES.items()},
}


def write_trtexec(
    onnx: str, engine: str, changes: dict[str, Any], profiles: Sequence[Profile], version: Version, *, rtx: bool
) -> tuple[list[str], list[str]]:
    """The words of the command, and the names of the settings that it cannot express."""
    words = ["tensorrt_rtx" if rtx else "trtexec", f"--onnx={onnx}", f"--saveEngine={engine}"]
    left_out = []
    if len(profiles) > 1 and not flags.takes(version, "--profile"):
        profiles, left_out = profiles[:1], ["more than one profile"]
    for index, profile in enumerate(profiles):
        if len(profiles) > 1:
            words.append(f"--profile={index}")
        words += _shapes(profile)
    if any("," in name or "'" in name for profile in profiles for name in profile):
        left_out.append("the shapes of an input with a comma or quote in its name")
    changes = changes if rtx else {"timing_iterations": 1} | changes
    for name, value in changes.items():
        found = _arguments(name, value, version)
        if found is None or not all(flags.takes(version, word.partition("=")[0]) for word in found):
            left_out.append(name)
        else:
            words += found
    return [*words, "--skipInference"], left_out


def _shapes(profile: Profile) -> list[str]:
    # trtexec 8.6 has no way to write a scalar, and no version needs one: its shape cannot vary.
    shapes = {name: shape for name, shape in profile.items() if shape.opt}
    points = ("opt",) if all(shape.fixed for shape in shapes.values()) else POINTS
    texts = {point: format_point({name: getattr(it, point) for name, it in shapes.items()}) for point in points}
    return [f"--{point}Shapes={text}" for point, text in texts.items() if text]


def _arguments(name: str, value: Any, version: Version) -> list[str] | None:
    if name == "tf32":
        return ["--noTF32"]
    if name == "plugins":
        return [f"--staticPlugins={path}" for path in value]
    if name == "builder_flags":
        found = [flag for flag, builder_flag in flags.BUILDER_FLAGS.items() if builder_flag in value]
        return found if len(found) == len(value) else None
    flag = _FLAG_OF.get(name, "")
    if flag in flags.SWITCHES:
        return [flag]
    if name == "tactic_sources":
        default = default_tactic_sources(version)
        edits = [it for it in known_tactic_sources(version) if (it in value) != (it in default)]
        return ["--tacticSources=" + ",".join(("+" if it in value else "-") + it for it in edits)] if edits else []
    flag, text = _valued(name, flag, value, version)
    return [f"{flag}={text}"] if flag and text else None


def _valued(name: str, flag: str, value: Any, version: Version) -> tuple[str, str | None]:
    if name == "memory_pools":
        return "--memPoolSize", _pools(value, version)
    if name == "preview_features":
        names = {feature: word for word, feature in flags.PREVIEWS.items()}
        known = all(feature in names for feature, _ in value)
        return "--preview", ",".join(("+" if on else "-") + names[it] for it, on in value) if known else None
    if flag in flags.CHOICES:
        return flag, next(word for word, meaning in flags.CHOICES[flag][1].items() if meaning == value)
    if name == "layer_output_types" and any("*" in layer for layer, _ in value):
        # buildprof's wildcard reaches only float tensors. trtexec's also forces INT64 ones, and the outputs of Casts.
        return flag, None
    if flag in flags.RULES:
        return flag, _rules(value, version, devices=name == "layer_devices")
    if flag in flags.FORMATS:
        if version >= ELEVEN:
            return flag, ",".join("+".join(split_format(text)[1]) for _, text in value)
        return flag, ",".join(text for _, text in value) if all(":" in text for _, text in value) else None
    return flag, str(value)


def _pools(pools: list[tuple[str, int]], version: Version) -> str | None:
    """As bare numbers of MiB, which every version reads alike."""
    names = {pool: word for word, pool in flags.POOLS.items() if word != "tacticSharedMem" or version >= (10, 0)}
    if not all(pool in names for pool, _ in pools):
        return None
    return ",".join(f"{names[pool]}:{Context(prec=60).divide(Decimal(size), 1 << 20):f}" for pool, size in pools)


def _rules(rules: Rules, version: Version, *, devices: bool) -> str | None:
    """In trtexec an exact name always wins, and among wildcards none has a rank."""
    live = [rule for at, rule in enumerate(rules) if not any(selects(later, rule[0]) for later, _ in rules[at + 1 :])]
    wildcards = [name for name, _ in live if "*" in name]
    if any(re.search(r"[,']|\*.*\*|^(re:|type:|tensor:|#\d)", name) for name, _ in live):
        return None
    if version < (9, 0) and wildcards and (devices or wildcards != ["*"]):
        return None
    if len({value for name, value in live if name in wildcards}) > 1 and "*" in wildcards:
        return None
    return ",".join(f"{name}:{value.upper() if devices else value}" for name, value in live)
