"""Pooling in two passes, against the reference and against the kernel of one pass."""

import itertools

import numpy as np
import pytest
from placement import assert_same, normal, placed
from tolerances import F32_FUNCTION

import dnnlpy as dn


@pytest.mark.parametrize(
    ("function", "layout", "options"),
    [
        (dn.avg_pool, "plain", {"kernel": (3, 4), "stride": 1, "count_include_pad": False}),
        (dn.avg_pool, "plain", {"kernel": (2, 5), "stride": 3, "padding_mode": "reflect"}),
        (dn.max_pool, "plain", {"kernel": (3, 3), "stride": 2, "dilation": 2}),
        (dn.avg_pool, "channels_last", {"kernel": (5, 5), "stride": 2, "count_include_pad": False}),
        (dn.max_pool, "channels_last", {"kernel": (3, 3), "stride": 1}),
    ],
)
def test_rows_of_every_length(function, layout, options):
    shapes = [(2, 5, 9, 13), (1, 3, 11, 70), (1, 2, 8, 4500), (1, 300, 8, 19)]
    for shape, (before, after) in itertools.product(shapes, [(0, 0), (2, 1), (-1, 6)]):
        x = normal(shape)
        x[0, 1, 3, 5] = np.nan
        own = options | {"padding": ((after, before), (before, after)), "ceil_mode": True}
        found = function(placed(x, layout, at_end=before < 2), device="cpu", **own)
        expected = function(x, device="reference", **own)
        np.testing.assert_allclose(found, expected, atol=F32_FUNCTION)
        assert_same(found, function(placed(x, "every_other"), device="cpu", **own))


@pytest.mark.parametrize("width", [2, 5, 10, 43])
def test_short_rows_leave_their_neighbours_alone(width):
    x = normal((7, 3, 300, width))
    expected = dn.max_pool(x, 2, stride=1, device="reference")
    for at_end in (False, True):
        out = placed(np.zeros_like(expected), at_end=at_end)
        dn.max_pool(placed(x, at_end=at_end), 2, stride=1, out=out, device="cpu")
        assert_same(out, expected)
    wider = np.zeros((7, 3, 299, width + 1), "float32")
    dn.max_pool(placed(x)[:, :, ::-1], 2, stride=1, out=wider[..., :-2], device="cpu")
    assert_same(wider[:, :, ::-1, :-2], expected)
    assert not wider[..., -2:].any()


def test_a_long_window_on_one_signal():
    x = normal((1, 1, 9000)) + 100
    found = dn.avg_pool(placed(x), 1001, stride=1, device="cpu")
    expected = dn.avg_pool(x, 1001, stride=1, device="reference")
    np.testing.assert_allclose(found, expected, rtol=F32_FUNCTION / 2)
    assert_same(found, dn.avg_pool(placed(x, "every_other"), 1001, stride=1, device="cpu"))
