"""Conversions to and from the 8-bit floats, which kernels know only as bytes."""

from typing import Literal

import ml_dtypes
import numpy as np

from ...._graph import ops
from ...._graph.graph import Value, constant, scalar
from ...._problems.types import F32, F64, FLOAT8, S32, S64, U8, DType
from .common import widened

RoundMode = Literal["up", "down", "nearest"]
_POWERS_ONLY = np.dtype(ml_dtypes.float8_e8m0fnu)
_SIGN_BIT = 128


def converted(x: Value, dtype: DType, saturate: bool = True, round_mode: RoundMode = "up") -> Value:
    """As `ops.cast`, for all types. The options apply only to a result that is an 8-bit float."""
    if x.dtype == dtype:
        return x
    x = decoded(x)
    if dtype not in FLOAT8:
        return ops.cast(x, dtype)
    wide = ops.cast(x, F32) if x.dtype.itemsize <= 2 else widened(x)
    if dtype == _POWERS_ONLY:
        codes = _codes_of_powers(wide, saturate, round_mode)
    else:
        codes = _codes(wide, dtype, saturate)
    return ops.bitcast(ops.step("round", codes, dtype=U8), dtype)


def decoded(x: Value) -> Value:
    """8-bit floats as float32. Other types stay."""
    if x.dtype not in FLOAT8:
        return x
    table = constant(np.arange(256, dtype=U8).view(x.dtype).astype(F32))
    return ops.gather(table, ops.cast(ops.bitcast(x, U8), S32), 0)


def _codes(x: Value, dtype: DType, saturate: bool) -> Value:
    """The bits of the nearest number, as a float. Ties go to the even one."""
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    steps = 2**limits.nmant  # from one power of two to the next
    largest, infinite, nan, minus_zero = (
        np.array([float(limits.max), np.inf, np.nan, -0.0]).astype(dtype).view(U8).tolist()
    )
    size = ops.step("min", ops.step("abs", x), 2 * float(limits.max))
    power, exponent = _power_below(ops.step("max", size, float(limits.smallest_normal)))
    within = ops.step("round", ops.step("mul", ops.step("div", size, power), steps))
    codes = ops.step(
        "add", within, ops.step("mul", ops.step("sub", exponent, limits.minexp), steps)
    )
    beyond = scalar(largest if saturate else infinite, x.dtype)
    codes = ops.where(ops.step("gt", codes, largest), beyond, codes)
    codes = ops.where(ops.step("isnan", x), scalar(nan, x.dtype), codes)
    is_negative = ops.step("lt", _bits(x), 0)
    if not minus_zero:  # its code is the type's only NaN
        has_sign = ops.step("min", ops.step("gt", codes, 0), ops.step("lt", codes, nan))
        is_negative = ops.step("min", is_negative, has_sign)
    return ops.where(is_negative, ops.step("add", codes, _SIGN_BIT), codes)


def _codes_of_powers(x: Value, saturate: bool, round_mode: RoundMode) -> Value:
    """Code c stands for 2^(c - 127), and 255 for NaN."""
    low, high, size = 2.0**-127, 2.0**127, ops.step("abs", x)
    held = ops.step("clip", size, alpha=low, beta=high)
    # The lowest power is subnormal in float32, so small numbers are doubled.
    doublings = ops.step("lt", held, 1, dtype=x.dtype)
    scaled = ops.step("mul", held, ops.step("add", doublings, 1))
    power, exponent = _power_below(scaled)
    codes = ops.step("add", ops.step("sub", exponent, doublings), 127)
    if round_mode != "down":
        test, limit = ("gt", 1.0) if round_mode == "up" else ("ge", 1.5)
        codes = ops.step("add", codes, ops.step(test, ops.step("div", scaled, power), limit))
    is_nan = ops.step("isnan", x) if saturate else ops.step("ne", held, size)
    return ops.where(is_nan, scalar(255, x.dtype), codes)


def _power_below(x: Value) -> tuple[Value, Value]:
    """For a positive, normal number: the largest power of two up to it, and that exponent."""
    bits = _bits(x)
    exponent_mask = np.array(np.inf, x.dtype).view(bits.dtype).item()
    power = ops.bitcast(ops.step("bit_and", bits, exponent_mask), x.dtype)
    return power, ops.step("round", ops.step("log2", power))


def _bits(x: Value) -> Value:
    return ops.bitcast(x, S64 if x.dtype == F64 else S32)
