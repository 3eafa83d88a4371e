"""Finding a builder, and keeping worker processes warm."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

import buildprof.trt_worker
from buildprof.schema.trials import BuilderInfo, Memory
from buildprof.trt_worker.channel import Obstacle
from buildprof.util.child_process import Child, killed_from_outside
from buildprof.util.errors import InputError, suggest
from buildprof.util.memory import available_memory
from buildprof.util.waiting import wait_for_any

from .memory_meter import ASSUMED_CONTEXT, GpuAtStart, MemoryMeter, how_many_fit

_WORKER = Path(buildprof.trt_worker.__file__).with_name("__main__.py")
_KINDS = {"auto": ("tensorrt", "rtx"), "tensorrt": ("tensorrt",), "rtx": ("rtx",)}
_ALIASES = {"classic": "tensorrt", "tensorrt-rtx": "rtx", "tensorrt_rtx": "rtx"}
_KNOWN_ONLY_TO_A_BUILDER = ("lacks", "tactic_sources", "default_tactic_sources")
_START_SECONDS = 300
_SHARE_OF_FREE_MEMORY = 0.9
_ASSUMED_WORKER = {"tensorrt": 5 << 30, "rtx": 1 << 29}  # host memory, until one has been measured
_MARGIN = 2  # a worker that no job has asked for takes at most half of what is free
_SECONDS_BEFORE_A_SPARE = 3.0  # a healthy small build has ended by then
_MOST_FOR_A_FIRST_COMPILE = 1 << 30  # the libraries that it loads; less for a builder that starts smaller
_GROWTH_BEFORE_RETIRING = 1 << 30  # memory that a worker keeps would count against its next trial
_HOW_TO_INSTALL = (
    "Run `pip install tensorrt` (needs an NVIDIA GPU) or `pip install tensorrt-rtx` (builds on any CPU), "
    "or name an interpreter that has one with --builder-python."
)


@dataclass(frozen=True)
class BuilderChoice:
    kind: str = "auto"
    python: str | None = None
    targets: tuple[str, ...] = ()
    device: int | None = None
    plugins: tuple[str, ...] = ()

    @staticmethod
    def of(
        kind: str, python: str | os.PathLike[str] | None, target: str | Sequence[str] | None, device: int | None
    ) -> BuilderChoice:
        return BuilderChoice(kind, None if python is None else os.fspath(python), parse_targets(target), device)


def parse_targets(target: str | Sequence[str] | None) -> tuple[str, ...]:
    """`sm89`, `SM_89`, `8.9` and `89` are one target."""
    text = target if isinstance(target, str) else ",".join(target or ())
    names = (re.sub(r"[\s._]", "", name.lower()) for name in text.split(","))
    return tuple(f"sm{name}" if name.isdigit() else name for name in names if name)


def default_memory_limit() -> int:
    return int(available_memory() * _SHARE_OF_FREE_MEMORY)


class WorkerFailed(Exception):
    """A worker did not start."""

    def __init__(self, reason: str, obstacle: Obstacle = "other") -> None:
        super().__init__(reason.rstrip("."))
        self.obstacle = obstacle


class NoBuilder(InputError):
    """`failure` is that of the last builder that was tried, without the advice in the message."""

    def __init__(self, message: str, failure: WorkerFailed) -> None:
        super().__init__(message)
        self.failure = failure

    def __reduce__(self) -> tuple[object, ...]:
        """A cluster's node sends it back pickled."""
        return NoBuilder, (str(self), self.failure)


@dataclass
class _Started:
    memory: int  # when it had just started
    has_a_builder: bool
    has_compiled: bool = False

    @property
    def warmth(self) -> tuple[bool, bool]:
        return self.has_compiled, self.has_a_builder


class Workers:
    """A pool that starts looking for a builder at once, and replaces workers in the background."""

    slots: int | None = None

    def __init__(self, choice: BuilderChoice) -> None:
        kind = _ALIASES.get(choice.kind.lower(), choice.kind.lower())
        if kind not in _KINDS:
            raise InputError(f"'{choice.kind}' is not a builder. {suggest(kind, _KINDS)}")
        if choice.targets and kind == "tensorrt":
            raise InputError(
                "Classic TensorRT builds for the GPU that it runs on. Drop --target, or use --builder rtx."
            )
        kind = "rtx" if choice.targets else kind
        self._choice = choice
        self._env = _environment(choice.device)
        self._lock = threading.RLock()
        self._closed = False
        self._children: list[Child] = []
        self._started: dict[Child, _Started] = {}
        self._idle: list[Child] = []
        self._waiting: list[Future[Child]] = []
        self._starting = 1
        self._keeps_a_spare = self._keeps_arrivals = True
        self._starter = ThreadPoolExecutor(64, "worker-start")
        self._info: BuilderInfo | None = None
        self._on_other_gpus: dict[int, Workers] = {}
        self._meter = MemoryMeter(self._living)
        self._first_kind = _KINDS[kind][0]
        self._described: Future[None] = Future()  # by any worker, which may be before the first has started
        self._found = self._starter.submit(self._arrive, lambda: self._find(_KINDS[kind]))

    def builder(self, until: float) -> BuilderInfo:
        """What the builder is, once it has started."""
        if not wait_for_any([self._found, self._described], until - time.monotonic()):
            raise InputError("The deadline passed before the builder had started. Give a longer --deadline.")
        (self._described if self._described.done() else self._found).result()
        assert self._info
        return self._info

    def has_a_builder(self) -> bool:
        """Whether the first worker has started, or failed to."""
        return self._found.done() or self._described.done()

    def on_gpu(self, index: int) -> Workers:
        """The pool for another of the builder's GPUs, started when it is first asked for."""
        with self._lock:
            if index == 0 or self._closed:
                return self
            assert self._info
            if index not in self._on_other_gpus:
                pool = self._on_other_gpus[index] = Workers(replace(self._choice, kind=self._info.kind, device=index))
                pool._info, pool._keeps_a_spare = self._info, self._keeps_a_spare
            return self._on_other_gpus[index]

    def _find(self, kinds: tuple[str, ...]) -> Child:
        failures = []
        for kind in kinds:
            try:
                return self._start(kind)
            except WorkerFailed as error:
                failures.append(last := error)
            if kind != kinds[-1] and last.obstacle != "not_installed":
                message = (
                    f"TensorRT cannot start: {last}. Mend that, or give --builder rtx "
                    "to use TensorRT-RTX, which is another compiler and makes engines that TensorRT does not load."
                )
                raise NoBuilder(message, last)
        if last.obstacle not in ("not_installed", "no_gpu"):
            raise NoBuilder(f"The builder cannot start: {last}.", last)
        raise NoBuilder(f"No builder can be used: {'; '.join(map(str, failures))}. {_HOW_TO_INSTALL}", last)

    def _start(self, kind: str, if_gpu_has: int = 0, like: BuilderInfo | None = None) -> Child:
        python = self._choice.python or sys.executable
        with self._lock:
            if self._closed:
                raise WorkerFailed("buildprof is stopping")
            try:
                child = Child([python, str(_WORKER)], self._env)
            except OSError as error:
                raise InputError(f"Cannot run {python}: {error.strerror}. Give --builder-python a Python.") from None
            self._children = [*(other for other in self._children if other.alive), child]
        request = {"job": "start", "kind": kind, "targets": self._choice.targets, "plugins": self._choice.plugins}
        abilities = like and {name: getattr(like, name) for name in _KNOWN_ONLY_TO_A_BUILDER}
        reply = child.ask({**request, "if_gpu_has": if_gpu_has, "abilities": abilities}, _START_SECONDS)
        if reply.status != "done":
            child.kill()
            reason = reply.error or f"{python} had not started a builder after {reply.seconds:.0f} s"
            raise WorkerFailed(reason, reply.obstacle)
        info, memory = msgspec.convert(reply.value, BuilderInfo), child.memory()
        if like and info != like:
            child.kill()
            raise WorkerFailed("it is not the builder that was expected")
        with self._lock:
            living = {it: known for it, known in self._started.items() if it.alive}
            self._started = living | {child: _Started(memory, has_a_builder=not like)}
            count = len(self._started)
        self._meter.note_started(child, msgspec.convert(reply.value["builds_on"], list[GpuAtStart]), count, not like)
        with self._lock:
            self._info = info
            if like and not self._described.done():
                self._described.set_result(None)
        return child

    def start_to_refit(self, count: int, like: BuilderInfo) -> None:
        with self._lock:
            if not self._closed:
                for place in range(count):
                    self._start_another(place, like)

    def _start_early(self, place: int) -> Child:
        """Before it is known which builder there is, or what the GPU has free. The worker looks at that itself."""
        if_gpu_has = _MARGIN * place * ASSUMED_CONTEXT
        with contextlib.suppress(WorkerFailed):
            return self._start(self._first_kind, if_gpu_has)
        if self._found.exception() or not self._info or self._info.kind == self._first_kind:
            raise WorkerFailed("it was started too early")
        return self._start(self._info.kind, if_gpu_has)

    def _start_another(self, early_place: int = 0, like: BuilderInfo | None = None) -> None:
        """One that is `like` a known builder loads its own only if it has to, and starts in a fraction of the time."""

        def start() -> Child:
            if like:
                return self._start(like.kind, _MARGIN * early_place * ASSUMED_CONTEXT, like)
            if early_place:
                return self._start_early(early_place)
            if not self._info:
                wait([self._found])
            kind = self._info.kind if self._info else self._first_kind
            try:
                return self._start(kind)
            except WorkerFailed as error:
                if not killed_from_outside(str(error)):
                    raise
            return self._start(kind)

        self._starting += 1
        self._starter.submit(self._arrive, start, was_a_guess=bool(early_place or like))

    def _arrive(self, start: Callable[[], Child], was_a_guess: bool = False) -> None:
        """A failure goes to a job only if no other worker is on its way to that job."""
        try:
            child = start()
        except Exception as error:
            with self._lock:
                self._starting -= 1
                if len(self._waiting) > self._starting:
                    if was_a_guess:
                        self._start_another()
                    else:
                        self._waiting.pop().set_exception(error)
            raise
        with self._lock:
            self._starting -= 1
            if is_wanted := bool(self._keeps_arrivals or self._waiting):
                self._offer(child)
        if not is_wanted:
            child.kill()

    def _offer(self, child: Child) -> None:
        if self._waiting:
            self._hand_over(child, self._waiting.pop(0))
        else:
            self._idle.insert(0, child)

    def _hand_over(self, child: Child, taker: Future[Child]) -> None:
        taker.set_result(child)
        timer = threading.Timer(_SECONDS_BEFORE_A_SPARE, self._start_a_spare)
        timer.daemon = True
        timer.start()

    def _start_a_spare(self) -> None:
        """So that a kill does not mean a wait."""
        with self._lock, contextlib.suppress(RuntimeError):  # Python is ending, and starts no more threads
            if self._keeps_a_spare and self._that_fit() >= _MARGIN:
                self.keep_ready(1)

    def _that_fit(self) -> int:
        return how_many_fit(self.need(0), self._meter.free()) - self._starting

    def _living(self) -> list[Child]:
        return [it for pool in (self, *self._on_other_gpus.copy().values()) for it in pool._children if it.alive]

    def room(self) -> Memory:
        return self._meter.room()

    def need(self, weight_bytes: int) -> Memory:
        return self._meter.need(weight_bytes)

    def take(self, to_compile: bool = False) -> Future[Child]:
        """An idle worker, or else the next that starts or comes free.

        A process's first compile is slow, so those that have had it go to builds, and to other jobs last.
        """
        taker: Future[Child] = Future()
        with self._lock:
            self._idle = [it for it in self._idle if it.alive]
            if self._idle:
                child = (max if to_compile else min)(self._idle, key=lambda it: self._started[it].warmth)
                self._idle.remove(child)
                self._hand_over(child, taker)
            else:
                self._waiting.append(taker)
                if len(self._waiting) > self._starting:
                    self._start_another(like=None if to_compile else self._info)
        return taker

    def keep_ready(self, count: int) -> None:
        """Have that many that no job has taken, as far as memory allows. The first need not have answered."""
        with self._lock:
            if self._closed or self._meter.integrated:  # on a Jetson, an idle worker takes the build's own memory
                return
            self._keeps_arrivals = True
            self._idle = [it for it in self._idle if it.alive]
            missing = count - (len(self._idle) + self._starting - len(self._waiting))
            if self._meter.has_measured:
                for _ in range(min(missing, self._that_fit())):
                    self._start_another()
            elif not self._found.done():
                fit = available_memory() // (_MARGIN * _ASSUMED_WORKER[self._first_kind])
                for _ in range(min(missing, fit - self._starting)):
                    self._start_another(early_place=self._starting + 1)

    def stop_idle(self) -> None:
        """Also those that are starting for no job. No spare is kept from now on."""
        with self._lock:
            self._keeps_a_spare = self._keeps_arrivals = False
            idle, self._idle = self._idle, []
            pools = list(self._on_other_gpus.values())
        for child in idle:
            child.kill()
        for pool in pools:
            pool.stop_idle()

    def give_back(self, worker: Future[Child], has_compiled: bool = False) -> None:
        with self._lock:
            if not worker.done():
                self._waiting.remove(worker)
                return
        if worker.exception() or not (started := self._started.get(child := worker.result())):
            return
        started.has_compiled |= has_compiled
        if child.memory() > started.memory + min(started.memory, _MOST_FOR_A_FIRST_COMPILE) + _GROWTH_BEFORE_RETIRING:
            child.kill()
        with self._lock:
            if child.alive:
                self._offer(child)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for child in self._children:
            child.kill()
        for pool in self._on_other_gpus.values():
            pool.close()


def _environment(device: int | None) -> dict[str, str]:
    env = dict(os.environ)
    if device is not None:
        visible = env["CUDA_VISIBLE_DEVICES"].split(",") if "CUDA_VISIBLE_DEVICES" in env else None
        if device < 0 or (visible is not None and device >= len(visible)):
            raise InputError(f"There is no GPU {device} here. Devices count from 0, among CUDA_VISIBLE_DEVICES.")
        env["CUDA_VISIBLE_DEVICES"] = str(device) if visible is None else visible[device]
    return env
