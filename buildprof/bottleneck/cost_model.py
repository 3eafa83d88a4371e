"""What each subgraph of a model costs to build. Identical ones are probed once, and long runs are extrapolated."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from buildprof.graph.structure.fingerprints import LEAD_IN
from buildprof.util.units import Basis

from . import thresholds
from .probes import Prober, ProbeTime, in_parallel
from .scaling import Growth, Point
from .subgraphs import BLOCK, SubgraphNodes

NODES_IN_A_PROBE = 96  # nodes in one probe of an irregular stretch
_FIRST_PROBE = 6  # nodes
_SHORT_LIMIT_UNITS = 5


@dataclass(frozen=True)
class ProbedCost:
    """Of some identical subgraphs together."""

    subgraphs: tuple[SubgraphNodes, ...]
    growth: Growth
    unit: int  # nodes in one of the things that `growth` counts
    context_nodes: tuple[int, ...] = ()  # nodes that were built with it
    collector: int | None = None  # the wide Concat among them

    @cached_property
    def positions(self) -> list[int]:
        return [at for subgraph in self.subgraphs for at in subgraph.positions]

    @property
    def longest(self) -> SubgraphNodes:
        return max(self.subgraphs, key=lambda subgraph: len(subgraph.positions))

    @property
    def period(self) -> int:
        return self.subgraphs[0].period

    @property
    def count(self) -> int:
        return sum(map(self._count_in, self.subgraphs))

    def _count_in(self, subgraph: SubgraphNodes) -> int:
        return max(1, int(len(subgraph.positions) / self.unit + 0.5))

    @property
    def basis(self) -> Basis:
        return self.growth.basis(self.count)

    @property
    def seconds(self) -> float:
        if self.growth.power > 2:  # only an unbroken chain grows so steeply, so its parts add up
            return sum(self.growth.seconds(self._count_in(subgraph)) for subgraph in self.subgraphs)
        return self.growth.seconds(self.count)


class CostModel:
    def __init__(self, prober: Prober, budget: float) -> None:
        self._prober, self._structure = prober, prober.structure
        unit = prober.calibration.unit
        self._noise, self._short = unit / 6, _SHORT_LIMIT_UNITS * unit
        # No limit depends on how long the whole build would take.
        self.longest_limit = max(self._short, thresholds.SHARE_OF_BUDGET_THAT_MATTERS * budget)
        self.costs: list[ProbedCost] = []  # grows as probes end

    def run(self) -> None:
        identical: dict[object, list[SubgraphNodes]] = defaultdict(list)
        small = []
        for subgraph in self._prober.subgraphs:
            if subgraph.period:
                step = subgraph.steps(0, 1)[: subgraph.period]
                kinds = sorted(self._structure.fingerprint([at], wired=False) for at in step)
                identical[tuple(kinds)].append(subgraph)
            elif len(subgraph.positions) > 2 * NODES_IN_A_PROBE:
                identical[subgraph].append(subgraph)  # it may be slow only as a whole
            else:
                small += self._cut_for_probes(subgraph.positions)
        # The small and the odd first: they are quick, and likelier to be guilty.
        work = [*identical.values(), *([one] for one in small)]
        work.sort(key=lambda group: sum(len(one.positions) for one in group))
        in_parallel(self._cost, work, self._prober.jobs)

    def look_closer(self, cost: ProbedCost) -> None:
        """Probe all of a long run that looked healthy from its start, if its steps are not all identical."""
        if cost.unit == cost.period and all(map(self.is_uniform, cost.subgraphs)):
            return
        if len(cost.growth.points) > 1 and cost.basis != "measured":
            self.costs.remove(cost)
            small = [[one] for subgraph in cost.subgraphs for one in self._cut_for_probes(subgraph.positions)]
            in_parallel(self._cost, small, self._prober.jobs)

    def is_uniform(self, subgraph: SubgraphNodes) -> bool:
        steps = (subgraph.steps(step, step + 1)[: subgraph.period] for step in range(1, subgraph.count))
        return len({self._structure.fingerprint(step, wired=False) for step in steps}) <= 1

    @staticmethod
    def _cut_for_probes(positions: Sequence[int]) -> list[SubgraphNodes]:
        size = math.ceil(len(positions) / math.ceil(len(positions) / NODES_IN_A_PROBE))
        return [SubgraphNodes(tuple(positions[at : at + size])) for at in range(0, len(positions), size)]

    def limit(self, positions: Sequence[int]) -> float:
        blatant = max(self._short, thresholds.BLATANT * self._prober.healthy(positions))
        return max(min(blatant, self.longest_limit), self._prober.threshold(positions))

    def weigh(
        self, positions: Sequence[int], limit: float | None = None, in_doubt: Callable[[ProbeTime], bool] | None = None
    ) -> ProbedCost | None:
        timing = self._prober.measure(positions, self.limit(positions) if limit is None else limit, in_doubt)
        if timing is None:
            return None
        growth = Growth((Point(1, timing.seconds, timing.at_least),), self._noise)
        return ProbedCost((SubgraphNodes(tuple(positions)),), growth, len(positions))

    def _cost(self, subgraphs: Sequence[SubgraphNodes]) -> None:
        longest = max(subgraphs, key=lambda subgraph: len(subgraph.positions))
        if longest.period or len(longest.positions) > 2 * NODES_IN_A_PROBE:
            lead_in, its_seconds = self._lead_in(longest)
            collector = self._structure.collector(longest.steps(1, 2)) if longest.period else None
            context_nodes = lead_in if collector is None else (*lead_in, collector)
            if growth := self._growth(longest, context_nodes, its_seconds):
                self.costs.append(ProbedCost(tuple(subgraphs), growth, longest.period or 1, context_nodes, collector))
        elif cost := self.weigh(
            longest.positions, in_doubt=lambda it: self._is_a_slow_block(longest.positions, it.seconds)
        ):
            self.costs.append(cost)

    def _is_a_slow_block(self, positions: Sequence[int], seconds: float) -> bool:
        """Whole blocks are seldom guilty, and are most of the model, so it always takes two builds to blame them."""
        return len(positions) >= BLOCK and seconds >= self._prober.threshold(positions)

    def _lead_in(self, subgraph: SubgraphNodes) -> tuple[tuple[int, ...], float]:
        """The nodes just before a chain, and their time. A chain may be slow only when fused with what feeds it."""
        order = self._structure.order
        start = order.index(subgraph.positions[0])
        nodes = tuple(order[max(0, start - LEAD_IN) : start]) if subgraph.period < BLOCK else ()
        if not nodes or self._prober.is_slow(nodes) or not (timing := self._prober.measure(nodes, 0.001)):
            return (), 0.0
        return nodes, timing.seconds

    def _growth(self, subgraph: SubgraphNodes, context_nodes: tuple[int, ...], its_seconds: float) -> Growth | None:
        """Build ever more of the run's steps, until the times are large enough to show a slope."""
        points: list[Point] = []
        first = math.ceil(_FIRST_PROBE / subgraph.period) if subgraph.period else NODES_IN_A_PROBE // 2
        count: int | None = min(subgraph.count, first)

        def point_of(count: int, timing: ProbeTime) -> Point:
            return Point(count, max(0.0, timing.seconds - its_seconds), timing.at_least)

        def in_doubt(count: int, timing: ProbeTime) -> bool:
            return self._could_be_noise(point_of(count, timing), points, subgraph)

        while count:
            nodes = subgraph.steps(0, count)
            limit = self.limit(nodes) + its_seconds
            if (timing := self._prober.measure(nodes + context_nodes, limit, partial(in_doubt, count))) is None:
                break
            points = sorted([*points, point_of(count, timing)])
            count = self._next_count(points, subgraph)
        return Growth(tuple(points), self._noise, not subgraph.period or self.is_uniform(subgraph)) if points else None

    def _could_be_noise(self, point: Point, earlier: list[Point], subgraph: SubgraphNodes) -> bool:
        """A steep last point is carried far by extrapolation, so one hiccup of the machine could convict a run."""
        if subgraph.period >= BLOCK and self._is_a_slow_block(subgraph.steps(0, point.count), point.seconds):
            return not any(it.at_least for it in earlier)
        points = sorted([*earlier, point])
        steep = Growth(tuple(points), self._noise).power >= thresholds.STEEP
        blatant = point.seconds >= thresholds.BLATANT * self._prober.healthy(subgraph.steps(0, point.count))
        is_beyond_doubt = blatant or point.at_least or point.seconds > self._short
        return steep and not is_beyond_doubt and self._next_count(points, subgraph) is None

    def _next_count(self, points: list[Point], subgraph: SubgraphNodes) -> int | None:
        timed = [point for point in points if not point.at_least]
        ceiling = min((point.count for point in points if point.at_least), default=None)
        if not timed:
            return (ceiling or 0) // 3 or (1 if ceiling == 2 else None)
        top = timed[-1]
        # Below a count that timed out, each further guess may cost a whole limit, so less is enough.
        enough = min(self.longest_limit, self.limit(subgraph.steps(0, top.count))) / (3 if ceiling is None else 5)
        if top.seconds < enough and top.count < subgraph.count:
            if ceiling is None:
                return min(subgraph.count, top.count * (3 if top.seconds < 2 * self._noise else 2))
            if ceiling - top.count > max(1, top.count // 8):
                return (top.count + ceiling) // 2
        # The slope needs a second point that stands clear of the noise.
        below = timed[-2] if len(timed) > 1 else Point(0, 0.0)
        if below.seconds < 1.5 * self._noise < top.seconds / 3 and top.count - below.count > max(1, top.count // 8):
            return (below.count + top.count + 1) // 2
        return None
