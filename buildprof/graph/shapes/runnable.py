"""Profiles at which the model can run: a guess that cannot is changed, and the user's own such shapes are refused."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from buildprof.schema.findings import Finding
from buildprof.schema.shapes import POINTS, Dims, Profile, format_dims
from buildprof.util.errors import InputError
from buildprof.util.units import listed

from ..model import Model
from .conflicts import Conflict, conflicts_at
from .profiles import (
    Bounds,
    Guesses,
    Hint,
    Hints,
    complete_profile,
    complete_profiles,
    dynamic_inputs,
    hints_by_dimension,
)

_Sizes = dict[str, int]  # of the guessed dimensions, at one point
_MIN, _OPT, _MAX = range(3)
_MOST_TRIES, _MOST_ROUNDS = 24, 3
_MOST_VALUES = 2**31 - 1  # in a tensor of TensorRT's
_MOST_EXTRA_TOKENS = 8  # beside an image's patches: a class token, and perhaps registers
_EXPORT_AGAIN = "export the model again with that size left dynamic (in PyTorch, take it from x.shape, not a number)"


def runnable_profiles(
    model: Model, given: Sequence[Profile], hints: Sequence[Hints] = ()
) -> tuple[tuple[Profile, ...], list[Finding]]:
    """As `complete_profiles`. Raises InputError for a min, opt or max at which the graph's shapes cannot work out.

    `hints`, one for each profile, come before guesses.
    """
    if not dynamic_inputs(model):
        return complete_profiles(model, given)
    chosen, sources, findings = [], [], []
    for index, partial in enumerate(given or [{}]):
        stated = hints_by_dimension(model, partial, hints[index] if hints else {})
        fitted, conflict, hinted = _fitted(model, partial, stated)
        chosen.append(fitted)
        sources.append(hinted)
        if conflict:
            message = (
                f"The model does not run at the shapes that buildprof {'found' if hinted else 'usually guesses'}: "
                f"{conflict}. So it chose shapes that do. For a wider range, {_EXPORT_AGAIN}."
            )
            findings.append(Finding("shapes_narrowed", message))
    profiles, guessed = complete_profiles(model, given, chosen)
    return profiles, [*findings, *(_provenance(chosen, sources) if any(sources) else guessed)]


def _fitted(model: Model, given: Profile, hinted: dict[str, Hint]) -> tuple[Guesses, str, dict[str, Hint]]:
    """A config may be another model's. If nothing near its sizes runs, they are set aside."""
    guesses = {name: it.bounds for name, it in hinted.items()}
    complete_profile(model, given, guesses)
    if not hinted:
        return *_Fit(model, given, guesses).run(), {}
    with contextlib.suppress(InputError):
        return *_Fit(model, given, guesses).run(), hinted
    return _fitted(model, given, {})


def _provenance(chosen: Sequence[Guesses], sources: Sequence[dict[str, Hint]]) -> Iterator[Finding]:
    found: dict[tuple[Bounds, str], list[str]] = {}
    guessed = []
    for sizes, hinted in zip(chosen, sources, strict=True):
        for name, bounds in sizes.items():
            if hint := hinted.get(name):
                source = hint.source if bounds == hint.bounds else f"{hint.source}, changed so that the model runs"
                found.setdefault((bounds, source), []).append(name)
            else:
                guessed.append(f"{'unnamed axes' if name.startswith('?') else name} {_range(bounds)}")
    ranges = (f"{listed(names, 2)} {_range(bounds)} ({source})" for (bounds, source), names in found.items())
    remedy = "The engine accepts nothing else. For others, give --min-shapes, --opt-shapes and --max-shapes."
    message = f"Shapes (min / opt / max): {'; '.join(ranges)}."
    yield Finding("shapes_found", message if guessed else f"{message} {remedy}")
    if guessed:
        choices = listed(tuple(dict.fromkeys(guessed)), 6)
        yield Finding("shapes_guessed", f"Nothing states the rest, so buildprof chose: {choices}. {remedy}")


def _range(bounds: Bounds) -> str:
    return str(bounds[0]) if bounds[0] == bounds[2] else " / ".join(map(str, bounds))


@dataclass(frozen=True)
class _Fit:
    model: Model
    given: Profile
    guesses: Guesses

    def run(self) -> tuple[Guesses, str]:
        """The guesses that run, and what stood in the way of the usual ones."""
        usual = [{name: bounds[at] for name, bounds in self.guesses.items()} for at in range(3)]
        found = self._conflicts(list(enumerate(usual)))
        first = next(((at, it) for at in (_OPT, _MAX, _MIN) if (it := found[at])), None)
        if first is None:
            return self.guesses, ""
        opt = self._mended(_OPT, usual[_OPT], found[_OPT])
        low, high = (
            self._towards(at, opt, usual[at]) if found[at] or found[_OPT] else usual[at] for at in (_MIN, _MAX)
        )
        fitted = {name: (low[name], opt[name], high[name]) for name in opt}
        return fitted, self._words(first[0], usual[first[0]], first[1])

    def _point(self, at: int, sizes: _Sizes) -> dict[str, Dims]:
        profile = complete_profile(self.model, self.given, {name: (it, it, it) for name, it in sizes.items()})
        return {name: shape.points[at] for name, shape in profile.items()}

    def _conflicts(self, tries: Sequence[tuple[int, _Sizes]]) -> list[Conflict | None]:
        points = [tuple(self._point(at, sizes).items()) for at, sizes in tries]
        distinct = list(dict.fromkeys(points))
        found = dict(zip(distinct, conflicts_at(self.model, list(map(dict, distinct))), strict=True))
        return [found[point] for point in points]

    def _mended(self, at: int, usual: _Sizes, first: Conflict | None, opt: _Sizes | None = None) -> _Sizes:
        """Sizes that run, on their own side of `opt`. Each round takes those that get furthest through the graph."""
        sizes, conflict = usual, first
        for _ in range(_MOST_ROUNDS):
            if conflict is None:
                break
            # The user's other shapes may leave no room for a cache's past tokens.
            emptied = {name: size if self.guesses[name][_MIN] else 0 for name, size in sizes.items()}
            suggested = itertools.islice(_suggested(sizes, conflict), _MOST_TRIES)
            tries = [it for it in (*suggested, emptied) if opt is None or it == _beyond(at, opt, it)]
            tries = [it for it in tries if max(map(math.prod, self._point(at, it).values())) <= _MOST_VALUES]
            found = zip(tries, self._conflicts([(at, it) for it in tries]), strict=True)
            sizes, conflict = max((*found, (sizes, conflict)), key=lambda it: it[1].place if it[1] else math.inf)
        if first and conflict:
            raise self._refusal(at, usual, first)
        return sizes

    def _towards(self, at: int, opt: _Sizes, usual: _Sizes) -> _Sizes:
        """The min or the max: from the opt sizes, each dimension goes as far towards its usual one as runs."""
        wanted = _beyond(at, opt, usual)
        stuck, conflict = self._conflicts([(at, opt), (at, wanted)])
        if conflict is None:
            return wanted
        if stuck:  # the user's own shapes differ here, and the guesses have to follow them
            return self._mended(at, opt, stuck, opt)
        sizes = opt
        for name in (name for name in opt if wanted[name] != opt[name]):
            low, high = sorted((opt[name], wanted[name]))
            limits = [it for it in _sizes_for(wanted[name], conflict) if low < it < high]
            tries = [{**sizes, name: it} for it in sorted({wanted[name], *limits}, reverse=at == _MAX)]
            found = zip(tries, self._conflicts([(at, it) for it in tries]), strict=True)
            sizes = next((it for it, clash in found if clash is None), sizes)
        return sizes

    def _words(self, at: int, sizes: _Sizes, conflict: Conflict) -> str:
        point = self._point(at, sizes)
        shapes = listed([f"{name}:{format_dims(point[name])}" for name in dynamic_inputs(self.model)], 4)
        return f"with {shapes}, {conflict.words}"

    def _refusal(self, at: int, sizes: _Sizes, conflict: Conflict) -> InputError:
        words = self._words(at, sizes, conflict)
        if not self.given:
            return InputError(
                f"buildprof could not guess shapes at which the model runs: {words}. "
                "Give the shapes that it was exported with, as --shapes."
            )
        if self.guesses:
            return InputError(
                f"The model cannot run at your {POINTS[at]} shapes with any that buildprof guessed for its other "
                f"inputs: {words}. Give shapes that it takes for every dynamic input, or {_EXPORT_AGAIN}."
            )
        return InputError(
            f"The model cannot run at its {POINTS[at]} shapes: {words}. "
            f"Give shapes that it takes, such as those that it was exported with, or {_EXPORT_AGAIN}."
        )


def _beyond(at: int, opt: _Sizes, sizes: _Sizes) -> _Sizes:
    """A min is at most the opt, and a max at least that."""
    return {name: (min if at == _MIN else max)(size, opt[name]) for name, size in sizes.items()}


def _sizes_for(size: int, conflict: Conflict) -> list[int]:
    """What a dimension might have to be: a size that stands in the conflict, or its own in proportion to those."""
    has, wants = (abs(math.prod(it)) for it in (conflict.has, conflict.wants))
    stated = [it for it in (*conflict.wants, *conflict.has) if it > 0]
    pairs = [(has, wants), *zip(conflict.has[::-1], conflict.wants[::-1], strict=False)]
    ratios = [ratio for a, b in pairs if 0 < a != b > 0 for ratio in (b / a, a / b)]
    scaled = [size * it for ratio in ratios for it in (ratio, math.sqrt(ratio))]  # an image has two sides
    patches = [(a - extra, b - extra) for a, b in pairs[1:] for extra in range(1, _MOST_EXTRA_TOKENS + 1) if a != b]
    scaled += [size * math.sqrt(x / y) for pair in patches if min(pair) > 0 for x, y in (pair, pair[::-1])]
    shifted = [size + step for a, b in pairs if 0 < a != b > 0 for step in (-abs(a - b), abs(a - b))]
    whole = [round(it) for it in scaled if math.isclose(it, round(it))]
    return [it for it in dict.fromkeys([*whole, *stated, *shifted]) if 0 < it != size]


def _suggested(sizes: _Sizes, conflict: Conflict) -> Iterator[_Sizes]:
    """The likeliest first. Dimensions that were guessed alike, such as an image's sides, change together."""
    kinds = sorted(set(sizes.values()))
    for has, wants in ((conflict.has, conflict.wants), (conflict.wants, conflict.has)):
        # Axis by axis, where all of the shape was baked in.
        swaps = {a: b for a, b in reversed(list(zip(has, wants, strict=False))) if a != b and b > 0 and a in kinds}
        if swaps and len(has) == len(wants):
            yield {name: swaps.get(size, size) for name, size in sizes.items()}
    # A batch of 1 is the commonest export, so the other dimensions come first.
    options = [[(kind, it) for it in _sizes_for(kind, conflict)] for kind in reversed(kinds)]
    for kind, other in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*options))):
        yield {name: other if size == kind else size for name, size in sizes.items()}
