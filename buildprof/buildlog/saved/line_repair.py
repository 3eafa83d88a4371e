"""Getting back the lines that were printed, from a log that was wrapped, run together or stored as JSON."""

from __future__ import annotations

import datetime
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from .frames import FRAME_MARK, shape_of
from .loggers import ISO, REACH, SAMPLE_STAMP, find_prefix
from .milestones import CRASH, KILLED

_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-9;?]{0,40}[A-Za-z]|\(B|[\]_P^][^\x07\x1b]{0,400}(?:\x07|\x1b\\))")

_NEW_LINE = re.compile(
    rf"\[{SAMPLE_STAMP}\] \[|&&&& (?:RUNNING|PASSED|FAILED) |\[TensorRT\] [A-Z_]+: |{ISO}\.\d+ \[[VIWEF]:onnxruntime:"
)
_NEW_BARE_LINE = re.compile(r"(?<=[\s.])(?<!\] )\[[VXIWE!]\] ")
_ENDING = re.compile(r"Killed\s*$|Segmentation fault|Aborted \(core|terminate called|Assertion `")
# Each starts with plain text, which is searched for many times faster than a choice of patterns is.
_INSIDE_A_LINE = [
    re.compile(pattern)
    for pattern in (r"\[(?<=[^\n]\[)(?:\d\d/\d\d/|TensorRT\] |.:onnx)", r"&&&& (?<=[^\n]&&&& )", r"\n\[.\] .*\[.\] ")
]
_LINE_END = re.compile(r"(?:\\r)?\\n\s*$|<br ?/?>\s*$")

_WIDTHS = range(60, 251)
_USUAL_WIDTHS = (72, 80, 100, 120, 132)
_STANDS_ALONE = re.compile(r"&&&& |\[buildprof |\{\"|Traceback |Layer\(|Try (?:in|de)creasing")

_MESSAGE_KEYS = ("message", "msg", "log", "text", "textpayload", "line", "body", "event", "content")
# logfmt, or one line of JSON that is laid out over several.
_QUOTED_MESSAGE = re.compile(rf'(?:(?<!\S)(?:{"|".join(_MESSAGE_KEYS)})=|^\s*"(?:{"|".join(_MESSAGE_KEYS)})": ?)(?=")')
_JSON_LAYOUT = re.compile(r'\s*(?:[][{}],?$|"[\w@.-]{1,100}": )')
_TIME_KEYS = ("time", "timestamp", "ts", "asctime", "date")
_FRAME_KEYS = ("level", "levelname", "severity", "service", "container", "container_name", "pod", "host", "rank", "pid")


def cleaned(line: str) -> str:
    return _TERMINAL_CODE.sub("", line.replace("\x00", "").replace("\ufeff", ""))


def last_line_start(text: str) -> int:
    """Where the last of several lines that were run together starts; 0 if there is only one."""
    has_one = any(hint.search(text) for hint in _INSIDE_A_LINE)
    return max((match.start() for match in _NEW_LINE.finditer(text)), default=0) if has_one else 0


class LineRepair:
    def __init__(self) -> None:
        self.width = 0  # at which the lines were wrapped, if they were
        self.at_words = False  # then the spaces at each break are a guess
        self._longest = 0
        self._held: list[str] = []  # the pieces of a line that may go on in the next batch

    def repaired(self, lines: list[str], *, last: bool = False) -> list[str]:
        if self.width or self._held:
            lines = self._rejoined(lines, last=last)
        text = "\n" + "\n".join(lines)
        if '{"' in text or '{ "' in text:
            lines = [piece for line in lines for piece in _from_json(line)]
        if '="' in text or '": "' in text:
            lines = [piece for line in lines for piece in _unquoted(line)]
        if any(hint.search(text) for hint in _INSIDE_A_LINE):
            lines = [piece for line in lines for piece in _taken_apart(line)]
        return lines

    def note_width(self, lines: list[str]) -> None:
        """Wrapped lines are all within a width, and some run over it."""
        if self._longest > _WIDTHS.stop:
            return
        width = self._longest = max(self._longest, *map(len, lines), 0)
        if width == self.width:
            return
        self.width, self.at_words = 0, False
        if width not in _WIDTHS:
            return
        broken, in_message = [], False
        for line, following in itertools.pairwise(lines):
            in_message = in_message or _starts_a_message(line)
            if in_message := in_message and _runs_over(line, following, width):
                broken.append(line)
        full = sum(len(line) == width for line in broken)
        if len(set(broken)) > 1 or (broken and (width in _USUAL_WIDTHS or _is_left_open(broken[0]))):
            # A few lines that were wrapped between words can be equally long by chance, just short of the real width.
            by_chance = len(broken) < 3 and any(0 < usual - width < 8 for usual in _USUAL_WIDTHS)
            self.width, self.at_words = width, full < 0.6 * len(broken) or by_chance

    def _rejoined(self, lines: list[str], *, last: bool) -> list[str]:
        whole, held, width = [], self._held, self.width
        for line in lines:
            if held and width and _runs_over(held[-1], line, width) and (self.at_words or len(held[-1]) >= width - 2):
                held += [self._lost_between(held[-1], line, width), line]
            else:
                if held:
                    whole.append("".join(held))
                held = [line]
            if len(held) > REACH or not width:
                whole.append("".join(held))
                held = []
        self._held = [] if last else held
        return [*whole, "".join(held)] if last and held else whole

    def _lost_between(self, line: str, following: str, width: int) -> str:
        if not self.at_words:
            return " " * (width - len(line))
        cut_word = len(line) == width and len(line.rpartition(" ")[2] + following.partition(" ")[0]) > width
        return "" if cut_word or re.search(r"[^\W\d]-$| $", line) else " "


def _starts_a_message(line: str) -> bool:
    return line.startswith("&&&& ") or bool(find_prefix(line))


def _runs_over(line: str, following: str, width: int) -> bool:
    """Whether `following` may be the rest of `line`, which had no room for it."""
    if not following or len(line) + 1 + len(following.partition(" ")[0]) < width:
        return False
    if len(line) < width - 1 and following[0].isspace():
        return False
    ended = KILLED.match(following) or (CRASH.match(following) and not following.startswith("Assertion"))
    if ended or _STANDS_ALONE.match(following) or find_prefix(following):
        return False
    prefix = find_prefix(line)
    frame = shape_of(line[: prefix[0]]) if prefix and prefix[0] else None
    return not (frame and frame.match(following))


def _is_left_open(line: str) -> bool:
    return line.count("(") > line.count(")") or line.count("[") > line.count("]")


def _taken_apart(line: str) -> list[str]:
    first = find_prefix(line)
    starts = [match.start() for match in _NEW_LINE.finditer(line)]
    if starts and not (first and first[0] < starts[0] - 1 and len(line[first[1] : starts[0]].split()) > 2):
        del starts[0]  # what comes before it is a frame
    if starts or (first and not first[0] and _NEW_BARE_LINE.search(line, first[1])):
        others = (match.start() for it in (_NEW_BARE_LINE, _ENDING) for match in it.finditer(line, 1))
        starts = sorted({*starts, *(start for start in others if not first or start >= first[1])})
    if not starts:
        return [line]
    return [_LINE_END.sub("", line[start:end]) for start, end in itertools.pairwise([0, *starts, len(line)])]


def _from_json(line: str) -> list[str]:
    start = line.find("{", 0, REACH)
    if start < 0 or not line[start + 1 :].lstrip().startswith('"') or find_prefix(line[:start]):
        return [line]
    try:
        fields = dict(_fields(json.loads(line[start:].rstrip(", "))))
    except (ValueError, RecursionError):
        return [line]
    texts = {key: value for key, value in fields.items() if isinstance(value, str)}
    named = (texts[key] for key in _MESSAGE_KEYS if key in texts)
    message = next(itertools.chain(named, filter(_starts_a_message, texts.values())), None)
    if message is None:
        return [line]
    time = next((_as_stamp(fields[key]) for key in _TIME_KEYS if key in fields), "")
    frame = " ".join([line[:start], time, *(str(fields[key]) for key in _FRAME_KEYS if key in fields)])
    return _framed(frame, message)


def _unquoted(line: str) -> list[str]:
    key = _QUOTED_MESSAGE.search(line, 0, REACH) if '"' in line else None
    if not key:
        return [] if _JSON_LAYOUT.match(line) else [line]
    if line.startswith(FRAME_MARK) or find_prefix(line[: key.start()]):
        return [line]
    try:
        message, _ = json.JSONDecoder().raw_decode(line, key.end())
    except ValueError:
        return [line]
    return _framed(line[: key.start()], message)


def _framed(frame: str, message: str) -> list[str]:
    frame = FRAME_MARK + frame.replace(FRAME_MARK, "")[:REACH] + FRAME_MARK
    return [frame + cleaned(piece) for piece in re.split(r"[\r\n]+", message.replace("\xa0", " ")) if piece]


def _fields(record: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        yield from _fields(value) if isinstance(value, dict) else [(key.lower().lstrip("@_"), value)]


def _as_stamp(time: object) -> str:
    if isinstance(time, int | float) and 1e9 < time < 1e13:  # seconds or milliseconds since 1970
        moment = datetime.datetime.fromtimestamp(time / 1000 if time > 1e11 else time, datetime.timezone.utc)
        return moment.isoformat(timespec="milliseconds")
    return time if isinstance(time, str) and re.match(ISO, time) else ""
