"""Windows of very many terms: convolutions and poolings stay accurate, and keep their bits."""

import time

import numpy as np
import pytest
from placement import assert_same, normal, placed, whole_numbers
from tolerances import F32_FUNCTION, F32_MODEL, F32_NORM, F64_ROUNDING

import dnnlpy as dn
from dnnlpy.codegen._schedule import Schedule
from dnnlpy.tuning._choose import forcing

TENTH = float(np.float32(0.1))  # a running float32 sum of a million of these is 1% too large


@pytest.mark.parametrize(
    ("src", "weights", "groups", "layout", "path"),
    [
        ((1, 1_000_000, 1), (9, 1_000_000, 1), 1, "channels_last", "direct"),
        ((1, 1, 1000, 1015), (1, 1, 1000, 1000), 1, "plain", "planar"),
        ((1, 2, 1000, 1001), (2, 1, 1000, 1000), 2, "channels_last", "depthwise"),
    ],
)
def test_a_million_products(src, weights, groups, layout, path):
    x = placed(np.full(src, TENTH, "f"), layout)
    op = dn.Convolution(x, np.ones(weights, "f"), groups=groups, device="cpu")
    assert op.path.endswith(path)
    np.testing.assert_allclose(op(x), 1e6 * TENTH, rtol=F32_NORM)


def test_a_million_products_transposed():
    x = np.full((1, 500_000, 2), TENTH, "f")
    y = dn.conv_transpose(x, np.ones((500_000, 1, 4), "f"), stride=2, device="cpu")
    np.testing.assert_allclose(y[0, 0], np.array([1, 1, 2, 2, 1, 1]) * 5e5 * TENTH, rtol=F32_NORM)


@pytest.mark.parametrize(("weights", "groups"), [((3, 13, 27, 29), 1), ((2, 1, 101, 103), 2)])
def test_long_sums_depend_only_on_the_window(weights, groups):
    x = normal((2, weights[1] * groups, weights[2] + 4, weights[3] + 9))
    w = normal(weights, seed=1)
    options = {"groups": groups, "algorithm": "direct", "device": "cpu"}
    whole = dn.conv(x, w, **options)
    np.testing.assert_allclose(
        whole, dn.conv(x, w, groups=groups, device="reference"), atol=F32_MODEL
    )
    part = placed(x[1:, :, 2:, 5:], "channels_last")
    assert_same(dn.conv(part, w, padding=3, **options)[..., 3:-3, 3:-3], whole[1:, :, 2:, 5:])


def test_long_transposed_sums_do_not_depend_on_the_box():
    x = normal((1, 50, 90))  # so short that each box leaves out other taps
    w = normal((50, 1, 700), seed=1)
    expected = dn.conv_transpose(x, w, stride=2, device="cpu")
    with forcing(Schedule.of("direct", rows=8, vectors=1, block=9)):
        assert_same(dn.conv_transpose(x, w, stride=2, device="cpu"), expected)


def test_the_average_of_a_volume():
    x = np.broadcast_to(np.float32(100.1), (1, 1, 256, 256, 256))
    np.testing.assert_allclose(dn.avg_pool(x, 256, device="cpu"), 100.1, rtol=F32_FUNCTION / 2)


def test_a_large_average_of_doubles():
    x = np.full((1, 3, 1000, 1000), 0.1)
    x[0, 1, 5, 5] = np.inf
    x[0, 2, 5, 5] = np.nan
    averages = dn.avg_pool(x, 1000, device="cpu")
    np.testing.assert_allclose(averages.ravel(), [0.1, np.inf, np.nan], rtol=F64_ROUNDING)


def test_a_gradient_from_very_many_windows():
    grad = np.broadcast_to(np.float32(0.1), (1, 1, 2**20 + 3))
    options = {"stride": 1, "padding": 2**20 - 1, "count_include_pad": True, "device": "cpu"}
    gradient = dn.avg_pool_backward(grad, (1, 1, 4), 2**20, **options)
    np.testing.assert_allclose(gradient, 0.1, rtol=F32_FUNCTION / 2)


@pytest.mark.parametrize(("dtype", "columns"), [("uint8", 2100), ("int8", 4200), ("int32", 50)])
def test_a_large_average_of_integers_is_exact(device, dtype, columns):
    top = np.iinfo(dtype).max
    x = np.full((2, 1, 4200, columns), top, dtype)
    x[:, :, :2100] -= 1
    x[0, 0, 0, 0] += 1  # one element either side of a tie
    x[1, 0, 0, 0] -= 1
    averages = dn.avg_pool(x, x.shape[2:], device=device)
    assert averages.ravel().tolist() == [top, top - 1]


@pytest.mark.parametrize(("stride", "dilation"), [(6, 4), (7, 3), (3, 7), (12, 18), (5, 5)])
def test_each_phase_finds_its_taps(device, stride, dilation):
    x = whole_numbers((1, 3, 9))
    w = whole_numbers((3, 2, 11), seed=1)
    options = {"stride": stride, "dilation": dilation, "padding": [(-8, 5)]}
    expected = dn.conv_transpose(x, w, device="reference", **options)
    assert_same(dn.conv_transpose(x, w, device=device, **options), expected)


def test_a_long_stride_costs_no_more_than_its_work():
    def seconds(stride):
        x = np.ones((1, 3, 3), "f")
        op = dn.ConvolutionTranspose(x, np.ones((3, 2, stride), "f"), stride=stride, device="cpu")
        start = time.process_time()
        assert (op(x) == 3).all()
        return time.process_time() - start

    seconds(2**10)
    assert seconds(2**17) < 1  # a search for each phase's tap takes over ten seconds
