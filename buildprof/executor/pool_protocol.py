"""What the executor needs of its workers, whether they are on this machine or on others."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Literal, Protocol, TypeVar

from buildprof.schema.trials import BuilderInfo, Memory
from buildprof.util.child_process import Reply

Watcher = Callable[[float], Literal["stopped", "timeout"] | None]


class NodeLost(Exception):
    """The machine that had a job has gone, which says nothing about the job."""


class Worker(Protocol):
    def ask(
        self, request: Mapping[str, Any], seconds: float = ..., memory: int | None = ..., watch: Watcher = ...
    ) -> Reply: ...

    def memory(self) -> int: ...

    def cpu_seconds(self) -> float | None: ...

    def suspend(self, suspended: bool) -> None: ...

    def kill(self) -> None: ...


W = TypeVar("W", bound=Worker)


class Pool(Protocol[W]):
    slots: int | None  # how many trials it can run at once; None: as many as this machine can

    def builder(self, until: float) -> BuilderInfo: ...

    def has_a_builder(self) -> bool: ...

    def on_gpu(self, index: int) -> Pool[W]: ...

    def room(self) -> Memory: ...

    def need(self, weight_bytes: int) -> Memory: ...

    def keep_ready(self, count: int) -> None: ...

    def start_to_refit(self, count: int, like: BuilderInfo) -> None: ...

    def stop_idle(self) -> None: ...

    def take(self, to_compile: bool = ...) -> Future[W]: ...

    def give_back(self, worker: Future[W], has_compiled: bool = ...) -> None: ...

    def close(self) -> None: ...
