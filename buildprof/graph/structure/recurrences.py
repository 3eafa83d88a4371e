"""Finding the loops that an export unrolled, from the graph alone: alike steps that share weights and carry a state."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from onnx import TensorProto

from ..dataflow import SHAPE_READERS, Dataflow
from ..model import tensor_bytes
from ..ops import STRUCTURAL_TYPES, settings_of
from ..walk import bodies_of
from .branches import branch_by_branch
from .repeats import Repeat, find_repeats

FEWEST_STEPS = 8
_FEWEST_NODES = 32
_NEARLY_ALL = 0.9
_LARGEST_SETTING_BYTES = 64  # a larger float constant is a weight; smaller ones are scales and limits


@dataclass(frozen=True)
class Recurrence:
    nodes: tuple[str, ...]  # the user's names
    steps: int  # as in the source; an export often trims the first and the last
    alike_steps: tuple[tuple[int, ...], ...]  # the untrimmed ones, as positions of data nodes

    @property
    def positions(self) -> list[int]:
        return [at for step in self.alike_steps for at in step]


def find_recurrences(flow: Dataflow, positions: Sequence[int] | None = None) -> list[Recurrence]:
    """Among the data nodes at `positions`, or all of them. The largest comes first, and none overlap."""
    weights = weights_behind(flow)
    signatures: dict[int, Hashable] = {
        at: (flow.data_nodes[at].op_type, settings_of(flow.data_nodes[at]), tuple(map(weights.get, flow.reads[at])))
        for at in (range(len(flow)) if positions is None else sorted(positions))
    }
    # Exporters write step after step, but a tool that sorts the graph interleaves them.
    found = list(_recurrences_in(list(signatures), signatures, flow))
    if _nodes_saved(found) < _NEARLY_ALL * len(signatures):
        order = [at for at in branch_by_branch(flow) if at in signatures]
        found = max(found, list(_recurrences_in(order, signatures, flow)), key=_nodes_saved)
    return sorted(found, key=lambda it: -len(it.positions))


def _nodes_saved(recurrences: Sequence[Recurrence]) -> int:
    return sum((it.steps - 1) * len(it.alike_steps[0]) for it in recurrences)


def _recurrences_in(order: Sequence[int], signatures: dict[int, Hashable], flow: Dataflow) -> Iterator[Recurrence]:
    for repeat in find_repeats([signatures[at] for at in order]):
        period = repeat.period
        if repeat.count < FEWEST_STEPS:
            if period >= _FEWEST_NODES:  # a short loop may hold long ones
                for start in range(repeat.start, repeat.stop, period):
                    yield from _recurrences_in(order[start : min(start + period, repeat.stop)], signatures, flow)
            continue
        carried = carried_at_each_node(order[repeat.start : repeat.start + 3 * period], flow)[period : 2 * period]
        if repeat.stop - repeat.start < _FEWEST_NODES or not min(carried):
            continue
        first = repeat.start + carried.index(min(carried))
        if (repeat.stop - first) // period < FEWEST_STEPS:
            first = repeat.start
        steps = tuple(tuple(order[at : at + period]) for at in range(first, repeat.stop - period + 1, period))
        if not any(bodies_of(flow.data_nodes[at]) for at in steps[0]):
            nodes = flow.model.user_names(flow.data_nodes[at].name for step in steps for at in step)
            yield Recurrence(nodes, _steps_in_the_source(order, repeat, flow), steps)


def carried_at_each_node(order: Sequence[int], flow: Dataflow) -> list[int]:
    """How many tensors that these nodes write and read are alive just before each of them."""
    place = {at: index for index, at in enumerate(order)}
    last_read = {
        name: index for index, at in enumerate(order) for name in flow.reads[at] if flow.position.get(name) in place
    }
    changes = [0] * (len(order) + 1)
    for name, last in last_read.items():
        changes[place[flow.position[name]] + 1] += 1
        changes[last + 1] -= 1
    return list(itertools.accumulate(changes))


def _steps_in_the_source(order: Sequence[int], repeat: Repeat, flow: Dataflow) -> int:
    """How often the tensors that all steps share are read, since the trimmed steps read some of them too."""

    def uses(start: int, stop: int) -> Counter[tuple[str, str]]:
        return Counter(
            (flow.data_nodes[at].op_type, name) for at in order[max(0, start) : stop] for name in flow.reads[at]
        )

    start, period = repeat.start, repeat.period
    shared = uses(start, start + period) & uses(start + 2 * period, start + 3 * period)
    around = uses(start - period, repeat.stop + period)
    constants = flow.model.constants  # a small one, such as an axis, may be read all over the model
    own = [use for use in shared if use[1] in flow.data or (use[1] in constants and _is_weight(constants[use[1]]))]
    return max([repeat.count, *(around[use] // shared[use] for use in own)])


def weights_behind(flow: Dataflow) -> dict[str, frozenset[Hashable]]:
    """For each weight, and each constant computed from weights, which they are. Copies of one count as one."""
    found: dict[str, frozenset[Hashable]] = {
        name: frozenset([name if name in flow.model.weights else hash(tensor.raw_data or name)])
        for name, tensor in flow.model.constants.items()
        if _is_weight(tensor)
    }
    for name, node in flow.shape_nodes.items():
        if node.op_type not in SHAPE_READERS and (behind := [found[it] for it in node.input[:] if it in found]):
            found[name] = frozenset[Hashable]().union(*behind)
    return found


def _is_weight(tensor: TensorProto) -> bool:
    return tensor.data_type not in STRUCTURAL_TYPES and tensor_bytes(tensor) > _LARGEST_SETTING_BYTES
