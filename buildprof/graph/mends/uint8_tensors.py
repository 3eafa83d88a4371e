"""TensorRT has uint8 only for a network's inputs and outputs, cast from or to a float. Inside, it is held wider."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, TensorProto, numpy_helper

from ..dataflow import SHAPE_READERS
from ..ops import REARRANGING, quantizes
from ..walk import bodies_of
from .draft import CannotMend, Draft, Replacement, setting

_UINT8, _INT32, _FLOAT = TensorProto.UINT8, TensorProto.INT32, TensorProto.FLOAT
_WRAPPING = ("Add", "Sub", "Mul")
_IN_INTEGERS = (*_WRAPPING, "Div", "Mod")
_GIVING_ITS_VALUES = (
    *(*REARRANGING, "Slice", "Split", "Pad", "MaxPool", "TopK"),
    *("Concat", "Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "Where", "Trilu", "Resize"),
    *("DepthToSpace", "SpaceToDepth", "ReverseSequence", "Min", "Max", "Clip", "Abs", "Sign", "ReduceMin", "ReduceMax"),
)
_ONLY_READING = (
    *SHAPE_READERS,
    "ArgMax",
    "ArgMin",
    "NonZero",
    "Equal",
    "Less",
    "Greater",
    "LessOrEqual",
    "GreaterOrEqual",
)


def mend(node: NodeProto, draft: Draft) -> Replacement:
    op_type, narrow = node.op_type, [name for name in node.input if draft.type_of(name) == _UINT8]
    if op_type in ("Cast", "CastLike"):
        return _cast(node, draft, setting(node, "to") if op_type == "Cast" else draft.type_of(node.input[1]))
    if op_type == "ConstantOfShape" and (value := setting(node, "value")) and value.data_type == _UINT8:
        wide = numpy_helper.from_array(numpy_helper.to_array(value).astype(np.float32))
        return [_held(node.output[0], draft.again(node, node.input, value=wide)[0], draft)]
    if not narrow or node.domain or quantizes(node) or bodies_of(node):
        return None
    is_inexact = setting(node, "reduction", "none") in ("add", "mul") or (
        op_type == "Resize" and setting(node, "mode", "nearest") != "nearest"
    )
    if is_inexact or op_type not in (*_IN_INTEGERS, *_GIVING_ITS_VALUES, *_ONLY_READING):
        raise CannotMend("in a wider type it would not give the values that it gives in uint8")
    kind = _INT32 if op_type in _IN_INTEGERS else _FLOAT
    results = draft.again(node, [draft.cast(_wide(it, draft), kind) if it in narrow else it for it in node.input])
    if op_type not in _ONLY_READING:
        count = len(results) if op_type == "Split" else 1
        for at, result in enumerate(results[:count]):
            results[at] = _held(node.output[at], _wrapped(result, draft) if op_type in _WRAPPING else result, draft)
    return results


def _cast(node: NodeProto, draft: Draft, target: int) -> Replacement:
    name, output, source = node.input[0], node.output[0], draft.type_of(node.input[0])
    floats = (_FLOAT, TensorProto.FLOAT16)
    if source == _UINT8 and target != _UINT8:
        is_an_input = not (draft.writer(name) or name in draft.known.constants)
        return None if is_an_input and target in floats else [draft.cast(_wide(name, draft), target)]
    if target != _UINT8:
        return None
    if source == _UINT8:
        return [_held(output, _wide(name, draft), draft)]
    whole = name if source == TensorProto.INT64 else draft.cast(name, _INT32)
    held = whole if source == TensorProto.BOOL else _wrapped(whole, draft)
    if source in floats and output in draft.outputs:  # TensorRT takes this Cast as it is
        draft.stand_ins["uint8", output] = held
        return None
    return [_held(output, held, draft)]


def _wide(name: str, draft: Draft) -> str:
    return draft.stand_ins.get(("uint8", name)) or draft.cast(name, _FLOAT)


def _held(name: str, wide: str, draft: Draft) -> str:
    """The uint8 tensor itself is pruned, unless it is an output."""
    draft.stand_ins["uint8", name] = wide
    return draft.add("Cast", draft.cast(wide, _FLOAT), to=_UINT8, output=name)


def _wrapped(x: str, draft: Draft) -> str:
    """Modulo 256, whichever way a negative quotient is rounded."""
    base = draft.like(256, x)

    def remainder(of: str) -> str:
        return draft.add("Sub", of, draft.add("Mul", draft.add("Div", of, base), base))

    return remainder(draft.add("Add", remainder(x), base))
