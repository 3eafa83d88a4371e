"""The elements of the small tensors in which an export computes its shapes."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ..ops import RESHAPING, STRUCTURAL_TYPES, asked_axes, node_like
from .polynomials import Polynomial, Size, Value, product
from .propagation import Propagator, known_tensor
from .size_algebra import Algebra, as_size
from .size_facts import Step, Unproved

_LARGEST_EXACT_FLOAT = 1 << 24
# Ops that only move elements, and the inputs that they take them from.
_MOVING: dict[str, Sequence[int]] = {
    **dict.fromkeys(("Gather", "GatherElements", "Slice", "Split", "Transpose", "Expand", "Tile"), (0,)),
    **dict.fromkeys(("ScatterND", "ScatterElements"), (0, 2)),
}
_ON_WHOLE_NUMBERS: dict[str, Callable[..., Size]] = {
    "Add": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: a - b,
    "Mul": lambda _, a, b: a * b,
    "Neg": lambda _, a: -a,
    "Abs": lambda it, a: it.most(a, -a),
    "Min": Algebra.least,
    "Max": Algebra.most,
    "Clip": lambda it, a, low, high: it.least(it.most(a, low), high),
    "Div": lambda it, a, b: _towards_zero(it, a, b),
    "Mod": lambda it, a, b: a - b * it.quotient(a, b),
    "Less": lambda it, a, b: it.is_negative(a - b),
    "Greater": lambda it, a, b: it.is_negative(b - a),
    "LessOrEqual": lambda it, a, b: it.is_negative(a - b - 1),
    "GreaterOrEqual": lambda it, a, b: it.is_negative(b - a - 1),
    "Equal": lambda it, a, b: 1 - it.is_negative(a - b) - it.is_negative(b - a),
    "Not": lambda _, a: 1 - a,
    "And": Algebra.least,
    "Or": Algebra.most,
    "Where": lambda _, condition, a, b: b + condition * (a - b),
}
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    name: getattr(np, name.lower())
    for name in ("Add", "Floor", "Ceil", "Round", "Sqrt", "Reciprocal", "Less", "Greater", "Equal", "Where")
} | {
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Min": np.minimum,
    "Max": np.maximum,
    "Cast": np.asarray,
}


def elements_of(step: Step, output: int, elem_type: int, dims: Sequence[int], onnx: Propagator) -> Sequence[Value]:
    """Raises Unproved if they are not known."""
    op = step.node.op_type
    if op == "Shape":
        return step.dims()[asked_axes(step.node)]
    if op == "Size":
        return [product(step.dims())]
    if op in RESHAPING:
        return list(step.operand(0))
    if op == "Concat" or (op in _MOVING and step.setting("reduction", b"none") == b"none"):
        return _moved(step, _MOVING.get(op, range(len(step.inputs))), output, onnx)
    if op in ("ReduceProd", "ReduceSum") and elem_type in STRUCTURAL_TYPES and set(dims) <= {1}:
        return [(product if op == "ReduceProd" else sum)(step.operand(0))]
    operands = [step.input(slot) for slot in range(len(step.inputs))]
    function = _on_elements(step, [it.elem_type for it in operands], elem_type)
    arrays = (np.array(step.operand(slot), object).reshape(step.input(slot).dims) for slot in range(len(operands)))  # type: ignore[arg-type]
    return [function(*each) for each in zip(*(np.broadcast_to(it, dims).flat for it in arrays), strict=True)]


def whole_number(algebra: Algebra, value: Value) -> Size | None:
    """Of an element of any type, if it is certain to be one."""
    if not isinstance(value, Polynomial):
        return int(value) if float(value).is_integer() else None
    if not value.atom or not value.atom.op.endswith(("float16", "float32", "float64")):
        return value
    if value.atom.op.startswith("Cast of int") and not value.atom.op.endswith("16"):
        size = as_size(value.atom.operands[0])
        return size if max(map(abs, algebra.bounds(size))) <= _LARGEST_EXACT_FLOAT else None
    return None


def _on_elements(step: Step, given: Sequence[int], result: int) -> Callable[..., Value]:
    op, algebra = step.node.op_type, step.algebra
    if {*given, result} <= {*STRUCTURAL_TYPES}:
        if op == "Cast":
            return lambda a: 1 - _ON_WHOLE_NUMBERS["Equal"](algebra, a, 0) if result == TensorProto.BOOL else a
        if op == "Mod" and step.setting("fmod"):
            return lambda a, b: a - b * _towards_zero(algebra, a, b)
        if op in _ON_WHOLE_NUMBERS:
            return functools.partial(_ON_WHOLE_NUMBERS[op], algebra)
    *types, last = map(helper.tensor_dtype_to_np_dtype, (*given, result))
    if op not in _IN_NUMPY or (op != "Where" and len(given) > 2) or any(it.kind not in "fib" for it in (*types, last)):
        raise Unproved

    def in_numpy(*operands: Any) -> Any:
        """Rounded as the model rounds."""
        array = _IN_NUMPY[op](*(np.asarray(it).astype(kind) for it, kind in zip(operands, types, strict=True)))
        return array.astype(last).astype(np.float64 if last.kind == "f" else np.int64)

    return functools.partial(algebra.computed, f"{op} of {' '.join(map(str, types))} to {last}", in_numpy)


def _towards_zero(algebra: Algebra, dividend: Size, divisor: Size) -> Size:
    if algebra.at_most(0, dividend * divisor):
        return algebra.quotient(dividend, divisor)
    if algebra.at_most(dividend * divisor, 0):
        return algebra.rounded_up(dividend, divisor)
    size: Size = algebra.computed("Truncated", lambda a, b: np.sign(a * b) * (abs(a) // np.abs(b)), dividend, divisor)
    return size


def _moved(step: Step, sources: Sequence[int], output: int, onnx: Propagator) -> list[Value]:
    """The node is run on the elements' places."""
    elements: list[Value] = []
    scope = ChainMap({str(slot): it.for_onnx for slot, it in enumerate(step.inputs) if it})
    for slot in sources:
        places = np.arange(len(elements), len(elements) + len(own := step.operand(slot)))
        scope[str(slot)] = known_tensor(numpy_helper.from_array(places.reshape(step.input(slot).for_onnx.dims)))
        elements += own
    inputs = [str(slot) if it else "" for slot, it in enumerate(step.inputs)]
    onnx.step(node_like(step.node, inputs, [f"y{at}" for at in range(len(step.node.output))]), scope)
    if (moved := scope[f"y{output}"].value) is None:
        raise Unproved
    return [elements[place] for place in numpy_helper.to_array(moved).flat]
