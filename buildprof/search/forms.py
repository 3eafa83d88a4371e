"""The forms of the model that steps choose from."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass

from buildprof.graph.variant import Variant
from buildprof.records.shapes import Profile, ShapeRange

from .context import Context


@dataclass
class Forms:
    original: Variant
    prepared: Future[Variant]  # being made beside the first trial
    prepare: Callable[[tuple[Profile, ...]], Variant]  # for other shapes
    rewritten: Variant | None = None
    distrust_prepared: bool = False

    def simplified(self, context: Context) -> Variant:
        while not self.prepared.done() and context.seconds_left > 0:
            wait([self.prepared], 0.1)
        return self.prepared.result() if self.prepared.done() and not self.distrust_prepared else self.original

    def furthest(self, context: Context) -> Variant:
        return self.rewritten or self.simplified(context)

    @property
    def pinned_profiles(self) -> tuple[Profile, ...]:
        first = self.original.profiles[0]
        return ({name: ShapeRange(it.opt, it.opt, it.opt, it.values) for name, it in first.items()},)


def same_graph(one: Variant, other: Variant) -> bool:
    alike = one.model.size == other.model.size and one.model.inputs == other.model.inputs
    return alike and one.rewrites == other.rewrites and one.profiles == other.profiles
