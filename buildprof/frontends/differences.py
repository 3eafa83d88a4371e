"""The settings in which two commands really differ."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from buildprof.schema.settings import Settings

from .command import Command
from .versions import effective

# The likeliest to change a build's time come first, each with the reason why it might.
_WHY = {
    "tactic_sources": "each source adds kernels to time, and JIT convolutions are compiled first",
    "timing_iterations": "each tactic is run this many times",
    "workspace_bytes": "a small workspace rules tactics out before they are timed",
    "optimization_level": "higher levels compile and time more kernels",
    "tiling_level": "higher levels search for longer",
    "build_route": "it changes what the compiler does",
    "fp16": "its kernels are timed as well as FP32's",
    "bf16": "its kernels are timed as well as FP32's",
    "int8": "its kernels are timed as well as FP32's",
    "timing_cache": "tactics in a warm cache are not timed again",
    "tf32": "it changes which kernels are tried",
    "profiling_verbosity": "it only changes what the engine says about its layers",
}


class Difference(Struct, frozen=True):
    setting: str  # a field of Settings, or `shapes`
    first: Any
    second: Any
    why: str = ""


def differences(first: Command, second: Command) -> list[Difference]:
    """After each tool's defaults, so a setting that neither command names can differ."""
    one, other = (effective(it.settings, it.version) for it in (first, second))
    changed = other.changes_from(one)
    found = [
        Difference(name, getattr(one, name), changed[name], _WHY.get(name, ""))
        for name in dict.fromkeys((*_WHY, *Settings.__struct_fields__))
        if name in changed
    ]
    if first.profiles != second.profiles:
        why = "ranges can cost far more than fixed shapes"
        found.append(Difference("shapes", first.profiles, second.profiles, why))
    return found
