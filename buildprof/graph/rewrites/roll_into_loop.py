"""An unrolled recurrence as a Loop, whose body the builder compiles once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ..structure.block_layout import layout_of
from ..structure.recurrences import FEWEST_STEPS, find_recurrences
from ..structure.repeats import find_repeats
from ..walk import live_nodes
from .loop_body import Body, NotALoop, Slot, Steps, kind_of
from .region import Edit, Region
from .restacking import restack
from .step_choices import step_choices

Value = tuple[str, int, int]  # a tensor's name, type and rank
_FEWEST_BLOCKS = 2  # one fewer than make a run, whose first may be only a look-alike


def rewrite(region: Region) -> Edit:
    return rolled(region, Roller)


def rolled(region: Region, roller: type[Roller]) -> Edit:
    """The region's recurrences, if they are most of it; else its repeated blocks, or its longest run of alike nodes."""
    edit = Edit(region)
    for roll in (_roll_recurrences, _roll_blocks, _roll_longest_run):
        if not edit.removed:
            roll(roller, edit)
    return edit


def _roll_recurrences(roller: type[Roller], edit: Edit) -> None:
    region = edit.region
    recurrences = find_recurrences(region.flow, region.positions)
    if 2 * sum(len(it.positions) for it in recurrences) >= len(region.positions):
        for recurrence in recurrences:
            _roll([recurrence.alike_steps], FEWEST_STEPS, roller, edit)


def _roll_blocks(roller: type[Roller], edit: Edit) -> None:
    """Each run of the layout, as far as it lies in the region. Without the longest, the others are not worth it."""
    region, layout = edit.region, layout_of(edit.region.flow)
    positions = dict(zip((node.name for node in region.nodes), region.positions, strict=True))
    runs = [([positions[name] for name in layout.node_names(it) if name in positions], it.period) for it in layout.runs]
    for run, period in sorted(runs, key=lambda it: -len(it[0])):
        if len(run) >= _FEWEST_BLOCKS * period:
            _roll(step_choices(region.flow, run, period), _FEWEST_BLOCKS, roller, edit)
        if not edit.removed:
            return


def _roll_longest_run(roller: type[Roller], edit: Edit) -> None:
    """Of steps that are too small to count as blocks."""
    flow, order = edit.region.flow, _with_side_results(edit.region)
    repeats = find_repeats([kind_of(flow.data_nodes[at]) for at in order])
    for repeat in sorted(repeats, key=lambda it: it.start - it.stop):
        if _roll(step_choices(flow, order[repeat.start : repeat.stop], repeat.period), FEWEST_STEPS, roller, edit):
            return


def _roll(choices: Iterable[Sequence[Sequence[int]]], fewest: int, roller: type[Roller], edit: Edit) -> bool:
    """The first choice of steps that makes a loop."""
    for choice in choices:
        steps = [[edit.region.flow.data_nodes[at] for at in step] for step in choice]
        # The first or the last step may be only a look-alike.
        for kept in (steps, steps[1:], steps[:-1], steps[1:-1]):
            if len(kept) >= fewest:
                with contextlib.suppress(NotALoop), edit.attempt() as attempt:
                    roller(attempt, kept).add_loop()
                    return True
    return False


def _with_side_results(region: Region) -> list[int]:
    """The region, and the nodes among and after its own that only tidy a step's result for a stack."""
    inside, written = set(region.positions), {name for node in region.nodes for name in node.output}
    return [
        at
        for at, node in enumerate(region.flow.data_nodes)
        if at in inside or (node.op_type in ("Unsqueeze", "Reshape") and node.input[0] in written)
    ]


class Roller:
    def __init__(self, edit: Edit, steps: Steps) -> None:
        self._edit, self._region, self._steps = edit, edit.region, steps
        self._body = Body(edit, steps)
        edit.remove(*(node for step in steps for node in step))
        self._body.join_products()

    def add_loop(self) -> None:
        edit, body, last = self._edit, self._body, len(self._steps) - 1
        needed = {name: body.places[name] for name in self._read_outside()}
        finals = {slot: edit.fresh_name() for slot, _ in body.carried}
        read_at_the_end = {name for name, (step, slot) in needed.items() if step == last and slot in finals}
        scanned = dict.fromkeys(slot for name, (_, slot) in needed.items() if name not in read_at_the_end)
        scans = {slot: edit.fresh_name() for slot in scanned}

        state = [(name, *self._type_and_rank(slot)) for (slot, _), name in body.carried.items()]
        given = [
            (body.results[slot], *self._type_and_rank(slot)) for slot in (*(slot for slot, _ in body.carried), *scans)
        ]
        node = self._repeat(state, [start for _, start in body.carried], given)
        unclaimed = dict(finals)  # one result may be carried twice, from different starting values
        node.output.extend(
            [*(unclaimed.pop(slot, "") or edit.fresh_name() for slot, _ in body.carried), *scans.values()]
        )
        node.name = edit.fresh_name()
        edit.added.append(node)
        for name, (step, slot) in needed.items():
            if name in read_at_the_end:
                edit.add("Identity", finals[slot], output=name)
            else:
                edit.add("Gather", scans[slot], edit.constant(step), output=name)
        restack(edit, {name: (scans[slot], step) for name, (step, slot) in needed.items() if slot in scans}, last + 1)

    def _read_outside(self) -> list[str]:
        """The steps' results that are still needed once the body has its own copies of nodes."""
        removed, copied, wanted = self._edit.removed, self._body.copied, set(self._region.flow.outputs)
        for node, needs in reversed(self._region.live_nodes):
            if node.name not in removed and (node.name not in copied or not wanted.isdisjoint(node.output)):
                wanted.update(needs)
        return [name for name in self._body.places if name in wanted]

    def _repeat(self, state: Sequence[Value], starts: Sequence[str], given: Sequence[Value]) -> NodeProto:
        """The node that runs the body, still without its outputs."""
        edit, fresh = self._edit, self._edit.fresh_name
        step, condition = fresh(), fresh()
        self._body.nodes[:0] = [
            helper.make_node("Constant", [], [condition], fresh(), value=numpy_helper.from_array(np.array(True))),
            *(
                helper.make_node("Gather", [edit.constant(stack, stack.dtype), step], [row], fresh())
                for row, stack in self._body.stacks.items()
            ),
        ]
        inputs = [(step, TensorProto.INT64, 0), (fresh(), TensorProto.BOOL, 0), *state]
        body = self._graph(inputs, [(condition, TensorProto.BOOL, 0), *given])
        # Given a condition, even a constant one, TensorRT's parser makes a while loop.
        return helper.make_node("Loop", [edit.constant(len(self._steps)), "", *starts], [], body=body)

    def _graph(self, inputs: Sequence[Value], given: Sequence[Value]) -> GraphProto:
        fresh, nodes, outputs = self._edit.fresh_name, self._body.nodes, []
        for name, elem_type, rank in given:
            nodes.append(helper.make_node("Identity", [name], [fresh()], fresh()))
            outputs.append(_declared(nodes[-1].output[0], elem_type, rank))
        described = [_declared(*value) for value in inputs]
        live = [node for node, _ in live_nodes(nodes, (value.name for value in outputs))]
        return helper.make_graph(live, fresh(), described, outputs)

    def _type_and_rank(self, slot: Slot) -> tuple[int, int]:
        tensors = {self._region.tensor(step[slot[0]].output[slot[1]]) for step in self._steps}
        if len(tensors) > 1 or (tensor := tensors.pop()) is None:
            raise NotALoop
        return tensor.elem_type, len(tensor.dims)


def _declared(name: str, elem_type: int, rank: int) -> ValueInfoProto:
    """onnxruntime runs no Scan unless it knows the rank of each result, which it often cannot infer in a body."""
    return helper.make_tensor_value_info(name, elem_type, [None] * rank)
