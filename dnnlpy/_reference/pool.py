"""Pooling and its gradients, one tap at a time."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._problems.pool import MAX_LAST_NAN
from .._problems.problem import Pool
from .._problems.types import BOOL, FLOATS
from .._problems.window import Axis
from .epilogue import store
from .rounding import Array
from .windows import Block, blocks, shape_of, taps


def pool(problem: Pool, arrays: Mapping[str, Array]) -> None:
    src = np.moveaxis(arrays["src"], 1, -1)
    indices = np.moveaxis(arrays["indices"], 1, -1) if "indices" in arrays else None
    for block in blocks((problem.batch, *(axis.dst for axis in problem.axes)), problem.channels):
        if problem.backward:
            values = _gradient(problem, src, indices, block)
        elif problem.kind != "avg":
            values, found = _maximum(problem, src, block)
            if indices is not None:
                indices[block] = found
        else:
            values = _average(problem, src, block)
        whole = (block[0], slice(None), *block[1:])
        store(problem.epilogue, np.moveaxis(values, -1, 1), arrays, whole)


def _maximum(problem: Pool, src: Array, block: Block) -> tuple[Array, Array]:
    lowest = -np.inf if src.dtype in FLOATS else 0 if src.dtype == BOOL else np.iinfo(src.dtype).min
    best = np.full((*shape_of(block), problem.channels), lowest, np.float64)
    found = np.full(best.shape, -1, np.int64)
    for tap in taps(problem.axes, block, False, problem.padding_mode):
        values, so_far = src[tap.src].astype(np.float64), best[tap.dst]
        nan_wins = np.isnan(values) & (~np.isnan(so_far) | (problem.kind == MAX_LAST_NAN))
        wins = (found[tap.dst] < 0) | (values > so_far) | nan_wins
        np.copyto(so_far, values, where=wins)
        np.copyto(found[tap.dst], _flat_indices(src.shape[1:-1], tap.src[1:]), where=wins)
    return best, found


def _average(problem: Pool, src: Array, block: Block) -> Array:
    sums = np.zeros((*shape_of(block), problem.channels))
    for tap in taps(problem.axes, block, False, problem.padding_mode):
        sums[tap.dst] += src[tap.src].astype(np.float64)
    return sums / _divisors(problem.axes, block[1:], problem.count_padding)


def _gradient(problem: Pool, grad: Array, indices: Array | None, block: Block) -> Array:
    sums = np.zeros((*shape_of(block), problem.channels))
    forward = [axis.reversed() for axis in problem.axes]
    places = _flat_indices([axis.src for axis in forward], block[1:])
    for tap in taps(problem.axes, block, transposed=True):
        shares = grad[tap.src].astype(np.float64)
        if indices is None:
            shares /= _divisors(forward, tap.src[1:], problem.count_padding)
        else:
            shares[indices[tap.src] != places[tap.dst[1:]]] = 0
        sums[tap.dst] += shares
    return sums


def _flat_indices(extents: Sequence[int], cuts: Block) -> Array:
    """The flat index of each element that `cuts` picks, with an axis for the channels."""
    grid: tuple[Any, ...] = cuts
    if isinstance(cuts[0], slice):
        grid = np.ix_(*(np.arange(*cut.indices(n)) for cut, n in zip(cuts, extents, strict=True)))
    return np.asarray(np.ravel_multi_index(grid, tuple(extents)))[..., None]


def _divisors(axes: Sequence[Axis], windows: Block, count_padding: bool) -> Array:
    """The number of taps that count in each window, but at least 1; with a channel axis."""
    counts = []
    for axis, cut in zip(axes, windows, strict=True):
        origins = np.arange(cut.start, cut.stop) * axis.stride - axis.before
        begin = origins if count_padding else 0
        end = axis.src + (axis.after if count_padding else min(axis.after, 0))
        first, stop = (
            np.clip(-((origins - edge) // axis.dilation), 0, axis.kernel) for edge in (begin, end)
        )
        counts.append(np.maximum(stop - first, 0))
    return np.asarray(np.maximum(functools.reduce(np.multiply.outer, counts), 1))[..., None]
