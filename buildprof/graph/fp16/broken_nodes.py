"""Which nodes FP16 breaks, by overflow, underflow or lost digits, going by the values that the model computes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from buildprof.schema.findings import Finding
from buildprof.trt_worker.run import load_arrays
from buildprof.util.units import counted, listed

from ..dataflow import RANDOM_OPS
from ..io.weights import ModelFile
from ..model import Model, graph_like
from ..ops import DATA_DEPENDENT_OPS, PRODUCTS, node_like
from ..reference.check_inputs import CheckInput, source_model
from ..reference.onnxruntime_run import Arrays, evaluate, run_each
from ..reference.output_match import output_error
from ..reference.wider_types import rounded
from ..shapes.tensor_table import without_stale_shapes
from ..walk import NEW_NAMES, bodies_of, reads, writes
from .conversion import types_in
from .masks import huge_mask_constants, with_constants_clamped
from .unsafe_nodes import LARGEST, SMALLEST_NORMAL, is_float, narrowed_operands, unsafe_nodes

_HEADROOM = 4  # for inputs other than those that were tried
_MOST_ERROR_OF_A_NODE = 0.01  # twenty times that of one rounding


def nodes_to_keep(
    source: Path, inputs: list[CheckInput], kept: list[str], tolerance: float, converted: bool
) -> list[str]:
    """Runs in a subprocess. More nodes to keep in FP32, with which the model is within `tolerance` on `inputs`.

    Our own conversion is known to be at fault, and already keeps the nodes that look unsafe. A builder's FP16 flag
    keeps none, and is at fault only if rounding everything breaks the model too.
    """
    model = source_model(ModelFile(source))
    model = model if converted else with_constants_clamped(model, huge_mask_constants(model))
    proto = without_stale_shapes(model).with_weights_as_inputs()
    types = types_in(proto)
    floats = {name for name, kind in types.items() if is_float(kind)}
    unsafe = unsafe_nodes(proto, types, ())
    rounding = _RoundedModel(model, floats, [load_arrays(str(it.inputs)) for it in inputs])
    already = unsafe.union(kept) if converted else set(kept)

    def cures(nodes: set[str]) -> bool:
        expected = (load_arrays(str(it.expected)) for it in inputs)
        return all(
            isinstance(got, dict) and all(output_error(it, got[name]) <= tolerance for name, it in wanted.items())
            for wanted, got in zip(expected, rounding.outputs(nodes), strict=True)
        )

    def ever_more() -> Iterator[set[str]]:
        yield (nodes := unsafe.union(kept))
        broken, near_the_limits = rounding.suspects(nodes)
        yield (nodes := nodes | broken | near_the_limits)
        # Digits that a node needs may have been lost before it.
        yield nodes | _leading_to(model, broken, past_products=False)
        yield nodes | _leading_to(model, broken, past_products=True)

    if not converted and cures(already):
        return []
    computing = [it.name for it in model.nodes.values() if it.op_type != "Constant" and rounding.touches_floats(it)]
    for nodes in ever_more():
        if (more := [name for name in computing if name in nodes - already]) and cures(nodes):
            return more
    return [name for name in computing if name not in already] if converted else []


def kept_in_fp32(nodes: Sequence[str], model: Model) -> Finding:
    names = listed([f"'{name}' ({model.nodes[name].op_type})" for name in nodes], 6)
    message = (
        f"FP16 has too little range or too few digits for {counted(len(nodes), 'node')}, so those stay in FP32: "
        f"{names}. The recipe lists them all, as kept_in_fp32."
    )
    return Finding("fp16_nodes_kept", message, "note")


def _leading_to(model: Model, nodes: Collection[str], *, past_products: bool) -> set[str]:
    found, wanted = set[str](), set[str]()
    for node in reversed(model.nodes.values()):
        if node.name in nodes or not wanted.isdisjoint(node.output):
            found.add(node.name)
            if past_products or node.name in nodes or node.op_type not in PRODUCTS:
                wanted.update(reads(node))
    return found


@dataclass(frozen=True)
class _RoundedModel:
    """The FP32 model, with the operands and results of some nodes rounded to FP16."""

    model: Model
    floats: set[str]
    feeds: list[Arrays]

    def touches_floats(self, node: NodeProto) -> bool:
        return not self.floats.isdisjoint((*node.input, *node.output))

    def _narrows(self, node: NodeProto, kept: Collection[str]) -> bool:
        return (
            node.name not in kept and node.op_type != "Constant" and self.touches_floats(node) and not bodies_of(node)
        )

    def _in_fp16(self, node: NodeProto, outputs: Sequence[str]) -> list[NodeProto]:
        """`node` in FP16, writing `outputs`."""
        narrow, before, after = node_like(node, node.input, outputs), [], []
        for at, name in enumerate(narrowed_operands(node)):
            if name in self.floats:
                narrow.input[at] = f"{NEW_NAMES}operand_{at}_of_{node.name}"
                before += rounded(name, narrow.input[at])
        for at, name in enumerate(node.output):
            if name in self.floats:
                narrow.output[at] = f"{NEW_NAMES}raw_{name}"
                after += rounded(narrow.output[at], outputs[at])
        return [*before, narrow, *after]

    def outputs(self, kept: Collection[str]) -> list[Arrays | Exception]:
        nodes: list[NodeProto] = []
        for node in self.model.nodes.values():
            nodes += self._in_fp16(node, node.output) if self._narrows(node, kept) else [node]
        return run_each(self.model.with_parts(node=nodes), self.feeds)

    def suspects(self, kept: Collection[str]) -> tuple[set[str], set[str]]:
        """The nodes that FP16 breaks even on exact operands, and those whose values come near its limits."""
        probes, narrowed = _Probes(self.model), [it for it in self.model.nodes.values() if self._narrows(it, kept)]
        errors: dict[str, list[tuple[str, str]]] = {}
        largest = {it.name: probes.largest(it.name) for it in self.model.inputs if it.name in self.floats}
        for node in self.model.nodes.values():
            probes.graph.node.append(node)
            largest |= {
                it: probes.largest(it) for it in writes(node) if it in self.floats and node.op_type != "Constant"
            }
            if self._narrows(node, kept) and node.op_type not in (*DATA_DEPENDENT_OPS, *RANDOM_OPS):
                twins = [name and f"{NEW_NAMES}fp16_{name}" for name in node.output]
                probes.graph.node.extend(self._in_fp16(node, twins))
                pairs = ((name, twin) for name, twin in zip(node.output, twins, strict=True) if name)
                errors[node.name] = [probes.error(name, twin, exact=name not in self.floats) for name, twin in pairs]
        runs = evaluate(self.model.with_graph(probes.graph), self.feeds)
        sizes = {name: max(run[probe].max(initial=0) for run in runs) for name, probe in largest.items()}
        near = {name for name, size in sizes.items() if size > LARGEST / _HEADROOM or 0 < size < SMALLEST_NORMAL}
        broken = {
            name
            for name, each in errors.items()
            if not all(run[error] <= _MOST_ERROR_OF_A_NODE * run[size] for run in runs for error, size in each)
        }
        return broken, {it.name for it in narrowed if not near.isdisjoint((*it.input, *it.output))}


class _Probes:
    """A graph whose outputs are figures about tensors. Each is taken as its tensor is written, so that none is kept."""

    def __init__(self, model: Model) -> None:
        self._zero, self._infinity = f"{NEW_NAMES}zero", f"{NEW_NAMES}infinity"
        self.graph = graph_like(model.proto.graph, node=[], output=[], value_info=[])
        for name, value in ((self._zero, 0), (self._infinity, np.inf)):
            self.graph.initializer.append(numpy_helper.from_array(np.array(value, np.float32), name))

    def _add(self, op_type: str, *inputs: str, **attributes: int) -> str:
        name = f"{NEW_NAMES}probe_{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op_type, inputs, [name], **attributes))  # type: ignore[arg-type]
        return name

    def _figure(self, op_type: str, values: str, finite_in: str) -> str:
        """Of the sizes of `values`, where `finite_in` is finite: FP16 has a mask's infinities too."""
        finite = self._add("Less", self._add("Abs", finite_in), self._infinity)
        name = self._add(op_type, self._add("Where", finite, self._add("Abs", values), self._zero), keepdims=0)
        self.graph.output.append(ValueInfoProto(name=name))
        return name

    def largest(self, name: str) -> str:
        return self._figure("ReduceMax", name, name)

    def error(self, name: str, twin: str, *, exact: bool) -> tuple[str, str]:
        """The sum of the differences, and of the sizes to judge that by. An index or a flag is equal or it is not."""
        if exact:
            same = self._add("Cast", self._add("Equal", name, twin), to=TensorProto.FLOAT)
            differs = self._add("Cast", self._add("Equal", same, self._zero), to=TensorProto.FLOAT)
            return self._figure("ReduceL1", differs, same), self._figure("ReduceL1", same, same)
        return self._figure("ReduceL1", self._add("Sub", twin, name), name), self._figure("ReduceL1", name, name)
