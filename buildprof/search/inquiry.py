"""Explaining a build: from its log, and with probes where the log is silent."""

from __future__ import annotations

from dataclasses import dataclass

from msgspec.structs import replace

from buildprof.graph.variant import Variant
from buildprof.graph.workshop import Unworkable
from buildprof.records.events import Blamed, Found
from buildprof.records.findings import Bottleneck
from buildprof.records.settings import Settings
from buildprof.records.trials import TrialResult
from buildprof.records.units import format_seconds

from .attribution import read_from_log
from .context import Candidate, Context
from .failures import guilty_nodes
from .locating.failing import locate_failure
from .locating.located import Located
from .locating.locator import Locator
from .locating.probes import Bench, OutOfTime, Prober
from .locating.verdict import explain, explain_by_rolling, findings_of
from .shortage import what_ran_out

_BUDGETS_KEPT_FOR_A_CURE = 2


@dataclass(frozen=True)
class Attempt:
    """A build of the whole model."""

    variant: Variant
    settings: Settings
    result: TrialResult


class Inquiry:
    def __init__(self, context: Context, attempt: Attempt) -> None:
        self._context, self.attempt = context, attempt
        result, model = attempt.result, attempt.variant.model
        self._broke = result.status in ("failed", "crashed")
        self.located: Located | None = None
        if result.status == "failed":
            nodes = tuple(user for name in guilty_nodes(result, model) for user in model.user_names([name]) or [name])
            words = "The builder's error names the nodes at fault." if nodes else "The builder's error names no node."
            self._blame(Bottleneck("region" if nodes else "unknown", nodes, explanation=words, trial=result.number))
        elif result.status == "out_of_memory":
            words = f"The build ran out of {what_ran_out(result)} after {format_seconds(result.seconds)}."
            self._blame(replace(read_from_log(result, model, fits=False), verdict="unknown", explanation=words))
        else:
            self._blame(read_from_log(result, model, fits=result.built and result.seconds <= context.budget))

    def _blame(self, bottleneck: Bottleneck) -> None:
        self.bottleneck = bottleneck
        self._context.emit(Blamed(bottleneck))

    @property
    def why_not_probe(self) -> str | None:
        verdict = self.bottleneck.verdict
        if verdict == "region" or not self.attempt.result.parsed:
            return "the builder's error says enough"
        if self.attempt.result.status == "out_of_memory":
            return "probes measure time, and it was memory that ran out"
        if verdict == "layers" and not self._context.always_locate:
            return "the log itself timed the slow layers"
        return "the build was not slow" if verdict == "none" and not self._context.always_locate else None

    def learn_from_rolling(self, rolled: Candidate) -> None:
        if self.bottleneck.verdict == "unknown" and self.attempt.result.timeline.main_work == "compiler":
            nodes = rolled.variant.rewrites[-1].nodes
            self._blame(explain_by_rolling(self.attempt.variant, nodes, rolled.seconds, self.bottleneck))

    def bench(self, *, leave_time: bool) -> Bench:
        context, left = self._context, self._context.seconds_left
        share = max(left / 2, left - _BUDGETS_KEPT_FOR_A_CURE * context.budget) if leave_time else left
        settings = self.attempt.settings
        if context.builder.kind == "tensorrt" and not self._broke and not settings.layer_precisions:
            # In 16 bits, tuning matrix products adds half a minute to any probe, and drowns what it is to measure.
            settings = replace(settings, fp16=False, bf16=False)
        return Bench(context, settings, context.clock() + share)

    def probe(self, *, has_engine: bool) -> None:
        variant, result = self.attempt.variant, self.attempt.result
        bench = self.bench(leave_time=not (has_engine or result.status == "failed"))
        compiled = any(layer.work == "compiler" for layer in result.timeline.layers)
        try:
            _ = variant.structure  # before calibrating, which needs a quiet machine
            prober = Prober(bench, variant, bench.calibrate(variant), compiled=compiled)
            self.located = (
                locate_failure(prober, result)
                if self._broke
                else Locator(prober, min(result.seconds, self._context.budget)).run()
            )
        except OutOfTime:
            self.located = Located(variant)
        except Unworkable as reason:
            self._context.report("cannot_probe", f"The model could not be probed: {reason}.")
            return
        self._blame(explain(self.located, self.bottleneck, failed=self._broke, lower_bound=result.seconds))
        for finding in findings_of(self.located, failed=self._broke):
            self._context.emit(Found(finding))
