"""What a saved log says of the builds in it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from .findings import Bottleneck, Finding
from .settings import Settings
from .shapes import Profile
from .timeline import Timeline
from .trials import Status, TrialResult

Tool = Literal["trtexec", "polygraphy", "onnxruntime", "python"]


@dataclass
class LoggedBinding:
    name: str
    direction: Literal["input", "output"]
    type: str | None = None
    shape: list[int] | None = None


@dataclass
class SkippedTactics:
    for_memory: int = 0
    for_errors: int = 0
    largest_need_bytes: int | None = None
    reason: str = ""  # the last error


@dataclass
class Stated:
    """What the log states outright, as opposed to what its stamps show. Empty or None: it does not say."""

    tool: Tool = "python"
    command: str = ""
    version: str | None = None
    rtx: bool = False
    gpu: str | None = None
    model: str | None = None
    settings: dict[str, object] = field(default_factory=dict)  # by their names in Settings
    profiles: dict[int, Profile] = field(default_factory=dict)
    total_seconds: float | None = None
    generation_seconds: list[float] = field(default_factory=list)  # one for each backend strategy
    cache_mode: str | None = None
    sizes: dict[str, int] = field(default_factory=dict)  # bytes: weights, engine, activations, scratch, peak_host...
    counts: tuple[int, int] | None = None  # inputs and outputs
    bindings: dict[str, LoggedBinding] = field(default_factory=dict)
    skipped: SkippedTactics = field(default_factory=SkippedTactics)
    signs: dict[str, str] = field(default_factory=dict)  # known warnings and errors: the first message of each kind
    errors: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class LoggedBuild:
    stated: Stated
    status: Status  # `stopped`: the log ends first, so the build was killed or is still running
    seconds: float | None
    stamped: bool
    verbose: bool
    timeline: Timeline
    op_types: dict[str, str]  # of the nodes behind its layers, as the parser logged them
    phase: str = ""  # these three say where an unfinished build was
    stuck_in: str | None = None
    layers_done: tuple[int, int] | None = None  # and how many there are

    @property
    def finished(self) -> bool:
        return self.status == "built"

    @property
    def layers_timed(self) -> bool:
        return any(layer.seconds for layer in self.timeline.layers) or (self.stamped and self.verbose)

    @property
    def peak_host_bytes(self) -> int:
        return max([self.stated.sizes.get("peak_host", 0), *(it.host_bytes or 0 for it in self.timeline.memory)])

    @property
    def peak_gpu_bytes(self) -> int:
        """In use on the whole GPU, at the moments when the log tells."""
        return max([self.stated.sizes.get("peak_gpu", 0), *(it.gpu_bytes or 0 for it in self.timeline.memory)])


@dataclass(frozen=True)
class ExplainedBuild:
    logged: LoggedBuild
    settings: Settings
    profiles: tuple[Profile, ...]
    result: TrialResult
    bottleneck: Bottleneck


@dataclass(frozen=True)
class LogAccount:
    name: str
    builds: tuple[ExplainedBuild, ...]
    focus: ExplainedBuild  # the last build that did not finish, or else the slowest
    findings: tuple[Finding, ...]
    next_step: str
    next_command: str
