"""One form of the user's model, as given or simplified, and the files made from it for trials."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx

from buildprof.processes.helper import Helper, HelperFailed
from buildprof.records.shapes import Profile
from buildprof.records.trials import Subject

from .checks import compare_chain
from .cuts import CutPlanner, ranges_between
from .dataflow import Dataflow
from .model import Model
from .pieces import Extractor, Part
from .tensors import TensorTable, measure_tensors
from .weights import data_file_of, save_model


class CannotSplit(Exception):
    """The message says why."""


@dataclass(frozen=True)
class Workshop:
    """Where, and until when, graph work may be done."""

    folder: Path
    helper: Helper
    until: float

    @property
    def seconds_left(self) -> float:
        return self.until - time.monotonic()


@dataclass(frozen=True)
class Piece:
    subject: Subject
    model: Model
    span: range  # of the variant's working nodes; empty for a whole model


class Variant:
    def __init__(
        self,
        model: Model,
        profiles: tuple[Profile, ...],
        workshop: Workshop,
        simplifiers: tuple[str, ...] | None = None,
    ) -> None:
        self.model, self.profiles, self.workshop = model, profiles, workshop
        self.simplifiers = simplifiers  # None: this is the user's file itself

    def whole(self) -> Piece:
        if self.simplifiers is None:
            return Piece(
                Subject(self.model.source, self.model.digest, self.profiles, self.model.size), self.model, range(0)
            )
        return self.written(Part(self.model, self.profiles), range(0))

    def written(self, part: Part, span: range) -> Piece:
        path = self.workshop.folder / f"{part.model.digest[:16]}.onnx"
        if not path.exists():
            save_model(part.model, path)
        return Piece(Subject(path, part.model.digest, part.profiles, part.model.size), part.model, span)

    def discard(self, piece: Piece) -> None:
        """Free the disk space of a piece that will not be delivered."""
        for path in (piece.subject.path, data_file_of(piece.subject.path)):
            if path.parent == self.workshop.folder:
                path.unlink(missing_ok=True)

    @cached_property
    def flow(self) -> Dataflow:
        return Dataflow(self.model)

    @cached_property
    def table(self) -> TensorTable:
        graph = self.workshop.folder / f"{self.model.digest[:16]}.graph.onnx"
        onnx.save(self.model.proto, graph)
        try:
            return self.workshop.helper.call(
                self.workshop.seconds_left, measure_tensors, self.model.source, graph, self.profiles
            )
        except HelperFailed as problem:
            raise CannotSplit(f"finding the shapes of its tensors {problem}") from None

    @cached_property
    def planner(self) -> CutPlanner:
        return CutPlanner(self.flow, self.table)

    @cached_property
    def extractor(self) -> Extractor:
        return Extractor(self.flow, self.table, self.profiles)

    def pieces(self, cuts: Collection[int]) -> list[Piece]:
        if not cuts:
            return [self.whole()]
        spans = ranges_between(cuts, len(self.flow))
        return [self.written(part, span) for part, span in zip(self.extractor.chain(spans), spans, strict=True)]

    def check_runs(self) -> None:
        """Raise CannotSplit before any time is spent on pieces that could never be verified."""
        if self.table.not_run:
            raise CannotSplit(
                f"pieces could not be checked, as onnxruntime cannot run the model ({self.table.not_run})"
            )

    def verify(self, pieces: Sequence[Piece]) -> None:
        """Raise CannotSplit unless the pieces, chained in onnxruntime, give the outputs of the user's model."""
        paths = [piece.subject.path for piece in pieces]
        try:
            check = self.workshop.helper.call(
                self.workshop.seconds_left, compare_chain, self.model.source, paths, self.profiles
            )
        except HelperFailed as problem:
            raise CannotSplit(f"checking the pieces in onnxruntime {problem}") from None
        if check.mismatch:
            raise CannotSplit(f"the pieces do not match the original: {check.mismatch}")
        if check.unchecked:
            raise CannotSplit(f"the pieces cannot be checked against the original, because {check.unchecked}")

    def name_at(self, position: int) -> str:
        """The user's name for a working node."""
        name = self.flow.working[position].name
        return next(iter(self.model.origins.get(name, ())), name)

    def cuts_at(self, names: Sequence[str], original: Model) -> list[int]:
        """The cuts that fall before the user's nodes `names`, or as near as this variant allows."""
        rank = {name: index for index, name in enumerate(original.nodes)}
        ranks = [rank.get(self.name_at(position), -1) for position in range(len(self.flow))]
        allowed = [position for position in range(1, len(ranks)) if self.planner.allowed[position]]
        if not allowed:
            raise CannotSplit("it has no place where it can be cut")
        return sorted({min(allowed, key=lambda position: abs(ranks[position] - rank[name])) for name in names})
