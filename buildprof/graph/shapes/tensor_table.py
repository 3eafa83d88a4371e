"""The type and shapes of every tensor that a cut might cross."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Mapping
from pathlib import Path

import onnx
from msgspec import Struct
from msgspec.structs import replace
from onnx import GraphProto, ValueInfoProto

from buildprof.schema.shapes import Dims, Profile, ShapeRange

from ..dataflow import Dataflow
from ..io.load import with_weights_of
from ..model import Model, copy_of, graph_like, static_dims, tensor_bytes
from ..reference.onnxruntime_run import brief, evaluate
from ..reference.sample_inputs import sample_inputs
from ..walk import refill
from .profiles import pinned, profile_points
from .shape_inference import shapes_at
from .size_facts import Fact
from .size_formulas import Formula, add_formulas, label
from .size_proofs import Proof, Sampled

Sample = dict[str, Dims]
_MOST_NODES_TO_RUN, _MOST_WEIGHT_BYTES_TO_RUN = 12_000, 1 << 30


class Tensor(Struct, frozen=True, array_like=True):
    elem_type: int
    shapes: tuple[Dims, ...]  # at min, opt and max of each profile
    dims: tuple[int | str, ...]  # at every shape in the profiles: two with one name are proved to be equal
    in_range: bool = True  # no shape in a profile takes it below its shape at the min, or above that at the max

    @property
    def fixed(self) -> bool:
        return all(isinstance(dim, int) for dim in self.dims)

    def range_in(self, profile: int) -> ShapeRange:
        low, opt, high = self.shapes[3 * profile : 3 * profile + 3]
        return ShapeRange(low, opt, high)


class TensorTable(Struct, frozen=True):
    """A tensor whose shape is unknown is absent."""

    profiles: int
    tensors: dict[str, Tensor]
    unshaped: dict[str, int]  # the types of the others, where known
    formulas: dict[str, Formula]  # by the name of a dimension
    not_run: str | None = None  # why onnxruntime could not be used, leaving only ONNX's shape inference


def measure_tensors(source: Path, graph: Path, profiles: tuple[Profile, ...], may_run: bool) -> TensorTable:
    """Runs in a subprocess. Running the model is the surest way to its shapes, but a large one takes too long."""
    model = with_weights_of(source, graph)
    flow = Dataflow(model)
    heavy = sum(map(tensor_bytes, model.weights.values())) > _MOST_WEIGHT_BYTES_TO_RUN
    if may_run and not heavy and len(model.proto.graph.node) <= _MOST_NODES_TO_RUN:
        return _by_running(flow, profiles)
    table, complete = table_without_running(flow, profiles)
    if may_run and not complete:
        return _by_running(flow, profiles)
    if may_run and heavy:  # pieces that could never be checked are not worth their long builds
        try:
            evaluate(model, [sample_inputs(model, profile_points(profiles)[0], plain=True)])
        except MemoryError:
            raise
        except Exception as error:
            return replace(table, not_run=brief(error))
    return table


def table_without_running(flow: Dataflow, profiles: tuple[Profile, ...]) -> tuple[TensorTable, bool]:
    """Also whether it has every shape that running the model would give."""
    proof = Proof(flow, profiles, {})
    table = _table(flow, profiles, proof, flow.data, None)
    names = flow.data - flow.data_dependent(set(table.tensors))
    if proof.algebra.refuted or not names <= table.tensors.keys():
        sampled = {
            name: Sampled(each[0].type.tensor_type.elem_type, shapes)
            for name, each in shapes_at(flow.model, profile_points(profiles)).items()
            if each[0] and len(shapes := tuple(it.dims for it in each if it and it.dims is not None)) == len(each)
        }
        names = flow.data - flow.data_dependent(set(sampled))
        table = _table(flow, profiles, Proof(flow, profiles, sampled), names, sampled)
    return table, names <= table.tensors.keys()


def _by_running(flow: Dataflow, profiles: tuple[Profile, ...]) -> TensorTable:
    model, points = flow.model, profile_points(profiles)
    inferred = _inferred_at(model, points[1])
    proof = Proof(flow, profiles, {})
    proved = _table(flow, profiles, proof, flow.data, None).tensors
    types = {name: value.type.tensor_type.elem_type for name, value in inferred.items()}
    types |= {name: fact.elem_type for name, fact in proof.facts.items() if fact}
    unbounded = flow.data_dependent({*_static_shapes(inferred), *proved})
    unproved = [name for name in flow.shape_nodes if not proof.facts.get(name)]
    names = [name for name in (*flow.position, *unproved) if types.get(name) and name not in unbounded]
    not_run = None
    try:
        samples = _observe(model, names, points)
    except MemoryError:
        raise
    except Exception as error:  # onnxruntime's errors share no other base class
        not_run = brief(error)
        samples = [_static_shapes(inferred if point == points[1] else _inferred_at(model, point)) for point in points]
    sampled = {
        name: Sampled(types[name], tuple(sample[name] for sample in samples))
        for name in (*points[0], *names)
        if all(name in sample for sample in samples)
    }
    if not flow.data <= proved.keys():
        proof = Proof(flow, profiles, sampled)
    table = _table(flow, profiles, proof, flow.data, sampled)
    unshaped = {name: known or types.get(name, 0) for name, known in table.unshaped.items()}
    return replace(table, unshaped=unshaped, not_run=not_run)


def _table(
    flow: Dataflow,
    profiles: tuple[Profile, ...],
    proof: Proof,
    names: Collection[str],
    sampled: Mapping[str, Sampled] | None,
) -> TensorTable:
    """Given samples, it has only the tensors that they have, and whose proofs they do not refute."""
    algebra, formulas = proof.algebra, dict[str, Formula]()

    @functools.cache
    def described(fact: Fact, shapes: tuple[Dims, ...] | None) -> Tensor | None:
        sizes = proof.dims(fact)
        expected = [algebra.samples(size) for size in sizes]
        if shapes is None:
            known = [it for it in expected if it and min(it) >= 0]
            shapes = tuple(tuple(it[point] for it in known) for point in range(3 * len(profiles)))
        if any(len(shape) != len(sizes) for shape in shapes):
            return None
        if any(it and it != seen for it, seen in zip(expected, zip(*shapes, strict=True), strict=True)):
            return None
        for size in sizes:
            add_formulas(size, algebra, formulas)
        return Tensor(fact.elem_type, shapes, tuple(map(label, sizes)), all(map(algebra.in_range, sizes)))

    tensors = {
        name: tensor
        for name, fact in proof.facts.items()
        if fact and name in names and (sampled is None or name in sampled)
        if (tensor := described(fact, None if sampled is None else sampled[name].shapes))
    }
    if doubtful := [name for name, tensor in tensors.items() if not tensor.in_range]:
        # A mask whose batch has a name of its own could be larger than the tokens', which a Reshape to (batch, -1)
        # turns into ever longer tensors. An engine may refuse that, so it is no reason not to cut.
        usual = Proof(flow, profiles, sampled or {}, in_step=True)
        for name in doubtful:
            if (other := usual.facts.get(name)) and all(map(usual.algebra.in_range, usual.dims(other))):
                tensors[name] = replace(tensors[name], in_range=True)
    unshaped = {name: it.elem_type if (it := proof.facts.get(name)) else 0 for name in flow.position.keys() - tensors}
    return TensorTable(len(profiles), tensors, unshaped, formulas)


def without_stale_shapes(model: Model) -> Model:
    """Exporters and editors leave wrong shapes behind. Only a plugin's are kept, since nothing else knows them."""
    proto = copy_of(model.proto)
    drop_stale_shapes(proto.graph)
    return model.with_proto(proto)


def drop_stale_shapes(graph: GraphProto) -> None:
    of_plugins = {name for node in graph.node if not onnx.defs.has(node.op_type, node.domain) for name in node.output}
    refill(graph.value_info, (value for value in graph.value_info if value.name in of_plugins))


def _inferred_at(model: Model, point: Sample) -> dict[str, ValueInfoProto]:
    proto = pinned(without_stale_shapes(model), [point]).with_weights_as_inputs()
    for output in proto.graph.output:
        output.type.tensor_type.ClearField("shape")
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    return {value.name: value for value in (*proto.graph.value_info, *proto.graph.output, *proto.graph.input)}


def _static_shapes(values: dict[str, ValueInfoProto]) -> Sample:
    return {name: dims for name, value in values.items() if (dims := static_dims(value)) is not None}


def _observe(model: Model, names: list[str], points: list[Sample]) -> list[Sample]:
    probes = {name: f"buildprof_shape_{index}" for index, name in enumerate(names)}
    source = model.proto.graph
    graph = graph_like(source, node=[], value_info=[])
    graph.output.extend(ValueInfoProto(name=probe) for probe in probes.values())
    for node in source.node:
        graph.node.append(node)
        for name in filter(probes.__contains__, node.output):
            graph.node.add(op_type="Shape", input=[name], output=[probes[name]])
    distinct = [point for at, point in enumerate(points) if point not in points[:at]]
    runs = evaluate(model.with_graph(graph), [sample_inputs(model, point, plain=True) for point in distinct])
    seen = [{name: tuple(outputs[probe].tolist()) for name, probe in probes.items()} for outputs in runs]
    return [point | seen[distinct.index(point)] for point in points]
