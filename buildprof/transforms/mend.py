"""The nodes that the builder refuses become ones that it takes."""

from __future__ import annotations

from buildprof.graph.mends.checked import mended_variant
from buildprof.graph.variant import Variant
from buildprof.schema.traits import BuilderTraits

from .base import Proof, Transform, Workshop


class Mend(Transform, frozen=True):
    """It comes first. What no TensorRT builds is always replaced, and what only some do if its op is in `refused`."""

    refused: tuple[str, ...] = ()
    pinned: tuple[tuple[str, int], ...] = ()  # inputs that choose a branch, each with the one value that it may have
    compiles_all = True

    @property
    def did(self) -> str:  # type: ignore[override]
        return "mended" + "".join(f", for {name} = {value} only" for name, value in self.pinned)

    @property
    def gives_up(self) -> str:
        values = " and ".join(f"'{name}' is {value}" for name, value in self.pinned)
        return f"As --allow permits, the engine computes as if {values}, whatever it is given." if values else ""

    def apply(self, variant: Variant, shop: Workshop) -> Variant:
        return mended_variant(variant, self.refused, dict(self.pinned))

    def needs(self, traits: BuilderTraits) -> Proof:
        return "graph_check"
