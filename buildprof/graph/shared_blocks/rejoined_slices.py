"""A tensor that one block cuts up and the next joins again, which makes the first and the last unlike the others."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from ..dataflow import Dataflow
from ..io.weights import is_external
from ..model import Model
from ..structure.block_layout import constant_behind

_TO_THE_END = np.iinfo(np.int32).max  # or more: no axis of TensorRT's tensors is longer


def without_rejoined_slices(flow: Dataflow) -> Dataflow:
    """Each such Concat becomes an Identity of the whole tensor."""
    concats = (node for node in flow.data_nodes if node.op_type == "Concat")
    wholes = {node.name: whole for node in concats if (whole := _whole_of(node, flow.model))}
    if not wholes:
        return flow
    nodes = (
        helper.make_node("Identity", [wholes[name]], node.output, name) if name in wholes else node
        for name, node in flow.model.nodes.items()
    )
    return flow.of(flow.model.with_parts(node=list(nodes)))


def _whole_of(concat: NodeProto, model: Model) -> str | None:
    """x[:a], x[a:b] and x[b:] make x at every size, if a <= b."""
    axis, reached, sources = concat.attribute[0].i, 0, set()
    for name in concat.input:
        part = model.index.writers.get(name)
        if part is None or part.op_type != "Slice":
            return None
        start, end, *others = (_number(it, model) for it in (part.input[1:] or ["", ""]))
        if start != reached or end is None or end < reached or (others or [0]) not in ([axis], [axis, 1]):
            return None
        reached = end
        sources.add(part.input[0])
    return sources.pop() if len(sources) == 1 and reached >= _TO_THE_END else None


def _number(name: str, model: Model) -> int | None:
    tensor = constant_behind(model, model.index.writers, name)
    if tensor is None or tensor.dims[:] != [1] or is_external(tensor):
        return None
    return int(numpy_helper.to_array(tensor)[0])
