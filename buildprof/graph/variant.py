"""One form of the user's model, as given or simplified, and the files made from it for trials."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from buildprof.schema.cures import AppliedRewrite
from buildprof.schema.shapes import Profile
from buildprof.schema.trials import BuildInput, StoredWeight
from buildprof.util.cores import in_threads
from buildprof.util.subprocess_call import SubprocessFailed, SubprocessOutOfMemory

from .dataflow import Dataflow
from .fp16.masks import huge_mask_constants, with_constants_clamped
from .io.weights import ModelFile, data_file_of, save_for_a_trial, save_without_weights
from .model import Model, copy_of
from .older_opset import in_older_forms
from .partition.control_flow_bodies import unwrapped_bodies
from .partition.cuts import CutPlanner, ranges_between
from .partition.subgraphs import Extractor, Subgraph, with_entry_casts
from .reference.check_inputs import CheckInput
from .reference.check_points import check_points
from .reference.tolerances import graph_tolerance
from .scratch import Mismatch, NotCompared, Scratch, TransformError
from .shapes.tensor_table import TensorTable, measure_tensors
from .structure.fingerprints import Structure
from .structure.recurrences import Recurrence, find_recurrences
from .walk import reachable, rename_tensors, writes

_MOST_WEIGHT_BYTES_FOR_ALL_SHAPES = 64 << 20


@dataclass(frozen=True)
class Twin:
    """What makes a piece's engine its own, where pieces of one kind are compiled once."""

    kind: str  # equal for pieces whose engines differ only in `weights`
    weights: Callable[[], tuple[StoredWeight, ...]]  # writes them to disk, if they are not there yet
    gets_them_by: Literal["built", "refit", "inputs"]
    file: Path | None = None  # of those weights that lie nowhere else in that form
    has_twins: bool = True  # a stem or a head has none


@dataclass(frozen=True)
class Piece:
    build_input: BuildInput  # what is built for it; twins share one
    model: Model  # as it is delivered
    span: range  # of the variant's data nodes; empty for a whole model
    unconverted: Model | None = None  # as it was cut, if the file was converted for the builder
    tensors: Mapping[str, str] = field(default_factory=dict)  # by binding, where the two names differ
    fp16: frozenset[str] = frozenset()  # bindings that are FP16 in the engine, and FP32 in the model
    twin: Twin | None = None
    fp32_layers: tuple[str, ...] = ()  # nodes of what is built, which the builder must not narrow
    data_sizes: tuple[str, ...] = ()  # inputs that are sizes, which an earlier piece computes from the data

    @property
    def is_repeated(self) -> bool:
        return self.twin is not None and self.twin.has_twins


class Variant:
    def __init__(
        self,
        model: Model,
        profiles: tuple[Profile, ...],
        scratch: Scratch,
        simplifiers: tuple[str, ...] | None = None,
        rewrites: tuple[AppliedRewrite, ...] = (),
    ) -> None:
        self.model, self.profiles, self.scratch = model, profiles, scratch
        self.simplifiers = simplifiers  # None: not even pinned
        self.rewrites = rewrites
        self.unchecked = False  # it was simplified, and onnxruntime could not compare that with the user's model
        self._measuring = threading.Lock()
        self._table: TensorTable | None = None

    def whole(self) -> Piece:
        model, subgraph = self.model, Subgraph(self.model, self.profiles)
        if self.simplifiers is not None or self.rewrites or self.as_built(subgraph).model is not model:
            return self.written(subgraph)
        as_given = BuildInput(model.source, model.digest, self.profiles, model.size, model.weight_bytes)
        return Piece(as_given, model, range(0))

    def reordered(self, flow: Dataflow, table: TensorTable) -> Variant:
        """The same model, with its nodes in the order of `flow`."""
        other = Variant(flow.model, self.profiles, self.scratch, self.simplifiers, self.rewrites)
        other.flow, other._table = flow, table
        return other

    def as_built(self, subgraph: Subgraph) -> Subgraph:
        """All graph work is done in the model's own precision. Only what goes to the builder is converted."""
        scratch, model = self.scratch, subgraph.model
        if scratch.builder_misreads_new_opsets:
            model = in_older_forms(model)
        elif scratch.fp16_converter:
            model = scratch.fp16_converter.converted(model, self.model, scratch.subproc, scratch.seconds_left)
        return Subgraph(model, subgraph.profiles)

    def with_masks_in_range(self, model: Model) -> Model:
        """Of this model or a part of it, which is to be built as one of several engines."""
        return with_constants_clamped(model, self._huge_mask_constants) if self.scratch.has_fp16_flag else model

    @cached_property
    def _huge_mask_constants(self) -> frozenset[str]:
        return huge_mask_constants(self.model)

    def keeping_in_fp32(self, user_nodes: Collection[str]) -> Variant:
        """It shares all that is known of the graph, which is the same until it is converted."""
        other, fp16_converter = copy.copy(self), self.scratch.fp16_converter
        kept = frozenset(user_nodes if self.scratch.has_fp16_flag else ())
        fp16_converter = fp16_converter and fp16_converter.keeping(user_nodes)
        other.scratch = replace(self.scratch, fp16_converter=fp16_converter, kept_in_fp32=kept)
        return other

    def written(self, subgraph: Subgraph, span: range = range(0), *, name: str = "", convert: bool = True) -> Piece:
        built = self.as_built(subgraph).model if convert else subgraph.model
        unconverted = None if built is subgraph.model else subgraph.model
        built = self.with_masks_in_range(built) if span else built
        file = save_for_a_trial(built, self.scratch.folder / f"{name}{built.digest[:16]}.onnx")
        build_input = BuildInput(
            file.path, built.digest, subgraph.profiles, subgraph.model.size, built.weight_bytes, file.weights_home
        )
        return Piece(build_input, built, span, unconverted)

    def _saved(self, model: Model) -> ModelFile:
        return save_without_weights(model, self.scratch.folder / f"{model.digest[:16]}.run.onnx")

    def file_to_run(self, piece: Piece) -> ModelFile:
        """As it is delivered, with the chain's names for its bindings."""
        if piece.twin:
            piece.twin.weights()
            proto = copy_of(piece.model.proto)
            rename_tensors(proto.graph, piece.tensors)
            return self._saved(piece.model.with_proto(proto))
        return ModelFile(piece.build_input.path, piece.build_input.weights_home)

    def _exact_file(self, piece: Piece) -> ModelFile:
        """FP16's rounding would hide a wrong cut or rewrite, so the conversion has a check of its own."""
        return self._saved(piece.unconverted) if piece.unconverted else self.file_to_run(piece)

    def discard(self, piece: Piece) -> None:
        """Free the disk space of a piece that will not be delivered."""
        for path in (piece.build_input.path, data_file_of(piece.build_input.path)):
            if path.parent == self.scratch.folder:
                path.unlink(missing_ok=True)

    @cached_property
    def flow(self) -> Dataflow:
        return Dataflow(self.model)

    @property
    def table(self) -> TensorTable:
        with self._measuring:
            self._table = self._table or self._measure()
            return self._table

    def _measure(self) -> TensorTable:
        graph = self.scratch.graph_file(self.model.proto)
        try:
            with contextlib.suppress(SubprocessOutOfMemory):
                return self.scratch.call(measure_tensors, self.model.source, graph, self.profiles, True)
            return self.scratch.call(measure_tensors, self.model.source, graph, self.profiles, False)
        except SubprocessFailed as problem:
            raise TransformError(f"finding the shapes of its tensors {problem}") from None

    @cached_property
    def planner(self) -> CutPlanner:
        return CutPlanner(self.flow, self.table)

    @cached_property
    def extractor(self) -> Extractor:
        return Extractor(self.flow, self.table, self.profiles)

    @cached_property
    def structure(self) -> Structure:
        return Structure(self.flow, self.table, self.recurrences)

    @cached_property
    def recurrences(self) -> list[Recurrence]:
        return find_recurrences(self.flow)

    def self_contained(self, positions: Collection[int]) -> list[int]:
        """`positions`, and the nodes before them whose tensors cannot be an engine's inputs."""
        flow, inside = self.flow, set(positions)

        def inseparable(at: int) -> Iterator[int]:
            for name in (*flow.reads[at], *flow.shape_reads[at]):
                source = flow.position.get(flow.shapes_taken.get(name, name))
                if source is not None and source not in inside and not self.planner.can_cross(name):
                    yield source

        return sorted(reachable(inside, inseparable))

    def subgraph(self, positions: Collection[int]) -> Subgraph:
        """Any set of data nodes as a model, to be built or run by itself."""
        flow, inside = self.flow, self.self_contained(positions)
        members = set(inside)
        outputs = []
        for at in inside:
            written = writes(flow.data_nodes[at])
            leaving = [name for name in written if name in flow.outputs or not members.issuperset(flow.readers[name])]
            outputs += leaving if leaving or any(flow.readers[name] for name in written) else written[:1]
        return self.extractor.extract(inside, outputs)

    def bodies(self, position: int) -> list[Variant]:
        """Each body of an If or Loop as a model of its own; none for another node."""
        subgraphs = unwrapped_bodies(self.subgraph([position]), self.flow.data_nodes[position])
        scratch = replace(self.scratch, fp16_converter=None)  # bodies stay in FP32
        return [Variant(subgraph.model, subgraph.profiles, scratch, ()) for subgraph in subgraphs]

    def positions_of(self, user_nodes: Collection[str]) -> list[int]:
        wanted, origins = set(user_nodes), self.model.origins
        return [at for at, node in enumerate(self.flow.data_nodes) if not wanted.isdisjoint(origins.get(node.name, ()))]

    def pieces(self, cuts: Collection[int], *, entry_casts: bool = False) -> list[Piece]:
        if not cuts:
            return [self.whole()]
        spans = ranges_between(cuts, len(self.flow))
        subgraphs = self.extractor.chain(spans)
        return list(map(self.written, map(with_entry_casts, subgraphs) if entry_casts else subgraphs, spans))

    def check_runs(self) -> None:
        """Raise TransformError before any time is spent on pieces that could never be verified."""
        if self.table.not_run:
            raise TransformError(
                f"pieces could not be checked, as onnxruntime cannot run the model ({self.table.not_run})"
            )

    def verify(self, pieces: Sequence[Piece], against: Piece | None = None, like: Model | None = None) -> str | None:
        """Raise TransformError unless the pieces, chained in onnxruntime, match the user's model, or `against`.

        They must be as close as the precisions of `like` allow. What is returned says which shapes were too large.
        """
        model, profiles, source = self.model, self.profiles, ModelFile(self.model.source)
        if against:
            model, profiles = against.unconverted or against.model, against.build_input.profiles
            source = self._exact_file(against)
        inputs = self.inputs_to_compare_on(model, profiles, source, rests_on_proofs=len(pieces) > 1)
        files = in_threads(self._exact_file, pieces)
        return self.scratch.compare(source, files, inputs, graph_tolerance(like or self.model))

    def inputs_to_compare_on(
        self, model: Model, profiles: Sequence[Profile], source: ModelFile, rests_on_proofs: bool
    ) -> list[CheckInput]:
        """A change that rests on proved sizes, and is wrong, shows at odd sizes as well as at large ones."""
        points, inputs = check_points(model, profiles), []
        if rests_on_proofs and model.weight_bytes > _MOST_WEIGHT_BYTES_FOR_ALL_SHAPES:
            smallest = min((it for it in points if not it.odd), key=lambda it: it.values)
            inputs = self.scratch.check_inputs(model, [smallest, *(it for it in points if it.odd)], source)
        return inputs if len(inputs) > 1 else self.scratch.check_inputs(model, points, source)  # it takes no odd size

    def verify_chain(self, pieces: Sequence[Piece]) -> str | None:
        """A clamped mask changes the rows in which all is hidden, as it does in any FP16 engine."""
        try:
            return self.verify(pieces)
        except Mismatch as mismatch:
            if (clamped := self.with_masks_in_range(self.model)) is self.model:
                raise
            self.verify(pieces, self.written(Subgraph(clamped, self.profiles)))
            raise NotCompared(f"with its masks in FP16's range, {mismatch}") from None

    def name_at(self, position: int) -> str:
        """The user's name for a data node."""
        return self.model.user_name(self.flow.data_nodes[position])

    def cuts_at(self, names: Sequence[str], original: Model) -> list[int]:
        """The cuts that fall before the user's nodes `names`, or as near as this variant allows."""
        rank = {name: index for index, name in enumerate(original.nodes)}
        ranks = [rank.get(self.name_at(position), -1) for position in range(len(self.flow))]
        allowed = [position for position in range(1, len(ranks)) if self.planner.allowed[position]]
        if not allowed:
            raise TransformError("it has no place where it can be cut")
        return sorted({min(allowed, key=lambda position: abs(ranks[position] - rank[name])) for name in names})
