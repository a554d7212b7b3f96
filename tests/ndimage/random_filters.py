"""Seeded random calls of the twelve filters, and what SciPy makes of them."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage as scipy_ndimage
from tolerances import F32_NORM, F64_FUNCTION

from dnnlpy import ndimage

MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]
MODES += ["constant", "grid-constant", "grid-mirror", "grid-wrap"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TYPES = ["bool", *INTEGERS, "float16", "bfloat16", "float32", "float64"]
SMALL_SIDES = [1, 2, 3, 5, 9]
SIDES = [1, 2, 3, 5, 9, 17, 70, 300]


class FilterCase(NamedTuple):
    name: str
    x: np.ndarray
    options: dict

    def __repr__(self):
        return f"{self.name}({self.x.dtype}{self.x.shape} by {self.x.strides}, {self.options})"

    def run(self, x=None, **more):
        return getattr(ndimage, self.name)(self.x if x is None else x, **self.options, **more)

    def exact(self):
        return getattr(scipy_ndimage, self.name)(self.x.astype(np.float64), **self.options)

    def check(self, actual, dtype=None):
        """Against SciPy's result in float64, rounded once."""
        dtype = np.dtype(dtype or self.x.dtype)
        assert (actual.shape, actual.dtype) == (self.x.shape, dtype), self
        exact = self.exact()
        is_wide = dtype == "float64" or (self.x.itemsize >= 4 and self.x.dtype != "float32")
        # Sums err by a share of their terms, which stay within a few dozen of the largest element.
        largest = max(
            np.abs(self.x.astype(np.float64)).max(initial=1), np.abs(exact).max(initial=1)
        )
        slack = largest * (F64_FUNCTION if is_wide else 2 * F32_NORM) * ("imum" not in self.name)
        exact = np.abs(exact) if dtype == "bool" else exact
        low, high = (_rounded(exact + error, dtype) for error in (-slack, slack))
        found = actual.astype(np.float64)
        wrong = ~((np.minimum(low, high) <= found) & (found <= np.maximum(low, high)))
        assert not wrong.any(), f"{self}: {found[wrong][0]} at {np.argwhere(wrong)[0]}"


def _rounded(values, dtype):
    if dtype == "bool":
        return (values > 0.5).astype(np.float64)
    if dtype.kind in "iu":
        return np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)
    with np.errstate(over="ignore"):
        return values.astype(dtype).astype(np.float64)


def random_array(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < rng.choice([0.1, 0.9]))
    if dtype.kind in "iu":  # as far as float64, in which SciPy works, holds them
        limits = np.iinfo(dtype)
        return rng.integers(max(limits.min, -(2**53)), min(limits.max, 2**53), shape, dtype, True)
    return rng.standard_normal(shape).astype(dtype)


def random_case(seed, name, dtype, sides=SIDES, most=40_000):
    rng = np.random.default_rng(seed)

    def pick(choices):
        return choices[rng.integers(len(choices))]

    is_edge_filter = name in ("sobel", "prewitt")
    rank = pick([1, 2, 2, 3, 3] if is_edge_filter else [1, 2, 2, 3, 3, 3, 4, 4, 5, 7])
    shape = [pick(sides) for _ in range(rank)]
    while np.prod(shape) > most:
        shape[rng.integers(rank)] = pick(SMALL_SIDES[:3])
    count = rank if is_edge_filter else int(rng.integers(1, min(rank, 3) + 1))
    axes = [int(axis) - rank * pick([0, 1]) for axis in rng.permutation(rank)[:count]]
    options = {"mode": pick(MODES), "cval": pick([0.0, 1, -2.5, 100])}

    def each(choices):
        return pick(choices) if rng.random() < 0.3 else [pick(choices) for _ in range(count)]

    def origins(sizes):
        return [int(rng.integers(size)) - size // 2 for size in sizes]

    if name.endswith("1d") or is_edge_filter:
        options["axis"] = axes[0]
    else:
        options["axes"] = axes
    if name in ("correlate", "convolve"):
        sizes = [pick([1, 2, 3, 4, 7]) for _ in axes]
        weights = rng.standard_normal(sizes) * (rng.random(sizes) < 0.8) / np.sqrt(np.prod(sizes))
        options |= {"axes": sorted(axes, key=lambda axis: axis % rank), "weights": weights}
        options["origin"] = origins(sizes)
    elif name in ("correlate1d", "convolve1d"):
        size = pick([1, 2, 3, 6, 25])
        options |= {"weights": rng.standard_normal(size) / size, "origin": origins([size])[0]}
    elif name == "gaussian_filter1d":
        options |= {"sigma": pick([0.7, 3]), "order": pick([0, 1, 2, 3])}
        options |= {"truncate": pick([2, 4.0]), "radius": pick([None, None, 0, 4])}
    else:
        options["mode"] = each(MODES)
    if name == "gaussian_filter":
        options |= {"sigma": each([0, 0.8, 1, 2.5]), "order": each([0, 0, 1, 2])}
        options |= {"truncate": pick([2, 4.0]), "radius": each([None, None, None, 0, 3])}
    elif name in ("uniform_filter", "maximum_filter", "minimum_filter"):
        sizes = [pick([1, 2, 3, 4, 7, 8, 13, 37]) for _ in axes]
        options |= {"size": sizes, "origin": origins(sizes)}
    return FilterCase(name, random_array(rng, shape, dtype), options)
