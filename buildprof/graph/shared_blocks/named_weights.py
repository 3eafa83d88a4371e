"""Keeping a twin's weights known to TensorRT by name, where its parser would take their values and drop the names."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from ..io.weights import array_of
from ..ops import attribute_of
from ..shapes.tensor_table import Tensor
from .twin_kinds import Member

# The parser reads these operands as numbers, unless one of them is a layer's output.
_READ_AS_NUMBERS = {"BatchNormalization": slice(1, 5), "Clip": slice(1, 3), "Pad": slice(2, 3)}
_DEFAULT_EPSILON = 1e-5


def fold_batch_norms(member: Member, normalized: Mapping[str, Tensor], source: Path) -> None:
    """Changes `member`: each becomes a Mul and an Add. `normalized` has each node's input, by the node's name.

    The parser would fold them alike, but under names of its own. Left unfolded, a variance may not fit 16 bits.
    """
    stored, replaced = member.stored, set[str]()
    for node in [it for it in member.nodes if it.op_type == "BatchNormalization" and it.name in normalized]:
        operands, tensor = node.input[1:], normalized[node.name]
        if any(node.output[1:]) or not all(it in stored and len(stored[it].dims) == 1 for it in operands):
            continue
        scale, bias, mean, variance = (array_of(stored[it], source).astype(np.float64) for it in operands)
        epsilon = attribute_of(node, "epsilon", _DEFAULT_EPSILON)
        gain, stem = scale / np.sqrt(variance + epsilon), f"buildprof_norm{member.nodes.index(node)}"
        shape, dtype = (1, -1, *[1] * (len(tensor.shapes[0]) - 2)), helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        for name, values in ((f"{stem}_gain", gain), (f"{stem}_shift", bias - mean * gain)):
            member.weights[name] = [numpy_helper.from_array(values.reshape(shape).astype(dtype), name)]
        scaled = helper.make_node("Mul", [node.input[0], f"{stem}_gain"], [stem], node.name)
        _replace(member, node, scaled, helper.make_node("Add", [stem, f"{stem}_shift"], node.output[:1], stem))
        replaced.update(operands)
    for name in replaced.difference(name for node in member.nodes for name in node.input):
        member.weights.pop(name, None)


def pass_weights_through_layers(member: Member) -> None:
    """Changes `member`: an Identity stands between a weight of its own and an op that would read it as a number."""
    for node in [it for it in member.nodes if it.op_type in _READ_AS_NUMBERS]:
        places = range(len(node.input))[_READ_AS_NUMBERS[node.op_type]]
        if place := next((at for at in places if node.input[at] in member.weights), None):
            copy = f"{node.input[place]}_at{member.nodes.index(node)}"
            _replace(member, node, helper.make_node("Identity", [node.input[place]], [copy], copy), node)
            node.input[place] = copy


def _replace(member: Member, node: NodeProto, *others: NodeProto) -> None:
    at = member.nodes.index(node)
    member.nodes[at : at + 1] = others
