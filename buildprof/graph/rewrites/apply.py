"""Applying a rewrite to a model, once the rewritten region has been checked by itself."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from buildprof.schema.cures import AppliedRewrite

from ..partition.subgraphs import Subgraph
from ..structure.fingerprints import LEAD_IN
from ..variant import Piece, Variant
from ..walk import all_nodes, bodies_of
from .catalogue import REWRITES
from .region import Edit, Region


@dataclass(frozen=True)
class Rewritten:
    variant: Variant  # the whole model, with the edit made
    _source: Variant
    _edit: Edit
    _positions: frozenset[int]

    def _subgraph(self, positions: Collection[int]) -> Subgraph:
        """Without the outputs that the edit does away with: those that were needed only for their shapes."""
        subgraph, edit = self._source.subgraph(positions), self._edit
        gone = {name for node in edit.removed.values() for name in node.output}
        gone.difference_update(name for node in edit.added for name in node.output)
        outputs = [value for value in subgraph.model.outputs if value.name not in gone]
        return Subgraph(subgraph.model.with_parts(output=outputs), subgraph.profiles)

    def _edited(self, subgraph: Subgraph, *, convert: bool = True) -> Piece:
        return self._source.written(Subgraph(self._edit.applied_to(subgraph.model), subgraph.profiles), convert=convert)

    def probe(self, other_culprits: Collection[str], *, convert: bool = True) -> Piece:
        """The rewritten region with the healthy nodes that lead into it, to be timed."""
        first = min(self._positions)
        start = max([0, first - LEAD_IN, *(at + 1 for at in self._source.positions_of(other_culprits) if at < first)])
        return self._edited(self._subgraph(self._positions.union(range(start, first))), convert=convert)

    def verify(self) -> None:
        """Later layers can hide a wrong region, so the model's own outputs would be a weak check."""
        before = self._subgraph(self._positions)
        self._source.verify([self._edited(before)], against=self._source.written(before))


def rewritten(variant: Variant, name: str, nodes: Collection[str]) -> Rewritten | None:
    """`variant` with the user's `nodes` rewritten, or None if that rewrite does not apply to them."""
    source = _holding(variant, set(nodes))
    if source is None:
        return None
    flow, positions = source.flow, source.positions_of(nodes)
    edit = REWRITES[name].apply(Region(flow, source.table, positions))
    if not edit.removed:
        return None
    touched = frozenset(flow.position[node.output[0]] for node in (edit.removed | edit.bypassed).values())
    rewrites = (*variant.rewrites, AppliedRewrite(name, tuple(nodes)))
    whole = Variant(edit.applied_to(variant.model), variant.profiles, variant.scratch, variant.simplifiers, rewrites)
    return Rewritten(whole, source, edit, touched.union(positions))


def _holding(variant: Variant, nodes: set[str]) -> Variant | None:
    """`variant` itself, or the body within it, that has the nodes."""
    if variant.positions_of(nodes):
        return variant
    for at, node in enumerate(variant.flow.data_nodes):
        if any(inner.name in nodes for body in bodies_of(node) for inner in all_nodes(body)):
            return next(filter(None, (_holding(body, nodes) for body in variant.bodies(at))), None)
    return None
