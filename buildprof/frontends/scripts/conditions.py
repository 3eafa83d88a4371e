"""The conditions of sh, cmd.exe and PowerShell that compare known values. Of any other, the answer is None."""

from __future__ import annotations

import fnmatch
import re

from .shell import REFERENCES
from .variables import Variables

_EQUAL = {"=": True, "==": True, "-eq": True, "equ": True, "!=": False, "-ne": False, "neq": False}
_LONGEST = 300


def holds(condition: str, variables: Variables) -> bool | None:
    text = condition.strip()
    if len(text) > _LONGEST:
        return None
    if variables.dialect == "cmd":
        match = re.match(r'(?i)@?if\s+(/i\s+)?(not\s+)?("[^"]*"|[^\s=]+)\s*(==|equ|neq)\s*("[^"]*"|[^\s(]+)', text)
        if not match:
            return None
        one, other = _known(match[3], variables), _known(match[5], variables)
        if one is None or other is None:
            return None
        return _compare("".join(one), match[4], "".join(other), any_case=bool(match[1])) != bool(match[2])
    inner = re.fullmatch(r"\[\[?\s(.*?)\s\]?\]|(?i:(?:else)?if)\s*\((.*)\)", text)
    test = inner and (inner[1] or inner[2])
    if not test or re.search(r"[&|<>;]", test):
        return None
    any_case = variables.dialect == "powershell"
    match _known(test, variables):
        case [left, operator, right] if operator.lower() in _EQUAL and not re.search(r"[*?\[]", right):
            return _compare(left, operator, right, any_case=any_case)
        case ["-n" | "-z" as operator, value]:
            return bool(value) == (operator == "-n")
        case [*negation, value] if any_case and negation in ([], ["-not"]):
            return (value not in ("", "0")) != bool(negation)
    return None


def arm_is_taken(case_word: str, patterns: str, variables: Variables) -> bool | None:
    """Whether an arm of a `case` matches."""
    value, choices = _known(case_word, variables), _known(patterns.replace("|", " "), variables)
    if value is None or choices is None or len(case_word + patterns) > _LONGEST:
        return None
    return any(fnmatch.fnmatchcase("".join(value)[:_LONGEST], pattern) for pattern in choices)


def _known(text: str, variables: Variables) -> list[str] | None:
    words = variables.words_or_none(text)
    return None if words is None or any(map(REFERENCES[variables.dialect].search, words)) else words


def _compare(left: str, operator: str, right: str, *, any_case: bool) -> bool:
    same = left.lower() == right.lower() if any_case else left == right
    return same == _EQUAL[operator.lower()]
