"""Finding the build commands in a paste or a script."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from buildprof.records.errors import InputError
from buildprof.records.findings import Finding

from .shell import DASHES, FLAG_START, Dialect, expand, split

Tool = Literal["trtexec", "tensorrt_rtx", "polygraphy", "driveworks"]
_LONGEST_TEXT, _MOST_WORDS = 500_000, 5000
_SUFFIXES: dict[str, Dialect] = {".sh": "sh", ".bat": "cmd", ".cmd": "cmd", ".ps1": "powershell"}
_TOOL = re.compile(
    r"(?<![\w.-])(?P<tool>trtexec|tensorrt_rtx|tensorrt_optimization|polygraphy)(?:\.exe)?(?P<quote>[\"'\u201d\u2019])?"
    rf"(?=[\s\\^`]+[\"'\u201c\u2018]?(?:{FLAG_START}|(?:convert|run)\s|[$%]))",
    re.IGNORECASE,
)
_TELLING_FLAG = re.compile(rf"(?<!\S)[-{DASHES}]{{1,2}}(?:(?P<trtexec>onnx)|onnxFile|modelType)=")
_BANNER = re.compile(r"^.*?&&&& (?:RUNNING|PASSED|FAILED) ([^#\n]*)#", re.MULTILINE)
_VERSION = re.compile(r"\[TensorRT v(\d{4}|\d{6})\]|TensorRT[-_](\d\d?\.\d\d?)\b")
_COMMENT = re.compile(r"\s*(?:#|::|@?rem\b)", re.IGNORECASE)
_PRINTS = re.compile(r"(?:^|[;&|])\s*@?(?:echo|printf|write-host|write-output)\s[^;&|]*$", re.IGNORECASE)
_SECOND_PROMPT = re.compile(rf"^\s*(?:>+|More\?)\s*(?={FLAG_START})")
_STARTS_WITH_FLAG = re.compile(rf"\s*[\\^`]?(?:(?:--|[{DASHES}]{{1,2}})[A-Za-z]|-[a-z]\s)")
_ASSIGNMENTS: dict[Dialect, re.Pattern[str]] = {
    "sh": re.compile(r"\s*(?:(?:export|local|readonly|ENV|ARG)\s+)?(?P<name>[A-Za-z_]\w*)(?P<more>\+?)="),
    "cmd": re.compile(r'\s*@?set\s+"?(?P<name>\w+)(?P<more>)=', re.IGNORECASE),
    "powershell": re.compile(r"\s*\$(?:env:)?(?P<name>\w+)\s*(?P<more>\+?)=\s*", re.IGNORECASE),
}
# Relative paths are looked for here and beside the script, so these need no real value.
_PLACES = {"PWD": ".", "CD": ".", "PSSCRIPTROOT": ".", "~DP0": ".\\", "HOME": "~", "USERPROFILE": "~"}


@dataclass(frozen=True)
class Invocation:
    tool: Tool
    words: tuple[str, ...]  # after the tool's name
    unexpanded: tuple[str, ...]
    version: str | None  # where a banner or the tool's path gives it
    environment: dict[str, str]
    findings: tuple[Finding, ...]


def find_invocations(text: str, suffix: str = "") -> list[Invocation]:
    if len(text) > _LONGEST_TEXT:
        raise InputError("This is too long for a command or a script. If it is a build log, use `buildprof log`.")
    text = re.sub("[\u200b-\u200d\u2060\ufeff\u00ad\x00]|\x1b\\[[0-9;?]*[A-Za-z]", "", text)
    text = _BANNER.sub(r"\1", re.sub(r"\r+\n|\r", "\n", text))
    dialect = _SUFFIXES.get(suffix.lower()) or _dialect_of(text)
    lines = [line.rstrip() for line in text.split("\n") if not line.lstrip().startswith("```")]
    live = [line for line in lines if not _COMMENT.match(line)]
    after_root_prompts = [line.lstrip().removeprefix("#") for line in lines]
    for candidate, named in ((live, True), (after_root_prompts, True), (live, False)):
        if found := list(_invocations(candidate, dialect, named=named)):
            return found
    raise InputError(
        "There is no trtexec, `polygraphy convert`, `polygraphy run` or tensorRT_optimization command here. "
        "Give one with its flags, in quotes, or name a script as @FILE."
    )


def _dialect_of(text: str) -> Dialect:
    bare = re.sub(r"""("[^"\n]*")|'[^'\n]*'""", lambda it: it[1] or "''", text)
    if re.search(r"(?m)^PS .*>|[ \t]`[ \t]*$|^[ \t]*\$[\w:]+[ \t]*=|\$env:", bare):
        return "powershell"
    if re.search(r"(?mi)\^[ \t]*$|\^%|%[a-z_]\w*%|%~|^@echo|^set \"?\w+=|& rem |^[a-z]:\\[^>\n]*>", bare):
        return "cmd"
    return "sh"


def _logical_lines(lines: list[str], dialect: Dialect) -> Iterator[tuple[str, bool]]:
    """Each line with those that continue it, and whether a continuation mark was missing."""
    parts: list[str] = []
    mended = False
    for line in filter(None, (_SECOND_PROMPT.sub("", line) for line in lines)):
        last, flag = parts[-1] if parts else "", _STARTS_WITH_FLAG.match(line)
        marked = last.endswith(("^", " `", " \\")) or (last.endswith("\\") and dialect == "sh")
        if marked or (flag and last.endswith(("\\", "`"))):
            parts[-1] = last[:-1] + (" " if flag else "")
        elif flag and parts:
            parts[-1], mended = re.sub(r"[\\^`]?\s#.*", "", last) + " ", True
        elif parts:
            yield "".join(parts), mended
            parts, mended = [], False
        parts.append(line)
    yield "".join(parts), mended


def _invocations(lines: list[str], dialect: Dialect, *, named: bool) -> Iterator[Invocation]:
    variables, growth = dict(_PLACES), 0
    for raw, mended in _logical_lines(lines, dialect):
        line = expand(raw, variables, dialect)
        if (growth := growth + max(0, len(line) - len(raw))) > _LONGEST_TEXT:
            raise InputError("The script's variables grow too long. Give the command with its values written out.")
        _assign(line, variables, dialect)
        at = 0
        while start := _next_command(line, at, named=named):
            tool, before, after = start
            if re.search(r"\s#", before) or _PRINTS.search(before[-500:]):
                break
            found = split(_within_quotes(line, before, after), dialect, after)
            if len(found.words) > _MOST_WORDS:
                raise InputError(f"The command has {len(found.words):,} words. Give only the tool and its flags.")
            version = _VERSION.search(before)
            message = "Some lines have no continuation mark, so a shell would end the command early. All were read."
            yield Invocation(
                tool,
                tuple(re.sub(rf"^(?:[{DASHES}][-{DASHES}]?|-[{DASHES}])(?=[A-Za-z])", "--", it) for it in found.words),
                tuple(dict.fromkeys(found.unexpanded)),
                version and (version[1] or version[2]),
                variables | dict(re.findall(r"\b([A-Z_]+)=\"?([\w,-]+)", before)),
                (Finding("continuation_missing", message, "note"),) if mended else (),
            )
            at = max(found.end, after + 1)
            if line[found.end : found.end + 1] == "#":
                break


def _next_command(line: str, at: int, *, named: bool) -> tuple[Tool, str, int] | None:
    """The tool, the text before its arguments, and where those start."""
    if named and (match := _TOOL.search(line, at)):
        tools: dict[str, Tool] = {"trtexec": "trtexec", "tensorrt_rtx": "tensorrt_rtx", "polygraphy": "polygraphy"}
        return tools.get(match["tool"].lower(), "driveworks"), line[at : match.end()], match.end()
    if not named and (match := _TELLING_FLAG.search(line, at)):
        first = re.compile(rf"(?<!\S){FLAG_START}").search(line, at) or match
        return "trtexec" if match["trtexec"] else "driveworks", line[at : first.start()], first.start()
    return None


def _within_quotes(line: str, before: str, start: int) -> str:
    """The line up to the end of the quotes that the command is in, as in bash -c "..." or in Markdown."""
    for quote in "\"'`":
        opened = before.count(quote) % 2 and not before[: before.rfind(quote)][-1:].isalpha()
        if opened and (end := line.rfind(quote, start)) >= 0:
            return line[:end]
    return line


def _assign(line: str, variables: dict[str, str], dialect: Dialect) -> None:
    """Notes a variable that the script sets to plain text."""
    if not (match := _ASSIGNMENTS[dialect].match(line)):
        for name in re.findall(r"(?i)(?:&&|\|\||\bthen|\belse|\bset|[){])\s*\$?(\w+)\s?\+?=", line):
            variables.pop(name if dialect == "sh" else name.upper(), None)  # only running could tell if this happens
        return
    name, rest = match["name"] if dialect == "sh" else match["name"].upper(), line[match.end() :]
    if dialect == "cmd":
        words = [rest.rpartition('"')[0] if '"' in match[0] else rest]
    else:
        try:
            words = split(rest, dialect).words or [""]
        except InputError:
            words = []
    in_a_branch = line[0].isspace() and name in variables
    if in_a_branch or len(words) != 1 or rest.startswith(("(", "@(")) or (match["more"] and name not in variables):
        variables[name] = {"sh": f"${{{name}}}", "cmd": f"%{name}%", "powershell": f"${name}"}[dialect]
    else:
        variables[name] = (variables[name] if match["more"] else "") + words[0]
