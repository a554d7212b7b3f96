"""What translators of several kinds need."""

from collections.abc import Sequence

from numpy.lib.array_utils import normalize_axis_index

from .... import _sizes as sizes
from ...._graph import ops
from ...._graph.evaluate import data_of
from ...._graph.graph import Value, scalar
from ...._problems.types import BF16, F16, F32, F64, FLOATS


def widened(x: Value) -> Value:
    """In a float type for an operator's inner results: float32 for halves, float64 for integers."""
    return ops.cast(x, F32 if x.dtype in (F32, F16, BF16) else F64)


def unrounded(x: Value) -> Value:
    """Halves as float32, so that an operator rounds only its result. Other types stay."""
    return ops.cast(x, F32) if x.dtype in (F16, BF16) else x


def scaled_for_squares(x: Value, axes: Sequence[int]) -> tuple[Value, Value | None]:
    """`widened(x)` times a factor for each row, so that its squares neither overflow nor vanish.

    The factor is the second result. It is a power of two, and 1 for rows of ordinary numbers.
    """
    wide = widened(x)
    if x.dtype not in (BF16, F32, F64):  # the wider type holds all squares of the others
        return wide, None
    bound, shift = (2.0**400, 2.0**600) if x.dtype == F64 else (2.0**40, 2.0**90)
    largest = ops.step("abs", wide)
    largest = ops.reduce(largest, "max", axes, keepdims=True) if axes else largest
    up, same, down = (scalar(each, wide.dtype) for each in (shift, 1, 1 / shift))
    factor = ops.where(ops.step("lt", largest, 1 / bound), up, same)
    factor = ops.where(ops.step("gt", largest, bound), down, factor)
    return ops.step("mul", wide, factor), factor


def as_scalar(x: Value, name: str) -> Value:
    if x.size != 1:
        raise ValueError(f"{name} has shape {x.shape}; it must hold one value")
    return ops.reshape(x, ())


def float_of(x: Value) -> float | None:
    """The value of a float constant that has one element."""
    is_known = x.is_constant and x.size == 1 and x.dtype in FLOATS
    return float(data_of(x).item()) if is_known else None


def along(vector: Value, axis: int, x: Value, name: str) -> Value:
    """A vector with a value for each place along an axis of `x`, shaped to broadcast with it."""
    axis = normalize_axis_index(axis, x.rank)
    if vector.shape != (x.shape[axis],):
        raise ValueError(f"{name} has shape {vector.shape}; it must be {(x.shape[axis],)}")
    return ops.reshape(vector, vector.shape + (1,) * (x.rank - 1 - axis))


def repeated(x: Value, axis: int, times: int) -> Value:
    """As `numpy.repeat`."""
    before = x.shape[: axis + 1]
    after = x.shape[axis + 1 :]
    spread = ops.expand(ops.reshape(x, (*before, 1, *after)), (*before, times, *after))
    return ops.reshape(spread, (*before[:-1], before[-1] * times, *after))


def places(shape: Sequence[int], axis: int) -> Value:
    """The index along one axis, shaped to broadcast with an array of `shape`."""
    axis = normalize_axis_index(axis, len(shape))
    trailing = (1,) * (len(shape) - 1 - axis)
    return ops.reshape(ops.arange(shape[axis]), (shape[axis], *trailing))


def flipped(x: Value, axis: int) -> Value:
    return ops.cut(x, axis, slice(None, None, -1))


def require_length(name: str, values: Sequence[object], length: int) -> None:
    if len(values) != length:
        raise ValueError(f"{name} has {len(values)} values; it must have {length}")


def concatenated(parts: Sequence[Value], axis: int) -> Value:
    """A part of length 0 may have any other sizes, since a file may leave a cache's unstated."""
    axis = normalize_axis_index(axis, parts[0].rank)
    is_empty = [x.rank == parts[0].rank and sizes.are_same(x.shape[axis], 0) for x in parts]
    if not all(is_empty):
        full = parts[is_empty.index(False)].shape
        shape = (*full[:axis], 0, *full[axis + 1 :])
        pairs = zip(parts, is_empty, strict=True)
        parts = [ops.reshape(x, shape) if empty and x.shape != shape else x for x, empty in pairs]
    return ops.concat(parts, axis)
