"""Where `diagnose` starts from: a model and flags, a pasted command, or a log. Flags win over the other two."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from msgspec import structs

from buildprof.executor.worker_pool import BuilderChoice
from buildprof.frontends.command import CheckRun
from buildprof.schema.findings import Finding
from buildprof.schema.settings import PRECISION_FLAGS, Settings, ready_to_build
from buildprof.schema.shapes import Profile
from buildprof.schema.trials import TrialResult
from buildprof.search.strategy import Strategy, load_strategy
from buildprof.util.errors import InputError
from buildprof.util.files import StrPath

from .keywords import Request


@dataclass(frozen=True)
class StartingPoint:
    model: Path
    settings: Settings
    profiles: list[Profile]
    choice: BuilderChoice
    strategy_name: str
    strategy: Strategy
    findings: tuple[Finding, ...] = ()
    engine: Path | None = None  # where a command saves its engine
    test_run: CheckRun = field(default_factory=CheckRun)
    logged: TrialResult | None = None  # a build with these very settings and shapes


def starting_point(model: StrPath | None, request: Request) -> StartingPoint:
    command, log = request.command, request.log
    if model is None and not (command or log):
        raise InputError(
            "Name a model: an .onnx file or a folder of them, a --command or --log that names one, or `--example mesh`."
        )
    name = os.fspath(request.strategy)
    flags = StartingPoint(
        Path(model or ""),
        request.settings,
        request.profiles,
        request.choice,
        name,
        load_strategy(name),
        request.findings,
    )
    start = _from_command(flags, command, model) if command else flags
    start = _from_log(start, log, named=bool(model or command)) if log else start
    return replace(start, settings=ready_to_build(start.settings))


def _overridden(base: Settings, flags: Settings) -> Settings:
    if any(getattr(flags, name) for name in PRECISION_FLAGS):  # which a strongly typed network would refuse
        base = structs.replace(base, strongly_typed=False)
    return structs.replace(base, **flags.changes_from(Settings()))


def _from_command(flags: StartingPoint, command: str | Sequence[str], model: StrPath | None) -> StartingPoint:
    from .from_command import from_command

    pasted, choice = from_command(command, model=model, then=flags.strategy_name), flags.choice
    return replace(
        flags,
        model=pasted.model,
        settings=_overridden(pasted.settings, flags.settings),
        profiles=flags.profiles or pasted.profiles,
        choice=replace(
            choice,
            kind=pasted.builder if choice.kind == "auto" else choice.kind,
            targets=choice.targets or pasted.targets,
            device=pasted.device if choice.device is None else choice.device,
        ),
        strategy=pasted.strategy or flags.strategy,
        findings=(*flags.findings, *pasted.findings),
        engine=pasted.engine,
        test_run=pasted.test_run,
    )


def _from_log(given: StartingPoint, log: StrPath, *, named: bool) -> StartingPoint:
    from ..log.entry import evidence_from_log

    logged = evidence_from_log(log)
    settings, profiles = _overridden(logged.settings, given.settings), given.profiles or list(logged.profiles)
    # Where the log does not state its settings or shapes, the flags are taken to be those that it ran with.
    same_settings = settings == logged.settings or not logged.states_settings
    same_shapes = not logged.profiles or profiles == list(logged.profiles)
    return replace(
        given,
        model=given.model if named else _logged_model(logged.model, Path(log)),
        settings=settings,
        profiles=profiles,
        findings=(*given.findings, *logged.findings),
        logged=logged.result if same_settings and same_shapes else None,
    )


def _logged_model(name: str | None, log: Path) -> Path:
    """As the log names it, or under that name beside the log."""
    places = [Path(name), log.with_name(name.replace("\\", "/").rpartition("/")[2] or log.name)] if name else []
    if found := next((path for path in places if os.path.isfile(path) and path != log), None):
        return found
    problem = f"The log's model, {name}, is not here" if name else "The log does not name its model"
    raise InputError(f"{problem}. Name it: buildprof diagnose MODEL.onnx --log {log}")
