"""What front ends and passes write a graph with. Arrays broadcast, and axes count, as in NumPy.

Layers need nothing here: `graph.apply` takes any operation of `_problems`.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import NDArray

from .._primitives.arrays import require_room
from .._problems.concat import Concat, source_name
from .._problems.elementwise import Elementwise
from .._problems.epilogue import Step
from .._problems.errors import IndexRangeError
from .._problems.gather import Gather
from .._problems.gemm import Matmul
from .._problems.norm import Softmax
from .._problems.reduce import Reduce
from .._problems.resample import Resample
from .._problems.result import Result
from .._problems.tensor import Spec
from .._problems.types import BOOL, F32, FLOATS, S32, S64, DType
from .evaluate import data_of
from .graph import FAULT, Value, apply, constant, scalar
from .views import Expand, Reshape, Slice, Transpose

DEFAULT = Result(None, None)  # the result's type follows from the inputs
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def reshape(x: Value, shape: Iterable[int]) -> Value:
    """One extent may be -1."""
    wanted = tuple(map(int, shape))
    known = math.prod(extent for extent in wanted if extent != -1)
    if wanted.count(-1) == 1 and known > 0 and x.size % known == 0:
        wanted = tuple(x.size // known if extent == -1 else extent for extent in wanted)
    if min(wanted, default=0) < 0 or math.prod(wanted) != x.size:
        raise ValueError(f"an array of shape {x.shape} cannot be reshaped to {wanted}")
    if isinstance(x.operation, Reshape):
        x = x["src"]
    return x if wanted == x.shape else apply(Reshape(wanted), src=x)


def transpose(x: Value, order: Iterable[int]) -> Value:
    axes = normalize_axis_tuple(tuple(order), x.rank)
    if len(axes) != x.rank:
        raise ValueError(f"the order {axes} must name each axis of shape {x.shape} once")
    if isinstance(x.operation, Transpose):
        return transpose(x["src"], [x.operation.order[axis] for axis in axes])
    if axes == tuple(range(x.rank)):
        return x
    return apply(Transpose(tuple(x.shape[axis] for axis in axes), axes), src=x)


def swap_last_axes(x: Value) -> Value:
    return transpose(x, [*range(x.rank - 2), -1, -2])


def cut(x: Value, axis: int, part: slice) -> Value:
    """A slice along one axis."""
    axis = normalize_axis_index(axis, x.rank)
    picked = range(x.shape[axis])[part]
    if picked == range(x.shape[axis]):
        return x
    shape = _replaced(x.shape, axis, len(picked))
    starts = _replaced((0,) * x.rank, axis, picked.start if picked else 0)
    steps = _replaced((1,) * x.rank, axis, picked.step if len(picked) > 1 else 1)
    return apply(Slice(shape, starts, steps), src=x)


def expand(x: Value, shape: Iterable[int]) -> Value:
    wanted = tuple(map(int, shape))
    if broadcast_shape(x.shape, wanted) != wanted:
        raise ValueError(f"an array of shape {x.shape} does not broadcast to {wanted}")
    return x if wanted == x.shape else apply(Expand(wanted), src=unexpanded(x))


def unexpanded(x: Value) -> Value:
    return x["src"] if isinstance(x.operation, Expand) else x


def broadcast_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """As NumPy's, which refuses shapes that no memory could hold with a misleading error."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    extents = [set(column) - {1} or {1} for column in columns]
    if any(len(choices) > 1 or min(choices) < 0 for choices in extents):
        raise ValueError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast together")
    return tuple(choices.pop() for choices in extents)


def step(
    op: str,
    x: Value,
    *operands: Value | float,
    alpha: float = 0.0,
    beta: float = 0.0,
    dtype: DType | None = None,
) -> Value:
    """One `Step` on `x`. Numbers take its type. Integers are exact, and wrap around.

    A comparison gives booleans, and any other step the type of `x`.
    """
    arrays = [each if isinstance(each, Value) else scalar(each, x.dtype) for each in operands]
    shape = broadcast_shape(x.shape, *(array.shape for array in arrays))
    if op == "prelu":  # as a post-op it would take a 1D array for one slope for each channel
        arrays = [expand(array, shape) for array in arrays]
    named = {f"operand{i}": array for i, array in enumerate(arrays)}
    if dtype is None:
        dtype = BOOL if op in (*COMPARISONS, "isnan", "isinf") else x.dtype
    steps = (Step(op, tuple(named), float(alpha), float(beta)),)
    operation = Elementwise(Result(dtype, None), steps, wraps=x.dtype not in (*FLOATS, BOOL))
    return apply(operation, src=expand(x, shape), **named)


def where(condition: Value, if_true: Value, if_false: Value) -> Value:
    return step("select", if_true, if_false, condition)


def cast(x: Value, dtype: DType) -> Value:
    """As `astype`: floats go to integers towards 0, and integers wrap around."""
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return step("ne", x, 0)
    return apply(Elementwise(Result(dtype, None), (), wraps=dtype not in FLOATS), src=x)


def quantize(x: Value, scale: Value, zero_point: Value) -> Value:
    """`round(x / scale) + zero_point`, saturated to the zero point's type. Ties go to even."""
    rounded = step("round", step("div", x, scale))
    return step("add", rounded, cast(zero_point, F32), dtype=zero_point.dtype)


def dequantize(x: Value, scale: Value, zero_point: Value, dtype: DType = F32) -> Value:
    """`(x - zero_point) * scale`, computed in float32 and rounded to `dtype`."""
    return step("mul", step("sub", cast(x, F32), cast(zero_point, F32)), scale, dtype=dtype)


def matmul(a: Value, b: Value) -> Value:
    return apply(Matmul(DEFAULT, ()), src=a, weights=b)


def concat(parts: Sequence[Value], axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    named = {source_name(i): part for i, part in enumerate(parts)}
    axis = normalize_axis_index(axis, parts[0].rank)
    return apply(Concat(Result(parts[0].dtype, None), (), axis), **named)


def reduce(x: Value, kind: str, axes: Iterable[int], keepdims: bool = False) -> Value:
    """The result has the type of `x`, or for "argmax" and "argmin" int64."""
    result = DEFAULT if kind.startswith("arg") else Result(x.dtype, None)
    return apply(Reduce(result, (), kind, sorted_axes(axes, x.rank), keepdims), src=x)


def softmax(x: Value, axis: int, log: bool = False) -> Value:
    return apply(Softmax(DEFAULT, (), normalize_axis_index(axis, x.rank), log), src=x)


def sorted_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted(normalize_axis_tuple(tuple(axes), rank)))


def resample(
    x: Value,
    indices: dict[int, NDArray[Any]],
    weights: dict[int, NDArray[Any]] | None = None,
    fill: Value | None = None,
) -> Value:
    """For each axis to resample, a table of (results, taps). `Resample` has their meaning."""
    if not indices:
        return x
    named = {f"indices{axis}": constant(table.astype(S32)) for axis, table in indices.items()}
    named |= {f"weights{axis}": constant(table) for axis, table in (weights or {}).items()}
    if fill is not None:
        named["fill"] = reshape(fill, ())
    return apply(Resample(Result(x.dtype, None), (), tuple(sorted(indices))), src=x, **named)


def pad(x: Value, widths: Sequence[tuple[int, int]], fill: Value | str) -> Value:
    """`fill` is a scalar, or the mode of `numpy.pad` that repeats elements.

    A negative width crops the array first, and then the padding at its other end.
    """
    shape = [extent + sum(pair) for extent, pair in zip(x.shape, widths, strict=True)]
    if min(shape, default=0) < 0:
        raise ValueError(f"padding {list(widths)} crops more than shape {x.shape} holds")
    require_room(Spec(shape, x.dtype))
    added = []
    for axis, (before, after) in enumerate(widths):
        x = cut(x, axis, slice(max(-before, 0), max(x.shape[axis] + min(after, 0), 0)))
        missing = shape[axis] - x.shape[axis]
        leading = min(max(before, 0), missing)
        added.append((leading, missing - leading))
        if missing:
            require_room(Spec((2, shape[axis]), S64))  # for its table
    how: Any = {"mode": fill} if isinstance(fill, str) else {"constant_values": -1}
    indices = {
        axis: np.pad(np.arange(x.shape[axis]), pair, **how)[:, None]
        for axis, pair in enumerate(added)
        if any(pair)
    }
    return resample(x, indices, fill=None if isinstance(fill, str) else fill)


def gather(
    x: Value, indices: Value, axis: int, elements: bool = False, negative: bool = True
) -> Value:
    """`numpy.take`, or with `elements` `take_along_axis`. `negative` indices count from the end."""
    axis = normalize_axis_index(axis, x.rank)
    fault = FAULT
    if indices.is_constant:
        picks, extent = data_of(indices), x.shape[axis]
        if picks.size and not -extent * negative <= picks.min() <= picks.max() < extent:
            raise IndexRangeError(
                f"indices from {picks.min()} to {picks.max()} are out of range for an axis of "
                f"{extent} elements"
            )
        if picks.size == 1 and not elements:
            first = int(picks.item()) % extent
            shape = (*x.shape[:axis], *picks.shape, *x.shape[axis + 1 :])
            return reshape(cut(x, axis, slice(first, first + 1)), shape)
        fault = constant(np.zeros(1, S32))  # checked indices never write it
    return apply(Gather(axis, elements, negative), src=x, indices=indices, fault=fault)


def _replaced(values: tuple[int, ...], axis: int, value: int) -> tuple[int, ...]:
    return (*values[:axis], value, *values[axis + 1 :])
