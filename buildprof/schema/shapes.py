"""Shape ranges, and trtexec's way of writing them."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from buildprof.util.errors import InputError

Dims = tuple[int, ...]
LARGEST_DIM = 2**31 - 1
POINTS = ("min", "opt", "max")


class ShapeRange(Struct, frozen=True, omit_defaults=True):
    min: Dims
    opt: Dims
    max: Dims
    values: bool = False  # a shape tensor: the numbers are its contents

    @property
    def points(self) -> tuple[Dims, Dims, Dims]:
        return self.min, self.opt, self.max

    @property
    def fixed(self) -> bool:
        return self.min == self.max

    @property
    def ordered(self) -> bool:
        same_rank = len(self.min) == len(self.opt) == len(self.max)
        return same_rank and all(low <= mid <= high for low, mid, high in zip(*self.points, strict=True))

    def holds(self, dims: Dims) -> bool:
        return ShapeRange(self.min, dims, self.max).ordered

    def __str__(self) -> str:
        return format_dims(self.opt) if self.fixed else " / ".join(map(format_dims, self.points))


Profile = dict[str, ShapeRange]
ShapeFlag = str | Sequence[str] | None  # one text per profile
Shapes = str | Mapping[str, Sequence[int]]


def format_point(shapes: Mapping[str, Dims]) -> str:
    return ",".join(f"{name}:{format_dims(dims)}" for name, dims in shapes.items())


def describe_point(shapes: Mapping[str, Dims]) -> str:
    """For a message. A decoder has dozens of inputs, of which the first few say all."""
    shown = format_point(dict(list(shapes.items())[:4]))
    return f"{shown} and {len(shapes) - 4} more" if len(shapes) > 4 else shown


def inputs_by_range(profile: Profile) -> dict[str, list[str]]:
    """Under each range as it is printed, the inputs that have it: a decoder's caches are all alike."""
    alike: dict[str, list[str]] = {}
    for name, shape in profile.items():
        alike.setdefault(str(shape), []).append(name)
    return alike


def format_dims(dims: Sequence[int | str | None]) -> str:
    return "x".join("?" if dim is None else str(dim) for dim in dims) or "scalar"


def as_flag(shapes: Shapes | Sequence[Shapes] | None, keyword: str) -> list[str]:
    """From Python, where a profile's shapes may also be a dict."""
    each = [shapes] if isinstance(shapes, str | Mapping) else shapes or ()
    try:
        return [it if isinstance(it, str) else format_point(_as_dims(it)) for it in each]
    except (TypeError, AttributeError):
        raise InputError(f"{keyword}: cannot read {shapes!r}. Write shapes like {{'img': (1, 3, 160, 160)}}.") from None


def _as_dims(shapes: Mapping[str, Sequence[int]]) -> dict[str, Dims]:
    return {name: tuple(map(operator.index, dims)) for name, dims in shapes.items()}


def parse_profiles(shapes: ShapeFlag, lows: ShapeFlag, opts: ShapeFlag, highs: ShapeFlag) -> list[Profile]:
    """Profiles from the four shape flags. Missing bounds are filled in as trtexec does."""
    flags = {"--shapes": shapes, "--min-shapes": lows, "--opt-shapes": opts, "--max-shapes": highs}
    texts = {flag: [value] if isinstance(value, str) else list(value or ()) for flag, value in flags.items()}
    count = max(map(len, texts.values()))
    for flag, given in texts.items():
        if len(given) not in (0, count):
            raise InputError(
                f"There are {count} profiles, but {flag} is given {len(given)} times. Give it once for each."
            )
    return [
        _combine(*(_parse_shapes(given[index], flag) if given else {} for flag, given in texts.items()))
        for index in range(count)
    ]


def _combine(fixed: dict[str, Dims], low: dict[str, Dims], opt: dict[str, Dims], high: dict[str, Dims]) -> Profile:
    def first(name: str, *sources: dict[str, Dims]) -> Dims:
        return next(source[name] for source in sources if name in source)

    profile = {}
    for name in {**fixed, **low, **opt, **high}:
        shape = profile[name] = ShapeRange(
            first(name, low, opt, high, fixed), first(name, opt, high, low, fixed), first(name, high, opt, low, fixed)
        )
        if not shape.ordered:
            bounds = ", ".join(f"{point} {format_dims(dims)}" for point, dims in zip(POINTS, shape.points, strict=True))
            raise InputError(
                f"The shapes of '{name}' do not form a range ({bounds}). "
                "They need the same rank, and min <= opt <= max in every dimension."
            )
    return profile


def _parse_shapes(text: str, flag: str) -> dict[str, Dims]:
    shapes = {}
    # Polygraphy's x:[1,3,8,8], with spaces or commas between inputs.
    text = re.sub(r":\s*\[\s*((?:\d+\s*,\s*)*(?:\d+\s*)?)\]", lambda it: f":{it[1].replace(',', 'x')},", text)
    for item in filter(None, map(str.strip, text.split(","))):
        name, colon, dims = (part.strip() for part in item.rpartition(":"))
        name = name.strip("'\"")
        if not (colon and name and re.fullmatch(r"(\d+(\s*[xX\u00d7]\s*\d+)*|scalar)?", dims, re.ASCII)):
            raise InputError(f"{flag}: cannot read '{item}'. Write shapes like img:1x3x160x160,dep:1x1x160x160.")
        if name in shapes:
            raise InputError(f"{flag} names '{name}' twice. For several profiles, repeat the flag.")
        numbers = re.findall(r"\d+", dims)
        if any(float(number) > LARGEST_DIM for number in numbers):
            raise InputError(f"{flag}: '{name}' has a dimension over {LARGEST_DIM:,}, TensorRT's largest. Correct it.")
        shapes[name] = tuple(int(float(number)) for number in numbers)
    return shapes


def is_dynamic(profiles: tuple[Profile, ...]) -> bool:
    return any(not shape.fixed for profile in profiles for shape in profile.values())


def pinned_profiles(profiles: tuple[Profile, ...]) -> tuple[Profile, ...]:
    return ({name: ShapeRange(it.opt, it.opt, it.opt, it.values) for name, it in profiles[0].items()},)
