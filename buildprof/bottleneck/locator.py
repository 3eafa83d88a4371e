"""From the costs of a model's parts to the culprits, or to the finding that there are none."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Sequence
from functools import partial

from buildprof.graph.scratch import TransformError
from buildprof.graph.structure.fingerprints import STEPS_OF_A_LOOP

from . import thresholds
from .bisection import first_true, guilty_in
from .cost_model import NODES_IN_A_PROBE, CostModel, ProbedCost
from .located import Culprit, Located
from .probes import OutOfTime, Prober, in_parallel
from .subgraphs import BLOCK, SubgraphNodes

_PARTS_OF_A_BLOCK = 4
_FEWEST_STEPS_TO_CLEAR = 4
_NARROWING_OVER_FINDING = 2  # in seconds of probes; finding counts as one whole build at least


class Locator:
    def __init__(self, prober: Prober, whole_seconds: float) -> None:
        """`whole_seconds` is what the whole build took, or was stopped at."""
        self._prober, self._structure, self._whole_seconds = prober, prober.structure, whole_seconds
        self._cost_model = CostModel(prober, whole_seconds)
        self._matters = max(
            thresholds.LEAST_UNITS * prober.calibration.unit, thresholds.SHARE_OF_BUDGET_THAT_MATTERS * whole_seconds
        )
        self._found = Located(prober.variant, prober.calibration.fixed)

    def run(self) -> Located:
        found = self._found
        try:
            self._cost_model.run()
            suspects = self._suspects()
            if not suspects:
                in_parallel(self._cost_model.look_closer, list(self._cost_model.costs), jobs=1)
                suspects = self._suspects()
            is_narrowed = self._narrow_all(self._accuse(suspects))
            if not found.culprits:
                self._look_inside_a_block()
            if not found.culprits and found.seconds < thresholds.UNEXPLAINED * self._whole_seconds:
                self._look_across_subgraphs()
            found.finished = is_narrowed
        except OutOfTime:
            if not found.culprits:
                self._accuse([cost for cost in self._cost_model.costs if self._is_suspect(cost)])
        found.culprits.sort(key=lambda culprit: -culprit.seconds)
        found.conclusive = self._prober.inconclusive <= thresholds.MOST_INCONCLUSIVE * len(self._cost_model.costs)
        return found

    def _rate(self, cost: ProbedCost) -> float:
        return cost.seconds / self._structure.size(cost.positions)

    def _suspects(self) -> list[ProbedCost]:
        cost_model, reference = self._cost_model, self._prober.calibration.rate
        ordinary = [cost for cost in cost_model.costs if not self._is_suspect(cost)]
        rates = [rate for cost in ordinary for rate in [self._rate(cost)] * len(cost.positions)]  # one for each node
        self._prober.rate = max(reference, statistics.median(rates or [0]))
        # A lower bound has to be high enough to convict, by the model's own rate too.
        for cost in [it for it in cost_model.costs if it.basis == "lower_bound"]:
            limit = max(self._matters, self._prober.threshold(cost.positions))
            if cost.seconds < limit and (weighed := cost_model.weigh(cost.positions, limit)):
                cost_model.costs[cost_model.costs.index(cost)] = weighed
        suspects = [cost for cost in cost_model.costs if self._is_suspect(cost)]
        return suspects if sum(cost.seconds for cost in suspects) >= self._matters else []

    def _is_suspect(self, cost: ProbedCost) -> bool:
        if cost.seconds < thresholds.LEAST_UNITS * self._prober.calibration.unit:
            return False
        excess = self._rate(cost) / self._prober.rate
        if excess >= thresholds.BLATANT or cost.growth.exponential:
            return True
        half_of_all, whole = sum(it.seconds for it in self._cost_model.costs) / 2, self._whole_seconds
        if self._unrolled_steps(cost) and thresholds.LOOP_UNDERESTIMATE * cost.seconds >= min(half_of_all, whole):
            return True
        # What is most of the model cannot be out of proportion to it merely for being dear.
        share = len(cost.positions) / len(self._structure.order)
        steep = cost.growth.power >= thresholds.STEEP and share <= thresholds.NEARLY_ALL_NODES
        dear = cost.seconds >= max(half_of_all, whole)
        if steep and dear and cost.period < BLOCK and excess >= thresholds.EXCESS_IF_STEEP:
            return True
        stands_out = share <= thresholds.MINOR_SHARE_OF_NODES or cost.collector is not None or steep
        return excess >= thresholds.OUT_OF_PROPORTION and stands_out

    def _unrolled_steps(self, cost: ProbedCost) -> int:
        run = cost.subgraphs[0]
        is_loop = cost.period and run.count >= STEPS_OF_A_LOOP and self._cost_model.is_uniform(run)
        if not (is_loop and self._structure.is_next_step(run.steps(1, 2), run.steps(2, 3))):
            return 0
        return self._structure.steps_around(run.positions[len(run.positions) // 2]) or run.count

    def _accuse(self, suspects: list[ProbedCost]) -> list[tuple[ProbedCost, Culprit]]:
        self._found.healthy = [cost for cost in self._cost_model.costs if cost not in suspects]
        collectors = {cost.collector for cost in suspects}  # blamed with the steps that feed them, not twice
        suspects = [cost for cost in suspects if cost.period or collectors.isdisjoint(cost.positions)]
        accused = [(cost, self._culprit(cost)) for cost in suspects]
        self._found.culprits = [culprit for _, culprit in accused]
        return accused

    def _culprit(self, cost: ProbedCost) -> Culprit:
        positions = cost.positions + ([] if cost.collector is None else [cost.collector])
        steps = self._unrolled_steps(cost)
        return Culprit(
            self._prober.variant,
            positions,
            cost.seconds,
            cost.basis,
            cost.growth,
            cost.unit,
            steps,
            context_nodes=cost.context_nodes,
            copies=len(cost.subgraphs),
        )

    def _narrow_all(self, accused: list[tuple[ProbedCost, Culprit]]) -> bool:
        """Whether each was finished. Where a cost grows gradually there is no edge to find, and cures are waiting."""
        prober = self._prober
        if accused and not prober.probe_runner.options.always_locate:
            prober.seconds_allowed = prober.seconds + _NARROWING_OVER_FINDING * max(prober.seconds, self._whole_seconds)

        def finishes(pair: tuple[ProbedCost, Culprit]) -> bool:
            with contextlib.suppress(OutOfTime):
                self._narrow(*pair)
                return True
            return False

        return all(in_parallel(finishes, accused, prober.jobs))

    def _narrow(self, cost: ProbedCost, culprit: Culprit) -> None:
        run = cost.longest
        if cost.period >= BLOCK and self._prober.is_slow(run.steps(0, 1)[: cost.period]):
            self._blame_in_every_block(cost, run.steps(0, 1)[: cost.period], culprit)
        elif cost.period and not self._cost_model.is_uniform(run):
            self._drop_healthy_tail(run, cost, culprit)
        elif not cost.period and (cost.unit > 1 or len(run.positions) == 1):
            self._narrow_to(run.positions, culprit.positions)
            culprit.growth = None
        elif not cost.period and self._prober.is_slow(head := run.steps(0, cost.growth.points[-1].count)):
            self._narrow_long_stretch(run, head, culprit)
        if len(culprit.positions) == 1:
            self._enter_bodies(culprit)

    def _narrow_to(self, nodes: Sequence[int], found: list[int]) -> None:
        guilty_in(nodes, self._prober.is_slow, self._prober.jobs, self._structure.kinds, found)
        # Either end of a wide Split and Concat can be slow by itself, but they are one pattern.
        found.extend(at for at in nodes if at not in found and self._structure.widely_joined(at, found))

    def _narrow_long_stretch(self, run: SubgraphNodes, head: Sequence[int], culprit: Culprit) -> None:
        """If only the start of an irregular stretch is slow, the growth seen there was no law."""
        if not self._prober.is_slow(run.positions[-len(head) :]):
            wider = run.positions[: 2 * len(head)]  # the culprit may reach past the last probe's end
            self._narrow_to(wider if self._prober.is_slow(wider) else head, culprit.positions)
            weighed = self._cost_model.weigh(culprit.positions, self._cost_model.longest_limit)
            culprit.growth = None
            if weighed:
                culprit.seconds, culprit.basis = weighed.seconds, weighed.basis

    def _drop_healthy_tail(self, run: SubgraphNodes, cost: ProbedCost, culprit: Culprit) -> None:
        """Steps that differ in their shapes may stop being slow further on."""
        slow = [it.count for it in cost.growth.points if it.seconds >= self._prober.threshold(run.steps(0, it.count))]
        # Wider than the least that is slow, since cheap and dear steps may alternate.
        width = max(_FEWEST_STEPS_TO_CLEAR, 2 * slow[0]) if slow else run.count
        if width >= run.count or self._prober.is_slow(run.steps(run.count - width, run.count)):
            return
        starts = run.count - width
        healthy = first_true(lambda at: not self._prober.is_slow(run.steps(at, at + width)), starts, jobs=1)
        culprit.positions[:] = run.steps(0, healthy - 1 + width)
        culprit.seconds = cost.growth.seconds(healthy - 1 + width)

    def _blame_in_every_block(self, cost: ProbedCost, nodes: Sequence[int], culprit: Culprit) -> None:
        guilty: list[int] = []
        self._narrow_to(nodes, guilty)
        pattern = [self._structure.kinds[at] for at in guilty]
        kinds = [self._structure.kinds[at] for at in cost.positions]
        starts = [at for at in range(len(kinds)) if kinds[at : at + len(pattern)] == pattern]
        copies = (at for start in starts for at in cost.positions[start : start + len(pattern)])
        culprit.positions[:] = {*guilty, *copies}
        culprit.growth, culprit.unrolled_steps = None, 0

    def _look_inside_a_block(self) -> None:
        cost = self._found.blocks
        if not cost or self._prober.needs_context_nodes:  # those cost far more than a part of a block, and hide it
            return
        run = cost.longest
        starts = set(self._prober.variant.planner.block_starts)
        first = next((at for at in range(run.period) if run.positions[at] in starts), 0)
        block = run.positions[first : first + run.period]
        size = math.ceil(len(block) / _PARTS_OF_A_BLOCK)
        parts = [block[at : at + size] for at in range(0, len(block), size)]
        weigh_twice = partial(self._cost_model.weigh, in_doubt=lambda timing: not timing.at_least)
        weighed = in_parallel(weigh_twice, parts, self._prober.jobs)
        costs = sorted(filter(None, weighed), key=lambda it: -it.seconds)
        if len(costs) < 2 or (seconds := costs[0].seconds * cost.count) < self._matters:
            return
        # Here the block's other parts are the standard.
        self._prober.rate = max(self._prober.calibration.rate, statistics.median(map(self._rate, costs[1:])))
        if costs[0].seconds > sum(it.seconds for it in costs[1:]) and self._prober.is_slow(costs[0].positions):
            culprit = Culprit(self._prober.variant, list(cost.positions), seconds, "estimated", copies=cost.count)
            self._found.healthy.remove(cost)
            self._found.culprits.append(culprit)
            self._blame_in_every_block(cost, costs[0].positions, culprit)

    def _look_across_subgraphs(self) -> None:
        """The parts do not add up to the whole, so the cause may lie in how they meet."""
        order, size = self._structure.order, NODES_IN_A_PROBE // 2
        runs = [set(subgraph.positions) for subgraph in self._prober.subgraphs if subgraph.period]
        while size < len(order) and self._prober.threshold(order[:size]) <= self._whole_seconds:
            every = (order[at : at + size] for at in range(0, len(order) - size // 2, size // 2))
            windows = [it for it in every if not any({it[0], it[-1]} <= run for run in runs)]
            verdicts = in_parallel(self._prober.is_slow, windows, self._prober.jobs)
            if slow := list(dict.fromkeys(at for it, bad in zip(windows, verdicts, strict=True) if bad for at in it)):
                weighed = self._cost_model.weigh(slow, max(self._matters, self._prober.threshold(slow)))
                if weighed and weighed.seconds >= self._matters:
                    self._found.culprits.append(Culprit(self._prober.variant, slow, weighed.seconds, weighed.basis))
                    self._narrow_to(list(slow), slow)
                    # A chain that is slow where it meets its neighbour would be so wherever it was shortened to.
                    for chain in (it for it in self._prober.subgraphs if 0 < it.period < BLOCK):
                        if len(set(chain.positions).intersection(slow)) >= 3 * chain.period:
                            slow[:] = sorted({*slow, *chain.positions})
                    return
            size *= 3

    def _enter_bodies(self, culprit: Culprit) -> None:
        variant, outer = culprit.variant, self._prober
        inner: list[Culprit] = []
        for body in variant.bodies(culprit.positions[0]):
            with contextlib.suppress(TransformError):
                prober = Prober(outer.probe_runner, body, outer.calibration, compiler_bound=outer.compiler_bound)
                inner += Locator(prober, self._whole_seconds).run().culprits
        if inner:
            for each in inner:
                each.inside = variant.name_at(culprit.positions[0])
            self._found.culprits.remove(culprit)
            self._found.culprits.extend(inner)
