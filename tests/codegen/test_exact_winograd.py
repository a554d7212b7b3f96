"""Winograd on bytes gives the sums of the reference, for the largest operands too."""

import itertools

import numpy as np
import pytest
from placement import assert_same, placed, whole_numbers

import dnnlpy as dn
from dnnlpy.codegen._cpu.winograd import exact
from dnnlpy.codegen._cpu.winograd.exact_filters import MAX_CHANNELS, RESULTS, exact_filter
from dnnlpy.codegen._schedule import Schedule
from dnnlpy.tuning._choose import forcing

SLOW = pytest.mark.slow


@pytest.mark.parametrize("results", RESULTS)
def test_the_matrices_filter_and_their_operands_fit_16_bits(results):
    *matrices, scale = exact_filter(results)
    inputs, weights, output = map(np.array, matrices)
    x, w = whole_numbers(results + 2, "i8", most=99), whole_numbers(3, "i8", seed=1, most=99)
    assert_same(output @ ((inputs @ x) * (weights @ w)), scale * np.correlate(x, w))
    assert scale % 4 == 2
    assert np.abs(weights).sum(1).max() ** 2 * 128 < 2**15
    # Less its zero point, a source lies in a range of 255 that holds 0. Its ends are the worst.
    for down, across in itertools.product(inputs, repeat=2):
        factors = np.outer(down, across)
        assert 255 * max(factors[factors > 0].sum(), -factors[factors < 0].sum()) < 2**15


def compare(x, w, results, layout="channels_last", **options):
    expected = dn.conv(x, w, device="reference", **options)
    with forcing(Schedule.of(exact.NAME, tile=results, block=7)):
        op = dn.Convolution(placed(x, layout), w, device="cpu", **options)
        assert op.path.endswith(f"winograd_{results}x{results}_exact")
        for at_end in (True, False):
            out = placed(np.full_like(expected, 101), layout, at_end)
            assert_same(op(placed(x, layout, at_end), out=out), expected)


@pytest.mark.parametrize("zero", [1, 255])
def test_the_largest_transforms_and_sums(zero):
    """Each image has the signs of one point's factors. The last gives the largest sum there is."""
    inputs = np.array(exact_filter(4).inputs)
    signs = [np.outer(row, row) * sign > 0 for row in inputs for sign in (1, -1)]
    images = 255 * np.array([*signs, np.zeros((6, 6)), np.ones((6, 6))], np.uint8)
    x = np.repeat(images[:, None], MAX_CHANNELS, axis=1)
    w = whole_numbers((11, 1, 3, 3), "int8", most=127)
    w[0], w[1] = -128, 127
    compare(x, np.repeat(w, MAX_CHANNELS, axis=1), 4, quant=dn.Quant(src_zero_point=zero))


@pytest.mark.parametrize(
    ("results", "layout", "dtype", "mode", "channels"),
    [
        (3, "plain", "int8", "reflect", (21, 19)),
        pytest.param(2, "channels_last", "uint8", "zeros", (32, 32), marks=SLOW),
        pytest.param(4, "plain", "uint8", "zeros", (5, 70), marks=SLOW),
        pytest.param(4, "every_other", "int8", "circular", (16, 24), marks=SLOW),
        pytest.param(3, "reversed", "uint8", "replicate", (17, 8), marks=SLOW),
    ],
)
def test_any_size_padding_and_layout(results, layout, dtype, mode, channels):
    w = whole_numbers((channels[1], channels[0], 3, 3), "int8", most=127)
    quant = dn.Quant(dst_scale=1500, src_zero_point=7, dst_zero_point=90)
    for size, padding in ((3, 3), 0), ((4, 37), 1), ((13, 5), ((2, 0), (1, 2))):
        x = whole_numbers((2, channels[0], *size), "uint8", most=255).view(dtype)
        options = {"padding": padding, "padding_mode": mode, "quant": quant, "dtype": "uint8"}
        compare(x, w, results, layout, **options)


@pytest.mark.parametrize(
    ("options", "channels", "weights", "is_chosen"),
    [
        ({}, 64, "int8", True),
        ({"quant": dn.Quant(src_zero_point=255)}, 64, "int8", True),
        ({"quant": dn.Quant(src_zero_point=256)}, 64, "int8", False),
        ({"quant": dn.Quant(weight_zero_point=1)}, 64, "int8", False),
        ({"algorithm": "direct"}, 64, "int8", False),
        ({"dilation": 2}, 64, "int8", False),
        ({}, 64, "uint8", False),
        ({}, MAX_CHANNELS + 1, "int8", False),
    ],
)
def test_it_is_chosen_only_where_it_is_exact(options, channels, weights, is_chosen):
    x, w = dn.Spec((1, channels, 26, 26), "uint8"), np.full((64, channels, 3, 3), 99, weights)
    layer = dn.Convolution(x, w, device="reference", **options)
    schedule = layer._example_call.binding.schedule(layer._runner.target, reused=True)
    assert (schedule.algorithm == exact.NAME) == is_chosen
