"""Arithmetic on sizes. What it simplifies holds at every shape in the profiles at which the model can run."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from buildprof.schema.shapes import LARGEST_DIM

from ..walk import reachable
from .polynomials import Atom, Polynomial, Size, Span, Value, exact_quotient, name_for, product, summed, terms_of
from .size_bounds import ANYTHING, bounds, evaluated, every_point, fits, hull, interval, slopes_of

_DEEPEST = 48
_MOST_COMPARED = 8
_CHOICES: dict[str, Callable[..., Any]] = {
    "Min": lambda *sizes: functools.reduce(np.minimum, sizes),
    "Max": lambda *sizes: functools.reduce(np.maximum, sizes),
    "Broadcast": lambda *sizes: functools.reduce(np.maximum, sizes) * (functools.reduce(np.minimum, sizes) > 0),
}


class Algebra:
    def __init__(self, profiles: int, *, in_step: bool = False) -> None:
        """`in_step` supposes that sizes which are broadcast together, and agree in every sample, are equal."""
        self._points, self._in_step = 3 * profiles, in_step
        self._atoms: dict[Hashable, Value] = {}
        self._order = itertools.count()
        self._bounds: dict[Polynomial, Span] = {}
        self._forced: dict[Atom, Size] = {}
        self._resolved: dict[Atom, Value] = {}
        self.always_runs = True  # false in the body of an If or a Loop, which therefore forces nothing
        self.refuted = False  # the model cannot run at the min, opt or max of some profile

    def symbol(self, name: str, samples: Sequence[int]) -> Size:
        """A dimension of an input."""
        if len(set(samples)) == 1:
            return samples[0]
        atom = Atom(next(self._order), name, (min(samples), max(samples)), samples=tuple(samples))
        atom.slopes[atom] = (1, 1)
        return atom.size

    def unknown(self, name: str, least: int, grows: bool) -> Size:
        """A size that equals no other, unless the graph forces it to."""
        atom = Atom(next(self._order), name, (least, LARGEST_DIM), grows=grows)
        atom.slopes[atom] = (1, 1)
        return atom.size

    def bounds(self, size: Size) -> Span:
        if isinstance(size, int):
            return size, size
        if size not in self._bounds:
            self._bounds[size] = bounds(size, {it: it.span for it in size.symbols})
        return self._bounds[size]

    def at_most(self, one: Size, other: Size) -> bool:
        """False if it is not proved."""
        return interval(other - one)[0] >= 0 or self.bounds(other - one)[0] >= 0

    def may_be(self, size: Size, number: int) -> bool:
        low, high = self.bounds(size)
        return low <= number <= high

    def samples(self, size: Size) -> tuple[int, ...] | None:
        """At min, opt and max of each profile. None if part of it is unknown."""
        if isinstance(size, int):
            return (size,) * self._points
        if not all(it.samples for it in size.symbols):
            return None
        return tuple(evaluated(size, {it: np.array(it.samples) for it in size.symbols}).tolist())

    def in_range(self, size: Size) -> bool:
        """Whether it always lies between what it is at a profile's min and at its max."""
        if isinstance(size, int):
            return True
        if all(symbol.grows and low >= 0 for symbol, (low, _) in slopes_of(size).items()):
            return True
        samples = self.samples(size)
        return samples is not None and all(
            bounds(size, {it: (it.samples[at], it.samples[at + 2]) for it in size.symbols}) == samples[at : at + 3 : 2]
            for at in range(0, self._points, 3)
        )

    def least(self, *sizes: Size) -> Size:
        return self._choice("Min", sizes, self.at_most)

    def most(self, *sizes: Size) -> Size:
        return self._choice("Max", sizes, lambda kept, other: self.at_most(other, kept))

    def broadcast(self, *sizes: Size) -> Size:
        sizes = tuple(dict.fromkeys(it for it in sizes if it != 1))
        if len(sizes) < 2:
            return sizes[0] if sizes else 1
        known = list(filter(None, map(self.samples, sizes)))
        if self._in_step and known == known[:1] * len(sizes) and known:
            return self.same(*sizes)
        self.refuted |= self.always_runs and any(len({*it} - {1}) > 1 for it in zip(*known, strict=True))
        if never_one := [it for it in sizes if not self.may_be(it, 1)]:
            return self.same(*never_one)
        return self._choice("Broadcast", sizes, lambda kept, it: self.at_most(1, it) and self.at_most(it, kept))

    def _choice(self, op: str, sizes: Iterable[Size], covers: Callable[[Size, Size], bool]) -> Size:
        """Of a set, so that choosing again among the same sizes, as each block does, gives the same."""
        members: list[Any] = []
        for size in sizes:
            members += (
                size.atom.operands if isinstance(size, Polynomial) and size.atom and size.atom.op == op else [size]
            )
        members = sorted(set(members), key=_simplest_first)
        if len(members) <= _MOST_COMPARED:
            for member in members[::-1]:
                if any(covers(other, member) for other in members if other is not member):
                    members.remove(member)
        if len(members) == 1:
            return members[0]  # type: ignore[no-any-return]
        lows, highs = zip(*map(self.bounds, members), strict=True)
        may_be_empty = op == "Broadcast" and min(lows) < 1
        span = (min(lows), min(highs)) if op == "Min" else (0 if may_be_empty else max(lows), max(highs))
        each, jump = [slopes_of(it) for it in members], max(highs) if may_be_empty else 1
        slopes = {symbol: hull(it.get(symbol, (0, 0)) for it in each) for own in each for symbol in own}
        if may_be_empty:
            slopes = {symbol: (-jump * (low < 0), jump * (high > 0)) for symbol, (low, high) in slopes.items()}
        return self._atom(op, members, _CHOICES[op], span, slopes)

    def quotient(self, dividend: Size, divisor: Size) -> Size:
        """Rounded down."""
        if isinstance(divisor, Polynomial):
            common = math.gcd(*divisor.terms.values())
            exact = exact_quotient(dividend, Polynomial({it: n // common for it, n in divisor.terms.items()}))
            if exact is not None:
                return self.quotient(exact, common)
            return as_size(self.computed("Quotient", np.floor_divide, dividend, divisor))
        if isinstance(dividend, int):
            return dividend // divisor
        if divisor < 0:
            return self.quotient(-dividend, -divisor)
        outside = {it: n for it, n in dividend.terms.items() if not it or n % divisor == 0}
        whole = summed((it, n // divisor) for it, n in outside.items())
        rest = dividend - whole * divisor
        if isinstance(rest, int):
            return whole
        factors = [n for it, n in rest.terms.items() if it]
        if factors[0] < 0:
            return whole - self.quotient(divisor - 1 - rest, divisor)
        if (common := math.gcd(divisor, *factors)) > 1:
            return whole + self.quotient(summed((it, n // common) for it, n in rest.terms.items()), divisor // common)
        inner = rest - (added := rest.terms.get((), 0))
        if isinstance(inner, Polynomial) and inner.atom and inner.atom.op == "Div":  # one stride after another
            before, stride = map(as_size, inner.atom.operands)
            return whole + self.quotient(before + added * stride, stride * divisor)
        low, high = self.bounds(rest)
        slopes = {it: (least // divisor, -(-most // divisor)) for it, (least, most) in slopes_of(rest).items()}
        return whole + self._atom("Div", (rest, divisor), np.floor_divide, (low // divisor, high // divisor), slopes)

    def rounded_up(self, dividend: Size, divisor: Size) -> Size:
        return -self.quotient(-dividend, divisor)

    def is_negative(self, size: Size) -> Size:
        """1 or 0."""
        return -self.most(-1, self.least(size, 0))

    def computed(self, op: str, function: Callable[..., Any], *operands: Value) -> Any:
        """Any other function, which `op` names. All that is known of it comes from trying it at every shape."""
        if (op, operands) in self._atoms:
            return self._atoms[op, operands]
        symbols = {it: it.span for size in operands if isinstance(size, Polynomial) for it in size.symbols}
        lows: dict[Atom, Any] = {it: it.span[0] for it in symbols}
        with np.errstate(all="ignore"):
            first = np.asarray(function(*(evaluated(it, lows) for it in operands)))
            if not symbols:
                return first.item()
            span, slopes = ANYTHING, dict.fromkeys(symbols, ANYTHING)
            if first.dtype.kind == "f":  # it is only ever an operand of another such function
                span = (0, 1)
            elif all(map(fits, operands)) and (grid := every_point(symbols)):
                table = function(*(evaluated(it, grid) for it in operands))
                steps = (np.diff(table, axis=axis) for axis in range(len(symbols)))
                slopes = {it: (int(step.min()), int(step.max())) for it, step in zip(symbols, steps, strict=True)}
                span = int(table.min()), int(table.max())
                if all(low == high for low, high in slopes.values()):
                    linear = (slope * (it.size - it.span[0]) for it, (slope, _) in slopes.items())
                    return self._atoms.setdefault((op, operands), sum(linear, int(first)))
        return self._atom(op, operands, function, span, slopes)

    def _atom(
        self, op: str, operands: Sequence[Value], function: Callable[..., Any], span: Span, slopes: dict[Atom, Span]
    ) -> Size:
        if span[0] == span[1]:
            return span[0]
        if (key := (op, tuple(operands))) not in self._atoms:
            if (depth := 1 + max(map(_depth, operands))) > _DEEPEST:
                raise OverflowError
            name = name_for([op, *(it.name if isinstance(it, Polynomial) else it for it in operands)])
            atom = Atom(next(self._order), name, span, op, key[1], function, slopes, depth=depth)
            atom.fits = all(map(fits, operands))
            self._atoms[key] = atom.size
        return as_size(self._atoms[key])

    def same(self, *sizes: Size) -> Size:
        """Of sizes that a node needs to be equal. From now on, and in what came before, they are."""
        first, *others = sorted(set(sizes), key=_simplest_first)
        if self.always_runs:
            for other in others:
                self._force(as_size(self.resolved(first)) - as_size(self.resolved(other)))
        return first

    def _force(self, zero: Size) -> None:
        self.refuted |= (wrong := any(self.samples(zero) or ()))
        if wrong or isinstance(zero, int) or not all(it.grows for it in zero.symbols):
            return
        for atom in zero.atoms:
            while atom.span[0] > 0 and (smaller := exact_quotient(zero, atom.size)):
                zero = smaller
        terms = terms_of(zero)
        common = math.gcd(*terms.values())
        sides = [summed((it, abs(n) // common) for it, n in terms.items() if n * sign > 0) for sign in (1, -1)]
        options = [
            (one.atom, other)
            for one, other in itertools.permutations(sides)
            if isinstance(one, Polynomial) and one.atom and one.atom not in _atoms_within(other)
            if self.samples(one) is None or self.samples(other) is not None
        ]
        if options:
            atom, size = max(options, key=lambda it: (not it[0].operands, it[0].order))
            self._forced[atom] = size
            self._resolved.clear()

    def resolved(self, value: Value) -> Value:
        """With all that has been forced so far."""
        if not self._forced or not isinstance(value, Polynomial):
            return value
        if value.atom:
            return self._resolved_atom(value.atom)
        terms = (n * product(as_size(self._resolved_atom(it)) for it in atoms) for atoms, n in value.terms.items())
        return sum(terms, 0)

    def _resolved_atom(self, atom: Atom) -> Value:
        if atom not in self._resolved:
            self._resolved[atom] = atom.size  # ends a circle of equalities
            operands: tuple[Any, ...] = tuple(map(self.resolved, atom.operands))
            if atom in self._forced:
                self._resolved[atom] = self.resolved(self._forced[atom])
            elif operands != atom.operands:
                make: Any = {
                    "Min": self.least,
                    "Max": self.most,
                    "Div": self.quotient,
                    "Quotient": self.quotient,
                    "Broadcast": self._broadcast_again,
                }.get(atom.op, functools.partial(self.computed, atom.op, atom.function))
                try:
                    self._resolved[atom] = self.resolved(make(*operands))
                except ArithmeticError:
                    return atom.size
        return self._resolved[atom]

    def _broadcast_again(self, *sizes: Size) -> Size:
        """It may have been made in a body."""
        with self.in_a_body():
            return self.broadcast(*sizes)

    @contextlib.contextmanager
    def in_a_body(self) -> Iterator[None]:
        before, self.always_runs = self.always_runs, False
        try:
            yield
        finally:
            self.always_runs = before


def as_size(value: Value) -> Size:
    if isinstance(value, float):
        raise TypeError(value)
    return value


def _depth(value: Value) -> int:
    return max(it.depth for it in value.atoms) if isinstance(value, Polynomial) else 0


def _simplest_first(size: Size) -> tuple[Any, ...]:
    if isinstance(size, int):
        return 0, size
    return 1, not all(it.samples for it in size.symbols), _depth(size), len(size.terms), size.atoms[0].order, size.name


def _atoms_within(value: Value) -> set[Atom]:
    def atoms(*values: Value) -> list[Atom]:
        return [atom for it in values if isinstance(it, Polynomial) for atom in it.atoms]

    return reachable(atoms(value), lambda atom: atoms(*atom.operands))
