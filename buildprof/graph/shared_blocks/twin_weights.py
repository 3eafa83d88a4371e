"""The weights that set a piece apart from its twins: where they lie on disk, and what stands in for them."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from buildprof.schema.trials import StoredWeight
from buildprof.util.files import replacing

from ..io.weights import array_of, extent_of, is_external, place, raw_bytes
from ..model import copy_named, tensor_bytes
from .sparsity import make_sparse

_ALIGNMENT = 64
_CHUNK_BYTES = 1 << 20
_PLACEHOLDER_PERIOD = 4099  # a prime, so that no two rows of a matrix are equal
# Far from any trained weight, yet positive as a scale must be, and within the range of 4-bit and 8-bit types.
_PLACEHOLDER_VALUES = (3.0, 6.0)


class OwnWeights:
    """External data stays where it is. The rest goes into one file, when it is first needed."""

    def __init__(
        self, parts: Mapping[str, Sequence[TensorProto]], source: Path, file: Path, as_fp32: Collection[str] = ()
    ) -> None:
        """Each weight is its `parts`, side by side. Those in `as_fp32` are narrowed to that."""
        self._source, self._file, self._writing = source, file.absolute(), threading.Lock()
        self._to_write: list[tuple[int, Sequence[TensorProto], int]] = []
        self.tensors: dict[str, TensorProto] = {}
        end = 0
        for name, (first, *others) in parts.items():
            if is_external(first) and not others and name not in as_fp32:
                self.tensors[name] = copy_named(first, name)
                continue
            dims = [*first.dims[:-1], sum(it.dims[-1] for it in parts[name])] if others else first.dims
            data_type = TensorProto.FLOAT if name in as_fp32 else first.data_type
            tensor = self.tensors[name] = TensorProto(name=name, data_type=data_type, dims=dims)
            start = end + -end % _ALIGNMENT
            place(tensor, str(self._file), start, tensor_bytes(tensor))
            self._to_write.append((start, parts[name], data_type))
            end = start + tensor_bytes(tensor)

    @property
    def file(self) -> Path | None:
        return self._file if self._to_write else None

    def written(self) -> tuple[StoredWeight, ...]:
        with self._writing:
            if self._to_write and not self._file.exists():
                with replacing(self._file) as partial, partial.open("wb") as file:
                    for offset, parts, data_type in self._to_write:
                        file.seek(offset)
                        file.writelines(self._bytes_of(parts, data_type))
        return tuple(stored_weights(self.tensors.values(), self._source))

    def _bytes_of(self, parts: Sequence[TensorProto], data_type: int) -> Iterator[bytes | memoryview]:
        """A few rows at a time, which stay in the processor's cache."""
        if len(parts) == 1 and data_type == parts[0].data_type:
            yield raw_bytes(parts[0], self._source)
            return
        arrays = [np.atleast_2d(array_of(part, self._source)) for part in parts]
        rows = max(1, _CHUNK_BYTES // max(1, sum(it[:1].nbytes for it in arrays)))
        for start in range(0, len(arrays[0]), rows):
            joined = np.concatenate([it[start : start + rows] for it in arrays], -1)
            if data_type != parts[0].data_type:
                limits = np.finfo(np.float32)
                joined = np.clip(joined, limits.min, limits.max).astype(limits.dtype)
            yield joined.view(np.uint8).data


def stored_weights(tensors: Iterable[TensorProto], model_path: Path) -> Iterator[StoredWeight]:
    for tensor in tensors:
        path, offset, length = extent_of(tensor, model_path)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type).name
        yield StoredWeight(tensor.name, dtype, tuple(tensor.dims), str(path), offset, length)


def placeholder(weight: TensorProto, seed: int, sparse_axes: Sequence[int]) -> TensorProto:
    """A shared engine is compiled with these, so that a weight which a refit misses spoils the outputs."""
    values = np.random.default_rng(seed).uniform(*_PLACEHOLDER_VALUES, _PLACEHOLDER_PERIOD)
    typed = values.astype(helper.tensor_dtype_to_np_dtype(weight.data_type))
    array = np.resize(typed, tuple(weight.dims))
    make_sparse(array, sparse_axes)
    return numpy_helper.from_array(array, weight.name)
