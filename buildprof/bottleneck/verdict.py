"""What the probes found, in the user's names and in plain words."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from buildprof.graph.ops import listed_ops, op_counts
from buildprof.graph.structure.recurrences import Recurrence
from buildprof.graph.variant import Variant
from buildprof.schema.findings import Bottleneck, Cost, Finding, GrowthPoint, OpCost, Suspect
from buildprof.schema.trials import NOISE, TrialResult
from buildprof.util.units import Basis, counted, figure, format_seconds, listed

from . import thresholds
from .located import Culprit, Located
from .pytorch_advice import advice_for
from .scaling import Growth

_MOST_MODULES = 8
_EXPORT_A_LOOP = (
    "Put it in a function under torch.jit.script (or use torch.while_loop), so that it is exported as one Loop."
)


def explain(located: Located, before: Bottleneck, plain: TrialResult) -> Bottleneck:
    """`before` is what the log of `plain` alone said; it stands if the probes say nothing."""
    failed = plain.status in ("failed", "crashed")
    trial, unfinished = before.trial, "" if located.finished else " Time ran out, so this may not be the narrowest."
    if culprits := located.culprits:
        nodes = tuple(dict.fromkeys(name for culprit in culprits for name in culprit.nodes))
        # What the whole build has taken beyond all that its healthy parts can, a lone culprit has.
        healthy = thresholds.HIGHEST_IN_THE_MODEL * (located.seconds - culprits[0].seconds)
        least = plain.least_seconds / NOISE - healthy if len(culprits) == 1 and located.finished else 0.0
        on_an_idle_host = plain.least_seconds / plain.seconds if plain.host_was_loaded else 1.0
        suspects = tuple(_suspect(culprit, least, on_an_idle_host) for culprit in culprits)
        if failed:
            words = f"Built alone, {_where(culprits[0])} fail in the same way.{unfinished}"
            return Bottleneck("region", nodes, explanation=words, trial=trial, regions=suspects)
        pairs = list(zip(culprits, suspects, strict=True))
        costs = tuple(Cost(_where(one), it.nodes, it.seconds, it.basis, it.low, it.high) for one, it in pairs)
        words = " ".join(itertools.starmap(_sentence, pairs[:3])) + unfinished
        return Bottleneck("region", nodes, None, _ops(pairs), words, trial, suspects, costs=costs)
    if failed or not (located.finished and located.conclusive and located.healthy):
        return before
    return _spread(located, before, plain)


def explain_by_recurrences(
    variant: Variant, recurrences: Sequence[Recurrence], seconds: float, plain: TrialResult
) -> Bottleneck:
    """The model differs from its rolled form, which built in `seconds`, only in these loops."""
    nodes = tuple(name for it in recurrences for name in it.nodes)
    saved, steps = round(max(0.0, plain.seconds - seconds), 2), max(it.steps for it in recurrences)
    basis: Basis = "measured" if plain.built else "lower_bound"
    regions = (Suspect(nodes, _modules(nodes), saved, basis, "", (), steps),)
    costs = (Cost(_loops(variant, recurrences), nodes, saved, basis),)
    words = (
        f"The time comes from {_loops(variant, recurrences)}. "
        f"With one step compiled for them all, the model builds in {format_seconds(seconds)}."
    )
    return Bottleneck("region", nodes, explanation=words, trial=plain.number, regions=regions, costs=costs)


def recurrence_finding(variant: Variant, recurrences: Sequence[Recurrence]) -> Finding:
    """What the graph alone shows, with no probe."""
    return Finding("unrolled_loop", f"The model has {_loops(variant, recurrences)}. {_EXPORT_A_LOOP}", "note")


def _loops(variant: Variant, recurrences: Sequence[Recurrence]) -> str:
    by_steps = Counter(it.steps for it in recurrences)
    loops = listed([f"{counted(count, 'loop')} of {steps:,} steps" for steps, count in by_steps.items()])
    positions = [at for it in recurrences for at in it.positions]
    return f"{loops} that the export unrolled: {describe_nodes(variant, positions)}"


def findings_of(located: Located, *, failed: bool) -> Iterator[Finding]:
    for culprit in located.culprits:
        if failed:
            advice = advice_for(culprit, failed=True)
            yield Finding("failing_region", f"The failure comes from {_where(culprit)}. {advice}")
            continue
        yield Finding("slow_region", f"The slow part is {_where(culprit)}. {advice_for(culprit)}", "note")
        if culprit.unrolled_steps and culprit.variant.recurrences:
            yield recurrence_finding(culprit.variant, culprit.variant.recurrences)
        elif culprit.unrolled_steps:
            message = f"This is a loop of {culprit.unrolled_steps} steps that the export unrolled. {_EXPORT_A_LOOP}"
            yield Finding("unrolled_loop", message, "note")
    if not located.finished:
        yield Finding("locating_unfinished", "Probing ran out of time. With --locate it goes on until the deadline.")
    elif not located.culprits and not located.conclusive:
        message = "Many probes failed, or were compiled in another way than the whole model, so they prove nothing."
        yield Finding("probes_inconclusive", message)


def _op_counts(variant: Variant, positions: Sequence[int]) -> Counter[str]:
    return op_counts(variant.flow.data_nodes[at] for at in positions)


def _modules(names: Sequence[str], most: int = _MOST_MODULES) -> tuple[str, ...]:
    """The module paths that PyTorch puts in front of node names, or their common start if there are many."""
    paths = list(dict.fromkeys(path for name in names if (path := name.rpartition("/")[0])))
    if len(paths) > most:
        levels = zip(*(path.split("/") for path in paths), strict=False)
        paths = ["/".join(same[0] for same in itertools.takewhile(lambda it: len(set(it)) == 1, levels))]
    return tuple(filter(None, paths))


def common_module(names: Sequence[str]) -> str:
    return "".join(_modules(names, 1))


def describe_blocks(nodes: Sequence[str], count: int) -> str:
    return f"{count} repeated blocks{in_module(nodes)}"


def in_module(nodes: Sequence[str]) -> str:
    module = common_module(nodes)
    return f" in {module}" if module else ""


def describe_nodes(variant: Variant, positions: Sequence[int]) -> str:
    first, last = variant.name_at(min(positions)), variant.name_at(max(positions))
    if len(positions) == 1:
        return f"the node '{first}' ({variant.flow.data_nodes[positions[0]].op_type})"
    ops = listed_ops(_op_counts(variant, positions).most_common())
    modules = _modules([variant.name_at(at) for at in positions], 2)
    place = f"in {' and '.join(modules)}" if modules else f"from '{first}' to '{last}'"
    return f"{counted(len(positions), 'node')} {place} ({ops})"


def _where(culprit: Culprit) -> str:
    nodes = describe_nodes(culprit.variant, culprit.positions)
    return f"{nodes}, inside '{culprit.inside}'" if culprit.inside else nodes


def _sentence(culprit: Culprit, it: Suspect) -> str:
    growth = f", growing {it.growth}" if it.growth else ""
    return f"Probes blame {_where(culprit)}: {figure(it.seconds, it.basis, it.low, it.high)} to build{growth}."


def _curve(growth: Growth | None, unit: int) -> tuple[GrowthPoint, ...]:
    points = growth.points if growth and len(growth.points) > 1 else ()
    return tuple(
        GrowthPoint(it.count * unit, round(it.seconds, 3), "lower_bound" if it.at_least else "measured")
        for it in points
    )


def _suspect(culprit: Culprit, least: float, on_an_idle_host: float) -> Suspect:
    """A steep curve is not extended: the longest probe is all that is known."""
    growth, seconds, basis = culprit.growth, culprit.seconds, culprit.basis
    steep = str(growth) if growth and growth.power > thresholds.NEARLY_LINEAR else ""
    low = high = None
    if basis == "estimated" and growth and steep:
        seconds, basis = max(least, *(on_an_idle_host * point.seconds for point in growth.points)), "lower_bound"
    elif basis == "estimated":
        low = round(thresholds.LOWEST_IN_THE_MODEL * on_an_idle_host * seconds / culprit.copies, 2)
        high = round(thresholds.HIGHEST_IN_THE_MODEL * seconds, 2)
    nodes, curve = culprit.nodes, _curve(growth, culprit.unit)
    return Suspect(nodes, _modules(nodes), round(seconds, 2), basis, steep, curve, culprit.unrolled_steps, low, high)


def _ops(culprits: Sequence[tuple[Culprit, Suspect]]) -> tuple[OpCost, ...]:
    """A probe times its nodes together, so only a culprit of one op type says what that op costs."""
    counts = ((_op_counts(culprit.variant, culprit.positions), it) for culprit, it in culprits)
    return tuple(
        OpCost(*ops.popitem(), it.seconds, it.basis) for ops, it in counts if len(ops) == 1 and it.basis != "estimated"
    )


def _spread(located: Located, before: Bottleneck, plain: TrialResult) -> Bottleneck:
    words = ["Probes found no part that costs out of proportion."]
    if located.in_fp32:
        words.append("They were built in FP32, so they would miss a part that is slow only in 16 bits.")
    if thresholds.HIGHEST_IN_THE_MODEL * located.seconds < plain.seconds:
        whole = figure(plain.seconds, "measured" if plain.built else "lower_bound")
        words.append(f"Its parts build far faster alone than the whole does, in {whole}, and probes cannot tell why.")
    elif before.verdict != "none":
        words.append("The time comes from the size of the model.")
    return replace(
        before, verdict="none" if before.verdict == "none" else "spread", explanation=" ".join(words), ops=()
    )
