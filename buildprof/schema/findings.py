"""What a run found: things that the user should know, and where the build's time went."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from buildprof.util.units import Basis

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


class Cost(Struct, frozen=True):
    """Of something that was timed as a whole. One with no nodes, such as a setting, overlaps the others."""

    what: str
    nodes: tuple[str, ...]
    seconds: float
    basis: Basis
    low: float | None = None  # with `high`, the range of an estimate
    high: float | None = None


class Blocks(Struct, frozen=True):
    count: int
    seconds_each: float
    basis: Basis
    low: float | None = None
    high: float | None = None


class GrowthPoint(Struct, frozen=True):
    nodes: int
    seconds: float
    basis: Basis


class Suspect(Struct, frozen=True):
    """A culprit; or, with no nodes, the healthy blocks of a model that is slow only because it has many."""

    nodes: tuple[str, ...]
    modules: tuple[str, ...]
    seconds: float
    basis: Basis
    growth: str
    curve: tuple[GrowthPoint, ...]
    unrolled_steps: int = 0
    low: float | None = None
    high: float | None = None


class Source(Struct, frozen=True):
    """Where in the user's code some of the blamed nodes came from."""

    module: str  # its path in the model, with * for a number that varies; the class's name for the model itself
    file: str | None = None  # without its folders: reports get passed around
    line: int | None = None
    function: str | None = None
    nodes: int = 0

    def __str__(self) -> str:
        if not self.file:
            return self.module
        place = f"{self.function}, {self.file}:{self.line}"
        says_more = self.module and not (self.function or "").startswith(f"{self.module}.")
        return f"{place} (in {self.module})" if says_more else place


class Bottleneck(Struct, frozen=True):
    verdict: Verdict = "unknown"
    nodes: tuple[str, ...] = ()
    reproducer: str | None = None
    ops: tuple[OpCost, ...] = ()
    explanation: str = "No build ran far enough to show where the time goes."
    trial: int | None = None  # the trial whose time this explains
    regions: tuple[Suspect, ...] = ()
    estimated_seconds: float | None = None  # of the whole plain build
    mapped_share: float | None = None  # of the time spent on tactics, how much is traced to nodes
    node_seconds: dict[str, float] = {}  # tactic time of the user's nodes that were timed alone, slowest first
    low: float | None = None  # with `high`, the range of `estimated_seconds`
    high: float | None = None
    blocks: Blocks | None = None
    costs: tuple[Cost, ...] = ()  # dearest first; one that was cut short goes by what it is likely to cost
    sources: tuple[Source, ...] = ()
