"""One small convolution with exact results. Tests that share it share its kernels."""

import numpy as np


def ints(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


X, W, BIAS = ints(2, 4, 9), ints(4, 4, 3), ints(4)


def convolved(x, w=W, bias=BIAS):
    """A 1D convolution with padding 1, in NumPy."""
    padded = np.pad(np.asarray(x, np.float64), [(0, 0), (0, 0), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, 3, axis=2)
    return np.einsum("ncik,ock->noi", windows, w) + np.reshape(bias, (-1, 1))


def channels_last(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def assert_equal(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))
