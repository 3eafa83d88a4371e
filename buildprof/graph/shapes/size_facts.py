"""What is proved of a tensor, and a node as the rules for sizes see it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnx import NodeProto, TensorProto, numpy_helper

from ..ops import attribute_of
from .polynomials import Polynomial, Size, Value
from .propagation import Known, known_shape, known_tensor
from .size_algebra import Algebra


@dataclass(frozen=True, eq=False)
class Fact:
    elem_type: int
    dims: tuple[Size, ...]
    constant: TensorProto | None = None  # if it is small
    sizes: tuple[Value, ...] | None = None  # its elements, if they are computed from sizes that vary
    varies: bool = False  # it comes, however remotely, from a tensor whose shape varies

    @cached_property
    def elements(self) -> Sequence[Any] | None:
        if self.constant is None:
            return self.sizes
        array = numpy_helper.to_array(self.constant).ravel()
        elements: list[Any] = (array.astype(int) if array.dtype == bool else array).tolist()
        return elements

    @cached_property
    def polynomials(self) -> list[Polynomial]:
        return [it for it in (*self.dims, *(self.sizes or ())) if isinstance(it, Polynomial)]

    @cached_property
    def for_onnx(self) -> Known:
        if self.constant is not None:
            return known_tensor(self.constant)
        return known_shape(self.elem_type, [it if isinstance(it, int) else it.name for it in self.dims])


class Unproved(LookupError):
    """A rule needs something that is not known."""


@dataclass(frozen=True)
class Step:
    node: NodeProto
    inputs: Sequence[Fact | None]  # None for one that is left out
    algebra: Algebra

    def has(self, slot: int) -> bool:
        return slot < len(self.inputs) and self.inputs[slot] is not None

    def input(self, slot: int) -> Fact:
        if (fact := self.inputs[slot]) is None:
            raise Unproved
        return fact

    def dims(self, slot: int = 0) -> list[Size]:
        return list(self.input(slot).dims)

    def setting(self, name: str, default: Any = None) -> Any:
        return attribute_of(self.node, name, default)

    def operand(self, slot: int, attribute: str = "", default: Any = None) -> Any:
        """The elements of an input, which older opsets may hold in an attribute."""
        if not self.has(slot):
            return self.setting(attribute, default)
        if (elements := self.input(slot).elements) is None:
            raise Unproved
        return list(elements)
