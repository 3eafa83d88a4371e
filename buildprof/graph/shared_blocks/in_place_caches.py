"""KV caches that an engine updates in place: TensorRT writes a TensorScatter's output into its input's memory."""

from __future__ import annotations

from collections.abc import Sequence

from ..dataflow import SHAPE_READERS
from ..model import Model
from ..scratch import TransformError
from ..variant import Piece


def in_place_caches(model: Model) -> dict[str, str]:
    """The cache that each updated one overwrites."""
    return {node.output[0]: node.input[0] for node in model.nodes.values() if node.op_type == "TensorScatter"}


def check_caches_stay_in_place(pieces: Sequence[Piece]) -> None:
    """Raises TransformError for a chain that TensorRT would refuse, or in which a piece would read the wrong cache."""
    overwritten: set[str] = set()
    for piece in pieces:
        model, inputs = piece.model, {value.name for value in piece.model.inputs}
        outputs = {value.name for value in model.outputs}
        for name in sorted(it for it in inputs if piece.tensors.get(it, it) in overwritten):
            if name in outputs or any(node.op_type not in SHAPE_READERS for node in model.index.readers(name)):
                cache = piece.tensors.get(name, name)
                raise TransformError(f"a piece would read the cache '{cache}' after another has updated it in place")
        for updated, cache in in_place_caches(model).items():
            if cache not in inputs or updated not in outputs:
                raise TransformError("a TensorScatter's cache would not be both an input and an output of its piece")
            overwritten.add(piece.tensors.get(cache, cache))
