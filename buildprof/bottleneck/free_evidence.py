"""What repeated blocks cost, going by the user's build and a cure's own builds. It takes no probe."""

from __future__ import annotations

from dataclasses import dataclass

from msgspec.structs import replace

from buildprof.schema.findings import Blocks, Bottleneck, Cost
from buildprof.schema.timeline import TACTIC_WORK
from buildprof.schema.trials import TrialResult
from buildprof.util.units import Basis, figure, format_seconds, listed

from . import thresholds
from .from_log import recompiled
from .probes import opaque_seconds
from .verdict import describe_blocks, in_module


@dataclass(frozen=True)
class BuiltPart:
    nodes: tuple[str, ...]  # of all its copies
    copies: int
    result: TrialResult


@dataclass(frozen=True)
class CompiledOnce:
    """A build of the model in which one block was compiled for all."""

    nodes: tuple[str, ...]  # of all the blocks
    count: int
    seconds: float
    parts: tuple[BuiltPart, ...]  # one for each compile; a rolled model has no other than itself

    @property
    def blocks(self) -> list[BuiltPart]:
        return [it for it in self.parts if it.copies > 1]

    @property
    def rest(self) -> list[BuiltPart]:
        return [it for it in self.parts if it.copies == 1]

    @property
    def likely_least(self) -> float:
        """Of all the blocks in one engine. It serves only to rank them, and is too rough to print."""
        return thresholds.LEAST_OF_A_LONE_BLOCK * sum(it.copies * opaque_seconds(it.result) for it in self.blocks)


def explain_by_one_block(once: CompiledOnce, plain: TrialResult, before: Bottleneck) -> Bottleneck:
    """`plain` is the build of the whole model, and `before` what its log says."""
    if any(it.result.cached for it in once.parts):  # their times are not those of a compile
        reused = f" One of its {describe_blocks(once.nodes, once.count)} was compiled for them all, in an earlier run."
        return replace(before, explanation=before.explanation + reused)
    seconds, are_left = _of_all_blocks(once, plain), _has_blocks_left(plain)
    basis: Basis = "estimated" if plain.built else "lower_bound"
    blocks = Cost(f"{once.count} repeated blocks", once.nodes, round(seconds, 2), basis)
    others = [*_dear_parts(once, plain), *_timed_layers(plain, before)]
    rank = max(seconds, once.likely_least) if are_left else seconds
    costs = sorted([blocks, *others] if seconds > 0 else others, key=lambda it: -(rank if it is blocks else it.seconds))
    if costs and costs[0] is not blocks:
        lead = f"The time goes mostly into {costs[0].what}: {figure(costs[0].seconds, costs[0].basis)}."
        words = [before.explanation if before.verdict == "layers" else lead, _what_the_cure_shows(once)]
        return replace(before, explanation=" ".join(words), costs=tuple(costs))
    stopped = ", which was stopped before it had compiled them" if are_left else ""
    # A build that was stopped early has seen little but its stem, whose share of that time says nothing.
    whole = max(plain.seconds, rank + sum(it.seconds for it in others))
    others = [it for it in others if not are_left or it.seconds >= thresholds.SHARE_THAT_EXPLAINS * whole]
    took = f": {figure(seconds, basis)} of your build{stopped}" if seconds > 0 else ""
    words = [
        f"The time comes from the number of its repeated blocks{in_module(once.nodes)}{took}.",
        _what_the_cure_shows(once),
        *(f"Another cost is {it.what}: {figure(it.seconds, it.basis)}." for it in others),
    ]
    if any(it.seconds > seconds for it in others):
        words.append(f"Going by one block's time, all {once.count} would have cost more than that.")
    if are_left:
        words.append("--baseline lets your build end, and so measures them all.")
    return replace(
        before,
        verdict="spread",
        nodes=(),
        ops=before.ops if before.verdict == "layers" and others else (),
        explanation=" ".join(words) + recompiled(plain.timeline),
        blocks=Blocks(once.count, round(seconds / once.count, 3), basis) if seconds > 0 else None,
        costs=tuple(it for it in costs if it is blocks or it in others),
    )


def explain_by_elimination(nodes: tuple[str, ...], count: int, plain: TrialResult, before: Bottleneck) -> Bottleneck:
    """The blocks are nearly all that the ForeignNodes hold, and probes have cleared what else they do."""
    seconds = plain.timeline.work["compiler"]
    basis: Basis = "estimated" if plain.built else "lower_bound"
    words = (
        f"The time goes into the ForeignNodes that hold its {describe_blocks(nodes, count)}: {figure(seconds, basis)}. "
        f"{before.explanation}{recompiled(plain.timeline)}"
    )
    blocks = Cost(f"{count} repeated blocks", nodes, round(seconds, 2), basis)
    return replace(before, explanation=words, blocks=Blocks(count, round(seconds / count, 3), basis), costs=(blocks,))


def _has_blocks_left(plain: TrialResult) -> bool:
    """It was stopped in a ForeignNode, or before it had come to any."""
    compiled = [it.finished for it in plain.timeline.layers if it.work == "compiler"]
    return plain.cut_short and not (compiled and all(compiled))


def _of_all_blocks(once: CompiledOnce, plain: TrialResult) -> float:
    """What the log does not time of `plain`, less what the cure spent in that way on all but the blocks."""
    rest = sum(opaque_seconds(it.result) for it in once.rest)
    spent = opaque_seconds(plain) if plain.built else _on_an_idle_host(plain)
    # Each piece of the rest paid for a new process, so too much may be taken off; but no less is left than one block.
    one_block = max((_on_an_idle_host(it.result) for it in once.blocks), default=0.0)
    return max(spent - rest, one_block if _has_blocks_left(plain) else min(spent, one_block))


def _on_an_idle_host(result: TrialResult) -> float:
    share = result.least_seconds / result.seconds if result.seconds else 0.0
    return thresholds.LEAST_OF_THE_TIME_SEEN * share * opaque_seconds(result)


def _what_the_cure_shows(once: CompiledOnce) -> str:
    if not once.blocks:
        return f"With one block compiled for all {once.count}, the model builds in {format_seconds(once.seconds)}."
    blocks = listed([f"{format_seconds(it.result.seconds)} (one for {it.copies})" for it in once.blocks], 3)
    rest = sum(it.result.seconds for it in once.rest)
    of_the_rest = f"; the rest of the model took {format_seconds(rest)} in all" if rest > 0 else ""
    return f"Built alone, a block took {blocks}{of_the_rest}."


def _dear_parts(once: CompiledOnce, plain: TrialResult) -> list[Cost]:
    """A stem or head counts only if it stands clear of a block, which paid the same for a new process."""
    block = max((opaque_seconds(it.result) for it in once.blocks), default=0.0)
    least = max(thresholds.SHARE_THAT_EXPLAINS * plain.seconds, thresholds.CLEAR_OF_A_BLOCK * block)
    return [
        Cost(f"the nodes from '{it.nodes[0]}' to '{it.nodes[-1]}'", it.nodes, round(seconds, 2), "measured")
        for it in once.rest
        if it.nodes and (seconds := opaque_seconds(it.result)) >= least
    ]


def _timed_layers(plain: TrialResult, before: Bottleneck) -> list[Cost]:
    timeline = plain.timeline
    if timeline.share(*TACTIC_WORK) < thresholds.SHARE_THAT_EXPLAINS:
        return []
    nodes = before.nodes or tuple(before.node_seconds)[:3]
    seconds = round(plain.seconds - opaque_seconds(plain), 2)
    basis: Basis = "measured" if plain.built else "lower_bound"
    what = f"timing tactics, above all for {listed(nodes, 3)}" if nodes else "timing tactics"
    return [Cost(what, nodes, seconds, basis)]
