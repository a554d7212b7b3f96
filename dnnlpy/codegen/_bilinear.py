"""Minimal filtering along one axis: y = output @ ((weights @ w) * (inputs @ x)).

The matrices come from evaluating polynomials at a few points (Toom-Cook, as Winograd applied it to
filters). A strided filter is a sum of dense ones, one on each phase of the source. So is
a filter that is too long for the points: it is cut into sections of consecutive taps.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from .._problems.problem import Conv
from ..ir import _dsl as ir
from ._schedule import Schedule

Matrix = tuple[tuple[Fraction, ...], ...]
TILE_NAMES = ("tile_d", "tile_h", "tile_w")  # in a schedule, a tile's results along each axis
MAX_POINTS = 8  # in one dense filter; with more, float32 loses too many digits
# Measured on random data, the error is 2.5e-8 of the largest result for each unit of error growth
# times the root of the channels. This bound keeps it at a fifth of the promised 1e-4.
MAX_ERROR = 800

# Pairs ±p share half their arithmetic. Points near 1 and near each other's inverse keep errors low.
_PAIRS = {
    0: (),
    1: (Fraction(1),),
    2: (Fraction(5, 8), Fraction(3, 2)),
    3: (Fraction(1, 2), Fraction(1), Fraction(2)),
}


class Form(NamedTuple):
    """One axis of a tile."""

    results: int
    taps: int
    stride: int

    @property
    def span(self) -> int:
        """How many source elements a tile reads."""
        return (self.results - 1) * self.stride + self.taps

    @property
    def advance(self) -> int:
        """How far the next tile's source starts from this one's."""
        return self.results * self.stride


def forms_of(problem: Conv, schedule: Schedule) -> tuple[Form, ...]:
    pairs = zip(TILE_NAMES[-len(problem.axes) :], problem.axes, strict=True)
    return tuple(Form(schedule.get(name), axis.kernel, axis.stride) for name, axis in pairs)


@dataclass(frozen=True)
class Bilinear:
    inputs: Matrix  # a row for each product, and a column for each source element
    weights: Matrix  # a column for each tap; products past its last row all use that row
    output: Matrix  # a row for each result, and a column for each product

    @property
    def products(self) -> int:
        return len(self.inputs)

    @functools.cached_property
    def error_growth(self) -> float:
        """The rounding error of the worst result on random data, over that of a direct sum."""
        weights = [self.weights[min(i, len(self.weights) - 1)] for i in range(self.products)]
        sizes = [math.hypot(*x) * math.hypot(*w) for x, w in zip(self.inputs, weights, strict=True)]
        worst = max(math.hypot(*map(operator.mul, row, sizes)) for row in self.output)
        return worst / math.sqrt(len(weights[0]))


def is_stable(results: int, taps: int, stride: int) -> bool:
    """Whether the filter needs no sections."""
    return stride <= taps and results + math.ceil(taps / stride) - 1 <= MAX_POINTS


def is_accurate(forms: Sequence[Form], channels: int, most: float = MAX_ERROR) -> bool:
    """Whether such tiles keep the promised accuracy in a sum over so many channels."""
    if not all(is_stable(*form) for form in forms):
        return False
    growth = math.prod(minimal_filter(*form).error_growth for form in forms)
    return growth * math.sqrt(channels) <= most


@functools.cache
def minimal_filter(results: int, taps: int, stride: int) -> Bilinear:
    span = Form(results, taps, stride).span
    zero = Fraction(0)

    def spread(row: Sequence[Fraction], first: int, length: int) -> tuple[Fraction, ...]:
        placed = dict(zip(range(first, length, stride), row, strict=False))
        return tuple(placed.get(i, zero) for i in range(length))

    inputs = []
    weights = []
    columns = []
    for phase in range(stride):
        for section in _sections(range(phase, taps, stride), results):
            for x, w, y in _dense(results, len(section)):
                inputs.append(spread(x, section.start, span))
                weights.append(spread(w, section.start, taps))
                columns.append(y)
    while len(weights) > 1 and weights[-1] == weights[-2]:  # a phase with one tap
        weights.pop()
    return Bilinear(tuple(inputs), tuple(weights), tuple(zip(*columns, strict=True)))


def _sections(taps: range, results: int) -> list[range]:
    """The fewest runs of these taps that each need at most `MAX_POINTS`, of even lengths."""
    count = math.ceil(len(taps) / (MAX_POINTS + 1 - results))
    return [taps[i * len(taps) // count : (i + 1) * len(taps) // count] for i in range(count)]


def _dense(results: int, taps: int) -> Iterator[tuple[list[Fraction], ...]]:
    """For each product, its factors on the source, on the taps and on the results."""
    count = results + taps - 1
    if min(results, taps) == 1:
        for i in range(count):
            yield (
                _unit(i, count),
                _unit(min(i, taps - 1), taps),
                _unit(min(i, results - 1), results),
            )
        return
    points = [sign * p for p in _PAIRS[(count - 1) // 2] for sign in (1, -1)]
    points += [Fraction(0)] * (count - 1 - len(points))
    for p in points:
        others = [q for q in points if q != p]
        scale = math.prod(p - q for q in others)
        yield (
            [*_with_roots(others), Fraction(0)],
            [p**i / scale for i in range(taps)],
            [p**i for i in range(results)],
        )
    yield _with_roots(points), _unit(taps - 1, taps), _unit(results - 1, results)  # at infinity


def _unit(i: int, length: int) -> list[Fraction]:
    return [Fraction(j == i) for j in range(length)]


def _with_roots(roots: Sequence[Fraction]) -> list[Fraction]:
    """The coefficients of the monic polynomial, lowest first."""
    terms = [Fraction(1)]
    zero = Fraction(0)
    for root in roots:
        terms = [
            low - root * high for low, high in zip([zero, *terms], [*terms, zero], strict=True)
        ]
    return terms


def transform(k: ir.Builder, matrix: Matrix, values: Sequence[ir.Expr]) -> list[ir.Expr]:
    """`matrix @ values`. Rows or columns that differ only in signs share their sums."""
    values = list(values)
    columns = [list(column) for column in zip(*matrix, strict=True)]
    for i, even, odd in _mirrored(columns):
        a, b = values[i : i + 2]
        values[i : i + 2] = k.let("even", a + b), k.let("odd", a - b)
        columns[i : i + 2] = even, odd
    rows = [list(row) for row in zip(*columns, strict=True)]
    results = [_combination(row, values) for row in rows]
    for i, even, odd in _mirrored(rows):
        lead = next(c for c in reversed(odd) if c)
        shared = [k.let("even", _combination(even, values))]
        shared.append(k.let("odd", _combination([c / lead for c in odd], values)))
        results[i : i + 2] = (_combination([Fraction(1), sign * lead], shared) for sign in (1, -1))
    return results


def _mirrored(lines: list[list[Fraction]]) -> list[tuple[int, list[Fraction], list[Fraction]]]:
    """Each (i, even, odd) for which lines i and i + 1 are even + odd and even - odd.

    At each place, one of the two parts is 0.
    """
    found: list[tuple[int, list[Fraction], list[Fraction]]] = []
    for i in range(len(lines) - 1):
        pairs = list(zip(lines[i], lines[i + 1], strict=True))
        even = [(a + b) / 2 for a, b in pairs]
        odd = [(a - b) / 2 for a, b in pairs]
        free = not found or found[-1][0] < i - 1
        if free and any(even) and any(odd) and all(abs(a) == abs(b) for a, b in pairs):
            found.append((i, even, odd))
    return found


def _combination(factors: Sequence[Fraction], values: Sequence[ir.Expr]) -> ir.Expr:
    terms = sorted(
        (pair for pair in zip(factors, values, strict=True) if pair[0]), key=lambda t: t[0] != 1
    )
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * float(terms[0][0])
    for factor, value in terms[1:]:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = ir.fma(value, float(factor), total)
    return total
