"""Calling one of buildprof's own functions in a child, because the library behind it may crash or hang."""

from __future__ import annotations

import importlib
import os
import sys
import threading
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from buildprof.trt_worker.channel import Channel, Message

from .child_process import Child, killed_from_outside
from .heap import reusing_freed_memory
from .units import format_seconds

T = TypeVar("T")
# The child must import this very copy of buildprof, and nothing from the folder that it happens to start in.
_LAUNCH = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from buildprof.trt_worker.channel import Channel; channel = Channel(); "
    "from buildprof.util.subprocess_call import serve; serve(channel)"
)


class SubprocessFailed(Exception):
    """The call did not return. The message completes the sentence "It ..."."""


class SubprocessOutOfMemory(SubprocessFailed):
    pass


class SubprocessTimedOut(SubprocessFailed):
    pass


class Subprocess:
    """Stays warm between calls, and is replaced after one that killed it. Calls from several threads take turns."""

    def __init__(self, memory: int | None) -> None:
        self._memory = memory
        self._child: Child | None = None
        self.closed = False
        self._turn, self._spawning = threading.Lock(), threading.Lock()

    def call(self, seconds: float, function: Callable[..., T], *arguments: Any) -> T:
        """Arguments and the result travel as JSON, and are rebuilt from the function's annotations."""
        request = {
            "module": function.__module__,
            "function": function.__name__,
            "arguments": msgspec.to_builtins(arguments, enc_hook=str),
        }
        with self._turn:
            reply = self._warm_child().ask(request, seconds, self._memory)
        if reply.status == "done":
            return typing.cast(T, _convert(reply.value, typing.get_type_hints(function)["return"]))
        if reply.status == "out_of_memory":
            raise SubprocessOutOfMemory("ran out of memory")
        if reply.status == "timeout":
            raise SubprocessTimedOut(f"had not finished after {format_seconds(reply.seconds)}")
        if reply.status == "crashed":
            killed = killed_from_outside(reply.error)
            raise SubprocessFailed("was killed from outside" if killed else f"crashed ({reply.error})")
        raise SubprocessFailed("was stopped" if reply.status == "stopped" else f"failed ({reply.error.strip()[:500]})")

    def _warm_child(self) -> Child:
        with self._spawning:
            if self.closed:
                raise SubprocessFailed("was stopped")
            if self._child is None or not self._child.alive:
                paths = [*filter(None, sys.path), str(Path(__file__).parents[2])]
                # numpy would start a thread for each core, and multiplies no large matrices here.
                env = {**os.environ, "POLYGRAPHY_AUTOINSTALL_DEPS": "0", "OPENBLAS_NUM_THREADS": "1"}
                self._child = Child([sys.executable, "-c", _LAUNCH, *paths], env)
                self._child.lower_priority()
            return self._child

    def close(self) -> None:
        with self._spawning:
            self.closed = True
            if self._child:
                self._child.kill()


def _convert(value: Any, kind: Any) -> Any:
    return msgspec.convert(value, kind, dec_hook=lambda target, text: target(text))


def serve(channel: Channel) -> None:
    def handle(request: Message) -> Any:
        function = getattr(importlib.import_module(request["module"]), request["function"])
        kinds = typing.get_type_hints(function).values()
        with reusing_freed_memory():
            return msgspec.to_builtins(function(*map(_convert, request["arguments"], kinds)), enc_hook=str)

    channel.serve(handle)
