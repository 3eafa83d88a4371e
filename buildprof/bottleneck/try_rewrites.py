"""Trying exact rewrites on located culprits. One is kept only if it is right, and a probe shows it faster."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from buildprof.graph.rewrites.apply import rewritten
from buildprof.graph.rewrites.catalogue import REWRITES
from buildprof.graph.scratch import TransformError
from buildprof.graph.variant import Variant

from . import thresholds
from .located import Culprit
from .probes import OutOfTime, ProbeRunner


@dataclass(frozen=True)
class Cure:
    source: Variant
    variant: Variant


def cure(probe_runner: ProbeRunner, culprits: Sequence[Culprit], variants: Sequence[Variant]) -> Cure | None:
    """The first of `variants` in which most culprits could be rewritten.

    Folding shows a rewrite its constants, but merging common subexpressions can break up a loop's steps,
    so the simplified and the original model each get their chance.
    """
    # Loops first: rolling one also does away with the wide Concat that stacks its results.
    culprits = sorted(culprits, key=lambda culprit: not culprit.unrolled_steps)
    if culprits[0].unrolled_steps:
        variants = sorted(variants, key=lambda it: -len(it.positions_of(culprits[0].nodes)))
    best, most_cured = None, 0
    with contextlib.suppress(OutOfTime):
        for source in variants:
            variant, cured = source, 0
            for culprit in culprits:
                if not cured or culprit.survives_in(variant):  # or else an earlier rewrite took it along
                    others = [name for other in culprits if other is not culprit for name in other.nodes]
                    faster = _faster(probe_runner, culprit, others, variant)
                    if faster is None:
                        continue
                    variant = faster
                cured += 1
                if cured > most_cured:
                    best, most_cured = Cure(source, variant), cured
            if most_cured == len(culprits):
                break
    return best


def _faster(probe_runner: ProbeRunner, culprit: Culprit, others: Sequence[str], variant: Variant) -> Variant | None:
    report = probe_runner.reporter.report
    # What is still slower than the budget is no use, however slow the culprit was.
    limit = min(culprit.seconds / thresholds.LEAST_SPEED_UP, probe_runner.options.slow_seconds)
    for name, rewrite in REWRITES.items():
        try:
            attempt = rewritten(variant, name, culprit.nodes) if rewrite.cures_culprits else None
            if attempt is None:
                continue
            piece = attempt.probe(others, convert=probe_runner.settings.fp16)
            if probe_runner.run(f"probe: {rewrite.did}", piece, limit).built:
                attempt.verify()
                return attempt.variant
            report("rewrite_no_faster", f"A rewrite did not build faster, and was left: {rewrite.did}.", "note")
        except TransformError as reason:
            report("rewrite_set_aside", f"A rewrite ({rewrite.did}) was set aside: {reason}.", "note")
    return None
