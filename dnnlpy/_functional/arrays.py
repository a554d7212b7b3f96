"""The functions that map, join and resize arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _sizes as sizes
from .._primitives import options
from .._primitives.arrays import asarray, require_room, stored
from .._primitives.dispatch import Placeholder, call, repeatable
from .._problems import arguments, types
from .._problems.concat import Concat, source_name
from .._problems.elementwise import Elementwise
from .._problems.resample import Resample
from .._problems.resize import (
    AxisRule,
    Table,
    area_rule,
    filter_taps,
    interpolate_tables,
)
from .._problems.result import Result, require_spatial
from .._problems.tensor import Spec
from .._problems.types import DType
from .._runtime.array import Array
from ..post import PostOp

Shape = tuple[int, ...]

_MAX_CACHED_EXTENT = 2**14  # a longer axis has tables that are too large to keep
_TABLE_WORDS = 32  # for each result, at the peak of making cubic tables

# fmt: off


@repeatable
def elementwise(
    x: Any, post_ops: Sequence[PostOp] = (), *, dtype: Any = None, layout: str | None = None,
    out: Any = None, device: Any = None,
) -> Any:
    """The post-ops alone, on each element. Without any, it copies to another type or layout."""
    steps, operands = options.post_op_steps(post_ops)
    return call(Elementwise(_result(dtype, layout), steps), {"src": x, **operands}, out, device, x)


@repeatable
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


@repeatable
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
    extents = _new_extents(size, src.shape)
    shape = (*src.shape[:2], *extents)
    require_room(Spec(shape, src.dtype))
    named = {"src": src, **operands}
    spatial = range(2, src.ndim)
    if sizes.is_free(*src.shape, *extents):
        rule = (mode, aligned, None, (shape, src.dtype, False))
        named |= src.tables({
            a: area_rule(src.shape[a], shape[a]) if mode == "area"
            else AxisRule(
                shape[a], interpolate_tables, (src.shape[a], shape[a], *rule),
                filter_taps(src.shape[a], shape[a], mode, None, antialias=False),
            )
            for a in spatial if not sizes.are_same(src.shape[a], shape[a])
        })
    else:
        tables = _cached_inputs if max(*extents, *src.shape[2:]) <= _MAX_CACHED_EXTENT else _inputs
        for axis in (a for a in spatial if src.shape[a] != shape[a]):
            named |= tables(axis, src.shape, shape, mode, aligned, src.dtype)
    axes = tuple(axis for axis in spatial if f"indices{axis}" in named)
    return call(Resample(_result(dtype, layout), steps, axes), named, out, device, x)


# fmt: on


def _result(dtype: Any, layout: Any) -> Result:
    parsed = None if dtype is None else types.parse(dtype, types.STORED)
    return Result.parse(None, layout)._replace(dtype=parsed)


def _flat(array: Any) -> Any:
    if isinstance(array, Array):  # which has no reshape
        return asarray(np.ravel(array), device=array.device)
    return array.reshape(-1) if hasattr(array, "reshape") else np.ravel(array)


def _new_extents(size: Any, shape: Shape) -> Shape:
    """In a traced function they may be free."""
    given = size if arguments.is_sequence(size) else [size] * (len(shape) - 2)
    extents = tuple(
        n if sizes.is_free(n) and isinstance(n, int) and n >= 1 else arguments.integer("size", n, 1)
        for n in given
    )
    if len(extents) != len(shape) - 2:
        raise ValueError(f"size is {extents}; it needs one for each spatial axis of {shape}")
    return extents


def _inputs(
    axis: int, src: Shape, dst: Shape, mode: str, aligned: bool, data: DType
) -> dict[str, Table]:
    require_room(Spec((dst[axis], _TABLE_WORDS), types.F64))
    # No layout changes a result, so the nearest elements are PyTorch's for a contiguous tensor.
    tables = interpolate_tables(src[axis], dst[axis], mode, aligned, None, (dst, data, False))
    return tables.inputs(axis, data)


_cached_inputs = functools.lru_cache(maxsize=64)(_inputs)
