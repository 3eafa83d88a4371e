"""The values in a piece of Python, as far as its text shows them. It is parsed, and never run.

What cannot be known becomes the text ${expression}, as a shell's unknown variable is written.
"""

from __future__ import annotations

import ast
import contextlib
import operator
import posixpath
import re
import shlex
import warnings
from collections.abc import Callable
from typing import Any

UNKNOWN = re.compile(r"\$\{[^{}]*\}")
_JSON_NAMES = {"true": True, "false": False, "null": None, "__name__": "__main__"}
_LARGEST_NUMBER, _LONGEST = 1 << 80, 20_000  # so that values made of each other cannot fill the memory
_ARITHMETIC: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
}
_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.Is: operator.eq,
    ast.NotEq: operator.ne,
    ast.IsNot: operator.ne,
    ast.Gt: operator.gt,
    ast.Lt: operator.lt,
    ast.In: lambda item, items: item in items,
}
_PLAIN_TEMPLATE = re.compile(r"(?:[^{}]|\{\w*\})*")  # any other field could follow attributes, or pad to any width


class NotKnown(Exception):
    """Only running could give this value."""


def parse_python(text: str) -> ast.Module | None:
    with warnings.catch_warnings(), contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        warnings.simplefilter("ignore")  # of the backslashes in Windows paths
        return ast.parse(text)
    return None


def constant(expression: str) -> Any:
    """The value of one expression that stands alone, or None."""
    match parse_python(expression.strip()[:2000]):
        case ast.Module(body=[ast.Expr(value=node)]):
            with contextlib.suppress(RecursionError):
                return Expressions().value(node)
    return None


def is_known(value: Any) -> bool:
    return not (isinstance(value, str) and UNKNOWN.search(value))


def unknown(description: str) -> str:
    """The text that stands for a value. It holds nothing that would end a shell's word, or a flag's name."""
    return "${" + re.sub(r"""["'`$]""", "", description.translate(str.maketrans("{}=\n", "(): ")))[:80] + "}"


def text_of(value: Any) -> str:
    return str(_plain(value))


def _plain(value: Any) -> Any:
    """Lists that hold each other can take for ever to print or compare."""
    if isinstance(value, list | dict):
        raise NotKnown
    return value


class Expressions:
    """Tuples are lists here. A subclass follows statements, and calls of the text's own functions."""

    def __init__(self) -> None:
        self.names: dict[str, Any] = dict(_JSON_NAMES)

    def value(self, node: ast.expr) -> Any:
        with contextlib.suppress(NotKnown, ArithmeticError, LookupError, TypeError, ValueError):
            value = self._value(node)
            too_long = isinstance(value, str | list | dict) and len(value) > _LONGEST
            if not (too_long or (isinstance(value, int) and abs(value) > _LARGEST_NUMBER)):
                return self.made(value) if isinstance(value, list | dict) else value
        return unknown(ast.unparse(node))

    def truth(self, node: ast.expr) -> bool | None:
        value = self.value(node)
        return bool(value) if is_known(value) else None

    def made(self, container: Any) -> Any:
        return container

    def _known(self, node: ast.expr) -> Any:
        if not is_known(value := self.value(node)):
            raise NotKnown
        return value

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=str() as text):  # JSON writes an emoji as two escapes, which Python keeps apart
                return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
            case ast.Constant(value=int() | float() | None as value):
                return value
            case ast.Name() | ast.Attribute():
                return self.names[ast.unparse(node)]
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return self.spread(items)
            case ast.Dict(keys=keys, values=values):
                names = [None if key is None else text_of(self.value(key)) for key in keys]
                return self._dictionary(list(zip(names, values, strict=True)))
            case ast.JoinedStr(values=parts):
                return "".join(text_of(self.value(part)) for part in parts)
            case ast.FormattedValue(value=inner, format_spec=None):
                return text_of(self.value(inner))
            case ast.BinOp(left=left, op=op, right=right):
                return combined(self.value(left), op, self.value(right))
            case ast.UnaryOp(op=ast.USub() | ast.Not() as op, operand=operand):
                return -self._known(operand) if isinstance(op, ast.USub) else not self._known(operand)
            case ast.Compare(left=left, ops=[op], comparators=[right]):
                return _COMPARISONS[type(op)](_plain(self._known(left)), self._known(right))
            case ast.IfExp(test=test, body=body, orelse=orelse):
                if (truth := self.truth(test)) is None:
                    self.spread([body, orelse])  # either may hold options
                    raise NotKnown
                return self.value(body if truth else orelse)
            case ast.Subscript(value=inner, slice=index):
                return self._known(inner)[self._known(index)]
            case ast.Call(func=function, args=arguments, keywords=keywords):
                given = self.spread(arguments), self._dictionary([(it.arg, it.value) for it in keywords])
                owner = self.value(function.value) if isinstance(function, ast.Attribute) else None
                return self.call(getattr(function, "attr", None) or getattr(function, "id", ""), owner, *given)
        raise NotKnown

    def spread(self, nodes: list[ast.expr]) -> list[Any]:
        items = []
        for node in nodes:
            value = self.value(node.value if isinstance(node, ast.Starred) else node)
            items += value if isinstance(node, ast.Starred) and isinstance(value, list) else [value]
        return items

    def _dictionary(self, pairs: list[tuple[str | None, ast.expr]]) -> dict[str, Any]:
        """A key of None spreads its value. One that is not known stays as a key."""
        found: dict[str, Any] = {}
        for key, node in pairs:
            value = self.value(node)
            if key is None:
                found |= value if isinstance(value, dict) else {text_of(value): ""}
            else:
                found[key] = value
        return found

    def call(self, name: str, owner: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """The few library calls that commands and options are made with."""
        match name, owner, arguments:
            case "str" | "Path" | "fspath" | "abspath" | "expanduser" | "quote" | "dedent", _, [value]:
                return text_of(value)
            case "int", None, [value] if is_known(value):
                return int(value)
            case "dict", None, []:
                return keywords
            case "dict", None, [dict() as base]:
                return base | keywords
            case "getenv", _, [_, default]:
                return default
            case "join", "${os.path}", [first, *rest]:
                return posixpath.join(text_of(first), *map(text_of, rest))
            case "join", "${shlex}", [list() as words]:
                return list(words)
            case "join", str() as glue, [list() as parts] if is_known(glue) and len(glue) < 10:
                return glue.join(text_of(it)[:1000] for it in parts)
            case "split", "${shlex}", [str() as line]:
                return shlex.split(line)
            case "split", str() as line, [] | [" "]:
                return re.findall(rf"(?:{UNKNOWN.pattern}|\S)+", line)
            case "format", str() as template, _ if is_known(template) and _PLAIN_TEMPLATE.fullmatch(template):
                named = {key: text_of(it)[:1000] for key, it in keywords.items()}
                return template.format(*(text_of(it)[:1000] for it in arguments), **named)
            case "copy", list() | dict() as container, []:
                return container.copy()
            case "as_posix" | "resolve" | "absolute" | "strip", str() as text, []:
                return text.strip()
        raise NotKnown


def combined(left: Any, op: ast.operator, right: Any) -> Any:
    match left, op, right:
        case int() | float(), _, int() | float():
            if isinstance(op, ast.Pow | ast.LShift) and abs(right) > 80:
                raise NotKnown
            if abs(result := _ARITHMETIC[type(op)](left, right)) < _LARGEST_NUMBER:
                return result
        case (str(), ast.Add(), str()) | (list(), ast.Add(), list()) if len(left) + len(right) < _LONGEST:
            return left + right
        case (list(), ast.Add(), str()) | (str(), ast.Add(), list()):  # the text is a list that is not known
            return [item for it in (left, right) for item in (it if isinstance(it, list) else [it])]
        case dict(), ast.BitOr(), dict():
            return left | right
        case str(), ast.Div(), str():
            return posixpath.join(left, right)
        case str(), ast.Mod(), _ if is_known(left):
            values = list(right) if isinstance(right, list) else [right]
            return re.sub("%[sdi]", lambda _: text_of(values.pop(0))[:1000], left)
    raise NotKnown
