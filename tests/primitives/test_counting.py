"""Weights of -1, 0 and 1 count exactly, and Winograd keeps its bound on all others."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from tolerances import F32_MODEL

import dnnlpy as dn
from dnnlpy._primitives.counting import only_counts

RANDOM = np.random.default_rng(0)
MASK = np.ones((1, 64, 48, 48), "float32")
MASK[..., 9:30, 14:39] = 0
SIGNS = RANDOM.integers(-1, 2, (64, 64, 3, 3)).astype("float32")


def exact(x, w):
    return dn.conv(x, w, padding=1, device="reference")


@pytest.mark.parametrize("dtype", ["float32", "float16", ml_dtypes.bfloat16, "int8", "uint8"])
def test_one_other_weight_anywhere_ends_the_counting(dtype):
    w = (abs(SIGNS) if dtype == "uint8" else SIGNS).astype(dtype)
    assert only_counts(w)
    for place in (0, -1):
        other = w.copy()
        other.flat[place] = 255 if dtype == "uint8" else 2
        assert not only_counts(other)


def test_an_object_follows_its_weights_there_and_back():
    op = dn.Convolution(MASK, SIGNS / 2, padding=1, device="cpu")
    fast = op.path, op(MASK).tobytes()
    assert "winograd" in op.path
    for w in (np.ones_like(SIGNS), SIGNS):
        op.set_weights(w)
        for counting in (op, dn.Convolution(MASK, w, padding=1, device="cpu")):
            np.testing.assert_array_equal(counting(MASK), exact(MASK, w))
    clone, builds = pickle.loads(pickle.dumps(op)), dn.cache_info().builds
    for each in (op, clone):
        each.set_weights(SIGNS / 2)
        assert (each.path, each(MASK).tobytes()) == fast
    assert dn.cache_info().builds == builds


def test_winograd_is_taken_when_it_is_asked_for():
    op = dn.Convolution(MASK, SIGNS, padding=1, algorithm="winograd", device="cpu")
    assert "winograd" in op.path


@pytest.mark.parametrize("offset", [0, 1e3, -1e6])
@pytest.mark.parametrize("weights", ["normal", "positive", "sum to 0", "one tap"])
def test_winograds_bound_holds_on_data_with_an_offset(offset, weights):
    x = (RANDOM.standard_normal(MASK.shape) + offset).astype("float32")
    w = RANDOM.standard_normal(SIGNS.shape).astype("float32")
    if weights == "positive":
        w = abs(w)
    elif weights == "sum to 0":  # the result is then far smaller than the data
        w -= w.mean((2, 3), keepdims=True)
    elif weights == "one tap":
        w *= np.eye(64, 64 * 9).reshape(w.shape)
    op = dn.Convolution(x, w, padding=1, device="cpu")
    assert "winograd" in op.path
    error = abs(op(x) - exact(x.astype("float64"), w)).max((0, 2, 3))
    assert (error <= F32_MODEL * abs(x).max() * abs(w).sum((1, 2, 3))).all()
