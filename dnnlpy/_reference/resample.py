"""Resampling, one axis after another."""

from collections.abc import Mapping

import numpy as np

from .._problems.resample import ResampleProblem
from .._problems.types import FLOATS
from .epilogue import store, store_elements
from .rounding import Array, round_to, truncate, widen
from .windows import Block, blocks, shape_of


def resample(problem: ResampleProblem, arrays: Mapping[str, Array]) -> None:
    is_weighted = any(f"weights{axis}" in arrays for axis in problem.axes)
    for block in blocks(arrays["dst"].shape, 1):
        values = _resampled(problem, arrays, block, is_weighted)
        if "fill" in arrays:
            fill = arrays["fill"]
            if fill.dtype != problem.sum_type:
                exact = widen(fill, fill.dtype) if fill.dtype in FLOATS else truncate(fill)
                fill = round_to(exact, problem.sum_type)
            for axis in problem.axes:
                np.moveaxis(values, axis, 0)[arrays[f"indices{axis}"][block[axis], 0] < 0] = fill
        (store if is_weighted else store_elements)(problem.epilogue, values, arrays, block)


def _resampled(
    problem: ResampleProblem, arrays: Mapping[str, Array], block: Block, is_weighted: bool
) -> Array:
    """A new array with the block's sums in float64, or its copied elements in their own type."""
    values = arrays["src"]
    if not values.size:  # then every result takes the fill
        return np.zeros(shape_of(block), np.float64 if is_weighted else values.dtype)
    part = tuple(slice(None) if axis in problem.axes else cut for axis, cut in enumerate(block))
    values = np.asarray(values[part])
    for axis in sorted(problem.axes):
        along = np.moveaxis(values, axis, -1)
        indices = arrays[f"indices{axis}"][block[axis]]
        if f"weights{axis}" in arrays:
            weights = widen(arrays[f"weights{axis}"][block[axis]], problem.sum_type)
            terms = along[..., indices].astype(np.float64) * weights
            along = np.where(weights != 0, terms, 0).sum(axis=-1)
        else:
            along = along[..., indices[:, 0]]
        values = np.moveaxis(along, -1, axis)
    return values if problem.axes else values.copy()
