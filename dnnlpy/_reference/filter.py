"""Image filters, on padded copies."""

import functools
from collections.abc import Iterator, Mapping

import numpy as np

from .._problems.filter import FilterAxis, FilterProblem
from .._problems.types import BOOL, FLOATS
from .rounding import Array, round_to, widen

_NUMPY_MODES = {"nearest": "edge", "reflect": "symmetric", "mirror": "reflect", "wrap": "wrap"}


def filter_array(problem: FilterProblem, arrays: Mapping[str, Array]) -> None:
    values = arrays["src"]
    dst = arrays["dst"]
    if problem.work_type not in FLOATS:
        dst[...] = _by_axes(problem, values, None)
        return
    values = widen(values, problem.work_type)
    weights = widen(arrays["weights"], problem.work_type) if "weights" in arrays else None
    if weights is not None and problem.kind == "dense":
        values = _dense(problem, values, weights, dst.shape)
    else:
        values = _by_axes(problem, values, weights)
    dst[...] = round_to(np.rint(values) if dst.dtype == BOOL else values, dst.dtype)


def _by_axes(problem: FilterProblem, values: Array, weights: Array | None) -> Array:
    for each in problem.axes:
        taps = _taps(_padded(values, each, problem.fill), each)
        if weights is not None:
            own, weights = np.split(weights, [each.size])
            taps = map(np.multiply, taps, own[::-1] if problem.flipped else own)
        combine = {"max": np.maximum, "min": np.minimum}.get(problem.kind, np.add)
        values = functools.reduce(combine, taps)
        if problem.kind == "mean":
            values = values / each.size
    return values


def _dense(problem: FilterProblem, values: Array, weights: Array, shape: tuple[int, ...]) -> Array:
    for each in problem.axes:
        values = _padded(values, each, problem.fill)
    total = np.zeros(shape)
    for place, weight in np.ndenumerate(np.flip(weights) if problem.flipped else weights):
        cuts = [slice(None)] * len(shape)
        for each, start in zip(problem.axes, place, strict=True):
            cuts[each.axis] = slice(start, start + shape[each.axis])
        if weight != 0:
            total += weight * values[tuple(cuts)]
    return total


def _padded(values: Array, each: FilterAxis, fill: float) -> Array:
    """All that the windows along this axis cover."""
    along = np.moveaxis(values, each.axis, 0)
    widths = [(each.before, each.size - 1 - each.before)] + [(0, 0)] * (values.ndim - 1)
    if each.mode == "constant":
        along = np.pad(along, widths, constant_values=np.array(fill).astype(values.dtype))
    else:
        along = np.pad(along, widths, _NUMPY_MODES[each.mode])  # type: ignore[call-overload]
    return np.moveaxis(along[each.trim[0] : len(along) - each.trim[1]], 0, each.axis)


def _taps(padded: Array, each: FilterAxis) -> Iterator[Array]:
    """For each place in the window, the element that every result has there."""
    windows = np.lib.stride_tricks.sliding_window_view(padded, each.size, each.axis)
    return (windows[..., tap] for tap in range(each.size))
