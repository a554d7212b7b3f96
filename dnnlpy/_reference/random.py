"""Random numbers, with the same roundings as the kernels."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from .._problems.random import (
    ATANH_OVER_X,
    COSINE,
    RUN,
    SINE_OVER_X,
    SQRT_HALF_BITS,
    RandomProblem,
)
from .._problems.types import F32, S32, U32, U64
from .rounding import Array

_WORD = 2**32


def draw(problem: RandomProblem, arrays: Mapping[str, Array]) -> None:
    dst, number = arrays["dst"], problem.math_type.type
    key, stream = (each % 2**64 for each in arrays["src"].tolist())
    blocks = np.arange(-(-dst.size // (4 * RUN)) * RUN, dtype=U64).reshape(-1, RUN)
    words = philox(key, blocks, np.full_like(blocks, stream))
    if problem.is_normal:
        draws = [*normal_pair(*words[:2]), *normal_pair(*words[2:])]
    elif problem.math_type == F32:
        draws = [(word >> 8) / 2**24 for word in words]
    else:
        draws = [word / _WORD for word in words]
    in_order = np.stack(draws, 1).ravel()[: dst.size].astype(number)
    scaled = in_order * number(problem.scale) + number(problem.shift)
    dst[...] = np.minimum(scaled, number(problem.top))


def philox(key: int, low: Array, high: Array) -> list[Array]:
    """The four words for each counter, which is given as two arrays of uint64."""
    a, b, c, d = low % _WORD, low // _WORD, high % _WORD, high // _WORD
    for turn in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a = second // _WORD ^ b ^ (key + turn * 0x9E3779B9) % _WORD
        c = first // _WORD ^ d ^ (key // _WORD + turn * 0xBB67AE85) % _WORD
        b, d = second % _WORD, first % _WORD
    return [word.astype(U32) for word in (a, b, c, d)]


def normal_pair(first: Array, second: Array) -> tuple[Array, Array]:
    """A point whose distance comes from the first word, and whose direction from the second."""
    uniform = ((first >> 1).astype(F32) + 0.5) * 2.0**-31
    exponent = (uniform.view(S32) - SQRT_HALF_BITS) >> 23
    mantissa = np.ldexp(uniform, -exponent)
    ratio = (mantissa - 1) / (mantissa + 1)  # log(mantissa) is 2 atanh(ratio)
    half_log = exponent.astype(F32) * (math.log(2) / 2) + ratio * _series(ATANH_OVER_X, ratio)
    radius = np.sqrt(half_log * -4)
    angle = ((second >> 8).astype(F32) - 2**23) * (math.pi * 2.0**-24)
    side = np.where(second & 1, -radius, radius)
    return radius * (angle * _series(SINE_OVER_X, angle)), side * _series(COSINE, angle)


def _series(coefficients: Sequence[float], x: Array) -> Array:
    return np.asarray(np.polyval(np.array(coefficients, F32), x * x))
