"""From the layers that a log timed to the user's nodes and op types."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from buildprof.buildlog.names import UNNAMED_LAYER
from buildprof.graph.model import Model
from buildprof.schema.findings import Bottleneck, Cost, OpCost
from buildprof.schema.timeline import TACTIC_WORK, WORK_NAMES, LayerTime, Timeline
from buildprof.schema.trials import TrialResult
from buildprof.util.units import Basis, counted, figure, format_seconds, listed, shortened

from . import thresholds
from .layer_nodes import with_model_nodes

OpTypes = Mapping[str, str]  # by node
Origins = Mapping[str, tuple[str, ...]]  # the user's nodes behind each node
_SEPARATORS = re.compile(r"[\s,()\[\]{}'\"|]+|\.\.\.")
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_WEIGHT_CARRIERS = ("Constant", "Identity")
_LONGEST_NAME = 120


def nodes_named_in(text: str, names: Container[str]) -> list[str]:
    """Node names in a layer name such as `PWN(a, b) + c`, or in an error message."""
    whole = [part for part in text.split(" + ") if part in names]  # these may hold spaces
    words = (word if word in names else word.rstrip(":.") for word in _SEPARATORS.split(text))
    # A bare number in TensorRT's text is an index or an error code, even if some node is called so.
    return list(dict.fromkeys([*whole, *(word for word in words if word in names and not word.isdigit())]))


def read_from_log(result: TrialResult, model: Model, *, fits: bool) -> Bottleneck:
    """What the trial's own log can say, with no further builds."""
    layers = with_model_nodes(result.timeline.layers, model)
    op_types = {name: node.op_type for name, node in model.nodes.items()}
    return blame(replace(result, timeline=replace(result.timeline, layers=layers)), op_types, model.origins, fits=fits)


def blame(result: TrialResult, op_types: OpTypes, origins: Origins, *, fits: bool) -> Bottleneck:
    """The verdict on a build whose layers know their nodes."""
    timeline = result.timeline
    tactic_seconds = sum(timeline.work.get(kind, 0.0) for kind in TACTIC_WORK)
    traced = sum(layer.seconds for layer in timeline.layers if _charged_nodes(layer, op_types))
    found = Bottleneck(
        ops=_by_op_type(timeline.layers, op_types),
        trial=result.number,
        mapped_share=round(min(1.0, traced / tactic_seconds), 3) if tactic_seconds else None,
        node_seconds=_by_user_node(timeline.layers, op_types, origins),
        costs=_by_work(result),
    )
    main = timeline.main_work
    where = f"{timeline.share(main):.0%} of the time went into {WORK_NAMES[main]}"
    if fits:
        return replace(found, verdict="none", explanation=f"The build needed no cure; {where}.")
    if traced and _the_log_says_enough(timeline):
        tactics = f"{timeline.share(*TACTIC_WORK):.0%} into timing tactics of all kinds"
        # A ForeignNode that has not ended is known only by its two ends, and those are not to blame.
        timed = [it for it in timeline.layers if it.finished or it.work != "compiler"]
        explanation = f"{where}, and {tactics}. {_about_the_slowest(timed, op_types, origins)}"
        if len(timed) < len(timeline.layers):
            explanation += " A ForeignNode was still being compiled, and may cost more."
        slowest = (node for it in _slowest(timed) for node in _charged_nodes(it, op_types) or it.nodes)
        return replace(found, verdict="layers", nodes=_user_names(slowest, origins), explanation=explanation)
    silent = ", and the log times no op inside one" if main == "compiler" else ""
    tuned = _user_names(timeline.tuned, origins)
    inside = f" Inside them, the builder tried tactics for {listed(tuned)}." if tuned and silent else ""
    return replace(found, explanation=f"{where}{silent}.{inside}{recompiled(timeline)}")


def slowest_and_its_like(layers: Sequence[LayerTime], op_types: OpTypes) -> list[LayerTime]:
    """The first layer of a kind may pay for kernels that the others reuse; without it, the next would."""

    def kind(layer: LayerTime) -> object:
        ops = sorted(op_types.get(node, "") for node in _charged_nodes(layer, op_types))
        return (layer.work, ops) if ops else layer.name

    of_the_slowest = kind(layers[0])
    return [layer for layer in layers if kind(layer) == of_the_slowest]


def _about_the_slowest(layers: Sequence[LayerTime], op_types: OpTypes, origins: Origins) -> str:
    slowest, *others = slowest_and_its_like(layers, op_types)
    nodes = _user_names(_charged_nodes(slowest, op_types), origins)
    is_unnamed = UNNAMED_LAYER.search(slowest.name) and slowest.work != "reformat"
    name = " + ".join(nodes) if nodes and is_unnamed else slowest.name
    text = f"The slowest layer was {shortened(name, _LONGEST_NAME)} ({figure(*_time_of([slowest]))})."
    if not others:
        return text
    more = f"{counted(len(others), 'more layer')} of the same ops took {figure(*_time_of(others))}"
    return f"{text} {more}; such layers may share kernels, so change them together."


def _time_of(layers: Sequence[LayerTime]) -> tuple[float, Basis]:
    basis: Basis = "measured" if all(layer.finished for layer in layers) else "lower_bound"
    return round(sum(layer.seconds for layer in layers), 3), basis


def _user_names(nodes: Iterable[str], origins: Origins) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for node in nodes for name in origins.get(node, ())))


def _the_log_says_enough(timeline: Timeline) -> bool:
    """Mostly tactics; or many of them, among ForeignNodes that are each too small to hide anything."""
    tactics, total = timeline.share(*TACTIC_WORK), sum(timeline.work.values())
    largest = max((layer.seconds for layer in timeline.layers if layer.work == "compiler"), default=0.0)
    whole = max(total, timeline.forecast.at_least if timeline.forecast else 0.0)
    all_small = largest <= thresholds.SMALL_FOREIGN_NODE * whole
    return tactics >= thresholds.MOSTLY_TACTICS or (tactics >= thresholds.MANY_TACTICS and all_small)


def _slowest(layers: Sequence[LayerTime]) -> Iterator[LayerTime]:
    wanted = thresholds.SHARE_TO_NAME * sum(layer.seconds for layer in layers if layer.nodes)
    for layer in (layer for layer in layers if layer.nodes):
        yield layer
        if (wanted := wanted - layer.seconds) <= 0:
            return


def _by_user_node(layers: Sequence[LayerTime], op_types: OpTypes, origins: Origins) -> dict[str, float]:
    """Only those that were timed alone. A node that stands for several of the user's goes by the first."""
    seconds: dict[str, float] = defaultdict(float)
    for layer in layers:
        if len(nodes := _charged_nodes(layer, op_types)) == 1 and origins.get(nodes[0]):
            seconds[origins[nodes[0]][0]] += layer.seconds
    return {name: round(spent, 3) for name, spent in sorted(seconds.items(), key=lambda it: -it[1]) if spent >= 0.001}


def _by_work(result: TrialResult) -> tuple[Cost, ...]:
    timeline = result.timeline
    basis: Basis = "lower_bound" if result.cut_short else "measured"
    return tuple(
        Cost(WORK_NAMES[kind], (), round(seconds, 2), basis)
        for kind, seconds in sorted(timeline.work.items(), key=lambda it: -it[1])
        if timeline.share(kind) >= thresholds.LEAST_SHARE_LISTED
    )


def recompiled(timeline: Timeline) -> str:
    layer = next((layer for layer in timeline.layers if layer.work == "compiler"), None)
    if layer and len(layer.precisions) > 1:
        each = ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in layer.precisions.items())
        return f" The slowest ForeignNode was compiled once per precision: {each}."
    if layer and layer.blocks > 1 and layer.finished:
        return f" The slowest ForeignNode was compiled {layer.blocks} times, and only one result is kept."
    return ""


def _charged_nodes(layer: LayerTime, op_types: OpTypes) -> Sequence[str]:
    """The nodes that a layer's time is for."""
    if layer.work == "compiler":  # the log does not time its members, and sharing its time out would be invention
        return ()
    # What is fused into a convolution does not add to the tactics that are tried.
    main = [name for name in layer.nodes if op_types.get(name) in _PRODUCTS] if layer.work == "convolution" else []
    return main or [name for name in layer.nodes if op_types.get(name) not in _WEIGHT_CARRIERS] or layer.nodes


def _by_op_type(layers: Sequence[LayerTime], op_types: OpTypes) -> tuple[OpCost, ...]:
    """A fused layer is timed as one, so its ops are listed together."""
    rows: dict[str, list[LayerTime]] = defaultdict(list)
    members: dict[str, set[str]] = defaultdict(set)
    for layer in layers:
        nodes = _charged_nodes(layer, op_types)
        unmapped = {"compiler": "ForeignNode", "reformat": "(reformat)"}.get(layer.work, "(unnamed layer)")
        kinds = sorted({op_types.get(node, unmapped) for node in nodes} or {unmapped})
        rows[label := " + ".join(kinds)].append(layer)
        members[label].update(nodes if len(kinds) == 1 and nodes else [layer.name])
    ops = (OpCost(label, len(members[label]), *_time_of(own)) for label, own in rows.items())
    return tuple(sorted((op for op in ops if op.seconds), key=lambda op: -op.seconds))
