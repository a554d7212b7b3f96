"""Conversions into float64, where the reference works, and back out of it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._problems.types import BF16, BOOL, FLOATS, S32, S64, U64, DType

Array = NDArray[Any]


def widen(values: Array, taken_as: DType) -> Array:
    """A dense float64 copy of values that a kernel reads into the type `taken_as`."""
    if taken_as in FLOATS and not np.can_cast(values.dtype, taken_as):
        values = values.astype(taken_as)
    return values.astype(np.float64, order="C")


def wrap(sums: Array, sum_type: DType) -> Array:
    """Sums as an accumulator of `sum_type` leaves them: int32 wraps around."""
    if sum_type != S32:
        return sums
    return sums.astype(np.int64).astype(np.int32).astype(np.float64)


def round_to(values: Array, dtype: DType) -> Array:
    """Rounds float64 or int64 values once, half to even. Integers saturate, and NaN gives 0."""
    values = np.asarray(values)
    if dtype == BF16:
        return _round_to_odd_float32(values).astype(dtype)
    if dtype in FLOATS or dtype == BOOL:
        return values.astype(dtype)
    limits = np.iinfo(dtype)
    if values.dtype == S64:
        return np.asarray(np.clip(values, limits.min, limits.max), dtype)
    held = np.nan_to_num(np.clip(np.rint(values), limits.min, limits.max))
    # float64 rounds the largest int64 up, to a value that does not convert back.
    return np.asarray(np.where(held >= limits.max, dtype.type(limits.max), held.astype(dtype)))


def truncate(values: Array, dtype: DType = S64) -> Array:
    """Values of any type as int64 or uint64. Floats lose their fraction, and saturate."""
    if values.dtype in FLOATS:
        return round_to(np.trunc(values.astype(np.float64)), dtype)
    return values.astype(dtype)


def _round_to_odd_float32(values: Array) -> Array:
    """Rounds to float32, and makes the last bit odd wherever that was inexact.

    ml_dtypes converts through float32. The odd bit keeps its rounding from seeing a false tie.
    """
    exact = values.astype(np.longdouble) if values.dtype in (S64, U64) else values
    nearest = values.astype(np.float32)
    bits = nearest.view(np.uint32)
    bits -= np.abs(nearest) > np.abs(exact)
    bits |= nearest != exact
    return nearest
