"""Where graph work is done, and the checks that its subprocess makes."""

from __future__ import annotations

import math
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import onnx
from onnx import ModelProto

from buildprof.schema.shapes import describe_point
from buildprof.util.subprocess_call import Subprocess, SubprocessFailed, SubprocessOutOfMemory

from .fp16.converter import Fp16Converter
from .io.weights import ModelFile
from .model import Model
from .reference.check_inputs import CheckInput
from .reference.check_points import CheckPoint
from .reference.graph_check import compare_chain
from .reference.references import References

T = TypeVar("T")


class TransformError(Exception):
    """A cut, a probe or a rewrite cannot be made or checked. The message says why."""


class Mismatch(TransformError):
    """It computes something else."""


class NotCompared(TransformError):
    """Nothing is known to be wrong, but onnxruntime could not show it right."""


@dataclass(frozen=True)
class Scratch:
    """Where, and until when, graph work may be done."""

    folder: Path
    subproc: Subprocess
    until: float
    fp16_converter: Fp16Converter | None = None  # given one, every file for a trial is converted to FP16
    has_fp16_flag: bool = False  # the builder has the FP16 flag set, and narrows what it likes
    builder_misreads_new_opsets: bool = False
    kept_in_fp32: frozenset[str] = frozenset()  # the user's nodes that such a builder is told not to narrow
    references: References = field(default_factory=References)

    @property
    def seconds_left(self) -> float:
        return self.until - time.monotonic()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return self.subproc.call(self.seconds_left, function, *arguments)

    def graph_file(self, proto: ModelProto) -> Path:
        """Hands the subprocess a graph without its large weights, which `with_weights_of` reads."""
        path = self.folder / f"{uuid.uuid4().hex[:16]}.graph.onnx"
        onnx.save(proto, path)
        return path

    def check_inputs(
        self, model: Model, points: Sequence[CheckPoint], file: ModelFile | None = None
    ) -> list[CheckInput]:
        """Made up for `points`, with what the model gives on them. `file` holds it, if it is not the user's."""
        return self.references.at(points, model, file or ModelFile(model.source), self.subproc, self.folder, self.until)

    def compare(
        self, source: ModelFile, chain: Sequence[ModelFile], inputs: Sequence[CheckInput], tolerance: float
    ) -> str | None:
        """A mismatch raises. Shapes that are too large to compare are left out, and then what is returned says so."""
        if refused := next((it for it in inputs if not (it.expected or it.too_large)), None):
            raise NotCompared(f"the pieces cannot be checked against the original, because {refused.why_no_reference}")
        usable = sorted((it for it in inputs if it.expected), key=lambda it: sum(map(math.prod, it.shapes.values())))
        while usable:
            try:
                mismatch = self.call(compare_chain, source, chain, usable, tolerance)
                break
            except SubprocessOutOfMemory:
                usable.pop()
            except SubprocessFailed as problem:
                raise NotCompared(f"checking the pieces in onnxruntime {problem}") from None
        else:
            raise NotCompared(f"checking it in {inputs[0].why_no_reference or 'onnxruntime ran out of memory'}")
        if mismatch:
            raise Mismatch(f"the pieces do not match the original: {mismatch}")
        if not (left_out := [it for it in inputs if it not in usable]):
            return None
        shapes = " or ".join(describe_point(it.shapes) for it in left_out)
        reason = left_out[0].why_no_reference or "onnxruntime ran out of memory"
        remedy = " Raise --memory to compare them there too." if "memory" in reason else ""
        said = f"The pieces were not compared with the model at {shapes}, since {reason}."
        return f"{said} They match it at smaller shapes.{remedy}"
