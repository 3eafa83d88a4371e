"""What `diagnose` was asked, checked before any work starts."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from buildprof.builder.workers import BuilderChoice, Workers, parse_targets
from buildprof.graph.loading import load_model
from buildprof.graph.profiles import complete_profiles
from buildprof.records.errors import InputError, suggest
from buildprof.records.findings import Finding
from buildprof.records.settings import Settings, ready_to_build
from buildprof.records.shapes import Profile
from buildprof.records.units import parse_duration
from buildprof.search.strategy import Concession, Strategy, load_strategy

from .session import Job, check_positive, default_jobs, memory_limit

StrPath = str | os.PathLike[str]
_BUDGETS_IN_A_DEADLINE, _SHORTEST_DEADLINE = 4, 120.0
_SHORTEST_START = 30.0


@dataclass(frozen=True)
class Request:
    """The arguments that can be checked without the model or a builder."""

    model: Path
    budget: float
    deadline: float
    given: list[Profile]
    settings: Settings
    strategy_name: str
    strategy: Strategy
    allowed: frozenset[str]
    max_pieces: int
    jobs: int | None
    memory: int
    began: float

    @staticmethod
    def of(
        model: StrPath,
        *,
        budget: str | float,
        deadline: str | float | None,
        given: list[Profile],
        settings: Settings | None,
        strategy: StrPath,
        allow: str | Sequence[str],
        max_pieces: int,
        jobs: int | None,
        memory: str | int | None,
    ) -> Request:
        check_positive(jobs, "--jobs")
        check_positive(max_pieces, "--max-pieces")
        seconds = parse_duration(budget, "--budget")
        default_deadline = max(_BUDGETS_IN_A_DEADLINE * seconds, _SHORTEST_DEADLINE)
        return Request(
            Path(model),
            seconds,
            default_deadline if deadline is None else parse_duration(deadline, "--deadline"),
            given,
            ready_to_build(settings or Settings()),
            os.fspath(strategy),
            load_strategy(os.fspath(strategy)),
            _concessions(allow),
            max_pieces,
            jobs,
            memory_limit(memory),
            time.monotonic(),
        )

    def start_workers(
        self, builder: str, python: StrPath | None, target: str | Sequence[str] | None, device: int | None
    ) -> Workers:
        interpreter = None if python is None else os.fspath(python)
        return Workers(BuilderChoice(builder, interpreter, parse_targets(target), device, self.settings.plugins))

    def job(self, workers: Workers, *, cold: bool = False) -> tuple[Job, list[Finding]]:
        """The model is loaded while the builder starts, so that a bad one is reported without that wait."""
        model = load_model(self.model)
        profiles, findings = complete_profiles(model, self.given)
        builder = workers.builder(self.began + max(self.deadline, _SHORTEST_START))
        job = Job(
            "diagnose",
            model,
            profiles,
            self.settings,
            builder,
            self.budget,
            self.deadline,
            self.began,
            self.jobs or default_jobs(builder),
            self.memory,
            self.strategy_name,
            cold,
        )
        return job, findings


def _concessions(allow: str | Sequence[str]) -> frozenset[str]:
    names = {
        name.strip().lower() for text in ([allow] if isinstance(allow, str) else allow) for name in text.split(",")
    }
    for name in names - {"", *get_args(Concession)}:
        raise InputError(f"--allow: '{name}' is not something to allow. {suggest(name, get_args(Concession))}")
    return frozenset(names)
