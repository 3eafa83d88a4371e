"""Whether a model that TensorRT refuses is at fault itself."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from buildprof.schema.shapes import Profile
from buildprof.trt_worker.run import load_arrays
from buildprof.util.subprocess_call import SubprocessFailed

from ..dataflow import Dataflow
from ..io.expansion_limits import may_never_end
from ..io.weights import ModelFile
from ..model import Model
from ..variant import Variant
from ..walk import bodies_of, reads
from .check_inputs import saved_inputs, source_model
from .onnxruntime_run import Feeds, brief, evaluate
from .sample_inputs import sample_inputs

_MOST_SECONDS = 30.0
_LACKING_IN_ONNXRUNTIME = re.compile(
    r"NOT_IMPLEMENTED|not a registered function|No op registered|No opset import|official released|IR version",
    re.IGNORECASE,
)
_FAILED_NODE = re.compile(r"while running \S+ node\. Name:'(.*?)' Status")
# These fail for their operands' shapes alone. Any other may have been given a bad index, length or divisor.
_FAIL_FOR_SHAPES = (
    *("Add", "Sub", "Mul", "Pow", "Min", "Max", "Sum", "Where", "Equal", "Less", "Greater", "And", "Or", "PRelu"),
    *("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "MaxPool", "AveragePool"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization"),
    *("Reshape", "Expand", "Concat", "Split", "Squeeze", "Transpose"),
)


def why_onnxruntime_rejects(variant: Variant, inputs: Sequence[Feeds] = ()) -> str:
    """Of the user's model, on their `inputs` or at its opt shapes. Empty if it runs, or if that cannot be told soon."""
    scratch, model = variant.scratch, variant.model
    if may_never_end(model):
        return ""
    files = [saved_inputs({it.name: feeds[it.name] for it in model.inputs}, scratch.folder) for feeds in inputs]
    try:
        seconds = min(_MOST_SECONDS, scratch.seconds_left)
        return scratch.subproc.call(seconds, _error, model.source, variant.profiles[0], files)
    except SubprocessFailed:
        return ""


def _error(source: Path, profile: Profile, inputs: list[Path]) -> str:
    model = source_model(ModelFile(source))
    if inputs:
        errors = [_error_on(model, load_arrays(str(file))) for file in inputs]
        return brief(errors[0]) if errors[0] and all(errors) else ""
    error = _error_on(model, sample_inputs(model, {name: shape.opt for name, shape in profile.items()}, plain=True))
    return brief(error) if error and _holds_for_any_values(str(error), model) else ""


def _error_on(model: Model, feeds: Feeds) -> Exception | None:
    try:
        evaluate(model, [feeds])
    except Exception as error:  # onnxruntime's errors share no other base class
        if "[ONNXRuntimeError]" in str(error) and not _LACKING_IN_ONNXRUNTIME.search(str(error)):
            return error
    return None


def _holds_for_any_values(error: str, model: Model) -> bool:
    """Made-up values may take a branch, or give a size, that real ones never do."""
    if not (named := _FAILED_NODE.search(error)):
        return "while running" not in error  # it was refused before it had any
    failed = model.nodes.get(named[1])
    if failed is None or failed.op_type not in _FAIL_FOR_SHAPES:
        return False
    by_values = Dataflow(model).data_dependent(set())
    for node in model.proto.graph.node:
        if bodies_of(node) or not by_values.isdisjoint(reads(node)):
            by_values.update(node.output)
    return by_values.isdisjoint(failed.output)
