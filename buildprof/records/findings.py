from __future__ import annotations

from typing import Literal

from msgspec import Struct

Basis = Literal["measured", "lower_bound", "estimated"]
Verdict = Literal["region", "spread", "layers", "none", "unknown"]


class Finding(Struct, frozen=True):
    """Something that the user should know. `code` is stable; `message` says what is wrong and what to do."""

    code: str
    message: str
    severity: Literal["note", "warning", "error"] = "warning"


class OpCost(Struct, frozen=True):
    op_type: str
    count: int
    seconds: float
    basis: Basis


class GrowthPoint(Struct, frozen=True):
    nodes: int
    seconds: float
    basis: Basis


class Suspect(Struct, frozen=True):
    """A culprit; or, with no nodes, the healthy blocks of a model that is slow for its size."""

    nodes: tuple[str, ...]
    modules: tuple[str, ...]
    seconds: float
    basis: Basis
    growth: str
    curve: tuple[GrowthPoint, ...]
    unrolled_steps: int = 0


class Bottleneck(Struct, frozen=True):
    verdict: Verdict = "unknown"
    nodes: tuple[str, ...] = ()
    reproducer: str | None = None
    ops: tuple[OpCost, ...] = ()
    explanation: str = "No build ran far enough to show where the time goes."
    trial: int | None = None  # the trial whose time this explains
    regions: tuple[Suspect, ...] = ()
    estimated_seconds: float | None = None  # of the whole plain build
    mapped_share: float | None = None  # of the time spent on tactics, how much is in `node_seconds`
    node_seconds: dict[str, float] = {}  # tactic time by the user's node, slowest first
