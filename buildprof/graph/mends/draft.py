"""The mended graph as it is written: what a mend may ask of the tensors so far, and how it adds nodes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ..io.weights import array_of
from ..model import Model
from ..ops import attribute_of, opset_of
from ..shapes.polynomials import Size
from ..walk import NEW_NAMES
from .known_tensors import KnownTensors

# The tensors that replace a node's outputs, or None if the node is not of the mend's kind.
Replacement = Sequence[str] | None
MOST_VALUES_IN_A_TABLE = 1 << 25


class CannotMend(Exception):
    """The node is of the mend's kind, in a form that it cannot take. The message says which."""


class Draft:
    def __init__(self, model: Model, known: KnownTensors, visit: Callable[[NodeProto], None]) -> None:
        """`visit` takes each new node, which may need mending itself."""
        self.model, self.known, self.visit = model, known, visit
        self.opset = opset_of(model.proto)
        self.outputs = {it.name for it in model.outputs}
        self.new_constants: list[TensorProto] = []
        self.stand_ins: dict[tuple[str, str], Any] = {}  # by a mend's own key and a tensor that TensorRT cannot hold
        self._names = (f"{NEW_NAMES}{model.digest[:6]}_{count}" for count in itertools.count())

    def type_of(self, name: str) -> int:
        """0 if it is unknown."""
        return self.known.types.get(name, 0)

    def dtype(self, name: str) -> np.dtype[Any]:
        if not self.type_of(name):
            raise CannotMend("the type of its input is unknown")
        return np.dtype(helper.tensor_dtype_to_np_dtype(self.type_of(name)))

    def sizes(self, name: str) -> list[Size]:
        """Two that are equal are so at every shape in the profiles."""
        if not (fact := self.known.facts.get(name)):
            raise CannotMend("the rank of its input is unknown")
        return self.known.dims(fact)

    def rank(self, name: str) -> int:
        return len(self.sizes(name))

    def fixed(self, name: str, axis: int) -> int:
        if not isinstance(size := self.sizes(name)[axis], int):
            raise CannotMend(f"the size of axis {axis} varies")
        return size

    def most(self, sizes: Sequence[Size]) -> float:
        """Their product, at the largest shapes."""
        return math.prod(it if isinstance(it, int) else self.known.algebra.bounds(it)[1] for it in sizes)

    def value_if_known(self, name: str) -> NDArray[Any] | None:
        if name in self.known.constants:
            return array_of(self.known.constants[name], self.model.source)
        fact = self.known.facts.get(name)
        return numpy_helper.to_array(fact.constant) if fact and fact.constant is not None else None

    def value(self, name: str, what: str) -> NDArray[Any]:
        if (value := self.value_if_known(name)) is None:
            raise CannotMend(f"its {what} is not a constant")
        return value

    def writer(self, name: str, *op_types: str) -> NodeProto | None:
        node = self.known.writers.get(name)
        return node if node and (not op_types or node.op_type in op_types) else None

    def fresh_name(self) -> str:
        return next(self._names)

    def add(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or self.fresh_name()
        self.visit(helper.make_node(op_type, inputs, [output], self.fresh_name(), **attributes))
        return output

    def again(self, node: NodeProto, inputs: Sequence[str], **changed: Any) -> list[str]:
        """The same op on other inputs. An attribute that is changed to None is left out."""
        outputs = [name and self.fresh_name() for name in node.output]
        new = helper.make_node(node.op_type, inputs, outputs, self.fresh_name(), domain=node.domain or None, **changed)
        new.attribute.extend(it for it in node.attribute if it.name not in changed)
        self.visit(new)
        return outputs

    def constant(self, data: Any, dtype: Any = np.int64) -> str:
        self.new_constants.append(tensor := numpy_helper.from_array(np.asarray(data).astype(dtype), self.fresh_name()))
        self.known.hold(tensor.name, tensor)
        return tensor.name

    def like(self, data: Any, name: str) -> str:
        """A constant of the type of `name`."""
        return self.constant(data, self.dtype(name))

    def cast(self, name: str, elem_type: int) -> str:
        if self.type_of(name) == elem_type:
            return name
        if name in self.known.constants:
            return self.constant(self.value(name, "input"), helper.tensor_dtype_to_np_dtype(elem_type))
        return self.add("Cast", name, to=elem_type)

    def along(self, op_type: str, x: str, axes: Sequence[int], **attributes: Any) -> str:
        """Squeeze, Unsqueeze or a reduction, whose axes became an input in some opset."""
        if self.opset < (13 if op_type in ("Squeeze", "Unsqueeze", "ReduceSum") else 18):
            return self.add(op_type, x, axes=list(axes), **attributes)
        return self.add(op_type, x, self.constant(axes), **attributes)

    def slice(self, x: str, axis: int, start: int, stop: int) -> str:
        return self.add("Slice", x, *(self.constant([it]) for it in (start, stop, axis)))

    def reshape(self, x: str, *parts: int | str) -> str:
        """Each part is a size, or a tensor that holds some."""
        if all(isinstance(it, int) for it in parts):
            return self.add("Reshape", x, self.constant(parts))
        held = (it if isinstance(it, str) else self.constant([it]) for it in parts)
        return self.add("Reshape", x, self.add("Concat", *held, axis=0))

    def shape(self, x: str, start: int, stop: int) -> str:
        return self.slice(self.add("Shape", x), 0, start, stop)

    def size(self, x: str, axis: int) -> str:
        """As a scalar."""
        if isinstance(size := self.sizes(x)[axis], int):
            return self.constant(size)
        return self.add("Gather", self.add("Shape", x), self.constant(axis % self.rank(x)))

    def move_axis(self, x: str, source: int, target: int) -> str:
        order = list(range(rank := self.rank(x)))
        order.insert(target % rank, order.pop(source))
        return x if order == sorted(order) else self.add("Transpose", x, perm=order)


def operand(node: NodeProto, slot: int) -> str:
    """Empty if it is left out."""
    return node.input[slot] if slot < len(node.input) else ""


def setting(node: NodeProto, name: str, default: Any = None) -> Any:
    value = attribute_of(node, name, default)
    return value.decode() if isinstance(value, bytes) else value


def check_table(values: float, what: str) -> None:
    if values > MOST_VALUES_IN_A_TABLE:
        count = f"{values:,.0f}" if math.isfinite(values) else "any number of"
        raise CannotMend(f"{what} would hold {count} values, and the limit is {MOST_VALUES_IN_A_TABLE:,}")
