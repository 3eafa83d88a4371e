"""Running engines in a worker, timing them, and comparing what they give with the user's model."""

from __future__ import annotations

import math
import os
import statistics
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from buildprof.graph.io.weights import ModelFile
from buildprof.graph.model import Model
from buildprof.graph.reference.check_inputs import CheckInput
from buildprof.graph.reference.graph_check import run_in_16_bits
from buildprof.graph.scratch import Scratch
from buildprof.graph.variant import Piece
from buildprof.schema.engine_checks import EngineCheck
from buildprof.schema.trials import ChainPiece
from buildprof.util.child_process import Reply
from buildprof.util.subprocess_call import SubprocessFailed

from .accuracy import Tolerance
from .output_verdict import OutputJudge

Ask = Callable[[Mapping[str, Any]], Reply]


@dataclass(frozen=True)
class LatencyOptions:
    iterations: int | None = None  # None: as many as half a second holds
    cuda_graph: bool = False


def chain_piece(piece: Piece, engine: Path) -> ChainPiece:
    weights = piece.twin.weights() if piece.twin and piece.twin.gets_them_by == "inputs" else ()
    return ChainPiece(str(engine), dict(piece.tensors), weights, piece.data_sizes)


@contextmanager
def _result_files(inputs: Sequence[CheckInput]) -> Iterator[list[Path]]:
    """Of this check alone, since others may use the same inputs meanwhile."""
    paths = [it.inputs.with_name(f"actual-{uuid.uuid4().hex}.npz") for it in inputs]
    try:
        yield paths
    finally:
        for path in paths:
            path.unlink(missing_ok=True)


def validate_engines(
    ask: Ask,
    label: str,
    chain: Sequence[ChainPiece],
    model: Model,
    inputs: Sequence[CheckInput],
    tolerance: Tolerance,
    timing: LatencyOptions,
    until: float = math.inf,
    with_first_outputs: Callable[[Path], None] | None = None,
) -> EngineCheck:
    if any(it.endless for it in inputs):
        note = "Not run: the model's Loop did not end on these inputs. Give real ones with --inputs."
        return EngineCheck(label=label, status="not_run", note=note)
    with _result_files(inputs) as results:
        reply = ask(
            {
                "job": "run",
                "pieces": [msgspec.to_builtins(replace(it, engine=os.path.abspath(it.engine))) for it in chain],
                "outputs": [value.name for value in model.proto.graph.output],
                "cases": [(str(it.inputs), str(result)) for it, result in zip(inputs, results, strict=True)],
                "iterations": timing.iterations,
                "cuda_graph": timing.cuda_graph,
            }
        )
        answer = reply.value or {}
        if reason := answer.get("unsupported") or _why_unfinished(reply):
            return EngineCheck(label=label, status="not_run", note=f"Not run: {reason}.")
        if error := answer.get("failed") or reply.error:
            return EngineCheck(label=label, status="failed", note=f"{error.strip().rstrip('.')}.")
        if with_first_outputs:
            with_first_outputs(results[0])
        latency = round(statistics.median(answer["milliseconds"]), 4)
        ran = EngineCheck(label=label, status="not_compared", latency_ms=latency, gpu_memory_bytes=answer["gpu_bytes"])
        check = OutputJudge(model, tolerance, until).compared(ran, inputs, results)
    if timing.cuda_graph and not answer["cuda_graph"]:
        note = "It ran without a CUDA graph: one cannot hold a Loop, an If, or sizes that depend on the data."
        return replace(check, note=f"{check.note} {note}".strip())
    return check


def validate_in_16_bits(
    label: str,
    files: Sequence[ModelFile],
    model: Model,
    inputs: Sequence[CheckInput],
    tolerance: Tolerance,
    scratch: Scratch,
) -> EngineCheck:
    """What the engines' ONNX files give in onnxruntime. That can show them wrong, but never right."""
    not_run = EngineCheck(label=label, status="not_run")
    with _result_files(inputs) as results:
        try:
            scratch.call(run_in_16_bits, files, inputs, [it.name for it in model.proto.graph.output], results)
        except SubprocessFailed as problem:
            return replace(not_run, note=f"Comparing its ONNX with your model {problem}.")
        found = OutputJudge(model, tolerance, scratch.until).compared(not_run, inputs, results)
    if found.status == "differs":
        return replace(found, note=f"{found.note} That is with FP16's rounding, in onnxruntime.")
    said = f"With FP16's rounding, in onnxruntime, its ONNX is within {found.error or 0:.2g} of your model."
    return replace(not_run, note=said if found.status == "matches" else found.note)


def _why_unfinished(reply: Reply) -> str | None:
    if reply.status == "out_of_memory" or "out of memory" in (reply.value or {}).get("failed", reply.error):
        return "there was not enough memory"
    return {"timeout": "the deadline came first", "stopped": reply.error or "it was stopped"}.get(reply.status)
