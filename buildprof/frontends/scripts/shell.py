"""Splitting a line into words as sh, cmd.exe or PowerShell would, but forgiving what pasting does. Nothing is run."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from buildprof.util.errors import InputError

Dialect = Literal["sh", "cmd", "powershell"]
DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212\uff0d"
FLAG_START = rf"[-{DASHES}]{{1,3}}[A-Za-z]"
QUOTED = r""""(?:[^"\\\n]|\\.)*"|'[^'\n]*'"""  # as JSON, YAML and most languages write a text
_DOUBLE, _SINGLE = "\u201c\u201d\u201e\u2033", "\u2018\u2019\u201a\u2032"
_CLOSERS = {'"': '"', "'": "'"} | dict.fromkeys(_DOUBLE, f'{_DOUBLE}"') | dict.fromkeys(_SINGLE, f"{_SINGLE}'")
_BRACED = r"\$\{(?:[^{}]|\{[^{}]*\})*\}"
_SUBSTITUTION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_PLACEHOLDER = r"\{\{[^{}]*\}\}|\{[A-Za-z_][\w.]*\}|<[A-Za-z_][\w./-]*>"  # of a template, or of a manual
# Whatever stands for a value that is written elsewhere.
REFERENCES: dict[Dialect, re.Pattern[str]] = {
    "sh": re.compile(rf"{_BRACED}|{_SUBSTITUTION}|\$(?i:env:)?(?:\w+|[@*<])|`[^`\s][^`]*`|{_PLACEHOLDER}"),
    "powershell": re.compile(rf"{_BRACED}|{_SUBSTITUTION}|\$(?i:env:|script:|global:)?\w+|(?<!\S)@\w+(?!\S)"),
    "cmd": re.compile(r"%[A-Za-z_]\w*%|%(?:~[a-z]*\d|[\d*])|%%~?\w+|![A-Za-z_]\w*!"),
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


def _unit(dialect: Dialect) -> re.Pattern[str]:
    reference, escape = REFERENCES[dialect].pattern, {"sh": r"\\", "powershell": "`", "cmd": r"\^"}[dialect]
    if dialect == "cmd":
        return re.compile(rf'(?P<double>"[^"]*")|(?P<reference>{reference})|{escape}[^%]')
    double = rf'"(?:{escape}.|{reference}|(?!{reference})[^"{escape}])*"'
    return re.compile(rf"(?P<double>{double})|(?P<reference>{reference})|'[^']*'|{escape}.")


# What no separator can cut: a quoted text, a reference, or an escaped character.
UNITS = {dialect: _unit(dialect) for dialect in REFERENCES}


@dataclass
class Words:
    words: list[str] = field(default_factory=list)
    unexpanded: list[str] = field(default_factory=list)  # variables and substitutions, which stay as they are written
    end: int = 0


def blanked(text: str, dialect: Dialect) -> str:
    """The text with each of its units blanked, so that a search finds only what the shell itself acts on."""
    return UNITS[dialect].sub(lambda it: "\0" * len(it[0]), text)


def cut(text: str, separator: str, dialect: Dialect) -> list[str]:
    """The parts between those separators that are outside quotes and parentheses."""
    parts, depth, start = [], 0, 0
    for match in re.finditer(rf"[()]|{separator}", blanked(text, dialect)):
        depth += {"(": 1, ")": -1}.get(match[0], 0)
        if depth == 0 and match[0] not in "()":
            parts.append(text[start : match.start()])
            start = match.end()
    return [part.strip() for part in (*parts, text[start:]) if part.strip()]


def joined(words: Iterable[str], dialect: Dialect = "sh") -> str:
    """A line that splits into these words, with the references in them still live."""

    def quoted(word: str) -> str:
        parts = re.split(f"({REFERENCES[dialect].pattern})", word.replace("\n", " "))
        return "".join(f'"{it}"' if at % 2 else shlex.quote(it) for at, it in enumerate(parts) if it) or "''"

    return " ".join(map(quoted, words))


def split(line: str, dialect: Dialect, start: int = 0) -> Words:
    """The words from `start` to the end of that command."""
    found, at = Words(), start
    word: str | None = None
    while at < len(line):
        char = line[at]
        gap = _STRAY_CONTINUATION.match(line, at) or _REDIRECTION.match(line, at)
        if char.isspace() or (gap and not (char == "<" and REFERENCES[dialect].match(line, at))):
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
    if variable := REFERENCES[dialect].match(line, at):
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
        elif expands and dialect == "powershell" and line[at] == "`":
            text, step = line[at + 1 : at + 2], 2
        elif expands and dialect != "powershell" and (run := _BACKSLASHES_AND_QUOTE.match(line, at)):
            text, step = run[0], len(run[0])
            if run[1]:  # before a quote they pair up, and one that is left over escapes it
                pairs, odd = divmod(len(run[1]), 2)
                text, step = "\\" * pairs + ('"' if odd else ""), 2 * (pairs + odd)
        elif expands and (variable := REFERENCES[dialect].match(line, at)):
            found.unexpanded.append(variable[0])
            text, step = variable[0], len(variable[0])
        parts.append(text)
        at += step
    raise InputError(f"A quote is never closed, at: {line[opening : opening + 60]}. Is the command cut short?")
