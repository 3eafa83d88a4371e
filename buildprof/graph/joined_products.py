"""One MatMul for those that read one tensor, such as query, key and value. The builder joins only fixed weights."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

SPLIT_SIZES_AS_AN_INPUT = 13  # the opset
_NEGATIVE_AXES = 11  # the opset from which Split takes them


class Joined(NamedTuple):
    products: list[NodeProto]  # the first is now the only one
    weights: list[str]  # the first of these names must now hold them all, side by side
    split: NodeProto
    constants: list[TensorProto]  # that `split` reads


def join_products(nodes: list[NodeProto], columns: Mapping[str, int], opset: int) -> list[Joined]:
    """Changes `nodes`. `columns` gives the width of each weight matrix that may be joined to others."""
    if opset < _NEGATIVE_AXES:
        return []
    uses = Counter(name for node in nodes for name in node.input)
    siblings = defaultdict(list)
    for node in nodes:
        if node.op_type == "MatMul" and node.input[1] in columns and uses[node.input[1]] == 1:
            siblings[node.input[0]].append(node)
    return [_join(nodes, products, columns, opset) for products in siblings.values() if len(products) > 1]


def _join(nodes: list[NodeProto], products: list[NodeProto], columns: Mapping[str, int], opset: int) -> Joined:
    weights, outputs = [it.input[1] for it in products], [it.output[0] for it in products]
    joined, sizes, constants = f"{weights[0]}_product", [columns[name] for name in weights], []
    split = helper.make_node("Split", [joined], outputs, f"{joined}_split", axis=-1)
    if opset < SPLIT_SIZES_AS_AN_INPUT:
        split.attribute.append(helper.make_attribute("split", sizes))
    else:
        constants.append(numpy_helper.from_array(np.array(sizes, np.int64), f"{weights[0]}_sizes"))
        split.input.append(constants[0].name)
    products[0].output[0] = joined
    nodes[:] = [node for node in nodes if node not in products[1:]]
    nodes.insert(nodes.index(products[0]) + 1, split)
    return Joined(products, weights, split, constants)
