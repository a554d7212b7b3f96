"""Pooling with small windows on whole vectors of channels, against the other kernels' bits."""

import itertools

import numpy as np
import pytest
from placement import assert_same, normal, placed
from tolerances import F32_FUNCTION

import dnnlpy as dn


@pytest.mark.parametrize(
    ("function", "channels", "options"),
    [
        (dn.max_pool, 64, {"kernel": (3, 3), "stride": 2}),
        (dn.max_pool, 16, {"kernel": (2, 2, 2), "stride": 3}),
        (dn.max_pool, 1040, {"kernel": (7,), "stride": 2}),
        (dn.avg_pool, 64, {"kernel": (3, 3), "stride": 1, "count_include_pad": False}),
        (dn.avg_pool, 16, {"kernel": (2, 4), "stride": 1, "padding_mode": "reflect"}),
    ],
)
def test_windows_at_every_border(function, channels, options):
    rank = len(options["kernel"])
    for width, (before, after) in itertools.product((8, 9, 150), [(0, 0), (2, 1), (-1, 5)]):
        x = normal((2, channels, *(7,) * (rank - 1), width))
        x[x > 2.2] = np.nan
        x[x < -2.2] = -np.inf
        x[:, 1] = np.copysign(0, x[:, 1])
        padding = (*((after, before),) * (rank - 1), (before, after))
        own = options | {"padding": padding, "ceil_mode": True}
        found = function(placed(x, "channels_last", at_end=before < 2), device="cpu", **own)
        np.testing.assert_allclose(found, function(x, device="reference", **own), atol=F32_FUNCTION)
        other = function(placed(x, "every_other"), device="cpu", **own)
        assert_same(found, other)
        assert_same(np.signbit(found[:, 1]), np.signbit(other[:, 1]))
