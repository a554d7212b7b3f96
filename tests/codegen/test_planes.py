"""Plain arrays, whose channels lie in planes, at sizes that cross every square and stretch."""

import dataclasses

import numpy as np
import pytest
from placement import assert_same, normal, placed, whole_numbers

import dnnlpy as dn

SHAPES = {  # source, weights, options
    "long rows": ((1, 19, 3, 301), (70, 19, 3, 3), {"padding": 1}),
    "padding wider than a vector": ((2, 3, 4, 9), (17, 3, 1, 3), {"padding": (1, 37)}),
    "unfolded rows": ((1, 5, 150), (18, 5, 3), {"dilation": 200, "padding": 210, "stride": 2}),
    "strided 1x1": ((2, 33, 5, 71), (16, 33, 1, 1), {"stride": 2}),
    "groups": ((1, 36, 2, 3, 35), (27, 12, 2, 2, 3), {"groups": 3, "padding": 1}),
    "phases": ((2, 2, 9, 131), (2, 1, 3, 5), {"groups": 2, "stride": (3, 2), "padding": 2}),
    "dilated phases": ((1, 2, 9, 140), (2, 2, 2, 3), {"stride": (2, 3), "dilation": (3, 2)}),
    "many taps": ((2, 20, 12, 44), (5, 20, 11, 41), {"padding": (0, 2), "stride": (1, 2)}),
    "many dilated taps": ((1, 17, 200), (3, 17, 97), {"dilation": 2, "stride": 3}),
    "stride past the kernel": ((1, 2, 5, 120), (2, 2, 1, 2), {"stride": 3, "padding": 1}),
}


@pytest.fixture(params=[32, 64], autouse=True)
def vector_bytes(request, monkeypatch):
    target = dn.empty(1, "f", device="cpu").device.target
    monkeypatch.setattr(
        dn.Device, "target", dataclasses.replace(target, vector_bytes=request.param)
    )


def check(function, *arrays, **options):
    expected = function(*arrays, device="reference", **options)
    for at_end in (False, True):
        plain = [placed(a, "plain", at_end) if isinstance(a, np.ndarray) else a for a in arrays]
        if isinstance(expected, tuple):
            for pair in zip(function(*plain, device="cpu", **options), expected, strict=True):
                assert_same(*pair)
        else:
            out = placed(np.full_like(expected, 101), "plain", at_end)
            assert_same(function(*plain, out=out, device="cpu", **options), expected)


@pytest.mark.parametrize("name", SHAPES)
def test_every_direction(name):
    src, weights, options = SHAPES[name]
    x, w = whole_numbers(src), whole_numbers(weights, seed=1)
    grad = whole_numbers(dn.conv(x, w, device="reference", **options).shape, seed=2)
    post_ops = [dn.post.add(grad), dn.post.relu()]
    check(
        dn.conv, x, w, whole_numbers(weights[0]), post_ops=post_ops, algorithm="direct", **options
    )
    check(dn.conv_backward_data, grad, w, src, **options)
    check(dn.conv_backward_weights, x, grad, weights, **options)


@pytest.mark.parametrize("name", ["long rows", "phases", "dilated phases"])
def test_the_layout_changes_no_bit(name):
    src, weights, options = SHAPES[name]
    x, w = normal(src), normal(weights, seed=1)
    plain, last = (
        dn.conv(placed(x, layout), w, algorithm="direct", device="cpu", **options)
        for layout in ("plain", "channels_last")
    )
    assert_same(plain, last)


@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.parametrize("function", [dn.conv, dn.conv_transpose])
def test_short_rows_of_any_geometry(function, depthwise):
    """Rows are joined in the source and in the result, unless a view has gaps between them."""
    rng = np.random.default_rng(0)
    for trial in range(40):
        channels = int(rng.choice([19, 35] if depthwise else [5, 11, 19]))
        kernel, stride = rng.integers(1, 4, (2, 2)).tolist()
        x = whole_numbers((2, channels, *rng.integers(7, 12, 2).tolist()), seed=trial)
        weights = (
            (channels, 1) if depthwise else (channels, 27)[:: -1 if function is dn.conv else 1]
        )
        w = whole_numbers((*weights, *kernel), seed=1)
        options = {"stride": stride, "padding": rng.integers(0, 3, 2).tolist()}
        options |= {"dilation": rng.integers(1, 4, 2).tolist(), "groups": channels**depthwise}
        check(function, x, w, **options)
        narrower = placed(np.concatenate([x, x], axis=-1))[..., : x.shape[-1]]
        expected = function(x, w, device="reference", **options)
        assert_same(function(narrower, w, device="cpu", **options), expected)


def test_short_depthwise_rows_have_lanes_along_the_channels_and_the_same_bits():
    x, w = normal((2, 19, 30, 5)), normal((19, 1, 3, 3), seed=1)
    plain, last = (placed(x, layout) for layout in ("plain", "channels_last"))
    op = dn.Convolution(plain, w, groups=19, padding=1, device="cpu")
    assert op.path.endswith("depthwise_plain")
    assert_same(op(plain), dn.conv(last, w, groups=19, padding=1, device="cpu"))


@pytest.mark.parametrize("zero_point", [7, np.arange(19)], ids=["one", "per channel"])
def test_padding_is_a_real_zero_in_bytes(zero_point):
    src, weights, options = SHAPES["long rows"]
    x, w = whole_numbers(src, "uint8", most=255), whole_numbers(weights, "int8", most=127)
    check(dn.conv, x, w, quant=dn.Quant(src_zero_point=zero_point), **options)


@pytest.mark.parametrize(
    ("src", "kernel", "stride"),
    [((2, 35, 9, 203), (3, 3), 1), ((1, 19, 5, 6, 37), (3, 3, 3), 1), ((3, 32, 777), (5,), 2)],
)
def test_winograd_with_a_nan(src, kernel, stride):
    x, w = whole_numbers(src), whole_numbers((70, src[1], *kernel), seed=1)
    x.flat[x.size // 3] = np.nan
    options = {"padding": 1, "stride": stride}
    expected = dn.conv(x, w, device="reference", **options)
    out = placed(np.full_like(expected, 101))
    dn.conv(placed(x), w, algorithm="winograd", out=out, device="cpu", **options)
    assert_same(np.rint(out), expected)


@pytest.mark.parametrize(("m", "k", "n"), [(1, 512, 64), (13, 531, 83)])
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
def test_a_product_with_transposed_weights(m, k, n, dtype):
    a, b = whole_numbers((m, k), dtype, most=1), placed(whole_numbers((n, k), dtype, 1)).T
    assert_same(dn.matmul(a, b, device="cpu"), dn.matmul(a, b, device="reference"))


@pytest.mark.parametrize(("dtype", "kernel", "stride"), [("float32", 7, 2), ("uint8", 3, 1)])
def test_a_first_layer_stages_its_few_planes_as_they_are(dtype, kernel, stride):
    x = whole_numbers((2, 3, 37, 150), dtype)
    w = whole_numbers((32, 3, kernel, kernel), seed=1)
    check(dn.conv, x, w, stride=(9, stride), padding=((3, 1), (-1, 20)))
    # On AMX, "auto" would split float32 into parts.
    op = dn.Convolution(x, w, stride=stride, algorithm="direct", device="cpu")
    assert "plane_size" in op.source


def test_a_long_epilogue_on_long_depthwise_rows():
    x = placed(whole_numbers((1, 20, 3, 301)), "channels_last")
    w = whole_numbers((20, 1, 3, 3), seed=1)
    options = {"groups": 20, "padding": 1, "stride": 2}
    options["post_ops"] = [dn.post.add(whole_numbers((1, 20, 2, 151), seed=2)), dn.post.square()]
    expected = dn.conv(x, w, device="reference", **options)
    assert_same(dn.conv(x, w, device="cpu", **options), expected)
