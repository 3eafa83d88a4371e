"""A copy of a model with other values in all of its weights, as a later checkpoint has.

python -m benchmarks.retrain MODEL.onnx COPY.onnx
"""

import math
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from buildprof.graph.io.weights import extent_of, is_external
from buildprof.graph.walk import all_tensors

_FACTOR = 0.95


def retrain(source, target):
    model = onnx.load(source, load_external_data=False)
    target.parent.mkdir(parents=True, exist_ok=True)
    for file in {extent_of(it, source).path for it in all_tensors(model.graph) if is_external(it)}:
        shutil.copyfile(file, target.parent / file.relative_to(source.parent))
    for it in model.graph.initializer:
        # A few floats may be the scales of a Resize.
        if it.data_type not in (TensorProto.FLOAT, TensorProto.FLOAT16) or math.prod(it.dims) <= 8:
            continue
        dtype = helper.tensor_dtype_to_np_dtype(it.data_type)
        if is_external(it):
            path, offset, _ = extent_of(it, target)
            np.memmap(path, dtype, "r+", offset, tuple(it.dims))[...] *= _FACTOR
        else:
            it.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(it) * dtype.type(_FACTOR), it.name))
    target.write_bytes(model.SerializeToString())


if __name__ == "__main__":
    retrain(*map(Path, sys.argv[1:]))
