"""Weights on disk: finding external data, reading it, and writing a model out with or without a copy of it."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper, numpy_helper

from buildprof.util.errors import InputError
from buildprof.util.files import files_digest, replacing, write_bytes

from ..model import Model, copy_of, tensor_bytes
from .inline_weights import with_raw_data

_CHUNK_BYTES = 1 << 20
_ALIGNMENT = 4096


class Extent(NamedTuple):
    path: Path
    offset: int
    length: int


class ModelFile(Struct, frozen=True):
    path: Path
    weights_home: Path | None = None  # the folder that its external data is found from, if not its own


def is_external(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def extent_of(tensor: TensorProto, model_path: Path) -> Extent:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    path = model_path.parent / fields.get("location", "").replace("\\", "/")
    return Extent(path, int(fields.get("offset", 0)), int(fields.get("length", 0)) or tensor_bytes(tensor))


def check_external(tensor: TensorProto, model_path: Path) -> Extent:
    try:
        extent = extent_of(tensor, model_path)
    except (ValueError, TypeError):
        raise InputError(f"{model_path} gives '{tensor.name}' a bad file, offset or length. Export it again.") from None
    # In a Hugging Face cache the model and its data are both links, into one folder of blobs.
    homes = (model_path.parent.resolve(), model_path.resolve().parent)
    if "\0" in str(extent.path) or os.path.islink(real := Path(os.path.realpath(extent.path))):
        raise InputError(
            f"The external data of '{tensor.name}' in {model_path} is a loop of links, or no file's name. "
            "Copy the real file beside the model."
        )
    if not any(real.is_relative_to(home) for home in homes):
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


def raw_bytes(tensor: TensorProto, model_path: Path) -> bytes:
    if not is_external(tensor):
        return tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
    extent = extent_of(tensor, model_path)
    with extent.path.open("rb") as file:
        file.seek(extent.offset)
        return file.read(extent.length)


def inline(tensor: TensorProto, model_path: Path) -> None:
    """Bring a tensor's external data into the tensor itself."""
    tensor.raw_data = raw_bytes(tensor, model_path)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def array_of(tensor: TensorProto, model_path: Path) -> NDArray[Any]:
    if not is_external(tensor):
        return numpy_helper.to_array(tensor)
    extent, dtype = extent_of(tensor, model_path), helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if extent.length != math.prod(tensor.dims) * dtype.itemsize:  # several values to a byte
        inline(packed := copy_of(tensor), model_path)
        return numpy_helper.to_array(packed)
    return np.memmap(extent.path, dtype, "r", extent.offset, tuple(tensor.dims))


def data_file_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def _with_weights(model: Model) -> tuple[ModelProto, list[TensorProto]]:
    """The whole model, and those of its weights that are external."""
    proto = copy_of(model.proto)
    proto.graph.initializer.extend(model.used_weights)
    return proto, [tensor for tensor in proto.graph.initializer if is_external(tensor)]


def place(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    tensor.ClearField("external_data")
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def save_model(model: Model, path: Path, consume: Path | None = None) -> None:
    """If it had data files, its weights go into one beside it. That one is `consume`, moved, with the others added."""
    if not model.has_data_files:
        _save_inline(model, path)
        return
    proto, external = _with_weights(model)
    if external:
        name, others = data_file_of(path).name, []
        with replacing(data_file_of(path)) as partial:
            if consume:
                shutil.move(consume, partial)
            for tensor in external:
                if (extent := extent_of(tensor, model.source)).path == consume:
                    place(tensor, name, extent.offset, extent.length)
                else:
                    others.append(tensor)
            with partial.open("ab") as target:
                target.writelines(gathered(others, model.source, name, target.tell()))
    write_bytes(path, proto.SerializeToString())


def _save_inline(model: Model, path: Path) -> None:
    proto, streamed = copy_of(model.proto), []
    proto.graph.initializer.extend(it for it in model.used_weights if not is_external(it))
    for tensor in filter(is_external, model.used_weights):
        bare = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        extent = extent_of(tensor, model.source)
        streamed.append((bare, extent.length, _chunks(extent, b"")))
    with replacing(path) as partial, partial.open("wb") as file:
        file.writelines(with_raw_data(proto, streamed))


def gathered(external: Iterable[TensorProto], model_path: Path, location: str, end: int = 0) -> Iterator[bytes]:
    """Points the tensors at a data file that has `end` bytes, at once, and gives the rest of it as it is asked for."""
    plan = []
    for tensor in external:
        extent, padding = extent_of(tensor, model_path), -end % _ALIGNMENT
        plan.append((padding, extent))
        place(tensor, location, end + padding, extent.length)
        end += padding + extent.length
    return (chunk for padding, extent in plan for chunk in _chunks(extent, bytes(padding)))


def _chunks(extent: Extent, lead: bytes) -> Iterator[bytes]:
    with extent.path.open("rb") as source:
        source.seek(extent.offset)
        for start in range(0, extent.length, _CHUNK_BYTES):
            yield lead + source.read(min(_CHUNK_BYTES, extent.length - start))
            lead = b""


def save_for_a_trial(model: Model, path: Path) -> ModelFile:
    """Weights inside the user's ONNX file lie at any offset, and the builder may need them aligned."""
    if all(extent_of(it, model.source).path != model.source for it in model.used_weights if is_external(it)):
        return save_without_weights(model, path)
    return _saved_whole(model, path)


def _saved_whole(model: Model, path: Path) -> ModelFile:
    if not path.exists():
        save_model(model, path)
    return ModelFile(path)


def save_without_weights(model: Model, path: Path) -> ModelFile:
    """External weights stay where they are, if one folder holds them all: the parser takes no `..` in their paths.

    A link would not do: onnx refuses data that has a second hard link, even to the user's own programs.
    """
    extents = {it.name: extent_of(it, model.source) for it in model.used_weights if is_external(it)}
    real = {file: file.resolve() for file in {extent.path for extent in extents.values()}}
    try:
        home = Path(os.path.commonpath([file.parent for file in real.values()]))
    except ValueError:  # there are none, or they are on several Windows drives
        return _saved_whole(model, path)
    if not path.exists():
        proto, external = _with_weights(model)
        for tensor in external:
            file, offset, length = extents[tensor.name]
            place(tensor, real[file].relative_to(home).as_posix(), offset, length)
        write_bytes(path, proto.SerializeToString())
    return ModelFile(path, home)


def saved_digest(path: Path) -> str:
    """Of a model that `save_model` wrote."""
    return files_digest([file for file in (path, data_file_of(path)) if file.is_file()])
