"""Putting the winning engines, their ONNX and the recipe into the run folder."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from buildprof.engines.bindings import compare_bindings, model_bindings
from buildprof.frontends.writing import equivalent_commands
from buildprof.graph.dataflow import shape_inputs
from buildprof.graph.io.load import graph_digest
from buildprof.graph.io.weights import saved_digest
from buildprof.graph.model import Model, dims_of
from buildprof.schema.bindings import Binding
from buildprof.schema.cures import Sharing
from buildprof.schema.events import Delivered, DeliveredPiece, Delivery, Found
from buildprof.schema.findings import Finding
from buildprof.schema.recipe import Recipe, RecipeBuilder, RecipeModel, RecipePiece, write_recipe
from buildprof.schema.settings import Settings
from buildprof.search.attempts import Attempt
from buildprof.transforms.base import encoded
from buildprof.util.files import copy_file, files_digest
from buildprof.util.own_files import files_under

from .destination import Destination
from .manifest import write_deployment
from .placement import placed_pieces

BASELINE_ENGINE = "baseline.engine"
_CALIBRATION_CACHE = "calibration.cache"


def deliver(run: Destination, winner: Attempt) -> None:
    with run.folder.new_result() as staged:
        delivery, findings = _lay_out(run, staged, winner, run.folder.root)
        run.folder.list_result(staged)
        run.journal.emit(Delivered(delivery))
    for finding in (*findings, *_binding_findings(run.job.model, winner), *_sparsity_findings(winner)):
        run.journal.emit(Found(finding, of_the_delivery=True))


def keep_beside_the_result(run: Destination, attempt: Attempt) -> None:
    """The user's own engine is one file. Another is laid out like a result, in a folder of its own."""
    if attempt.is_the_users:
        with run.folder.writing(BASELINE_ENGINE) as partial:
            copy_file(run.folder.trial_engine(attempt.results[0].number), partial, link=True)
        finding = Finding("baseline_kept", f"The engine of your own build is {BASELINE_ENGINE}.", "note")
    else:
        name = "kept/" + re.sub(r"[^a-z0-9]+", "-", attempt.label.lower())
        staged = Path(tempfile.mkdtemp(dir=run.folder.work))
        _lay_out(run, staged, attempt, run.folder.root / name)
        for file in list(files_under(staged)):
            with run.folder.writing(f"{name}/{file.relative_to(staged).as_posix()}") as partial:
                file.replace(partial)
        what = "is one engine" if len(attempt.pieces) == 1 else "runs faster"
        finding = Finding("engine_kept", f"What '{attempt.label}' built {what}, so it is kept in {name}/.", "note")
    run.journal.emit(Found(finding))


def _lay_out(run: Destination, root: Path, winner: Attempt, home: Path) -> tuple[Delivery, list[Finding]]:
    """Whatever is written under `root` is moved to `home`."""
    job, variant, settings = run.job, winner.variant, winner.plan.settings
    assert variant
    delivered = placed_pieces(run, root, winner)
    if settings.calibration_cache:
        copy_file(Path(settings.calibration_cache), root / _CALIBRATION_CACHE)
        settings = replace(settings, calibration_cache=_CALIBRATION_CACHE)
    write_recipe(_recipe(run, root, home, winner, settings, delivered), root / run.folder.recipe.name)
    compiled = sum(not (build.after or (build.result and build.result.cached)) for build in winner.builds)
    # A sum or a maximum of measured times is a measurement; a schedule made from them is an estimate.
    is_a_sum_or_maximum = winner.jobs == 1 or winner.jobs == compiled == len(winner.builds)
    low, high = (None if is_a_sum_or_maximum else round(it, 3) for it in winner.seconds_range)
    delivery = Delivery(
        build_seconds=round(winner.seconds, 3),
        basis="measured" if is_a_sum_or_maximum else "estimated",
        jobs=winner.jobs,
        step=winner.label,
        settings=winner.plan.settings,
        simplified=bool(variant.simplifiers),
        warm_timing_cache=winner.began_warm,
        pieces=tuple(delivered),
        rewrites=tuple(rewrite.name for rewrite in variant.rewrites),
        profiles=variant.profiles,
        check=winner.check,
        cold_seconds=round(winner.cold_seconds, 3) if winner.began_warm else None,
        commands=_commands(run, winner, settings, delivered),
        shared_blocks=winner.plan.transform(Sharing),
        compiled=compiled if compiled < len(delivered) else None,
        low=low,
        high=high,
        also_done=tuple(it.did for it in winner.plan.transforms if it.did),
    )
    return delivery, write_deployment(root, job.model, job.options.builder, delivery, winner.pieces, _bindings(winner))


def _recipe(
    run: Destination, root: Path, home: Path, winner: Attempt, settings: Settings, delivered: Sequence[DeliveredPiece]
) -> Recipe:
    job, variant, sharing = run.job, winner.variant, winner.plan.transform(Sharing)
    assert variant and winner.made
    pieces, kinds_seen = [], set()
    for placed, piece in zip(delivered, winner.pieces, strict=True):
        # Shared blocks are always made anew from the model, so only an engine that may be refitted needs a digest.
        digest = "" if sharing else saved_digest(root / placed.onnx)
        entry = RecipePiece(placed.onnx, digest, piece.build_input.profiles, placed.seconds)
        if sharing and sharing.weights == "refit" and piece.twin and piece.twin.kind not in kinds_seen:
            kinds_seen.add(piece.twin.kind)
            engine_digest = files_digest([root / placed.engine])
            entry = replace(entry, engine=placed.engine, engine_digest=engine_digest, kind=piece.twin.kind)
        pieces.append(entry)
    return Recipe(
        model=RecipeModel(_relative(job.model.source, home), job.model.source_digest, graph_digest(job.model)),
        builder=RecipeBuilder(job.options.builder.kind, job.options.builder.version, job.options.builder.targets),
        settings=settings,
        profiles=variant.profiles,
        transforms=tuple(encoded(it.as_stored(winner.made)) for it in winner.plan.transforms),
        jobs=winner.jobs,
        budget_seconds=job.options.stated_budget,
        build_seconds=round(winner.seconds, 3),
        warm_timing_cache=winner.began_warm,
        compiler_bound=winner.proposal.compiler_bound,
        narrowed_numerics="numerics" in winner.plan.changes,
        kept_in_fp32=winner.plan.kept_in_fp32,
        pieces=tuple(pieces),
    )


def _bindings(winner: Attempt) -> list[tuple[Binding, ...]]:
    """What the builder reported for each piece. A refit changes none of it."""
    compiled = (build.after or build for build in winner.engines)
    return [build.result.bindings if build.result else () for build in compiled]


def _binding_findings(model: Model, winner: Attempt) -> list[Finding]:
    """A chain is judged from outside, as one engine. It is bound by name, so its order means nothing."""
    outputs, bindings = {value.name for value in model.proto.graph.output}, _bindings(winner)
    if not (all(bindings) and winner.variant):  # a resumed run may have built them long ago
        return []
    reported = [
        replace(binding, name=piece.tensors.get(binding.name, binding.name))
        for piece, own in zip(winner.pieces, bindings, strict=True)
        for binding in own
        if binding.name not in piece.model.weights
    ]
    if len(bindings) > 1:
        written = {it.name for it in reported if it.mode == "output"}
        inner = {(name, "input") for name in written} | {(name, "output") for name in written - outputs}
        outer = {it.name: it for it in reported if (it.name, it.mode) not in inner}
        order = {it.name: place for place, it in enumerate(model_bindings(model))}
        reported = sorted(outer.values(), key=lambda it: order.get(it.name, len(order)))
    return list(compare_bindings(model, reported, winner.variant.profiles).findings)


def _sparsity_findings(winner: Attempt) -> list[Finding]:
    sharing = winner.plan.transform(Sharing)
    if not (sharing and sharing.sparse and sharing.weights == "inputs"):
        return []
    message = (
        "The shared blocks use no sparse kernels: they take their weights as inputs, and the builder finds sparsity "
        "only in weights that it holds. For those kernels, build where engines can be refitted, or share no blocks."
    )
    return [Finding("sparsity_unused", message)]


def _commands(
    run: Destination, winner: Attempt, settings: Settings, delivered: Sequence[DeliveredPiece]
) -> dict[str, tuple[str, ...]]:
    """To be run in the run folder. No command builds an engine that takes its weights as inputs from a piece's ONNX."""
    if any(placed.weights for placed in delivered):
        return {}
    commands: dict[str, tuple[str, ...]] = {}
    for placed, piece, build in zip(delivered, winner.pieces, winner.engines, strict=True):
        dynamic = not all(isinstance(dim, int) for it in piece.model.inputs for dim in dims_of(it) or ())
        profiles = piece.build_input.profiles if dynamic or shape_inputs(piece.model) else ()
        own = replace(build.settings, calibration_cache=settings.calibration_cache)
        by_tool = equivalent_commands(
            placed.onnx, placed.engine, own, profiles, run.job.options.builder, windows=os.name == "nt"
        )
        commands = {tool: (*commands.get(tool, ()), command) for tool, command in by_tool.items()}
    return commands


def save_as_the_command_asked(run: Destination, path: Path, *, may_replace: bool) -> None:
    delivery = run.journal.run.delivery
    if delivery is None:
        return
    engine, problem = run.folder.root / delivery.pieces[0].engine, ""
    if len(delivery.pieces) > 1:
        problem = f"there are {len(delivery.pieces)} engines"
    elif path.exists() and not (may_replace and path.is_file() and not path.samefile(run.job.model.source)):
        problem = "it exists; --replace-engine replaces an engine there"
    elif not path.parent.is_dir():
        problem = "its folder does not exist here"
    else:
        try:
            copy_file(engine, path)
        except OSError as error:
            problem = error.strerror or "it cannot be written"
    if problem:
        finding = Finding("engine_not_saved", f"{path.name}, which the command names, was not written: {problem}.")
    else:
        finding = Finding("engine_saved", f"The engine is also in {path.name}, as the command asked.", "note")
    run.journal.emit(Found(finding))


def report_cache_use(run: Destination) -> None:
    if any(trial.result.timeline.cache.rejected for trial in run.journal.run.trials.values()):
        message = (
            f"The builder rejected the timing cache {run.job.options.settings.timing_cache or 'that runs share'}, and "
            "built without it. A cache suits one GPU and TensorRT version. The file was left as it is."
        )
        run.journal.emit(Found(Finding("timing_cache_rejected", message)))


def _relative(path: Path, root: Path) -> str:
    try:
        return Path(os.path.relpath(path, root.resolve())).as_posix()
    except ValueError:  # on another Windows drive
        return str(path)
