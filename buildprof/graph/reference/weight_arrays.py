"""A weight as onnxruntime is given it: aligned, and widened if it has 16 bits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
from numpy.typing import NDArray
from onnx import TensorProto, helper

from buildprof.util.cores import in_threads

from ..io.weights import array_of, extent_of, is_external
from .wider_types import widened_array

_CHUNK_VALUES = 1 << 20
_VALUES_FOR_A_THREAD = 8 * _CHUNK_VALUES  # a section of a large decoder holds only one weight


def weight_arrays(weights: Sequence[TensorProto], model_path: Path) -> list[NDArray[Any]]:
    """They are read, not mapped: in a sandbox, a fault for each page costs several times as much as a copy."""
    unfilled = [_unfilled(it, model_path) for it in weights]
    in_threads(lambda fill: fill(), [fill for _, fills in unfilled for fill in fills])
    return [array for array, _ in unfilled]


def _unfilled(weight: TensorProto, model_path: Path) -> tuple[NDArray[Any], list[Callable[[], None]]]:
    """An array, and what is left to do to fill it."""
    dtype = helper.tensor_dtype_to_np_dtype(weight.data_type)
    is_narrow = weight.data_type in (TensorProto.FLOAT16, TensorProto.BFLOAT16)
    if not is_external(weight) or (not is_narrow and dtype.isbuiltin != 1):
        return widened_array(array_of(weight, model_path), weight.data_type), []
    extent, array = extent_of(weight, model_path), np.empty(tuple(weight.dims), np.float32 if is_narrow else dtype)
    values = array.reshape(-1)

    def fill(first: int) -> None:
        narrow = np.empty(_CHUNK_VALUES if is_narrow else 0, dtype)
        with extent.path.open("rb") as file:
            file.seek(extent.offset + first * dtype.itemsize)
            for start in range(first, min(first + _VALUES_FOR_A_THREAD, values.size), _CHUNK_VALUES):
                target = values[start : start + _CHUNK_VALUES]
                read = narrow[: target.size] if is_narrow else target
                if file.readinto(read.view(np.uint8).data) != read.nbytes:
                    raise OSError(f"{extent.path} is cut short")
                if weight.data_type == TensorProto.FLOAT16:
                    target[:] = _widening().run(None, {"narrow": read})[0]
                elif is_narrow:
                    target[:] = read

    return array, [functools.partial(fill, first) for first in range(0, values.size, _VALUES_FOR_A_THREAD)]


@functools.cache
def _widening() -> Any:
    """onnxruntime uses the processor's own instruction for it, which numpy does not."""
    import onnxruntime

    model = onnx.parser.parse_model("""
        <ir_version: 7, opset_import: ["": 13]>
        cast (float16[n] narrow) => (float[n] wide) { wide = Cast<to = 1>(narrow) }
    """)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
