"""Weights on disk: finding external data, reading it, and writing a model out with its own copy."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from buildprof.records.errors import InputError
from buildprof.records.files import replacing, write_bytes

from .model import Model, copy_of, tensor_bytes

_CHUNK_BYTES = 8 << 20
_ALIGNMENT = 4096


class Extent(NamedTuple):
    path: Path
    offset: int
    length: int


def is_external(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def extent_of(tensor: TensorProto, model_path: Path) -> Extent:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    path = model_path.parent / fields.get("location", "").replace("\\", "/")
    return Extent(path, int(fields.get("offset", 0)), int(fields.get("length", 0)) or tensor_bytes(tensor))


def check_external(tensor: TensorProto, model_path: Path) -> Extent:
    try:
        extent = extent_of(tensor, model_path)
    except ValueError:
        raise InputError(f"{model_path} gives '{tensor.name}' a bad offset or length. Export it again.") from None
    # In a Hugging Face cache the model and its data are both links, into one folder of blobs.
    homes = (model_path.parent.resolve(), model_path.resolve().parent)
    if not any(extent.path.resolve().is_relative_to(home) for home in homes):
        raise InputError(f"{model_path} keeps weights in {extent.path}, outside its own folder. Move them beside it.")
    if not extent.path.is_file():
        raise InputError(
            f"The external data file {extent.path} is missing. {model_path.name} keeps weights there: "
            "copy it along with the model, under the same name."
        )
    if (size := extent.path.stat().st_size) < extent.offset + extent.length or min(extent[1:]) < 0:
        raise InputError(
            f"The external data file {extent.path} is cut short: '{tensor.name}' ends at byte "
            f"{extent.offset + extent.length:,} of {size:,}. Copy it again (or run `git lfs pull`)."
        )
    return extent


def inline(tensor: TensorProto, model_path: Path) -> None:
    """Bring a tensor's external data into the tensor itself."""
    extent = extent_of(tensor, model_path)
    with extent.path.open("rb") as file:
        file.seek(extent.offset)
        tensor.raw_data = file.read(extent.length)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def array_of(tensor: TensorProto, model_path: Path) -> NDArray[Any]:
    if not is_external(tensor):
        return numpy_helper.to_array(tensor)
    extent, dtype = extent_of(tensor, model_path), helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return np.memmap(extent.path, dtype, "r", extent.offset, tuple(tensor.dims))


def data_file_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def save_model(model: Model, path: Path) -> None:
    """Weights that were external stay so, streamed into one file beside the model."""
    proto = copy_of(model.proto)
    proto.graph.initializer.extend(model.used_weights)
    if external := [tensor for tensor in proto.graph.initializer if is_external(tensor)]:
        data_path = data_file_of(path)
        with replacing(data_path) as partial, partial.open("wb") as target:
            for tensor in external:
                extent = extent_of(tensor, model.source)
                offset = target.seek(-target.tell() % _ALIGNMENT, os.SEEK_CUR)
                _copy(extent, target)
                tensor.ClearField("external_data")
                for key, value in (("location", data_path.name), ("offset", offset), ("length", extent.length)):
                    tensor.external_data.add(key=key, value=str(value))
    write_bytes(path, proto.SerializeToString())


def _copy(extent: Extent, target: BinaryIO) -> None:
    with extent.path.open("rb") as source:
        source.seek(extent.offset)
        for start in range(0, extent.length, _CHUNK_BYTES):
            target.write(source.read(min(_CHUNK_BYTES, extent.length - start)))


def files_digest(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    return digest.hexdigest()


def saved_digest(path: Path) -> str:
    """Of a model that `save_model` wrote."""
    return files_digest([file for file in (path, data_file_of(path)) if file.is_file()])
