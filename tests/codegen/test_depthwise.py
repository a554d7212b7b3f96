"""Depthwise tiles at every distance from the borders. Each case takes one kernel or two."""

import itertools

import numpy as np
import pytest
from placement import assert_same, placed, whole_numbers

import dnnlpy as dn


@pytest.mark.parametrize(
    ("dtype", "channels", "kernel", "stride", "mode"),
    [
        ("float32", 32, (3, 3), 1, "zeros"),
        ("float32", 19, (5, 2), 2, "zeros"),
        ("float64", 9, (9, 2), 3, "circular"),
        ("uint8", 35, (3, 5), 2, "zeros"),
    ],
)
def test_heights_and_paddings(dtype, channels, kernel, stride, mode):
    is_quantised = dtype == "uint8"
    w = whole_numbers((channels, 1, *kernel), "int8" if is_quantised else dtype, seed=1)
    options = {"groups": channels, "stride": stride, "padding_mode": mode}
    if is_quantised:
        options |= {"quant": dn.Quant(src_zero_point=3), "dtype": "int32"}
    for height, before in itertools.product((10, 11, 12, 17, 29), (-1, 0, 1, 6)):
        values = whole_numbers((2, channels, height, 7), dtype)
        x = placed(values, "channels_last", at_end=before < 1)
        padding = ((before, 1), (2, before))
        expected = dn.conv(x, w, padding=padding, device="reference", **options)
        assert_same(dn.conv(x, w, padding=padding, device="cpu", **options), expected)


@pytest.mark.parametrize("side", [16, 17])
def test_the_largest_sums_of_bytes_are_exact(side):
    """Up to 16x16 taps they are summed as floats. With 17x17, float32 would round."""
    x = placed(np.full((1, 16, side, side + 6), 255, "uint8"), "channels_last")
    found = dn.conv(x, np.full((16, 1, side, side), 255, "uint8"), groups=16, device="cpu")
    assert_same(found, np.full((1, 16, 1, 7), (255 * side) ** 2, "int32"))


def test_padding_counts_as_zeros_beside_infinities():
    x, w = whole_numbers((2, 32, 10, 7)), whole_numbers((32, 1, 3, 3), seed=1)
    x[:, :8, 0, 0] = np.inf  # padding is read from here, and then masked off
    w[8:16, 0, 0, 0] = np.inf
    x = placed(x, "channels_last")
    expected = dn.conv(x, w, groups=32, padding=1, device="reference")
    assert_same(dn.conv(x, w, groups=32, padding=1, device="cpu"), expected)
