"""A trial is one build: a model and frozen settings in, an engine or a reason out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct, field

from .bindings import Binding
from .settings import Settings
from .shapes import Profile, is_dynamic
from .timeline import Forecast, Timeline

Status = Literal["built", "timeout", "out_of_memory", "failed", "crashed", "stopped"]
Role = Literal["whole", "piece", "probe", "refit"]
OomKind = Literal["host", "gpu", "workspace"]
BuilderKind = Literal["tensorrt", "rtx"]
StopEarly = Callable[[Forecast], str | None]  # gives the reason
NOISE = 1.25  # two builds of one model differ by up to this factor


class Memory(NamedTuple):
    """In bytes. Where a kind does not apply, a build needs none of it, and the room for it is infinite."""

    host: float
    gpu: float


class BuilderInfo(Struct, frozen=True):
    kind: BuilderKind
    version: str
    python: str = ""
    gpu: str | None = None
    targets: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()  # names of Settings that it has no equivalent for
    tactic_sources: tuple[str, ...] = ()
    default_tactic_sources: tuple[str, ...] = ()
    gpus: tuple[int, ...] = ()  # the visible ones that are like the first
    gpu_memory: int = 0
    cannot_run: str = "it is not known whether this builder can"  # why its engines cannot run here; empty if they can
    cancels: bool = False
    needs_numpy: bool = False  # and nothing else, to run its engines

    def __str__(self) -> str:
        name = "TensorRT-RTX" if self.kind == "rtx" else "TensorRT"
        place = f" for {', '.join(self.targets)}" if self.targets else f" on {self.gpu}" if self.gpu else ""
        return f"{name} {self.version}{place}"


class StoredWeight(Struct, frozen=True):
    """A tensor's raw bytes in a file."""

    name: str
    dtype: str  # as numpy names it
    shape: tuple[int, ...]
    file: str
    offset: int
    bytes: int


class Refittable(Struct, frozen=True):
    """What a refit will change in an engine, and what it leaves."""

    weights: tuple[str, ...]
    constants: tuple[StoredWeight, ...]  # TensorRT asks again for those that it has combined with a weight
    placeholders: bool  # the engine is of no use until each of `weights` is replaced


@dataclass(frozen=True)
class BuildInput:
    """An ONNX file to build, with its shapes."""

    path: Path
    digest: str  # of its content, so that a trial is recognised whatever the file is called
    profiles: tuple[Profile, ...]
    nodes: int
    weight_bytes: int = 0
    weights_home: Path | None = None  # the folder that its external data is found from, if not its own
    refittable: Refittable | None = None
    weightless_digest: str = ""  # only if it holds none of the user's weights: equal where the engines would be

    @property
    def dynamic(self) -> bool:
        return is_dynamic(self.profiles)


class ChainPiece(Struct, frozen=True):
    """An engine, as it is run in a chain."""

    engine: str
    tensors: dict[str, str] = {}  # by binding, where the two names differ
    weights: tuple[StoredWeight, ...] = ()  # those that it takes as inputs
    data_sizes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Refit:
    """In place of compiling, a copy of an engine gets other weights."""

    base: int | Path  # the trial that built that engine, or its file
    digest: str  # of the model that has these weights
    weights: Callable[[], tuple[StoredWeight, ...]]


@dataclass(frozen=True)
class Trial:
    label: str
    build_input: BuildInput
    settings: Settings
    limit: float
    role: Role = "whole"
    repeat: bool = False  # build it even if the executor remembers an answer
    may_overrun: bool = False  # past its limit, until it is stopped
    refit: Refit | None = None
    plan: int = 0  # equal for the pieces of one plan
    kind: str = ""  # equal for pieces whose engines differ only in the weights that a refit gives them


class TrialResult(Struct, frozen=True):
    number: int
    status: Status
    seconds: float  # parsing and building; only a lower bound unless the build ended by itself
    peak_memory: int = 0
    timeline: Timeline = Timeline()
    error: str = ""
    rejected_nodes: tuple[str | int, ...] = ()  # by the parser: names, or positions in the graph
    parsed: bool = True
    stopped_by_forecast: bool = field(default=False, name="doomed")  # which was clearly past its limit
    cold_seconds: float | None = None  # what an empty timing cache would have made of it, if it had a warm one
    bindings: tuple[Binding, ...] = ()  # of an engine that may be delivered
    short_of: OomKind | None = None  # if it ran out of memory
    cpu_seconds: float | None = None
    host_was_loaded: bool = False
    cached: bool = False  # it was not built again: an earlier run had left its engine, or its timeline

    @property
    def least_seconds(self) -> float:
        """What it would have taken at the least with a core to itself."""
        return min(self.seconds, self.cpu_seconds or self.seconds)

    @property
    def built(self) -> bool:
        return self.status == "built"

    @property
    def cut_short(self) -> bool:
        return self.status in ("timeout", "stopped", "out_of_memory")
