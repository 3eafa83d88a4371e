"""From the layers that a log timed to the user's nodes and op types."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container

from buildprof.graph.model import Model
from buildprof.graph.walk import writes
from buildprof.records.findings import Basis, Bottleneck, OpCost
from buildprof.records.timeline import TACTIC_WORK, WORK_NAMES, LayerTime
from buildprof.records.trials import TrialResult
from buildprof.records.units import format_seconds

_SEPARATORS = re.compile(r"[\s,()\[\]{}'\"|]+|\.\.\.")
_REFORMATTED = re.compile(r"Optimizer Reformat\((?:<in> -> )?(.*?)(?: -> <out>)?\)$")
_SHARE_TO_NAME = 0.8  # the slowest nodes that together took this much of the tactic time


def nodes_named_in(text: str, names: Container[str]) -> list[str]:
    """Node names in a layer name such as `PWN(a, b) + c`, or in an error message."""
    whole = [part for part in text.split(" + ") if part in names]  # these may hold spaces
    words = (word if word in names else word.rstrip(":.") for word in _SEPARATORS.split(text))
    # A bare number in TensorRT's text is an index or an error code, even if some node is called so.
    return list(dict.fromkeys([*whole, *(word for word in words if word in names and not word.isdigit())]))


def read_from_log(result: TrialResult, model: Model, *, fits: bool) -> Bottleneck:
    """What the trial's own log can say, with no further builds."""
    timeline = result.timeline
    ops, by_node = _costs(timeline.layers, model)
    main = timeline.main_work
    where = f"{timeline.share(main):.0%} of the time went into {WORK_NAMES[main]}"
    if fits:
        return Bottleneck("none", ops=ops, explanation=f"The build fits the budget; {where}.", trial=result.number)
    if timeline.share(*TACTIC_WORK) >= 0.5 and by_node:
        slowest, total = [], sum(by_node.values())
        for name in sorted(by_node, key=lambda name: -by_node[name]):
            slowest.append(name)
            if sum(map(by_node.__getitem__, slowest)) >= _SHARE_TO_NAME * total:
                break
        layer = timeline.layers[0]
        explanation = (
            f"{timeline.share(*TACTIC_WORK):.0%} of the time went into timing tactics, most of it {WORK_NAMES[main]}. "
            f"The slowest layer was {layer.name[:200]} ({format_seconds(layer.seconds)})."
        )
        return Bottleneck("layers", model.user_names(slowest), None, ops, explanation, result.number)
    silent = ", and the log names no op inside one" if main == "compiler" else ""
    return Bottleneck("unknown", ops=ops, explanation=f"{where}{silent}.", trial=result.number)


def _costs(layers: tuple[LayerTime, ...], model: Model) -> tuple[tuple[OpCost, ...], dict[str, float]]:
    writer = {name: node.name for node in model.nodes.values() for name in writes(node)}
    by_node: dict[str, float] = defaultdict(float)
    by_type: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    bases: dict[str, Basis] = {}
    for layer in layers:
        if tensor := _REFORMATTED.match(layer.name):
            nodes = [writer[tensor[1]]] if tensor[1] in writer else []
        else:
            # A ForeignNode's name gives only its ends, and sharing its time out would be invention.
            nodes = [] if layer.work == "compiler" else nodes_named_in(layer.name, model.nodes)
        for node in nodes:
            by_node[node] += layer.seconds / len(nodes)
        unmapped = {"compiler": "ForeignNode", "reformat": "(reformat)"}.get(layer.work, "(unnamed layer)")
        for member in nodes or [layer.name]:
            op_type = model.nodes[member].op_type if nodes else unmapped
            by_type[op_type][member] += layer.seconds / max(1, len(nodes))
            if len(nodes) > 1:  # a fused layer's time is shared evenly
                bases[op_type] = "estimated"
            elif not layer.finished:
                bases.setdefault(op_type, "lower_bound")
    ops = [
        OpCost(op_type, len(members), round(sum(members.values()), 3), bases.get(op_type, "measured"))
        for op_type, members in by_type.items()
    ]
    return tuple(sorted((op for op in ops if op.seconds), key=lambda op: -op.seconds)), by_node
