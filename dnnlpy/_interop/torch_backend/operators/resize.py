"""Interpolation, adaptive pooling and padding. Each is a table of taps for each axis.

The gradient of each is the same operation with its tables transposed.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from .... import _sizes as sizes
from ...._graph import ops, sampling
from ...._graph.graph import Value, apply
from ...._graph.resampling import AxisRule, repeating_rule, resample_by, tables_by
from ...._problems import pool
from ...._problems.resize import (
    AxisTables,
    antialiased_tables,
    area_rule,
    filter_taps,
    interpolate_tables,
    padding_tables,
)
from ...._problems.sample import Mode, Padding
from ...._problems.types import F32, F64, DType
from ...._problems.window import Window
from .common import Expected, number, require, require_floats, translates

Shape = tuple[int, ...]
Rules = dict[int, AxisRule]  # by axis

_SAMPLING_MODES: tuple[Mode, ...] = ("linear", "nearest", "cubic")  # by PyTorch's codes
_SAMPLING_PADDINGS: tuple[Padding, ...] = ("zeros", "border", "reflection")


def _spread(grad: Value, rules: Rules, src: Shape) -> Value:
    spreading = {axis: AxisRule(src[axis], _transposed, (rules[axis], src[axis])) for axis in rules}
    return resample_by(grad, spreading)


def _transposed(rule: AxisRule, src: int) -> AxisTables:
    """For each element of the source, the results that read it."""
    tables = rule.function(*rule.arguments)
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
    src: Shape, dst: Shape, result: tuple[Shape, DType, bool] | None,
    scales: Sequence[float] | None, mode: str, corners: bool | None,
) -> Rules:  # fmt: skip
    kind = mode.removeprefix("bi").removeprefix("tri")
    given = dict(enumerate(scales or (), 2))
    result = result if "nearest" in kind else None  # so that more axes share their tables
    rules = {}
    for a in range(2, len(src)):
        rule = repeating_rule(src[a], dst[a], given.get(a)) if "nearest" in kind else None
        arguments = src[a], dst[a], kind, bool(corners), given.get(a), result
        taps = filter_taps(src[a], dst[a], kind, given.get(a), antialias=False)
        rules[a] = rule or AxisRule(dst[a], interpolate_tables, arguments, taps)
    return rules


@translates("interpolate", "dnnlpy")
def _interpolate(out: Expected, x: Value, _: Any, *options: Any) -> Value:
    require_floats(x)
    result = out.shape, x.dtype, out.reads_channels_last()
    return resample_by(x, _interpolation(x.shape, out.shape, result, *options))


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


def _antialiased(
    mode: str, out: Expected, x: Value, _: Any, corners: bool, *scales: float | None
) -> Value:
    require_floats(x)
    require(not corners, "align_corners=False")
    rules = {}
    for axis, scale in enumerate(scales, 2):
        arguments = x.shape[axis], out.shape[axis], mode, scale
        taps = filter_taps(*arguments, antialias=True)
        rules[axis] = AxisRule(out.shape[axis], antialiased_tables, arguments, taps)
    return resample_by(x, rules)


translates("_upsample_bilinear2d_aa")(partial(_antialiased, "linear"))
translates("_upsample_bicubic2d_aa")(partial(_antialiased, "cubic"))


@translates("grid_sampler_2d")
def _grid_sample(
    out: Expected, x: Value, grid: Value, mode_code: int, padding_code: int, corners: bool
) -> Value:
    require(x.dtype in (F32, F64), "float32 or float64")  # PyTorch rounds coordinates to halves
    mode, padding = _SAMPLING_MODES[mode_code], _SAMPLING_PADDINGS[padding_code]
    # PyTorch reflects before it rounds, and so picks another pixel at a tie.
    require((mode, padding) != ("nearest", "reflection"), "another padding for the nearest pixel")
    spoils = mode == "cubic" or (mode, padding) == ("linear", "zeros")
    return sampling.grid_sample(x, grid, mode, padding, corners, spoils)


def _windows(rank: int, src: Shape, dst: Shape) -> Rules:
    axes = range(len(src) - rank, len(src))
    return {axis: area_rule(src[axis], dst[axis]) for axis in axes}


def _adaptive_pool(kind: str, rank: int, out: Expected, x: Value, _: Any) -> Value:
    require_floats(x)
    require(1 not in out.used, "its indices to go unused")
    pairs = list(zip(x.shape[-rank:], out.shape[-rank:], strict=True))
    if all(dst == 1 for _, dst in pairs):
        return ops.reduce(x, "max" if kind == "max" else "mean", range(-rank, 0), keepdims=True)
    if x.rank == rank + 2 and not any(sizes.is_free(src) or src % dst for src, dst in pairs):
        kernel = tuple(src // dst for src, dst in pairs)
        layer = pool.Forward(
            kind, kernel, Window.parse(kernel, 0, 1), False, ops.DEFAULT, (), False
        )
        return apply(layer, src=x)
    windows = _windows(rank, x.shape, out.shape)
    if kind == "avg":
        return resample_by(x, windows)
    for axis, indices in tables_by(x, windows)[0].items():  # a short window repeats its last tap
        taps = ops.resample(x, {axis: ops.reshape(indices, (indices.size, 1))})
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


def _padded(mode: str, src: int, before: int, after: int) -> AxisTables:
    padded = padding_tables(src, max(before, 0), max(after, 0), mode).indices
    return AxisTables(padded[max(-before, 0) : len(padded) + min(after, 0)])


def _pad(mode: str, out: Expected, x: Value, amounts: list[int]) -> Value:
    """PyTorch pads first and crops afterwards."""
    widths = _widths(amounts, x.rank)
    added = [(max(before, 0), max(after, 0)) for before, after in widths]
    x = ops.pad(x, added, {"replicate": "edge"}.get(mode, mode))
    for axis, (before, _) in enumerate(widths):
        x = ops.cut(x, axis, slice(max(-before, 0), max(-before, 0) + out.shape[axis]))
    return x


def _pad_backward(mode: str, out: Expected, grad: Value, _: Value, amounts: list[int]) -> Value:
    rules = {
        axis: AxisRule(grad.shape[axis], _padded, (mode, out.shape[axis], *pair))
        for axis, pair in enumerate(_widths(amounts, grad.rank))
    }
    return _spread(grad, rules, out.shape)


for _mode, _name in (("reflect", "reflection"), ("replicate", "replication")):
    for _rank in (1, 2, 3):
        translates(f"{_name}_pad{_rank}d")(partial(_pad, _mode))
        translates(f"{_name}_pad{_rank}d_backward")(partial(_pad_backward, _mode))
