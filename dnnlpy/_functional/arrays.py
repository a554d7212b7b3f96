"""The functions that map, join and resize arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._primitives import options
from .._primitives.arrays import asarray, require_room, stored
from .._primitives.dispatch import Placeholder, call
from .._problems import arguments, types
from .._problems.concat import Concat, source_name
from .._problems.elementwise import Elementwise
from .._problems.resample import Resample
from .._problems.resize import Table, torch_coordinate_type, torch_tables
from .._problems.result import Result, require_spatial
from .._problems.tensor import Spec
from .._problems.types import DType
from .._runtime.array import Array
from ..post import PostOp

_MAX_CACHED_EXTENT = 2**14  # a longer axis has tables that are too large to keep
_TABLE_WORDS = 32  # for each result, at the peak of making cubic tables

# fmt: off


def elementwise(
    x: Any, post_ops: Sequence[PostOp] = (), *, dtype: Any = None, layout: str | None = None,
    out: Any = None, device: Any = None,
) -> Any:
    """The post-ops alone, on each element. Without any, it copies to another type or layout."""
    steps, operands = options.post_op_steps(post_ops)
    return call(Elementwise(_result(dtype, layout), steps), {"src": x, **operands}, out, device, x)


def concat(
    arrays: Sequence[Any], axis: int | None = 0, *, post_ops: Sequence[PostOp] = (),
    dtype: Any = None, layout: str | None = None, out: Any = None, device: Any = None,
) -> Any:
    """Joins arrays along an axis, as `numpy.concatenate` does. `axis=None` flattens them first."""
    steps, operands = options.post_op_steps(post_ops)
    if not arguments.is_sequence(arrays):
        raise TypeError(f"arrays must be a list of arrays, not {type(arrays).__name__}")
    if not len(arrays):
        raise ValueError("arrays is empty; concat needs at least one array")
    parts = list(map(_flat, arrays) if axis is None else arrays)
    number = 0 if axis is None else arguments.integer("axis", axis)
    named = {source_name(i): part for i, part in enumerate(parts)} | operands
    return call(Concat(_result(dtype, layout), steps, number), named, out, device, parts[0])


def resize(
    x: Any, size: Any, *, mode: str = "nearest", align_corners: bool = False,
    post_ops: Sequence[PostOp] = (), dtype: Any = None, layout: str | None = None, out: Any = None,
    device: Any = None,
) -> Any:
    """Resizes the spatial axes of `x` (N, C, *spatial), as PyTorch's `interpolate` does.

    `size` is an int, or one for each axis. `mode` is "nearest", "nearest-exact", "linear", "cubic"
    or "area". `align_corners` is for "linear" and "cubic".
    """
    steps, operands = options.post_op_steps(post_ops)
    arguments.choice("mode", mode, ("nearest", "nearest-exact", "linear", "cubic", "area"))
    aligned = align_corners is not None and arguments.flag("align_corners", align_corners)
    if aligned and mode not in ("linear", "cubic"):
        raise ValueError(f"align_corners is for the modes 'linear' and 'cubic', not {mode!r}")
    src: Any = x if isinstance(x, Placeholder) else stored("x", x)
    require_spatial("x", src.shape)
    sizes = arguments.integers("size", size, 1)
    sizes = (sizes,) * (src.ndim - 2) if isinstance(sizes, int) else sizes
    if len(sizes) != src.ndim - 2:
        raise ValueError(f"size is {sizes}; it needs one for each spatial axis of {src.shape}")
    require_room(Spec((*src.shape[:2], *sizes), src.dtype))
    axes = tuple(axis for axis in range(2, src.ndim) if src.shape[axis] != sizes[axis - 2])
    named = {"src": src, **operands}
    tables = _cached_tables if max(*sizes, *src.shape[2:]) <= _MAX_CACHED_EXTENT else _tables
    # No layout changes a result, so the nearest elements are PyTorch's for a contiguous tensor.
    generic = torch_coordinate_type((*src.shape[:2], *sizes), src.dtype, channels_last=False)
    for axis in axes:
        named |= tables(axis, src.shape[axis], sizes[axis - 2], mode, aligned, src.dtype, generic)
    return call(Resample(_result(dtype, layout), steps, axes), named, out, device, x)


# fmt: on


def _result(dtype: Any, layout: Any) -> Result:
    parsed = None if dtype is None else types.parse(dtype, types.STORED)
    return Result.parse(None, layout)._replace(dtype=parsed)


def _flat(array: Any) -> Any:
    if isinstance(array, Array):  # which has no reshape
        return asarray(np.ravel(array), device=array.device)
    return array.reshape(-1) if hasattr(array, "reshape") else np.ravel(array)


def _tables(
    axis: int, src: int, dst: int, mode: str, aligned: bool, data: DType, generic: DType | None
) -> dict[str, Table]:
    require_room(Spec((dst, _TABLE_WORDS), types.F64))
    return torch_tables(src, dst, mode, aligned, None, generic).inputs(axis, data)


_cached_tables = functools.lru_cache(maxsize=64)(_tables)
