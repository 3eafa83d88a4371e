"""The mended model as a file of its own, once it has been compared with the user's."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

from buildprof.util.subprocess_call import SubprocessFailed
from buildprof.util.units import counted, listed

from ..io.load import load_model
from ..io.weights import ModelFile, save_model
from ..model import Model
from ..reference.tolerances import graph_tolerance
from ..scratch import Mismatch, NotCompared, TransformError
from ..variant import Variant
from .apply import Mended, mended
from .catalogue import KINDS
from .mode_inputs import with_values_pinned
from .side_by_side import pairs_match, side_by_side

_MOST_NODES_NAMED = 3


class NothingToMend(TransformError):
    def __init__(self, declined: Mapping[str, str]) -> None:
        super().__init__("none of its nodes is of a kind that can be mended")
        self.declined = declined


class MendedVariant(Variant):
    """Its file is the source of the cures that start from it, so they are compared with a model that runs."""

    mended: Mended
    caveat = ""

    def account(self) -> str:
        """What was replaced, and what to change in the source."""
        lines = []
        for kind, nodes in self.mended.replaced.items():
            names = listed([f"'{name}' ({op})" for name, op in nodes.items()], _MOST_NODES_NAMED)
            lines.append(f"{names}: {kind.did}.")
            if advice := kind.in_the_source:
                lines.append(f"In the source: {advice[0].lower()}{advice[1:]}")
        count = counted(len({name for nodes in self.mended.replaced.values() for name in nodes}), "node")
        opening = f"TensorRT could not build the model as given, so buildprof replaced {count}."
        return " ".join(filter(None, (opening, *lines, self.caveat)))


def mended_variant(given: Variant, refused: Collection[str], pinned: Mapping[str, int]) -> MendedVariant:
    """Raises TransformError."""
    model = with_values_pinned(given.model, pinned) if pinned else given.model
    if not (result := mended(model, given.profiles, refused)).replaced:
        raise NothingToMend(result.declined)
    variant = MendedVariant(_as_a_file(result.model, given), given.profiles, given.scratch)
    variant.mended = result
    try:
        variant.caveat = _compare(variant, model, given)
    except NotCompared as reason:
        variant.unchecked, variant.caveat = True, f"It was not compared with yours: {reason}."
    except Mismatch as mismatch:
        how = str(mismatch).partition(": ")[2]
        if pinned or not _differs_only_by_rounding(result, given):
            raise Mismatch(f"the mended model was set aside, since {how}") from None
        variant.caveat = f"Each new node gives what yours does, but the model magnifies their rounding: {how}."
    return variant


def _differs_only_by_rounding(result: Mended, given: Variant) -> bool:
    """The phase of a Fourier transform, say, is anything at all where its magnitude is nearly zero."""
    if any(kind.loses_digits for kind in result.replaced):
        return False
    model, scratch = given.model, given.scratch
    source, graph = ModelFile(model.source), scratch.graph_file(side_by_side(model, result.model))
    inputs = given.inputs_to_compare_on(model, given.profiles, source, rests_on_proofs=True)
    try:
        return scratch.call(pairs_match, source, graph, [it for it in inputs if it.expected], graph_tolerance(model))
    except SubprocessFailed:
        return False


def _as_a_file(model: Model, given: Variant) -> Model:
    path = given.scratch.folder / f"mended-{model.digest[:16]}" / given.model.source.name
    path.parent.mkdir(exist_ok=True)
    save_model(model, path)
    loaded = load_model(path, hashed=False, checked=True)
    origins = {name: model.origins.get(name, (name,)) for name in loaded.origins}
    return dataclasses.replace(loaded, source_digest=model.digest, origins=origins)


def _compare(variant: MendedVariant, model: Model, given: Variant) -> str:
    """With `model`, or if onnxruntime cannot run that, with it once its types are repaired. Gives the caveat."""

    def compare_with(reference: Model) -> str:
        source = ModelFile(reference.source)
        inputs = given.inputs_to_compare_on(reference, given.profiles, source, rests_on_proofs=True)
        caveat = given.scratch.compare(source, [ModelFile(variant.model.source)], inputs, graph_tolerance(reference))
        return caveat or ""

    try:
        return compare_with(model if model is given.model else _as_a_file(model, given))
    except NotCompared:
        repaired = mended(model, given.profiles, (), [kind for kind in KINDS if kind.is_a_repair])
        if not repaired.replaced:
            raise
    is_all = repaired.model.digest == variant.mended.model.digest
    compare_with(variant.model if is_all else _as_a_file(repaired.model, given))
    return (
        "onnxruntime cannot run your file either, so there were no outputs to compare with: its types were repaired "
        f"only in ways that lose no value{'' if is_all else ', and the other changes match the repaired model'}."
    )
