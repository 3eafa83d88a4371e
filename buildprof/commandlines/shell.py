"""Splitting a line into words as sh, cmd.exe or PowerShell would, but forgiving what pasting does. Nothing is run."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from buildprof.records.errors import InputError

Dialect = Literal["sh", "cmd", "powershell"]
DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212\uff0d"
FLAG_START = rf"[-{DASHES}]{{1,3}}[A-Za-z]"
_DOUBLE, _SINGLE = "\u201c\u201d\u201e\u2033", "\u2018\u2019\u201a\u2032"
_CLOSERS = {
    '"': '"',
    "'": "'",
    **dict.fromkeys(_DOUBLE, f'{_DOUBLE}"'),
    **dict.fromkeys(_SINGLE, f"{_SINGLE}'"),
}
_DOLLAR = (
    r"\$\{\{[^{}]*\}\}|\$\{(?P<braced>\w+)(?::?[-=](?P<default>[^{}]*))?\}|\$\{[^{}]*\}|\$(?i:env:)?(?P<name>\w+|[@*])"
)
_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*\)"
_VARIABLES: dict[Dialect, re.Pattern[str]] = {
    "sh": re.compile(rf"{_DOLLAR}|{_SUBSTITUTION}|`[^`\s][^`]*`"),
    "powershell": re.compile(rf"{_DOLLAR}|{_SUBSTITUTION}"),
    "cmd": re.compile(r"%(?P<name>[A-Za-z_]\w*)%|%(?P<braced>~[a-z]*\d|[\d*])|%%~?\w+|![A-Za-z_]\w*!"),
}
_ESCAPES: dict[Dialect, re.Pattern[str]] = {
    # Before anything else, a backslash is taken as part of a Windows path.
    "sh": re.compile(r"\\([ \"'$`*?()\[\]{};&|<>#!,=:])"),
    "cmd": re.compile(r"\^(.)"),
    "powershell": re.compile(r"`(.)"),
}
_STRAY_CONTINUATION = re.compile(rf"[\\^`]{{1,2}}(?=\s*(?:{FLAG_START}|$))")
_REDIRECTION = re.compile(r"""(?:(?<!\S)[\d*&])?(?:>>?|<)(?:&[\d-]|\s*(?:"[^"]*"|'[^']*'|[^\s;&|]*))""")
_BACKSLASHES_AND_QUOTE = re.compile(r'(\\+)"|\\+')
_LONGEST_VALUE = 20_000  # so that variables made of each other cannot fill the memory


@dataclass
class Words:
    words: list[str] = field(default_factory=list)
    unexpanded: list[str] = field(default_factory=list)  # variables and substitutions, which stay as they are written
    end: int = 0


def expand(line: str, variables: Mapping[str, str], dialect: Dialect) -> str:
    """The line with those variables filled in whose values are known."""
    pattern = _VARIABLES[dialect]

    def value_of(match: re.Match[str]) -> str:
        name = match["name"] or match["braced"] or ""
        value = variables.get(name if dialect == "sh" else name.upper(), match.groupdict().get("default"))
        return match[0] if value is None or len(value) > _LONGEST_VALUE else value

    def piece(match: re.Match[str]) -> str:
        if match[0][0] in "'\\" and dialect != "cmd":
            return match[0]
        text = pattern.sub(value_of, match[0])
        keeps_spaces = dialect == "powershell" and match[0][0] == "$" and text != match[0] and " " in text
        return f'"{text}"' if keeps_spaces else text

    escaped = r"\\\$|" if dialect == "sh" else ""
    return re.sub(rf"""{escaped}"[^"]*"|'[^']*'|{pattern.pattern}""", piece, line)


def split(line: str, dialect: Dialect, start: int = 0) -> Words:
    """The words from `start` to the end of that command."""
    found, at = Words(), start
    word: str | None = None
    while at < len(line):
        char = line[at]
        gap = _STRAY_CONTINUATION.match(line, at) or _REDIRECTION.match(line, at)
        if char.isspace() or gap:
            found.words += [] if word is None else [word]
            word, at = None, gap.end() if gap else at + 1
        elif char in "&|" or (char == ";" and dialect != "cmd") or (char == "#" and word is None):
            break
        else:
            text, at = _part(line, at, dialect, found)
            word = (word or "") + text
    found.words += [] if word is None else [word]
    found.end = at
    return found


def _part(line: str, at: int, dialect: Dialect, found: Words) -> tuple[str, int]:
    char = line[at]
    if escape := _ESCAPES[dialect].match(line, at):
        return escape[1], escape.end()
    if variable := _VARIABLES[dialect].match(line, at):
        found.unexpanded.append(variable[0])
        return variable[0], variable.end()
    apostrophe = char in f"'{_SINGLE}" and line[at - 1 : at].isalpha() and line[at + 1 : at + 2].isalpha()
    if char in _CLOSERS and not (apostrophe and (dialect != "sh" or char not in line[at + 1 :])):
        return _quoted(line, at, dialect, found)
    return char, at + 1


def _quoted(line: str, opening: int, dialect: Dialect, found: Words) -> tuple[str, int]:
    closers, at = _CLOSERS[line[opening]], opening + 1
    parts: list[str] = []
    expands = '"' in closers
    while at < len(line):
        if line[at] in closers:
            return "".join(parts), at + 1
        text, step = line[at], 1
        if expands and dialect == "sh" and line.startswith(("\\$", "\\`"), at):
            text, step = line[at + 1], 2
        elif expands and dialect != "powershell" and (run := _BACKSLASHES_AND_QUOTE.match(line, at)):
            count = len(run[1] or "")
            text, step = (
                ("\\" * (count // 2) + '"' * (count % 2), count + count % 2) if count else (run[0], len(run[0]))
            )
        elif expands and (variable := _VARIABLES[dialect].match(line, at)):
            found.unexpanded.append(variable[0])
            text, step = variable[0], len(variable[0])
        parts.append(text)
        at += step
    raise InputError(f"A quote is never closed, at: {line[opening : opening + 60]}. Is the command cut short?")
