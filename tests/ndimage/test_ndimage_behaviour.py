"""What the filters promise beyond SciPy's values: numerics, kinds of array, memory and errors."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from random_filters import random_array
from scipy import ndimage as scipy_ndimage
from tolerances import F32_FUNCTION, F32_SUM, F64_SUM

import dnnlpy as dn
from dnnlpy import ndimage
from dnnlpy._primitives import dispatch
from dnnlpy._runtime import threads


def image(shape=(40, 300), dtype="float32"):
    return random_array(np.random.default_rng(0), shape, dtype)


@pytest.fixture(params=["device", "reference"])
def where(request, device):
    return device if request.param == "device" else "reference"


@pytest.mark.parametrize("size", [3, 12, 33])
@pytest.mark.parametrize("odd", [np.nan, -np.inf, -1e30])
@pytest.mark.parametrize("function", [ndimage.uniform_filter, ndimage.minimum_filter])
def test_an_odd_value_reaches_only_its_own_windows(where, function, odd, size):
    x = image((100, 300))
    clean = function(x, size, device=where)
    x[30, 70] = odd
    reached = scipy_ndimage.maximum_filter(~(x > -100), size)
    result = function(x, size, device=where)
    assert_array_equal(result[~reached], clean[~reached])
    assert np.isnan(result[reached]).all() if np.isnan(odd) else (result[reached] < -1e20).all()


@pytest.mark.parametrize(
    ("arch", "white"),
    [
        ("cpu", np.uint8(255)),
        ("cpu", np.int16(-32768)),
        ("cpu", np.True_),
        ("cpu", np.float32(1)),
        ("cpu", np.float32(255)),
        ("unknown", np.uint8(255)),
        ("unknown", np.float32(255)),
    ],
)
def test_a_blur_of_white_does_not_pass_white(monkeypatch, arch, white):
    if arch != "cpu":
        monkeypatch.setenv("DNNLPY_ARCH", arch)
    x = np.full((9, 11, 20), white)
    for sigma in np.arange(1, 5, 0.25):
        shares = ndimage.gaussian_filter(x, sigma, output=np.float32, device="cpu") / float(white)
        assert 1 - F32_SUM < shares.min() <= shares.max() <= 1


def test_a_large_box_of_white_does_not_pass_white(device):
    x = np.full((40, 70), 65535, np.uint16)
    for size in range(17, 60):
        assert ndimage.uniform_filter(x, size, np.float32, device=device).max() <= 65535


def test_a_fill_may_pass_white(device):
    x, options = np.full((9, 20), 255, np.uint8), {"mode": "constant", "cval": 1000}
    found = ndimage.gaussian_filter(x, 2, output=np.float32, **options, device=device)
    assert_allclose(found, scipy_ndimage.gaussian_filter(np.float64(x), 2, **options), F32_SUM)


def test_a_weight_of_zero_ignores_a_nan(where):
    x = image()
    x[5, 5] = np.nan
    assert_array_equal(
        np.isnan(ndimage.laplace(x, device=where)), np.isnan(scipy_ndimage.laplace(x))
    )


def test_nan_as_the_fill(where):
    options = {"sigma": 1, "mode": ["constant", "wrap"], "cval": np.nan}
    expected = scipy_ndimage.gaussian_filter(image(), **options)
    assert_allclose(
        ndimage.gaussian_filter(image(), **options, device=where), expected, atol=F32_FUNCTION
    )


def test_integers_round_once_and_saturate(where):
    row = np.array([0, 1, 2, 3, 250, 255], np.uint8)
    assert ndimage.uniform_filter(row, 2, device=where).tolist() == [0, 0, 2, 2, 126, 252]
    assert ndimage.correlate1d(row, [2, -1], device=where).tolist() == [0, 0, 0, 1, 0, 245]
    assert ndimage.correlate1d(row, [2], device=where).tolist() == [0, 2, 4, 6, 255, 255]


def test_a_maximum_keeps_every_bit_of_64(where):
    x = np.array([2**64 - 1, 2**63 + 1, 2**63 + 3, 5], np.uint64)
    expected = [2**64 - 1, 2**64 - 1, 2**63 + 3, 2**63 + 3]
    assert ndimage.maximum_filter(x, 2, device=where).tolist() == expected


def test_a_flat_image_stays_flat(device):
    x = np.full((50, 70), 65535, np.uint16)
    assert_array_equal(ndimage.gaussian_filter(x, 3, device=device), x)
    assert not ndimage.gaussian_filter(x, 3, (0, 1), np.float32, device=device).any()


def test_no_bits_depend_on_the_threads(device):
    x = image((700, 900))
    results = []
    for count in (1, 7):
        with threads.exactly(count):
            results.append(ndimage.uniform_filter(x, 9, device=device))
    assert_array_equal(*results)


def test_the_output_may_overlap_the_input(where):
    x = image((301, 200))
    expected = ndimage.uniform_filter(x[1:], 5, device=where)
    for shift in (slice(1, None), slice(None, -1)):
        both = x.copy()
        for _ in range(2):  # the second call is a repeated one
            both[...] = x
            ndimage.uniform_filter(both[1:], 5, both[shift], device=where)
            assert_array_equal(both[shift], expected)


def test_empty_arrays_scalars_lists_and_other_byte_orders(where):
    assert ndimage.sobel(np.empty((0, 3), "f"), device=where).shape == (0, 3)
    assert ndimage.gaussian_filter(np.float32(3), 1, device=where) == 3
    assert ndimage.maximum_filter([1, 3, 2], footprint=[1, 1], device=where).tolist() == [1, 3, 3]
    swapped = ndimage.minimum_filter(image().astype(">f4"), np.array([2, 3]), device=where)
    assert_array_equal(swapped, scipy_ndimage.minimum_filter(image(), (2, 3)))


def test_the_weights_of_unsorted_axes_follow_scipy():
    x = image((4, 5, 6), "float64")
    for axes, origin in [((2, 0), (1, 0)), ((2, 0, 1), (0, 1, -1))]:
        weights = image((2, 3, 4)[: len(axes)], "float64")
        expected = scipy_ndimage.convolve(x, weights, origin=origin, axes=axes)
        actual = ndimage.convolve(x, weights, origin=origin, axes=axes, device="reference")
        assert_allclose(actual, expected, atol=F64_SUM)


def test_weights_that_change_are_read_again(device):
    weights = np.ones((3, 3), "f")
    first = ndimage.correlate(image(), weights, device=device)
    weights *= 2
    assert_array_equal(ndimage.correlate(image(), weights, device=device), 2 * first)


def test_tensors_and_dpnp_arrays_come_back_in_kind(on_device):
    import dpnp
    import torch

    x, weights = image(), image((3, 4))
    expected = ndimage.convolve(x, weights)
    for convert, back in [(torch.from_numpy, np.asarray), (dpnp.asarray, dpnp.asnumpy)]:
        result = ndimage.convolve(convert(x), convert(weights), convert(x).dtype)
        assert type(result) is type(convert(x))
        assert_array_equal(back(result), expected)
        counts = convert(image(dtype="uint32"))
        assert_array_equal(
            back(ndimage.maximum_filter(counts, 3)), scipy_ndimage.maximum_filter(back(counts), 3)
        )


def test_filters_can_be_traced(where):
    def edges(x, weights):
        smooth = ndimage.gaussian_filter(x.T[::2], 1.0)
        return ndimage.convolve(smooth * 2, weights) - ndimage.minimum_filter(smooth, 3)

    arrays = image(), image((3, 3))
    assert_allclose(dn.compile(edges, device=where)(*arrays), edges(*arrays), atol=F32_SUM)


def test_a_filter_follows_a_layer_in_bfloat16(device):
    def block(x):
        return ndimage.uniform_filter(x @ image((300, 20)), 3) * 2

    actual = dn.compile(block, device=device, precision="bfloat16")(image())
    assert_allclose(actual, block(image()), atol=0.5)


def test_sizes_windows_and_modes_cost_no_build(device):
    ndimage.uniform_filter(image(), 3, device=device)
    before = dn.cache_info()
    ndimage.uniform_filter(image((9, 77, 3)), (31, 4, 1), mode="wrap", origin=1, device=device)
    ndimage.uniform_filter(image((5,)), 100, mode="constant", cval=2, device=device)
    after = dn.cache_info()
    assert (after.builds, after.disk_hits) == (before.builds, before.disk_hits)


@pytest.mark.parametrize(
    ("shape", "sigma"), [((4000, 30000), 2), ((500, 500, 500), 2), ((500, 500, 500), 60)]
)
def test_the_scratch_is_small_whatever_the_array(shape, sigma, monkeypatch):
    plans = []
    plan = dispatch.plan
    monkeypatch.setattr(dispatch, "plan", lambda *given: plans.append(plan(*given)) or plans[-1])
    with dispatch.capture_source("cpu", lambda *_: ""):
        ndimage.gaussian_filter(np.broadcast_to(np.float32(0), shape), sigma)
    assert len(plans[0].launches) == 1
    assert sum(plans[0].scratch.values()) < 2**23  # for two workers, and a result of 500 MB


def test_a_call_allocates_only_its_result(device):
    x = image((1000, 1000), "uint16")
    ndimage.gaussian_filter(x, 2, device=device)
    tracemalloc.start()
    try:
        ndimage.gaussian_filter(x, 2, device=device)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert x.nbytes <= peak < x.nbytes + 10_000


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("sobel", {"mode": "edge"}, RuntimeError, "mode must be one of"),
        ("sobel", {"mode": ["wrap"]}, ValueError, "mode has 1 values"),
        ("sobel", {"axis": 2}, np.exceptions.AxisError, "out of bounds"),
        ("sobel", {"cval": 1j}, TypeError, "cval must be a real"),
        ("sobel", {"output": np.empty(3)}, RuntimeError, "output has shape"),
        ("sobel", {"output": complex}, TypeError, "complex128"),
        ("sobel", {"input": np.ones((2, 2), complex)}, TypeError, "input has type complex"),
        ("sobel", {"input": np.ones((2,) * 4)}, dn.UnsupportedError, "at most 3"),
        ("laplace", {"axes": (0, -2)}, ValueError, "unique"),
        ("laplace", {"axes": 0.5}, TypeError, "axis must be an integer"),
        ("correlate", {"weights": [1, 2]}, RuntimeError, "must have 2 axes"),
        ("correlate", {"weights": [[1j]]}, TypeError, "weights has type complex"),
        ("correlate", {"weights": [[1]], "mode": ["wrap"] * 2}, RuntimeError, "mode must be"),
        ("convolve1d", {"weights": []}, RuntimeError, "must be a vector"),
        ("convolve1d", {"weights": [1, 1], "origin": 1}, ValueError, "from -1 to 0"),
        ("gaussian_filter", {"sigma": 1, "order": -1}, ValueError, "order must be at least 0"),
        ("gaussian_filter", {"sigma": 1, "radius": 1.5}, ValueError, "radius"),
        ("gaussian_filter", {"sigma": np.inf}, ValueError, "radius"),
        ("gaussian_filter", {"sigma": np.nan}, ValueError, "sigma must be a number"),
        ("gaussian_filter1d", {"sigma": 0}, ValueError, "sigma must be above 0"),
        ("uniform_filter", {"size": 2**40}, ValueError, "over the limit"),
        ("maximum_filter", {}, RuntimeError, "give size or footprint"),
        ("maximum_filter", {"footprint": np.eye(3)}, dn.UnsupportedError, "all true"),
    ],
)
def test_what_is_wrong_is_named(name, options, error, message):
    with pytest.raises(error, match=message):
        getattr(ndimage, name)(**{"input": image(), **options}, device="reference")
