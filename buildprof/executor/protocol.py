"""What a search needs of an executor. A simulator can stand in for the real one."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from buildprof.schema.trials import Memory, StopEarly, Trial, TrialResult

T = TypeVar("T")


class Executor(Protocol):
    can_pause: bool

    def clock(self) -> float: ...

    def background(self, work: Callable[[], T]) -> Future[T]: ...

    def room(self) -> Memory: ...

    def need(self, weight_bytes: int) -> Memory: ...

    def keep_ready(self, workers: int) -> None: ...

    def stop_idle_workers(self) -> None: ...

    def has_an_engine_of(self, kind: str) -> bool: ...

    def start(self, trial: Trial, stop_early: StopEarly | None = None) -> Future[TrialResult]: ...

    def wait(self, futures: Collection[Future[Any]], seconds: float = math.inf) -> None: ...

    def so_far(self, trial: Future[TrialResult]) -> TrialResult | None: ...

    def pause(self, trial: Future[TrialResult], paused: bool) -> None: ...

    def stop(self, trial: Future[TrialResult], reason: str = "") -> None: ...
