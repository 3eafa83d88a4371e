"""The job that `diagnose` was asked for. What can be checked without the model or a builder is checked first."""

from __future__ import annotations

import functools
import importlib.util
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from buildprof.executor.pool_protocol import Pool
from buildprof.executor.worker_pool import Workers
from buildprof.graph.io.load import read_model
from buildprof.graph.model import Model
from buildprof.graph.simplify.simplifiers import SIMPLIFIERS
from buildprof.schema.findings import Finding
from buildprof.schema.options import Options
from buildprof.schema.traits import traits_of
from buildprof.schema.trials import BuilderInfo
from buildprof.search.job import Job, end_of_building
from buildprof.search.strategy import ALLOWABLE
from buildprof.util.errors import InputError, suggest
from buildprof.util.files import files_digest
from buildprof.util.units import parse_duration

from ..lifecycle.capacity import check_positive, default_jobs, jobs_on_a_gpu, memory_limit
from ..lifecycle.validator import check_tolerance
from .head_start import head_start
from .keywords import Request
from .starting_point import StartingPoint
from .surroundings import Company, Surroundings

_BUDGETS_IN_A_DEADLINE, _SHORTEST_DEADLINE = 4, 120.0
_MOST_A_DEFAULT_MOVES = 3  # for the time that the user's own build was paused
_SHORTEST_START = 30.0


@contextmanager
def diagnose_job(
    start: StartingPoint,
    request: Request,
    company: Company | None,
    loaded: Model | None = None,
    known_builder: Callable[[Model], BuilderInfo | None] = lambda model: None,
) -> Iterator[tuple[Job, Pool[Any], list[Finding]]]:
    """With its workers, which are closed afterwards, and what there is to say about its inputs."""
    began = company.began if company else time.monotonic()
    check_positive(request.jobs, "--jobs")
    check_positive(request.max_pieces, "--max-pieces")
    check_positive(request.max_data_size, "--max-data-size")
    check_tolerance(request.tolerance)
    budget = math.inf if request.budget is None else parse_duration(request.budget, "--budget")
    memory = None if request.memory is None else memory_limit(request.memory)
    comparisons = sum(step.from_command for step in start.strategy.steps)
    hard = None if request.deadline is None else parse_duration(request.deadline, "--deadline")
    has_a_default = hard is None and not request.baseline and math.isfinite(budget)  # a baseline runs to its end
    budgets = (_BUDGETS_IN_A_DEADLINE + comparisons) * (len(company.models) if company else 1)
    deadline = max(budgets * budget, _SHORTEST_DEADLINE) if has_a_default else hard
    allowed = _concessions(request.allow) | {"workspace" for it in start.findings if it.code == "workspace_not_meant"}
    pool = functools.partial(_workers, start, request.cluster, memory, cold=request.cold)
    with closing(company.workers.started_by(pool) if company else pool()) as workers, ExitStack() as stack:
        # The model is loaded while the builder starts, so that a bad one is reported without that wait.
        model, files = (loaded, []) if loaded else read_model(start.model)
        profiles, findings = Surroundings(request.inputs, company).profiles(model, start.profiles)
        started_by = began + max(deadline or math.inf, _SHORTEST_START)
        if company and start.model != company.models[0]:  # a head start for each would take the machine's memory
            workers.builder(started_by)
        jobs, most_memory = request.jobs, memory_limit(memory)
        early = head_start(model, profiles, workers, jobs or jobs_on_a_gpu(), most_memory, known_builder(model))
        references = stack.enter_context(early)
        model = loaded or replace(model, source_digest=files_digest(files))
        builder = workers.builder(started_by)
        options = Options(
            builder,
            traits_of(builder),
            start.settings,
            budget,
            end_of_building(began, hard or (deadline and _MOST_A_DEFAULT_MOVES * deadline), model),
            jobs or workers.slots or default_jobs(builder),
            began,
            end_of_building(began, deadline, model),
            max_pieces=request.max_pieces,
            max_data_size=request.max_data_size,
            simplifiers=tuple(SIMPLIFIERS) if request.simplify else (),
            allowed=allowed,
            always_locate=request.locate,
            first=request.first,
            finish_baseline=request.baseline,
            any_error_will_do=request.tolerance == math.inf,
        )
        strategy, cold = start.strategy_name, request.cold
        job = Job("diagnose", model, profiles, options, deadline, began, most_memory, strategy, cold, references)
        yield job, workers, [*start.findings, *findings]


def _workers(start: StartingPoint, cluster: str | None, memory: int | None, *, cold: bool) -> Pool[Any]:
    choice = replace(start.choice, plugins=start.settings.plugins)
    if cluster is None:
        return Workers(choice)
    if start.settings.timing_cache or choice.device is not None:
        raise InputError("Each node of a cluster has its own GPU and timing cache. Drop --device and --timing-cache.")
    if importlib.util.find_spec("distributed") is None:
        raise InputError('--cluster needs Dask. Install buildprof with that extra: pip install ".[cluster]".')
    from buildprof.executor.dask.pool import ClusterWorkers

    return ClusterWorkers(cluster, choice, memory=memory, cold=cold)


def _concessions(allow: str | Sequence[str]) -> frozenset[str]:
    names = {
        name.strip().lower() for text in ([allow] if isinstance(allow, str) else allow) for name in text.split(",")
    }
    for name in names - {"", *ALLOWABLE}:
        raise InputError(f"--allow: '{name}' is not something to allow. {suggest(name, ALLOWABLE)}")
    return frozenset(names)
