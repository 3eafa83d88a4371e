"""The nodes of a model that are behind each of a build's layers."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from buildprof.buildlog.names import nodes_of_layers
from buildprof.graph.model import Model
from buildprof.graph.walk import reads, writes
from buildprof.schema.timeline import LayerTime


def with_model_nodes(layers: Sequence[LayerTime], model: Model) -> tuple[LayerTime, ...]:
    """The layers with their nodes in `model`: as the parser's lines gave them, or else going by the model's names."""
    named = nodes_of_layers([layer.name for layer in layers], _owners(model))
    return tuple(
        replace(layer, nodes=tuple(name for name in layer.nodes if name in model.nodes) or named[layer.name])
        for layer in layers
    )


def _owners(model: Model) -> dict[str, str]:
    nodes = model.nodes.values()
    # A weight or an input goes by its first reader.
    owners = {name: node.name for node in reversed(nodes) for name in reads(node)}
    owners.update((name, node.name) for node in nodes if node.op_type != "Constant" for name in writes(node))
    owners.update((name, name) for name in model.nodes)
    return owners


def with_foreign_members(layers: Sequence[LayerTime], model: Model) -> tuple[LayerTime, ...]:
    """A ForeignNode is named after its ends. Where the log lists no members, they are taken to be the nodes that lead
    to its last one, back to its first or to another layer."""
    order = {name: index for index, name in enumerate(model.nodes)}
    writer = {name: node.name for name, node in model.index.writers.items()}
    taken = {name for layer in layers if layer.work != "reformat" for name in layer.nodes}
    foreign = [layer for layer in layers if layer.work == "compiler"]
    owners = _owners(model)

    def members(layer: LayerTime) -> tuple[str, ...]:
        ends = layer.name.removeprefix("{ForeignNode[").removesuffix("]}").split("...")
        first, last = (nodes_of_layers([end], owners)[end] for end in (ends[0], ends[-1]))
        if len(layer.nodes) > len(first) + len(last) or len(ends) == 1:
            return layer.nodes
        if not last and len(foreign) == 1:
            last = tuple(writer[output.name] for output in model.proto.graph.output if output.name in writer)
        # The only ForeignNode has all that no other layer has, wherever its first weight happens to be read.
        earliest = min(map(order.__getitem__, first), default=0) if len(foreign) > 1 else 0
        found = {*layer.nodes, *last}
        queue = list(found)
        while queue:
            for name in filter(None, map(writer.get, reads(model.nodes[queue.pop()]))):
                if name not in found and order[name] >= earliest and name not in taken:
                    found.add(name)
                    queue.append(name)
        return tuple(sorted((name for name in found if model.nodes[name].op_type != "Constant"), key=order.__getitem__))

    return tuple(replace(layer, nodes=members(layer)) if layer.work == "compiler" else layer for layer in layers)
