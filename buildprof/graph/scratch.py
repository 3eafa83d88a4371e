"""Where graph work is done, and the checks that its subprocess makes."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from buildprof.schema.shapes import Dims, format_point
from buildprof.util.subprocess_call import Subprocess, SubprocessFailed, SubprocessOutOfMemory

from .fp16.converter import Fp16Converter
from .io.weights import ModelFile
from .reference.graph_check import compare_chain

T = TypeVar("T")
Point = Mapping[str, Dims]


class TransformError(Exception):
    """A cut, a probe or a rewrite cannot be made or checked. The message says why."""


class NotCompared(TransformError):
    """Nothing is known to be wrong, but onnxruntime could not show it right."""


@dataclass(frozen=True)
class Scratch:
    """Where, and until when, graph work may be done."""

    folder: Path
    subproc: Subprocess
    until: float
    fp16_converter: Fp16Converter | None = None  # given one, every file for a trial is converted to FP16
    builder_narrows: bool = False  # the builder has the FP16 flag set, and narrows what it likes

    @property
    def seconds_left(self) -> float:
        return self.until - time.monotonic()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return self.subproc.call(self.seconds_left, function, *arguments)

    def compare(self, source: ModelFile, chain: Sequence[ModelFile], points: Sequence[Point]) -> int:
        """At how many of the first `points` the chain could be compared within memory. A mismatch raises."""
        for count in range(len(points), 0, -1):
            try:
                check = self.call(compare_chain, source, chain, points[:count])
            except SubprocessOutOfMemory:
                continue
            except SubprocessFailed as problem:
                raise NotCompared(f"checking the pieces in onnxruntime {problem}") from None
            if check.mismatch:
                raise TransformError(f"the pieces do not match the original: {check.mismatch}")
            if check.unchecked:
                raise NotCompared(f"the pieces cannot be checked against the original, because {check.unchecked}")
            return count
        return 0


def what_was_left_out(points: Sequence[Point], compared: int) -> str:
    shapes = " or ".join(map(format_point, points[compared:]))
    return (
        f"The pieces were not compared with the model at {shapes}, since onnxruntime ran out of memory. "
        "They match it at smaller shapes. Raise --memory to compare them there too."
    )
