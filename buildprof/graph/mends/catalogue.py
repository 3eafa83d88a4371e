"""Every kind of mend, in the order in which each is offered a node. This file is quick to import."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    name: str  # of the module here that has its `mend(node, draft)`
    ops: tuple[str, ...]  # none: any
    did: str
    in_the_source: str = ""
    only_if_refused: bool = False  # some versions build these ops as they are
    is_a_repair: bool = False  # it changes no operand's value, so it may be made where nothing can run the original
    loses_digits: bool = False


SEQUENCE_OPS = (
    *("SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SequenceErase", "SequenceAt", "SequenceLength"),
    *("SplitToSequence", "ConcatFromSequence"),
)
_FUSED_OPS = (
    *("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "BiasSplitGelu", "BiasAdd", "FusedMatMul", "FusedGemm", "FusedConv"),
    *("SkipLayerNormalization", "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"),
    "EmbedLayerNormalization",
)
_UNOPTIMIZED = "Use the model as it was before onnxruntime's optimizer."
# A model with any of these has to be quantized anew, whatever else is mended.
QUANTIZED_FOR_A_CPU = ("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger", "QLinearConv", "QLinearMatMul")

KINDS = (
    Kind(
        "decided_ifs",
        ("If",),
        "each became the branch that it takes at all of your shapes",
        "Give squeeze() only axes of a fixed size, or index with [..., 0]; trace the model in place of scripting it.",
    ),
    Kind(
        "sequences",
        (*SEQUENCE_OPS, "Identity"),
        "the list's tensors are used directly",
        "Slice the tensor in place of split(), chunk() or unbind().",
    ),
    Kind(
        "quantized_types",
        ("QuantizeLinear", "DequantizeLinear"),
        "Int32 constants were dequantized, and uint8 centred on 128 became int8",
        "Quantize to symmetric int8, and leave biases in float (onnxruntime: QuantizeBias=False).",
    ),
    Kind(
        "mixed_types",
        (),
        "operands of two types, which onnxruntime refuses too, were cast to one without loss",
        "Cast the operands to one type before the export.",
        is_a_repair=True,
    ),
    Kind(
        "uint8_tensors",
        (),
        "uint8 is held in a wider type inside the graph",
        "Use bool for masks, and cast an image to float first.",
        is_a_repair=True,
    ),
    Kind("doubles", (), "double became float inside the graph", "Compute in float32.", loses_digits=True),
    Kind(
        "masked_assignment",
        ("ScatterND",),
        "Where replaces an assignment through NonZero",
        "Write torch.where(mask, new, x) in place of x[mask] = new.",
    ),
    Kind(
        "masked_axis",
        ("ScatterND",),
        "Where replaces an assignment through NonZero",
        "Write torch.where(mask, new, x) in place of x[:, mask] = new.",
    ),
    Kind(
        "scatters",
        ("ScatterElements", "ScatterND"),
        'a one-hot table does the reduction, and reduction="none" is left out',
        only_if_refused=True,
    ),
    Kind("large_topk", ("TopK",), "several TopKs of at most 3,840 replace each", "Keep K at 3,840 or less."),
    Kind("col2im", ("Col2Im",), "a Gather puts the patches in place", "For patches that tile, reshape and permute."),
    Kind(
        "antialiased_resize",
        ("Resize",),
        "a MatMul for each axis applies the antialiasing filter",
        "Resize before the model, or with antialias=False.",
    ),
    Kind("resize_as_gathers", ("Resize",), "Gathers replace each Resize", only_if_refused=True),
    Kind("kernel_shapes", ("Conv",), "each now states its kernel's shape", only_if_refused=True),
    Kind("fourier", ("DFT", "STFT"), "a product with the Fourier basis replaces each"),
    Kind("grid_sample_5d", ("GridSample",), "Gathers sample the volume", only_if_refused=True),
    Kind("fused_ops", _FUSED_OPS, "onnxruntime's fused ops were written out", _UNOPTIMIZED),
    Kind(
        "fused_attention", ("Attention", "MultiHeadAttention"), "onnxruntime's attention was written out", _UNOPTIMIZED
    ),
    Kind(
        "function_ops",
        (),
        "each was written out as ONNX defines it",
        "Export with an older opset, or use a newer TensorRT.",
        only_if_refused=True,
    ),
)
