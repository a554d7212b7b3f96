"""Conversions into float64, where the reference works, and back out of it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._problems.types import BF16, FLOATS, S32, DType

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
    """Rounds float64 values once, half to even. Integers saturate, and NaN gives 0."""
    if dtype == BF16:
        return _round_to_odd_float32(values).astype(dtype)
    if dtype in FLOATS:
        return values.astype(dtype)
    limits = np.iinfo(dtype)
    held: Array = np.clip(np.rint(values), limits.min, limits.max)
    return np.nan_to_num(held, copy=False).astype(dtype)


def _round_to_odd_float32(values: Array) -> Array:
    """ml_dtypes converts through float32. An odd last bit tells that second rounding that the
    first was inexact, so that it sees no tie where there was none."""
    nearest = values.astype(np.float32)
    bits = nearest.view(np.uint32)
    bits -= np.abs(nearest) > np.abs(values)
    bits |= nearest != values
    return nearest
