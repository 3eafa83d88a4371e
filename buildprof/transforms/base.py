"""A transform, and a plan: what is done to the model, and with which settings it is then built."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, TypeVar

import msgspec
from msgspec import Struct

from buildprof.graph.variant import Piece, Variant
from buildprof.schema.options import Options
from buildprof.schema.settings import Settings
from buildprof.schema.shapes import Profile
from buildprof.schema.traits import BuilderTraits

T = TypeVar("T")
Change = Literal["numerics", "contract"]
Proof = Literal["graph_check", "engine_match"]


@dataclass(frozen=True)
class Materialized:
    """The files that a plan builds."""

    variant: Variant
    pieces: Sequence[Piece]
    # Chains the pieces in onnxruntime. Raises TransformError if they differ, and says which shapes were too large.
    verify: Callable[[], str | None] | None = None
    unchecked: bool = False


class Workshop(Protocol):
    original: Variant

    def simplify(self, profiles: tuple[Profile, ...], simplifiers: Sequence[str], /) -> Variant: ...


class Transform(Struct, frozen=True):
    """Its class's name and its fields are what a recipe stores. The defaults of its facts are the cautious ones."""

    renames_weights: ClassVar[bool] = True  # so the user's own ONNX could not refit the engine
    cuts_the_model: ClassVar[bool] = False  # into a chain of engines; it then comes last
    compiles_all: ClassVar[bool] = False  # of the model at once, so that its build's time and errors are the model's
    compiles_repeats_once: ClassVar[bool] = False
    suits_only_these_weights: ClassVar[bool] = False  # so the plan is not remembered for the architecture
    why_it_must_run: ClassVar[str] = "Only a run can show that it is right."
    did: ClassVar[str] = ""  # completes "The model was ...", unless its pieces and rewrites say that

    @property
    def gives_up(self) -> str:
        """What the user has to be told of an engine that cannot do all that the model does."""
        return ""

    def apply(self, variant: Variant, shop: Workshop) -> Variant | Materialized:
        """A variant has been compared with `variant` already. Raises TransformError."""
        raise NotImplementedError

    def needs(self, traits: BuilderTraits) -> Proof:
        return "engine_match"

    def as_stored(self, made: Materialized) -> Transform:
        """In a form that holds for other weights, and in later releases."""
        return self

    def for_builder(self, options: Options) -> Transform:
        """A recipe may be built by another builder than the one that it was made for."""
        return self


Transforms = tuple[Transform, ...]


def encoded(transform: Transform) -> dict[str, Any]:
    return {"transform": type(transform).__name__, **msgspec.to_builtins(transform)}


def decoded(stored: Mapping[str, Any]) -> Transform:
    """Of the classes that have been imported. Raises KeyError or msgspec.ValidationError."""
    kinds, pending = {}, Transform.__subclasses__()
    for kind in pending:  # grows as it is walked
        kinds[kind.__name__] = kind
        pending += kind.__subclasses__()
    return msgspec.convert(stored, kinds[stored["transform"]])


@dataclass(frozen=True)
class Plan:
    transforms: Transforms
    settings: Settings
    changes: frozenset[Change] = frozenset()  # what it gives up
    kept_in_fp32: tuple[str, ...] = ()  # the user's nodes that FP16 would break

    @property
    def compiles_repeats_once(self) -> bool:
        return any(it.compiles_repeats_once for it in self.transforms)

    def transform(self, kind: type[T]) -> T | None:
        return next((it for it in self.transforms if isinstance(it, kind)), None)
