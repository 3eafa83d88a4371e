"""A recipe as the only step of a search, and what lies beside it as a start for the store."""

from __future__ import annotations

from pathlib import Path

import msgspec

from buildprof.graph.fp16.converter import has_fp16
from buildprof.graph.io.load import load_model
from buildprof.graph.io.weights import saved_digest
from buildprof.graph.rewrites.catalogue import REWRITES
from buildprof.graph.simplify.simplifiers import SIMPLIFIERS, SIMPLIFIERS_IN_RECIPES
from buildprof.graph.variant import Piece, Variant
from buildprof.schema.cures import AppliedRewrite, Sharing
from buildprof.schema.options import Options
from buildprof.schema.recipe import Recipe, file_of
from buildprof.schema.trials import BuildInput
from buildprof.search.passes import import_all
from buildprof.transforms.base import Change, Materialized, Plan, Transforms, decoded
from buildprof.transforms.partition import Partition
from buildprof.transforms.rewrite import Rewrite
from buildprof.transforms.simplify import Simplify
from buildprof.util.errors import InputError, suggest
from buildprof.util.files import files_digest

from ..lifecycle.active_run import ActiveRun


def transforms_of(recipe: Recipe, path: Path) -> Transforms:
    import_all()
    try:
        transforms = tuple(map(decoded, recipe.transforms))
    except (KeyError, TypeError) as unknown:
        raise InputError(f"{path} names the unknown transform {unknown}. Upgrade buildprof.") from None
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not a whole recipe: {error}. Use the recipe.json that diagnose wrote.") from None
    for it in transforms:
        for name in set(it.simplifiers if isinstance(it, Simplify) else ()).difference(SIMPLIFIERS_IN_RECIPES):
            raise InputError(f"{path} names the unknown simplifier '{name}'. {suggest(name, SIMPLIFIERS)}")
        if isinstance(it, Rewrite) and it.name not in REWRITES:
            raise InputError(f"{path} names the unknown rewrite '{it.name}'. Upgrade buildprof.")
        is_miscut = isinstance(it, Partition) and len(it.cuts) + 1 != len(recipe.pieces)
        if is_miscut or (it.cuts_the_model and it is not transforms[-1]):
            raise InputError(f"{path} needs its cuts last, and one more piece than cuts. Undo the edit.")
    return transforms


def plan_of(recipe: Recipe, transforms: Transforms, options: Options) -> Plan:
    """For this builder, which may not be the recipe's."""
    narrowed = recipe.narrowed_numerics and "layer_precisions" not in options.builder.lacks
    changes = frozenset[Change](["numerics"] if narrowed else [])
    return Plan(tuple(it.for_builder(options) for it in transforms), options.settings, changes, recipe.kept_in_fp32)


def stored_files(run: ActiveRun, recipe: Recipe, path: Path, plan: Plan) -> Materialized | None:
    """The ONNX beside the recipe, if it is untouched, has the model's weights, and suits this builder."""
    job, stored = run.job, [(file_of(path, piece.onnx), piece) for piece in recipe.pieces]
    if (
        plan.compiles_repeats_once
        or any(it.suits_only_these_weights for it in plan.transforms)
        or job.options.traits.misreads_new_opsets
    ):
        return None
    if job.model.source_digest != recipe.model.digest or not all(
        it.digest == saved_digest(file) for file, it in stored
    ):
        return None
    pieces = []
    for file, piece in stored:
        model = load_model(file, hashed=False)
        pieces.append(
            Piece(BuildInput(file, piece.digest, piece.profiles, model.size, model.weight_bytes), model, range(0))
        )
    if job.converts_to_fp16 and not any(has_fp16(piece.model) for piece in pieces):  # made for another builder
        return None
    simplified = plan.transform(Simplify)
    rewrites = tuple(AppliedRewrite(it.name, it.nodes) for it in plan.transforms if isinstance(it, Rewrite))
    variant = Variant(job.model, job.profiles, run.scratch(), simplified.simplifiers if simplified else None, rewrites)
    return Materialized(variant, pieces)


def stored_engines(run: ActiveRun, recipe: Recipe, path: Path, plan: Plan, as_stored: Transforms) -> dict[str, Path]:
    """By their kind: the untouched ones beside the recipe, if this builder made them and can give them new weights."""
    builder, sharing = run.job.options.builder, plan.transform(Sharing)
    same_builder = (builder.kind, builder.version) == (recipe.builder.kind, recipe.builder.version)
    is_retrained = run.job.model.source_digest != recipe.model.digest
    if not (is_retrained and same_builder and sharing and sharing.weights == "refit" and plan.transforms == as_stored):
        return {}
    files = ((piece, file_of(path, piece.engine)) for piece in recipe.pieces if piece.kind)
    return {it.kind: file for it, file in files if file.is_file() and files_digest([file]) == it.engine_digest}
