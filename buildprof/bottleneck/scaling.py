"""How the cost of a run of steps grows with their number."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from buildprof.util.units import Basis

from . import thresholds

_LONGEST = 1e12


@dataclass(frozen=True, order=True)
class Point:
    count: int
    seconds: float  # beyond the fixed cost of any build
    at_least: bool = False


@dataclass(frozen=True)
class Growth:
    points: tuple[Point, ...]  # in order
    noise: float  # times below this say nothing about a slope
    uniform: bool = True  # whether the steps have the same shapes; if not, a few of them show no law

    @cached_property
    def _anchor(self) -> Point:
        """The largest count that was timed to the end."""
        return next((point for point in reversed(self.points) if not point.at_least), self.points[0])

    @cached_property
    def _slope(self) -> tuple[float, float]:
        """The power of the count, and the ratio for each step, that the last points show."""
        top = self._anchor
        below = [point for point in self.points if point.count < top.count]
        # The point before may be too close to give a steady slope.
        base = next((it for it in reversed(below) if 2 * it.seconds <= top.seconds), below[0] if below else None)
        pairs = [(base, top)] if base else []
        pairs += [(top, point) for point in self.points if point.count > top.count]
        slopes = [(1.0, 1.0)]
        for low, high in (pair for pair in pairs if self.uniform or pair[0].count >= thresholds.FEWEST_UNEVEN_STEPS):
            rise = math.log(max(high.seconds, self.noise) / max(low.seconds, self.noise))
            slopes.append((rise / math.log(high.count / low.count), math.exp(rise / (high.count - low.count))))
        return max(slopes)

    @property
    def power(self) -> float:
        return self._slope[0]

    @property
    def exponential(self) -> bool:
        return self.power > thresholds.STEEPEST_POWER and self._slope[1] >= thresholds.LEAST_RATIO

    def seconds(self, count: float) -> float:
        top = self._anchor
        if not count:
            return 0.0
        if self.exponential:
            along = math.exp(min((count - top.count) * math.log(self._slope[1]), math.log(_LONGEST)))
        else:
            near = min(count / top.count, thresholds.TRUSTED_REACH)
            far = count / top.count / near
            along = near ** min(self.power, thresholds.STEEPEST_POWER) * far ** min(self.power, 2)
        bounds = [it.seconds * count / it.count for it in self.points if top.count <= it.count <= count]
        return min(_LONGEST, max([top.seconds * along, *bounds]))

    def basis(self, count: int) -> Basis:
        if self._anchor.count != count:
            return "estimated"
        return "lower_bound" if self._anchor.at_least else "measured"

    def __str__(self) -> str:
        if self.exponential:
            top = self._anchor
            low = next((it for it in self.points if it.seconds >= self.noise), top)
            if (steps := top.count - low.count) < thresholds.FEWEST_STEPS_FOR_A_RATIO:
                return "exponentially"
            return f"x{(top.seconds / low.seconds) ** (1 / steps):.1f} a step"
        return "" if len(self.points) < 2 else "linearly" if self.power < 1.15 else f"as n^{self.power:.1f}"
