"""What TensorRT's reasons for refusing a model mean, and which of them `diagnose` mends."""

from __future__ import annotations

import math
import re

_UNKNOWN = r".*(?:Plugin (?:was )?not found|No (?:importer|checker) registered|could not find plugin|: false$)"
_DECIDED_IF = "Where the inputs' shapes decide which branch runs, `buildprof diagnose` keeps only that branch."
# Each pattern is looked for in "OP_TYPE: REASON", in any case. The first that matches is taken.
_ADVICE = {
    r"low-precision .{0,20}kernel": (
        "Keep that op in FP32, with the QuantizeLinear and DequantizeLinear nodes around it if it has any."
    ),
    r"^(?:DynamicQuantizeLinear|MatMulInteger|ConvInteger|QLinear\w+):": (
        "TensorRT does not take this form of quantization. Build the float model, or quantize that with `python -m "
        "modelopt.onnx.quantization`."
    ),
    r"shiftIsAllZeros|non-?zero zero.?point|only supports symmetric": (
        "Its zero point is not zero, and TensorRT takes only symmetric quantization. Quantize the float model again "
        "with zero points of 0 (in onnxruntime: QInt8, and ActivationSymmetric). If the values are uint8 with a zero "
        "point of 128, `buildprof diagnose` turns them into int8."
    ),
    r"(?:^DequantizeLinear:|IDequantizeLayer).*Int32": (
        "TensorRT does not dequantize an Int32 bias. Leave biases in float (in onnxruntime: QuantizeBias=False). "
        "`buildprof diagnose` folds the bias into a float constant."
    ),
    r"IIfConditional\w* .*same shape|^If:.*(?:same shape|shapes? .{0,40}(?:differ|match))": (
        "The If's two branches give different shapes, which TensorRT does not allow. In PyTorch, such an If often "
        f"comes from squeeze(dim) on a dynamic axis: index that axis, or reshape. {_DECIDED_IF}"
    ),
    r"^If:": (f"TensorRT builds both branches of an If, and here one of them fails. {_DECIDED_IF}"),
    r"^Squeeze:.*reshap": (
        "That axis is not of size 1. The node may be in a branch of an If: TensorRT builds both, whichever runs. "
        f"{_DECIDED_IF}"
    ),
    r"^NonZero:": (
        "This TensorRT has no NonZero, whose output's size depends on the data. Keep the size fixed, and use a mask. "
        "Where it comes from an assignment such as x[mask] = new, `buildprof diagnose` writes that as Where."
    ),
    r"^Scatter\w*:.*reduction|ScatterReduction|Attribute reduction is not supported": (
        "This TensorRT does not take a Scatter with that `reduction`. `buildprof diagnose` leaves out "
        'reduction="none", and rewrites the others if the tensors are small.'
    ),
    r"TopK.*(?:3840|K exceeds|MAX_TOPK)|(?:K exceeds|MAX_TOPK).*(?:3840|TopK)|kMAX_TOPK": (
        "TensorRT's TopK takes a K of at most 3,840. `buildprof diagnose` makes several smaller TopKs of it."
    ),
    r"^Resize:.*antialias": (
        "TensorRT has no antialiased Resize. Export with antialias=False, if the model allows it. For fixed sizes, "
        "`buildprof diagnose` writes it as MatMuls."
    ),
    r"^(?:Sequence(?!Map)\w+|SplitToSequence|ConcatFromSequence):": (
        "TensorRT has no Sequence ops, which come from lists of tensors. Where a list's length is fixed, `buildprof "
        "diagnose` writes it as Split and Concat."
    ),
    r"^(?:Col2Im|DFT|STFT):": (
        "This TensorRT lacks that op, or this form of it. For fixed sizes, `buildprof diagnose` writes it with ops "
        "that TensorRT has."
    ),
    r"^(?:(?:Skip|Simplified|Embed)\w*LayerNormalization|(?:Bias|BiasSplit|Fast|Quick)Gelu|BiasAdd|MultiHeadAttention"
    rf"|Fused(?:MatMul|Gemm|Conv)):{_UNKNOWN}": (
        "That op is onnxruntime's own. Use the model as it was before onnxruntime's optimizer. `buildprof diagnose` "
        "writes the common fused ops out in standard ones."
    ),
    rf"^(?:Gelu|Mish|HardSwish|(?:Layer|Group|RMS)Normalization):{_UNKNOWN}": (
        "That op is newer than this TensorRT. Export with an older opset, or install a later TensorRT. `buildprof "
        "diagnose` writes it out as ONNX defines it."
    ),
    r"^GridSample:.*(?:\b[45]-?D\b|rank|nbDims)|IGridSampleLayer.*(?:dimensions|rank)": (
        "This TensorRT's GridSample takes only 4D tensors. `buildprof diagnose` writes a 5D one as Gathers, unless it "
        "is cubic."
    ),
    r"(?:unsupported|invalid).{0,40}type.{0,20}\bDOUBLE\b": (
        "TensorRT has no double type. Compute in float32. `buildprof diagnose` makes the doubles inside the graph "
        "floats, if the outputs still match."
    ),
    r"(?:not support|unsupported|invalid|legal).{0,60}UINT8|UINT8.{0,60}(?:not support|only|must)": (
        "TensorRT takes uint8 only as an input or an output, next to a Cast. `buildprof diagnose` widens the uint8 "
        "tensors inside the graph."
    ),
    r"(?:same|incompatible|different|mismatched) (?:input |data ?)?types?|types .{0,40}(?:incompatible|differ)": (
        "The op's inputs have different types. Cast one of them in the model's source. `buildprof diagnose` adds the "
        "Cast where that loses no value."
    ),
    r"must be an? (?:initializer|constant|build.time constant)|as an initializer|is_weights\(\)": (
        "TensorRT needs that operand to be a constant. If it does not depend on the inputs' values, `buildprof "
        "diagnose` folds it into one."
    ),
    r"Failed to import initializer": (
        "A weight could not be read. If the weights are in a file of their own, keep it beside the .onnx file, and in "
        "Python call parser.parse_from_file(PATH)."
    ),
    r"volume .{0,60}exceed|exceeds? .{0,60}(?:2\^31|2147483647|2147483648)": (
        "A tensor has more than 2^31 elements. Use smaller maximum shapes."
    ),
}
_RESHAPE = re.compile(r"(?i)reshape (?:would change|changes) volume|reshaping failed|reshape .{0,30}-1 has no")
_RESHAPE_NAME = re.compile(r"IShuffleLayer (\S+): |(?:^|[( ])([^\s(]+): reshape (?:would|changes)")
_VOLUMES = re.compile(r"(?i)volume (\d{1,18}) to (\d{1,18})|Reshaping \[([\d, ]{1,99})\] to \[([\d, ]{1,99})\]")


def advice_for(reason: str, op_type: str = "") -> str:
    """Empty if the reason is none of the known ones."""
    if op_type in ("", "Reshape") and _RESHAPE.search(reason):
        return _fixed_reshape(reason)
    known = (advice for pattern, advice in _ADVICE.items() if re.search(pattern, f"{op_type}: {reason}", re.IGNORECASE))
    return next(known, "")


def _fixed_reshape(reason: str) -> str:
    name, volumes = _RESHAPE_NAME.search(reason), _VOLUMES.search(reason)
    size = "a fixed size that does not fit these shapes"
    if volumes:
        given, held = (math.prod(map(int, re.findall(r"\d+", it))) for it in volumes.groups() if it)
        small, large = sorted((given, held))
        if 0 < small < large and large % small == 0:
            way = "smaller" if held < given else "larger"
            size = f"a fixed size, most often the batch, that is {large // small:,} times {way} than these shapes need"
    return (
        f"{f'The Reshape {name[1] or name[2]}' if name else 'A Reshape'} holds {size}. Build for the shapes that the "
        "model was exported with, or export it again with that axis dynamic: in PyTorch, reshape to x.shape[0] or -1 "
        "in place of a number."
    )
