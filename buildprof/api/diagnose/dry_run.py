"""--dry-run: what diagnose would do, with nothing simplified, built or written."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from buildprof.graph.io.expansion_limits import may_never_end
from buildprof.graph.scratch import Scratch, TransformError
from buildprof.graph.variant import Variant
from buildprof.schema.findings import Finding
from buildprof.schema.settings import describe
from buildprof.search.job import Job
from buildprof.search.passes import facts_of
from buildprof.search.skip_reasons import cannot_apply, needs_a_budget
from buildprof.search.strategy import Strategy
from buildprof.util.errors import InputError
from buildprof.util.subprocess_call import Subprocess

from ..lifecycle.active_run import builder_findings
from .export_folder import find_export
from .job import diagnose_job
from .keywords import Request, request_from
from .several_models import inputs_in_order
from .starting_point import starting_point
from .surroundings import Company

_PIECE_COUNTS = (2, 4, 8)
_SECONDS_TO_FIND_SHAPES, _SECONDS_IF_IT_MAY_NEVER_END = 120.0, 10.0


def plans(paths: Sequence[Path], flags: dict[str, Any]) -> dict[str, Any]:
    """One model's plan; or for a folder or several files, theirs as `models`. `flags` has all the command's."""
    request = request_from(flags)
    if len(paths) < 2 and not any(map(os.path.isdir, paths)):
        return _plan_of(next(iter(paths), None), request, None)
    export, each = find_export(paths), []
    inputs = inputs_in_order(export, request)
    company = Company([export.models[name] for name in inputs], time.monotonic())
    try:
        for name, model in zip(inputs, company.models, strict=True):
            try:
                each.append({"name": name, **_plan_of(model, replace(request, inputs=inputs[name]), company)})
            except InputError as error:
                each.append({"name": name, "model": str(model), "error": str(error)})
    finally:
        company.workers.end()
    left = [{"model": str(path), "reason": reason} for path, reason in export.left.items()]
    return {"schema": 1, "models": each, "left_out": left}


def _plan_of(model: Path | None, request: Request, company: Company | None) -> dict[str, Any]:
    start = starting_point(model, request)
    with diagnose_job(start, request, company) as (job, _, findings):
        return _plan(start.model, start.strategy, job, findings)


def _plan(model: Path, strategy: Strategy, job: Job, findings: Sequence[Finding]) -> dict[str, Any]:
    options = job.options
    steps = [
        {
            "name": step.name,
            "action": step.action,
            "does": facts_of(step).does.format(model=step.model),
            "model": step.model,
            "changes": describe(step.changes(options.settings, options.builder)),
            "concedes": step.concedes,
            "reaches": step.reaches,
            "skipped": cannot_apply(step, options, first=not index, among=strategy.steps),
            "needs_a_budget": bool(index) and needs_a_budget(step, options),
        }
        for index, step in enumerate(strategy.steps)
    ]
    splits: list[dict[str, Any]] = []
    cannot_split = None
    if any(step["action"] == "split" and not step["skipped"] for step in steps):
        try:
            splits = list(_splits(job))
        except TransformError as reason:
            cannot_split = str(reason)
    data: dict[str, Any] = msgspec.to_builtins(
        {
            "schema": 1,
            "model": str(model),
            "nodes": job.model.size,
            "builder": str(options.builder),
            "budget_seconds": options.stated_budget,
            "deadline_seconds": job.deadline,
            "jobs": options.jobs,
            "profiles": job.profiles,
            "steps": steps,
            "splits": splits,
            "cannot_split": cannot_split,
            "findings": [*findings, *builder_findings(job)],
        }
    )
    return data


def _splits(job: Job) -> Iterator[dict[str, Any]]:
    seconds = _SECONDS_IF_IT_MAY_NEVER_END if may_never_end(job.model) else _SECONDS_TO_FIND_SHAPES
    until = min(job.options.until, time.monotonic() + seconds)
    with tempfile.TemporaryDirectory() as folder, closing(Subprocess(job.memory)) as subproc:
        variant = Variant(job.model, job.profiles, Scratch(Path(folder), subproc, until))
        variant.check_runs()
        planner = variant.planner
        counts = {min(count, job.options.max_pieces) for count in _PIECE_COUNTS}
        for cuts in sorted({tuple(planner.divide(0, planner.size, count)) for count in counts}, key=len):
            if not cuts:
                raise TransformError("it has no place where it can be cut")
            places = [{"before": variant.name_at(cut), "tensors": variant.flow.crossing(cut)} for cut in cuts]
            yield {"pieces": len(cuts) + 1, "cuts": places}
