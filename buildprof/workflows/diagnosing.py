"""The main job."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path

from buildprof.engines.user_inputs import read_inputs
from buildprof.graph.simplifiers import SIMPLIFIERS
from buildprof.graph.variant import Variant
from buildprof.records.events import Found, Outcome, RunFinished
from buildprof.records.folder import RunFolder, default_folder
from buildprof.records.settings import Settings
from buildprof.records.shapes import Profile, ShapeFlag, parse_profiles
from buildprof.records.units import format_seconds
from buildprof.search.context import Context
from buildprof.search.forms import Forms
from buildprof.search.ladder import Ladder

from .delivery import Deliverer, report_cache_use
from .outlining import record_outline
from .proof import WHEN_ENGINES_ARE_WRONG, Proof
from .reproducer import write_reproducer
from .request import Request, StrPath
from .result import Result
from .session import Session, check_tolerance, session

DEFAULT_MAX_PIECES = 64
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
    first: bool = False,
    inputs: StrPath | None = None,
    tolerance: float | None = None,
    cold: bool = False,
) -> Result:
    """Search for a build of `model` that fits `budget`, and write the engines, a recipe and reports to `out`.

    The arguments are the flags of `buildprof diagnose`. Numbers are seconds or bytes; for several profiles, give
    a list of shape texts. Bad input raises InputError. Not finding an engine raises nothing: see `Result.outcome`.
    """
    check_tolerance(tolerance)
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
        job, findings = request.job(workers, cold=cold)
        feeds = [] if inputs is None else read_inputs(Path(inputs), job.model, job.profiles)
        with session(job, workers, folder, progress=progress, overwrite=overwrite, resume=resume) as run:
            for finding in findings:
                run.journal.emit(Found(finding))
            proof = Proof(run, feeds, tolerance)
            _search(run, request, proof, simplify=simplify, locate=locate, first=first, random_weights=random_weights)
    assert run.result
    return run.result


def _search(
    run: Session, request: Request, proof: Proof, *, simplify: bool, locate: bool, first: bool, random_weights: bool
) -> None:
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
        first,
        proof.check,
        deliver := Deliverer(run),
    )
    ladder = Ladder(context, request.strategy.steps, forms)
    standing = ladder.standing
    # Once a miss looks possible, find the shapes that probes will need.
    measuring = threading.Timer(_MEASURE_AHEAD_AFTER * job.budget, _measure_ahead, [forms.original])
    measuring.start()
    try:
        ladder.climb()
    finally:
        measuring.cancel()
        if standing.best:
            deliver(standing.best)
        with context.dispensable("Mapping the model"):
            record_outline(run, standing.best, standing.inquiry)
    if standing.inquiry:
        with context.dispensable("Writing culprit.onnx"):
            write_reproducer(run, standing.inquiry, random_weights=random_weights)
    report_cache_use(run)
    nothing_works = not standing.best and (standing.failed or bool(standing.wrong))
    outcome: Outcome = "built" if standing.fits else "failed" if nothing_works else "over_budget"
    if nothing_works and standing.wrong:
        context.report("no_right_engine", WHEN_ENGINES_ARE_WRONG, "error")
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
