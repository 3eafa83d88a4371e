"""A chain of engines in which each kind of block is compiled once, and each twin gets its own weights."""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from buildprof.graph.partition.subgraphs import Subgraph
from buildprof.graph.shapes.tensor_table import TensorTable
from buildprof.graph.shared_blocks.block_cuts import cut_at_blocks
from buildprof.graph.shared_blocks.pieces import shared_pieces
from buildprof.graph.variant import Variant
from buildprof.schema.cures import Sharing
from buildprof.schema.options import Options
from buildprof.schema.traits import BuilderTraits

from .base import Materialized, Proof, Transform, Workshop


class ShareBlocks(Sharing, Transform, frozen=True):
    cuts_the_model = True
    compiles_repeats_once = True
    why_it_must_run = "Only a run can show that each twin holds its own weights."

    @staticmethod
    def best_for(options: Options, blocks_in_a_piece: int) -> ShareBlocks:
        """Only a run of the engines proves a refit and 16-bit bindings. Without one, the weights become inputs."""
        traits, settings = options.traits, options.settings
        runs = traits.runs_engines and not settings.why_not_runnable(options.builder.lacks)
        fp16 = runs and settings.fp16 and traits.sets_binding_types and not settings.strongly_typed
        return ShareBlocks(
            "refit" if runs and traits.can_refit else "inputs",
            blocks_in_a_piece,
            fp16,
            traits.needs_entry_casts,
            fp16_tables=fp16,
            sparse=settings.sparsity or "SPARSE_WEIGHTS" in settings.builder_flags,
            all_placeholders=runs and traits.can_refit,
        )

    def apply(self, variant: Variant, shop: Workshop) -> Materialized:
        """A model that buildprof converts to FP16 is cut after that, so that 16-bit tensors join its pieces."""
        whole = variant.as_built(Subgraph(variant.model, variant.profiles))
        model = variant.with_masks_in_range(whole.model)

        def measured() -> TensorTable:
            variant.check_runs()
            return variant.table

        cuts = cut_at_blocks(model, variant.profiles, self.blocks_in_a_piece, measured)
        reordered = variant.reordered(cuts.flow, cuts.table)
        reordered.scratch = dataclasses.replace(
            variant.scratch, fp16_converter=None, has_fp16_flag=False, builder_misreads_new_opsets=False
        )  # all done
        pieces = shared_pieces(reordered, cuts, self)
        if whole.model is variant.model:
            return Materialized(reordered, pieces, lambda: variant.verify_chain(pieces))
        return Materialized(
            reordered, pieces, lambda: reordered.verify(pieces, reordered.written(whole), variant.model)
        )

    def needs(self, traits: BuilderTraits) -> Proof:
        return "engine_match" if self.weights == "refit" else "graph_check"

    def for_builder(self, options: Options) -> Transform:
        possible = self.best_for(options, self.blocks_in_a_piece)
        return replace(
            self,
            weights=self.weights if possible.weights == "refit" else possible.weights,
            fp16_between=self.fp16_between and possible.fp16_between,
            entry_casts=possible.entry_casts,
        )
