"""What each logger writes before TensorRT's message, and what Docker and CI systems write before that."""

from __future__ import annotations

import json
import re

from ..grammar import CHOSEN, FORMATS, RUNNER

UNMARKED = "-"  # the severity of a line with no logger's prefix
_REACH = 400  # how far into a line a prefix may start
LONGEST_MESSAGE = 1 << 14

# trtexec writes `[V] [TRT]`, and Python's logger `[TRT] [V]`.
_STAMPED = re.compile(r"\[(\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d)\] (?:\[TRT\] )?\[([VIWEF])\] ?(?:\[TRT\] ?)?", re.ASCII)
_BARE = re.compile(r"()\[([VXI])\] (?!\[TRT\])")  # the commonest of `_OTHERS`
_WORKER = re.compile(r" *(\d{1,9}\.\d{1,9})\t([FEWIVP])\t", re.ASCII)
_LEVEL = r"(VERBOSE|DEBUG|INFO|WARNING|WARN|ERROR|INTERNAL_ERROR|CRITICAL|BUG|UNKNOWN)"
_ISO = r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d"
_NAMED_LEVEL = re.compile(
    rf"()(?:\[TensorRT\] |\[TRT\] +|^\[?){_LEVEL}(?::[^:]{{0,60}}\[TensorRT Conversion Context\]:|: |\] )"
)
_LEVEL_HINT = re.compile(r"\[[VXUIWEF!][\]:]|VERBOSE|DEBUG|INFO|WARN|ERROR|CRITICAL|BUG|UNKNOWN")
# Each has a stamp, which may be empty, and a severity. onnxruntime's line has two clocks; the inner one is used.
_OTHERS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        rf"\[({_ISO}) +{_LEVEL}\] ",  # onnxruntime and onnx2trt
        rf"({_ISO}(?:[.,]\d{{1,9}})?) - [^\n]{{1,80}}? - {_LEVEL} - ",  # Python's logging, as Torch-TensorRT sets it
        r"()(?:^|(?<=[\s|]))(?:\[TRT\] )?\[([VXUIWEF!])\](?: \[TRT\])?(?: |$)",  # Polygraphy, and custom loggers
        _NAMED_LEVEL.pattern,
        r"()\[([VIWEF]):onnxruntime:[^\]]{0,200}\] ",
    )
]
_SEVERITIES = {
    **dict.fromkeys(("X", "U", "DEBUG", "UNKNOWN"), "V"),
    **dict.fromkeys(("!", "CRITICAL", "INTERNAL_ERROR", "BUG"), "F"),
}
_WRAPPERS = re.compile(
    rf"(?:\[?{_ISO}[\d.,]{{0,10}}(?:Z|[+-]\d\d:?\d\d)?\]? (?:std(?:out|err) [FP] |\d\d[OE][ +])?"  # Docker and most CI
    r"|\[?\d\d:\d\d:\d\d[\d.]{0,7}\]? "
    r"|#\d{1,5} (?:[\d.]{1,12} )?"  # BuildKit
    r"|[a-z0-9][\w.-]{0,79} {1,40}\| "  # Docker Compose
    r"|\[(?:pod/[^\]]{1,200}|TRT)\] "
    r"|[A-Z][a-z]{2} [ \d]\d \d\d:\d\d:\d\d (?:\S{1,80} \S{1,80}: )?"  # syslog and ts
    r"|\d{1,4}: |> ){1,4}",
    re.ASCII,
)
_UNMISTAKABLE = re.compile("|".join(map(re.escape, ("&&&& ", RUNNER, FORMATS, CHOSEN, "=============== Computing"))))


def split_line(line: str) -> tuple[str, str, str, str]:
    """The line's stamp (empty if it has none), severity and message, and its prefix if later lines may share it."""
    if line.startswith('{"log":'):
        line = _from_docker_json(line)
    if match := _STAMPED.search(line, 0, _REACH) or _BARE.match(line) or _WORKER.match(line):
        start, severity = match.end(), "V" if match[2] == "X" else match[2]
        return match[1], severity, _message(line, start), line[:start]
    hinted = _LEVEL_HINT.search(line, 0, _REACH)
    for prefix in _OTHERS if hinted else ():
        if match := prefix.search(line, 0, _REACH):
            return _split_at(line, match)
    if wrappers := _WRAPPERS.match(line):
        line = line[wrappers.end() :]
        if match := _WORKER.match(line) or _NAMED_LEVEL.match(line):
            return _split_at(line, match)
    known = _UNMISTAKABLE.search(line, 0, _REACH)
    return "", UNMARKED, _message(line, known.start() if known else 0), ""


def _split_at(line: str, prefix: re.Match[str]) -> tuple[str, str, str, str]:
    return prefix[1], _SEVERITIES.get(prefix[2], prefix[2][0]), _message(line, prefix.end()), ""


def _message(line: str, start: int) -> str:
    if len(line) > LONGEST_MESSAGE and not line.startswith("ForeignNode ", start):  # that one lists its members
        return line[start : start + LONGEST_MESSAGE].strip(" \t")
    return line[start:].strip(" \t")


def _from_docker_json(line: str) -> str:
    try:
        return str(json.loads(line)["log"]).rstrip("\r\n")
    except (ValueError, RecursionError):
        return line
