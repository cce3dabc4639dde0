"""The transforms of Winograd's minimal filtering F(m, r): m outputs of an r-tap filter in m + r - 1 products.

With evaluation points 0, pairs +-p, and infinity, the outputs are A^T [(G g) * (B^T d)]. Let Q(x^2) be the
product of (x^2 - p^2) over the pairs. The row of B^T for a point holds the coefficients of x Q(x^2) without
that point's factor, and the row of G the point's powers. So the rows for +p and -p share an even and an odd
half, which are computed once.

Each product has a divisor. Filters take it if they are transformed at build time, or are halves, whose
products would overflow; otherwise A^T does. In integers nothing is divided: each output comes as a known
multiple of itself, modulo 2^32.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property, reduce
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from edgepack.kernels.codegen.builder import Expr, element_type, lanes_of, splat

PAIRS = {1: (), 4: (1,), 6: (1, 2), 8: (1, 2, Fraction(1, 2))}
"""The keys count products. Beyond eight, float32 loses too much, and the inputs outgrow 16 bits."""

Let = Callable[[Expr], Expr]
Number = int | Fraction


class Operations(NamedTuple):
    """Each transform takes roughly this many instructions."""

    input: float
    filter: float
    output: float


def twos(multiple: Number) -> int:
    """Return how many times 2 divides an integer."""
    return (int(multiple) & -int(multiple)).bit_length() - 1


def _same(value: Expr) -> Expr:
    return value


def _plain(value: Number) -> int | float:
    return int(value) if value.denominator == 1 else float(value)


def _times(value: Expr, factor: float) -> Expr:
    if isinstance(value, np.ndarray):
        return value * factor
    return value * splat(factor, lanes_of(value), element_type(value))


def _combine(let: Let, coefficients: Sequence[Number], values: Sequence[Expr | None]) -> Expr | None:
    """Return the weighted sum, with None for zero. A term with weight 1 starts it, to save a multiply."""
    terms = [(_plain(c), v) for c, v in zip(coefficients, values, strict=True) if v is not None]
    total = None
    for c, v in sorted(terms, key=lambda term: (term[0] != 1, term[0] < 0)):
        term = v if abs(c) == 1 else _times(v, abs(c))
        if total is None:
            total = term if c > 0 else _times(v, 0) - term
        else:
            total = term + total if c > 0 else total - term
    return None if total is None else let(total)


@dataclass(frozen=True, eq=False)
class CookToom:
    """These are the transforms along one axis. Products are in the order 0, +p1, -p1, +p2, ..., infinity."""

    outputs: int
    taps: int
    divided: bool
    """If true, the filters take the divisors."""
    whole: bool
    """If true, every coefficient must be an integer."""

    @property
    def products(self) -> int:
        return self.outputs + self.taps - 1

    @cached_property
    def _points(self) -> list[tuple[Number, Number]]:
        """Return each point p as (a, b), where p = a / b."""
        return [(p.numerator, p.denominator) if self.whole else (p, 1) for p in PAIRS[self.products]]

    @cached_property
    def _q(self) -> list[list[Number]]:
        """Return the coefficients of Q, lowest first, and then those of Q without each pair."""
        factors = [np.array([-a * a, b * b], object) for a, b in self._points]
        choices = [factors, *(factors[:i] + factors[i + 1 :] for i in range(len(factors)))]
        return [[*reduce(polynomial.polymul, each, np.array([1], object))] for each in choices]

    @property
    def batches(self) -> list[tuple[int, ...]]:
        """Return the products that share work: those at 0 and infinity, then each pair's."""
        return [(0, self.products - 1), *((i, i + 1) for i in range(1, self.products - 1, 2))]

    def inputs_of(self, points: Iterable[int]) -> list[int]:
        """Return the indices of the inputs that these products are made from."""
        return np.flatnonzero(self._matrices[0][[*points]].any(axis=0)).tolist()

    def taps_of(self, points: Iterable[int]) -> list[int]:
        return np.flatnonzero(self._matrices[1][[*points]].any(axis=0)).tolist()

    def points_of(self, outputs: Sequence[int]) -> range:
        """Return the products that these outputs are made from."""
        return range(0 not in outputs, self.products - (self.outputs - 1 not in outputs))

    def filter(self, let: Let, g: Sequence[Expr | None]) -> list[Expr | None]:
        """Return G g, the transform of a filter."""
        return self._filter(let, g, self._divisors if self.divided else [Fraction(1)] * self.products)

    def _filter(self, let: Let, g: Sequence[Expr | None], divisors: list[Fraction]) -> list[Expr | None]:
        result = [_combine(let, [1 / divisors[0]], g[:1])]
        for (a, b), divisor in zip(self._points, divisors[1::2], strict=False):
            powers = [a**k * b ** (self.taps - 1 - k) / divisor for k in range(self.taps)]
            halves = [_combine(let, powers[i::2], g[i::2]) for i in (0, 1)]
            result += [_combine(let, (1, sign), halves) for sign in (1, -1)]
        return [*result, _combine(let, [1 / divisors[-1]], g[-1:])][: self.products]

    def input(self, let: Let, d: Sequence[Expr | None]) -> list[Expr | None]:
        """Return B^T d, the transform of a tile's inputs."""
        if self.products == 1:
            return list(d)
        q, *others = self._q
        result = [_combine(let, q, d[0:-1:2])]
        for (a, b), other in zip(self._points, others, strict=True):
            halves = [_combine(let, other, d[i:-1:2]) for i in (2, 1)]
            result += [_combine(let, (b, sign * a), halves) for sign in (1, -1)]
        return [*result, _combine(let, q, d[1::2])]

    @cached_property
    def _matrices(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the matrices B^T and G."""
        inputs, taps = ([*np.eye(size)] for size in (self.products, self.taps))
        return np.array(self.input(_same, inputs)), np.array(
            self._filter(_same, taps, [Fraction(1)] * self.products)
        )

    @cached_property
    def gains(self) -> tuple[int, ...]:
        """Return the most by which `input` and `filter` magnify their values."""
        return tuple(math.ceil(np.abs(matrix).sum(axis=1).max()) for matrix in self._matrices)

    @cached_property
    def _divisors(self) -> list[Fraction]:
        (inputs, filters), pairs = self._matrices, PAIRS[self.products]
        points = [0, *(sign * float(p) for p in pairs for sign in (1, -1))]
        finite = [polynomial.polyval(x, inputs[i]) * filters[i, 0] for i, x in enumerate(points)]
        return [Fraction(each) for each in (*finite, inputs[-1, -1])][: self.products]

    @property
    def filter_matrix(self) -> np.ndarray:
        """Return G with each row divided by its product's divisor."""
        return self._matrices[1] / np.array(self._divisors, float)[:, None]

    @cached_property
    def _rows(self) -> list[tuple[Fraction, list[Fraction]]]:
        """Return each output's multiple, and its coefficients for each pair, for 0 and for infinity."""
        divisors = [Fraction(1)] * self.products if self.divided else self._divisors
        rows = []
        for i in range(self.outputs):
            row = [p**i / each for p, each in zip(PAIRS[self.products], divisors[1::2], strict=False)]
            row += [(i == 0) / divisors[0], (i == self.outputs - 1) / divisors[-1]]
            multiple = Fraction(math.lcm(*(c.denominator for c in row))) if self.whole else 1 / row[0]
            rows.append((multiple, [c * multiple for c in row]))
        return rows

    @cached_property
    def multiples(self) -> list[Fraction]:
        """Return how many times too large each result of `output` is."""
        return [multiple for multiple, _ in self._rows]

    def output(
        self, let: Let, m: Sequence[Expr | None], bias: Expr | None = None, times: Number = 1
    ) -> list[Expr | None]:
        """Return A^T m, plus `times` the bias, which every output takes with the product at the point 1."""
        one = min(1, self.products - 1)
        weight = times * (1 if self.divided else self._divisors[one])
        m = [*m[:one], _combine(let, (1, weight), (m[one], bias)), *m[one + 1 :]]
        if self.products == 1:
            return m
        halves = [
            [_combine(let, (1, sign), m[i : i + 2]) for i in range(1, self.products - 1, 2)]
            for sign in (1, -1)
        ]
        return [
            _combine(let, row, [*halves[i % 2], m[0] if row[-2] else None, m[-1] if row[-1] else None])
            for i, (_, row) in enumerate(self._rows)
        ]

    @cached_property
    def operations(self) -> Operations:
        counts = {1: (0, 0, 0), 4: (4, 3, 4), 6: (14, 8, 12), 8: (30, 14, 22)}[self.products]
        return Operations(*(count * (1.15 if self.whole else 1) for count in counts))


cook_toom = cache(CookToom)
"""There is one object for each transform, which so works out its coefficients once."""
