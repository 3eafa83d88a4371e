"""manifest.json: what a program needs to know to run the delivered engines without buildprof.

This is a stored format. Add fields with defaults; a change of meaning needs a new `schema` and a migration.
"""

from __future__ import annotations

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from buildprof.util.files import write_bytes

from .shapes import ShapeRange
from .trials import BuilderKind, StoredWeight


class ManifestBuilder(Struct, frozen=True):
    kind: BuilderKind
    version: str
    gpu: str | None = None
    targets: tuple[str, ...] = ()
    plugins: tuple[str, ...] = ()  # file names of the libraries to load first


class ManifestOutput(Struct, frozen=True):
    name: str
    dtype: str  # as numpy names it
    shape: tuple[int, ...] | None  # -1 where it varies; None when even the rank is unknown
    tensor: str = ""  # the name that joins it to the chain; in older files, always `name`


class ManifestInput(ManifestOutput, frozen=True):
    shape_tensor: bool = False  # its values decide shapes, and are read from host memory
    profiles: tuple[ShapeRange, ...] = ()  # of its shape; for a shape tensor, of its values
    source: str | None = None  # the piece that writes it; None for an input of the model


class ManifestPiece(Struct, frozen=True):
    name: str
    engine: str
    onnx: str
    bindings_from: Literal["builder", "onnx"]
    inputs: tuple[ManifestInput, ...]
    outputs: tuple[ManifestOutput, ...]
    weights: tuple[StoredWeight, ...] = ()  # further inputs, which never change
    in_place: dict[str, str] = {}  # outputs that must be bound to the address of an input, both by `name`
    data_sizes: tuple[str, ...] = ()  # shape tensors that are computed from the data, and so differ from run to run

    @property
    def profile_count(self) -> int:
        """An engine with nothing dynamic has one profile, however many the model has."""
        dynamic = (len(it.profiles) for it in self.inputs if it.shape_tensor or -1 in (it.shape or ()))
        return max(dynamic, default=1)


class FileStamp(Struct, frozen=True):
    bytes: int
    crc32: int


class Manifest(Struct, frozen=True, kw_only=True):
    schema: int = 1  # 2 if any binding's tensor is not its name, which a reader of 1 would bind wrongly
    model: str
    builder: ManifestBuilder
    inputs: tuple[ManifestInput, ...]
    outputs: tuple[ManifestOutput, ...]
    pieces: tuple[ManifestPiece, ...]  # in the order in which they run
    unused_inputs: tuple[str, ...] = ()  # the model has them, and no engine does
    files: dict[str, FileStamp] = {}  # each engine and file of weights


def write_manifest(manifest: Manifest, path: Path) -> None:
    write_bytes(path, msgspec.json.format(msgspec.json.encode(manifest), indent=1) + b"\n")
