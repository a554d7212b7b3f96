"""What front ends and passes write a graph with. Arrays broadcast, and axes count, as in NumPy.

Layers need nothing here: `graph.apply` takes any operation of `_problems`.
"""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import NDArray

from .. import _sizes as sizes
from .._primitives.arrays import require_room
from .._problems.concat import Concat, source_name
from .._problems.elementwise import Bitcast, Elementwise
from .._problems.epilogue import Step
from .._problems.errors import IndexRangeError
from .._problems.gather import Gather
from .._problems.gemm import Matmul
from .._problems.norm import Softmax
from .._problems.reduce import Reduce
from .._problems.resample import Resample
from .._problems.result import Result
from .._problems.tensor import Spec, with_axis
from .._problems.tensor import broadcast_shape as broadcast_shape
from .._problems.types import BOOL, F32, FLOATS, S32, S64, U8, U32, U64, DType
from .._sizes.size import MAX_EXTENT
from .evaluate import data_of, elements_of
from .from_sizes import folded
from .graph import FAULT, SMALL, Value, apply, array_of, constant, from_sizes, scalar
from .tables import Elements, listed, progression
from .views import Expand, Reshape, Slice, Transpose

DEFAULT = Result(None, None)  # the result's type follows from the inputs
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def apply_or_fold(operation: Any, **inputs: Value) -> Value:
    """As `apply`. Arithmetic on a few sizes is done here, so that its results are sizes too."""
    value = apply(operation, **inputs)
    if value.is_constant or not all(map(_is_listed, inputs.values())) or not _is_small(value):
        return value
    elements: Elements = []
    places = {}
    for name, each in inputs.items():
        places[name] = np.arange(len(elements), len(elements) + each.size).reshape(each.shape)
        elements += elements_of(each)
    found = folded(operation, places, elements, inputs["src"].dtype, value.dtype)
    return value if found is None else array_of(found, value.shape, value.dtype)


def _is_listed(x: Value) -> bool:
    return _is_small(x) and (x.is_constant or (x.table is not None and x.table.function is listed))


def _is_small(x: Value) -> bool:
    return not sizes.is_free(*x.shape) and x.size <= SMALL


def _extents(shape: Iterable[int]) -> tuple[int, ...]:
    return tuple(n if sizes.is_free(n) and isinstance(n, int) else operator.index(n) for n in shape)


def reshape(x: Value, shape: Iterable[int]) -> Value:
    """One extent may be -1."""
    wanted = _extents(shape)
    known = math.prod(extent for extent in wanted if extent != -1)
    if wanted.count(-1) == 1 and known > 0 and x.size % known == 0:
        wanted = tuple(x.size // known if extent == -1 else extent for extent in wanted)
    if any(extent < 0 for extent in wanted) or math.prod(wanted) != x.size:
        raise ValueError(f"an array of shape {x.shape} cannot be reshaped to {wanted}")
    if isinstance(x.operation, Reshape):
        x = x["src"]
    return x if sizes.are_same(wanted, x.shape) else apply_or_fold(Reshape(wanted), src=x)


def transpose(x: Value, order: Iterable[int]) -> Value:
    axes = normalize_axis_tuple(tuple(order), x.rank)
    if len(axes) != x.rank:
        raise ValueError(f"the order {axes} must name each axis of shape {x.shape} once")
    if isinstance(x.operation, Transpose):
        return transpose(x["src"], [x.operation.order[axis] for axis in axes])
    if axes == tuple(range(x.rank)):
        return x
    return apply_or_fold(Transpose(tuple(x.shape[axis] for axis in axes), axes), src=x)


def swap_last_axes(x: Value) -> Value:
    return transpose(x, [*range(x.rank - 2), -1, -2])


def cut(x: Value, axis: int, part: slice) -> Value:
    """A slice along one axis."""
    axis = normalize_axis_index(axis, x.rank)
    first, count, step = picked(x.shape[axis], part)
    if sizes.are_same((first, count, step), (0, x.shape[axis], 1)):
        return x
    shape = with_axis(x.shape, axis, count)
    starts = with_axis((0,) * x.rank, axis, first)
    return apply_or_fold(Slice(shape, starts, with_axis((1,) * x.rank, axis, step)), src=x)


def picked(extent: int, part: slice) -> tuple[int, int, int]:
    """The first place that a slice takes, their number, and its step. `range` would pin sizes."""
    step = 1 if part.step is None else operator.index(part.step)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def place(given: int | None, default: int) -> int:
        if given is None:
            return default
        given = _extents([given])[0]
        if abs(given) > MAX_EXTENT >= extent:  # how ONNX writes "to the end"
            return high if given > 0 else low
        # These leave guards. An end is nearly always inside, and the extent is then simpler.
        return min(max(given + extent if given < 0 else given, low), high)

    first = place(part.start, low if step > 0 else high)
    count = -((first - place(part.stop, high if step > 0 else low)) // step)
    return (0, 0, 1) if count <= 0 else (first, count, step if count > 1 else 1)


def expand(x: Value, shape: Iterable[int]) -> Value:
    wanted = _extents(shape)
    if broadcast_shape(x.shape, wanted) != wanted:
        raise ValueError(f"an array of shape {x.shape} does not broadcast to {wanted}")
    is_whole = len(wanted) == x.rank and wanted == x.shape
    return x if is_whole else apply_or_fold(Expand(wanted), src=unexpanded(x))


def arange(count: int, start: float = 0, step: float = 1, dtype: DType = S64) -> Value:
    """`start + i * step` for each `i` below `count`, in int64 or float64, and then rounded."""
    require_room(Spec((2, count), S64))  # the numbers, and their converted copy
    return from_sizes((count,), dtype, progression, count, start, step)


def unexpanded(x: Value) -> Value:
    return x["src"] if isinstance(x.operation, Expand) else x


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
    return apply_or_fold(operation, src=expand(x, shape), **named)


def where(condition: Value, if_true: Value, if_false: Value) -> Value:
    return step("select", if_true, if_false, condition)


def cast(x: Value, dtype: DType) -> Value:
    """As `astype`: floats go to integers towards 0, and integers wrap around."""
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return step("ne", x, 0)
    return apply_or_fold(Elementwise(Result(dtype, None), (), wraps=dtype not in FLOATS), src=x)


def for_sums(x: Value) -> Value:
    """Integers as int64, whose sum wraps around when cast back. A narrow sum would saturate."""
    return x if x.dtype in FLOATS else cast(x, S64)


def bitcast(x: Value, dtype: DType) -> Value:
    """The same bits as another type. Any byte but 0 becomes True."""
    if isinstance(x.operation, Bitcast):
        x = x["src"]
    if dtype == BOOL and x.dtype != BOOL:
        return cast(bitcast(x, U8), BOOL)
    return x if x.dtype == dtype else apply(Bitcast(dtype), src=x)


def quantize(x: Value, scale: Value, zero_point: Value) -> Value:
    """`round(x / scale) + zero_point`, saturated to the zero point's type. Ties go to even."""
    rounded = step("round", step("div", x, scale))
    return step("add", rounded, cast(zero_point, F32), dtype=zero_point.dtype)


def dequantize(x: Value, scale: Value, zero_point: Value, dtype: DType = F32) -> Value:
    """`(x - zero_point) * scale`, computed in float32 and rounded to `dtype`."""
    return step("mul", step("sub", cast(x, F32), cast(zero_point, F32)), scale, dtype=dtype)


def matmul(a: Value, b: Value) -> Value:
    return apply_or_fold(Matmul(DEFAULT, ()), src=a, weights=b)


def concat(parts: Sequence[Value], axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    named = {source_name(i): part for i, part in enumerate(parts)}
    axis = normalize_axis_index(axis, parts[0].rank)
    return apply_or_fold(Concat(Result(parts[0].dtype, None), (), axis), **named)


def reduce(x: Value, kind: str, axes: Iterable[int], keepdims: bool = False) -> Value:
    """The result has the type of `x`, or for "argmax" and "argmin" int64."""
    if x.dtype in (U32, U64):
        # As int64, less half the range where that keeps the elements in order.
        offset = -(2**63) if x.dtype == U64 and kind.endswith(("max", "min")) else 0
        found = reduce(step("add", cast(x, S64), offset), kind, axes, keepdims)
        return found if kind.startswith("arg") else cast(step("sub", found, offset), x.dtype)
    result = DEFAULT if kind.startswith("arg") else Result(x.dtype, None)
    return apply_or_fold(Reduce(result, (), kind, sorted_axes(axes, x.rank), keepdims), src=x)


def softmax(x: Value, axis: int, log: bool = False) -> Value:
    return apply_or_fold(Softmax(DEFAULT, (), normalize_axis_index(axis, x.rank), log), src=x)


def sorted_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted(normalize_axis_tuple(tuple(axes), rank)))


def resample(
    x: Value,
    indices: Mapping[int, NDArray[Any] | Value],
    weights: Mapping[int, NDArray[Any] | Value] | None = None,
    fill: Value | None = None,
) -> Value:
    """For each axis to resample, a known table of (results, taps). `Resample` has their meaning."""
    if not indices:
        return x
    named = {
        f"indices{axis}": table if isinstance(table, Value) else constant(table.astype(S32))
        for axis, table in indices.items()
    }
    for axis, table in (weights or {}).items():
        named[f"weights{axis}"] = table if isinstance(table, Value) else constant(table)
    if fill is not None:
        named["fill"] = reshape(fill, ())
    return apply(Resample(Result(x.dtype, None), (), tuple(sorted(indices))), src=x, **named)


def pad(x: Value, widths: Sequence[tuple[int, int]], fill: Value | str) -> Value:
    """`fill` is a scalar, or the mode of `numpy.pad` that repeats elements.

    A negative width crops the array first, and then the padding at its other end.
    """
    shape = [extent + sum(pair) for extent, pair in zip(x.shape, widths, strict=True)]
    if any(extent < 0 for extent in shape):
        raise ValueError(f"padding {list(widths)} crops more than shape {x.shape} holds")
    require_room(Spec(shape, x.dtype))
    mode = fill if isinstance(fill, str) else "constant"
    indices = {}
    for axis, (before, after) in enumerate(widths):
        if before < 0 or after < 0:
            x = cut(x, axis, slice(max(-before, 0), max(x.shape[axis] + min(after, 0), 0)))
        if not sizes.are_same(missing := shape[axis] - x.shape[axis], 0):
            require_room(Spec((2, shape[axis]), S64))  # for its table
            if mode != "constant" and not x.shape[axis]:
                raise ValueError(f"an empty axis cannot be padded in mode {mode!r}")
            leading = sizes.minimum(sizes.maximum(before, 0), missing)
            arguments = x.shape[axis], leading, missing - leading, mode
            indices[axis] = from_sizes((shape[axis], 1), S32, padded_places, *arguments)
    return resample(x, indices, fill=None if isinstance(fill, str) else fill)


def padded_places(extent: int, before: int, after: int, mode: Any) -> NDArray[Any]:
    """The element at each place of a padded axis. -1 stands for a constant."""
    if mode != "constant":
        return np.asarray(np.pad(np.arange(extent), (before, after), mode))
    places = np.arange(-before, extent + after)
    places[:before] = places[before + extent :] = -1
    return places


def gather(
    x: Value, indices: Value, axis: int, elements: bool = False, negative: bool = True
) -> Value:
    """`numpy.take`, or with `elements` `take_along_axis`. `negative` indices count from the end."""
    axis = normalize_axis_index(axis, x.rank)
    fault = FAULT
    if indices.is_constant:
        picks, extent = data_of(indices), x.shape[axis]
        require_in_range(picks, -extent * negative, extent)
        if picks.size == 1 and not elements:
            first = int(picks.item()) % extent
            shape = (*x.shape[:axis], *picks.shape, *x.shape[axis + 1 :])
            return reshape(cut(x, axis, slice(first, first + 1)), shape)
        fault = constant(np.zeros(1, S32))  # checked indices never write it
    return apply_or_fold(Gather(axis, elements, negative), src=x, indices=indices, fault=fault)


def require_in_range(indices: NDArray[Any], lowest: int, extent: int) -> None:
    low, high = (int(indices.min()), int(indices.max())) if indices.size else (0, 0)
    if indices.size and not (lowest <= low and high < extent):
        raise IndexRangeError(
            f"indices from {low} to {high} are out of range for an axis of {extent} elements"
        )
