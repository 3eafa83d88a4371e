"""What every part of the search works with."""

from __future__ import annotations

import heapq
import math
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from msgspec.structs import replace

from buildprof.graph.variant import Piece, Variant
from buildprof.records.checks import EngineCheck
from buildprof.records.errors import is_disk_full
from buildprof.records.events import Found
from buildprof.records.findings import Finding
from buildprof.records.journal import Emit
from buildprof.records.settings import Settings
from buildprof.records.timeline import Forecast
from buildprof.records.trials import BuilderInfo, StopEarly, Trial, TrialResult
from buildprof.records.units import format_seconds

from .strategy import Step

_MOST_A_FORECAST_OVERSHOOTS = 1.5
_MOST_A_LOW_ONE_OVERSHOOTS = 1.2
_SECONDS_TO_TRUST_A_FORECAST = 15


def clearly_past(forecast: Forecast, limit: float, settings: Settings, *, shares_a_gpu: bool = False) -> bool:
    """In the first quarter of a full tactic search, forecasts are low. At lower levels they may be high."""
    if shares_a_gpu:  # a neighbour's burst of timing slows tactics fourfold, and the estimate takes that for the pace
        return forecast.at_least > limit
    tends_low = forecast.done <= 0.25 and settings.optimization_level not in (0, 1, 2)
    margin = _MOST_A_LOW_ONE_OVERSHOOTS if tends_low else _MOST_A_FORECAST_OVERSHOOTS
    return forecast.at_least > limit or probably_past(forecast, margin * limit)


def probably_past(forecast: Forecast, limit: float) -> bool:
    """The first seconds pay for loading kernels, and say little about the rest."""
    spent = forecast.done * forecast.seconds
    return forecast.seconds > limit and spent >= _SECONDS_TO_TRUST_A_FORECAST and forecast.at_least > 1.1 * spent


class Gate(Protocol):
    jobs: int

    def at_once(self, weight_bytes: int) -> int: ...

    def warm_up(self, builds: int) -> None: ...

    def start(self, trial: Trial, stop_early: StopEarly | None = None) -> Future[TrialResult]: ...

    def wait(self, trials: Collection[Future[TrialResult]], seconds: float = math.inf) -> None: ...

    def stop(self, trial: Future[TrialResult]) -> None: ...


@dataclass(frozen=True)
class Context:
    gate: Gate
    builder: BuilderInfo
    settings: Settings
    budget: float
    until: float
    emit: Emit
    max_pieces: int
    allowed: frozenset[str] = frozenset()  # changes of contract
    always_locate: bool = False
    first: bool = False  # stop at the first engine that fits
    prove: Callable[[Candidate], EngineCheck | None] = lambda candidate: None
    deliver: Callable[[Candidate], None] = lambda candidate: None  # hears of each best one that fits
    clock: Callable[[], float] = time.monotonic

    @property
    def seconds_left(self) -> float:
        return self.until - self.clock()

    def settings_for(self, step: Step) -> Settings:
        return replace(self.settings, **step.changes(self.settings, self.builder))

    def jobs_for(self, pieces: Iterable[Piece] = (), *, cpu_bound: bool) -> int:
        """How many such trials the gate will run at once."""
        jobs = self.gate.at_once(max((piece.subject.weight_bytes for piece in pieces), default=0))
        if cpu_bound or self.builder.kind == "rtx" or not self.builder.gpus:
            return jobs
        return min(jobs, len(self.builder.gpus))

    def start(
        self, trial: Trial, *, may_stop_early: bool = True, listener: Callable[[Forecast], None] = lambda it: None
    ) -> Future[TrialResult]:
        """The trial ends as soon as its forecast is clearly past its limit."""

        def hopeless(forecast: Forecast) -> str | None:
            listener(forecast)
            past = clearly_past(forecast, trial.limit, trial.settings, shares_a_gpu=trial.cpu_bound)
            if not (may_stop_early and past):
                return None
            return f"By its forecast it needs about {format_seconds(forecast.seconds)}, so it was stopped."

        return self.gate.start(trial, hopeless)

    def result_of(self, trial: Future[TrialResult]) -> TrialResult:
        self.gate.wait([trial])
        return trial.result()

    def run_all(self, trials: Iterable[Trial]) -> list[TrialResult]:
        return [self.result_of(future) for future in [self.gate.start(trial) for trial in trials]]

    @contextmanager
    def dispensable(self, work: str) -> Iterator[None]:
        """A graph that trips up an aid must not cost the user their engine."""
        try:
            yield
        except Exception as error:
            if is_disk_full(error):
                raise
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{Path(place.filename).name}:{place.lineno}"
            self.report(
                "internal_error", f"{work} stopped on {error!r} at {where}, and the run went on. Please report this."
            )

    def report(self, code: str, message: str, severity: Literal["note", "warning", "error"] = "warning") -> None:
        self.emit(Found(Finding(code, message, severity)))


@dataclass(frozen=True)
class Candidate:
    """A full set of engines for the model."""

    step: str
    variant: Variant
    settings: Settings
    pieces: Sequence[Piece]
    results: Sequence[TrialResult]
    jobs: int
    compiled: bool = False  # its pieces go to the graph compiler, so they may share a GPU
    check: EngineCheck | None = None

    @property
    def latency(self) -> float | None:
        return self.check.latency_ms if self.check else None

    @property
    def seconds(self) -> float:
        return wall_seconds((result.seconds for result in self.results), self.jobs)


def wall_seconds(times: Iterable[float], jobs: int) -> float:
    """How long builds take on `jobs` workers, started longest first, as `buildprof build` starts them."""
    workers = [0.0] * jobs
    for seconds in sorted(times, reverse=True):
        heapq.heapreplace(workers, workers[0] + seconds)
    return max(workers)
