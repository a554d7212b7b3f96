"""Discrete Fourier transforms, written as matrix products.

A short transform is one product. A long one is Stockham's algorithm, with a product for each
factor of its length. A length that is free, or that has a large prime factor, becomes a
convolution whose length is a power of two (Bluestein's algorithm).
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _sizes as sizes
from .._primitives.arrays import require_room
from .._problems.gemm import Matmul
from .._problems.tensor import Spec
from .._problems.types import F64
from . import ops
from .graph import Value, apply, array_of, from_sizes, scalar

_MAX_MATRIX = 2**17  # elements, of a transform that is one product
_RADIX = 32  # the largest factor to prefer
_MAX_RADIX = 128
_TABLE_ARRAYS = 16  # about as many arrays of the length are alive while a table is made


def transform(
    x: Value,
    length: int,
    bins: int,
    *,
    inverse: bool = False,
    window: Value | None = None,
    real_result: bool = False,
) -> Value:
    """The first `bins` sums of the transform of `length` points. The inverse is not scaled.

    `x` is (..., samples, parts), where 1 part is real and 2 are complex. Its samples are multiplied
    by the vector `window`, and then padded with zeros to `length`.
    """
    *rows, samples, parts = x.shape
    kept = 1 if real_result else 2
    sign = 1 if inverse else -1
    require_room(Spec((_TABLE_ARRAYS, length), F64))
    if samples * parts * bins * kept <= _MAX_MATRIX:
        matrix = _matrix(x, length, sign, bins, kept)
        if window:
            matrix = ops.step("mul", matrix, ops.reshape(window, (samples, 1, 1, 1)))
        matrix = ops.reshape(matrix, (samples * parts, bins * kept))
        sums = _matmul(ops.reshape(x, (*rows, samples * parts)), matrix)
        return ops.reshape(sums, (*rows, bins, kept))
    planes = ops.transpose(x, [-1, -2, *range(len(rows))])
    if window:
        planes = ops.step("mul", planes, ops.reshape(window, (samples, *[1] * len(rows))))
    planes = ops.reshape(planes, (parts, samples, math.prod(rows)))
    factors = None if sizes.is_free(length) else _factors(length)
    if factors:
        planes = _by_factors(_padded(planes, length), factors, sign, bins)
    else:
        planes = _by_convolution(planes, length, sign, bins)
    planes = ops.reshape(ops.cut(planes, 0, slice(kept)), (kept, bins, *rows))
    return ops.transpose(planes, [*range(2, x.rank), 1, 0])


def _matmul(a: Value, b: Value) -> Value:
    """In bfloat16, the rounding errors of a spectrum's loud bins would drown its quiet ones."""
    return apply(Matmul(ops.DEFAULT, (), keeps_precision=True), src=a, weights=b)


def _factors(length: int) -> list[int] | None:
    """None if a prime factor is too large for one product."""
    factors = []
    while length > 2 * _RADIX:
        candidates = (*range(_RADIX, 1, -1), *range(_RADIX + 1, _MAX_RADIX + 1))
        radix = next((each for each in candidates if length % each == 0), None)
        if radix is None:
            return None
        factors.append(radix)
        length //= radix
    return [*factors, length] if length > 1 or not factors else factors


def _by_factors(x: Value, factors: list[int], sign: int, bins: int) -> Value:
    """From (parts, length, columns) to (2, bins, columns). Each column is one transform."""
    columns = x.shape[2]
    done = 1  # the product of the earlier factors, whose bins have become more columns
    for radix in factors[:-1]:
        rest = x.shape[1] // radix
        sums = _product(ops.reshape(x, (x.shape[0], radix, rest * done * columns)), sign, radix)
        turns = from_sizes((2, radix, rest, 1), x.dtype, _roots, radix, rest, radix * rest, sign)
        sums = _times(ops.reshape(sums, (2, radix, rest, done * columns)), turns)
        done *= radix
        x = ops.reshape(ops.transpose(sums, [0, 2, 1, 3]), (2, rest, done * columns))
    last = -(-bins // done)
    sums = ops.reshape(_product(x, sign, last), (2, last * done, columns))
    return ops.cut(sums, 1, slice(bins))


def _product(x: Value, sign: int, bins: int) -> Value:
    """As `_by_factors` with one factor. The result's first two axes are merged."""
    parts, length, columns = x.shape
    matrix = _matrix(ops.transpose(x, [2, 1, 0]), length, sign, bins, 2)
    matrix = ops.reshape(ops.transpose(matrix, [3, 2, 1, 0]), (2 * bins, parts * length))
    return _matmul(matrix, ops.reshape(x, (parts * length, columns)))


def _by_convolution(x: Value, length: int, sign: int, bins: int) -> Value:
    """As `_by_factors`. Since 2jk = j² + k² - (k - j)², the sums are a convolution with a chirp."""
    samples = x.shape[1]
    period = 1
    while period < samples + bins - 1:
        period *= 2
    factors = _factors(period)
    assert factors

    def chirp(count: int) -> Value:
        return from_sizes((2, count, 1), x.dtype, _chirp, count, length, sign)

    taps = from_sizes((2, period, 1), x.dtype, _chirp_taps, period, bins, length, -sign)
    response = _by_factors(taps, factors, -1, period)
    spectrum = _by_factors(_padded(_times(x, chirp(samples)), period), factors, -1, period)
    sums = _by_factors(_times(spectrum, response), factors, 1, period)
    return _times(ops.cut(sums, 1, slice(bins)), chirp(bins))


def _times(x: Value, factor: Value) -> Value:
    """The complex product. The parts lie along the first axis."""
    if x.shape[0] == 1:
        return ops.step("mul", x, factor)
    real, imaginary = (ops.cut(factor, 0, slice(i, i + 1)) for i in range(2))
    signs = array_of([-1, 1], (2, *[1] * (x.rank - 1)), x.dtype)
    crossed = ops.step(
        "mul", ops.cut(x, 0, slice(None, None, -1)), ops.step("mul", imaginary, signs)
    )
    return ops.step("add", crossed, ops.step("mul", x, real))


def _padded(x: Value, length: int) -> Value:
    return ops.pad(x, [(0, 0), (0, length - x.shape[1]), (0, 0)], scalar(0, x.dtype))


def _matrix(x: Value, length: int, sign: int, bins: int, kept: int) -> Value:
    """(samples, parts, bins, kept), for an `x` whose last axes are the samples and their parts."""
    shape = (*x.shape[-2:], bins, kept)
    return from_sizes(shape, x.dtype, _real_matrix, *shape, length, sign)


def _real_matrix(
    samples: int, parts: int, bins: int, kept: int, length: int, sign: int
) -> NDArray[Any]:
    cos, sin = _roots(samples, bins, length, sign)
    return np.array([[cos, sin], [-sin, cos]])[:parts, :kept].transpose(2, 0, 3, 1)


def _roots(rows: int, columns: int, length: int, sign: int) -> NDArray[Any]:
    powers = np.outer(np.arange(rows), np.arange(columns))
    return _on_circle(sign * powers, length)


def _chirp(count: int, length: int, sign: int) -> NDArray[Any]:
    return _on_circle(sign * np.arange(count) ** 2, 2 * length)


def _chirp_taps(period: int, bins: int, length: int, sign: int) -> NDArray[Any]:
    """The chirp at each distance k - j, modulo the period. It includes the inverse's scale."""
    distances = np.arange(period)
    distances[bins:] -= period
    return np.asarray(_on_circle(sign * distances**2, 2 * length) / period)


def _on_circle(steps: NDArray[Any], whole: int) -> NDArray[Any]:
    """The cosines and sines of `steps / whole` turns. Those of quarter turns are exact."""
    steps = steps % whole
    angles = steps * (2 * np.pi / whole)
    points = np.array([np.cos(angles), np.sin(angles)])
    return np.where(4 * steps % whole == 0, np.rint(points), points)
