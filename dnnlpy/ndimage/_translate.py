"""SciPy's arguments as windows and weights. Each translation takes the input's rank first."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermeval
from numpy.typing import NDArray

from .._problems import arguments
from .._problems.errors import UnsupportedError
from .._problems.filter import MAX_FILTERED_AXES, FilterAxis, Kind
from ._arguments import (
    FilterArgumentError,
    chosen_axes,
    for_each_axis,
    modes_for,
    one_axis,
    one_mode,
    window,
)

_LEAST_SIGMA = 1e-15  # up to here, SciPy leaves an axis as it is
_MAX_RADIUS = 2**24
_MAX_ORDER = 2**10


class Stencil(NamedTuple):
    """What a `Filter` needs apart from types, with its weights unless the caller gives them."""

    kind: Kind
    axes: tuple[FilterAxis, ...]
    weights: NDArray[np.float64] | None = None
    flipped: bool = False
    is_average: bool = False


_COPY = Stencil("max", ())  # the maximum of one element is exact in every type


def dense(
    rank: int, shape: tuple[int, ...], flipped: bool, mode: Any, origin: Any, axes: Any
) -> Stencil:
    """As in SciPy, the weights' axes belong to `axes` in ascending order."""
    chosen = chosen_axes(axes, rank)
    if len(shape) != len(chosen) or 0 in shape:
        raise FilterArgumentError(
            f"weights has shape {shape}; it must have {len(chosen)} axes, and none empty"
        )
    # SciPy pairs the origins with the axes as they are listed, unless all are listed.
    listed = chosen if len(chosen) < rank else sorted(chosen)
    origins = dict(zip(listed, for_each_axis("origin", origin, len(chosen)), strict=True))
    border = one_mode(mode)
    windows = [
        window(axis, size, border, origins[axis], flipped)
        for axis, size in zip(sorted(chosen), shape, strict=True)
    ]
    return Stencil("dense", _limited([each for each in windows if each.size > 1]), None, flipped)


def along_axis(
    rank: int, shape: tuple[int, ...], flipped: bool, mode: Any, origin: Any, axis: Any
) -> Stencil:
    if len(shape) != 1 or not shape[0]:
        raise FilterArgumentError(f"weights has shape {shape}; it must be a vector, not empty")
    along = window(one_axis(axis, rank), shape[0], one_mode(mode), origin, flipped)
    return Stencil("separable", (along,), None, flipped)


def gaussian(
    rank: int, sigma: Any, order: Any, mode: Any, truncate: Any, radius: Any, axes: Any
) -> Stencil:
    chosen = chosen_axes(axes, rank)
    count = len(chosen)
    sigmas = [arguments.real("sigma", each) for each in for_each_axis("sigma", sigma, count)]
    orders = for_each_axis("order", order, count)
    radii = for_each_axis("radius", radius, count)
    modes = modes_for(mode, count)
    passes = [
        (axis, modes[i], _gaussian_weights(sigmas[i], orders[i], truncate, radii[i]))
        for i, axis in enumerate(chosen)
        if sigmas[i] > _LEAST_SIGMA
    ]
    return _separable(passes)._replace(is_average=not any(orders))


def gaussian_along_axis(
    rank: int, sigma: Any, order: Any, mode: Any, truncate: Any, radius: Any, axis: Any
) -> Stencil:
    if not arguments.real("sigma", sigma) > 0:
        raise ValueError(f"sigma must be above 0, not {sigma}")
    weights = _gaussian_weights(float(sigma), order, truncate, radius)
    stencil = _separable([(one_axis(axis, rank), one_mode(mode), weights)])
    return stencil._replace(is_average=not order)


def _gaussian_weights(sigma: float, order: Any, truncate: Any, radius: Any) -> NDArray[np.float64]:
    """Samples that sum to 1, times the Hermite polynomial that differentiates a Gaussian."""
    degree = arguments.integer("order", order, 0, _MAX_ORDER)
    if radius is None:
        reach = arguments.real("truncate", truncate) * sigma + 0.5
        radius = int(reach) if abs(reach) < _MAX_RADIUS else reach
    if not isinstance(radius, int | np.integer) or not 0 <= radius < _MAX_RADIUS:
        raise ValueError(
            f"radius, or truncate times sigma, must be an integer from 0 to below {_MAX_RADIUS}, "
            f"not {radius!r}"
        )
    places = np.arange(-int(radius), int(radius) + 1) / sigma
    samples = np.exp(-0.5 * places**2)
    factors = hermeval(places, [0] * degree + [1]) / sigma**degree
    return np.asarray(samples / samples.sum() * factors)


def box(rank: int, kind: Kind, size: Any, mode: Any, origin: Any, axes: Any) -> Stencil:
    chosen = chosen_axes(axes, rank)
    count = len(chosen)
    sizes = [arguments.real("size", each) for each in for_each_axis("size", size, count)]
    origins = for_each_axis("origin", origin, count)
    modes = modes_for(mode, count)
    windows = [
        window(axis, int(min(sizes[i], 2**62)), modes[i], origins[i])
        for i, axis in enumerate(chosen)
        if sizes[i] > 1
    ]
    return Stencil(kind, _limited(windows)) if windows else _COPY


def edges(rank: int, middle: int, mode: Any, axis: Any) -> Stencil:
    """A difference along `axis`, then a smoothing by [1, middle, 1] along each other axis."""
    first = one_axis(axis, rank)
    modes = modes_for(mode, rank)
    smoothings = [(i, modes[i], np.array([1.0, middle, 1.0])) for i in range(rank) if i != first]
    return _separable([(first, modes[first], np.array([-1.0, 0.0, 1.0])), *smoothings])


def laplacian(rank: int, mode: Any, axes: Any) -> Stencil:
    chosen = chosen_axes(axes, rank)
    count = len(chosen)
    if not count:
        return _COPY
    modes = modes_for(mode, count)
    windows = _limited([window(axis, 3, modes[i]) for i, axis in enumerate(chosen)])
    distances = np.abs(np.indices((3,) * count) - 1).sum(axis=0)
    return Stencil("dense", windows, np.select([distances == 0, distances == 1], [-2.0 * count, 1]))


def _separable(passes: Sequence[tuple[int, str, NDArray[np.float64]]]) -> Stencil:
    """Each pass is an axis, its mode and its weights. The one weight 1 changes nothing."""
    passes = [each for each in passes if not np.array_equal(each[2], [1])]
    if not passes:
        return _COPY
    windows = [
        window(axis, len(weights), mode)._replace(symmetry=_symmetry(weights))
        for axis, mode, weights in passes
    ]
    return Stencil("separable", _limited(windows), np.concatenate([each[2] for each in passes]))


def _symmetry(weights: NDArray[np.float64]) -> int:
    return next((sign for sign in (1, -1) if np.array_equal(weights, sign * weights[::-1])), 0)


def _limited(windows: Sequence[FilterAxis]) -> tuple[FilterAxis, ...]:
    if len(windows) > MAX_FILTERED_AXES:
        raise UnsupportedError(
            f"this filters {len(windows)} axes, and at most {MAX_FILTERED_AXES} are supported"
        )
    return tuple(windows)
