"""Inputs of the kinds that other libraries have got wrong."""

import ml_dtypes
import numpy as np
import pytest
from small_layer import BIAS, W, X, assert_equal, channels_last, convolved, ints

import dnnlpy as dn

pytestmark = pytest.mark.usefixtures("on_device")


def row(*values):
    return np.array([[values]], "float32")


def test_a_nan_wins_its_own_window_wherever_it_lies():
    x = np.where(np.eye(4, 3, dtype=bool), np.nan, np.float32(1)).reshape(1, 1, 12)
    assert_equal(dn.max_pool(x, 3), row(np.nan, np.nan, np.nan, 1))


def test_the_maximum_of_minus_infinity_or_of_nothing_is_minus_infinity():
    assert_equal(dn.max_pool(row(*[-np.inf] * 4), 3, stride=2, padding=1), row(-np.inf, -np.inf))
    y, indices = dn.max_pool(row(1, 2, 3), 2, padding=1, dilation=4, return_indices=True)
    assert (y.item(), indices.item(), indices.dtype) == (-np.inf, -1, np.int64)


def test_ceil_mode_drops_a_window_that_would_begin_in_the_padding():
    y = dn.max_pool(row(-1, -2, -3, -4, -5), 2, padding=1, ceil_mode=True)
    assert_equal(y, row(-1, -2, -4))


def test_ceil_mode_counts_dilation_and_skips_taps_past_the_end():
    y = dn.max_pool(row(-3, 8, -2, -5, 8), 2, stride=3, dilation=2, ceil_mode=True)
    assert_equal(y, row(-2, -5))


def test_an_average_counts_padding_but_not_the_overhang():
    y = dn.avg_pool(row(4, 8, 12, 16, 24, 30), 4, stride=3, padding=1, ceil_mode=True)
    assert_equal(y, row(6, 20.5, 15))


def test_products_of_bytes_do_not_saturate():
    high, low = np.full((3, 70), 255, "uint8"), np.full((70, 9), -128, "int8")
    assert_equal(dn.matmul(high, low), np.full((3, 9), 70 * 255 * -128))
    assert_equal(dn.conv(high[..., None], low.T[..., None]), np.full((3, 9, 1), 70 * 255 * -128))


def test_bfloat16_is_summed_in_float32():
    ones = np.ones((2, 768), ml_dtypes.bfloat16)  # a sum in bfloat16 stalls at 256
    assert_equal(dn.matmul(ones, ones.T), np.full((2, 2), 768))


def test_one_channel_is_the_same_in_either_layout():
    x, w = X[:, :1], W[:, :1]
    for arrange in (np.ascontiguousarray, channels_last):
        assert_equal(dn.conv(arrange(x), arrange(w), BIAS, padding=1), convolved(x, w))


def test_narrow_groups_read_their_own_channels():
    w = ints(18, 2, 3)
    halves = [convolved(X[:, 2 * g : 2 * g + 2], w[9 * g : 9 * g + 9], 0) for g in range(2)]
    assert_equal(dn.conv(X, w, padding=1, groups=2), np.concatenate(halves, 1))


def test_same_padding_counts_dilation_and_puts_the_odd_element_last():
    y = dn.conv(row(1, 2, 3, 4), row(100, 1), padding="same", dilation=3)
    assert_equal(y, row(3, 104, 200, 300))


def test_windows_wholly_in_padding_give_the_bias():
    x = ints(19, 4, 2)
    wide = np.pad(x, [(0, 0), (0, 0), (5, 5)])
    assert_equal(dn.conv(x, W, BIAS, padding=6), convolved(wide))


def test_a_huge_weight_that_meets_only_zeros_disturbs_nothing():
    x, w = np.zeros((1, 16, 7, 7), "float32"), np.ones((16, 16, 3, 3), "float32")
    x[..., 6], w[..., 0] = 1, 3e8
    assert_equal(dn.conv(x, w), np.broadcast_to([0, 0, 0, 0, 48], (1, 16, 5, 5)))
