"""Scaling the query in place of the attention scores, so that a refittable engine fuses attention.

To a refittable engine a constant is a weight, and TensorRT 8.6.0 fuses no attention with one between its products.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Container

from onnx import NodeProto, helper

from ..index import GraphIndex
from ..ops import quantizes


def scale_queries(nodes: list[NodeProto], scalars: Container[str], outputs: Collection[str]) -> None:
    """Changes `nodes`: (q @ k) * s becomes (q * s) @ k, and likewise for a division."""
    if not any(node.op_type == "Softmax" for node in nodes):
        return
    uses = Counter([*outputs, *(name for node in nodes for name in node.input)])
    writers = GraphIndex(nodes).writers  # kept up to date below
    for scaling in [node for node in nodes if node.op_type in ("Mul", "Div")]:
        scores, scale = scaling.input
        if scaling.op_type == "Mul" and scores in scalars:
            scores, scale = scale, scores
        product = writers.get(scores)
        if product is None or product.op_type != "MatMul" or scale not in scalars or uses[scores] > 1:
            continue
        # Not a product with a weight, nor one that a node between it and its DQ would take out of INT8.
        if all(it in writers and not quantizes(writers[it]) for it in product.input):
            nodes.remove(scaling)
            query = f"{scores}_scaled_query"
            scaled = helper.make_node(scaling.op_type, [product.input[0], scale], [query], scaling.name)
            nodes.insert(nodes.index(product), scaled)
            product.input[0], product.output[0] = query, scaling.output[0]
            writers[query], writers[product.output[0]] = scaled, product
