"""DriveWorks' --testFile: records of raw float32, each all the inputs and then all the expected outputs."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from buildprof.schema.shapes import format_dims
from buildprof.util.errors import InputError
from buildprof.util.units import listed

Shapes = Mapping[str, Sequence[int]]
Arrays = dict[str, NDArray[np.float32]]
_FLOAT32 = np.dtype("<f4")


def read_records(path: Path, inputs: Shapes, outputs: Shapes) -> Iterator[tuple[Arrays, Arrays]]:
    """Each record's feeds and expected outputs, one in memory at a time. The file is checked before this returns."""
    tensors = [*inputs.items(), *outputs.items()]
    if unknown := [name for name, shape in tensors if any(dim < 0 for dim in shape)]:
        raise InputError(f"A test file holds no shapes, and that of {listed(unknown)} is not fixed. Give the shapes.")
    record = _FLOAT32.itemsize * sum(math.prod(shape) for _, shape in tensors)
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
    except OSError as error:
        raise InputError(f"Cannot read the test file {path}: {error.strerror}. Check the path.") from None
    if not size or not record or size % record:
        layout = listed([f"{name} {format_dims(shape)}" for name, shape in tensors], 12)
        raise InputError(
            f"The test file {path} has {size:,} bytes, but needs one or more whole records of {record:,} ({layout}). "
            "Write each as raw float32 with no header, at the engine's batch size."
        )
    return _records(path, size // record, inputs, outputs)


def _records(path: Path, count: int, inputs: Shapes, outputs: Shapes) -> Iterator[tuple[Arrays, Arrays]]:
    with path.open("rb") as file:

        def read(shapes: Shapes) -> Arrays:
            return {name: np.fromfile(file, _FLOAT32, math.prod(it)).reshape(it) for name, it in shapes.items()}

        for _ in range(count):
            yield read(inputs), read(outputs)
