"""The values of a script's variables, as far as they can be known without running it."""

from __future__ import annotations

import contextlib
import fnmatch
import posixpath
import re
from dataclasses import dataclass

from buildprof.util.errors import InputError

from .python_values import constant
from .shell import REFERENCES, UNITS, Dialect, joined, split

Value = str | tuple[str, ...]  # a text or an array. References that are not known stay in it as they were written
_LONGEST_VALUE, _MOST_WORK = 20_000, 1_000_000  # so that variables made of each other cannot fill the memory
# Relative paths are looked for here and beside the script, so these need no real value.
_PLACES = {"PWD": ".", "CD": ".", "PSSCRIPTROOT": ".", "~DP0": ".\\", "HOME": "~", "USERPROFILE": "~"}
_HERE = re.compile(r"\$\((?:pwd|(?!.*\.\.).*\bdirname\b.*(?:\$\{?0|BASH_SOURCE).*)\)")
_NAMED = re.compile(r"[$@%!](?i:env:|script:|global:)?(?P<name>~?\w+)[%!]?")
_PARAMETER = re.compile(
    r"\$\{(?i:env:)?(?P<name>\w+)(?:\[(?P<index>[@*]|\d{1,4})\])?(?:(?P<operator>:?[-=+?]|%%?|##?)(?P<word>.*))?\}"
)
_TESTS_FOR_NO_VALUE = re.compile(r"""(?i)-z\s|-not\b|\(\s*!|not defined|==?\s*(""|'')|\$null""")


@dataclass
class _ScriptBlock:
    condition: str
    runs: bool | None  # None where only running could tell
    earlier: bool | None  # whether a branch before it, of the same if or case, has run
    values: dict[str, Value]
    conditional_of: dict[str, tuple[str, ...]]


class Variables:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.values: dict[str, Value] = {**_PLACES, **({"TRUE": "1", "FALSE": "0"} if dialect == "powershell" else {})}
        self.conditional: list[str] = []  # words that only a condition would have added to the variables read so far
        self._conditional_of: dict[str, tuple[str, ...]] = {}
        self._spelling: dict[str, str] = {}
        self._blocks: list[_ScriptBlock] = []
        self._last_chain_ran: bool | None = None
        self._work = 0

    @property
    def too_large(self) -> bool:
        return self._work > _MOST_WORK

    @property
    def texts(self) -> dict[str, str]:
        return {name: value for name, value in self.values.items() if isinstance(value, str)}

    def get(self, name: str) -> Value | None:
        value, conditional = self.values.get(self._key(name)), self._conditional_of.get(self._key(name), ())
        self.conditional = list(dict.fromkeys((*self.conditional, *conditional)))
        self._work += _size(value or "") + len(self.conditional)
        return None if self.too_large else value

    def set(self, name: str, value: Value | None, *, append: bool = False) -> None:
        """None stands for a value that only running could give."""
        key = self._key(name)
        self._spelling[key] = name
        if append and value is not None:
            before = self.get(name)
            if isinstance(before, tuple) or isinstance(value, tuple):
                value = (*_as_array(before or ()), *_as_array(value))
            else:
                value = (self._reference(key) if before is None else before) + value
        self.values[key] = self._reference(key) if value is None or _size(value) > _LONGEST_VALUE else value
        self._conditional_of[key] = tuple(self.conditional)

    def open_block(self, condition: str, holds: bool | None = None, *, otherwise: bool = False) -> None:
        """`otherwise` makes it an alternative to the block that was closed last."""
        earlier = self._last_chain_ran if otherwise else False
        runs = False if earlier or holds is False else None if earlier is None else holds
        self._work += len(self.values)
        self._blocks.append(_ScriptBlock(condition, runs, earlier, dict(self.values), dict(self._conditional_of)))

    def close_block(self) -> None:
        """What a block that may not have run has changed is no longer known, but what it only added to still is."""
        if not self._blocks:
            return
        block = self._blocks.pop()
        self._last_chain_ran = block.earlier if block.runs is False else block.runs
        if block.runs is False:
            self.values, self._conditional_of = block.values, block.conditional_of
        if block.runs is not None:
            return
        for key, value in list(self.values.items()):
            before = block.values.get(key)
            is_default = before is None and _TESTS_FOR_NO_VALUE.search(block.condition)
            if value == before or (is_default and re.search(rf"(?i)\b{re.escape(key)}\b", block.condition)):
                continue
            if before is not None and (added := _added(before, value)):
                self.values[key], self._conditional_of[key] = before, (*self._conditional_of[key], added)
            else:
                self.values[key] = self._reference(key)

    def expand(self, text: str) -> str:
        """The text with those variables filled in whose values are known."""
        return UNITS[self.dialect].sub(self._expand_unit, text)

    def words(self, text: str) -> list[str]:
        return split(self.expand(text), self.dialect).words

    def words_or_none(self, text: str) -> list[str] | None:
        """None where a quote is never closed."""
        with contextlib.suppress(InputError):
            return self.words(text)
        return None

    def value_of(self, reference: str) -> Value | None:
        if named := _NAMED.fullmatch(reference):
            value = self.get(named["name"])
            return None if value == self._reference(named["name"]) else value  # so that it stays as it is written
        if parameter := _PARAMETER.fullmatch(reference):
            return self._parameter(*parameter.group("name", "index", "operator", "word"))
        return self._substitution(reference) if reference.startswith("$(") else None

    def calculate(self, expression: str) -> str | None:
        """Arithmetic on whole numbers, in which a bare name is a variable."""
        numbers = re.sub(r"\b[A-Za-z_]\w*", lambda it: str(self.get(it[0])), self.expand(expression))
        numbers = numbers.replace("/", "//")
        result = constant(numbers) if re.fullmatch(r"[\d\s()+*/<-]{1,200}", numbers) else None
        return str(result) if isinstance(result, int) else None

    def _key(self, name: str) -> str:
        return name if self.dialect == "sh" else name.upper()

    def _reference(self, name: str) -> str:
        name = self._spelling.get(self._key(name), name)
        return f"%{name}%" if self.dialect == "cmd" else f"${{{name}}}"

    def _expand_unit(self, unit: re.Match[str]) -> str:
        text = unit[0]
        if unit["reference"]:
            value = self.value_of(text)
            if isinstance(value, tuple) or (value is not None and self.dialect == "powershell"):
                return joined(_as_array(value), self.dialect)
            return text if value is None else value
        if not unit["double"]:
            return text
        whole_array = self.dialect == "sh" and "[@]" in text and REFERENCES["sh"].fullmatch(text[1:-1])
        if whole_array and isinstance(value := self.value_of(text[1:-1]), tuple):
            return joined(value)
        return REFERENCES[self.dialect].sub(lambda it: self._in_quotes(it[0]), text)

    def _in_quotes(self, reference: str) -> str:
        value = None if reference[0] == "@" else self.value_of(reference)
        text = reference if value is None else " ".join(_as_array(value))
        keeps_quotes = value is None or self.dialect == "cmd" or REFERENCES[self.dialect].search(text)
        return text if keeps_quotes else text.replace('"', '\\"' if self.dialect == "sh" else '`"')

    def _parameter(self, name: str, index: str | None, operator: str | None, word: str) -> Value | None:
        value = self.get(name)
        if isinstance(value, tuple) and index not in ("@", "*") and self.dialect == "sh":
            value = "".join(value[int(index or 0) :][:1])
        if not operator or operator.endswith("?"):
            return value
        if operator[-1] in "-=":
            default = value or " ".join(self.words_or_none(word) or ())
            if operator[-1] == "=":
                self.set(name, default)
            return default
        if value is None or (isinstance(value, str) and REFERENCES[self.dialect].search(value)):
            return None
        if operator[-1] == "+":
            return tuple(self.words_or_none(word) or ()) if value else ""
        return _trimmed(value, operator, word) if isinstance(value, str) else None

    def _substitution(self, reference: str) -> Value | None:
        inner = reference[2:-1].strip()
        if self.dialect == "powershell":
            return self.value_of(inner) if _NAMED.fullmatch(inner) else self.calculate(inner)
        if _HERE.fullmatch(reference):
            return "."
        if reference.startswith("$(("):
            return self.calculate(inner)
        match self.words_or_none(inner):
            case ["which", program] | ["command", "-v", program] | ["realpath", program]:
                return program
            case ["basename", path, *suffix] if not REFERENCES["sh"].search(path):
                return posixpath.basename(path).removesuffix("".join(suffix))
        return None


def _as_array(value: Value) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value


def _size(value: Value) -> int:
    return sum(len(word) + 1 for word in _as_array(value))


def _added(before: Value, after: Value) -> str:
    """The flags that were put at a value's end, if that is all that changed."""
    if isinstance(before, tuple) and isinstance(after, tuple):
        return " ".join(after[len(before) :]) if after[: len(before)] == before else ""
    if isinstance(before, str) and isinstance(after, str) and after.startswith(before):
        added = after[len(before) :]
        return added.strip() if re.match(r"\s+-" if before.strip() else r"\s*-", added) else ""
    return ""


def _trimmed(value: str, operator: str, pattern: str) -> str | None:
    """As ${value%pattern} and its kin."""
    if len(value) > 1000 or "$" in pattern:
        return None
    at_the_end, longest = operator[0] == "%", len(operator) == 2
    for length in sorted(range(len(value) + 1), reverse=longest):
        at = len(value) - length if at_the_end else length
        if fnmatch.fnmatchcase(value[at:] if at_the_end else value[:at], pattern):
            return value[:at] if at_the_end else value[at:]
    return value
