"""A Triton model repository for a chain: a tensorrt_plan model for each piece, and an ensemble that joins them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from google.protobuf import text_encoding

from buildprof.schema.manifest import Manifest, ManifestOutput, ManifestPiece
from buildprof.util.files import copy_file, write_bytes

# The types that Triton's TensorRT backend takes.
_TYPES = {
    "float32": "FP32",
    "float16": "FP16",
    "bfloat16": "BF16",
    "bool": "BOOL",
    "int8": "INT8",
    "uint8": "UINT8",
    "int32": "INT32",
    "int64": "INT64",
}
_RTX_NOTICE = "# These plans are TensorRT-RTX engines, which Triton's stock TensorRT backend does not load."


class Unservable(Exception):
    """Triton would refuse the chain. The message completes the sentence "... because ..."."""


def write_repository(manifest: Manifest, root: Path, repository: Path) -> None:
    """The plans are links to the engines in `root`, or copies. Nothing is written if Unservable is raised."""
    # Named for the model, so that several chains can share a server. Triton's URLs hold these names.
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", PurePath(manifest.model).stem).strip("_")[:100] or "model"
    configs = {f"{name}-{piece.name}": list(_plan_config(name, piece)) for piece in manifest.pieces}
    configs[name] = list(_ensemble_config(name, manifest))
    for model, lines in configs.items():
        write_bytes(repository / model / "config.pbtxt", "".join(f"{line}\n" for line in lines).encode())
    for piece in manifest.pieces:
        copy_file(root / piece.engine, repository / f"{name}-{piece.name}" / "1" / "model.plan", link=True)
    # An ensemble needs a version folder too, and git and object stores drop an empty one.
    write_bytes(repository / name / "1" / ".keep", b"")


def _plan_config(name: str, piece: ManifestPiece) -> Iterator[str]:
    if piece.weights:
        raise Unservable(f"{piece.name} takes its weights as inputs, which an ensemble cannot supply")
    if piece.in_place:
        raise Unservable(f"{piece.name} updates a cache in place, and an ensemble gives each output memory of its own")
    yield from _header(f"{name}-{piece.name}", "tensorrt_plan")
    yield from (_tensor("input", it, it.shape_tensor) for it in piece.inputs)
    # Only a finished engine knows which outputs it computes as shapes. Triton asks it, and sets the flag itself.
    yield from (_tensor("output", it) for it in piece.outputs)
    if piece.profile_count > 1:  # by default Triton uses the first alone
        profiles = ", ".join(f'"{index}"' for index in range(piece.profile_count))
        yield f"instance_group {{ kind: KIND_GPU profile: [{profiles}] }}"


def _ensemble_config(name: str, manifest: Manifest) -> Iterator[str]:
    if manifest.builder.kind == "rtx":
        yield _RTX_NOTICE
    yield from _header(name, "ensemble")
    # Triton refuses is_shape_tensor in an ensemble, and a mapped tensor that nothing reads.
    yield from (_tensor("input", it) for it in manifest.inputs)
    yield from (_tensor("output", it) for it in manifest.outputs)
    wanted = {it.tensor for it in manifest.outputs} | {it.tensor for piece in manifest.pieces for it in piece.inputs}
    yield "ensemble_scheduling {"
    for piece in manifest.pieces:
        outputs = [it for it in piece.outputs if it.tensor in wanted]
        if not piece.inputs or not outputs:
            lacking = "outputs in use" if piece.inputs else "inputs"
            raise Unservable(f"{piece.name} has no {lacking}, and a step needs both")
        yield from ("  step {", f'    model_name: "{name}-{piece.name}"', "    model_version: -1")
        yield from (*_mapping("input_map", piece.inputs), *_mapping("output_map", outputs), "  }")
    yield "}"


def _header(name: str, platform: str) -> list[str]:
    """No batching by Triton: a cut tensor need not have the batch as its first dimension."""
    return [f'name: "{name}"', f'platform: "{platform}"', "max_batch_size: 0"]


def _tensor(side: str, tensor: ManifestOutput, shape_tensor: bool = False) -> str:
    if tensor.shape is None:
        raise Unservable(f"the rank of '{tensor.name}' is unknown (give it a shape in the model)")
    if not tensor.shape:  # with no batch dimension, Triton rejects both empty dims and an empty reshape
        raise Unservable(f"'{tensor.name}' is a scalar, which Triton's TensorRT backend refuses (give it shape [1])")
    if tensor.dtype not in _TYPES:
        raise Unservable(f"'{tensor.name}' is {tensor.dtype}, which Triton's TensorRT backend refuses")
    dims = ", ".join(str(dim or -1) for dim in tensor.shape)  # Triton has no dimension of 0
    flag = " is_shape_tensor: true" if shape_tensor else ""
    return f"{side} {{ name: {_quoted(tensor.name)} data_type: TYPE_{_TYPES[tensor.dtype]} dims: [{dims}]{flag} }}"


def _mapping(field: str, tensors: Iterable[ManifestOutput]) -> Iterator[str]:
    return (f"    {field} {{ key: {_quoted(it.name)} value: {_quoted(it.tensor)} }}" for it in tensors)


def _quoted(text: str) -> str:
    return f'"{text_encoding.CEscape(text.encode(), as_utf8=False)}"'
