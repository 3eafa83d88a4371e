"""Repeating a recipe's build, with no search."""

from __future__ import annotations

import dataclasses
import math
import os
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from buildprof.builder.workers import BuilderChoice, Workers, parse_targets
from buildprof.engines.user_inputs import read_samples
from buildprof.graph.half import has_half
from buildprof.graph.loading import graph_digest, load_model
from buildprof.graph.model import Model
from buildprof.graph.profiles import complete_profiles
from buildprof.graph.rewrites.catalogue import REWRITES
from buildprof.graph.rewriting import rewritten
from buildprof.graph.simplifiers import SIMPLIFIERS
from buildprof.graph.variant import Piece, Variant
from buildprof.graph.weights import saved_digest
from buildprof.graph.workshop import Unworkable
from buildprof.records.errors import InputError, suggest
from buildprof.records.events import Blamed, Found, Outcome, RunFinished
from buildprof.records.files import StrPath
from buildprof.records.findings import Finding
from buildprof.records.folder import RunFolder
from buildprof.records.recipe import Recipe, file_of, model_file, read_recipe
from buildprof.records.settings import Settings, ready_to_build
from buildprof.records.trials import Subject, Trial
from buildprof.records.units import format_seconds, listed, parse_duration
from buildprof.search.attribution import read_from_log
from buildprof.search.context import Candidate, Context
from buildprof.search.failures import describe_failure

from .capacity import memory_limit
from .delivery import deliver, report_cache_use
from .outlining import record_outline
from .proof import WHEN_ENGINES_ARE_WRONG, Proof
from .result import Result
from .session import Job, Session, check_positive, check_tolerance, session


def build(
    recipe: StrPath,
    *,
    out: StrPath,
    model: StrPath | None = None,
    deadline: str | float | None = None,
    timing_cache: StrPath | None = None,
    plugins: Sequence[StrPath] = (),
    jobs: int | None = None,
    memory: str | int | None = None,
    builder: str | None = None,
    builder_python: StrPath | None = None,
    target: str | Sequence[str] | None = None,
    device: int | None = None,
    overwrite: bool = False,
    progress: bool = False,
    inputs: StrPath | None = None,
    tolerance: float | None = None,
    cold: bool = False,
) -> Result:
    """Repeat the build that `recipe` describes, on its own model or on `model`: the same graph with other weights.

    The arguments are the flags of `buildprof build`. Bad input raises InputError.
    """
    began = time.monotonic()
    path = Path(recipe) / "recipe.json" if Path(recipe).is_dir() else Path(recipe)
    stored = read_recipe(path)
    check_positive(jobs, "--jobs")
    check_tolerance(tolerance)
    seconds = None if deadline is None else parse_duration(deadline, "--deadline")
    settings, most_memory = _settings(stored, path, timing_cache, plugins), memory_limit(memory)
    RunFolder(Path(out)).check_free(resume=False, overwrite=overwrite, inputs=[path])
    choice = BuilderChoice(
        builder or stored.builder.kind,
        None if builder_python is None else os.fspath(builder_python),
        parse_targets(target) or (stored.builder.targets if builder in (None, "rtx") else ()),
        device,
        settings.plugins,
    )
    with closing(Workers(choice)) as workers:
        source = _source_model(stored, path, model)
        profiles, _ = complete_profiles(source, stored.profiles)
        samples = read_samples(source, profiles, inputs)
        info = workers.builder(began + (seconds or math.inf))
        job = Job(
            "build",
            source,
            profiles,
            settings,
            info,
            stored.budget_seconds,
            seconds,
            began,
            jobs or stored.jobs,
            most_memory,
            cold=cold,
        )
        with session(job, workers, Path(out), progress=progress, overwrite=overwrite, keep=(path,)) as run:
            run.gate.warm_up(len(stored.pieces))
            run.journal.emit(RunFinished(_replay(run, stored, path, Proof(run, samples, tolerance))))
    assert run.result
    return run.result


def _settings(recipe: Recipe, path: Path, timing_cache: StrPath | None, plugins: Sequence[StrPath]) -> Settings:
    """A recipe may come from anyone, so it can neither load a library nor choose a file to write."""
    if recipe.settings.plugins and not plugins:
        raise InputError(f"This recipe needs plugins ({listed(recipe.settings.plugins)}). Name each with --plugin.")
    for simplifier in recipe.simplifiers or ():
        if simplifier not in SIMPLIFIERS:
            raise InputError(f"{path} names the unknown simplifier '{simplifier}'. {suggest(simplifier, SIMPLIFIERS)}")
    for rewrite in recipe.rewrites:
        if rewrite.name not in REWRITES:
            raise InputError(f"{path} names the unknown rewrite '{rewrite.name}'. Upgrade buildprof.")
    for piece in recipe.pieces:
        file_of(path, piece.onnx)
    calibration = recipe.settings.calibration_cache
    return ready_to_build(
        replace(
            recipe.settings,
            timing_cache=None if timing_cache is None else os.fspath(timing_cache),
            plugins=tuple(map(os.fspath, plugins)),
            calibration_cache=calibration and str(file_of(path, calibration)),
        )
    )


def _source_model(recipe: Recipe, path: Path, given: StrPath | None) -> Model:
    recorded = model_file(path, recipe)
    if given is None and not recorded.exists():
        raise InputError(f"The recipe's model is no longer at {recorded}. Say where it is with --model.")
    model = load_model(recorded if given is None else Path(given))
    if graph_digest(model) != recipe.model.graph_digest or not model.nodes.keys() >= set(recipe.cuts):
        raise InputError(
            f"{model.source} is not the graph that this recipe was made for: only the weights may differ. "
            "Run buildprof diagnose on it."
        )
    return model


def _replay(run: Session, recipe: Recipe, path: Path, proof: Proof) -> Outcome:
    job = run.job
    context = Context(run.gate, job.builder, job.settings, job.budget, job.until, run.journal.emit, len(recipe.pieces))
    try:
        variant, pieces = _stored_pieces(run, recipe, path) or _remade_pieces(run, recipe)
    except Unworkable as reason:
        context.report("split_failed", f"The recipe does not suit this model: {reason}. Diagnose it anew.", "error")
        return "failed"

    known = [piece.seconds for piece in recipe.pieces] if len(pieces) == len(recipe.pieces) else [0.0] * len(pieces)
    order = sorted(range(len(pieces)), key=lambda at: -known[at])
    trials = (
        Trial(
            f"piece {at + 1} of {len(pieces)}",
            pieces[at].subject,
            job.settings,
            math.inf,
            "piece",
            cpu_bound=recipe.share_gpu,
        )
        if len(pieces) > 1
        else Trial("the recipe", pieces[at].subject, job.settings, math.inf)
        for at in order
    )
    results = [result for _, result in sorted(zip(order, context.run_all(trials), strict=True))]
    report_cache_use(run)
    for piece, result in zip(pieces, results, strict=True):
        if result.status in ("timeout", "stopped"):
            context.report(
                "deadline_reached", "The deadline passed before the build ended. Give a longer one.", "error"
            )
            return "over_budget"
        if not result.built:
            run.journal.emit(Found(describe_failure(result, piece.model)))
            return "failed"

    jobs = context.jobs_for(pieces, cpu_bound=recipe.share_gpu)
    winner = Candidate("the recipe", variant, job.settings, pieces, results, jobs, recipe.entry_casts)
    winner = dataclasses.replace(winner, check=(check := proof.check(winner)))
    if check.wrong:
        context.report("no_right_engine", f"{check.note} {WHEN_ENGINES_ARE_WRONG}", "error")
        return "failed"
    slowest = max(range(len(pieces)), key=lambda at: results[at].seconds)
    run.journal.emit(Blamed(read_from_log(results[slowest], pieces[slowest].model, fits=winner.seconds <= job.budget)))
    deliver(run, winner, recipe.cuts if len(pieces) == len(recipe.pieces) else None)
    with context.dispensable("Mapping the model"):
        record_outline(run, winner, None)
    if winner.seconds > job.budget:
        cache = " The recipe's time was with a warm timing cache." if recipe.warm_timing_cache else ""
        took = f"{format_seconds(winner.seconds)}, where the recipe took {format_seconds(recipe.build_seconds)}"
        run.journal.emit(Found(Finding("slower_than_recipe", f"This build took {took}.{cache}")))
    return "built"


def _stored_pieces(run: Session, recipe: Recipe, path: Path) -> tuple[Variant, list[Piece]] | None:
    """The ONNX beside the recipe, if it is untouched and was made from these very weights."""
    job, files = run.job, [file_of(path, piece.onnx) for piece in recipe.pieces]
    stored = list(zip(files, recipe.pieces, strict=True))
    if job.model.source_digest != recipe.model.digest or any(saved_digest(file) != it.digest for file, it in stored):
        return None
    pieces = []
    for file, piece in stored:
        model = load_model(file, hashed=False)
        pieces.append(
            Piece(Subject(file, piece.digest, piece.profiles, model.size, model.weight_bytes), model, range(0))
        )
    if job.converts_to_half and not any(has_half(piece.model) for piece in pieces):
        return None  # they were made for a builder with an FP16 flag
    return Variant(job.model, job.profiles, run.workshop(), recipe.simplifiers, recipe.rewrites), pieces


def _remade_pieces(run: Session, recipe: Recipe) -> tuple[Variant, list[Piece]]:
    job = run.job
    if recipe.simplifiers is None:
        variant = Variant(job.model, job.profiles, run.workshop())
    else:
        variant = run.prepared(job.profiles, recipe.simplifiers, math.inf)
    for rewrite in recipe.rewrites:
        attempt = rewritten(variant, rewrite.name, rewrite.nodes)
        if attempt is None:
            raise Unworkable(f"the rewrite '{rewrite.name}' no longer applies")
        attempt.verify()
        variant = attempt.variant
    pieces = variant.pieces(
        variant.cuts_at(recipe.cuts, job.model) if recipe.cuts else [], entry_casts=recipe.entry_casts
    )
    if len(pieces) > 1 and (caveat := variant.verify(pieces)):
        run.journal.emit(Found(Finding("pieces_unchecked", caveat)))
    return variant, pieces
