"""Checking each engine that a run builds."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait

from msgspec.structs import replace

from buildprof.engines.accuracy import tolerance_for
from buildprof.engines.cases import Case, given_case, sample_points, sampled_case
from buildprof.engines.proving import Timing, prove
from buildprof.engines.user_inputs import Sample, within
from buildprof.records.checks import EngineCheck
from buildprof.records.events import Checked
from buildprof.search.context import Candidate

from .session import Session

WHEN_ENGINES_ARE_WRONG = (
    "No engine gave the model's outputs, so none was delivered; they are kept in work/. Keep the layers that overflow "
    "in FP32 with --layer-precisions, check on real data with --inputs, or accept the error with --tolerance."
)
_SECONDS_FOR_A_REFERENCE = 120.0
_COMPILED_AT_RUN_TIME = "TensorRT-RTX compiles kernels when an engine is first loaded, which no build time here counts."


class Proof:
    def __init__(
        self, run: Session, inputs: Sequence[Sample] = (), tolerance: float | None = None, timing: Timing | None = None
    ) -> None:
        self._run, self._tolerance, self._timing = run, tolerance, timing or Timing()
        self._cases: Future[list[Case]] = Future()
        if not run.job.builder.cannot_run:  # beside the first build, which needs nothing from it
            threading.Thread(target=self._make_cases, args=(inputs,), daemon=True).start()

    def _make_cases(self, inputs: Sequence[Sample]) -> None:
        job = self._run.job
        try:
            workshop = self._run.workshop()
            seconds = _SECONDS_FOR_A_REFERENCE
            cases = [given_case(job.model, sample, workshop, seconds) for sample in inputs]
            for point in sample_points(job.profiles)[: 1 if inputs else None]:
                # Beside the user's own inputs, random ones serve only to time an engine whose shapes were pinned.
                cases.append(sampled_case(job.model, point, workshop, 0.0 if inputs else seconds))
            workshop.helper.close()
            self._cases.set_result(cases)
        except Exception as error:
            self._cases.set_exception(error)

    def check(self, candidate: Candidate) -> EngineCheck:
        builder = self._run.job.builder
        check = self._ran(candidate)
        check = replace(
            check,
            trials=tuple(result.number for result in candidate.results),
            build_seconds=round(candidate.seconds, 3),
            note=f"{check.note} {_COMPILED_AT_RUN_TIME}".strip() if builder.kind == "rtx" else check.note,
        )
        self._run.journal.emit(Checked(check))
        return check

    def _ran(self, candidate: Candidate) -> EngineCheck:
        run, job = self._run, self._run.job
        reason = job.builder.cannot_run or _unloadable_here(candidate)
        while not reason and not wait([self._cases], 0.1).done:
            pass  # in short waits, for Ctrl-C on Windows; the deadline bounds the making of cases
        if not reason and (error := self._cases.exception()):
            reason = f"no inputs could be made for it ({error})"
        if reason:
            return EngineCheck(label=candidate.step, status="not_run", note=f"Not run: {reason}.")
        cases = [case for case in self._cases.result() if within(case.shapes, candidate.variant.profiles)]
        plans = [run.folder.trial_engine(result.number) for result in candidate.results]
        tolerance = tolerance_for(candidate.settings, job.model) if self._tolerance is None else self._tolerance
        return prove(run.gate.ask_alone, candidate.step, plans, job.model, cases, tolerance, self._timing)


def _unloadable_here(candidate: Candidate) -> str:
    settings = candidate.settings
    if settings.dla_core is not None or settings.runtime_platform:
        return "it is built for a DLA or for another system"
    return "it carries a runtime of its own, which buildprof does not load" if settings.version_compatible else ""
