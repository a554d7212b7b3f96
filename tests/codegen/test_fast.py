"""`algorithm="fast"`: Winograd on scaled integers keeps its error under 1%, whatever the input."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from placement import assert_same, normal, placed

import dnnlpy as dn
from dnnlpy._runtime import threads

X = normal((2, 128, 16, 16))
W = normal((64, 128, 3, 3), seed=1)
EDGES = np.sign(W[:, :, :1, :1]) * np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]], "f") * 3
SPREAD = np.logspace(-4, 4, 128, dtype="f")[:, None, None]
SPIKE = X.copy()
SPIKE[0, 3, 5, 5] = 1e6


@pytest.fixture(autouse=True)
def _pairs(monkeypatch):
    monkeypatch.setenv("DNNLPY_CPU_ISA", "avx512_bf16")


def fast(x, w, dtype=bfloat16, layout="channels_last", **options):
    """The device's result, and the exact one."""
    x, w = placed(x.astype(dtype), layout), w.astype(dtype)
    op = dn.Convolution(x, w, algorithm="fast", device="cpu", **options)
    assert op.path.endswith("_int16")
    return op(x), dn.conv(x.astype("d"), w.astype("d"), device="reference", **options)


def error(found, expected):
    return np.linalg.norm(found.astype("d") - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("x", "w"),
    [
        pytest.param(X, W, id="normal"),
        pytest.param(np.abs(X), np.abs(W), id="positive"),
        pytest.param(np.ones_like(X), np.full_like(W, 3), id="largest sums"),
        pytest.param(X + 200, EDGES, id="an offset that cancels"),
        pytest.param(X + 100, np.abs(EDGES) * np.sign(EDGES[0, 0]), id="equal weights"),
        pytest.param(0 * X + X[:, :1] + 100, 0 * EDGES + EDGES[:, :1], id="equal channels"),
        pytest.param(X * SPREAD, W / SPREAD, id="unequal channels"),
        pytest.param(X, W * SPREAD[::2, None], id="unequal columns"),
        pytest.param(SPIKE, W * (np.arange(128) != 3)[:, None, None], id="an ignored spike"),
        pytest.param(X * 1e-25, W * 1e20, id="tiny source"),
        pytest.param(X * 1e25, W * 1e-25, id="tiny weights"),
    ],
)
def test_error_is_under_the_promise(x, w):
    assert error(*fast(x, w)) < 0.01


def test_ordinary_data_is_not_summed_again():
    """The direct sum would give the exact result's own rounding nearly everywhere."""
    found, expected = fast(X, W)
    assert error(found, expected) < 0.004
    assert np.mean(found != expected.astype(bfloat16), axis=(1, 3)).min() > 0.1


def test_odd_channels_groups_and_planes_in_float16():
    x, w = normal((1, 2 * 95, 23, 21)), normal((2 * 90, 95, 3, 3), seed=1)
    assert error(*fast(x, w, "float16", "plain", groups=2, padding=1)) < 0.004


def test_what_is_not_finite_or_zero_stays_where_it_belongs():
    x, w = X.copy(), W.copy()
    x[0, 1, 3, 3], x[0, 2, 9, 12], x[1] = np.nan, np.inf, 0
    w[20, 5, 1, 1] = np.nan
    found, expected = fast(x, w)
    finite = np.isfinite(expected)
    assert_same(found[~finite].astype("d"), expected[~finite])
    assert error(found[finite], expected[finite]) < 0.01
    assert not found[1, :20].any()


def test_bits_do_not_depend_on_the_threads():
    x = np.concatenate([X[:1], X[1:] + 200])
    w = np.concatenate([W[:48], EDGES[48:]])
    with threads.exactly(1):
        alone, _ = fast(x, w)
    with threads.exactly(32):
        assert_same(fast(x, w)[0], alone)


def test_float32_and_counting_weights_are_not_rounded():
    assert not dn.Convolution(X, W, algorithm="fast", device="cpu").path.endswith("_int16")
    halves = X.astype(bfloat16), np.sign(W).astype(bfloat16)
    assert dn.Convolution(*halves, algorithm="fast", device="cpu").path.endswith(":direct")
