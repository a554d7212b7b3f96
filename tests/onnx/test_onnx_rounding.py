"""An operator rounds only its result: no partial result, operand or attribute is narrowed first."""

import ml_dtypes
import numpy as np
import pytest
from onnx_models import assert_node, floats, ints, noise, run_node
from tolerances import F32_FUNCTION, F32_SUM

HALVES = [np.float16, ml_dtypes.bfloat16]
SHAPE = (2, 4, 3, 16)
X = 3 * noise(*SHAPE)
OTHER = noise(4, *SHAPE)
UNARY = [
    "Celu",
    "Elu",
    "Gelu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "LogSoftmax",
    "LpNormalization",
    "Mish",
    "Selu",
    "Softmax",
    "MeanVarianceNormalization",
    "ReduceL1",
    "ReduceL2",
    "ReduceLogSumExp",
    "ReduceMean",
    "ReduceSum",
    "ReduceSumSquare",
    "GlobalAveragePool",
    "Softplus",
    "Softsign",
    "Swish",
]
OF_SEVERAL_STEPS = [
    *((op, X, (), {}) for op in UNARY),
    ("Sum", X, OTHER, {}),
    ("Mean", X, OTHER, {}),
    ("Shrink", X, (), {"bias": 0.7, "lambd": 0.7}),
    ("ThresholdedRelu", floats(0.7, 0.3), (), {"alpha": 0.7}),
    ("ThresholdedRelu", floats(0.7, 0.3), (), {"alpha": 0.3}),
    ("LRN", X, (), {"size": 3, "alpha": 0.3}),
    ("CumSum", X, (np.int64(3),), {}),
    ("BatchNormalization", X, (*noise(3, 4), noise(4) ** 2), {}),
    ("InstanceNormalization", X, noise(2, 4), {}),
    ("LayerNormalization", X, noise(2, 16), {}),
    ("RMSNormalization", X, (noise(16),), {}),
    ("Gemm", noise(9, 16), (noise(16, 20), 4 * noise(20)), {}),
    ("Gemm", 200 * noise(9, 16), (200 * noise(16, 20),), {"alpha": 0.003}),
    ("Einsum", X, (OTHER[0], noise(16)), {"equation": "abcd,abcd,d->ad"}),
    ("Einsum", X, (noise(16, 5),), {"equation": "abcd,de->ae"}),
    ("Attention", X, OTHER[:2], {}),
    ("RotaryEmbedding", X, noise(2, 2, 3, 8), {}),
    ("SoftmaxCrossEntropyLoss", noise(40, 5), (np.arange(40) % 5, noise(5) ** 2), {}),
    ("NegativeLogLikelihoodLoss", noise(40, 5), (np.arange(40) % 5, noise(5) ** 2), {}),
]


def _assert_rounded_once(op, x, constants, options, dtype, device):
    halves = [each.astype(dtype) if each.dtype.kind == "f" else each for each in (x, *constants)]
    wide = [each.astype(np.float64) if each.dtype == dtype else each for each in halves]
    expected = run_node(op, *wide, opset=24, **options)
    result = run_node(op, *halves, opset=24, device=device, **options)
    assert result.dtype == dtype
    half_a_unit = 0.501 * float(ml_dtypes.finfo(dtype).eps)
    of_float32 = F32_FUNCTION * abs(expected).max()
    np.testing.assert_allclose(result.astype(np.float64), expected, half_a_unit, of_float32)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("case", OF_SEVERAL_STEPS, ids=lambda case: case[0])
def test_halves_are_rounded_once(case, dtype):
    _assert_rounded_once(*case, dtype, "reference")


@pytest.mark.parametrize(
    "case",
    [case for case in OF_SEVERAL_STEPS if case[0] in ("Sum", "Gemm", "Attention")],
    ids=lambda case: case[0],
)
def test_the_passes_add_no_rounding(case, device):
    _assert_rounded_once(*case, np.float16, device)


def test_halves_are_quantised_as_in_onnx_runtime():
    x = noise(4000, dtype=np.float16)
    assert_node("QuantizeLinear", x, np.float16(0.013), np.int8(0), opset=21)


@pytest.mark.parametrize(("dtype", "power"), [("f4", 120), ("f4", 41), ("f8", 1000)])
def test_norms_of_numbers_whose_squares_do_not_fit(dtype, power, device):
    scales = np.exp2([[power], [0], [-power]]).astype(dtype)
    x = np.array([5, -12], dtype) * scales
    np.testing.assert_array_equal(run_node("ReduceL2", x, ints(1), device=device), 13 * scales)
    result = run_node("LpNormalization", x, device=device)
    np.testing.assert_allclose(result, [[5 / 13, -12 / 13]] * 3, F32_FUNCTION)
    result = run_node("MeanVarianceNormalization", x[:2], axes=[1])
    np.testing.assert_allclose(result, [[1, -1]] * 2, F32_FUNCTION)


def test_the_logarithm_of_a_sum_that_does_not_fit():
    np.testing.assert_allclose(
        run_node("ReduceLogSum", floats(3e38, 3e38)), np.log(6e38), F32_FUNCTION
    )


def test_a_small_variance_beside_a_large_mean():
    x = noise(50) + np.float32(1e4)
    expected = (x - x.mean(dtype="f8")) / x.std(dtype="f8")
    result = run_node("MeanVarianceNormalization", x, axes=[0])
    np.testing.assert_allclose(result, expected, atol=F32_SUM)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32])
def test_narrow_integer_sums_wrap_around(dtype):
    x = noise(3, 40, dtype=dtype)
    expected = x.sum(1, dtype)
    np.testing.assert_array_equal(run_node("Einsum", x, equation="ab->a"), expected, strict=True)
    np.testing.assert_array_equal(run_node("ReduceSum", x, ints(1), keepdims=0), expected)
    result = run_node("Einsum", x, x[:, 0], equation="ab,a->a")
    np.testing.assert_array_equal(result, expected * x[:, 0], strict=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_power_keeps_the_parity_of_its_exponent(dtype, device):
    exponents = ints(3, 2049, 2**24, 2**24 + 1, -(2**24) - 1, 2**53 + 1, 2**63 - 1, -(2**63))
    x = np.array([[-1], [1]], dtype)
    expected = np.where(exponents % 2, x, 1)
    np.testing.assert_array_equal(run_node("Pow", x, exponents, device=device), expected)
    assert run_node("Pow", x, np.float64(2**24 + 1)).tolist() == x.tolist()
    assert run_node("Pow", 2 * x, ints(2**24 + 1)).tolist() == [[-np.inf], [np.inf]]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64])
def test_shrink_of_integers(dtype):
    x = np.arange(0 if dtype == np.uint8 else -6, 7, dtype=dtype)
    for bias in (1.5, 2.0):
        assert_node("Shrink", x, lambd=2.5, bias=bias)
    assert run_node("Shrink", ints(2**60 + 3), bias=2.0).tolist() == [2**60 + 1]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_default_bounds_of_clip_are_finite(dtype, device):
    x = np.array([-np.inf, 1, np.inf], dtype)
    assert_node("Clip", x, device=device)
    assert_node("Clip", x, dtype(0))
    assert_node("Clip", x, None, dtype(0))
    largest = np.inf if dtype == np.float16 else float(np.finfo(np.float32).max)
    assert run_node("Clip", x, opset=10, min=0.0, device=device).tolist() == [0, 1, largest]


@pytest.mark.parametrize("op", ["Celu", "Shrink", "ThresholdedRelu", "Selu", "Mean", "ReduceL2"])
def test_a_scalar_stays_a_scalar(op):
    assert_node(op, np.array(-1.5, np.float32))
