"""A run's events, gathered into its present state."""

from __future__ import annotations

from dataclasses import dataclass, field

import msgspec

from buildprof.util.secrets import masked

from . import events
from .engine_checks import EngineCheck
from .findings import Bottleneck, Finding
from .outline import Outline
from .trials import TrialResult


@dataclass
class TrialRecord:
    start: events.TrialStarted
    result: TrialResult
    finished: bool = False


@dataclass
class Run:
    start: events.RunStarted
    trials: dict[int, TrialRecord] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    findings_of_the_delivery: list[Finding] = field(default_factory=list)
    preparation: list[events.Simplified] = field(default_factory=list)
    skipped: list[events.StepSkipped] = field(default_factory=list)
    bottleneck: Bottleneck = field(default_factory=Bottleneck)
    checks: list[EngineCheck] = field(default_factory=list)
    outline: Outline | None = None
    delivery: events.Delivery | None = None
    advice: list[events.Advised] = field(default_factory=list)
    outcome: events.Outcome = "interrupted"  # until the record says otherwise
    seconds: float = 0.0
    began_at: float = 0.0  # the last command, if the run was resumed
    waited: float = 0.0  # from the start of that command until the result was there

    @property
    def explained(self) -> TrialRecord | None:
        """The trial that the verdict is about; before there is a verdict, the first."""
        return self.trials.get(self.bottleneck.trial or min(self.trials, default=0))

    def without_secrets(self) -> Run:
        """A copy that is fit to be shown."""
        return msgspec.convert(masked(msgspec.to_builtins(self)), Run)

    def apply(self, event: events.AnyEvent) -> None:
        before, self.seconds = self.seconds, max(self.seconds, event.at)
        match event:
            case events.RunStarted():
                # A resumed run keeps its trials, and draws its conclusions anew.
                self.start, self.outcome, self.delivery = event, "interrupted", None
                self.began_at = before
                self.findings, self.preparation, self.skipped, self.checks, self.advice = [], [], [], [], []
            case events.Found(finding=finding) if finding not in self.findings:
                if finding.code == "fp16_conversion_failed":  # what was said of the conversion no longer holds
                    self.findings = [it for it in self.findings if it.code != "fp16_converted"]
                self.findings.append(finding)
                if event.of_the_delivery:
                    self.findings_of_the_delivery.append(finding)
            case events.Simplified():
                self.preparation.append(event)
            case events.StepSkipped():
                self.skipped.append(event)
            case events.TrialStarted(number=number):
                self.trials[number] = TrialRecord(event, TrialResult(number, "stopped", 0.0))
            case events.TrialFinished(result=result) if result.number in self.trials:
                self.trials[result.number] = TrialRecord(self.trials[result.number].start, result, finished=True)
            case events.Blamed():
                if (
                    self.bottleneck.verdict == "region" and event.bottleneck.verdict != "region"
                ):  # so its advice is void
                    self.findings = [it for it in self.findings if it.code != "slow_region"]
                self.bottleneck = event.bottleneck
            case events.Checked():
                self.checks.append(event.check)
                if event.check.wrong and self.delivery and self.delivery.check:  # as under a stricter --tolerance
                    self.delivery = None if self.delivery.check.trials == event.check.trials else self.delivery
            case events.Outlined():
                self.outline = event.outline
            case events.Delivered():
                if not self.delivery or self.delivery.pieces != event.delivery.pieces:
                    self.waited = event.at - self.began_at
                self.findings = [it for it in self.findings if it not in self.findings_of_the_delivery]
                self.delivery, self.findings_of_the_delivery = event.delivery, []
            case events.Advised():
                self.advice.append(event)
            case events.RunFinished():
                self.outcome = event.outcome
