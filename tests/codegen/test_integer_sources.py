"""Booleans and integers of 16 and 32 bits as sources, and integer weights of any width."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from placement import assert_same, placed

import dnnlpy as dn


def full_range(shape, dtype, seed=0):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.random.default_rng(seed).integers(low, high, shape, endpoint=True).astype(dtype)


def rounded(exact, dtype):
    if np.dtype(dtype).kind in "iu":
        return np.clip(np.rint(exact), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    return exact.astype(dtype)


@pytest.fixture(params=["reference", "cpu", "xe_hpc"])
def place(request, device, monkeypatch):
    if request.param == "xe_hpc":
        monkeypatch.setenv("DNNLPY_ARCH", request.param)
    return "reference" if request.param == "reference" else device


@pytest.mark.parametrize(
    ("src", "weights", "asked", "result", "layout"),
    [
        ("bool", "int8", None, "float32", "channels_last"),
        ("int16", "int16", None, "float32", "channels_last"),
        ("uint16", "float32", "uint16", "uint16", "plain"),
        ("int32", "float32", None, "float64", "plain"),
        ("uint8", "int64", None, "float32", "plain"),
    ],
)
def test_convolutions(src, weights, asked, result, layout, place):
    x = placed(full_range((1, 3, 6, 40), src), layout)
    w = np.random.default_rng(1).integers(-3, 4, (12 if layout != "plain" else 2, 3, 3, 3))
    windows = sliding_window_view(x.astype(np.float64), (3, 3), (2, 3))
    exact = np.einsum("ncyxij,ocij->noyx", windows, w)
    assert_same(dn.conv(x, w.astype(weights), dtype=asked, device=place), rounded(exact, result))


@pytest.mark.parametrize(("src", "result"), [("uint16", "int32"), ("int16", "int16")])
def test_integers_give_exact_integers(src, result, place):
    """The partial sums are too large for float32, and cancel."""
    half = full_range((5, 20), src)
    a = np.hstack([half, half, half[:, :1]])
    large = np.random.default_rng(1).integers(-30_000, 30_000, (20, 7))
    b = np.vstack([large, -large, np.ones((1, 7), int)])
    assert_same(dn.matmul(a, b, dtype=result, device=place), rounded(a.astype(int) @ b, result))


@pytest.mark.parametrize("src", ["bool", "int16", "uint16"])
def test_pooling_keeps_the_type(src, place):
    x = full_range((1, 2, 24, 48), src)
    for size in (2, 12) if src == "uint16" else (2,):
        blocks = x.reshape(1, 2, 24 // size, size, 48 // size, size)
        assert_same(dn.avg_pool(x, size, device=place), rounded(blocks.mean((3, 5)), src))
    assert_same(dn.max_pool(x, size, device=place), blocks.max((3, 5)))


@pytest.mark.parametrize("src", ["bool", "uint16"])
def test_arrays_on_the_device_keep_the_type(src, device):
    x = full_range((1, 2, 24, 48), src)
    pooling = dn.Pooling(x, "max", 2, out=dn.empty((1, 2, 12, 24), src, device=device))
    found = np.asarray(pooling(dn.asarray(x, device=device)))
    assert_same(found, dn.max_pool(x, 2, device="reference"))
