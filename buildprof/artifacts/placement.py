"""Putting the files of each piece into a result."""

from __future__ import annotations

import shutil
from pathlib import Path

import onnx
from msgspec.structs import replace

from buildprof.graph.io.weights import data_file_of, save_model
from buildprof.graph.shared_blocks.twin_weights import stored_weights
from buildprof.graph.variant import Piece
from buildprof.schema.events import DeliveredPiece
from buildprof.schema.trials import StoredWeight
from buildprof.search.attempts import Attempt
from buildprof.util.cores import in_threads
from buildprof.util.files import copy_file

from .destination import Destination


def placed_pieces(run: Destination, root: Path, winner: Attempt) -> list[DeliveredPiece]:
    """Twins that take their weights as inputs share one engine's file."""
    count, engines, delivered = len(winner.pieces), dict[int, str](), []
    names = ["model"] if count == 1 else [f"piece-{index + 1:0{len(str(count))}}" for index in range(count)]
    # Another plan may be reading the same scratch files, so they are taken only where copies might fill the disk.
    short_of_room = shutil.disk_usage(root).free < 2 * sum(piece.model.weight_bytes for piece in winner.pieces)
    files = [root / "onnx" / f"{name}.onnx" for name in names]
    in_threads(lambda it: _place_onnx(*it, run.folder.work, short_of_room), zip(winner.pieces, files, strict=True))
    for name, piece, result in zip(names, winner.pieces, winner.results, strict=True):
        onnx_file, weights = f"onnx/{name}.onnx", tuple[StoredWeight, ...]()
        if result.number not in engines:
            engines[result.number] = f"engines/{name}.engine"
            copy_file(run.folder.trial_engine(result.number), root / engines[result.number], link=True)
        if piece.twin and piece.twin.gets_them_by == "inputs":
            saved = onnx.load(root / onnx_file, load_external_data=False).graph.initializer
            stored = stored_weights((it for it in saved if it.name in piece.model.weights), Path(onnx_file))
            weights = tuple(replace(it, file=f"weights/{name}.bin") for it in stored)
            if weights:  # onnx.load refuses a file that has a second link, so one is made only to spare a full disk
                copy_file(data_file_of(root / onnx_file), root / weights[0].file, link=short_of_room)
        graph = piece.model.proto.graph
        inputs, outputs = (tuple(value.name for value in side) for side in (graph.input, graph.output))
        engine, tensors = engines[result.number], dict(piece.tensors)
        delivered.append(
            DeliveredPiece(
                onnx_file, engine, inputs, outputs, result.seconds, result.number, tensors, weights, piece.data_sizes
            )
        )
    return delivered


def _place_onnx(piece: Piece, target: Path, work: Path, short_of_room: bool) -> None:
    if piece.twin:
        piece.twin.weights()
    if piece.model.has_data_files or piece.build_input.weights_home:  # what was built points to other files
        save_model(piece.model, target, piece.twin.file if piece.twin and short_of_room else None)
    else:
        copy_file(piece.build_input.path, target, link=piece.build_input.path.parent == work)
