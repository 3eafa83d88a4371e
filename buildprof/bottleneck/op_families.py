"""Kinds of op that TensorRT does not take, and how to export a model without them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from onnx import NodeProto


@dataclass(frozen=True)
class Family:
    has: Callable[[NodeProto], bool]
    advice: str
    never_parsed: bool = True  # by any version, so such nodes are at fault whether or not the parser got to them
    quantized: bool = False  # in a form that TensorRT does not take


def _among(*op_types: str) -> Callable[[NodeProto], bool]:
    return lambda node: node.op_type in op_types and node.domain in ("", "ai.onnx")


# Classic TensorRT has these, or ships plugins for them. TensorRT-RTX 1.7 does not.
only_classic_has = _among("NonZero", "RoiAlign", "DeformConv")
_QUANTIZE_ANEW = (
    "TensorRT takes only QuantizeLinear and DequantizeLinear pairs with zero points of 0. Build the float model with "
    "--fp16, or quantize that with `python -m modelopt.onnx.quantization --onnx_path FLOAT.onnx`."
)
_FAMILIES = (
    Family(
        _among("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"),
        "This is dynamic quantization, as onnxruntime's quantize_dynamic writes it.",
        quantized=True,
    ),
    Family(_among("QLinearConv", "QLinearMatMul"), "The model is quantized in the QOperator form.", quantized=True),
    Family(
        lambda node: node.domain.startswith("com.microsoft"),
        "The com.microsoft ops are onnxruntime's own, from its optimizer, quantizer or model builder. Use the model as "
        "it was before that step (with optimum-cli, leave out --optimize): TensorRT does its own fusing.",
        never_parsed=False,  # a plugin may have one's name
    ),
    Family(
        _among(
            *("SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert"),
            *("SequenceLength", "SequenceMap", "SplitToSequence", "ConcatFromSequence"),
        ),
        "Sequence ops come from lists of tensors. In PyTorch, index or slice the tensor in place of split, chunk or "
        "unbind along a dynamic axis, and write into a tensor in place of appending to a list in a scripted loop.",
    ),
    Family(
        lambda node: node.op_type == "ATen" or node.domain == "org.pytorch.aten",
        "ATen nodes are PyTorch ops that the exporter did not translate. Export with a newer opset or dynamo=True, and "
        "without the ATen fallback.",
        never_parsed=False,
    ),
)


def is_never_parsed(node: NodeProto) -> bool:
    return any(family.never_parsed and family.has(node) for family in _FAMILIES)


def advice_on(refused: Iterable[NodeProto], error: str) -> list[str]:
    kinds = list({(node.domain, node.op_type): node for node in refused}.values())
    families = [family for family in _FAMILIES if any(map(family.has, kinds))]
    quantized = "zero point" in error.lower() or any(family.quantized for family in families)
    advice = [family.advice for family in sorted(families, key=lambda it: it.quantized)]
    return [*advice, _QUANTIZE_ANEW] if quantized else advice
