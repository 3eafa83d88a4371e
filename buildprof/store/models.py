"""Every form of the user's model that a plan asks for, and the files that are made from them."""

from __future__ import annotations

import dataclasses
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from buildprof.graph.fp16.kept_layers import with_fp32_layers
from buildprof.graph.scratch import TransformError
from buildprof.graph.variant import Piece, Variant
from buildprof.schema.shapes import Profile
from buildprof.transforms.base import Materialized, Transforms

Simplifier = Callable[[tuple[Profile, ...], Sequence[str]], Variant]


class ModelStore:
    """Safe to share between threads. Each model is made once."""

    def __init__(self, original: Variant, simplify: Simplifier) -> None:
        self.original, self.simplify = original, simplify
        self._variants: dict[Transforms, Variant | TransformError] = {(): original}
        self._turns: dict[Transforms, threading.Lock] = defaultdict(threading.Lock)
        self._adopted: dict[tuple[Transforms, tuple[str, ...]], Materialized] = {}

    def adopt_variant(self, transforms: Transforms, variant: Variant) -> None:
        """One that was made, and checked, elsewhere."""
        self._variants[transforms] = variant

    def adopt_files(self, transforms: Transforms, kept_in_fp32: tuple[str, ...], made: Materialized) -> None:
        self._adopted[transforms, kept_in_fp32] = made

    def variant(self, transforms: Transforms) -> Variant:
        """For transforms that leave the model in one piece. Raises TransformError."""
        with self._turns[transforms]:
            if transforms not in self._variants:
                try:
                    changed = transforms[-1].apply(self.variant(transforms[:-1]), self)
                    assert isinstance(changed, Variant), f"{transforms[-1]} cuts the model, so it comes last"
                    self._variants[transforms] = changed
                except TransformError as reason:
                    self._variants[transforms] = reason
        if isinstance(made := self._variants[transforms], TransformError):
            raise made
        return made

    def materialize(self, transforms: Transforms, kept_in_fp32: tuple[str, ...] = ()) -> Materialized:
        """Writes the files to build. Raises TransformError."""
        made = self._adopted.get((transforms, kept_in_fp32)) or self._written(transforms, kept_in_fp32)
        for_the_builder = set(kept_in_fp32 if self.original.scratch.has_fp16_flag else ())
        return dataclasses.replace(made, pieces=with_fp32_layers(made.pieces, for_the_builder))

    def _written(self, transforms: Transforms, kept_in_fp32: tuple[str, ...]) -> Materialized:
        cutting = transforms[-1] if transforms and transforms[-1].cuts_the_model else None
        whole = transforms[:-1] if cutting else transforms
        variant = self.variant(whole).keeping_in_fp32(kept_in_fp32) if kept_in_fp32 else self.variant(whole)
        unchecked = any(self.variant(whole[: count + 1]).unchecked for count in range(len(whole)))
        if cutting and isinstance(made := cutting.apply(variant, self), Materialized):
            # Pieces are compared with their model's source, which for a mended model is not the user's file.
            has_its_own_source = variant.model.source != self.original.model.source
            return dataclasses.replace(made, unchecked=True) if unchecked and has_its_own_source else made
        return Materialized(variant, [variant.whole()], unchecked=unchecked)

    def discard(self, pieces: Sequence[Piece], in_use: Collection[Piece]) -> None:
        """Free the disk space of pieces that will not be delivered. Nothing may be being materialized meanwhile."""
        kept = {piece.build_input.path for piece in in_use}
        for piece in pieces:
            if piece.span and piece.build_input.path not in kept:
                self.original.discard(piece)
