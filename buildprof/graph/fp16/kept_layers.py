"""Keeping nodes in FP32 where the builder does the narrowing, and has to be told layer by layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from ..model import Model
from ..shapes.tensor_table import without_stale_shapes
from ..variant import Piece
from ..walk import all_nodes
from .conversion import types_in
from .unsafe_nodes import unsafe_for_a_builder


def nodes_a_builder_would_break(model: Model) -> tuple[str, ...]:
    """Known from the graph alone, so that no build is spent on finding them."""
    proto = without_stale_shapes(model).with_weights_as_inputs()
    found = unsafe_for_a_builder(proto, types_in(proto))
    return model.user_names(name for name in model.nodes if name in found)


def with_fp32_layers(pieces: Sequence[Piece], user_nodes: Collection[str]) -> Sequence[Piece]:
    """Twins are compiled once, under the first one's names, so what any of them needs holds for all."""
    if not user_nodes:
        return pieces
    twins: dict[str, list[Piece]] = defaultdict(list)
    for piece in pieces:
        twins[piece.build_input.digest].append(piece)

    def is_kept(piece: Piece, name: str) -> bool:
        return any(it in user_nodes for it in piece.model.origins.get(name, ()))

    layers = {}
    for digest, alike in twins.items():
        places = zip(*([node.name for node in all_nodes(it.model.proto.graph)] for it in alike), strict=True)
        layers[digest] = tuple(names[0] for names in places if any(map(is_kept, alike, names)))
    return [replace(piece, fp32_layers=layers[piece.build_input.digest]) for piece in pieces]
