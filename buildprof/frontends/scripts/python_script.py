"""Following a Python script or notebook, for the calls that it makes and the dicts that it fills. It is never run."""

from __future__ import annotations

import ast
import contextlib
import copy
import json
import re
import textwrap
from dataclasses import dataclass
from typing import Any

import msgspec

from buildprof.util.errors import InputError

from .python_values import Expressions, NotKnown, combined, is_known, parse_python, unknown
from .shell import joined

_RUNNERS = ("run", "call", "check_call", "check_output", "Popen", "system", "popen", "getoutput", "getstatusoutput")
_NOTED = (*_RUNNERS, "InferenceSession", "set_providers", "from_pretrained")
_MOST_STEPS, _DEEPEST_CALL, _LONGEST_LIST = 200_000, 6, 5000
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Call:
    name: str
    arguments: list[Any]
    keywords: dict[str, Any]


class _Cell(msgspec.Struct):
    cell_type: str
    source: str | list[str]


class PythonScript(Expressions):
    def __init__(self, *, is_json: bool) -> None:
        super().__init__()
        self.is_json = is_json
        self.calls: list[Call] = []
        self.environment: dict[str, Any] = {}
        self.names["os.environ"] = self.names["environ"] = self.environment
        # Every list and dict by its id, with the number of undecided branches that it was made in.
        self._containers: dict[int, tuple[Any, int]] = {id(self.environment): (self.environment, 0)}
        self._conditions: list[str] = []
        self._functions: dict[str, _Function] = {}
        self._called: set[_Function] = set()
        self._stack: list[list[Any]] = []  # what each running function may return
        self._steps = 0

    @property
    def dicts(self) -> list[dict[str, Any]]:
        return [it for it, _ in self._containers.values() if isinstance(it, dict) and it is not self.environment]

    def command_lines(self) -> list[str]:
        """What the script hands to a shell, or else whatever it keeps that could be a command."""
        run = [next(iter(it.arguments or it.keywords.values()), "") for it in self.calls if it.name in _RUNNERS]
        lists = [it for it, _ in self._containers.values() if isinstance(it, list)]
        kept = sorted(
            (it for it in (*self.names.values(), *lists) if "--" in _line(it)), key=lambda it: -len(_line(it))
        )
        return [line for it in run if "--" in (line := _line(it))] or list(map(_line, kept[:1]))

    def follow(self, module: ast.Module) -> None:
        self._block(module.body)
        for function in [it for it in ast.walk(module) if isinstance(it, _Function)]:
            if function not in self._called:
                self._enter(function, None, {})

    def value(self, node: ast.expr) -> Any:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise InputError("This Python is too long to follow. Give only the part that builds the engine.")
        return super().value(node)

    def made(self, container: Any) -> Any:
        self._containers.setdefault(id(container), (container, len(self._conditions)))
        return container

    def call(self, name: str, owner: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        match name, owner, arguments:
            case "append", list(), [item]:
                return self._extend(owner, [item])
            case "extend", list(), [items]:
                return self._extend(owner, items if isinstance(items, list) else [items])
            case "insert", list(), [int() as place, item]:
                return self._extend(owner, [item], place)
            case "update", dict(), [] | [dict()]:
                return self._update(owner, dict(*arguments, **keywords))
            case "update", dict(), [str() as other]:
                return self._update(owner, {other: ""})
            case "setdefault", dict(), [str() as key, item]:
                return self._update(owner, {key: owner.get(key, item)})
            case "pop", dict(), [str() as key, *_]:
                return self._update(owner, {key: unknown(f"{key}, which is removed")})
            case "putenv", _, [str() as key, item]:
                return self._update(self.environment, {key: item})
            case "get", dict(), [str() as key, default]:
                return owner.get(key, default)
        if name in self._functions and owner in (None, "${self}") and len(self._stack) < _DEEPEST_CALL:
            return self._enter(self._functions[name], arguments, keywords)
        if name in _NOTED:
            self.calls.append(Call(name, *copy.deepcopy((arguments, keywords))))
        return super().call(name, owner, arguments, keywords)

    def _is_certain(self, container: Any) -> bool:
        return self._containers.get(id(container), (None, 0))[1] >= len(self._conditions)

    def _extend(self, words: list[Any], items: list[Any], place: int = _LONGEST_LIST) -> None:
        if not self._is_certain(words) and all(isinstance(it, str) for it in items):
            items = [unknown(f"{' '.join(items)[:40]} if {self._conditions[-1]}")]
        if len(words) < _LONGEST_LIST:
            words[place:place] = items

    def _update(self, options: dict[str, Any], changes: dict[str, Any]) -> None:
        for key, item in changes.items():
            certain = self._is_certain(options) or isinstance(item, list | dict)
            options[key] = item if certain else unknown(f"{item} if {self._conditions[-1]}")

    def _block(self, statements: list[ast.stmt]) -> bool:
        """Whether it surely returned."""
        return any(self._statement(it) for it in statements)

    def _statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Assign(targets=targets, value=value):
                result = self.value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, self.value(value))
            case ast.AugAssign(target=target, op=op, value=value):
                self._augment(target, op, self.value(value))
            case ast.Expr(value=value):
                self.value(value)
            case ast.Return(value=value) if self._stack:
                self._stack[-1].append(self.value(value) if value else None)
                return True
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._functions[node.name] = node
            case ast.If(test=test, body=body, orelse=orelse):
                if (truth := self.truth(test)) is not None:
                    return self._block(body if truth else orelse)
                self._either(ast.unparse(test), body, orelse)
            case ast.For(target=target, body=body):
                self._assign(target, unknown(ast.unparse(target)))
                self._either("its loop runs", body, [])
            case ast.While(body=body):
                self._either("its loop runs", body, [])
            case ast.With(body=body) | ast.Try(body=body) | ast.ClassDef(body=body):
                return self._block(body)
        return False

    def _either(self, condition: str, first: list[ast.stmt], second: list[ast.stmt]) -> None:
        before, outcomes = self.names, []
        for statements, written in ((first, condition), (second, f"not {condition}")):
            self.names = dict(before)
            self._conditions.append(written)
            self._block(statements)
            self._conditions.pop()
            outcomes.append(self.names)
        self._steps += len(before) // 20
        one, other = outcomes
        self.names = {name: _common(name, one.get(name), other.get(name), condition) for name in one | other}

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name() | ast.Attribute():
                self.names[ast.unparse(target)] = value
            case ast.Tuple(elts=targets):
                fits = isinstance(value, list) and len(value) == len(targets)
                for at, inner in enumerate(targets):
                    self._assign(inner, value[at] if fits else unknown(ast.unparse(inner)))
            case ast.Subscript(value=owner, slice=key):
                if isinstance(options := self.value(owner), dict) and isinstance(name := self.value(key), str):
                    self._update(options, {name: value})

    def _augment(self, target: ast.expr, op: ast.operator, value: Any) -> None:
        current = self.value(target)
        if isinstance(current, list) and isinstance(op, ast.Add):
            self._extend(current, value if isinstance(value, list) else [value])
        elif isinstance(current, dict) and isinstance(value, dict):
            self._update(current, value)
        else:
            result = unknown(ast.unparse(target))
            with contextlib.suppress(NotKnown, ArithmeticError, LookupError):
                result = combined(current, op, value)
            self._assign(target, result)

    def _enter(self, function: _Function, arguments: list[Any] | None, keywords: dict[str, Any]) -> Any:
        """With no arguments at all for a function that nothing here calls."""
        self._called.add(function)
        outer, parameters = self.names, function.args
        positional = [it.arg for it in (*parameters.posonlyargs, *parameters.args) if it.arg != "self"]
        by_name = [it.arg for it in parameters.kwonlyargs]
        defaults = [
            *zip(positional[::-1], parameters.defaults[::-1], strict=False),
            *zip(by_name, parameters.kw_defaults, strict=True),
        ]
        self.names = outer | {name: unknown(name) for name in (*positional, *by_name)}
        # A caller that is not in this text may pass anything, and a default of None or False says nothing of that.
        values = {name: self.value(node) for name, node in defaults if node}
        self.names |= {name: it for name, it in values.items() if it or arguments is not None}
        self.names |= dict(zip(positional, arguments or (), strict=False)) | keywords
        self._stack.append([])
        self._steps += 1 + len(outer) // 20
        try:
            self._block(function.body)
        finally:
            results = self._stack.pop()
            self.names = outer | {name: it for name, it in self.names.items() if name.startswith("self.")}
        return results[0] if len(results) == 1 else unknown(f"{function.name}()")


def _common(name: str, one: Any, other: Any, condition: str) -> Any:
    """What two branches agree on: all of a value, or the flags that one of them only added to."""
    if one is other or (not isinstance(one, list | dict) and one == other):
        return one
    for short, long, written in ((other, one, condition), (one, other, f"not {condition}")):
        if isinstance(short, str) and isinstance(long, str) and re.match(rf"{re.escape(short)}\s*--", long):
            return f"{short} {unknown(f'{long[len(short) :].strip()[:40]} if {written}')} ".lstrip()
    return unknown(name)


def _line(command: Any) -> str:
    if isinstance(command, list) and command and not any(isinstance(it, list | dict) for it in command):
        words = [str(it) for it in command]
        return words[-1] if words[-2:-1] == ["-c"] else joined(filter(None, words))
    return command if isinstance(command, str) and (is_known(command) or " " in command) else ""


def follow_python(text: str) -> PythonScript | None:
    """None if the text is not Python. JSON is Python enough."""
    with contextlib.suppress(ValueError, RecursionError, msgspec.ValidationError):
        data = json.loads(text)
        text = json.dumps(data)  # so that it has only the escapes that Python has too
        if isinstance(data, dict) and "cells" in data:
            cells = msgspec.convert(data["cells"], list[_Cell])
            text = "\n".join("".join(cell.source) for cell in cells if cell.cell_type == "code") or text
    source = re.sub(r"(?m)^(?:>>>|\.\.\.) ", "", text)
    source = re.sub(r"(?m)^([ \t]*)!((?:.*\\\n)*.*)", _as_a_call, re.sub(r"(?m)^[ \t]*%.*", "", source))
    fenced = "\n".join(map(textwrap.dedent, re.findall(r"(?ms)^[ \t]*```[^\n]*\n(.*?)^[ \t]*```", source)))
    if not (module := parse_python(textwrap.dedent(fenced or source).strip())):
        return None
    script = PythonScript(is_json=source.lstrip()[:1] in "{[" and not re.search(r"'|\b(?:True|False)\b", source))
    try:
        script.follow(module)
    except RecursionError:
        return None
    return script


def _as_a_call(match: re.Match[str]) -> str:
    """A notebook's !command, in which {name} and $name are Python's variables."""
    command = re.sub(r"\$\{?(\w+)\}?", r"{\1}", match[2].replace("\\\n", " "))
    return f"{match[1]}system(f{command!r})"
