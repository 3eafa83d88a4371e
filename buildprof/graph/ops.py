"""What kind of op a node is, where several parts of buildprof need to know."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto, helper

from buildprof.util.units import counted

_OPS_LISTED = 3
STANDARD_DOMAINS = ("", "ai.onnx")
PRODUCTS = frozenset(("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"))
PRODUCT_PREFIXES = ("MatMul", "Gemm", "Conv", "Einsum", "Attention")  # quantized and transposed forms too
BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "Where", "And", "Or", "Xor", "Equal"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
)
RESHAPING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")  # the values stay in their order
REARRANGING = (*RESHAPING, "Transpose", "Expand", "Tile")  # every value comes out again
INDEX_TYPES = (TensorProto.INT64, TensorProto.INT32)
STRUCTURAL_TYPES = (*INDEX_TYPES, TensorProto.BOOL)  # of sizes, axes, indices and conditions
WHOLE_NUMBERS = (*INDEX_TYPES, TensorProto.UINT64, TensorProto.UINT32)
DATA_DEPENDENT_OPS = ("NonZero", "NonMaxSuppression", "Unique", "Compress")  # their inputs' values decide their shapes
# The inputs whose values decide the shape of an op's output.
SHAPE_SLOTS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "Split", "Squeeze", "Unsqueeze", "Pad", "OneHot"), (1,)),
    "Upsample": (1,),
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
}


def quantizes(node: NodeProto) -> bool:
    """QuantizeLinear, DequantizeLinear, or a vendor's form of either."""
    return "quantizelinear" in node.op_type.lower()


def constant_value(node: NodeProto) -> TensorProto | None:
    """Of a Constant node that holds a tensor."""
    holds_one = node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t")
    return node.attribute[0].t if holds_one else None


def attribute_of(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(it) for it in node.attribute if it.name == name), default)


def settings_of(node: NodeProto) -> tuple[bytes, ...]:
    """Its attributes, to be compared or hashed."""
    return tuple(it.SerializeToString() for it in node.attribute[:])


def asked_axes(shape: NodeProto) -> slice:
    """Those whose sizes a Shape node gives."""
    return slice(attribute_of(shape, "start", 0), attribute_of(shape, "end"))


def node_like(node: NodeProto, inputs: Sequence[str], outputs: Sequence[str], name: str | None = None) -> NodeProto:
    """The same op and attributes."""
    other = helper.make_node(node.op_type, inputs, outputs, name, domain=node.domain)
    other.attribute.extend(node.attribute)
    return other


def op_counts(nodes: Iterable[NodeProto]) -> Counter[str]:
    """Of nodes that compute something. Whether a constant is a node or an initializer is the exporter's whim."""
    return Counter(op_type for node in nodes if (op_type := node.op_type) != "Constant")


def listed_ops(counts: Sequence[tuple[str, int]]) -> str:
    """The first few op types, each with its count."""
    first, others = counts[:_OPS_LISTED], len(counts) - _OPS_LISTED
    rest = f" and {counted(others, 'other kind')}" if others > 0 else ""
    return ", ".join(f"{count} {op_type}" for op_type, count in first) + rest


def opset_of(model: ModelProto) -> int:
    return max((it.version for it in model.opset_import if it.domain in STANDARD_DOMAINS), default=0)
