"""Models that may run for ever on made-up inputs, or grow beyond bounds when their functions are expanded."""

from __future__ import annotations

import graphlib

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, numpy_helper

from ..model import Model
from ..shapes.propagation import known_tensor
from ..walk import all_nodes, bodies_of

_MOST_TRIPS = 1_000_000
_ASSUMED_TRIPS = 200  # where the count is computed, such as from a sequence's length


def expanded_size(proto: ModelProto) -> int:
    """Nodes, once each call has become its function's body, as in TensorRT. Raises graphlib.CycleError on recursion."""
    calls = {(it.domain, it.name): [(node.domain, node.op_type) for node in all_nodes(it)] for it in proto.functions}
    sizes: dict[tuple[str, str], int] = {}
    # A function named for the standard op that it wraps calls that op, not itself.
    calls = {name: [it for it in called if it != name or name[0]] for name, called in calls.items()}
    for name in graphlib.TopologicalSorter(calls).static_order():
        sizes[name] = sum(map(sizes.__getitem__, calls[name])) if name in calls else 1
    return sum(sizes.get((node.domain, node.op_type), 1) for node in all_nodes(proto.graph))


def may_never_end(model: Model) -> bool:
    """Whether a Loop ends only when its data says so, or Loops make millions of trips."""

    def trips(body: GraphProto | FunctionProto) -> int:
        return max((own(node) * trips(inner) for node in body.node for inner in bodies_of(node)), default=1)

    def own(node: NodeProto) -> int:
        if node.op_type != "Loop":
            return 1
        if not node.input or not node.input[0]:
            return _MOST_TRIPS
        count = model.constants.get(node.input[0])
        value = known_tensor(count).value if count else None
        return int(numpy_helper.to_array(value).max(initial=1)) if value else _ASSUMED_TRIPS

    return max([trips(model.proto.graph), *map(trips, model.proto.functions)]) >= _MOST_TRIPS
