"""Running, timing and checking the engines of a finished run."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from buildprof.executor.worker_pool import BuilderChoice, Workers
from buildprof.graph.io.load import load_model
from buildprof.graph.model import Model
from buildprof.graph.reference.check_inputs import CheckInput
from buildprof.graph.reference.check_points import CheckPoint, check_points
from buildprof.graph.scratch import Scratch
from buildprof.schema.engine_checks import EngineCheck
from buildprof.schema.recipe import model_file, read_recipe
from buildprof.schema.shapes import Dims, Profile, parse_profiles
from buildprof.trt_worker.run import load_arrays
from buildprof.util.errors import InputError, suggest
from buildprof.util.subprocess_call import Subprocess
from buildprof.validate.accuracy import applied_settings, tolerance_for
from buildprof.validate.engine_check import LatencyOptions, validate_engines
from buildprof.validate.given_inputs import given_input
from buildprof.validate.user_inputs import read_samples, save_outputs, within

from .lifecycle.capacity import check_positive
from .lifecycle.validator import check_tolerance
from .load import DeliveredRun


@dataclass(frozen=True)
class Feeding:
    """Where the inputs come from: at most one of these. With none, they are made up, at min, opt, max and odd sizes."""

    shapes: str | None = None
    inputs: Path | None = None
    test_file: Path | None = None


def run_engines(
    folder: Path,
    feeding: Feeding,
    timing: LatencyOptions,
    *,
    model: Path | None,
    tolerance: float | None,
    outputs: Path | None,
    plugins: Sequence[Path],
    builder_python: Path | None,
    device: int | None,
) -> EngineCheck:
    check_tolerance(tolerance)
    check_positive(timing.iterations, "--iterations")
    if sum(map(bool, (feeding.shapes, feeding.inputs, feeding.test_file))) > 1:
        raise InputError("--shapes, --inputs and --test-file each decide the inputs. Give one of them.")
    if outputs and (outputs.exists() or not outputs.parent.is_dir()):
        raise InputError(f"--save-outputs needs a new file in a folder that exists, and {outputs} is not one.")
    run = DeliveredRun.open(folder, plugins)
    source = _model_of(run, model)
    python = None if builder_python is None else os.fspath(builder_python)
    built_by = run.start.builder
    choice = BuilderChoice(built_by.kind, python, built_by.targets, device, tuple(str(it.absolute()) for it in plugins))
    with (
        closing(Workers(choice)) as workers,
        closing(Subprocess(None)) as subproc,
        tempfile.TemporaryDirectory() as scratch,
    ):
        if reason := workers.builder(math.inf).cannot_run:
            raise InputError(f"The engines cannot run: {reason}. Run this where the GPU that they were built for is.")
        profiles = run.delivery.profiles or run.start.profiles
        inputs = _check_inputs(source, profiles, feeding, Scratch(Path(scratch), subproc, math.inf))
        allowed = tolerance_for(applied_settings(run.delivery.settings, built_by), source, tolerance)
        keep = (lambda file: save_outputs(outputs, load_arrays(str(file)))) if outputs else None
        ask, label = workers.take().result().ask, run.delivery.step
        check = validate_engines(ask, label, run.chain, source, inputs, allowed, timing, with_first_outputs=keep)
        if check.status == "not_run":
            raise InputError(check.note)
    trials = tuple(piece.trial for piece in run.delivery.pieces)
    return replace(check, trials=trials, build_seconds=run.delivery.build_seconds)


def _model_of(run: DeliveredRun, given: Path | None) -> Model:
    path = given or model_file(run.folder.recipe, read_recipe(run.folder.recipe))
    if not given and not path.is_file():
        path = run.folder.model_as_last_seen() or path
    if not given and not path.is_file():
        raise InputError(f"The model to compare with is no longer at {path}. Say where it is with --model.")
    model = load_model(path)
    if model.source_digest != run.start.model.digest:
        raise InputError(f"{path} is not the model that these engines were built from. Name that one with --model.")
    return model


def _check_inputs(model: Model, profiles: Sequence[Profile], feeding: Feeding, scratch: Scratch) -> list[CheckInput]:
    if samples := read_samples(model, profiles, feeding.inputs, feeding.test_file):
        return [given_input(model, sample, scratch) for sample in samples]
    points = [CheckPoint(_point(feeding.shapes, profiles))] if feeding.shapes else check_points(model, profiles)
    return scratch.check_inputs(model, points)


def _point(text: str, profiles: Sequence[Profile]) -> dict[str, Dims]:
    given = {name: shape.opt for name, shape in parse_profiles(text, None, None, None)[0].items()}
    for name in given:
        if name not in profiles[0]:
            raise InputError(f"--shapes: the model has no input '{name}'. {suggest(name, profiles[0])}")
    for profile in profiles:
        if within(point := {name: shape.opt for name, shape in profile.items()} | given, [profile]):
            return point
    taken = ", ".join(f"{name} {shape}" for name, shape in profiles[0].items())
    raise InputError(f"--shapes {text} is outside what the engines take ({taken}). Give shapes within that.")
