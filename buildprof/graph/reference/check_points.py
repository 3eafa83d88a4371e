"""The input shapes at which a changed graph or an engine is compared with the model."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence

from msgspec import Struct

from buildprof.schema.shapes import Dims, Profile

from ..model import Model, dims_of, is_symbol
from ..shapes.kv_cache import Axis, masks_over_all_tokens, past_axes, tokens_axis

_Bounds = tuple[int, ...]
_ABOVE_A_SMALL_OPT = 12


class CheckPoint(Struct, frozen=True):
    shapes: dict[str, Dims]
    odd: bool = False  # inside the profile, at sizes that the model may refuse

    @property
    def values(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


def check_points(model: Model, profiles: Sequence[Profile]) -> list[CheckPoint]:
    """Each profile's opt, which comes first since it is timed, its min and max, and then odd sizes between them."""
    corners = [{name: getattr(it, at) for name, it in one.items()} for one in profiles for at in ("opt", "min", "max")]
    points: dict[Hashable, CheckPoint] = {}
    for number, shapes in enumerate([*corners, *(it for one in profiles for it in _odd_shapes(model, one))]):
        points.setdefault(tuple(shapes.items()), CheckPoint(shapes, odd=number >= len(corners)))
    return list(points.values())


def _odd_shapes(model: Model, profile: Profile) -> list[dict[str, Dims]]:
    """Axes with one range often have to agree, though their names differ. So they do at one point, and not at two."""
    names = {it.name: dims_of(it) or [] for it in model.inputs if not profile[it.name].values}

    def by_name(axis: Axis, bounds: _Bounds) -> Hashable:
        name = names[axis[0]][axis[1]] if names.get(axis[0]) else None
        return name if is_symbol(name) else axis

    points = (
        _spread(profile, lambda axis, bounds: bounds, 1),
        _spread(profile, by_name, 1),
        _spread(profile, by_name, -1),
    )
    following = (_with_masks_over_all_tokens(it, model, profile) for it in points)
    return [it for it in following if all(profile[name].holds(dims) for name, dims in it.items())]


def _spread(profile: Profile, group_of: Callable[[Axis, _Bounds], Hashable], order: int) -> dict[str, Dims]:
    """Each group of axes gets a size that no other has, as far as their ranges allow."""
    axes = {(name, at): it for name, shape in profile.items() for at, it in enumerate(zip(*shape.points, strict=True))}
    sizes: dict[Hashable, int] = {}
    for axis, bounds in list(axes.items())[::order]:
        if bounds[0] < bounds[2] and (group := group_of(axis, bounds)) not in sizes:
            sizes[group] = _odd_size(bounds, set(sizes.values()))

    def size_of(axis: Axis) -> int:
        return sizes[group_of(axis, axes[axis])] if axes[axis][0] < axes[axis][2] else axes[axis][0]

    return {name: tuple(size_of((name, at)) for at in range(len(it.opt))) for name, it in profile.items()}


def _odd_size(bounds: _Bounds, taken: set[int]) -> int:
    """Near min and below opt if there is room, which is quicker to run. If possible not 1, which broadcasts."""
    low, opt, high = bounds
    has_room = opt - low > _ABOVE_A_SMALL_OPT // 2
    aim = min((low + opt) // 2, low + _ABOVE_A_SMALL_OPT) if has_room else opt + _ABOVE_A_SMALL_OPT
    aim, reach = min(aim, high), 2 * len(taken) + 4
    near = range(max(low, aim - reach), min(high, aim + reach) + 1)
    return min(near, key=lambda size: (size < 2, size in taken, size in bounds, size % 2 == 0, abs(size - aim)))


def _with_masks_over_all_tokens(shapes: dict[str, Dims], model: Model, profile: Profile) -> dict[str, Dims]:
    pasts, tokens = past_axes(model.inputs), tokens_axis(model.inputs)
    if not (pasts and tokens) or profile[tokens[0]].values:
        return shapes
    total = sum(shapes[name][axis] for name, axis in (pasts[0], tokens))
    return shapes | {name: (*shapes[name][:-1], total) for name in masks_over_all_tokens(model.inputs)}
