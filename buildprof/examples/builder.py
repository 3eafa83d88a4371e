"""A small ONNX writer for generated models."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper


def value(name: str, elem_type: int = TensorProto.FLOAT, shape: Sequence[int | str] | None = None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, elem_type, shape)


class GraphBuilder:
    """Calling it adds a node and returns its output. Names are PyTorch-like paths, or with `anonymous` say nothing."""

    def __init__(self, seed: int = 0, *, anonymous: bool = False) -> None:
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.rng = np.random.default_rng(seed)
        self._random = random.Random(seed) if anonymous else None
        self._path = "/"
        self._used: Counter[str] = Counter()

    @contextmanager
    def module(self, name: str) -> Iterator[None]:
        outer, self._path = self._path, f"{self._path}{name}/"
        yield
        self._path = outer

    def name(self, stem: str) -> str:
        if self._random:
            while (name := f"{stem}_{self._random.randrange(16**6):06x}") in self._used:
                pass
        else:
            name = self._path + stem
        self._used[name] += 1
        return name if self._used[name] == 1 else f"{name}_{self._used[name] - 1}"

    def multi(self, op_type: str, inputs: Sequence[str], outputs: int, **attributes: Any) -> list[str]:
        names = [self.name("t") for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, self.name(op_type), **attributes))
        return names

    def __call__(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.multi(op_type, inputs, 1, **attributes)[0]

    def constant(self, data: Any) -> str:
        self.initializers.append(numpy_helper.from_array(np.asarray(data), self.name("c")))
        return self.initializers[-1].name

    def ints(self, data: Any) -> str:
        return self.constant(np.asarray(data, np.int64))

    def floats(self, data: Any) -> str:
        return self.constant(np.asarray(data, np.float32))

    def weight(self, *shape: int) -> str:
        return self.floats(self.rng.standard_normal(shape) * 0.08)

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        return self("Add", self("MatMul", x, self.weight(inputs, outputs)), self.weight(outputs))

    def reshape(self, x: str, *shape: int) -> str:
        return self("Reshape", x, self.ints(shape))

    def subgraph(self, body: Callable[[], list[ValueInfoProto]], inputs: Sequence[ValueInfoProto] = ()) -> GraphProto:
        outer, self.nodes = self.nodes, []
        outputs = body()
        nodes, self.nodes = self.nodes, outer
        return helper.make_graph(nodes, self.name("g"), inputs, outputs)

    def model(self, result: str, shape: Sequence[int | str]) -> ModelProto:
        """A model from the input `x` to the output `y`, both of `shape`."""
        nodes = [*self.nodes, helper.make_node("Identity", [result], ["y"], self.name("Identity"))]
        graph = helper.make_graph(
            nodes, "main", [value("x", shape=shape)], [value("y", shape=shape)], self.initializers
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
