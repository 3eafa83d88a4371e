"""The main job, for one model."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace
from rich.console import Console

from buildprof.artifacts.delivery import save_as_the_command_asked
from buildprof.artifacts.reproducer import Problem, write_reproducer
from buildprof.graph.io.load import load_model
from buildprof.graph.shapes.export_configs import config_files
from buildprof.graph.variant import Variant
from buildprof.report.terminal import NOTHING_HAS_CHANGED, plain, print_verdict
from buildprof.schema.events import Found, Outcome, RunFinished
from buildprof.schema.findings import Finding
from buildprof.schema.reporter import Reporter
from buildprof.schema.trials import Trial, TrialResult
from buildprof.search.build_pace import clearly_past
from buildprof.search.outcomes import conclude
from buildprof.search.passes import facts_of, propose
from buildprof.search.strategy import Step
from buildprof.store.run_folder import RunFolder, default_folder
from buildprof.util.files import StrPath
from buildprof.util.units import format_seconds
from buildprof.validate.engine_check import LatencyOptions
from buildprof.validate.user_inputs import read_samples

from ..lifecycle.active_run import ActiveRun, start_run
from ..lifecycle.searching import search
from ..lifecycle.validator import Validator
from ..report import open_run
from ..result import Result
from .job import diagnose_job
from .keywords import Request
from .known_plan import KnownPlan, known_builder
from .same_folder import request_digest, standing_result
from .starting_point import StartingPoint, starting_point
from .surroundings import Company

_PREPARATION_SHARE, _SHORTEST_PREPARATION = 0.25, 30.0
_LONGEST_PREPARATION = 1200.0  # with no deadline; a simplifier may hang


def diagnose(model: StrPath | None, request: Request, company: Company | None = None) -> Result:
    start, out, resume, overwrite = starting_point(model, request), request.out, request.resume, request.overwrite
    keep = tuple(Path(path) for path in (request.log, request.inputs, start.test_run.test_file) if path)
    looking = ThreadPoolExecutor(1)
    digest = looking.submit(request_digest, start, request, (*keep, *config_files(start.model)))
    looking.shutdown(wait=False)
    update, loaded, may_replace = False, None, request.replace_engine or overwrite
    if out is not None:
        folder = RunFolder(Path(out))
        update = folder.has_begun and not (resume or overwrite)
        folder.check_free(resume=resume or update, overwrite=overwrite, inputs=[start.model, *keep])
        loaded = load_model(start.model) if update else None
        if loaded and (standing := standing_result(folder, start, loaded, digest.result())):
            if request.progress:
                print_verdict(Console(highlight=False), open_run(folder), folder.root)
                Console(stderr=True).print(plain(NOTHING_HAS_CHANGED), soft_wrap=True)
            return standing
        may_replace |= bool(update and start.engine and folder.is_a_copy_of_the_result(start.engine))
    with diagnose_job(
        start, request, company, loaded, lambda model: None if request.cold else known_builder(digest.result(), model)
    ) as (job, workers, findings):
        samples = read_samples(job.model, job.profiles, request.inputs, start.test_run.test_file)
        if out is None:
            out = default_folder(start.model.stem, job.model.source_digest, resume=resume, overwrite=overwrite)
        with start_run(
            job,
            workers,
            Path(out),
            progress=request.progress,
            verbose=request.verbose,
            overwrite=overwrite,
            resume=resume,
            update=update,
            keep=keep,
        ) as run:
            for finding in findings:
                run.journal.emit(Found(finding))
            timing = LatencyOptions(start.test_run.iterations, start.test_run.cuda_graph)
            validator = Validator(run, samples, request.tolerance, timing)
            outcome = _search(run, start, validator, digest.result(), real_weights=request.real_weights)
            if start.engine:
                save_as_the_command_asked(run, start.engine, may_replace=may_replace)
            run.journal.emit(RunFinished(outcome))
            run.folder.note_request(digest.result())
    assert run.result
    return run.result


def _search(run: ActiveRun, start: StartingPoint, validator: Validator, digest: str, *, real_weights: bool) -> Outcome:
    steps, reporter, deadline = start.strategy.steps, Reporter(run.journal.emit), run.job.deadline or math.inf
    if run.job.options.always_locate and not any(facts_of(step).only_explains for step in steps):
        steps = (*steps, Step("locate", "locate"))
    store = run.store(
        max(_PREPARATION_SHARE * deadline, _SHORTEST_PREPARATION) if run.job.deadline else _LONGEST_PREPARATION
    )
    if start.logged:
        _adopt(run, start.logged, store.original)
    known, options = run.cache and KnownPlan(run, run.cache, steps), run.job.options
    wants_a_search = options.always_locate or options.finish_baseline or real_weights
    wants_a_search |= start.logged is not None or any(step.from_command for step in steps)
    repeated = known.repeat(store, validator) if known and not wants_a_search else None
    scheduler = repeated or search(run, store, validator, steps, propose)
    seen = scheduler.seen
    outcome = conclude(seen, scheduler.agenda, reporter)
    if outcome == "over_budget" and seen.seconds_left <= 0:
        message = f"The deadline of {format_seconds(deadline)} ended the search. --resume with a longer one goes on."
        reporter.report("deadline_reached", message)
    if repeated:
        return outcome
    if known and seen.best and outcome == "built":
        with reporter.surviving_errors("Remembering the plan"):
            known.remember(seen.best, digest)
    if found := seen.diagnosis:
        with reporter.surviving_errors("Writing culprit.onnx"):
            problem = Problem(found.variant, found.result, found.bottleneck, found.blamed)
            probe = scheduler.diagnostician.new_probe_runner(scheduler.explaining_until).run
            write_reproducer(run, problem, probe, real_weights=real_weights)
    return outcome


def _adopt(run: ActiveRun, logged: TrialResult, original: Variant) -> None:
    """The executor will answer the first trial from the log, if that shows it to be past the budget."""
    options, forecast = run.job.options, logged.timeline.forecast
    stopped_by_forecast = forecast is not None and clearly_past(forecast, options.budget, options.settings)
    if logged.status in ("built", "stopped") and (logged.seconds >= options.budget or stopped_by_forecast):
        trial = Trial("as given, from the log", original.whole().build_input, options.settings, options.budget)
        overran = logged.seconds >= options.budget
        run.executor.adopt(
            trial, replace(logged, status="timeout" if overran else "stopped", stopped_by_forecast=not overran)
        )
        message = f"The log's build ran for {format_seconds(logged.seconds)} and cannot fit, so it was not repeated."
        run.journal.emit(Found(Finding("trial_from_log", message, "note")))
