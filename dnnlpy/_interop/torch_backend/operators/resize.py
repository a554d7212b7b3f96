"""Interpolation, adaptive pooling and padding. Each is a table of taps for each axis.

The gradient of each is the same operation with its tables transposed.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...._graph import ops
from ...._graph.graph import Value, apply
from ...._problems import pool
from ...._problems.resize import (
    AxisTables,
    area_tables,
    padding_tables,
    torch_coordinate_type,
    torch_tables,
)
from ...._problems.types import DType
from ...._problems.window import Window
from .common import Expected, math_type, number, require, require_floats, translates

Shape = tuple[int, ...]
Tables = dict[int, AxisTables]  # by axis


def _resampled(x: Value, tables: Tables) -> Value:
    changed = {axis: each for axis, each in tables.items() if not each.is_identity(x.shape[axis])}
    indices = {axis: each.indices for axis, each in changed.items()}
    weights = {
        axis: each.weights.astype(math_type(x.dtype))
        for axis, each in changed.items()
        if each.weights is not None
    }
    return ops.resample(x, indices, weights)


def _spread(grad: Value, tables: Tables, src: Shape) -> Value:
    return _resampled(grad, {axis: _transposed(each, src[axis]) for axis, each in tables.items()})


def _transposed(tables: AxisTables, src: int) -> AxisTables:
    """For each element of the source, the results that read it."""
    if tables.is_identity(src):
        return tables
    weights = np.ones(tables.indices.shape) if tables.weights is None else tables.weights
    results, taps = np.nonzero(weights)
    order = np.argsort(tables.indices[results, taps], kind="stable")
    results, taps = results[order], taps[order]
    elements = tables.indices[results, taps]
    slots = np.arange(len(elements)) - np.searchsorted(elements, elements)
    readers = np.zeros((src, slots.max() + 1), int)
    shares = np.zeros(readers.shape)
    readers[elements, slots] = results
    shares[elements, slots] = weights[results, taps]
    return AxisTables(readers, shares)


def _interpolation(
    src: Shape,
    dst: Shape,
    generic: DType | None,
    scales: Sequence[float] | None,
    mode: str,
    corners: bool | None,
) -> Tables:
    kind = mode.removeprefix("bi").removeprefix("tri")
    given = dict(enumerate(scales or (), 2))
    return {
        axis: torch_tables(src[axis], dst[axis], kind, bool(corners), given.get(axis), generic)
        for axis in range(2, len(src))
    }


@translates("interpolate", "dnnlpy")
def _interpolate(out: Expected, x: Value, _: Any, *options: Any) -> Value:
    require_floats(x)
    generic = torch_coordinate_type(out.shape, x.dtype, channels_last=False)
    return _resampled(x, _interpolation(x.shape, out.shape, generic, *options))


@translates("interpolate_backward", "dnnlpy")
def _interpolate_backward(out: Expected, grad: Value, _: Any, *options: Any) -> Value:
    """PyTorch's gradients have one rule for the nearest element, whichever kernel went forward."""
    return _spread(grad, _interpolation(out.shape, grad.shape, None, *options), out.shape)


def _upsample(mode: str, out: Expected, x: Value, size: Any, *options: Any) -> Value:
    """The form in exported programs. `options` is align_corners, if any, and then the scales."""
    return _interpolate(out, x, size, options[-1], mode, len(options) > 1 and options[0])


for _mode, _names in {
    "nearest": "upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec",
    "nearest-exact": " ".join(f"_upsample_nearest_exact{rank}d.vec" for rank in (1, 2, 3)),
    "linear": "upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec",
    "cubic": "upsample_bicubic2d.vec",
}.items():
    translates(_names)(partial(_upsample, _mode))


def _windows(rank: int, src: Shape, dst: Shape) -> Tables:
    return {axis: area_tables(src[axis], dst[axis]) for axis in range(len(src) - rank, len(src))}


def _adaptive_pool(kind: str, rank: int, out: Expected, x: Value, _: Any) -> Value:
    require_floats(x)
    require(1 not in out.used, "its indices to go unused")
    pairs = list(zip(x.shape[-rank:], out.shape[-rank:], strict=True))
    if all(dst == 1 for _, dst in pairs):
        return ops.reduce(x, "max" if kind == "max" else "mean", range(-rank, 0), keepdims=True)
    if x.rank == rank + 2 and not any(src % dst for src, dst in pairs):
        kernel = tuple(src // dst for src, dst in pairs)
        layer = pool.Forward(
            kind, kernel, Window.parse(kernel, 0, 1), False, ops.DEFAULT, (), False
        )
        return apply(layer, src=x)
    windows = _windows(rank, x.shape, out.shape)
    if kind == "avg":
        return _resampled(x, windows)
    for axis, (indices, _) in windows.items():  # a short window repeats its last element
        taps = ops.resample(x, {axis: indices.reshape(-1, 1)})
        split = ops.reshape(taps, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
        x = ops.reduce(split, "max", [axis + 1])
    return x


def _adaptive_average_backward(rank: int, out: Expected, grad: Value, _: Value) -> Value:
    return _spread(grad, _windows(rank, out.shape, grad.shape), out.shape)


for _rank in (2, 3):
    translates(f"adaptive_max_pool{_rank}d")(partial(_adaptive_pool, "max", _rank))
    translates(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_pool, "avg", _rank))
    translates(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_average_backward, _rank))


def _widths(amounts: list[int], rank: int) -> list[tuple[int, int]]:
    """PyTorch lists them from the last axis on."""
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    return [(0, 0)] * (rank - len(pairs)) + pairs[::-1]


@translates("constant_pad_nd")
def _constant_pad(out: Expected, x: Value, amounts: list[int], fill: float) -> Value:
    return ops.pad(x, _widths(amounts, x.rank), number(fill, x.dtype))


def _padding(mode: str, src: Shape, amounts: list[int]) -> Tables:
    """PyTorch pads first and crops afterwards."""
    tables = {}
    for axis, (before, after) in enumerate(_widths(amounts, len(src))):
        padded = padding_tables(src[axis], max(before, 0), max(after, 0), mode).indices
        tables[axis] = AxisTables(padded[max(-before, 0) : len(padded) + min(after, 0)])
    return tables


def _pad(mode: str, out: Expected, x: Value, amounts: list[int]) -> Value:
    return _resampled(x, _padding(mode, x.shape, amounts))


def _pad_backward(mode: str, out: Expected, grad: Value, _: Value, amounts: list[int]) -> Value:
    return _spread(grad, _padding(mode, out.shape, amounts), out.shape)


for _mode, _name in (("reflect", "reflection"), ("replicate", "replication")):
    for _rank in (1, 2, 3):
        translates(f"{_name}_pad{_rank}d")(partial(_pad, _mode))
        translates(f"{_name}_pad{_rank}d_backward")(partial(_pad_backward, _mode))
