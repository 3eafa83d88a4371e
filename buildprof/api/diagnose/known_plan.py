"""The plan that won for an architecture, with its diagnosis, so that the next checkpoint needs no search or probe."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from buildprof.graph.digests import architecture_digest
from buildprof.graph.model import Model
from buildprof.report.summary import ADVICE_ON_A_CULPRIT
from buildprof.schema.events import Blamed, Found
from buildprof.schema.findings import Bottleneck, Finding
from buildprof.schema.settings import Settings
from buildprof.schema.trials import BuilderInfo, BuildInput, Trial, TrialResult
from buildprof.search.attempts import Attempt, Proposal
from buildprof.search.passes import import_all
from buildprof.search.scheduler import Scheduler
from buildprof.search.strategy import Step
from buildprof.store.cache import Cache, entry_name
from buildprof.store.engines import builder_identity
from buildprof.store.models import ModelStore
from buildprof.store.trials import content_of
from buildprof.transforms.base import Change, Plan, decoded, encoded

from ..lifecycle.active_run import ActiveRun
from ..lifecycle.searching import search
from ..lifecycle.validator import Validator

_NO_FILES: dict[str, Any] = {"plugins": (), "timing_cache": None, "calibration_cache": None}


class _Won(Struct, frozen=True):
    step: str
    label: str
    transforms: tuple[dict[str, Any], ...]
    settings: Settings  # with no paths: an entry can neither load a library nor choose a file to write
    changes: frozenset[Change]
    kept_in_fp32: tuple[str, ...]
    compiler_bound: bool
    bottleneck: Bottleneck
    advice: tuple[Finding, ...]
    explained: tuple[str, TrialResult] | None  # the build that the bottleneck is about, with its label


def known_builder(request: str, model: Model) -> BuilderInfo | None:
    """The one that last answered this request for this architecture, if its plan then needs nothing compiled."""
    return (
        Cache.of_the_user().get(_builder_entry(request, architecture_digest(model)), BuilderInfo) if request else None
    )


def _builder_entry(request: str, architecture: str) -> str:
    return entry_name("builder", request, architecture)


@dataclass(frozen=True)
class KnownPlan:
    run: ActiveRun
    cache: Cache
    steps: tuple[Step, ...]

    @property
    def _name(self) -> str:
        job, it = self.run.job, self.run.search_options()
        asked = (it.stated_budget, it.max_pieces, it.simplifiers, sorted(it.allowed), it.first, it.any_error_will_do)
        model = (self.run.journal.run.start.model.architecture, job.profiles, content_of(it.settings))
        return entry_name("plan", model, asked, self.steps, builder_identity(it.builder), it.traits)

    def remember(self, winner: Attempt, request: str) -> None:
        """The user's own build needs no remembering: it is what a search begins with."""
        record, plan = self.run.journal.run, winner.plan
        if winner.is_the_users or not winner.made or any(it.suits_only_these_weights for it in plan.transforms):
            return
        explained = record.trials.get(record.bottleneck.trial or 0)
        if own := explained or next((it for it in record.trials.values() if it.start.role == "whole"), None):
            own = None if own.result in winner.results else own
        won = _Won(
            winner.step.name,
            winner.label,
            tuple(encoded(it.as_stored(winner.made)) for it in plan.transforms),
            replace(plan.settings, **_NO_FILES),
            plan.changes,
            plan.kept_in_fp32,
            winner.proposal.compiler_bound,
            replace(record.bottleneck, reproducer=None),
            tuple(it for it in record.findings if it.code == ADVICE_ON_A_CULPRIT),
            (own.start.label, own.result) if own else None,
        )
        self.cache.put(self._name, won)
        if all(it.build_input.weightless_digest for it in winner.pieces):
            self.cache.put(_builder_entry(request, record.start.model.architecture), record.start.builder)

    def repeat(self, store: ModelStore, validator: Validator) -> Scheduler | None:
        """None unless a plan is known, and has again given engines that pass their check and fit the budget."""
        run, options = self.run, self.run.job.options
        if (won := self.cache.get(self._name, _Won)) is None:
            return None
        import_all()
        try:
            (step,) = (it for it in self.steps if it.name == won.step)
            transforms = tuple(map(decoded, won.transforms))
        except (KeyError, ValueError, msgspec.ValidationError):  # a pass has been changed or removed
            return None
        settings = replace(won.settings, **{name: getattr(options.settings, name) for name in _NO_FILES})
        plan = Plan(transforms, settings, won.changes, won.kept_in_fp32)
        proposal = Proposal(plan, won.label, compiler_bound=won.compiler_bound, may_overrun=not options.stated_budget)
        scheduler = search(run, store, validator, [step], lambda *_: proposal, lambda: self._explain(won))
        if scheduler.seen.fits:
            run.reused.append(f"the plan '{won.label}' with its diagnosis")
            return scheduler
        message = f"The plan that won for this architecture, '{won.label}', did not this time, so the search starts."
        run.journal.emit(Found(Finding("known_plan_failed", message, "note")))
        return None

    def _explain(self, won: _Won) -> None:
        run, number = self.run, None
        if won.explained:
            label, result = won.explained
            unbuilt = BuildInput(Path(), self._name, run.job.profiles, run.job.model.size)  # so it answers no trial
            trial = Trial(label, unbuilt, run.job.options.settings, run.job.options.budget)
            number = run.executor.adopt(trial, replace(result, cached=True))
        run.journal.emit(Blamed(replace(won.bottleneck, trial=number)))
        for finding in won.advice:
            run.journal.emit(Found(finding))
