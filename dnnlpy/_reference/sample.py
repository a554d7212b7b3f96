"""Sampling at computed coordinates. Those are rounded as in the kernels, and sums are float64."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from .._problems.sample import CUBIC_A, MAX_DENSE_SAMPLES, Sample, math_type
from .rounding import Array, round_to

_TAPS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}


def sample(problem: Sample, arrays: Mapping[str, Array]) -> None:
    src, dst = arrays["src"], arrays["dst"]
    batch, groups = arrays["coordinates0"].shape[:2]
    width = src.shape[1] // groups
    real = math_type(arrays["coordinates0"].dtype)
    for place, group in np.ndindex(batch, groups):
        channels = slice(group * width, (group + 1) * width)
        number = np.clip(arrays["images"][place], 0, len(src) - 1) if "images" in arrays else place
        image = src[number, channels]
        starts, spans, counts = (
            [arrays[name][place, group].astype(real) for name in _names(kind, arrays)]
            for kind in ("coordinates", "spans", "counts")
        )
        if problem.pooling:
            values = np.empty((width, *dst.shape[2:]))
            for point in np.ndindex(dst.shape[2:]):
                bin_ = ([each[point] for each in kind] for kind in (starts, spans, counts))
                values[:, *point] = _pooled(problem, image, *bin_)
        else:
            values = np.asarray(sum(_terms(problem, image, starts)))
        if "scales" in arrays:
            values *= arrays["scales"][place, group].astype(np.float64)
        dst[place, channels] = round_to(values, dst.dtype)


def _names(kind: str, arrays: Mapping[str, Array]) -> list[str]:
    return sorted(name for name in arrays if name.startswith(kind))


def _pooled(
    problem: Sample, image: Array, starts: list[Array], spans: list[Array], counts: list[Array]
) -> Array | float:
    middles = list(map(_middles, starts, spans, counts, image.shape[1:]))
    if not all(map(len, middles)):
        return 0.0
    terms = np.stack(list(_terms(problem, image, np.meshgrid(*middles, indexing="ij"))), 1)
    terms = terms.reshape(len(image), -1)
    total = math.prod(map(float, counts))
    return np.asarray(terms.max(1) if problem.pooling == "max" else terms.sum(1) / total)


def _middles(start: Array, span: Array, count: Array, extent: int) -> Array:
    """Of a huge bin's samples, only those near the image. The others are all 0."""
    if not count >= 1:
        return np.empty(0)
    step = span / count
    first, most = 0.0, MAX_DENSE_SAMPLES
    if not step < 0.5:
        first = float(np.fmin(np.fmax(np.floor(-start / step) - 5, 0), count - 1))
        most = 2 * extent + 16
    numbers = (first + np.arange(int(np.fmin(np.fmax(count - first, 1), most)))).astype(start.dtype)
    return np.asarray(start + (numbers + 0.5) * span / count)


def _terms(problem: Sample, image: Array, coordinates: Sequence[Array]) -> Iterator[Array]:
    """For each tap, its weighted elements, of shape (channels, *points)."""
    axes = [_taps(problem, x, n) for x, n in zip(coordinates, image.shape[1:], strict=True)]
    for taps in itertools.product(*axes):
        indices, weights, are_real = zip(*taps, strict=True)
        terms = image[:, *indices].astype(np.float64) * math.prod(weights)
        yield np.where(np.all(are_real, 0), terms, 0)


def _taps(problem: Sample, x: Array, extent: int) -> list[tuple[Array, Array, Array]]:
    """Each tap's index, its weight, and whether it reads an element and not a zero."""
    if problem.units == "centres":
        x = (x + 1) / 2 * (extent - 1)
    elif problem.units == "edges":
        x = ((x + 1) * extent - 1) / 2
    x = np.where(np.isnan(x), -np.inf, x.astype(np.float64))
    is_near = (x >= -1) & (x <= extent) | (problem.padding != "margin")
    mirrored = np.arange(extent)[::-1]
    cycle = np.r_[:extent, mirrored[1:-1] if problem.units == "centres" else mirrored]
    if problem.padding == "reflection":
        x = np.where(np.isinf(x), 0, np.fmod(x, len(cycle)))
    else:
        reach = 4 if problem.padding == "zeros" or problem.mode == "cubic" else 0
        x = np.clip(x, -reach, extent - 1 + reach)
    taps = []
    for shift in _TAPS[problem.mode]:
        place = (np.rint(x) if problem.mode == "nearest" else np.floor(x)).astype(int) + shift
        is_mirrored = problem.padding == "reflection"
        index = cycle[place % len(cycle)] if is_mirrored else np.clip(place, 0, extent - 1)
        is_real = index == place if problem.padding == "zeros" else is_near
        taps.append((index, _weight(problem.mode, np.abs(x - place)), is_real))
    return taps


def _weight(mode: str, distance: Array) -> Array:
    if mode != "cubic":
        return np.ones_like(distance) if mode == "nearest" else 1 - distance
    inner = np.polyval([CUBIC_A + 2, -CUBIC_A - 3, 0, 1], distance)
    return np.where(distance <= 1, inner, CUBIC_A * np.polyval([1, -5, 8, -4], distance))
