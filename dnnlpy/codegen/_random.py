"""Random numbers from blocks of Philox, for the CPU's and the GPU's kernels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._problems.random import (
    ATANH_OVER_X,
    COSINE,
    RUN,
    SINE_OVER_X,
    SQRT_HALF_BITS,
    RandomProblem,
)
from ..ir import _dsl as ir
from ._epilogue import Access
from ._plan import Tensors, stride_values
from ._types import SCALARS

LIBRARY = "random.cl"
_F32, _S32, _U32 = ir.Scalar.F32, ir.Scalar.S32, ir.Scalar.U32
_MANTISSAS = 2**23


class RandomVariant(NamedTuple):
    dst: Access
    is_normal: bool
    math: ir.Scalar

    @classmethod
    def of(cls, problem: RandomProblem, tensors: Tensors) -> "RandomVariant":
        dst = Access.of("dst", tensors["dst"], 0)
        return cls(dst, problem.is_normal, SCALARS[problem.math_type])

    def store(self, k: ir.Builder, block: ir.Expr, lanes: int) -> None:
        """The results of so many consecutive blocks."""
        key, words = k.buffer("src", ir.Scalar.S64), k.allocate("words", _U32, 4 * lanes)
        halves = ir.load(key, 0), ir.load(key, k.argument("src_stride0"))
        k.run(f"dn_philox{lanes if lanes > 1 else ''}", ir.address(words, 0), *halves, block)
        drawn = [k.let("word", ir.load(words, i * lanes, lanes)) for i in range(4)]
        dst, (stride,) = self.dst.bind(k)
        scale, shift, top = (k.argument(name, self.math) for name in ("scale", "shift", "top"))
        first = k.let("first", block // RUN * (4 * RUN) + block % RUN)
        for i, draw in enumerate(self._draws(k, drawn)):
            scaled = k.let("scaled", draw * scale + shift)
            result = ir.cast(ir.select(scaled > top, top, scaled), dst.scalar)
            mask = ir.ramp(first + i * RUN, lanes) < k.argument("results")
            k.store(dst, (first + i * RUN) * stride, result, stride, mask)

    def _draws(self, k: ir.Builder, words: list[ir.Expr]) -> list[ir.Expr]:
        if self.is_normal:
            pairs = (*_normal_pair(k, *words[:2]), *_normal_pair(k, *words[2:]))
            return [ir.cast(draw, self.math) for draw in pairs]
        if self.math is _F32:
            return [_high_bits(word, 24) * 2.0**-24 for word in words]
        return [ir.cast(word, self.math) * 2.0**-32 for word in words]


def values_of(problem: RandomProblem, tensors: Tensors) -> dict[str, float]:
    numbers = {"scale": problem.scale, "shift": problem.shift, "top": problem.top}
    with np.errstate(over="ignore"):
        held = {name: float(problem.math_type.type(each)) for name, each in numbers.items()}
    return {**stride_values(tensors), **held, "results": tensors["dst"].size}


def _normal_pair(k: ir.Builder, first: ir.Expr, second: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    floats = ir.Type(_F32, first.type.lanes)
    uniform = (_high_bits(first, 31) + 0.5) * 2.0**-31
    # This sum's exponent is that for which the mantissa lies between sqrt(1/2) and sqrt(2).
    bits = k.let("bits", ir.bitcast(uniform, first.type) + (127 * _MANTISSAS - SQRT_HALF_BITS))
    exponent = _high_bits(bits, 9) - 127
    mantissa = k.let("mantissa", ir.bitcast((bits & (_MANTISSAS - 1)) + SQRT_HALF_BITS, floats))
    ratio = k.let("ratio", (mantissa - 1) / (mantissa + 1))
    half_log = exponent * _single(math.log(2) / 2) + ratio * _series(k, ATANH_OVER_X, ratio)
    radius = k.let("radius", ir.call("sqrt", half_log * -4))
    # The angle covers half a circle, and one more bit says which half.
    angle = k.let("angle", (_high_bits(second, 24) - 2**23) * _single(math.pi * 2.0**-24))
    side = ir.select(ir.equal(second & 1, 1), -radius, radius)
    return radius * (angle * _series(k, SINE_OVER_X, angle)), side * _series(k, COSINE, angle)


def _high_bits(word: ir.Expr, count: int) -> ir.Expr:
    """As a float32. AVX2 converts only signed integers."""
    return ir.cast(ir.bitcast(word // 2 ** (32 - count), ir.Type(_S32, word.type.lanes)), _F32)


def _series(k: ir.Builder, coefficients: Sequence[float], x: ir.Expr) -> ir.Expr:
    square = k.let("square", x * x)
    total: ir.Expr = ir.Const(_single(coefficients[0]), x.type)
    for coefficient in coefficients[1:]:
        total = total * square + _single(coefficient)
    return total


def _single(number: float) -> float:
    return float(np.float32(number))
