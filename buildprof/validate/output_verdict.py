"""Whether the outputs that an engine gave are the model's."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from msgspec.structs import replace

from buildprof.graph.dataflow import RANDOM_OPS
from buildprof.graph.io.weights import ModelFile
from buildprof.graph.model import Model
from buildprof.graph.reference.check_inputs import CheckInput, source_model
from buildprof.graph.reference.output_match import UNLIKE, has_stray_nan, output_error
from buildprof.graph.reference.rounding import explained_by_rounding
from buildprof.schema.engine_checks import EngineCheck
from buildprof.schema.shapes import describe_point
from buildprof.trt_worker.run import load_arrays
from buildprof.util.memory import available_memory
from buildprof.util.subprocess_call import Subprocess, SubprocessFailed

from .accuracy import Tolerance
from .detector_outputs import CHOOSING_OPS, SELECTING_OPS, Verdict, judge_choices, tensors_after

T = TypeVar("T")
_SECONDS_FOR_A_SECOND_OPINION = 120.0
_MOST_TOLERANCES_FOR_ROUNDING = 4
_ROUNDING_IN_A_TOLERANCE = 0.01  # for FP16, one unit in the last place
_WHY_UNDECIDED = {
    "tied": "follows a choice among near ties, which rounding may tip",
    "empty": "follows a choice that found nothing",
    "random": "depends on the random numbers that the model draws",
}


class _Judged(NamedTuple):
    """One output on one input."""

    name: str
    given: CheckInput
    verdict: Verdict | Literal["empty", "random"]
    error: float | None = None  # of its values in place, where that is what decided


@dataclass(frozen=True)
class OutputJudge:
    model: Model
    tolerance: Tolerance
    until: float

    def compared(self, ran: EngineCheck, inputs: Sequence[CheckInput], results: Sequence[Path]) -> EngineCheck:
        """It matches only if every output does."""
        tolerance, pairs = self.tolerance.error, zip(inputs, results, strict=True)
        judged = [it for given, result in pairs if given.expected for it in self._judged(given, result)]
        if not judged:
            return replace(ran, note=f"Its outputs were not compared, because {inputs[0].why_no_reference}.")
        if errors := [it.error for it in judged if it.error is not None]:
            ran = replace(ran, error=float(f"{max(errors):.3g}"))
        ran = replace(ran, tolerance=tolerance)
        if wrong := [it for it in judged if it.verdict == "differs"]:
            name, given, _, error = max(wrong, key=lambda it: it.error or 0.0)
            how = "has another shape, or NaN or infinite values"
            if error and error < UNLIKE:
                how = f"is off by {error:.2g}"
            note = f"The output '{name}' {how} at {describe_point(given.shapes)}; the tolerance is {tolerance:g}."
            return replace(ran, status="differs", note=note)
        shown = {it.name for it in judged if it.verdict == "matches"}
        for it in judged:
            if it.verdict != "matches" and not (it.verdict == "empty" and it.name in shown):
                note = f"The output '{it.name}' was not compared: it {_WHY_UNDECIDED[it.verdict]}."
                if it.given.made_up and it.verdict != "random":
                    note += " Give real inputs with --inputs."
                return replace(ran, note=note)
        note = "On these made-up inputs, rounding alone moves the model's own outputs about as far."
        return replace(ran, status="matches", note=note if max(errors, default=0.0) > tolerance else ran.note)

    @cached_property
    def _after_draws_choices_and_selections(self) -> list[set[str]]:
        return [tensors_after(self.model, it) for it in (RANDOM_OPS, CHOOSING_OPS, SELECTING_OPS)]

    def _judged(self, given: CheckInput, result: Path) -> Iterator[_Judged]:
        expected, actual, tolerance = load_arrays(str(given.expected)), load_arrays(str(result)), self.tolerance.error
        random, chosen, selected = self._after_draws_choices_and_selections
        # Where a detector finds nothing, its outputs are empty, or padding, whatever its layers computed.
        found_nothing = set() if any(expected[name].any() for name in selected & expected.keys()) else selected
        doubtful: dict[str, float] = {}
        beyond: dict[str, float] = {}
        for name, wanted in expected.items():
            got = actual.get(name)
            error = UNLIKE if got is None else output_error(wanted, got)
            if got is None or got.ndim != wanted.ndim or has_stray_nan(wanted, got):
                yield _Judged(name, given, "differs" if tolerance < UNLIKE else "matches", UNLIKE)
            elif name in random:
                yield _Judged(name, given, "random")
            elif error <= tolerance:
                yield _Judged(name, given, "empty" if name in found_nothing else "matches", error)
            else:
                (doubtful if name in chosen else beyond)[name] = error
        explained = self._explained_by_rounding(given, beyond) if beyond else []
        for name, error in beyond.items():
            yield _Judged(name, given, "matches" if name in explained else "differs", error)
        for (name, error), verdict in zip(doubtful.items(), self._choices(given, result, list(doubtful)), strict=True):
            yield _Judged(name, given, verdict, error if verdict == "differs" else None)

    def _explained_by_rounding(self, given: CheckInput, errors: dict[str, float]) -> list[str]:
        """An error on the user's own inputs is one that they would meet."""
        tolerance, strict = self.tolerance
        if strict or not given.made_up or max(errors.values()) > _MOST_TOLERANCES_FOR_ROUNDING * tolerance:
            return []
        return self._asked(_rounding_explains, given, errors, _ROUNDING_IN_A_TOLERANCE * tolerance) or []

    def _choices(self, given: CheckInput, result: Path, names: list[str]) -> list[Verdict]:
        files = (given.inputs, given.expected, result)
        verdicts = self._asked(judge_choices, files, names, self.tolerance.error) if names else []
        return verdicts or ["tied" if given.made_up else "differs"] * len(names)  # nothing shows that a tie explains it

    def _asked(self, function: Callable[..., T], *arguments: Any) -> T | None:
        seconds = min(self.until - time.monotonic(), _SECONDS_FOR_A_SECOND_OPINION)
        with closing(Subprocess(available_memory())) as subproc:
            try:
                return subproc.call(seconds, function, self.model.source, *arguments)
            except SubprocessFailed:
                return None


def _rounding_explains(source: Path, given: CheckInput, errors: dict[str, float], size: float) -> list[str]:
    return list(explained_by_rounding(source_model(ModelFile(source)), given, errors, size, output_error))
