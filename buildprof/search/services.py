"""What a search works with."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from buildprof.executor.protocol import Executor
from buildprof.graph.reference.onnxruntime_run import Arrays
from buildprof.schema.engine_checks import EngineCheck
from buildprof.schema.reporter import Reporter
from buildprof.store.models import ModelStore

from .attempts import Attempt

T = TypeVar("T")


class Checker(Protocol):
    examples: Sequence[Arrays]

    def check_onnx(self, attempt: Attempt) -> EngineCheck | None:
        """What is wrong with its files, as far as that shows without an engine."""

    def validate(self, attempt: Attempt) -> EngineCheck: ...


@dataclass(frozen=True)
class Services:
    executor: Executor
    store: ModelStore
    reporter: Reporter
    checker: Checker
    deliver: Callable[[Attempt], None]  # hears of each attempt that becomes the best
    tasks: dict[Hashable, Future[Any]] = field(default_factory=dict)

    def task(self, key: Hashable, work: Callable[[], T]) -> Future[T]:
        """A transform or a check. It takes no job, and is done once for its key, whoever asks."""
        if key not in self.tasks:
            self.tasks[key] = self.executor.background(work)
        return self.tasks[key]
