"""The main job."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from buildprof.builder.workers import BuilderChoice, Workers, parse_targets
from buildprof.graph.loading import load_model
from buildprof.graph.profiles import complete_profiles
from buildprof.graph.simplifiers import SIMPLIFIERS
from buildprof.graph.variant import Variant
from buildprof.records.errors import InputError, suggest
from buildprof.records.events import Found, Outcome, RunFinished
from buildprof.records.findings import Finding
from buildprof.records.folder import RunFolder, default_folder
from buildprof.records.settings import Settings, ready_to_build
from buildprof.records.shapes import Profile, ShapeFlag, parse_profiles
from buildprof.records.units import format_seconds, parse_duration
from buildprof.search.context import Context
from buildprof.search.forms import Forms
from buildprof.search.ladder import Ladder
from buildprof.search.strategy import Concession, Strategy, load_strategy

from .delivery import deliver, report_cache_use
from .outlining import record_outline
from .reproducer import write_reproducer
from .result import Result
from .session import Job, Session, check_positive, default_jobs, memory_limit, session

StrPath = str | os.PathLike[str]
DEFAULT_MAX_PIECES = 64
_BUDGETS_IN_A_DEADLINE, _SHORTEST_DEADLINE = 4, 120.0
_MEASURE_AHEAD_AFTER = 0.6  # of the budget
_PREPARATION_SHARE, _SHORTEST_PREPARATION = 0.25, 30.0


def diagnose(
    model: StrPath,
    *,
    out: StrPath | None = None,
    budget: str | float = "10m",
    deadline: str | float | None = None,
    shapes: ShapeFlag = None,
    min_shapes: ShapeFlag = None,
    opt_shapes: ShapeFlag = None,
    max_shapes: ShapeFlag = None,
    settings: Settings | None = None,
    strategy: StrPath = "default",
    simplify: bool = True,
    locate: bool = False,
    allow: str | Sequence[str] = (),
    random_weights: bool = False,
    max_pieces: int = DEFAULT_MAX_PIECES,
    jobs: int | None = None,
    memory: str | int | None = None,
    builder: str = "auto",
    builder_python: StrPath | None = None,
    target: str | Sequence[str] | None = None,
    device: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Search for a build of `model` that fits `budget`, and write the engines, a recipe and reports to `out`.

    The arguments are the flags of `buildprof diagnose`. Numbers are seconds or bytes; for several profiles, give
    a list of shape texts. Bad input raises InputError. Not finding an engine raises nothing: see `Result.outcome`.
    """
    request = Request.of(
        model,
        budget=budget,
        deadline=deadline,
        given=parse_profiles(shapes, min_shapes, opt_shapes, max_shapes),
        settings=settings,
        strategy=strategy,
        allow=allow,
        max_pieces=max_pieces,
        jobs=jobs,
        memory=memory,
    )
    folder = Path(out) if out is not None else default_folder(request.model.stem, existing=resume or overwrite)
    RunFolder(folder).check_free(resume=resume, overwrite=overwrite, inputs=[request.model])
    with closing(request.start_workers(builder, builder_python, target, device)) as workers:
        job, findings = request.job(workers)
        with session(job, workers, folder, progress=progress, overwrite=overwrite, resume=resume) as run:
            for finding in findings:
                run.journal.emit(Found(finding))
            _search(run, request, simplify=simplify, locate=locate, random_weights=random_weights)
    assert run.result
    return run.result


@dataclass(frozen=True)
class Request:
    """The arguments that can be checked without the model or a builder."""

    model: Path
    budget: float
    deadline: float
    given: list[Profile]
    settings: Settings
    strategy_name: str
    strategy: Strategy
    allowed: frozenset[str]
    max_pieces: int
    jobs: int | None
    memory: int
    began: float

    @staticmethod
    def of(
        model: StrPath,
        *,
        budget: str | float,
        deadline: str | float | None,
        given: list[Profile],
        settings: Settings | None,
        strategy: StrPath,
        allow: str | Sequence[str],
        max_pieces: int,
        jobs: int | None,
        memory: str | int | None,
    ) -> Request:
        check_positive(jobs, "--jobs")
        check_positive(max_pieces, "--max-pieces")
        seconds = parse_duration(budget, "--budget")
        default_deadline = max(_BUDGETS_IN_A_DEADLINE * seconds, _SHORTEST_DEADLINE)
        return Request(
            Path(model),
            seconds,
            default_deadline if deadline is None else parse_duration(deadline, "--deadline"),
            given,
            ready_to_build(settings or Settings()),
            os.fspath(strategy),
            load_strategy(os.fspath(strategy)),
            _concessions(allow),
            max_pieces,
            jobs,
            memory_limit(memory),
            time.monotonic(),
        )

    def start_workers(
        self, builder: str, python: StrPath | None, target: str | Sequence[str] | None, device: int | None
    ) -> Workers:
        interpreter = None if python is None else os.fspath(python)
        return Workers(BuilderChoice(builder, interpreter, parse_targets(target), device, self.settings.plugins))

    def job(self, workers: Workers) -> tuple[Job, list[Finding]]:
        """The model is loaded while the builder starts, so that a bad one is reported without that wait."""
        model = load_model(self.model)
        profiles, findings = complete_profiles(model, self.given)
        builder = workers.builder(self.began + max(self.deadline, _SHORTEST_PREPARATION))
        job = Job(
            "diagnose",
            model,
            profiles,
            self.settings,
            builder,
            self.budget,
            self.deadline,
            self.began,
            self.jobs or default_jobs(builder),
            self.memory,
            self.strategy_name,
        )
        return job, findings


def _search(run: Session, request: Request, *, simplify: bool, locate: bool, random_weights: bool) -> None:
    job = run.job
    wants_simplified = simplify and any(step.model == "simplified" for step in request.strategy.steps)
    seconds = max(_PREPARATION_SHARE * request.deadline, _SHORTEST_PREPARATION)

    def prepare(profiles: tuple[Profile, ...]) -> Variant:
        return run.prepared(profiles, list(SIMPLIFIERS) if simplify else [], seconds)

    forms = Forms(Variant(job.model, job.profiles, run.workshop()), Future(), prepare)
    if wants_simplified:
        threading.Thread(target=_prepare, args=(forms,), daemon=True).start()
    else:
        forms.prepared.set_result(forms.original)
    context = Context(
        run.gate,
        job.builder,
        job.settings,
        job.budget,
        job.until,
        run.journal.emit,
        request.max_pieces,
        request.allowed,
        locate,
    )
    ladder = Ladder(context, request.strategy.steps, forms)
    # Once a miss looks possible, find the shapes that probes will need.
    measuring = threading.Timer(_MEASURE_AHEAD_AFTER * job.budget, _measure_ahead, [forms.original])
    measuring.start()
    try:
        ladder.climb()
    finally:
        measuring.cancel()
        if ladder.best:
            deliver(run, ladder.best)
        with context.dispensable("Mapping the model"):
            record_outline(run, ladder.best, ladder.inquiry)
    if ladder.inquiry:
        with context.dispensable("Writing culprit.onnx"):
            write_reproducer(run, ladder.inquiry, random_weights=random_weights)
    report_cache_use(run)
    outcome: Outcome = "built" if ladder.fits else "failed" if ladder.failed and not ladder.best else "over_budget"
    if outcome == "over_budget" and context.seconds_left <= 0:
        deadline = format_seconds(request.deadline)
        context.report(
            "deadline_reached", f"The deadline of {deadline} ended the search. --resume with a longer one goes on."
        )
    run.journal.emit(RunFinished(outcome))


def _prepare(forms: Forms) -> None:
    """Runs beside the first trial, which needs nothing from it."""
    try:
        forms.prepared.set_result(forms.prepare(forms.original.profiles))
    except Exception as error:
        forms.prepared.set_exception(error)


def _measure_ahead(variant: Variant) -> None:
    with contextlib.suppress(Exception):  # whoever needs the shapes will meet the problem, if the run goes on
        _ = variant.table


def _concessions(allow: str | Sequence[str]) -> frozenset[str]:
    names = {
        name.strip().lower() for text in ([allow] if isinstance(allow, str) else allow) for name in text.split(",")
    }
    for name in names - {"", *get_args(Concession)}:
        raise InputError(f"--allow: '{name}' is not something to allow. {suggest(name, get_args(Concession))}")
    return frozenset(names)
