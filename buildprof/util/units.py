"""Durations and sizes, as people write and read them."""

from __future__ import annotations

import math
import re
from typing import Literal

from .errors import InputError

Basis = Literal["measured", "lower_bound", "estimated"]

WIDEST_RANGE = 3  # from one end to the other; of a wider one, only one end is worth stating

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_DURATION_PART = rf"{_NUMBER}\s*(ms|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?|d(?:ays?)?)\s*"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(value: str | float, what: str) -> float:
    """Seconds, from a number of them or from text such as `90s`, `10m` or `1h30m`."""
    text = str(value).strip().lower()
    seconds = math.nan
    if not isinstance(value, str) or re.fullmatch(_NUMBER, text):
        seconds = float(value)
    elif re.fullmatch(f"(?:{_DURATION_PART})+", text):
        parts = re.findall(_DURATION_PART, text)
        seconds = sum(float(number) * _SECONDS.get(unit, _SECONDS[unit[0]]) for number, unit in parts)
    if not 0 < seconds < math.inf:
        raise InputError(f"{what}: '{value}' is not a duration above zero. Write it like 90s, 10m or 1h30m.")
    return seconds


def parse_size(value: str | int, what: str) -> int:
    """Bytes, from a number of them or from text such as `512M` or `2GiB`. Units are powers of 1024."""
    if isinstance(value, int) and value > 0:
        return value
    # Text needs a unit: trtexec reads a bare number as MiB and Polygraphy as bytes, so either guess would trap someone.
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])(?:i?b)?|b)", str(value).strip().lower())
    size = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if size <= 0:
        raise InputError(f"{what}: '{value}' is not a size with a unit. Write it like 512MiB or 8G.")
    return size


def format_seconds(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds:.2f} s"
    for unit, size, below in (("s", 1, 120), ("min", 60, 120), ("h", 3600, 72), ("days", 86400, 1000)):
        if seconds / size < below:
            return f"{seconds / size:.1f}".removesuffix(".0") + f" {unit}"
    return "years"


def format_range(low: float, high: float) -> str:
    least, most = format_seconds(low), format_seconds(high)
    return most if least == most else f"{least.removesuffix(' ' + most.rpartition(' ')[2])} to {most}"


def figure(seconds: float, basis: Basis, low: float | None = None, high: float | None = None) -> str:
    if basis == "estimated" and low is not None and high is not None:
        if high <= WIDEST_RANGE * low:
            return format_range(low, high)
        return f"over {format_seconds(low)}" if low >= 0.01 else f"under {format_seconds(high)}"
    return {"measured": "", "lower_bound": "over ", "estimated": "about "}[basis] + format_seconds(seconds)


def format_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: list[str] | tuple[str, ...], most: int = 5) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def shortened(text: str, most: int) -> str:
    """Both ends of a name tell more than its middle."""
    return text if len(text) <= most else f"{text[: (most - 1) // 2]}\u2026{text[-(most // 2) :]}"
