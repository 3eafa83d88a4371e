"""Two engines, with a size that depends on the data read between them."""

from __future__ import annotations

from buildprof.graph.partition.data_sizes import Bounds, cut_at_sizes
from buildprof.graph.variant import Variant
from buildprof.schema.traits import BuilderTraits
from buildprof.util.units import listed

from .base import Materialized, Proof, Transform, Workshop


class CutAtSizes(Transform, frozen=True):
    sizes: tuple[tuple[str, Bounds], ...]  # each tensor, with the min, opt and max that the second engine takes
    renames_weights = False
    cuts_the_model = True
    suits_only_these_weights = True

    @property
    def gives_up(self) -> str:
        ranges = listed([f"'{name}' from {low:,} to {high:,}" for name, (low, _, high) in self.sizes])
        return (
            "The builder could not take a size that is computed from the data in one engine, so there are two. "
            f"The second takes {ranges}, and refuses more. That is --max-data-size, or else twice the most that your "
            "--inputs, or made-up ones, gave."
        )

    def apply(self, variant: Variant, shop: Workshop) -> Materialized:
        cut, pieces = cut_at_sizes(variant, dict(self.sizes))
        return Materialized(cut, pieces, lambda: variant.verify_chain(pieces))

    def needs(self, traits: BuilderTraits) -> Proof:
        return "graph_check"
