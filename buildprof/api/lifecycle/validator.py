"""Checking each engine that a run builds."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import closing

from msgspec.structs import replace

from buildprof.graph.fp16.broken_nodes import nodes_to_keep
from buildprof.graph.reference.check_inputs import CheckInput
from buildprof.graph.reference.check_points import check_points
from buildprof.graph.reference.onnxruntime_run import Arrays
from buildprof.schema.engine_checks import EngineCheck
from buildprof.schema.events import Checked
from buildprof.schema.settings import Settings
from buildprof.schema.shapes import Profile
from buildprof.schema.trials import ChainPiece
from buildprof.search.attempts import Attempt
from buildprof.transforms.base import Plan
from buildprof.util.errors import InputError
from buildprof.util.subprocess_call import SubprocessFailed
from buildprof.util.units import counted
from buildprof.validate.accuracy import Tolerance, applied_settings, tolerance_for
from buildprof.validate.engine_check import LatencyOptions, chain_piece, validate_engines, validate_in_16_bits
from buildprof.validate.given_inputs import given_input, input_for_timing
from buildprof.validate.user_inputs import Sample, within

from .active_run import ActiveRun

_COMPILED_AT_RUN_TIME = "TensorRT-RTX compiles kernels when an engine is first loaded, which no build time here counts."


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not tolerance >= 0:
        raise InputError(f"--tolerance {tolerance} is not a relative error. Give one such as 0.05, or inf for any.")


class Validator:
    def __init__(
        self,
        run: ActiveRun,
        inputs: Sequence[Sample] = (),
        tolerance: float | None = None,
        timing: LatencyOptions | None = None,
    ) -> None:
        self._run, self._tolerance, self._timing = run, tolerance, timing or LatencyOptions()
        self.examples: Sequence[Arrays] = [dict(it.feeds) for it in inputs]
        self._emulated: dict[Hashable, EngineCheck] = {}
        self._turns: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)
        # Beside the first build, which needs nothing from it.
        self._inputs = run.executor.background(lambda: self._make_inputs(inputs))

    def _make_inputs(self, samples: Sequence[Sample]) -> list[CheckInput]:
        job = self._run.job
        if job.options.builder.cannot_run and not job.converts_to_fp16:
            return []
        # Even for rounding alone, the max batch counts: a trained T5 overflowed at 4x512, and not at 1x512.
        scratch, points = self._run.scratch(), check_points(job.model, job.profiles)
        with closing(scratch.subproc):
            given = [given_input(job.model, sample, scratch) for sample in samples]
            if given and not job.converts_to_fp16:  # for an engine whose shapes were pinned
                return [*given, input_for_timing(job.model, points[0].shapes, scratch)]
            return [*given, *scratch.check_inputs(job.model, points)]

    def _inputs_within(self, profiles: Sequence[Profile]) -> list[CheckInput]:
        self._run.executor.wait([self._inputs])  # the deadline bounds the making of them
        return [] if self._inputs.exception() else [it for it in self._inputs.result() if within(it.shapes, profiles)]

    def _tolerance_for(self, settings: Settings) -> Tolerance:
        job = self._run.job
        return tolerance_for(applied_settings(settings, job.options.builder), job.model, self._tolerance)

    def validate(self, attempt: Attempt) -> EngineCheck:
        assert attempt.variant
        chain = [
            chain_piece(piece, self._run.folder.trial_engine(result.number))
            for piece, result in zip(attempt.pieces, attempt.results, strict=True)
        ]
        check = self.run_and_compare(attempt.label, chain, attempt.plan.settings, attempt.variant.profiles)
        if self._tolerance != math.inf and check.status != "failed":
            check = self._with_fp16_judged(check, attempt)
        trials = tuple(result.number for result in attempt.results)
        check = replace(check, trials=trials, build_seconds=round(attempt.seconds, 3))
        self._run.journal.emit(Checked(check))
        return check

    def check_onnx(self, attempt: Attempt) -> EngineCheck | None:
        """A wrong check, if FP16's rounding spoils what buildprof converted. It needs the pieces, but no engine."""
        if self._tolerance == math.inf or not self._run.has_converted_to_fp16:
            return None
        inputs = self._with_references(attempt)
        return found if inputs and (found := self._in_16_bits(attempt, inputs)).wrong else None

    def run_and_compare(
        self, label: str, chain: Sequence[ChainPiece], settings: Settings, profiles: Sequence[Profile]
    ) -> EngineCheck:
        run, builder = self._run, self._run.job.options.builder
        reason = builder.cannot_run or settings.why_not_runnable(builder.lacks)
        if not (reason or (inputs := self._inputs_within(profiles))):
            reason = f"no inputs could be made for it ({self._inputs.exception()})"
        if reason:
            check = EngineCheck(label=label, status="not_run", note=f"Not run: {reason}.")
        else:
            inputs = [it for it in inputs if not (it.made_up and self.examples)] or inputs
            tolerance = self._tolerance_for(settings)
            check = validate_engines(
                run.executor.ask_alone,
                label,
                chain,
                run.job.model,
                inputs,
                tolerance,
                self._timing,
                run.job.options.until,
            )
        return replace(check, note=f"{check.note} {_COMPILED_AT_RUN_TIME}".strip()) if builder.kind == "rtx" else check

    def _with_fp16_judged(self, check: EngineCheck, attempt: Attempt) -> EngineCheck:
        """Our own conversion is compared on all inputs, in onnxruntime where its engine was not."""
        converted, lacks = self._run.has_converted_to_fp16, self._run.job.options.builder.lacks
        if check.status == "differs":
            can_keep_layers = attempt.plan.settings.fp16 and "layer_precisions" not in lacks
            return self._with_broken_nodes(check, attempt) if converted or can_keep_layers else check
        inputs = self._with_references(attempt) if converted else []
        left = [it for it in inputs if check.status != "matches" or (it.made_up and self.examples)]
        if not left:
            return check
        if (found := self._in_16_bits(attempt, left)).wrong:
            return replace(found, latency_ms=check.latency_ms, gpu_memory_bytes=check.gpu_memory_bytes)
        return replace(check, note=f"{check.note} {found.note}".strip())

    def _with_references(self, attempt: Attempt) -> list[CheckInput]:
        assert attempt.variant
        return [it for it in self._inputs_within(attempt.variant.profiles) if it.expected]

    def _in_16_bits(self, attempt: Attempt, inputs: Sequence[CheckInput]) -> EngineCheck:
        assert attempt.variant
        files, tolerance = (
            list(map(attempt.variant.file_to_run, attempt.pieces)),
            self._tolerance_for(attempt.plan.settings),
        )
        key = (*files, *(it.inputs for it in inputs), tolerance, attempt.plan.kept_in_fp32)
        with self._turns[key]:
            if key not in self._emulated:
                scratch = self._run.scratch()
                with closing(scratch.subproc):
                    found = validate_in_16_bits(attempt.label, files, self._run.job.model, inputs, tolerance, scratch)
                self._emulated[key] = self._with_broken_nodes(found, attempt) if found.wrong else found
        return replace(self._emulated[key], label=attempt.label)

    def _with_broken_nodes(self, check: EngineCheck, attempt: Attempt) -> EngineCheck:
        if nodes := self._to_keep_in_fp32(attempt.plan, self._with_references(attempt)):
            return replace(check, overflowing=nodes, note=f"FP16 breaks {counted(len(nodes), 'node')}. {check.note}")
        return check

    def _to_keep_in_fp32(self, plan: Plan, inputs: Sequence[CheckInput]) -> tuple[str, ...]:
        converted = self._run.has_converted_to_fp16
        scratch, kept = self._run.scratch(), plan.kept_in_fp32
        source, tolerance = self._run.job.model.source, self._tolerance_for(plan.settings).error
        with closing(scratch.subproc):
            try:
                return tuple(scratch.call(nodes_to_keep, source, inputs, kept, tolerance, converted))
            except SubprocessFailed:
                return ()
