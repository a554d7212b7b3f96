"""A padding mode gives what the layer gives on an array that NumPy has padded."""

import pickle

import dask.array as da
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from placement import assert_same, normal, placed, whole_numbers
from tolerances import F32_LARGE

import dnnlpy as dn

MODES = {"reflect": "reflect", "symmetric": "symmetric", "replicate": "edge", "circular": "wrap"}


def padded(x, padding, mode):
    """Negative padding crops the extended axis."""
    for axis, (before, after) in enumerate(padding, 2):
        extent = x.shape[axis]
        reach = max(abs(before), abs(after)) + extent
        picks = np.pad(np.arange(extent), reach, MODES[mode])
        x = x.take(picks[reach - before : reach + extent + after], axis)
    return x


@st.composite
def windows(draw, rank, longest=9, steps=2):
    """The source's extents, the kernel and the keywords, with padding wider than the source too."""
    axes = []
    for _ in range(rank):
        extent = draw(st.integers(1, longest))
        kernel = draw(st.integers(1, 4))
        stride, dilation = (draw(st.integers(1, steps)) for _ in range(2))
        before = draw(st.integers(-1, 11))
        after = max(draw(st.integers(-1, 11)), (kernel - 1) * dilation + 1 - extent - before)
        axes.append((extent, kernel, stride, dilation, (before, after)))
    extents, kernel, stride, dilation, padding = zip(*axes, strict=True)
    return extents, kernel, {"stride": stride, "dilation": dilation, "padding": padding}


def check(function, x, other, keywords, mode, device):
    found = function(x, other, **keywords, padding_mode=mode, device=device)
    unpadded = {**keywords, "padding": 0}
    whole = padded(np.asarray(x), keywords["padding"], mode)
    assert_same(np.asarray(found), function(whole, other, **unpadded, device="reference"))


def check_pools(x, kernel, keywords, mode, device):
    check(dn.avg_pool, x, kernel, keywords | {"count_include_pad": False}, mode, device)
    check(dn.max_pool, x, kernel, keywords, mode, device)
    pair = dn.max_pool(x, kernel, **keywords, padding_mode=mode, return_indices=True, device=device)
    maxima, indices = map(np.asarray, pair)
    flat = np.asarray(x).reshape(*x.shape[:2], -1)
    assert indices.min() >= 0
    named = np.take_along_axis(flat, indices.reshape(*x.shape[:2], -1), 2)
    assert_same(named.reshape(maxima.shape), maxima)


@settings(max_examples=60)
@given(st.integers(1, 3).flatmap(windows), st.sampled_from(list(MODES)))
def test_the_reference(window, mode):
    extents, kernel, keywords = window
    x = whole_numbers((2, 2, *extents))
    check(dn.conv, x, whole_numbers((3, 2, *kernel), seed=1), keywords, mode, "reference")
    check_pools(x, kernel, keywords, mode, "reference")


@settings(max_examples=40)
@given(windows(1), st.sampled_from(list(MODES)), st.integers(1, 4))
@example(((5, 6), (3, 2), {"padding": ((2, 1), (0, 7))}), "reflect", 4)
def test_dask(window, mode, chunk):
    extents, kernel, keywords = window
    x = da.from_array(whole_numbers((1, 2, *extents)), (1, 2, *[chunk] * len(extents)))
    check(dn.conv, x, whole_numbers((3, 2, *kernel), seed=1), keywords, mode, "reference")
    check_pools(x, kernel, keywords, mode, "reference")
    overhanging = keywords | {"ceil_mode": True, "padding_mode": mode, "device": "reference"}
    lazy, eager = (dn.avg_pool(each, kernel, **overhanging) for each in (x, x.compute()))
    assert_same(lazy.compute(), eager)


# Source channels, results, groups, layout and type: one for each way in which a source is read.
LAYERS = [
    ("cpu", "reflect", 19, 12, 1, "channels_last", "float32"),
    ("cpu", "circular", 19, 12, 1, "plain", "float32"),
    ("cpu", "symmetric", 3, 12, 1, "plain", "float32"),
    ("cpu", "replicate", 3, 12, 1, "channels_last", "uint8"),
    ("cpu", "reflect", 1, 1, 1, "plain", "float32"),
    ("cpu", "symmetric", 19, 19, 19, "channels_last", "float32"),
    ("unknown", "reflect", 5, 6, 1, "plain", "float32"),
    ("unknown", "circular", 4, 4, 4, "channels_last", "float32"),
    ("xe_hpg", "replicate", 5, 6, 1, "channels_last", "uint8"),
]


@pytest.mark.parametrize(("arch", "mode", "inputs", "results", "groups", "layout", "dtype"), LAYERS)
def test_convolutions(arch, mode, inputs, results, groups, layout, dtype, device, monkeypatch):
    if arch != "cpu":
        monkeypatch.setenv("DNNLPY_ARCH", arch)
    is_bytes = dtype == "uint8"
    layer = {"groups": groups, "algorithm": "direct"}
    layer |= {"quant": dn.Quant(src_zero_point=3)} if is_bytes else {}
    for extents, kernel, stride, dilation, padding in [
        ((9, 70), (3, 3), 1, 1, ((1, 1), (1, 1))),
        ((2, 3), (3, 3), 1, 1, ((7, 4), (20, 19))),
        ((5, 67), (3, 3), 2, (1, 2), ((-1, 3), (4, 2))),
    ]:
        x = placed(whole_numbers((2, inputs, *extents), dtype), layout)
        w = whole_numbers((results, inputs // groups, *kernel), "int8" if is_bytes else dtype, 1)
        keywords = layer | {"stride": stride, "dilation": dilation, "padding": padding}
        check(dn.conv, x, w, keywords, mode, device)


@pytest.mark.parametrize(
    ("arch", "layout"), [("cpu", "channels_last"), ("cpu", "plain"), ("unknown", "channels_last")]
)
def test_winograd(arch, layout, device, monkeypatch):
    if arch != "cpu":
        monkeypatch.setenv("DNNLPY_ARCH", arch)
    x = placed(normal((1, 32, 9, 21)), layout)
    x[0, 3, 1, 1] = np.inf  # the tiles that meet it are summed again, directly
    w = normal((32, 32, 3, 3), seed=1)
    padding = ((2, 1), (1, 30))
    keywords = {"padding": padding, "padding_mode": "reflect", "algorithm": "winograd"}
    found = dn.conv(x, w, **keywords, device=device)
    expected = dn.conv(padded(x, padding, "reflect"), w, device="reference")
    np.testing.assert_allclose(found, expected, atol=F32_LARGE)


@pytest.mark.parametrize(
    ("arch", "mode", "channels", "layout"),
    [
        ("cpu", "reflect", 16, "channels_last"),
        ("cpu", "replicate", 1, "plain"),
        ("unknown", "symmetric", 3, "plain"),
    ],
)
def test_poolings(arch, mode, channels, layout, device, monkeypatch):
    if arch != "cpu":
        monkeypatch.setenv("DNNLPY_ARCH", arch)
    for extents, padding in [((30, 300), ((1, 1), (3, 2))), ((2, 3), ((7, -1), (20, 19)))]:
        x = placed(whole_numbers((2, channels, *extents)), layout)
        check_pools(x, (2, 2), {"stride": 1, "padding": padding}, mode, device)


def test_objects_keep_their_mode_in_a_pickle():
    x = whole_numbers((1, 2, 5))
    keywords = {"padding": 3, "padding_mode": "circular", "device": "reference"}
    w = whole_numbers((2, 2, 3), seed=1)
    layer = pickle.loads(pickle.dumps(dn.Convolution(x, w, **keywords)))
    assert_same(layer(x), dn.conv(padded(x, [(3, 3)], "circular"), w, device="reference"))
    pooling = pickle.loads(pickle.dumps(dn.Pooling(x, "max", 2, **keywords)))
    assert_same(pooling(x), dn.max_pool(padded(x, [(3, 3)], "circular"), 2, device="reference"))


def test_wrong_modes_are_refused():
    with pytest.raises(ValueError, match=r"padding_mode.*'mirror'"):
        dn.max_pool(np.ones((1, 1, 4)), 2, padding_mode="mirror", device="reference")
    with pytest.raises(ValueError, match="cannot extend an empty axis"):
        dn.max_pool(np.ones((1, 1, 0)), 2, padding=1, padding_mode="reflect", device="reference")
