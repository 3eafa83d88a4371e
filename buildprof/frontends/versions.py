"""TensorRT's versions, and the builder defaults that go with them."""

from __future__ import annotations

import re

from msgspec.structs import replace

from buildprof.schema.settings import TACTIC_SOURCES, Settings
from buildprof.util.errors import InputError

Version = tuple[int, int]
OLDEST: Version = (0, 0)
NEVER: Version = (99, 0)
ELEVEN: Version = (11, 0)
RTX_RULES: Version = (11, 1)  # TensorRT-RTX takes the flags of this trtexec
# In the order in which they are tried for a command that does not say. 10.16 is the last that takes --fp16.
LIKELIEST_FIRST = ((10, 16), (11, 1), ELEVEN, *((10, minor) for minor in range(15, -1, -1)), (8, 6), (9, 3))
_DEFAULTS = {
    "optimization_level": 3,
    "timing_iterations": 1,
    "threads": 1,
    "tiling_level": 0,
    "profiling_verbosity": "layer_names_only",
}


def parse_version(text: str) -> Version:
    """From 10.3.0.26, from a bare major version, or from trtexec's banner: v8601, v100300."""
    if banner := re.fullmatch(r"v?(?:(\d)(\d)|(\d\d)(\d\d))\d\d", text.strip(), re.ASCII):
        return int(banner[1] or banner[3]), int(banner[2] or banner[4])
    match = re.fullmatch(r"v?(\d\d?)(?:\.(?:(\d\d?)|x)(?:\.\w+)*)?", text.strip(), re.ASCII)
    if not match or int(match[1]) < 5:
        raise InputError(f"'{text}' is not a TensorRT version. Write it like 8.6, 10.13 or 11.")
    major = int(match[1])
    if match[2]:
        return major, int(match[2])
    return max((it for it in LIKELIEST_FIRST if it[0] == major), default=(major, 0))


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def known_tactic_sources(version: Version) -> tuple[str, ...]:
    return TACTIC_SOURCES if version < ELEVEN else TACTIC_SOURCES[3:]


def default_tactic_sources(version: Version) -> tuple[str, ...]:
    return TACTIC_SOURCES if version < (10, 0) else TACTIC_SOURCES[3:]


def default_previews(version: Version) -> tuple[str, ...]:
    return ("FASTER_DYNAMIC_SHAPES_0805", "DISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805") if version < (10, 0) else ()


def effective(settings: Settings, version: Version) -> Settings:
    """The settings with the builder's defaults spelled out and sets in order, so that equal builds compare equal."""
    sources = default_tactic_sources(version) if settings.tactic_sources is None else settings.tactic_sources
    previews = sorted(dict(settings.preview_features).items())
    return replace(
        settings,
        **{name: value for name, value in _DEFAULTS.items() if getattr(settings, name) is None},
        tactic_sources=tuple(source for source in TACTIC_SOURCES if source in sources),
        strongly_typed=settings.strongly_typed or version >= ELEVEN,
        builder_flags=tuple(sorted(set(settings.builder_flags))),
        memory_pools=tuple(sorted(dict(settings.memory_pools).items())),
        preview_features=tuple((name, on) for name, on in previews if on != (name in default_previews(version))),
    )
