"""What a repeated block costs to build, and which part of it: a few blocks are built with and without each part.

Only for builders that time no tactics. On the others, a probe's time varies by more than a part of a block costs.
"""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from buildprof.graph.partition.subgraphs import Subgraph, with_bridges
from buildprof.graph.scratch import TransformError
from buildprof.graph.shapes.tensor_table import Tensor
from buildprof.graph.shared_blocks.block_cuts import cut_at_blocks
from buildprof.graph.structure.block_parts import BlockPart, parts_of_a_block
from buildprof.graph.variant import Variant
from buildprof.schema.shapes import is_dynamic, pinned_profiles
from buildprof.schema.trials import TrialResult
from buildprof.util.units import counted

from .probes import OutOfTime, ProbeRunner, in_parallel

_LEAST_NOISE = 0.08  # of a build's time
_LEAST_SIGNAL_SECONDS = 1.5
_LEAST_LIMIT_SECONDS = 24.0
_FIRST_COUNTS = (1, 2, 4)
_FEWEST = 8  # among fewer, what any build costs would hide a part's share


@dataclass(frozen=True)
class Saving:
    what: str
    seconds: float  # of the largest probe's
    nodes: tuple[str, ...]  # in every block


@dataclass
class BlockCosts:
    """It grows as probes end, so that it holds all that is known when time runs out."""

    nodes: tuple[str, ...]  # of all the blocks
    count: int
    nodes_in_a_block: int
    seconds: dict[int, float] = dataclasses.field(default_factory=dict)  # by the number of blocks that were built
    noise: float = 0.0  # of the largest probe's seconds
    rest: float | None = None  # what all else in the model adds
    parts: list[Saving] | None = None
    fixed_shapes: float = 0.0  # what they save of the largest probe's seconds

    @property
    def most(self) -> int:
        return max(self.seconds)

    @property
    def added(self) -> float:
        """By the largest probe's blocks after its first."""
        return self.seconds[self.most] - self.seconds[1]

    @property
    def is_clear(self) -> bool:
        return 1 in self.seconds and self.added > 2 * self.noise


def measure_blocks(variant: Variant, probe_runner: ProbeRunner) -> BlockCosts | None:
    """None if the model has no such blocks, or probes cannot show their cost."""
    try:
        probes = _BlockProbes(variant, probe_runner)
    except TransformError:
        return None
    try:
        probes.grow()
        if probes.costs.is_clear:
            probes.take_apart()
    except (OutOfTime, TransformError):
        pass
    return probes.costs if probes.costs.is_clear else None


class _BlockProbes:
    def __init__(self, variant: Variant, probe_runner: ProbeRunner) -> None:
        cuts = cut_at_blocks(variant.model, variant.profiles, 1, lambda: variant.table)
        self._variant, self._probe_runner = variant.reordered(cuts.flow, cuts.table), probe_runner
        self._blocks = blocks = cuts.longest_run
        if len(blocks) < 2:
            raise TransformError("it has no run of blocks that are all alike")
        self._longest = 0.0  # of the builds that ended, on the clock
        # Two builds on one core's threads take a quarter longer each, which is as much as a part may save.
        self._turns = threading.Semaphore(max(1, probe_runner.options.jobs // 2))
        nodes = self._names(self._first(len(blocks)))
        self.costs = BlockCosts(nodes, len(blocks), len(blocks[0]))

    def _names(self, positions: Sequence[int]) -> tuple[str, ...]:
        return self._variant.model.user_names(self._variant.flow.data_nodes[at].name for at in positions)

    def _first(self, count: int) -> list[int]:
        return [at for block in self._blocks[:count] for at in block]

    def grow(self) -> None:
        """Until the later blocks stand clear of what is paid once."""
        costs, counts = self.costs, [count for count in _FIRST_COUNTS if count <= self.costs.count]
        while counts:
            timed = in_parallel(self._with_blocks, counts, self._probe_runner.options.jobs)
            if not all(timed):
                return
            enough = max(_LEAST_SIGNAL_SECONDS, 2 * costs.seconds[1])
            too_long = 2 * costs.seconds[costs.most] > max(self._probe_runner.options.budget, 4 * _LEAST_SIGNAL_SECONDS)
            is_done = (costs.added >= enough and costs.most >= _FEWEST) or too_long or costs.most == costs.count
            counts = [] if is_done else [min(2 * costs.most, costs.count)]

    def _with_blocks(self, count: int) -> bool:
        costs = self.costs
        if times := self._built(counted(count, "block"), self._variant.subgraph(self._first(count))):
            costs.seconds[count] = min(times)
            if count == costs.most:
                costs.noise = max((max(times) - min(times)) / 2, _LEAST_NOISE * min(times))
        return bool(times)

    def take_apart(self) -> None:
        """What a person can act on most easily comes first, in case time runs out."""
        parts = parts_of_a_block(self._variant.flow, self._blocks[1])
        found: list[Saving | None] = []
        questions = [self._rest, self._pinned]
        questions += [lambda part=part: found.append(self._without(part)) for part in parts]
        in_parallel(lambda ask: ask(), questions, self._probe_runner.options.jobs)
        self.costs.parts = sorted(filter(None, found), key=lambda it: -it.seconds) if all(found) else None

    def _rest(self) -> None:
        later = {at for block in self._blocks[1:] for at in block}
        positions = [at for at in range(len(self._variant.flow)) if at not in later]
        if times := self._built("one block and the rest of the model", self._variant.subgraph(positions)):
            self.costs.rest = max(0.0, min(times) - self.costs.seconds[1])

    def _pinned(self) -> None:
        if not is_dynamic(self._variant.profiles):
            return
        part = self._variant.subgraph(self._first(self.costs.most))
        if is_dynamic(part.profiles):
            pinned = Subgraph(part.model, pinned_profiles(part.profiles))
            self.costs.fixed_shapes = self._saved("with fixed shapes", pinned) or 0.0

    def _without(self, part: BlockPart) -> Saving | None:
        gone = [block[place] for block in self._blocks[: self.costs.most] for place in sorted(part.places)]
        kept = set(self._first(self.costs.most)).difference(gone)
        rest = with_bridges(self._variant.subgraph(kept), self._bridges_over(gone))
        saved = self._saved(f"without {part.what}", rest)
        nodes = self._names([block[place] for block in self._blocks for place in sorted(part.places)])
        return None if saved is None else Saving(part.what, saved, nodes)

    def _bridges_over(self, gone: Sequence[int]) -> dict[str, str]:
        """For what these nodes write, the last tensor of its shape to enter them. A graph in shreds builds slowly."""
        flow, tensors, inside = self._variant.flow, self._variant.table.tensors, set(gone)
        entering, bridges = dict[Tensor, str](), dict[str, str]()
        for at in gone:
            outer = (name for name in flow.reads[at] if name in flow.position and flow.position[name] not in inside)
            entering.update((tensors[name], name) for name in outer if name in tensors)
            bridges |= {it: entering[tensors[it]] for it in flow.data_nodes[at].output if tensors.get(it) in entering}
        return bridges

    def _saved(self, how: str, part: Subgraph) -> float | None:
        """By a change to the largest probe. One that makes it far slower is not waited for, and saves nothing."""
        most = self.costs.most
        whole, label = self.costs.seconds[most], f"{counted(most, 'block')} {how}"
        results = self._trials(label, part, 2 * self._longest, again_below=whole)
        known = (it for it in results if it.built or (it.status == "timeout" and it.least_seconds >= whole))
        return max((whole - it.least_seconds for it in known), default=None)

    def _built(self, label: str, part: Subgraph) -> list[float]:
        """The times of its builds. None at all if one fails, or outlasts its limit."""
        results = self._trials(label, part)
        return [it.least_seconds for it in results] if all(it.built for it in results) else []

    def _trials(
        self, label: str, part: Subgraph, limit: float = math.inf, again_below: float = math.inf
    ) -> list[TrialResult]:
        """Two, since the first may pay for kernels that a whole build compiles only once."""
        probe_runner, piece = self._probe_runner, self._variant.written(part, name=f"probe-{hash(label):x}-")
        limit = min(limit, max(probe_runner.options.budget, _LEAST_LIMIT_SECONDS))
        try:
            with self._turns:
                results = [probe_runner.run(f"probe: {label}", piece, limit)]
                if results[0].built and results[0].least_seconds < again_below:
                    results.append(probe_runner.run(f"probe: {label}", piece, limit, repeat=True))
        finally:
            self._variant.discard(piece)
        self._longest = max([self._longest, *(it.seconds for it in results if it.built)])
        return results
