"""Convolutions and poolings with too few channels to fill a vector take other axes as lanes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from placement import assert_same, normal, placed, whole_numbers
from tolerances import F32_FUNCTION, F32_LARGE, F32_MODEL, F32_NORM, F32_ROUNDING

import dnnlpy as dn


@settings(max_examples=25)
@given(st.data())
def test_a_long_stride_takes_its_phases_as_channels(data):
    stride = data.draw(st.sampled_from([16, 17, 160]))
    kernel = data.draw(st.integers(stride, 4 * stride))
    frames = data.draw(st.integers(1, 130))
    half = ((frames - 1) * stride + kernel - 1) // 2
    options = {
        "stride": stride,
        "padding": [(data.draw(st.integers(0, min(half, kernel))), data.draw(st.integers(0, 7)))],
        "output_padding": data.draw(st.integers(0, stride - 1)),
    }
    x = placed(whole_numbers((2, 5, frames)), at_end=data.draw(st.booleans()))
    w = placed(whole_numbers((5, 2, kernel), seed=1), at_end=data.draw(st.booleans()))
    bias = whole_numbers(2, seed=2)
    expected = dn.conv_transpose(x, w, bias, **options, device="reference")
    out = placed(np.full_like(expected, np.nan), at_end=data.draw(st.booleans()))
    assert_same(dn.conv_transpose(x, w, bias, **options, out=out, device="cpu"), expected)


def test_an_inverse_stft_object_serves_every_length():
    x, w = normal((1, 402, 300)), normal((402, 1, 400), seed=1)
    options = {"stride": 160, "padding": 190, "device": "cpu"}
    op = dn.ConvolutionTranspose(x[..., :1], w, **options)
    assert op.path.endswith("direct_phases")
    whole = op(x)
    expected = dn.conv_transpose(x, w, **options | {"device": "reference"})
    np.testing.assert_allclose(whole, expected, atol=2 * F32_MODEL)
    assert_same(op(x[..., :9])[..., :1000], whole[..., :1000])


@pytest.mark.parametrize(
    ("function", "shape", "weights", "options"),
    [
        (dn.conv, (2, 5, 31, 37), (5, 1, 13, 11), {"groups": 5, "padding": 6}),
        (dn.conv, (1, 5, 6, 3), (5, 1, 8, 1), {"groups": 5, "padding": 4}),
        (dn.conv_transpose, (2, 5, 3001), (5, 1, 12), {"groups": 5, "stride": 3, "padding": 4}),
        (dn.conv_transpose, (2, 5, 31, 17), (5, 3, 4, 2), {"stride": 3, "padding": 1}),
        (dn.conv_transpose, (1, 700, 40), (700, 2, 33), {"stride": 2}),
    ],
)
def test_rows_as_lanes_give_the_bits_of_channels_as_lanes(function, shape, weights, options):
    x, w = normal(shape), normal(weights, seed=1)
    found = function(placed(x), w, **options, device="cpu")
    np.testing.assert_allclose(
        found, function(x, w, **options, device="reference"), atol=F32_LARGE / 2
    )
    assert_same(found, function(placed(x, "channels_last"), w, **options, device="cpu"))


@pytest.mark.parametrize("function", [dn.avg_pool, dn.max_pool])
@pytest.mark.parametrize(
    ("kernel", "options"),
    [(4, {}), (3, {"stride": 1, "padding": 1}), ((19, 17), {"stride": 6, "padding": 8})],
)
def test_pooling_of_few_planes(function, kernel, options):
    x = normal((1, 16, 301, 403))
    options = options | {"ceil_mode": True, "device": "cpu"}
    by_channels = function(placed(x, "channels_last"), kernel, **options)
    for at_end in (False, True):
        found = function(placed(x[:, :2], at_end=at_end), kernel, **options)
        assert_same(found, by_channels[:, :2])
    expected = function(x[:, :2], kernel, **options | {"device": "reference"})
    np.testing.assert_allclose(found, expected, atol=F32_FUNCTION)


def test_short_rows_are_walked_down_their_columns():
    parts = [placed(normal((3, 5001, width), seed=width)) for width in (2, 3, 8)]
    assert_same(dn.concat(parts, -1, device="cpu"), np.concatenate(parts, -1))
    x = placed(normal((3, 301, 5, 2)))
    for mode in ("nearest", "linear"):
        expected = dn.resize(x, (4, 3), mode=mode, device="reference")
        found = dn.resize(x, (4, 3), mode=mode, device="cpu")
        np.testing.assert_allclose(found, expected, atol=F32_NORM)


@pytest.mark.parametrize("size", [(224, 224), (7, 5), (1080, 33)])
def test_shrinking_a_photo(size):
    x = placed(normal((1, 2, 1080, 1920)))
    x[0, 0, 500, 959] = np.inf
    expected = dn.resize(x, size, mode="area", device="reference")
    np.testing.assert_allclose(
        dn.resize(x, size, mode="area", device="cpu"), expected, atol=F32_NORM
    )


@pytest.mark.parametrize(("plane", "dtype"), [((701, 1003), "float32"), ((64, 64), "float64")])
def test_the_average_of_whole_planes(plane, dtype):
    x = normal((2, 3, *plane), dtype) + 3
    found = dn.avg_pool(placed(x), plane, device="cpu")
    assert_same(found, dn.avg_pool(placed(x, "channels_last"), plane, device="cpu"))
    np.testing.assert_allclose(found[..., 0, 0], x.mean((2, 3), np.float64), rtol=F32_ROUNDING)
