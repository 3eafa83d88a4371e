"""From the names that TensorRT gives its layers back to ONNX nodes."""

from __future__ import annotations

import bisect
import re
from collections.abc import Collection, Iterator, Mapping

from .grammar import is_foreign

_REFORMAT = re.compile(r"Optimizer Reformat\((?:<in> -> )?(.*?)(?: -> <out>)?\)", re.DOTALL)
UNNAMED_LAYER = re.compile(r"\(Unnamed Layer\* (\d{1,9})\) \[\w+\]")
_JOINS = re.compile(r" \+ | \|\| |, |\.\.\.")
# What TensorRT, and the worker, add to a name for a layer or tensor that they derive from it.
_PREFIX = re.compile(r"PWN\(|(?:reshape|squeeze|unsqueeze|shuffle)_(?:node_)?(?:before|after)_|node_of_")
_SUFFIX = re.compile(r"(?:\)| copy|_out_tensor|_output|_clone_\d+|__part\d+|__tensor\d+|_\d+)$")
_MOST_AFFIXES = 64
# The parser makes the layers of one node one after another, and seldom more than this many.
_LAYERS_PER_NODE = 8


def nodes_of_layers(layers: Collection[str], owners: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """Each layer's nodes. `owners` gives the node behind the name of a node, a plain layer, a tensor or a weight."""
    parts = {layer: list(_parts(layer, owners)) for layer in layers}
    placed = _place_unnamed(parts)
    numbers = sorted(placed)

    def nearest(number: int) -> str | None:
        at = bisect.bisect_left(numbers, number)
        closest = min(numbers[max(0, at - 1) : at + 1], key=lambda it: abs(it - number), default=None)
        return placed[closest] if closest is not None and abs(closest - number) <= _LAYERS_PER_NODE else None

    nodes = {}
    for layer, found in parts.items():
        names = (nearest(part) if isinstance(part, int) else part for part in found)
        nodes[layer] = tuple(dict.fromkeys(filter(None, names)))
    return nodes


def _parts(layer: str, owners: Mapping[str, str]) -> Iterator[str | int]:
    """The nodes that a name mentions, and the numbers of its unnamed layers."""
    if reformat := _REFORMAT.fullmatch(layer):
        layer = reformat[1]
    elif is_foreign(layer):
        layer = layer.removeprefix("{ForeignNode[").removesuffix("]}")
    for part in [layer] if layer in owners else _JOINS.split(layer):
        if node := _owner(part, owners):
            yield node
        elif unnamed := UNNAMED_LAYER.search(part):
            yield int(unnamed[1])


def _owner(name: str, owners: Mapping[str, str]) -> str | None:
    for _ in range(_MOST_AFFIXES):
        if name and name in owners:
            return owners[name]
        if prefix := _PREFIX.match(name):
            name = name[prefix.end() :]
        elif suffix := _SUFFIX.search(name, max(0, len(name) - 32)):
            name = name[: suffix.start()]
        else:
            break
    return None


def _place_unnamed(parts: Mapping[str, list[str | int]]) -> dict[int, str]:
    """An unnamed layer prepares an operand, so it belongs to the next named node in its fusion, or else the last."""
    placed: dict[int, str] = {}
    for layer, found in parts.items():
        node = next((part for part in reversed(found) if isinstance(part, str)), None)
        if node and not is_foreign(layer):  # a ForeignNode's two ends are far apart
            for part in reversed(found):
                if isinstance(part, str):
                    node = part
                else:
                    placed.setdefault(part, node)
    return placed
