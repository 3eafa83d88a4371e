"""What one model's job takes from around it: shapes, and in a run of several, the workers and the clock."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from buildprof.executor.pool_protocol import Pool
from buildprof.graph.dataflow import shape_inputs
from buildprof.graph.model import Model, dims_of
from buildprof.graph.shapes.export_configs import unreadable_configs
from buildprof.graph.shapes.profiles import (
    Hint,
    Hints,
    complete_profile,
    dynamic_inputs,
    for_inputs_of,
    hints_by_dimension,
)
from buildprof.graph.shapes.runnable import runnable_profiles
from buildprof.graph.shapes.siblings import sizes_around
from buildprof.schema.findings import Finding
from buildprof.schema.shapes import LARGEST_DIM, Dims, Profile, ShapeRange
from buildprof.util.errors import InputError
from buildprof.util.files import StrPath
from buildprof.validate.user_inputs import read_inputs, shapes_of

from .export_folder import siblings_of


class SharedWorkers:
    """A pool that the first model to need one starts, and that outlasts each model's run."""

    def __init__(self) -> None:
        self._pool: Pool[Any] | None = None
        self._lock, self._has_ended = threading.Lock(), False

    def started_by(self, start: Callable[[], Pool[Any]]) -> Pool[Any]:
        with self._lock:
            if self._has_ended:
                raise KeyboardInterrupt
            self._pool = self._pool or start()
        return cast("Pool[Any]", self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def close(self) -> None:
        """One model is done with it."""

    def end(self) -> None:
        with self._lock:
            self._has_ended = True
            if self._pool:
                self._pool.close()


@dataclass(frozen=True)
class Company:
    """The models of one run."""

    models: Sequence[Path]  # in the order in which they are served
    began: float
    workers: SharedWorkers = field(default_factory=SharedWorkers)


@dataclass(frozen=True)
class Surroundings:
    inputs: StrPath | None = None
    company: Company | None = None

    def profiles(self, model: Model, given: Sequence[Profile]) -> tuple[tuple[Profile, ...], list[Finding]]:
        """From the flags, then --inputs, the sibling models and the configs. Only the rest is guessed."""
        others = [it.absolute() for it in self.company.models] if self.company else []
        siblings = [it for it in dict.fromkeys([*others, *siblings_of(model.source)]) if it != model.source]
        own = [for_inputs_of(model, it) for it in given] if self.company else list(given)
        if all(name in it for name in dynamic_inputs(model) for it in own or [{}]):
            return runnable_profiles(model, own)
        hints = sizes_around(model, given, siblings)
        if self.inputs and len(own) < 2 and (samples := shapes_in(Path(self.inputs), model)):
            partial = next(iter(own), {})
            found = {name: it.bounds for name, it in hints_by_dimension(model, partial, hints[0]).items()}
            hints[0] |= _to_hold(samples, complete_profile(model, partial, found), hints[0])
        profiles, findings = runnable_profiles(model, own, hints)
        for path in unreadable_configs(model.source):
            message = f"{path.name} is not a valid JSON object, so its sizes were not used. Repair it, or give shapes."
            findings.insert(0, Finding("config_unreadable", message))
        return profiles, findings


def shapes_in(inputs: Path, model: Model) -> list[dict[str, Dims]]:
    """Of each sample in the file. Empty if they are not this model's, which reading them for the check reports."""
    as_values, anything = shape_inputs(model), {}
    for value in model.inputs:
        dims = dims_of(value) or []
        rank = len(dims) if value.name not in as_values else dims[0] if dims and isinstance(dims[0], int) else 1
        anything[value.name] = ShapeRange((-LARGEST_DIM,) * rank, (0,) * rank, (LARGEST_DIM,) * rank)
    with contextlib.suppress(InputError):
        return [shapes_of(feeds, model) for feeds in read_inputs(inputs, model, [anything])]
    return []


def _to_hold(samples: Sequence[dict[str, Dims]], usual: Profile, hints: Hints) -> Hints:
    """A range grows to hold the samples, and is tuned for the first. A single size that was guessed gives way."""
    wider = {}
    for name, shape in usual.items():
        for axis, (low, opt, high) in enumerate(zip(*shape.points, strict=True)):
            sizes, hint = [it[name][axis] for it in samples], hints.get((name, axis))
            held = [*sizes, low, high] if hint or low < high else sizes
            if (bounds := (min(held), sizes[0], max(held))) != (low, opt, high) or (low == high and not hint):
                is_wider = (min(sizes), max(sizes)) != bounds[::2]
                other = hint.source if hint else "a guess" if is_wider else None
                wider[name, axis] = Hint(bounds, f"--inputs and {other}" if other else "--inputs")
    return wider
