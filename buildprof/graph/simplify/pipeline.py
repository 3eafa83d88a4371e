"""Pinning, simplifying and folding a model. A simplifier that misbehaves is set aside, and the others go on."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import onnx
from onnx import ModelProto

from buildprof.schema.events import Emit, Found, Simplified
from buildprof.schema.findings import Finding
from buildprof.schema.shapes import Profile
from buildprof.util.errors import is_disk_full
from buildprof.util.subprocess_call import SubprocessFailed, SubprocessTimedOut
from buildprof.util.units import format_bytes

from ..dataflow import Dataflow
from ..io.weights import ModelFile
from ..model import Model, graph_like, model_like
from ..ops import op_counts
from ..reference.check_inputs import CheckInput
from ..reference.check_points import check_points
from ..reference.graph_check import compare_variant
from ..reference.tolerances import graph_tolerance
from ..scratch import Scratch
from ..shapes.profiles import pinned, profile_points
from ..shapes.tensor_table import without_stale_shapes
from ..variant import Variant
from ..walk import all_nodes
from .node_origins import traced
from .simplifiers import SIMPLIFIERS, simplify_file

_BLOAT_ALLOWED_BYTES = 16 << 20
_BLOAT_ALLOWED_SHARE = 0.1


class _SetAside(Exception):
    """The message completes the sentence "It ..."."""


@dataclass(frozen=True)
class Preparation:
    model: Model
    profiles: tuple[Profile, ...]
    scratch: Scratch
    emit: Emit
    keep_tensor_names: bool = False
    _unchecked: list[str] = field(default_factory=list)

    def run(self, simplifiers: Sequence[str], seconds: float) -> Variant:
        until = time.monotonic() + seconds
        model = pinned(without_stale_shapes(self.model), profile_points(self.profiles))
        kept = []
        for simplifier in filter(SIMPLIFIERS.__contains__, simplifiers):
            began, before = time.monotonic(), model
            try:
                model = self._simplify(model, simplifier, until)
                kept.append(simplifier)
            except Exception as error:  # whatever a simplifier hands back, the run can do without it
                if is_disk_full(error):
                    raise
                if self.scratch.subproc.closed:  # the run has no more use for it
                    break
                self.emit(Found(_set_aside(simplifier, error)))
            old, new = (op_counts(all_nodes(it.proto.graph)) for it in (before, model))
            removed = dict((old - new).most_common())
            took = round(time.monotonic() - began, 3)
            self.emit(Simplified(simplifier, took, before.size, model.size, simplifier in kept, removed))
        variant = Variant(model, self.profiles, self.scratch, tuple(kept))
        variant.unchecked = bool(self._unchecked)
        return variant

    def _simplify(self, model: Model, simplifier: str, until: float) -> Model:
        subproc = self.scratch.subproc
        source = self.scratch.graph_file(model.with_weights_as_inputs())
        target = source.with_suffix(".simplified.onnx")
        # Half of what is left, so that one that hangs leaves time for the rest.
        subproc.call((until - time.monotonic()) / 2, simplify_file, simplifier, source, target)
        growth = target.stat().st_size - source.stat().st_size
        if growth > max(_BLOAT_ALLOWED_BYTES, _BLOAT_ALLOWED_SHARE * self.model.weight_bytes):
            raise _SetAside(f"bloated the weights by {format_bytes(growth)}")
        simplified = traced(model, self._with_contract_of(model, onnx.load(target)))
        if simplified.proto.graph.node == model.proto.graph.node and _same_constants(simplified, model):
            return model
        if self.keep_tensor_names and not Dataflow(simplified).position.keys() <= Dataflow(model).position.keys():
            raise _SetAside("renamed tensors, which the calibration cache knows by name")
        onnx.save(simplified.proto, target)
        inputs = self._small_inputs(until)
        if failed := next((it for it in inputs if it.too_large or it.endless), None):
            raise _SetAside(f"could not be checked, since {failed.why_no_reference}")
        if refused := next((it for it in inputs if not it.expected), None):
            message = (
                f"The simplified model was not compared with the original, because {refused.why_no_reference}. "
                "Its engine is delivered only if a run of it matches."
            )
            self._unchecked.append(simplifier)
            self.emit(Found(Finding("simplification_unchecked", message)))
            return simplified
        original, tolerance = ModelFile(self.model.source), graph_tolerance(self.model)
        try:
            mismatch = subproc.call(
                (until - time.monotonic()) * 0.75, compare_variant, original, target, inputs, tolerance
            )
        except SubprocessFailed as problem:
            raise _SetAside(f"could not be checked, since onnxruntime {problem}") from None
        if mismatch:
            raise _SetAside(f"changed the outputs ({mismatch})")
        return simplified

    def _small_inputs(self, until: float) -> list[CheckInput]:
        """Enough to show a size that was baked in, where the largest shapes may take minutes."""
        points = sorted(check_points(self.model, self.profiles), key=lambda it: it.values)
        small = [*[it for it in points if not it.odd][:2], *(it for it in points if it.odd)]
        return replace(self.scratch, until=until).check_inputs(self.model, small)

    @staticmethod
    def _with_contract_of(model: Model, result: ModelProto) -> ModelProto:
        """The simplifier's nodes, between the model's own inputs and outputs."""
        old, new = model.proto.graph, result.graph
        if [value.name for value in new.output] != [value.name for value in old.output]:
            raise _SetAside("changed the names or the order of the outputs")
        if domains := {node.domain for node in all_nodes(new)} - {"", *(it.domain for it in model.proto.opset_import)}:
            raise _SetAside(f"brought in operators from {', '.join(sorted(domains))}")
        graph = graph_like(old, node=new.node, initializer=new.initializer, sparse_initializer=new.sparse_initializer)
        return model_like(model.proto, graph)


def _set_aside(simplifier: str, error: Exception) -> Finding:
    problem = error if isinstance(error, _SetAside | SubprocessFailed) else f"gave an unusable model ({error!r})"
    is_late = isinstance(error, SubprocessTimedOut)
    remedy = "a longer --deadline gives it more time" if is_late else "nothing needs doing"
    message = f"{simplifier} was set aside: it {problem}. The run goes on without it; {remedy}."
    return Finding("simplifier_set_aside", message)


def _same_constants(one: Model, other: Model) -> bool:
    first, second = ({tensor.name: tensor for tensor in it.proto.graph.initializer} for it in (one, other))
    return first == second
