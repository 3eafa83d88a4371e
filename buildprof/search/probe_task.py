"""Keeping the diagnosis up to date, and running its probes as one task beside the builds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from buildprof.bottleneck.block_costs import measure_blocks
from buildprof.bottleneck.diagnosis import Diagnosis, locate
from buildprof.bottleneck.free_evidence import BuiltPart, CompiledOnce
from buildprof.bottleneck.probes import ProbeRunner
from buildprof.bottleneck.thresholds import MOSTLY_BLOCKS
from buildprof.bottleneck.try_rewrites import cure
from buildprof.bottleneck.verdict import findings_of
from buildprof.graph.structure.block_layout import layout_of
from buildprof.graph.variant import Variant
from buildprof.schema.events import Blamed, Found
from buildprof.schema.findings import Bottleneck
from buildprof.schema.options import SECONDS_FOR_THE_USERS_BUILD
from buildprof.transforms.rewrite import Rewrite
from buildprof.transforms.roll import RollBlocks, RollLoops
from buildprof.transforms.share_blocks import ShareBlocks

from .actions import Build
from .attempts import Attempt
from .evidence import Evidence, Probe
from .services import Services

_BUDGETS_KEPT_FOR_A_CURE = 2
Amendment = Callable[[Diagnosis], Diagnosis]  # the diagnosis may have moved on while probes ran


class Diagnostician:
    def __init__(self, seen: Evidence, services: Services) -> None:
        self._seen, self._services = seen, services
        self._explained: tuple[Attempt, object] | None = None  # and how far its build had come
        self._said: Bottleneck | None = None
        self.task: Future[Amendment] | None = None
        self.probe = Probe()  # the last that was begun
        self.probe_runner: ProbeRunner | None = None

    def update(self) -> None:
        seen, was_located = self._seen, self._seen.diagnosis and self._seen.diagnosis.located
        if self.task and self.task.done():
            assert seen.diagnosis
            task, self.task, before = self.task, None, seen.diagnosis
            seen.diagnosis = replace(before, probed=True, blocks_probed=True, cure=())  # unless the task went well
            with self._services.reporter.surviving_errors("Probing"):
                seen.diagnosis = task.result()(before)
            if self._explained is None:
                seen.diagnosis = None
        attempt = self._to_explain()
        has_failed = self._explained and self._explained[0].outcome == "failed"
        if self.task and has_failed and seen.diagnosis and not seen.diagnosis.broke:  # its time no longer matters
            self._explained = None
            self.stop()
        if (
            attempt
            and attempt.variant
            and attempt.worst
            and self._explained != (now := (attempt, self._stage(attempt)))
        ):
            if seen.diagnosis and self._explained and self._explained[0].plan == attempt.plan:
                seen.diagnosis = replace(seen.diagnosis, result=attempt.worst)
            elif not self.task:
                quick = seen.options.stated_budget or SECONDS_FOR_THE_USERS_BUILD
                seen.diagnosis = Diagnosis(
                    attempt.variant, attempt.plan.settings, attempt.worst, quick, users_model=seen.original.model
                )
            else:
                return
            self._explained = now
        if seen.diagnosis and not seen.diagnosis.blocks_compiled_once:
            built = (_compiled_once(it, seen) for it in seen.attempts if _shows_its_times(it))
            if once := next(filter(None, built), None):
                seen.diagnosis = replace(seen.diagnosis, blocks_compiled_once=once)
        rolled = [
            it.seconds for it in seen.attempts if it.outcome == "accepted" and it.plan.transform(RollLoops) is not None
        ]
        known = seen.diagnosis
        if rolled and known and (seen.fits or known.probed) and known.seconds_with_loops_rolled != min(rolled):
            seen.diagnosis = replace(known, seconds_with_loops_rolled=min(rolled))
        if seen.diagnosis and seen.diagnosis.bottleneck is not self._said:
            said, self._said = self._said, seen.diagnosis.bottleneck
            if said != self._said:
                self._services.reporter.emit(Blamed(self._said))
        if seen.diagnosis and (proved := seen.diagnosis.proved) and not was_located:
            for finding in findings_of(proved, failed=seen.diagnosis.broke):
                self._services.reporter.emit(Found(finding))

    def _stage(self, attempt: Attempt) -> object:
        """When this changes, the build's log is read again. In between, that would only repeat the verdict."""
        seen, work = self._seen, attempt.worst and attempt.worst.timeline.main_work
        has_probed = bool(seen.diagnosis and seen.diagnosis.probed)
        return attempt.builds[0].ended, work == "compiler", has_probed, any(map(_shows_its_times, seen.attempts))

    def _to_explain(self) -> Attempt | None:
        """The baseline, once it is slow or has ended; but a lack of memory matters more than what came after it."""
        seen, baseline = self._seen, self._seen.baseline
        if baseline is None or not (baseline.outcome or baseline.has_a_build_past(seen.options.slow_seconds)):
            return None
        first = next(iter(seen.misses), baseline)
        if first.worst and first.worst.short_of in ("host", "gpu"):
            return first
        return None if baseline.outcome == "displaced" else seen.failure or baseline

    def new_probe_runner(self, until: float) -> ProbeRunner:
        seen, services = self._seen, self._services
        assert seen.diagnosis
        settings = seen.diagnosis.probe_settings(seen.options)
        return ProbeRunner(services.executor, seen.options, services.reporter, settings, until)

    def give_jobs(self, jobs: int) -> None:
        if self.probe_runner and self.task:
            self.probe_runner.give_jobs(jobs)

    def stop(self) -> None:
        """The probes end with what they have found."""
        if self.probe_runner:
            self.probe_runner.stop()

    def start(self, probe: Probe) -> None:
        seen, store, diagnosis = self._seen, self._services.store, self._seen.diagnosis
        assert diagnosis
        self.probe = probe
        for_cures = _BUDGETS_KEPT_FOR_A_CURE * seen.options.slow_seconds
        is_before_cures = probe == Probe() and not (seen.fits or diagnosis.broke)
        until = seen.until - (min(seen.seconds_left / 2, for_cures) if is_before_cures else 0.0)
        probe_runner = self.probe_runner = self.new_probe_runner(until)

        def found() -> Amendment:
            if probe.of_blocks:
                costs = measure_blocks(diagnosis.variant, replace(probe_runner, settings=diagnosis.settings))
                return lambda it: replace(it, blocks_probed=True, block_costs=costs)
            if not probe.bases:
                located = locate(diagnosis, probe_runner)
                blocks = _repeated_blocks(diagnosis.variant) if located and not diagnosis.broke else None
                return lambda it: replace(it, probed=True, located=located, repeated_blocks=blocks)
            bases = {store.variant(base): base for base in probe.bases}
            if (cured := cure(probe_runner, diagnosis.culprits, list(bases))) is None:
                return lambda it: replace(it, cure=())
            transforms = (*bases[cured.source], *(Rewrite(it.name, it.nodes) for it in cured.variant.rewrites))
            store.adopt_variant(transforms, cured.variant)
            return lambda it: replace(it, cure=transforms)

        self.task = self._services.executor.background(found)


def _shows_its_times(attempt: Attempt) -> bool:
    """A cure's builds tell where the time goes before its check has ended."""
    return attempt.is_built and attempt.outcome in (None, "accepted")


def _compiled_once(attempt: Attempt, seen: Evidence) -> CompiledOnce | None:
    variant = attempt.variant
    if variant and attempt.plan.transform(RollBlocks) and seen.has_a_layout and (run := seen.layout.longest):
        whole = BuiltPart((), 1, attempt.results[0])
        return CompiledOnce(variant.rewrites[-1].nodes, run.count, attempt.seconds, (whole,))
    if not (variant and (how := attempt.plan.transform(ShareBlocks))):
        return None
    spans: dict[Build, list[range]] = defaultdict(list)  # by the build that compiled them
    for piece, build in zip(attempt.pieces, attempt.engines, strict=True):
        spans[build.after or build].append(piece.span)
    names = [node.name for node in variant.flow.data_nodes]
    parts = tuple(
        BuiltPart(variant.model.user_names(names[at] for span in own for at in span), len(own), build.result)
        for build, own in spans.items()
        if build.result
    )
    twins = [it for it in parts if it.copies > 1]
    nodes, count = tuple(name for it in twins for name in it.nodes), sum(it.copies for it in twins)
    return CompiledOnce(nodes, count * how.blocks_in_a_piece, attempt.seconds, parts) if twins else None


def _repeated_blocks(variant: Variant) -> tuple[tuple[str, ...], int] | None:
    layout = layout_of(variant.flow)
    names = [node.name for node in layout.nodes_in_runs()]
    if not names or len(names) < MOSTLY_BLOCKS * len(layout.order):
        return None
    return variant.model.user_names(names), sum(run.count for run in layout.runs)
