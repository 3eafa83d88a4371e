"""The type and shapes of every tensor that a cut might cross."""

from __future__ import annotations

import contextlib
from pathlib import Path

import onnx
from msgspec import Struct
from onnx import TensorProto, ValueInfoProto, helper

from buildprof.records.shapes import Dims, Profile, ShapeRange

from .checks import brief, open_variant
from .dataflow import Dataflow, shape_inputs
from .model import Model, copy_of, dims_of
from .profiles import pinned, profile_points
from .reference import Session, sample_inputs

Sample = dict[str, Dims]


class Tensor(Struct, frozen=True, array_like=True):
    elem_type: int
    shapes: tuple[Dims, ...]  # one for each sample

    @property
    def fixed(self) -> bool:
        return len(set(self.shapes)) == 1

    def range_in(self, profile: int) -> ShapeRange:
        low, opt, high = self.shapes[3 * profile : 3 * profile + 3]
        return ShapeRange(low, opt, high)


class TensorTable(Struct, frozen=True):
    """Samples are min, opt and max of each profile, then mixed ones. A tensor whose shape is unknown is absent."""

    profiles: int
    tensors: dict[str, Tensor]
    unshaped: dict[str, int]  # the types of the others, where known
    not_run: str | None = None  # why onnxruntime could not be used, leaving only ONNX's shape inference


def measure_tensors(source: Path, graph: Path, profiles: tuple[Profile, ...]) -> TensorTable:
    """Runs in a helper process. Shape inference gives up on most dynamic exports, so the model is run as well."""
    model = open_variant(source, graph)
    flow, points = Dataflow(model), profile_points(profiles)
    inferred = infer_values(model, points[1])
    types = {name: inferred[name].type.tensor_type.elem_type for name in flow.position if name in inferred}
    as_values = shape_inputs(model)
    inputs = {value.name: value.type.tensor_type.elem_type for value in model.inputs if value.name not in as_values}
    unbounded = flow.data_dependent(set(_static_shapes(inferred)))
    names = [name for name, elem_type in types.items() if elem_type and name not in unbounded]
    not_run = None
    try:
        samples = _observe(model, names, points, _mixed_points(model, profiles))
    except Exception as error:  # onnxruntime's errors share no other base class
        not_run = brief(error)
        samples = [_static_shapes(inferred if point == points[1] else infer_values(model, point)) for point in points]
    tensors = {
        name: Tensor(elem_type, tuple(sample[name] for sample in samples))
        for name, elem_type in (inputs | {name: types[name] for name in names}).items()
        if all(name in sample for sample in samples)
    }
    unshaped = {name: elem_type for name, elem_type in types.items() if name not in tensors}
    return TensorTable(len(profiles), tensors, unshaped, not_run)


def without_stale_shapes(model: Model) -> Model:
    """Exporters and editors leave wrong shapes behind. Only a plugin's are kept, since nothing else knows them."""
    proto = copy_of(model.proto)
    unknown = {
        name for node in proto.graph.node if not onnx.defs.has(node.op_type, node.domain) for name in node.output
    }
    kept = [value for value in proto.graph.value_info if value.name in unknown]
    proto.graph.ClearField("value_info")
    proto.graph.value_info.extend(kept)
    return model.with_proto(proto)


def infer_values(model: Model, point: Sample) -> dict[str, ValueInfoProto]:
    proto = pinned(without_stale_shapes(model), [point]).with_weights_as_inputs()
    for output in proto.graph.output:
        output.type.tensor_type.ClearField("shape")
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    return {value.name: value for value in (*proto.graph.value_info, *proto.graph.output, *proto.graph.input)}


def _static_shapes(values: dict[str, ValueInfoProto]) -> Sample:
    shapes = {}
    for name, value in values.items():
        dims = dims_of(value)
        if dims is not None and len(numbers := tuple(dim for dim in dims if isinstance(dim, int))) == len(dims):
            shapes[name] = numbers
    return shapes


def _mixed_points(model: Model, profiles: tuple[Profile, ...]) -> list[Sample]:
    """Points at which any two free dimensions differ: being equal at min, opt and max may be chance."""
    profile = max(profiles, key=lambda it: sum(not shape.fixed for shape in it.values()))
    free: dict[object, int] = {}
    numbered: dict[str, list[int]] = {}
    for value in model.inputs:
        shape = profile[value.name]
        names = [None] * len(shape.opt) if shape.values else dims_of(value) or []
        numbered[value.name] = [
            free.setdefault(name or (value.name, axis), len(free) + 1) if low != high else 0
            for axis, (name, low, high) in enumerate(zip(names, shape.min, shape.max, strict=True))
        ]
    return [
        {
            name: tuple(
                low if not number >> bit & 1 else opt if opt != low else high
                for number, low, opt, high in zip(numbers, *profile[name].points, strict=True)
            )
            for name, numbers in numbered.items()
        }
        for bit in range(len(free).bit_length() if len(free) > 1 else 0)
    ]


def _observe(model: Model, names: list[str], points: list[Sample], mixed: list[Sample]) -> list[Sample]:
    proto = without_stale_shapes(model).proto
    probes = {f"buildprof_shape_{index}": name for index, name in enumerate(names)}
    proto.graph.node.extend(helper.make_node("Shape", [name], [probe]) for probe, name in probes.items())
    proto.graph.output.extend(helper.make_tensor_value_info(probe, TensorProto.INT64, None) for probe in probes)
    session = Session(model.with_proto(proto))

    def run(point: Sample) -> Sample:
        outputs = session.run(sample_inputs(model, point, plain=True))
        return point | {name: tuple(outputs[probe].tolist()) for probe, name in probes.items()}

    samples: list[Sample] = []
    for index, point in enumerate(points):
        samples.append(samples[points.index(point)] if point in points[:index] else run(point))
    for point in mixed:
        with contextlib.suppress(Exception):  # the model needs those dimensions to agree
            samples.append(run(point))
    return samples
