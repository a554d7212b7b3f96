"""Minimal filters of three taps whose matrices hold only integers, so that bytes sum exactly.

Along one axis, `scale * y = output @ ((weights @ w) * (inputs @ x))`. On a square tile of bytes,
both transformed operands fit 16 bits. Their sums may wrap in 32, but stay right modulo 2**32, where
the scale's odd part has an inverse. Its factor of 2 costs the result one bit for each axis.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ....ir import _dsl as ir

Matrix = tuple[tuple[int, ...], ...]

TAPS = 3
RESULTS = range(2, 5)  # along one axis of a tile
# Each point is a fraction: 0, infinity, 1, -1, 2 and -1/2. No three are the same modulo 2, which
# leaves the scale one factor of 2. With the usual -2 it would have three.
_POINTS = ((0, 1), (1, 0), (1, 1), (-1, 1), (2, 1), (-1, 2))
_EVEN_PART = 4  # of a square tile's scale
MAX_CHANNELS = 2**31 // _EVEN_PART // (TAPS**2 * 255 * 128)  # any sum then fits the other bits


class ExactFilter(NamedTuple):
    inputs: Matrix  # a row for each point, and a column for each source element
    weights: Matrix  # a row for each point, and a column for each tap
    output: Matrix  # a row for each result, and a column for each point
    scale: int

    def unscaled(self, total: ir.Expr) -> ir.Expr:
        """The true sum, from a square tile's unsigned one."""
        inverse = pow(self.scale**2 // _EVEN_PART, -1, 2**32)
        signed = ir.bitcast(total * inverse, ir.Type(ir.Scalar.S32, total.type.lanes))
        return (signed & -_EVEN_PART) // _EVEN_PART  # the mask makes it one shift


@functools.cache
def exact_filter(results: int) -> ExactFilter:
    """Lagrange's interpolation, with each point's denominator moved to its weights."""
    points = _POINTS[: results + TAPS - 1]
    inputs = [_with_roots([other for other in points if other != point]) for point in points]
    values = [
        sum(math.prod(pair) for pair in zip(row, _powers(point, len(row)), strict=True))
        for row, point in zip(inputs, points, strict=True)
    ]
    scale = math.lcm(*values)
    weights = (
        tuple(scale // value * power for power in _powers(point, TAPS))
        for point, value in zip(points, values, strict=True)
    )
    output = zip(*(_powers(point, results) for point in points), strict=True)
    return ExactFilter(tuple(inputs), tuple(weights), tuple(output), scale)


def _powers(point: tuple[int, int], count: int) -> list[int]:
    """The point's first powers, times the denominator of the last."""
    above, below = point
    return [above**i * below ** (count - 1 - i) for i in range(count)]


def _with_roots(roots: Sequence[tuple[int, int]]) -> tuple[int, ...]:
    """The coefficients of a polynomial, lowest first."""
    terms = [1]
    for above, below in roots:
        pairs = zip([0, *terms], [*terms, 0], strict=True)
        terms = [low * below - high * above for low, high in pairs]
    return tuple(terms)


def transform(matrix: Matrix, values: Sequence[ir.Expr]) -> list[ir.Expr]:
    """`matrix @ values`. Terms whose factors differ only in sign share a multiplication."""
    results = []
    for row in matrix:
        groups = []
        for size in sorted({abs(factor) for factor in row} - {0}):
            terms = [(f > 0, value) for f, value in zip(row, values, strict=True) if abs(f) == size]
            is_positive, total = _signed_sum(terms)
            groups.append((is_positive, total * size))
        is_positive, total = _signed_sum(groups)
        results.append(total if is_positive else 0 - total)
    return results


def _signed_sum(terms: Sequence[tuple[bool, ir.Expr]]) -> tuple[bool, ir.Expr]:
    """Adds terms that each say whether they count as positive. So does the result."""
    (sign, total), *rest = sorted(terms, key=lambda term: not term[0])
    for other, value in rest:
        total = total + value if other == sign else total - value
    return sign, total
