"""A model in an older opset, for a parser that would misread it.

From opset 18 a reduction takes its axes as an input. TensorRT 8.6.0 ignores that input and reduces over all axes,
without a word. It ignores the `start` and `end` that opset 15 gave to Shape, too. ONNX's own converter
cannot go down past a Split, a Pad or a Resize.
"""

from __future__ import annotations

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from buildprof.schema.shapes import LARGEST_DIM

from .io.weights import array_of
from .model import Model, copy_of
from .ops import STANDARD_DOMAINS, attribute_of
from .walk import all_graphs, all_nodes, refill

OPSET_WITH_AXES_AS_ATTRIBUTES = 17
_MEANING_CHANGED = ("GridSample", "DFT")


def in_older_forms(model: Model) -> Model:
    """The model itself, if it has no such node."""
    return _with_shapes_sliced(_with_axes_as_attributes(model))


def _with_shapes_sliced(model: Model) -> Model:
    if not any(map(_takes_part_of_a_shape, all_nodes(model.proto.graph))):
        return model
    proto, origins = copy_of(model.proto), dict(model.origins)
    for graph in reversed(list(all_graphs(proto.graph))):  # a body first, since its node is then copied
        nodes = []
        for node in graph.node:
            if _takes_part_of_a_shape(node):
                whole, start, end = (f"{node.output[0]}_buildprof_{it}" for it in ("whole", "start", "end"))
                limits = {start: attribute_of(node, "start", 0), end: attribute_of(node, "end", LARGEST_DIM)}
                for name, value in limits.items():
                    graph.initializer.append(numpy_helper.from_array(np.array([value], np.int64), name))
                nodes.append(helper.make_node("Shape", node.input, [whole], whole))
                origins[whole] = origins.get(node.name, ())
                node = helper.make_node("Slice", [whole, start, end], node.output, node.name)
            nodes.append(node)
        refill(graph.node, nodes)
    return model.with_proto(proto, origins)


def _takes_part_of_a_shape(node: NodeProto) -> bool:
    return node.op_type == "Shape" and any(it.name == "end" or it.i for it in node.attribute)


def _with_axes_as_attributes(model: Model) -> Model:
    """The model itself, if no reduction needs that or some node has no older form."""
    if not any(map(_takes_axes_as_an_input, all_nodes(model.proto.graph))) or model.proto.functions:
        return model
    proto = copy_of(model.proto)
    if not all(_lowered(node, model) for node in all_nodes(proto.graph) if node.domain in STANDARD_DOMAINS):
        return model
    for opset in (it for it in proto.opset_import if it.domain in STANDARD_DOMAINS):
        opset.version = OPSET_WITH_AXES_AS_ATTRIBUTES
    return model.with_proto(proto)


def _takes_axes_as_an_input(node: NodeProto) -> bool:
    return node.op_type.startswith("Reduce") and node.op_type != "ReduceSum" and any(node.input[1:])


def _lowered(node: NodeProto, model: Model) -> bool:
    """Changes `node`."""
    if node.op_type in _MEANING_CHANGED or not onnx.defs.has(node.op_type, OPSET_WITH_AXES_AS_ATTRIBUTES):
        return False
    if _takes_axes_as_an_input(node):
        if (axes := model.constants.get(node.input[1])) is None or not all(axes.dims):
            return False
        node.attribute.append(helper.make_attribute("axes", array_of(axes, model.source).reshape(-1).tolist()))
        del node.input[1:]
    old, new = onnx.defs.get_schema(node.op_type, OPSET_WITH_AXES_AS_ATTRIBUTES), onnx.defs.get_schema(node.op_type)
    for attribute in [it for it in node.attribute if it.name not in old.attributes]:
        default = new.attributes[attribute.name].default_value if attribute.name in new.attributes else None
        is_default = default is not None and (attribute.i, attribute.s) == (default.i, default.s)
        if not (is_default or attribute.name == "num_outputs"):  # which an even Split says by its outputs
            return False
        node.attribute.remove(attribute)
    is_whole = not any(node.input[old.max_input :])
    del node.input[old.max_input :]
    return is_whole
