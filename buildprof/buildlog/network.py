"""What the ONNX parser's own log lines tell of the network: who owns each name, and which nodes are identical."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Collection

from .grammar import layer_name
from .names import nodes_of_layers

_REGISTERED = re.compile(r" for ONNX (?:node|tensor): | required by ONNX-TRT")
_SHAPE = re.compile(r"-> (\([-\d, ]*\)\[\w+\])")
_SIZE = re.compile(r"-?[0-9]{1,9}")
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_NO_WORK = ("Constant", "Identity")
_MOST_NAMES = 400_000  # bounds the memory that an endless log can take


class ParsedNetwork:
    def __init__(self) -> None:
        self.node = ""  # the one being parsed
        self.op_types: dict[str, str] = {}
        # Nodes of one type with the same shapes are timed once; the timing cache answers for the rest.
        self.convolutions: dict[str, int] = {}  # node -> a number that it shares with those like it
        self.products: dict[int, float] = {}  # the multiplications in each distinct one; a dynamic size counts as 1
        self.all_products = 0.0
        self._kinds: set[int] = set()
        self._distinct_by_position = [0]
        self._op_type = ""
        self._inputs = ""
        self._owners: dict[str, str] = {}
        self._members: dict[str, tuple[str, ...]] = {}

    def start_node(self, text: str) -> None:
        name, _, op_type = text.rpartition(" [")
        self.node, self._op_type, self._inputs = name, op_type.rstrip("] "), ""
        if len(self._owners) >= _MOST_NAMES:
            self.node = ""
        elif name:
            self._owners[name], self.op_types[name] = name, sys.intern(self._op_type)

    def read(self, message: str) -> bool:
        """A line that is logged while a node is parsed. False if it is none of the parser's usual ones."""
        if message.startswith("Searching for input: "):
            self._owners.setdefault(message[21:], self.node)  # weights and the network's inputs: the first reader
        elif message.startswith(("Registering layer: ", "Registering tensor: ")):
            for name in _REGISTERED.split(message.partition(": ")[2], 1):  # TensorRT's name, and the model's
                self._owners.setdefault(name, self.node)
        elif "] inputs:" in message:
            self._inputs = message
        elif "] outputs:" in message:
            if self._op_type not in _NO_WORK and ("FLOAT" in message or "HALF" in message):  # not shape arithmetic
                self._count(_SHAPE.findall(self._inputs), _SHAPE.findall(message))
            self.node = ""
        else:
            return False
        if len(self._owners) >= _MOST_NAMES:
            self.node = ""
        return True

    def _count(self, inputs: list[str], outputs: list[str]) -> None:
        kind = hash((self._op_type, *inputs, *outputs))
        if self._op_type in _CONVOLUTIONS:
            self.convolutions[self.node] = kind
            if kind not in self._kinds:
                weights, output = (
                    _SIZE.findall("".join(it).partition("[")[0])[:8] for it in (inputs[1:2], outputs[:1])
                )
                self.products[kind] = math.prod(max(1.0, float(size)) for size in (*weights, *output[2:]))
                self.all_products += self.products[kind]
        self._kinds.add(kind)
        self._distinct_by_position.append(len(self._kinds))

    def list_members(self, text: str) -> None:
        name, _, members = text.partition(" metadata:")
        names = (member.rstrip("\x1e\x1f ").removesuffix("]") for member in members.split("[ONNX Layer: ")[1:])
        if len(self._members) < _MOST_NAMES:
            self._members[layer_name(name)] = tuple(dict.fromkeys(names))

    @property
    def computing_nodes(self) -> int:
        return len(self._distinct_by_position) - 1

    def novelty_before(self, position: float) -> float:
        """The share of all distinct nodes that first appear before this fraction of the network."""
        counts = self._distinct_by_position
        return counts[round(position * (len(counts) - 1))] / counts[-1] if counts[-1] else position

    def nodes_of(self, layers: Collection[str]) -> dict[str, tuple[str, ...]]:
        named = nodes_of_layers(layers, self._owners)
        return {layer: self._members.get(layer) or nodes for layer, nodes in named.items()}
