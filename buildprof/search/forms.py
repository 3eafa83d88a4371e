"""The forms of the model that steps choose from."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass

from buildprof.graph.variant import Variant
from buildprof.graph.workshop import Unworkable
from buildprof.records.shapes import Profile, ShapeRange

from .context import Context
from .rolling import scans, with_blocks_rolled
from .strategy import Step


@dataclass
class Forms:
    original: Variant
    prepared: Future[Variant]  # being made beside the first trial
    prepare: Callable[[tuple[Profile, ...]], Variant]  # for other shapes
    rewritten: Variant | None = None
    distrust_prepared: bool = False
    why_not_rolled: str = ""
    _rolled: Variant | None = None
    _scanned: Variant | None = None  # what `_rolled` was made from, if it is a Scan

    def for_step(self, step: Step, context: Context) -> Variant:
        if step.concedes == "shapes":
            return self.prepare(self.pinned_profiles)
        variant = self.original if step.model == "original" else self.rewritten or self.simplified(context)
        return self._rolled_if_possible(variant, context) if step.action == "roll" else variant

    def _rolled_if_possible(self, variant: Variant, context: Context) -> Variant:
        if self._rolled is None:
            self._rolled, self.why_not_rolled = variant, "its blocks could not be rolled"
            scan = scans(context.builder, variant)
            if self._roll(variant, context, scan=scan) and scan:
                self._scanned = variant
        return self._rolled

    def roll_as_a_loop(self, context: Context) -> bool:
        """In place of a Scan that does not build. Returns whether there is a Loop to try."""
        variant, self._scanned = self._scanned, None
        return variant is not None and self._roll(variant, context, scan=False)

    def _roll(self, variant: Variant, context: Context, *, scan: bool) -> bool:
        with context.dispensable("Rolling the blocks"):
            try:
                self._rolled, self.why_not_rolled = with_blocks_rolled(variant, scan=scan), ""
                return True
            except Unworkable as reason:
                self.why_not_rolled = str(reason)
        return False

    def simplified(self, context: Context) -> Variant:
        while not self.prepared.done() and context.seconds_left > 0:
            wait([self.prepared], 0.1)
        return self.prepared.result() if self.prepared.done() and not self.distrust_prepared else self.original

    @property
    def pinned_profiles(self) -> tuple[Profile, ...]:
        first = self.original.profiles[0]
        return ({name: ShapeRange(it.opt, it.opt, it.opt, it.values) for name, it in first.items()},)


def same_graph(one: Variant, other: Variant) -> bool:
    alike = one.model.size == other.model.size and one.model.inputs == other.model.inputs
    return alike and one.rewrites == other.rewrites and one.profiles == other.profiles
