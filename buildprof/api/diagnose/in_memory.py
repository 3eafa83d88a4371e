"""A model that an export script holds in memory. It is saved with the run, whose recipe and --resume need it."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import onnx
from google.protobuf.message import EncodeError

from buildprof.graph.model import copy_of
from buildprof.graph.walk import all_tensors
from buildprof.util.errors import InputError
from buildprof.util.files import files_digest


class OnnxProgram(Protocol):
    """What torch.onnx.export returns."""

    @property
    def model_proto(self) -> Any: ...

    def save(self, destination: Any) -> Any: ...


InMemory = onnx.ModelProto | OnnxProgram | bytes | bytearray | memoryview


@contextlib.contextmanager
def saved_under(parent: Path, model: InMemory) -> Iterator[Path]:
    """Named by its content, so that it never replaces the model of an earlier run. A refused one is removed."""
    made = [it for it in (parent, *parent.parents) if not it.exists()]
    try:
        parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {parent}: {error.strerror}. Give another `out`.") from None
    new = None
    try:
        with tempfile.TemporaryDirectory(dir=parent, prefix=".saving-") as scratch:
            (staged := Path(scratch, "model")).mkdir()
            _save(model, staged / "model.onnx")
            folder = parent / f"source-{files_digest(sorted(staged.iterdir()))[:12]}"
            new = None if folder.exists() else staged.rename(folder)
        yield folder / "model.onnx"
    except InputError:
        if new:
            shutil.rmtree(new, ignore_errors=True)
        with contextlib.suppress(OSError):
            for each in made:
                each.rmdir()
        raise


def _save(model: InMemory, path: Path) -> None:
    if isinstance(model, bytes | bytearray | memoryview):
        path.write_bytes(model)
    elif isinstance(model, onnx.ModelProto):
        if any(map(onnx.external_data_helper.uses_external_data, all_tensors(model.graph))):
            raise InputError("This ModelProto's weights are in other files. Give its path, or load them with it.")
        try:
            onnx.save(model, path)
        except (EncodeError, ValueError):  # over 2 GiB; saving apart takes the weights out of the proto
            onnx.save(copy_of(model), path, save_as_external_data=True, location=f"{path.name}.data")
    elif "model_proto" in dir(model):  # reading it would serialize the model
        model.save(str(path))
    else:
        raise InputError(
            f"A {type(model).__name__} is not an ONNX model. Give a path, a ModelProto, bytes, "
            "or the ONNXProgram that torch.onnx.export(..., dynamo=True) returns."
        )
