"""Twelve filters of `scipy.ndimage`, with its arguments and meanings, on up to three axes.

They take NumPy, dpnp, PyTorch and Dask arrays, and work inside `dnnlpy.compile`. Each also takes
`device`. They differ from SciPy's in this:

- float64, and integers of 32 bits or more, are summed in float64, and the rest in float32.
- An integer result is rounded once and saturates. SciPy truncates after each axis, and wraps.
- `footprint` must be all true, and complex numbers are refused.
"""

from ._filters import (
    convolve,
    convolve1d,
    correlate,
    correlate1d,
    gaussian_filter,
    gaussian_filter1d,
    laplace,
    maximum_filter,
    minimum_filter,
    prewitt,
    sobel,
    uniform_filter,
)

__all__ = [
    "convolve", "convolve1d", "correlate", "correlate1d", "gaussian_filter", "gaussian_filter1d",
    "laplace", "maximum_filter", "minimum_filter", "prewitt", "sobel", "uniform_filter",
]  # fmt: skip
