"""A line's frame is whatever Docker, mpirun, a CI system or the user's own logger wrote before the line itself.

No list of them is kept. The first lines whose own start can be told show the shape of the frame, for all the rest.
"""

from __future__ import annotations

import functools
import re

from .clock import BORROWED
from .loggers import ISO

FRAME_MARK = "\x1f"  # stands on both sides of a frame that is known for certain, such as the fields of a JSON line
_LONGEST = 300
_TOKEN = re.compile(r"(?P<word>[\w.+-]+)|(?P<space>\s+)|.", re.DOTALL)
_STAMP = re.compile(rf"{ISO}(?:[.,]\d{{1,9}})?", re.ASCII)
_LEVEL = re.compile(
    r"(?<![\w-])(?:(?i:(?P<V>verbose|debug|trace)|(?P<I>info|notice)|(?P<W>warn|warning)"
    r"|(?P<E>err|error|internal_error|critical|fatal))|(?P<glog>[IWEF])\d{4})(?![\w-])"
)
# What changes from one line of a source to the next.
_PASSING = re.compile(
    rf"{ISO}[\d.,]*(?:Z|[+-]\d\d:?\d\d)?|(?:[A-Z][a-z]{{2}} +\d+ )?\d+:\d\d:\d\d[\d.,]*|\d+\.\d+|\w+\.\w+:\d+"
    rf"|\d+/\d+/\d+-?|std(?:out|err)(?: [FP]\b)?|\b\d\d[OE]\b|{_LEVEL.pattern}|\s+"
)


def shape_of(frame: str) -> re.Pattern[str] | None:
    """A pattern for frames with this punctuation."""
    if len(frame) > _LONGEST:
        return None
    parts = {"word": r"[\w.+-]+(?![\w.+-])", "space": r"\s+(?!\s)"}
    tokens = [parts.get(token.lastgroup or "") or re.escape(token[0]) for token in _TOKEN.finditer(frame.strip())]
    # After punctuation, a space may be the message's own.
    end = parts["space"] if tokens[-1] == parts["word"] and frame[-1].isspace() else r"\s*"
    return re.compile(r"\s*" + "".join(tokens) + end)


@functools.lru_cache(maxsize=256)
def source_in(frame: str) -> str:
    """What names the writer, such as a service or a rank."""
    return _PASSING.sub("", frame).strip("|:[]<>")


def stamp_in(frame: str) -> str:
    stamp = _STAMP.search(frame)
    return BORROWED + stamp[0] if stamp else ""


def severity_in(frame: str) -> str:
    level = _LEVEL.search(frame)
    return (level["glog"] or level.lastgroup or "") if level else ""
