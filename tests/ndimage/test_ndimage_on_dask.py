"""Filters of Dask arrays: lazy, and equal to those of the whole array."""

import itertools

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from random_filters import SMALL_SIDES, random_array, random_case

from dnnlpy import ndimage


def in_random_chunks(x, seed):
    """Up to three an axis. Many are smaller than the halo, and some are empty."""
    rng = np.random.default_rng(seed)
    cuts = ([0, *sorted(rng.integers(0, n + 1, rng.integers(3)).tolist()), n] for n in x.shape)
    return da.from_array(x, [tuple(b - a for a, b in itertools.pairwise(c)) for c in cuts])


@pytest.mark.parametrize("name", ndimage.__all__)
def test_chunks_agree_with_scipy_in_every_mode(name):
    for seed in range(25):
        case = random_case(seed, name, "float64", [*SMALL_SIDES, 30], most=1000)
        if case.x.ndim <= 4:
            lazy = case.run(in_random_chunks(case.x, seed), device="reference")
            case.check(lazy.compute(scheduler="synchronous"))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("sobel", "uint16"), ("uniform_filter", "float32"), ("convolve", "float32")],
)
def test_chunks_have_the_whole_arrays_bits(device, name, dtype):
    for seed in range(60):
        case = random_case(seed, name, dtype, most=10_000)
        # A mean's rounding also depends on how the axes that it does not filter are cut.
        is_comparable = (
            name != "uniform_filter" or sum(n > 1 for n in case.options["size"]) == case.x.ndim
        )
        if case.x.ndim <= 3 and is_comparable:
            lazy = case.run(in_random_chunks(case.x, seed), device=device)
            assert_array_equal(lazy.compute(), case.run(device=device), str(case))


def test_nothing_is_computed_until_asked(device):
    x = random_array(np.random.default_rng(0), (60, 80), "uint16")
    read = []
    lazy = da.from_array(x, 20).map_blocks(lambda b: read.append(b) or b, meta=x[:0, :0])
    blurred = ndimage.gaussian_filter(lazy, 1, output=np.float32, device=device)
    assert (read, blurred.chunks, blurred.dtype) == ([], lazy.chunks, np.float32)
    expected = ndimage.gaussian_filter(x, 1, output=np.float32, device=device)
    assert_array_equal(blurred[:20, :20].compute(), expected[:20, :20])
    assert len(read) == 4  # the corner and its neighbours


def test_results_that_differ_have_different_names():
    x = da.ones((8, 8), chunks=4)
    calls = [([1, 2], 0), ([2, 1], 0), ([1, 2], 1)]
    names = {ndimage.correlate1d(x, w, mode="constant", cval=c).name for w, c in calls}
    assert len(names) == len(calls)


def test_what_cannot_be_lazy_is_refused():
    x = da.ones((8, 8), chunks=4)
    with pytest.raises(ValueError, match="output can only be a type"):
        ndimage.sobel(x, output=np.empty((8, 8)))
    with pytest.raises(ValueError, match="unknown size"):
        ndimage.sobel(x[x[:, 0] > 0])
    assert ndimage.sobel(x[:0]).compute().shape == (0, 8)
