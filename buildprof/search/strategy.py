"""Strategies: the TOML files that say what to try, the best engine first. This is a stored format."""

from __future__ import annotations

import importlib
import pkgutil
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Struct

from buildprof.schema.settings import Settings, settings_from, without_mixed_precision
from buildprof.schema.timeline import TACTIC_WORK, Work
from buildprof.schema.trials import BuilderInfo, BuilderKind
from buildprof.util.errors import InputError, suggest
from buildprof.util.files import read_text

FORMAT = 3  # 2 has the actions `share`, `loops` and `workspace`; 3 has `mend` and `cut`
Concession = Literal["shapes", "precision"]
ALLOWABLE = (*get_args(Concession), "workspace", "values")
GIVES_UP: dict[Concession, str] = {
    "shapes": "takes only the opt shapes",
    "precision": "computes in FP32, and so runs more slowly",
}
Reach = Literal["graph", "compiler", "tactics", "convolutions", "gpu_memory"]
REACHED_WORK: dict[Reach, tuple[Work, ...]] = {
    "graph": ("parsing", "graph"),
    "compiler": ("compiler",),
    "tactics": TACTIC_WORK,
    "convolutions": ("convolution",),
    "gpu_memory": (),
}
# Precisions are the user's contract, and paths would let a shared file load code. Neither is a step's to set.
_ONLY_LOWERED = ("optimization_level", "max_tactics", "timing_iterations", "tiling_level")
_SETTABLE = (*_ONLY_LOWERED, "tactic_sources", "threads", "workspace_bytes")
_BUILDER_DEFAULTS = {"optimization_level": 3, "timing_iterations": 1, "threads": 1, "tiling_level": 0}


class Step(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    action: str = "build"  # a module in passes/
    model: Literal["original", "simplified"] = "simplified"
    set: dict[str, Any] = {}
    reaches: tuple[Reach, ...] = ()
    builders: tuple[BuilderKind, ...] = ("tensorrt", "rtx")
    optional: bool = False
    concedes: Concession | None = None
    saves: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0  # at best, of the time that it reaches
    no_mixed_precision: bool = False
    pieces: Annotated[int, msgspec.Meta(ge=2)] | None = None  # for a split: this many, in one round

    @property
    def reached_work(self) -> frozenset[Work]:
        return frozenset(work for reach in self.reaches for work in REACHED_WORK[reach])

    @property
    def from_command(self) -> bool:
        """Whether it tests a difference between two of the user's commands."""
        return False

    @property
    def narrows_the_search(self) -> bool:
        """Whether it is a rung of the ladder that only a budget calls for: fewer tactics, a lower level, or pieces."""
        return bool(self.set or self.pieces) and not self.from_command

    @property
    def only_simplifies(self) -> bool:
        return self.action == "build" and not (self.set or self.concedes or self.no_mixed_precision)

    @property
    def only_drops_mixed_precision(self) -> bool:
        return self.action == "build" and self.no_mixed_precision and not (self.set or self.concedes)

    def changes(self, base: Settings, builder: BuilderInfo) -> dict[str, Any]:
        """What this step really changes. It never undoes a narrower choice of the user's."""
        changes = {}
        for name, value in self.set.items():
            given = getattr(base, name)
            if name == "tactic_sources":
                current = builder.default_tactic_sources if given is None else given
                value = tuple(source for source in current if source in value)
            else:
                current = _BUILDER_DEFAULTS.get(name) if given is None else given
                if name in _ONLY_LOWERED and given is not None:
                    value = min(value, given)
            if value != current and name not in builder.lacks:
                changes[name] = value
        if self.concedes == "precision":
            changes |= {name: False for name in ("fp16", "bf16") if getattr(base, name) and name not in builder.lacks}
        if self.no_mixed_precision and "layer_precisions" not in builder.lacks:
            changes |= without_mixed_precision(base)
        return changes


class Strategy(Struct, frozen=True, forbid_unknown_fields=True):
    steps: tuple[Step, ...] = msgspec.field(name="step", default=())
    format: int = FORMAT


def _actions() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(importlib.import_module(f"{__package__}.passes").__path__)]


def _shipped() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "strategies" if (package / "strategies").is_dir() else package.parent / "strategies"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_strategy(name: str | Path) -> Strategy:
    """A shipped strategy by its name, or the user's by its path."""
    shipped = _shipped()
    path = shipped.get(str(name), Path(name))
    if not path.exists() and not path.suffix:
        raise InputError(f"There is no strategy or file named '{name}'. {suggest(str(name), shipped)}")
    text = read_text(path, "strategy file")
    try:
        return _validated(msgspec.toml.decode(text))
    except (msgspec.DecodeError, InputError) as error:
        problem = str(error).rstrip(".")
        raise InputError(f"Bad strategy file {path}: {problem}. For a good one, see {shipped['default']}.") from None


def _migrated(data: dict[str, Any]) -> dict[str, Any]:
    """Before format 3, `no_mixed_precision` was `one_precision`."""
    for step in data["step"] if isinstance(data.get("step"), list) else ():
        if isinstance(step, dict) and "one_precision" in step:
            step["no_mixed_precision"] = step.pop("one_precision")
    return data


def _validated(data: dict[str, Any]) -> Strategy:
    if isinstance(version := data.get("format"), int) and version > FORMAT:
        raise InputError(f"it has format {version}, which needs a newer buildprof")
    strategy = msgspec.convert(_migrated(data), Strategy)
    if not strategy.steps:
        raise InputError("it has no [[step]]")
    names, known = [step.name for step in strategy.steps], _actions()
    for step in strategy.steps:
        if names.count(step.name) > 1:
            raise InputError(f"two steps are named '{step.name}'")
        if step.action not in known:
            raise InputError(
                f"the step '{step.name}' has the unknown action '{step.action}'. {suggest(step.action, known)}"
            )
        if step.concedes and step.action != "build":
            raise InputError(f"the step '{step.name}' concedes something, which only a build step can")
        if step.pieces and step.action != "split":
            raise InputError(f"the step '{step.name}' has a number of pieces, which only a split can")
        for key in step.set:
            if key not in _SETTABLE:
                raise InputError(f"the step '{step.name}' cannot set '{key}'. {suggest(key, _SETTABLE)}")
        try:
            settings_from(step.set)
        except InputError as error:
            raise InputError(f"in the step '{step.name}': {error}") from None
    return strategy
