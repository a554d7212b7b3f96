"""Operators whose results depend only on attributes and shapes."""

import math

import numpy as np

from .... import _sizes as sizes
from ...._graph import ops
from ...._graph.evaluate import elements_of
from ...._graph.graph import Value, array_of, constant, scalar
from ...._problems.types import F32, FLOATS, S64, DType
from ..table import Array, operator
from .common import as_scalar, places


@operator("Constant")
def given(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value:
    """The reader calls this at load, so that all plans share the value."""
    arrays = [each for each in (value, sparse_value) if each is not None]
    arrays += [np.array(each, F32) for each in (value_float, value_floats) if each is not None]
    arrays += [np.array(each, S64) for each in (value_int, value_ints) if each is not None]
    if len(arrays) != 1:
        raise ValueError(f"it has {len(arrays)} values, and must have one")
    return constant(arrays[0])


@operator("ConstantOfShape")
def constant_of_shape(shape: list[int], *, value: Array | None = None) -> Value:
    fill = scalar(0, F32) if value is None else as_scalar(constant(value), "value")
    return ops.expand(fill, shape)


@operator("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    extents = list(x.shape[start:end])
    return array_of(extents, (len(extents),), S64)


@operator("Size")
def size_of(x: Value) -> Value:
    return scalar(x.size, S64)


@operator("Range", host_inputs=(0, 1, 2))
def arange(start: Value, limit: Value, delta: Value, *, stash_type: DType | None = None) -> Value:
    """Floats are computed in float64, which is as precise as any `stash_type` asks."""
    if any(each.size != 1 for each in (start, limit, delta)):
        raise ValueError("start, limit and delta must each hold one value")
    (first,), (end,), (step,) = map(elements_of, (start, limit, delta))
    if not (step and all(sizes.is_free(x) or math.isfinite(x) for x in (first, end, step))):
        raise ValueError(f"there is no range from {first} to {end} in steps of {step}")
    span = sizes.to_float32(end - first) if start.dtype == F32 else end - first
    count = math.ceil(span / step) if start.dtype in FLOATS else -(-span // step)
    return ops.arange(max(count, 0), first, step, start.dtype)


@operator("EyeLike")
def eye_like(x: Value, *, dtype: DType | None = None, k: int = 0) -> Value:
    if x.rank != 2:
        raise ValueError(f"the input has shape {x.shape}; it must be a matrix")
    diagonals = ops.step("sub", places(x.shape, 1), places(x.shape, 0))
    return ops.cast(ops.step("eq", diagonals, k), dtype or x.dtype)
