"""Explaining a build: from its log, and with probes where the log is silent."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from buildprof.buildlog.findings.remedies import what_ran_out
from buildprof.graph.model import Model
from buildprof.graph.scratch import TransformError
from buildprof.graph.variant import Variant
from buildprof.schema.findings import Bottleneck
from buildprof.schema.options import Options
from buildprof.schema.settings import Settings
from buildprof.schema.timeline import TACTIC_WORK
from buildprof.schema.trials import TrialResult
from buildprof.transforms.base import Transforms
from buildprof.util.child_process import killed_from_outside
from buildprof.util.units import format_seconds

from . import thresholds
from .block_costs import BlockCosts
from .block_verdict import explain_blocks
from .failures import guilty_nodes
from .free_evidence import CompiledOnce, explain_by_elimination, explain_by_one_block
from .from_log import read_from_log
from .layer_nodes import with_model_nodes
from .locate_failure import locate_failure
from .located import Culprit, Located
from .locator import Locator
from .probes import OutOfTime, Prober, ProbeRunner
from .sources import sources_of
from .verdict import explain, explain_by_recurrences


@dataclass(frozen=True)
class Diagnosis:
    """Of one build of the whole model, which may still be running."""

    variant: Variant
    settings: Settings
    result: TrialResult
    budget: float
    probed: bool = False
    located: Located | None = None
    cure: Transforms | None = None  # the model with its culprits rewritten; empty if no rewrite made them faster
    blocks_compiled_once: CompiledOnce | None = None
    blocks_probed: bool = False
    block_costs: BlockCosts | None = None
    seconds_with_loops_rolled: float | None = None
    repeated_blocks: tuple[tuple[str, ...], int] | None = None  # their nodes and number, if they are most of the model
    users_model: Model | None = None  # simplifiers drop what the exporter noted on its nodes

    @property
    def broke(self) -> bool:
        return self.result.status in ("failed", "crashed") and not self.was_killed

    @property
    def was_killed(self) -> bool:
        return self.result.status == "crashed" and killed_from_outside(self.result.error)

    @cached_property
    def proved(self) -> Located | None:
        """What the probes found, without culprits that do not explain this build."""
        located, least = self.located, thresholds.SHARE_THAT_EXPLAINS * self.result.least_seconds
        if not located or not located.culprits or self.broke or self.cure:
            return located
        layers = [it for it in with_model_nodes(self.result.timeline.layers, self.variant.model) if it.finished]
        timed = [(self.variant.model.user_names(it.nodes), it.seconds) for it in layers if it.work in TACTIC_WORK]

        def is_cleared_by_the_log(nodes: set[str]) -> bool:
            own = [(names, seconds) for names, seconds in timed if not nodes.isdisjoint(names)]
            covered = nodes.intersection(name for names, _ in own for name in names)
            return 2 * len(covered) > len(nodes) and sum(seconds for _, seconds in own) < least

        culprits = [it for it in located.culprits if not is_cleared_by_the_log(set(it.nodes))]
        explains = sum(it.seconds_at_most for it in culprits) >= least
        return dataclasses.replace(located, culprits=culprits if explains else [])

    @property
    def culprits(self) -> list[Culprit]:
        return self.proved.culprits if self.proved else []

    @property
    def is_narrowed_down(self) -> bool:
        """To blame nearly all of a model is to say little."""
        blamed = sum(len(it.positions) for it in self.culprits)
        return 0 < blamed <= thresholds.NEARLY_ALL_NODES * len(self.variant.flow)

    @property
    def blamed(self) -> list[Culprit]:
        """The culprits, also where rolling a loop showed them and no probe had to."""
        if self.culprits or not self.bottleneck.regions or not self.bottleneck.regions[0].unrolled_steps:
            return self.culprits
        found, longest = self.bottleneck.regions[0], max(self.variant.recurrences, key=lambda it: len(it.positions))
        return [Culprit(self.variant, list(longest.positions), found.seconds, found.basis)]

    @cached_property
    def bottleneck(self) -> Bottleneck:
        found = self._verdict()
        top = next((it.nodes for it in found.costs if it.nodes), ())
        are_whole_blocks = not found.nodes and found.blocks is not None and found.costs[0].what.endswith(" blocks")
        sources = sources_of(self.users_model or self.variant.model, found.nodes or top, as_a_whole=are_whole_blocks)
        return replace(found, sources=sources)

    def _verdict(self) -> Bottleneck:
        by_the_log = self._from_the_log()
        found = explain(self.proved, by_the_log, self.result) if self.proved else by_the_log
        rolled = self.seconds_with_loops_rolled
        if rolled is not None and rolled < self.result.seconds and found.verdict in ("unknown", "spread"):
            return explain_by_recurrences(self.variant, self.variant.recurrences, rolled, self.result)
        if self.block_costs:
            if self.culprits and not self.is_narrowed_down:
                found = by_the_log
            return explain_blocks(self.block_costs, self.blocks_compiled_once, self.result, found)
        if self.broke or self.was_killed or self.result.status == "out_of_memory":
            return found
        is_open = found.verdict in ("unknown", "spread") or (found.verdict == "layers" and self.result.cut_short)
        # Where one block is slow, only pieces can show that it is not the rest of the model.
        if is_open and (once := self.blocks_compiled_once) and (once.blocks or self.is_explained_by_its_blocks):
            return explain_by_one_block(once, self.result, found)
        if found.verdict == "spread" and self.repeated_blocks and self.result.timeline.main_work == "compiler":
            return explain_by_elimination(*self.repeated_blocks, self.result, found)
        return found

    @property
    def is_explained_by_its_blocks(self) -> bool:
        once, result = self.blocks_compiled_once, self.result
        return once is not None and once.seconds <= self.budget and not self.broke and result.status != "out_of_memory"

    def _from_the_log(self) -> Bottleneck:
        result, model = self.result, self.variant.model
        if self.was_killed:
            return Bottleneck(explanation="The builder was killed from outside.", trial=result.number)
        if result.status == "failed":
            nodes = tuple(user for name in guilty_nodes(result, model) for user in model.user_names([name]) or [name])
            words = "The builder's error names the nodes at fault." if nodes else "The builder's error names no node."
            return Bottleneck("region" if nodes else "unknown", nodes, explanation=words, trial=result.number)
        if result.status == "out_of_memory":
            words = f"The build ran out of {what_ran_out(result)} after {format_seconds(result.seconds)}."
            return replace(read_from_log(result, model, fits=False), verdict="unknown", explanation=words)
        return read_from_log(result, model, fits=result.built and result.seconds <= self.budget)

    def why_not_probe(self, *, always: bool) -> str | None:
        verdict = self.bottleneck.verdict
        if self.was_killed:
            return "the builder was killed from outside"
        if verdict == "region" or not self.result.parsed:
            return "the builder's error says enough"
        if self.result.status == "out_of_memory":
            return "probes measure time, and it was memory that ran out"
        if verdict == "layers" and not always:
            return "the log itself timed the slow layers"
        return "the build was not slow" if verdict == "none" and not always else None

    def probe_settings(self, options: Options) -> Settings:
        if options.traits.times_tactics and not self.broke and not self.settings.layer_precisions:
            # In 16 bits, tuning matrix products adds half a minute to any probe, and drowns what it is to measure.
            return replace(self.settings, fp16=False, bf16=False)
        return self.settings


def locate(diagnosis: Diagnosis, probe_runner: ProbeRunner) -> Located | None:
    variant, result = diagnosis.variant, diagnosis.result
    compiler_bound = any(layer.work == "compiler" for layer in result.timeline.layers)
    try:
        _ = variant.structure  # before calibrating, which needs a quiet machine
        prober = Prober(probe_runner, variant, probe_runner.calibrate(variant), compiler_bound=compiler_bound)
        if diagnosis.broke:
            located = locate_failure(prober, result)
        else:
            located = Locator(prober, min(result.seconds, diagnosis.budget)).run()
    except OutOfTime:
        located = Located(variant)
    except TransformError as reason:
        probe_runner.reporter.report("cannot_probe", f"The model could not be probed: {reason}.")
        return None
    located.in_fp32 = probe_runner.settings != diagnosis.settings
    return located
