"""Where in the user's code some nodes came from, as far as the export recorded it."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from onnx import NodeProto

from buildprof.graph.model import Model
from buildprof.graph.walk import all_nodes
from buildprof.schema.findings import Source

from .verdict import common_module

_MOST_SOURCES = 8
_NEARLY_ALL = 0.8
_QUOTED = re.compile(r"'([^']*)'")
_PYTHON_FRAME = re.compile(r'^ *File "([^"\n]+)", line (\d{1,9}), in (\S+)', re.MULTILINE)  # outermost first
_NOT_THE_USERS = re.compile(r"(?:^|[/\\])torch[/\\](?:_\w+|nn|fx|jit|onnx|export|utils|functional|autograd)\b|^<eval")
_INDEX = re.compile(r"(?<=[._/])\d+(?=[./]|$)")


class _Place(NamedTuple):
    module: str
    function: str | None = None
    file: str | None = None
    line: int | None = None


def sources_of(model: Model, names: Collection[str], *, as_a_whole: bool = False) -> tuple[Source, ...]:
    """The lines that made most of these nodes come first. `as_a_whole` asks for the one call that made nearly all."""
    wanted = set(names)
    stacks = [_stack_of(it) for it in all_nodes(model.proto.graph) if it.name in wanted] if wanted else []
    alike: dict[_Place, list[str]] = defaultdict(list)  # places that differ only in a block's number
    for stack in stacks:
        for key, place in {_without_indices(it): it for it in (stack if as_a_whole else stack[-1:])}.items():
            alike[key].append(place.module)
    found = [
        Source(modules[0] if len(set(modules)) == 1 else it.module, it.file, it.line, it.function, len(modules))
        for it, modules in alike.items()
    ]
    if not as_a_whole:
        return tuple(sorted(found, key=lambda it: (it.file is None, -it.nodes))[:_MOST_SOURCES])
    if calls := [it for it in found if it.file and it.nodes >= _NEARLY_ALL * len(stacks)]:
        return (calls[-1],)
    blocks = Counter(name[: match.start()] + "*" for name in names if (match := re.search(r"(?<=\.)\d+/", name)))
    module = next((it for it, count in blocks.most_common(1) if count >= _NEARLY_ALL * len(wanted)), None)
    module = module or common_module(list(names))
    return (Source(module, nodes=len(wanted)),) if module else ()


@functools.lru_cache(maxsize=1024)
def _without_indices(place: _Place) -> _Place:
    return place._replace(module=_INDEX.sub("*", place.module))


def _stack_of(node: NodeProto) -> tuple[_Place, ...]:
    notes = {it.key.removeprefix("pkg.torch.onnx."): it.value for it in node.metadata_props if isinstance(it.key, str)}
    texts = (notes.get("stack_trace"), notes.get("class_hierarchy"), notes.get("name_scopes"))
    trace, classes, scopes = (it if isinstance(it, str) else "" for it in texts)  # protobuf gives bad UTF-8 as bytes
    return _stack(trace, classes, scopes, node.name.rpartition("/")[0])


@functools.lru_cache(maxsize=1024)
def _stack(trace: str, classes: str, scopes: str, in_its_name: str) -> tuple[_Place, ...]:
    """Outermost first, and without PyTorch's own frames. The last of `classes` and `scopes` is the op itself."""
    modules = [
        (scope, name.rpartition(".")[2])
        for scope, name in zip(_QUOTED.findall(scopes)[:-1], _QUOTED.findall(classes), strict=False)
        if not name.startswith("torch.")
    ]
    frames = [it for it in _PYTHON_FRAME.findall(trace) if not _NOT_THE_USERS.search(it[0])]
    innermost = (modules[-1][0] or modules[-1][1]) if modules else in_its_name
    # Each module has one `forward` in the stack. Where that does not add up, no frame is given a class.
    owners = iter(modules if sum(it[2] == "forward" for it in frames) == len(modules) else ())
    stack, module = [], innermost
    for path, line, function in frames:
        if function == "forward" and (owner := next(owners, None)):
            module, function = owner[0] or owner[1], f"{owner[1]}.forward"
        stack.append(_Place(module, function, re.split(r"[/\\]", path)[-1], int(line)))
    return (_Place(innermost),) if innermost and not stack else tuple(stack)
