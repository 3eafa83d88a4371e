"""What each logger writes before TensorRT's message, and what Docker and CI systems write before that."""

from __future__ import annotations

import json
import re

UNMARKED = "-"  # the severity of a line with no logger's prefix
_REACH = 400  # how far into a line a prefix may start
_LONGEST_MESSAGE = 1 << 14

# trtexec writes `[V] [TRT]`, and Python's logger `[TRT] [V]`.
_STAMPED = re.compile(r"\[(\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d)\] (?:\[TRT\] )?\[([VIWEF])\] ?(?:\[TRT\] ?)?", re.ASCII)
_WORKER = re.compile(r" *(\d{1,9}\.\d{1,9})\t([FEWIVP])\t", re.ASCII)
_LEVEL = r"(VERBOSE|DEBUG|INFO|WARNING|WARN|ERROR|INTERNAL_ERROR|CRITICAL|BUG|UNKNOWN)"
_ISO = r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d"
# Each has a stamp, which may be empty, and a severity. onnxruntime's line has two clocks; the inner one is used.
_OTHERS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        rf"\[({_ISO}) +{_LEVEL}\] ",  # onnxruntime and onnx2trt
        rf"({_ISO}(?:[.,]\d{{1,9}})?) - [^\n]{{1,80}}? - {_LEVEL} - ",  # Python's logging, as Torch-TensorRT sets it
        r"()(?:^|(?<=[\s|]))(?:\[TRT\] )?\[([VXUIWEF!])\](?: \[TRT\])?(?: |$)",  # Polygraphy, and custom loggers
        rf"()(?:\[TensorRT\] |\[TRT\] +|^\[?){_LEVEL}(?::[^:]{{0,60}}\[TensorRT Conversion Context\]:|: |\] )",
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
_UNMISTAKABLE = re.compile(r"&&&& |-{15} Timing Runner|={15} Computing|\*{15} Autotuning|>{15} Chose")


def split_line(line: str) -> tuple[str, str, str]:
    """The line's stamp (empty if it has none), severity and message."""
    if line.startswith('{"log":'):
        line = _from_docker_json(line)
    if match := _STAMPED.search(line, 0, _REACH) or _WORKER.match(line):
        return match[1], match[2], _message(line, match.end())
    for prefix in _OTHERS:
        if match := prefix.search(line, 0, _REACH):
            return match[1], _SEVERITIES.get(match[2], match[2][0]), _message(line, match.end())
    if wrappers := _WRAPPERS.match(line):
        line = line[wrappers.end() :]
        if match := _WORKER.match(line) or _OTHERS[3].match(line):
            return match[1], _SEVERITIES.get(match[2], match[2][0]), _message(line, match.end())
    known = _UNMISTAKABLE.search(line, 0, _REACH)
    return "", UNMARKED, _message(line, known.start() if known else 0)


def _message(line: str, start: int) -> str:
    if len(line) > _LONGEST_MESSAGE and not line.startswith("ForeignNode ", start):  # that one lists its members
        line = line[:_LONGEST_MESSAGE]
    return line[start:].strip(" \t")


def _from_docker_json(line: str) -> str:
    try:
        return str(json.loads(line)["log"]).rstrip("\r\n")
    except (ValueError, RecursionError):
        return line
