"""All that a pass may read, and what it may answer. Only the scheduler writes the evidence."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from buildprof.bottleneck.diagnosis import Diagnosis
from buildprof.bottleneck.failures import guilty_nodes
from buildprof.graph.reference.onnxruntime_run import Arrays
from buildprof.graph.structure.block_layout import Layout, layout_of
from buildprof.graph.variant import Variant
from buildprof.schema.findings import Finding
from buildprof.schema.options import Options
from buildprof.schema.settings import Settings
from buildprof.schema.timeline import main_work_in
from buildprof.schema.trials import TrialResult
from buildprof.transforms.base import Change, Plan, Transforms
from buildprof.transforms.mend import Mend
from buildprof.transforms.simplify import Simplify
from buildprof.util.child_process import killed_from_outside

from .attempts import Attempt, Proposal
from .build_pace import expected_work, is_compiling, probably_past
from .services import Services
from .strategy import Step

T = TypeVar("T")
_SHARE_THAT_MAY_BE_SLOW = 0.1


@dataclass
class Skip(Exception):
    """The step has nothing to try, unless another attempt brings news. With no reason, that is not worth a line."""

    reason: str = ""
    finding: Finding | None = None


class Pending(Exception):
    """The pass will be asked again, when the model that it has asked for is made."""


@dataclass(frozen=True)
class Probe:
    """Find the culprit of the diagnosed build; or, with `bases`, a rewrite of one of these models that cures it."""

    bases: tuple[Transforms, ...] = ()
    of_blocks: bool = False  # or else what a repeated block costs, which no cure needs


Answer = Proposal | Probe | None  # None: ask again later


@dataclass
class Evidence:
    options: Options
    _services: Services
    now: float = 0.0
    until: float = 0.0
    attempts: list[Attempt] = field(default_factory=list)
    best: Attempt | None = None
    diagnosis: Diagnosis | None = None

    @property
    def original(self) -> Variant:
        return self._services.store.original

    def known(self, key: Hashable, work: Callable[[], T]) -> T:
        """Graph work is done beside the builds. Raises Pending until it is, and then whatever the work raised."""
        if not (task := self._services.task(key, work)).done():
            raise Pending
        return task.result()

    @property
    def mended(self) -> Transforms:
        """What makes the model build, if the user's own does not. Every plan and variant then starts with that."""
        if not self.attempts or (self.attempts[0].outcome is None and not self.attempts[0].plan.transforms):
            return ()  # the scheduler asks this very often
        return next(filter(None, (_mend_in(it.plan.transforms) for it in reversed(self.attempts))), ())

    def _after_the_mend(self, transforms: Transforms) -> Transforms:
        return transforms if _mend_in(transforms) else (*self.mended, *transforms)

    @property
    def current(self) -> list[Attempt]:
        """The attempts since the last mend. The others were at a model that cannot be built."""
        mended = self.mended
        return [it for it in self.attempts if _mend_in(it.plan.transforms) == mended] if mended else self.attempts

    @property
    def examples(self) -> Sequence[Arrays]:
        """The user's own inputs."""
        return self._services.checker.examples

    def variant(self, transforms: Transforms) -> Variant:
        transforms = self._after_the_mend(transforms)
        return self.known(transforms, lambda: self._services.store.variant(transforms))

    @property
    def layout(self) -> Layout:
        mended = self.mended
        return self.known((Layout, mended), lambda: layout_of(self._services.store.variant(mended).flow))

    @property
    def has_a_layout(self) -> bool:
        return (task := self._services.tasks.get((Layout, self.mended))) is not None and task.done()

    @property
    def seconds_left(self) -> float:
        return self.until - self.now

    @property
    def fits(self) -> bool:
        return self.best is not None and self.best.fits

    def attempts_of(self, step: Step) -> list[Attempt]:
        """A cure begins anew after a mend."""
        return [
            it
            for it in (self.attempts if self.attempts and step is self.attempts[0].step else self.current)
            if it.step is step
        ]

    def attempt_at(self, plan: Plan) -> Attempt | None:
        return next((attempt for attempt in reversed(self.attempts) if attempt.plan == plan), None)

    @property
    def _wholes(self) -> list[Attempt]:
        """The builds that speak for the model: each step's last. A failed conversion leaves that to the user's file."""
        failed = self.failed_conversion
        return list({it.rank: it for it in self.current if it.is_whole and it is not failed}.values())

    @property
    def baseline(self) -> Attempt | None:
        """The build that the user would wait for: their own, or if that breaks, the next one with their settings."""
        wholes = [it for at, it in enumerate(self._wholes) if not (at and (it.step.set or it.step.no_mixed_precision))]
        return min(wholes, key=lambda it: (it.outcome in ("failed", "out_of_memory"), it.rank), default=None)

    @property
    def failed_conversion(self) -> Attempt | None:
        """The first step's build, if it failed, and differed from the user's file only by being converted to FP16."""
        for it in self.attempts if self.original.scratch.fp16_converter else ():
            is_converted = it.is_the_users and not it.plan.transforms and it.pieces and it.pieces[0].unconverted
            if is_converted and it.outcome == "failed" and it.worst and not killed_from_outside(it.worst.error):
                return it
        return None

    def is_a_copy(self, attempt: Attempt) -> bool:
        """Whether it built a model of buildprof's making, and not the user's file."""
        return any(piece.build_input.path != self.original.model.source for piece in attempt.pieces)

    @property
    def is_slow(self) -> bool:
        """Whether the baseline has ended without a fitting engine, or is likely to miss the budget."""
        if (baseline := self.baseline) is None:
            return False
        forecast, limit = baseline.worst and baseline.worst.timeline.forecast, self.options.slow_seconds
        if baseline.outcome:
            return not baseline.fits
        return baseline.has_a_build_past(limit) or bool(forecast and probably_past(forecast, limit))

    @property
    def may_be_slow(self) -> bool:
        """Too little to begin a cure on, but enough to get ready for one."""
        if not ((baseline := self.baseline) and baseline.worst) or baseline.outcome:
            return False
        forecast, limit = baseline.worst.timeline.forecast, self.options.slow_seconds
        return baseline.seconds >= _SHARE_THAT_MAY_BE_SLOW * limit or bool(forecast and forecast.seconds > limit)

    @property
    def misses(self) -> list[Attempt]:
        """Of the whole model. A step that breaks a build which was only slow says nothing about the model."""
        found: list[Attempt] = []
        for attempt in (wholes := self._wholes):
            was_failing = found[-1].outcome == "failed" if found else attempt is wholes[0]
            if attempt.missed and attempt.worst and (was_failing or attempt.outcome != "failed"):
                found.append(attempt)
        return found

    @property
    def failure(self) -> Attempt | None:
        """If the model cannot be built at all, the build that says why: of the user's own file, if that failed."""
        broken = [it for it in self.misses if it.outcome in ("failed", "out_of_memory")]
        if not broken or broken[-1] is not self.misses[-1] or (self.baseline and self.baseline not in broken):
            return None
        if self.mended and broken[0].outcome == "failed" and not _fails_at_a_users_node(broken[0], self.original):
            broken = [it for it in self.attempts if it.is_the_users and it.outcome == "failed"] or broken
        return ([it for it in broken if not self.is_a_copy(it) or it.plan.transforms == self.mended] or broken)[-1]

    @property
    def slow_build(self) -> TrialResult | None:
        """The build whose log says best where the time goes: the last miss, or the baseline so far."""
        baseline = self.baseline
        attempt = next(reversed(self.misses), baseline) if baseline and baseline.missed else baseline
        return attempt.worst if attempt else None

    @property
    def compiler_bound(self) -> bool:
        """Whether the time goes into ForeignNodes, so that builds of the model's parts may share a GPU."""
        if not self.options.traits.times_tactics:
            return True
        if (result := self.slow_build) is None:
            return False
        timeline = result.timeline
        return is_compiling(timeline) or "compiler" in (timeline.main_work, main_work_in(expected_work(timeline)))

    def base_for(self, step: Step) -> Transforms:
        """The model that a step starts from: the latest form of it that has not led to a wrong or broken engine."""
        if step.model == "original":
            return self.mended
        cure = self.diagnosis and self.diagnosis.cure
        if cure and self._is_trusted(cure):
            return cure
        return self.simplified(even_unchecked=step.only_simplifies) or self.mended

    def simplified(self, *, even_unchecked: bool = False) -> Transforms:
        if not self.options.simplifiers or self.options.keeps_weight_names:
            return ()
        if self.mended and self.options.settings.calibration_cache:  # which knows tensors by name
            return ()
        variant = self.variant(transforms := (*self.mended, Simplify(self.options.simplifiers)))
        original = (self.variant(()) if self.mended else self.original).model
        is_the_same = variant.model.size == original.size and variant.model.inputs == original.inputs
        is_usable = not variant.unchecked or even_unchecked or self.options.any_error_will_do
        return transforms if is_usable and not is_the_same and self._is_trusted(transforms) else ()

    def _is_trusted(self, transforms: Transforms) -> bool:
        """A changed model is to blame for a wrong or broken engine, unless narrowed numerics or settings may be."""
        return not any(
            (it.outcome == "wrong" and "numerics" not in it.plan.changes and not it.overflows)
            or (it.outcome == "failed" and it.plan.settings == self.options.settings and it not in self.misses)
            for it in self.attempts
            if it.plan.transforms == transforms
        )

    @property
    def settings(self) -> Settings:
        """The user's, with the larger workspace that they allowed and the model was found to need."""
        sizes = (it.plan.settings.workspace_bytes or 0 for it in self.attempts if it.is_whole and not it.step.set)
        given = self.options.settings
        return replace(given, workspace_bytes=given.workspace_bytes and max([given.workspace_bytes, *sizes]))

    @property
    def kept_in_fp32(self) -> tuple[str, ...]:
        """What any check has found FP16 to break. All nodes, if the conversion does not build and the model may."""
        if (failed := self.failed_conversion) and not any(
            it.outcome == "failed" for it in self.attempts_of(failed.step) if it is not failed
        ):
            return tuple(self.original.model.origins)
        return tuple(dict.fromkeys(name for it in self.attempts if it.check for name in it.check.overflowing))

    def plan_for(self, step: Step, transforms: Transforms, *, narrows_numerics: bool = False) -> Plan:
        changed = step.changes(self.settings, self.options.builder)
        gives_up: dict[Change, object] = {
            "numerics": narrows_numerics or (step.no_mixed_precision and "layer_precisions" in changed),
            "contract": step.concedes,
        }
        changes = frozenset(change for change, does in gives_up.items() if does)
        return Plan(self._after_the_mend(transforms), replace(self.settings, **changed), changes, self.kept_in_fp32)


def _mend_in(transforms: Transforms) -> Transforms:
    return transforms[:1] if transforms and isinstance(transforms[0], Mend) else ()


def _fails_at_a_users_node(mended: Attempt, original: Variant) -> bool:
    """Then its error is the next that the user would meet. Any other may be the mend's, or a dead branch's."""
    assert mended.worst and mended.variant
    return any(name in original.model.nodes for name in guilty_nodes(mended.worst, mended.variant.model))
