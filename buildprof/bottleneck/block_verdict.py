"""What the probes of a block found, as figures with their ranges, and in a few lines that a person can act on."""

from __future__ import annotations

import dataclasses
import itertools
import math

from msgspec.structs import replace

from buildprof.schema.findings import Blocks, Bottleneck, Cost, GrowthPoint, Suspect
from buildprof.schema.trials import NOISE, TrialResult
from buildprof.util.units import figure, format_seconds

from . import thresholds
from .block_costs import BlockCosts, Saving
from .free_evidence import CompiledOnce
from .verdict import describe_blocks


def explain_blocks(found: BlockCosts, once: CompiledOnce | None, plain: TrialResult, before: Bottleneck) -> Bottleneck:
    """`plain` is the build of the whole model, and `before` what was known of it."""
    if found.rest is None and once and plain.built:  # that build holds all the rest, and a block
        found = dataclasses.replace(found, rest=max(0.0, once.seconds - found.seconds[1]))
    low, seconds, high = _all_blocks(found, plain)
    count, each = found.count, seconds / found.count

    def cost(what: str, nodes: tuple[str, ...], share: float, noise: float = 0.0) -> Cost:
        lowest, highest = low * max(0.0, share - noise), high * min(1.0, share + noise)
        return Cost(what, nodes, round(seconds * share, 2), "estimated", round(lowest, 2), round(highest, 2))

    took = figure(seconds, "estimated", low, high)
    blocks = describe_blocks(found.nodes, count)
    if high < thresholds.SHARE_THAT_EXPLAINS * plain.least_seconds and before.verdict in ("spread", "unknown"):
        cleared = f"Its {blocks} take {format_seconds(high)} at most, and probes did not find where the rest goes."
        return Bottleneck(explanation=cleared, trial=before.trial)
    words = [f"The time goes into its {blocks}: {took} in all."]
    whole = found.seconds[found.most]
    costs, noise = [cost(f"{count} repeated blocks", found.nodes, 1)], found.noise / whole
    if part := dearest_part(found):
        share = min(1.0, part.seconds / whole)
        others = tuple(itertools.filterfalse(frozenset(part.nodes).__contains__, found.nodes))
        costs = [cost(part.what, part.nodes, share, noise), cost("the rest of the blocks", others, 1 - share, noise)]
        words.append(f"In a block, {part.what} {_percent(share, noise)} of that.")
    elif found.parts is None:
        words.append("Probes could not time its parts.")
    else:
        words.append("Probes cannot tell that any part of a block costs most.")
    if found.fixed_shapes - found.noise >= thresholds.LEAST_SHARE_OF_A_SETTING * whole:
        costs.append(cost("dynamic shapes", (), found.fixed_shapes / whole, noise))
        words.append(f"Having dynamic shapes {_percent(found.fixed_shapes / whole, noise)}.")
    least = likely = most = None  # of the whole build, unless it was measured, or the rest of the model was not
    if not plain.built and found.rest is not None:
        least, likely, most = (round(max(_seen(plain), it + _paid_once(found)), 1) for it in (low, seconds, high))
    if likely:
        words.append(f"The whole build would take {figure(likely, 'estimated', least, most)}.")
    curve = tuple(
        GrowthPoint(blocks * found.nodes_in_a_block, round(it, 3), "measured")
        for blocks, it in sorted(found.seconds.items())
    )
    explained = replace(
        before,
        blocks=Blocks(count, round(each, 3), "estimated", round(low / count, 3), round(high / count, 3)),
        costs=tuple(sorted(costs, key=lambda it: -it.seconds)),
    )
    if before.verdict == "region":
        return replace(explained, explanation=" ".join([before.explanation, *words[:2]])) if part else explained
    return replace(
        explained,
        verdict="none" if before.verdict == "none" else "spread",
        explanation=" ".join(words),
        ops=(),
        regions=(Suspect((), (), round(seconds, 2), "estimated", "", curve, 0, round(low, 2), round(high, 2)),),
        low=least,
        estimated_seconds=likely,
        high=most,
    )


def dearest_part(found: BlockCosts) -> Saving | None:
    """Only one that stands clear of the next, so that another run would not name another."""
    if not found.parts:
        return None
    first, second = found.parts[0], max((it.seconds for it in found.parts[1:]), default=0.0)
    least = max(second + found.noise, thresholds.LEAST_SHARE_OF_A_BLOCK * found.seconds[found.most])
    return first if first.seconds - found.noise >= least else None


def _percent(share: float, noise: float) -> str:
    return f"costs {100 * max(0.0, share - noise):.0f} to {min(1.0, share + noise):.0%}"


def _seen(plain: TrialResult) -> float:
    return thresholds.LEAST_OF_THE_TIME_SEEN * plain.least_seconds


def _paid_once(found: BlockCosts) -> float:
    fixed = max(0.0, found.seconds[1] - found.added / (found.most - 1))
    return fixed + (found.rest or 0.0)


def _all_blocks(found: BlockCosts, plain: TrialResult) -> tuple[float, float, float]:
    """The least, the likeliest and the most that they take together."""
    once, scale = _paid_once(found), found.count / (found.most - 1)
    least = max(0.0, _seen(plain) - 1.5 * once)  # what is paid once is known to within half
    if plain.built and found.rest is not None and plain.seconds > 2 * once:
        seconds = plain.seconds - once
        return least, seconds, NOISE * plain.seconds - once / 2
    low = thresholds.LOWEST_OF_ALL_BLOCKS * (found.added - found.noise) * scale
    growth = (found.count / found.most) ** (thresholds.STEEPEST_IN_BLOCKS - 1)
    high = thresholds.HIGHEST_OF_ALL_BLOCKS * (found.added + found.noise) * scale * growth
    if found.rest is not None:  # then nothing else can explain the time that the build has taken
        low, high = max(low, least), max(high, 2 * (plain.seconds - once))
    return low, math.sqrt(low * high), high
