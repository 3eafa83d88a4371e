"""Describing the delivered engines, so that they can be deployed without buildprof."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources
from pathlib import Path, PurePosixPath

from msgspec.structs import replace
from onnx import TensorProto, ValueInfoProto, helper

from buildprof.graph.dataflow import shape_inputs
from buildprof.graph.model import Model, dims_of
from buildprof.graph.shared_blocks.in_place_caches import in_place_caches
from buildprof.graph.variant import Piece
from buildprof.runtime.buildprof_runtime import stamp_of
from buildprof.schema.bindings import Binding
from buildprof.schema.events import DeliveredPiece, Delivery
from buildprof.schema.findings import Finding
from buildprof.schema.manifest import (
    FileStamp,
    Manifest,
    ManifestBuilder,
    ManifestInput,
    ManifestOutput,
    ManifestPiece,
    write_manifest,
)
from buildprof.schema.shapes import ShapeRange
from buildprof.schema.traits import traits_of
from buildprof.schema.trials import BuilderInfo
from buildprof.util.cores import in_threads
from buildprof.util.files import write_bytes

from .triton import Unservable, write_repository

MANIFEST, TRITON = "manifest.json", "triton"
_RUNTIME_FILES = ("buildprof_runtime.py", "buildprof_runtime.hpp")


def write_deployment(
    root: Path,
    model: Model,
    builder: BuilderInfo,
    delivery: Delivery,
    pieces: Sequence[Piece],
    bindings: Sequence[Sequence[Binding]],
) -> list[Finding]:
    """Write manifest.json and the runtime, and for a chain a Triton model repository, once the engines are in `root`.

    `bindings` holds what the builder reported for each piece. Where that is nothing, the piece's ONNX is used.
    """
    described: list[ManifestPiece] = []
    for placed, piece, reported in zip(delivery.pieces, pieces, bindings, strict=True):
        described.append(_describe(placed, piece, reported, builder, described))
    taken = {it.tensor: replace(it, name=it.tensor) for piece in described for it in piece.inputs if it.source is None}
    given = {it.tensor: replace(it, name=it.tensor) for piece in described for it in piece.outputs}
    plugins = tuple(Path(plugin).name for plugin in delivery.settings.plugins)
    files = sorted({file for it in described for file in (it.engine, *(weight.file for weight in it.weights))})
    stamps = in_threads(lambda file: FileStamp(**stamp_of(root / file)), files)
    manifest = Manifest(
        schema=2 if any(piece.tensors for piece in pieces) else 1,
        model=model.source.name,
        builder=ManifestBuilder(builder.kind, builder.version, builder.gpu, builder.targets, plugins),
        inputs=tuple(taken[value.name] for value in model.inputs if value.name in taken),
        outputs=tuple(given[value.name] for value in model.proto.graph.output if value.name in given),
        pieces=tuple(described),
        unused_inputs=tuple(value.name for value in model.inputs if value.name not in taken),
        files=dict(zip(files, stamps, strict=True)),
    )
    write_manifest(manifest, root / MANIFEST)
    for name in _RUNTIME_FILES:  # with one engine too, so that a program need not know which build won
        write_bytes(root / "runtime" / name, resources.files("buildprof.runtime").joinpath(name).read_bytes())
    if len(described) == 1:
        return []
    try:
        write_repository(manifest, root, root / TRITON)
    except Unservable as reason:
        message = f"No Triton repository was written, because {reason}. {MANIFEST} describes the chain for other hosts."
        return [Finding("triton_skipped", message, "note")]
    return []


def _describe(
    placed: DeliveredPiece,
    piece: Piece,
    bindings: Sequence[Binding],
    builder: BuilderInfo,
    earlier: Sequence[ManifestPiece],
) -> ManifestPiece:
    graph, reported = piece.model.proto.graph, {binding.name: binding for binding in bindings}
    as_shapes = shape_inputs(piece.model)
    sources = {output.tensor: other.name for other in earlier for output in other.outputs}
    inputs, outputs = (
        [_completed(reported.get(it.name), it, piece, builder) for it in side if it.name in reported or not reported]
        for side in (graph.input, graph.output)
    )

    def as_input(tensor: ManifestOutput) -> ManifestInput:
        known = reported[tensor.name].ranges if reported else ()
        ranges = known or tuple(profile[tensor.name] for profile in piece.build_input.profiles)
        is_shape = ranges[0].values and tensor.name in as_shapes
        if ranges[0].values and not is_shape:  # a shape that this piece reads only as numbers is ordinary data
            ranges = (ShapeRange(tensor.shape or (), tensor.shape or (), tensor.shape or ()),) * len(ranges)
        plain = tuple(ShapeRange(*it.points) for it in ranges)
        return ManifestInput(
            tensor.name, tensor.dtype, tensor.shape, tensor.tensor, is_shape, plain, sources.get(tensor.tensor)
        )

    return ManifestPiece(
        PurePosixPath(placed.onnx).stem,
        placed.engine,
        placed.onnx,
        "builder" if reported else "onnx",
        tuple(map(as_input, inputs)),
        tuple(outputs),
        placed.weights,
        in_place_caches(piece.model),
        piece.data_sizes,
    )


def _completed(binding: Binding | None, value: ValueInfoProto, piece: Piece, builder: BuilderInfo) -> ManifestOutput:
    """What the builder reported, or else what its parser makes of the ONNX."""
    narrowed = {"float64": "float32"} | ({} if traits_of(builder).binds_int64 else {"int64": "int32"})
    if value.name in piece.fp16:
        narrowed["float32"] = "float16"
    declared = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type or TensorProto.FLOAT).name
    dtype = (binding and binding.dtype) or narrowed.get(declared, declared)
    dims = binding.shape if binding and binding.shape is not None else dims_of(value)
    shape = None if dims is None else tuple(dim if isinstance(dim, int) else -1 for dim in dims)
    return ManifestOutput(value.name, dtype, shape, piece.tensors.get(value.name, value.name))
