"""Which nodes must stay in FP32 when the rest of a model goes to FP16. It is judged from the graph and constants."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from ..ops import PRODUCTS, STANDARD_DOMAINS, WHOLE_NUMBERS, opset_of
from ..walk import bodies_of, reads, writes

LARGEST, SMALLEST_NORMAL = float(np.finfo(np.float16).max), float(np.finfo(np.float16).tiny)
_NORMALIZATIONS = ("Layer", "Instance", "Group", "RMS", "Lp", "MeanVariance")
_ALWAYS = {
    *(f"{kind}Normalization" for kind in _NORMALIZATIONS),
    *("CumSum", "NonMaxSuppression", "Range", "ReduceProd", "RoiAlign", "Upsample"),
}
_IN_PLACE = "TensorScatter"  # it writes into its cache, so TensorRT allows no Cast between that and the binding
_SUMS = {"ReduceMean", "ReduceSum"}
# Their outputs are of a modest size, whatever they read.
_BOUNDING = {"Softmax", "Sigmoid", "Tanh", "Erf", "Sin", "Cos", "Log", "Sign", *_ALWAYS - {"CumSum", "ReduceProd"}}
_COUNTING = {"Floor", "Ceil", "Round", "Mod", "OneHot"}
_LIMITING = {"Clip", "Min", "Max"}
# For how many more nodes a delicate value needs FP32: from a square, say, over mean, epsilon and root to the division.
_SQUARE_REACH, _EPSILON_REACH, _ANGLE_REACH = 6, 3, 4


def exceeds_fp16(values: NDArray[Any]) -> bool:
    """Infinities do not count: FP16 has them too."""
    if values.min(initial=0) >= -LARGEST and values.max(initial=0) <= LARGEST:
        return False
    sizes = np.abs(values)
    return bool(np.any((sizes > LARGEST) & (sizes != np.inf)))


def is_float(kind: TypeProto | None) -> bool:
    return kind is not None and kind.tensor_type.elem_type == TensorProto.FLOAT


def unsafe_nodes(
    model: ModelProto,
    types: Mapping[str, TypeProto],
    huge_weights: Collection[str],
    back_edges: Sequence[NodeProto] = (),
) -> set[str]:
    """`back_edges` hand the results of a loop that was laid flat to its next step."""
    nodes = list(model.graph.node)
    state = {node.output[0] for node in back_edges}
    next_step = [*back_edges, *(node for node in nodes if state.isdisjoint(node.output))] if state else []
    opset = opset_of(model)
    constants = _float_constants(model)
    always = {*_ALWAYS, _IN_PLACE}
    unsupported = {node.name for node in nodes if node.op_type in always or not _takes_fp16(node, opset, types)}
    return (
        unsupported
        | _bookkeeping(model, types, constants)
        | _out_of_range([*nodes, *next_step], types, constants, huge_weights)
        | _needing_digits(nodes, types)
    )


def unsafe_for_a_builder(model: ModelProto, types: Mapping[str, TypeProto]) -> set[str]:
    """Sums of squares and angles, with the tables of positions around those. A builder's FP16 flag narrows them too.

    Trained decoders overflow in the first. A builder's own normalization layers compute in FP32 already.
    Arithmetic on indices is left alone: with that held in FP32, 8.6 cannot compile the rest of its block in FP16.
    """
    nodes, constants = list(model.graph.node), _float_constants(model)
    in_range = {name: it for name, it in constants.items() if not exceeds_fp16(it)}  # a mask's are clamped instead
    needing_digits = _needing_digits(nodes, types, whole_numbers=False)
    bookkeeping = _bookkeeping(model, types, constants)
    found = _out_of_range(nodes, types, in_range, ()) | needing_digits
    for order, near, far in ((nodes, reads, writes), (nodes[::-1], writes, reads)):
        joined: set[str] = set()
        for node in order:
            if node.name in needing_digits or (node.name in bookkeeping and not joined.isdisjoint(near(node))):
                found.add(node.name)
                joined.update(it for it in far(node) if is_float(types.get(it)))
    computing = (it for it in nodes if it.op_type != "Constant" and any(map(is_float, map(types.get, writes(it)))))
    return found.intersection(it.name for it in computing)


def _float_constants(model: ModelProto) -> dict[str, NDArray[Any]]:
    """A ConstantOfShape is listed with its one value."""
    values = {it.name: numpy_helper.to_array(it) for it in model.graph.initializer if it.data_type == TensorProto.FLOAT}
    for node in (it for it in model.graph.node if it.op_type in ("Constant", "ConstantOfShape")):
        for attribute in node.attribute:
            if attribute.t.data_type == TensorProto.FLOAT:
                values[node.output[0]] = numpy_helper.to_array(attribute.t)
            elif attribute.name in ("value_float", "value_floats"):
                values[node.output[0]] = np.asarray(helper.get_attribute_value(attribute), np.float32)
    return values


def narrowed_operands(node: NodeProto) -> Sequence[str]:
    """A Resize's scales are left in FP32."""
    return node.input[:1] if node.op_type == "Resize" else node.input[:]


def _takes_fp16(node: NodeProto, opset: int, types: Mapping[str, TypeProto]) -> bool:
    if node.domain not in STANDARD_DOMAINS or bodies_of(node) or not onnx.defs.has(node.op_type, opset):
        return False
    if not all(name in types and types[name].HasField("tensor_type") for name in (*reads(node), *writes(node))):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    return all(
        "tensor(float16)" in slots[min(at, len(slots) - 1)].types
        for names, slots in ((narrowed_operands(node), schema.inputs), (node.output, schema.outputs))
        for at, name in enumerate(names)
        if is_float(types.get(name))
    )


def _bookkeeping(model: ModelProto, types: Mapping[str, TypeProto], constants: Mapping[str, NDArray[Any]]) -> set[str]:
    """Nodes that see neither float inputs nor weights. They work out sizes, positions and masks, which need digits."""
    learned = {value.name for value in model.graph.input if is_float(value.type)}
    learned.update(name for name, values in constants.items() if sum(size > 1 for size in values.shape) > 1)
    found = set()
    for node in model.graph.node:
        if learned.isdisjoint(reads(node)):
            found.add(node.name)
        else:
            learned.update(name for name in writes(node) if is_float(types.get(name)))
    return found


def _out_of_range(
    nodes: list[NodeProto],
    types: Mapping[str, TypeProto],
    constants: Mapping[str, NDArray[Any]],
    huge_weights: Collection[str],
) -> set[str]:
    """Nodes that carry a value too large or too small for FP16, up to the one that brings it back into range."""
    reach: dict[str, float] = defaultdict(float)
    reach.update(
        dict.fromkeys((*huge_weights, *(name for name, it in constants.items() if exceeds_fp16(it))), math.inf)
    )
    epsilons = {name for name, it in constants.items() if it.size == 1 and 0 < abs(it.item()) < SMALLEST_NORMAL}
    summed = {node.input[0] for node in nodes if node.op_type in _SUMS}
    found = set()
    for node in nodes:
        op, operands = node.op_type, [reach[name] for name in reads(node)]
        carried = max(operands, default=0)
        if op in _LIMITING:  # a huge bound bounds nothing
            carried = max((reach[name] for name in reads(node) if name not in constants), default=0)
        if op in PRODUCTS and carried < math.inf:
            continue
        is_square = op == "Pow" or (op == "Mul" and len(set(node.input)) == 1)
        if (is_square and node.output[0] in summed) or op in ("ReduceL2", "ReduceSumSquare"):
            carried = max(carried, _SQUARE_REACH)
        elif not epsilons.isdisjoint(node.input):
            carried = max(carried, 1 if op == "Mul" else math.inf if op == "Div" else _EPSILON_REACH)
        if not carried and not any(operands):
            continue
        found.add(node.name)
        if op == "Reciprocal" or (op == "Div" and operands[1] and node.input[0] in constants):
            carried = 2  # the product that it goes into
        elif op in _BOUNDING or (op == "Div" and operands[1]):
            carried = 0
        reach.update((name, max(carried - 1, 0)) for name in writes(node) if is_float(types.get(name)))
    return found


def counting_nodes(model: ModelProto, types: Mapping[str, TypeProto]) -> list[str]:
    """Those that make whole numbers of the model's data, and not just of its sizes."""
    found = [node.name for node in model.graph.node if _makes_whole_numbers(node, types)]
    of_sizes = _bookkeeping(model, types, _float_constants(model)) if found else ()
    return [name for name in found if name not in of_sizes]


def _makes_whole_numbers(node: NodeProto, types: Mapping[str, TypeProto]) -> bool:
    to_integers = node.op_type == "Cast" and helper.get_node_attr_value(node, "to") in WHOLE_NUMBERS
    return (to_integers or node.op_type in _COUNTING) and is_float(types.get(node.input[0]))


def _needing_digits(nodes: list[NodeProto], types: Mapping[str, TypeProto], *, whole_numbers: bool = True) -> set[str]:
    """Sines and floats that become whole numbers, with what leads into them.

    In FP16 an angle of 1,000 is off by a quarter of a radian, and a token id above 2,048 may be another token's.
    """
    reach: dict[str, float] = defaultdict(int)
    found = set()
    for node in reversed(nodes):
        left = _ANGLE_REACH if node.op_type in ("Sin", "Cos") else max((reach[it] for it in writes(node)), default=0)
        if whole_numbers and _makes_whole_numbers(node, types):
            left = math.inf
        if left and node.op_type not in PRODUCTS:
            found.add(node.name)
            floats = (name for name in reads(node) if is_float(types.get(name)))
            reach.update([(name, max(reach[name], left - 1)) for name in floats])
    return found
