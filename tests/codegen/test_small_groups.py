"""Several small groups share a vector."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from placement import assert_same, normal, placed
from tolerances import F32_MODEL

import dnnlpy as dn


@pytest.mark.parametrize(("size", "groups"), [(2, 13), (4, 32), (8, 5)])
@settings(max_examples=8)
@given(data=st.data())
def test_they_give_the_bits_of_the_direct_kernel(size, groups, data):
    kernel = data.draw(st.tuples(st.integers(1, 3), st.integers(2, 5)))
    extents = data.draw(st.tuples(st.integers(5, 7), st.sampled_from([9, 14, 15, 230])))
    options = {
        "groups": groups,
        "stride": data.draw(st.integers(1, 2)),
        "dilation": data.draw(st.integers(1, 2)),
        "padding": data.draw(st.integers(0, 2)),
        "padding_mode": "reflect" if size == 8 else "zeros",
    }
    x = normal((2, groups * size, *extents))
    w = normal((groups * size, size, *kernel), seed=1)
    bias = normal(groups * size, seed=2)
    last = placed(x, "channels_last", at_end=data.draw(st.booleans()))
    found = dn.conv(last, w, bias, **options, device="cpu")
    expected = dn.conv(x, w, bias, **options, device="reference")
    np.testing.assert_allclose(found, expected, atol=F32_MODEL)
    assert_same(
        found,
        dn.conv(last, w, bias, **options, out=np.empty_like(x, shape=found.shape), device="cpu"),
    )


def test_an_object_serves_both_layouts():
    x = normal((1, 128, 56, 56))
    w = normal((128, 4, 3, 3), seed=1)
    last = placed(x, "channels_last")
    op = dn.Convolution(last, w, groups=32, padding=1, device="cpu")
    assert op.path.endswith("direct_grouped")
    assert_same(op(last), op(x))
