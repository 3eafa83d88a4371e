"""ONNX lets a Conv leave `kernel_shape` to its weights. TensorRT 8 needs it where those are dequantized or computed."""

from __future__ import annotations

from onnx import NodeProto

from .draft import Draft, Replacement, setting


def mend(node: NodeProto, draft: Draft) -> Replacement:
    if setting(node, "kernel_shape") or (weights := node.input[1]) in draft.known.constants:
        return None
    return draft.again(
        node, node.input, kernel_shape=[draft.fixed(weights, at) for at in range(2, draft.rank(weights))]
    )
