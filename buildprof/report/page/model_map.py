"""The model as a ribbon in running order, coloured by build cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from buildprof.schema.outline import Module, Outline, Share

_LEAST_SHARE_LABELLED = 0.04
_COSTLY = 0.4
_COST_SOURCES = {
    "probes": "what builds of its parts show",
    "log": "the time that the log gives for each node's tactics",
}


@dataclass(frozen=True)
class Band:
    """Cells side by side that share a label."""

    label: str
    cells: int
    roomy: bool  # enough for its label


class ModelMap:
    def __init__(self, outline: Outline) -> None:
        shares = [cell.share for cell in outline.cells]
        pieces = itertools.accumulate((max(share.cuts, default=1) for share in shares), max)
        self.outline = outline
        self.modules = _bands(cell.module for cell in outline.cells)
        self.culprits = _culprit_bands(shares) if outline.root.share.blamed else []
        self.pieces = _bands(f"piece {number}" for number in pieces) if outline.root.share.cuts else []
        self.cost_source = _COST_SOURCES.get(outline.cost_source or "", "")
        self.folded = _has_copies(outline.root)
        # Seconds a node, in the costliest cell.
        self.costliest = max(share.seconds / share.nodes for share in shares) if outline.cost_source == "log" else 0.0

    def heat(self, share: Share) -> str:
        """On a square-root scale, so that a culprit does not bleach all the rest."""
        if not self.costliest:
            return f"{math.sqrt(share.blamed / share.nodes):.0%}"
        return f"{min(1, math.sqrt(share.seconds / share.nodes / self.costliest)):.0%}"

    def opens(self, module: Module) -> bool:
        """On the way to the culprit, and where most of the model or much of its cost is."""
        share, whole = module.share, self.outline.root.share
        if share.blamed:
            return share.blamed < share.nodes
        is_costly = share.seconds > _COSTLY * whole.seconds
        if module.copies > 1:  # only the log tells a block's parts apart
            return is_costly and self.costliest > 0
        return 2 * share.nodes > whole.nodes or is_costly


def _has_copies(module: Module) -> bool:
    return module.copies > 1 or any(map(_has_copies, module.children))


def _bands(labels: Iterable[str]) -> list[Band]:
    runs = [(label, len(list(cells))) for label, cells in itertools.groupby(labels)]
    total = sum(cells for _, cells in runs)
    return [Band(label, cells, cells >= _LEAST_SHARE_LABELLED * total) for label, cells in runs]


def _culprit_bands(shares: list[Share]) -> list[Band]:
    """The widest is labelled however narrow it is: its label may spill over the empty bands beside it."""
    bands = _bands("culprit" if share.blamed else "" for share in shares)
    widest = max((band for band in bands if band.label), key=lambda band: band.cells)
    return [Band(band.label, band.cells, band.roomy or band is widest) for band in bands]
