"""Commands for NVIDIA's tools that repeat a build."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from buildprof.schema.settings import Settings
from buildprof.schema.shapes import Profile
from buildprof.schema.trials import BuilderInfo

from .onnxruntime.writing import provider_options, write_session
from .polygraphy.writing import write_polygraphy
from .trtexec.writing import write_trtexec
from .versions import ELEVEN, LIKELIEST_FIRST, RTX_RULES, effective, parse_version


def equivalent_commands(
    onnx: str,
    engine: str,
    settings: Settings,
    profiles: Sequence[Profile],
    builder: BuilderInfo,
    *,
    windows: bool = False,
) -> dict[str, str]:
    """A command by tool name, quoted for sh or for cmd.exe. A closing comment names what the tool has no flag for.

    That for onnxruntime is a line of Python. Give no profiles for a static model: trtexec refuses shapes for one.
    """
    rtx = builder.kind == "rtx"
    session = {"onnxruntime": _session(onnx, settings, profiles, builder)}
    version = RTX_RULES if rtx else parse_version(builder.version)
    settings = _as_built(settings, builder)
    if version >= ELEVEN:
        settings = replace(settings, strongly_typed=False)
    differing = effective(settings, version).changes_from(effective(Settings(), version))
    if workspace := differing.pop("workspace_bytes", None):  # to both tools, it is one of the pools
        differing["memory_pools"] = (("WORKSPACE", workspace), *differing.pop("memory_pools", ()))
    trtexec = write_trtexec(onnx, engine, differing, profiles, version, rtx=rtx)
    polygraphy = write_polygraphy(onnx, engine, differing, profiles, version, rtx=rtx)
    if not rtx:
        return {"trtexec": _line(*trtexec, windows), "polygraphy": _line(*polygraphy, windows), **session}
    if numbers := [target.removeprefix("sm") for target in builder.targets]:
        trtexec[0].append(f"--computeCapabilities={','.join(numbers)}")
        polygraphy[0].extend(["--compute-capabilities", *(f"{it[:-1]}.{it[-1]}" for it in numbers)])
    switch = 'set "POLYGRAPHY_USE_TENSORRT_RTX=1" && ' if windows else "POLYGRAPHY_USE_TENSORRT_RTX=1 "
    return {"tensorrt_rtx": _line(*trtexec, windows), "polygraphy": switch + _line(*polygraphy, windows), **session}


def _session(onnx: str, settings: Settings, profiles: Sequence[Profile], builder: BuilderInfo) -> str:
    """The provider has a classic TensorRT of its own, so what this builder lacks is still asked for."""
    version = LIKELIEST_FIRST[0] if builder.kind == "rtx" else min(parse_version(builder.version), LIKELIEST_FIRST[0])
    given, left_out = provider_options(settings, profiles, version)
    remarks = [f"onnxruntime cannot set: {_in_words(left_out)}"] if left_out else []
    if builder.kind == "rtx":
        remarks.append("it builds with classic TensorRT, not TensorRT-RTX")
    return write_session(onnx, given) + (f"  # {'; '.join(remarks)}" if remarks else "")


def _in_words(settings: Sequence[str]) -> str:
    return ", ".join(name.replace("_", " ") for name in settings)


def _as_built(settings: Settings, builder: BuilderInfo) -> Settings:
    """Without what the builder lacks, and so did not apply."""
    fields = Settings.__struct_fields__
    settings = replace(settings, **{name: getattr(Settings(), name) for name in builder.lacks if name in fields})
    # Both tools make up INT8 ranges by themselves.
    return replace(settings, tensor_ranges=tuple(it for it in settings.tensor_ranges if it[0] != "*"))


def _line(words: list[str], left_out: list[str], windows: bool) -> str:
    line = " ".join(map(_quote_for_cmd if windows else shlex.quote, words))
    if not left_out:
        return line
    return f"{line} {'& rem' if windows else '#'} {words[0]} cannot set: {_in_words(left_out)}"


def _quote_for_cmd(word: str) -> str:
    if re.fullmatch(r"[\w+=:./\\-]+", word, re.ASCII):
        return word
    # Quotes do not stop cmd.exe from expanding %NAME%, but a caret outside them does.
    parts = (re.sub(r'(\\*)("|\Z)', lambda it: it[1] * 2 + it[2] * 2, part) for part in word.split("%"))
    return "^%".join(f'"{part}"' if part else "" for part in parts)
