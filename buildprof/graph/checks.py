"""Whether a changed model still computes what the original does. These run in a helper process."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from msgspec import Struct

from buildprof.records.shapes import Dims, Profile, format_dims

from .loading import load_model
from .model import Model
from .profiles import profile_points
from .reference import Arrays, Session, difference, sample_inputs, tolerance_of

_Point = tuple[tuple[str, Dims], ...]


class Comparison(Struct, frozen=True):
    mismatch: str | None = None
    unchecked: str | None = None  # why the original could not serve as a reference


class _NoReference(Exception):
    pass


@functools.lru_cache(maxsize=1)
def source_model(path: Path) -> Model:
    return load_model(path)


def open_variant(source: Path, graph: Path) -> Model:
    """A graph that was saved without its large weights, joined to those of the user's model."""
    return source_model(source).with_proto(onnx.load(graph))


def brief(error: Exception) -> str:
    return " ".join(str(error).rpartition("[ONNXRuntimeError] : ")[2].split())[:300]


@functools.lru_cache(maxsize=2)
def _references(source: Path, points: tuple[_Point, ...]) -> list[tuple[Arrays, Arrays]]:
    """The inputs and outputs of the original at each point."""
    problem = "its outputs are all NaN or infinite on sample inputs"
    for plain in (False, True):
        try:
            session = Session(source_model(source))
            feeds = [sample_inputs(source_model(source), dict(point), plain=plain) for point in points]
            runs = [(inputs, session.run(inputs)) for inputs in feeds]
            finite = [np.isfinite(array) for _, outputs in runs for array in outputs.values() if array.size]
        except Exception as error:  # onnxruntime's errors share no other base class
            problem = f"onnxruntime cannot run it: {brief(error)}"
            continue
        if all(mask.all() for mask in finite) or (plain and any(mask.any() for mask in finite)):
            return runs
    raise _NoReference(problem)


def _compare(source: Path, stages: list[Callable[[], Model]], points: list[dict[str, Dims]]) -> Comparison:
    distinct = tuple(dict.fromkeys(tuple(point.items()) for point in points))
    try:
        references = _references(source, distinct)
    except _NoReference as error:
        return Comparison(unchecked=str(error))
    tensors = [dict(inputs) for inputs, _ in references]
    try:
        for stage in stages:  # one at a time, so that only one piece's weights are in memory
            session = Session(stage())
            for known in tensors:
                known.update(session.run(known))
    except Exception as error:
        return Comparison(f"onnxruntime runs the original, but not this: {brief(error)}")
    tolerance = tolerance_of(source_model(source))
    for point, (_, expected), actual in zip(distinct, references, tensors, strict=True):
        if mismatch := difference(expected, actual, tolerance):
            return Comparison(f"{mismatch} at {','.join(f'{name}:{format_dims(dims)}' for name, dims in point)}")
    return Comparison()


def compare_variant(source: Path, graph: Path, profiles: tuple[Profile, ...]) -> Comparison:
    """At the two smallest shapes: enough to show a shape that was baked in, where the largest may take minutes."""
    distinct = {tuple(point.items()): point for point in profile_points(profiles)}.values()
    points = sorted(distinct, key=lambda point: sum(map(math.prod, point.values())))[:2]
    return _compare(source, [functools.partial(open_variant, source, graph)], points)


def compare_chain(source: Path, pieces: list[Path], profiles: tuple[Profile, ...]) -> Comparison:
    """Run the files that will be delivered, one into the next, at every profile's min, opt and max shapes."""
    return _compare(source, [functools.partial(load_model, piece) for piece in pieces], profile_points(profiles))
