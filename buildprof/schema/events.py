"""What a run appends to events.jsonl. Every report is drawn from these.

This is a stored format. Add events, and fields with defaults; never rename or remove one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from buildprof.util.units import Basis

from .cures import Sharing
from .engine_checks import EngineCheck
from .findings import Bottleneck, Finding
from .outline import Outline
from .settings import Settings
from .shapes import Profile
from .trials import BuilderInfo, Role, StoredWeight, TrialResult

FORMAT = 3  # 2 has refits and shared blocks; 3 has runs with no budget, and pauses
Outcome = Literal["built", "over_budget", "failed", "interrupted"]


class ModelSummary(Struct, frozen=True):
    name: str  # of the file, without the folders: reports get passed around
    digest: str
    nodes: int
    weight_bytes: int
    inputs: dict[str, str]
    outputs: dict[str, str]
    architecture: str = ""  # a digest that retraining keeps


class DeliveredPiece(Struct, frozen=True):
    onnx: str
    engine: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    seconds: float
    trial: int
    tensors: dict[str, str] = {}  # by binding, where the two names differ
    weights: tuple[StoredWeight, ...] = ()  # those that its engine takes as inputs
    data_sizes: tuple[str, ...] = ()


class Delivery(Struct, frozen=True):
    """The engines that a run ends with."""

    build_seconds: float
    basis: Basis
    jobs: int
    step: str
    settings: Settings
    simplified: bool
    warm_timing_cache: bool
    pieces: tuple[DeliveredPiece, ...]
    rewrites: tuple[str, ...] = ()
    profiles: tuple[Profile, ...] = ()  # the shapes that the engines take
    check: EngineCheck | None = None
    cold_seconds: float | None = None  # an estimate for an empty timing cache, when the build had a warm one
    commands: dict[str, tuple[str, ...]] = {}  # by tool: the equivalent command for each piece
    shared_blocks: Sharing | None = None
    compiled: int | None = None  # engines, if fewer than the pieces
    low: float | None = None  # with `high`, the range of `build_seconds` if that is estimated
    high: float | None = None
    also_done: tuple[str, ...] = ()  # to the model, by transforms that the fields above do not describe


class Event(Struct, kw_only=True, tag_field="event"):
    at: float = 0.0  # seconds into the run


class RunStarted(Event, tag="run_started"):
    """Opens the record, and each resumed part of it."""

    format: int
    command: Literal["diagnose", "build", "log"]
    buildprof: str
    started: str
    system: str
    model: ModelSummary
    builder: BuilderInfo
    settings: Settings
    profiles: tuple[Profile, ...]
    budget: float | None
    deadline: float | None
    jobs: int
    strategy: str | None
    command_line: str = ""  # of the tool that the settings came from


class Found(Event, tag="found"):
    finding: Finding
    of_the_delivery: bool = False  # so it is void once another is delivered


class Simplified(Event, tag="simplified"):
    """One preparation step has ended."""

    step: str
    seconds: float
    nodes_before: int
    nodes_after: int
    kept: bool
    removed: dict[str, int] = {}


class StepSkipped(Event, tag="step_skipped"):
    step: str
    reason: str


class TrialStarted(Event, tag="trial_started"):
    number: int
    label: str
    role: Role
    key: str
    limit: float | None
    nodes: int
    settings: Settings


class TrialFinished(Event, tag="trial_finished"):
    result: TrialResult


class TrialPaused(Event, tag="trial_paused"):
    label: str
    paused: bool  # or else it goes on


class Blamed(Event, tag="blamed"):
    """The best explanation so far; a later one replaces it."""

    bottleneck: Bottleneck


class Checked(Event, tag="checked"):
    """An engine, or a chain of them, has been run or found impossible to run."""

    check: EngineCheck


class Outlined(Event, tag="outlined"):
    """The model's map; a later one replaces it."""

    outline: Outline


class Delivered(Event, tag="delivered"):
    delivery: Delivery


class Advised(Event, tag="advised"):
    """What to run next, where the rest of the record cannot tell."""

    purpose: str
    command: str


class RunFinished(Event, tag="run_finished"):
    outcome: Outcome


AnyEvent = (
    RunStarted
    | Found
    | Simplified
    | StepSkipped
    | TrialStarted
    | TrialFinished
    | TrialPaused
    | Blamed
    | Checked
    | Outlined
    | Delivered
    | Advised
    | RunFinished
)
Emit = Callable[[AnyEvent], None]
