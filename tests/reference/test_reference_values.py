"""The reference's post-ops, rounding and limits."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tolerances import F64_FUNCTION, F64_ROUNDING

import dnnlpy as dn
from dnnlpy import post

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

REF = {"device": "reference"}
X = np.array([-800, -30, -2.5, -1, -1e-9, 0, 0.5, 1.5, 2.5, 30, 800, np.nan])
OTHER = np.array([1, -30, 2, -4, 0.5, 0, 0.25, 1.5, np.nan, 31, -2, 1])

ELTWISE = {
    "abs": ((), torch.abs),
    "clip": ((-2, 1), lambda x: x.clamp(-2, 1)),
    "clip_v2": ((-2, 1), lambda x: x.clamp(-2, 1)),
    "elu": ((0.5,), lambda x: F.elu(x, 0.5)),
    "exp": ((), torch.exp),
    "gelu_erf": ((), F.gelu),
    "gelu_tanh": ((), lambda x: F.gelu(x, approximate="tanh")),
    "hardsigmoid": ((1 / 6, 0.5), F.hardsigmoid),
    "hardswish": ((1 / 6, 0.5), F.hardswish),
    "linear": ((2, -3), lambda x: 2 * x - 3),
    "log": ((), torch.log),
    "logistic": ((), torch.sigmoid),
    "mish": ((), F.mish),
    "pow": ((2, 1.5), lambda x: 2 * x**1.5),
    "relu": ((0.25,), lambda x: F.leaky_relu(x, 0.25)),
    "round": ((), torch.round),
    "soft_relu": ((-1,), F.logsigmoid),
    "sqrt": ((), torch.sqrt),
    "square": ((), torch.square),
    "swish": ((2,), lambda x: F.silu(2 * x) / 2),
    "tanh": ((), torch.tanh),
}
BINARY = {name: getattr(torch, name) for name in ("add", "sub", "mul", "div")}
BINARY |= {name: getattr(torch, name) for name in ("eq", "ne", "ge", "gt", "le", "lt")}
BINARY |= {"max": torch.maximum, "min": torch.minimum}
BINARY["prelu"] = lambda x, slope: F.prelu(x[None], slope)[0]


def through(values, *post_ops, **options):
    """Values through an epilogue, by way of a product with 1."""
    return dn.matmul(np.ones((1, 1)), np.array([values]), post_ops=post_ops, **options, **REF)[0]


@pytest.mark.parametrize("name", ELTWISE)
def test_eltwise(name):
    parameters, expected = ELTWISE[name]
    actual = through(X, getattr(post, name)(*parameters))
    np.testing.assert_allclose(
        actual, expected(torch.tensor(X)), rtol=F64_FUNCTION, atol=F64_ROUNDING
    )


@pytest.mark.parametrize("name", BINARY)
def test_binary(name):
    expected = BINARY[name](torch.tensor(X), torch.tensor(OTHER)).double()
    np.testing.assert_array_equal(through(X, getattr(post, name)(OTHER)), expected)


def test_relu_of_minus_infinity_is_zero():
    np.testing.assert_array_equal(through([-np.inf, np.nan, 2], post.relu()), [0, np.nan, 2])


def test_select_and_sum_run_in_order():
    select = post.select(np.array([7.0, 8.0]), np.array([0, 1], np.int8))
    out = np.array([[10.0, 20.0]])
    assert through([1.0, 2.0], select, post.sum(0.5, 4), out=out).tolist() == [10, 10]


@pytest.mark.parametrize(("dtype", "digits"), [(ml_dtypes.bfloat16, 8), (np.float16, 11)])
def test_halves_are_rounded_once(dtype, digits):
    step, hair = 2.0 ** (1 - digits), 2.0**-40
    ties = 1 + step * np.array([0.5, 1.5])
    values = np.concatenate([ties, ties + hair, ties - hair, [1e300, 1e-300, np.nan, np.inf]])
    expected = np.array([*(1 + step * np.array([0, 2, 1, 2, 0, 1])), np.inf, 0, np.nan, np.inf])
    for sign in (1, -1):
        actual = through(sign * values, dtype=dtype).astype(np.float64)
        np.testing.assert_array_equal(actual, sign * expected)


def test_integers_round_to_even_and_saturate():
    values = [0.5, 1.5, -2.5, 1e10, -np.inf, np.nan]
    assert through(values, dtype=np.int8).tolist() == [0, 2, -2, 127, -128, 0]
    assert through(values, dtype=np.uint8).tolist() == [0, 2, 0, 255, 0, 0]
    assert through(values, dtype=np.int32).tolist() == [0, 2, -2, 2**31 - 1, -(2**31), 0]


@pytest.mark.parametrize("terms", [60_001, 70_001])
def test_int32_sums_are_exact_and_wrap(terms):
    a, b = np.full((1, terms), 255, np.uint8), np.full((terms, 1), -127, np.int8)
    assert dn.matmul(a, b, **REF).item() == (255 * -127 * terms + 2**31) % 2**32 - 2**31


def test_weights_are_taken_in_the_type_of_the_sum():
    a, b = np.array([[1, -1]], np.float32), np.array([[1 + 2.0**-30], [1]])
    assert dn.matmul(a, b, **REF).item() == 0


def test_windows_with_nan_or_without_elements():
    x = np.array([[[1, np.nan, np.nan, -np.inf, -np.inf, -np.inf]]], np.float32)
    options = {"padding": [(0, 3)], "return_indices": True, **REF}
    y, indices = dn.max_pool(x, 3, **options)
    np.testing.assert_array_equal(y, [[[np.nan, -np.inf, -np.inf]]])
    assert indices.tolist() == [[[1, 3, -1]]]
    assert dn.max_pool(np.ones((1, 1, 3), np.int8), 3, **options)[0].tolist() == [[[1, -128]]]
    means = dn.avg_pool(np.ones((1, 1, 3)), 3, padding=[(0, 3)], count_include_pad=False, **REF)
    assert means.tolist() == [[[1, 0]]]


def test_huge_padding_and_strides_take_no_memory():
    x, w, far = np.array([[[1.0, 2.0, 3.0]]]), np.array([[[1.0, 10.0]]]), 2**38
    assert dn.conv(x, w, stride=far, padding=far, **REF).tolist() == [[[0, 21, 0]]]
    assert dn.avg_pool(x, 2, stride=far, padding=far, **REF).tolist() == [[[0, 1.5, 0]]]
    spread = dn.conv_transpose(x, w, stride=far, padding=far, **REF)
    assert spread.tolist() == [[[2, 20]]]


def test_scratch_memory_is_smaller_than_a_large_result():
    x = np.broadcast_to(np.float32(1), (1, 4, 1024, 2048))
    out = np.empty(x.shape, np.float32)
    tracemalloc.start()
    dn.conv(x, np.ones((4, 4, 1, 3), np.float32), padding="same", out=out, **REF)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes
    assert out[0, 3, -1, -2:].tolist() == [12, 8]
