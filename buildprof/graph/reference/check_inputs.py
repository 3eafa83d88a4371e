"""Inputs for a check, on disk beside what the model makes of them. The functions run in a subprocess."""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path

from msgspec import Struct

from buildprof.schema.shapes import Dims
from buildprof.trt_worker.run import load_arrays, save_arrays

from ..io.load import load_model
from ..io.weights import ModelFile
from ..model import Model
from ..shapes.kv_cache import past_axes
from .check_points import CheckPoint
from .kv_history import prefilled, with_history
from .onnxruntime_run import Arrays, brief, run_each
from .output_match import finite_masks
from .sample_inputs import sampler


class CheckInput(Struct, frozen=True):
    shapes: dict[str, Dims]
    inputs: Path
    expected: Path | None
    why_no_reference: str = ""
    made_up: bool = False
    endless: bool = False  # the model did not finish on these inputs, and an engine may not either
    too_large: bool = False  # for onnxruntime, in the memory or the time that it had


def load_file(file: ModelFile) -> Model:
    return load_model(file.path, hashed=False, weights_home=file.weights_home, checked=True)


source_model = functools.lru_cache(maxsize=1)(load_file)


def saved_inputs(feeds: Arrays, folder: Path) -> Path:
    path = Path(tempfile.mkdtemp(prefix="check-input-", dir=folder)).absolute() / "inputs.npz"
    save_arrays(str(path), feeds)
    return path


def make_up_inputs(source: ModelFile, points: list[CheckPoint], folder: Path) -> list[CheckInput]:
    """Random ones, or plain ones where the model fails on those or gives NaN. All share one pass over the weights."""
    model, pasts = source_model(source), past_axes(source_model(source).inputs)
    sample = sampler(model)
    feeds = [sample(point.shapes, False) for point in points]
    has_a_past = any(point.shapes[name][axis] for point in points for name, axis in pasts[:1])
    smallest = min(points, key=lambda it: (it.odd, it.values))
    if has_a_past and (history := prefilled(model, smallest.shapes, sample)):
        feeds = [with_history(it, history, model) for it in feeds]
    results = run_each(model, feeds)
    poor = [at for at, result in enumerate(results) if _usability(result) < _ALL_FINITE]
    if not all(points[at].odd for at in poor):
        plain = [sample(points[at].shapes, True) for at in poor]
        for at, given, result in zip(poor, plain, run_each(model, plain), strict=True):
            if _usability(result) > _usability(results[at]):
                feeds[at], results[at] = given, result
    return [
        _with_result(point.shapes, saved_inputs(given, folder), result, made_up=True)
        for point, given, result in zip(points, feeds, results, strict=True)
    ]


def run_on_inputs(source: ModelFile, shapes: dict[str, Dims], inputs: Path) -> CheckInput:
    return _with_result(shapes, inputs, run_each(source_model(source), [load_arrays(str(inputs))])[0], made_up=False)


_FAILED, _NOTHING_FINITE, _SOME_FINITE, _ALL_FINITE = range(4)


def _usability(result: Arrays | Exception) -> int:
    if isinstance(result, Exception):
        return _FAILED
    masks = finite_masks(result)
    if all(mask.all() for mask in masks):
        return _ALL_FINITE
    return _SOME_FINITE if any(mask.any() for mask in masks) else _NOTHING_FINITE


def _with_result(shapes: dict[str, Dims], inputs: Path, result: Arrays | Exception, *, made_up: bool) -> CheckInput:
    if isinstance(result, Exception):
        on_what = " on made-up inputs" if made_up else ""
        return CheckInput(shapes, inputs, None, f"onnxruntime cannot run the model{on_what} ({brief(result)})", made_up)
    if _usability(result) == _NOTHING_FINITE:
        problem = "the model's own outputs are all NaN or infinite on these inputs"
        return CheckInput(shapes, inputs, None, problem, made_up)
    save_arrays(str(expected := inputs.with_name("expected.npz")), result)
    return CheckInput(shapes, inputs, expected, made_up=made_up)
