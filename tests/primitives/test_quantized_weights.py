"""`quantize_weights`, and the products that take its result."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from tolerances import BF16_ROUNDING, F32_SUM

import dnnlpy as dn
from dnnlpy import post


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_product(found, a, weights, rounds=False):
    """Rounding moves an element of `a` by at most 1/254 of the largest in its row."""
    a, b = a.astype(np.float64), weights.dequantize().astype(np.float64)
    bound = F32_SUM * (np.abs(a) @ np.abs(b))
    if rounds:
        bound += np.abs(a).max(-1, keepdims=True) / 254 * np.abs(b).sum(0)
    assert found.shape == bound.shape
    assert np.all(np.abs(found - a @ b) <= bound)


def whole_numbers(*shape):
    """Rounding to bytes leaves them as they are, since every 8 of them include 127."""
    a = np.random.default_rng(shape).integers(-127, 128, shape).astype(np.float32)
    a[..., ::8] = 127
    return a


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("block", [1, 7, 32, 1000])
def test_each_weight_is_within_half_a_step(bits, symmetric, block):
    b = noise(70, 33) * np.geomspace(1e-3, 1e3, 33, dtype=np.float32)
    b[:, 1], b[5] = 0, 0
    found = dn.quantize_weights(b, bits=bits, block=block, symmetric=symmetric).dequantize()
    assert (found.shape, found.dtype) == (b.shape, np.float32)
    for first in range(0, 70, block):
        part = slice(first, first + block)
        assert np.all(np.abs(found - b)[part] <= np.abs(b[part]).max(0) / (2**bits - 2) * 1.001)
    assert not found[5].any()


def test_weights_stay_small():
    b = noise(256, 64)
    assert dn.quantize_weights(b).nbytes == b.size * 5 // 8
    assert dn.quantize_weights(b, bits=8, block=128).nbytes == b.size + b.size // 32


@pytest.mark.parametrize(
    ("b", "options", "message"),
    [
        (noise(4, 4), {"bits": 3}, "bits must be 4 or 8"),
        (noise(4, 4), {"block": 0}, "block must be at least 1"),
        (noise(4), {}, "must be a matrix"),
        (np.float32([[1, np.nan]]), {}, "NaN"),
        (np.float64([[1e300]]), {}, "too large"),
    ],
)
def test_bad_weights_are_refused(b, options, message):
    with pytest.raises(ValueError, match=message):
        dn.quantize_weights(b, **options)


def test_bad_products_are_refused():
    weights = dn.quantize_weights(noise(8, 4))
    with pytest.raises(ValueError, match="must match b's 8 rows"):
        dn.matmul(noise(2, 9), weights, device="reference")
    with pytest.raises(TypeError, match="a has type int8"):
        dn.matmul(np.zeros((2, 8), np.int8), weights, device="reference")
    with pytest.raises(ValueError, match="only be the b of a matmul"):
        dn.matmul(weights, noise(4, 2), device="reference")


@pytest.mark.parametrize(("m", "k", "n"), [(0, 8, 4), (2, 0, 4), (2, 8, 0)])
def test_empty_products(device, m, k, n):
    found = dn.matmul(noise(m, k), dn.quantize_weights(noise(k, n)), device=device)
    np.testing.assert_array_equal(found, np.zeros((m, n), np.float32), strict=True)


@pytest.mark.parametrize(
    ("k", "n", "bits", "block", "symmetric", "algorithm"),
    [
        (96, 64, 4, 32, True, "fast"),
        (100, 45, 8, 64, False, "fast"),
        (100, 45, 4, 20, False, "direct"),
    ],
)
def test_a_row_gives_the_same_bits_alone_and_among_others(
    device, k, n, bits, block, symmetric, algorithm
):
    weights = dn.quantize_weights(noise(k, n), bits=bits, block=block, symmetric=symmetric)
    options = {"algorithm": algorithm, "device": device}
    a = noise(53, k)
    found = dn.matmul(a, weights, **options)
    assert_product(found, a, weights, rounds=algorithm == "fast")
    np.testing.assert_array_equal(dn.matmul(a[52], weights, **options), found[52])
    np.testing.assert_array_equal(dn.matmul(a[5::20], weights, **options), found[5::20])
    a = whole_numbers(7, k)
    assert_product(dn.matmul(a, weights, **options), a, weights)


def test_the_largest_products_do_not_overflow_and_a_nan_stays_in_its_row(device):
    b = np.ones((96, 64), np.float32)
    b[:, ::2], b[0] = -1, -1 - 1 / 7
    weights, a = dn.quantize_weights(b), np.full((5, 96), 127, np.float32)
    a[1], a[2], a[4, 40] = -127, 0, np.nan
    found = dn.matmul(a, weights, algorithm="fast", device=device)
    assert_product(found[:4], a[:4], weights)
    assert np.isnan(found[4]).all()


def test_any_layout_of_halves_with_post_ops(device):
    weights, bias, other = dn.quantize_weights(noise(40, 9), block=16), noise(9), noise(3, 1, 9)
    a = noise(40, 4, 3).astype(ml_dtypes.bfloat16).T
    steps = [post.add(other), post.relu()]
    expected = np.maximum(a.astype(np.float32) @ weights.dequantize() + bias + other, 0)
    for where in (device, "reference"):
        found = dn.matmul(a, weights, bias, post_ops=steps, device=where)
        assert found.dtype == a.dtype
        np.testing.assert_allclose(found.astype(np.float32), expected, BF16_ROUNDING, F32_SUM)


def test_an_object_pickles_small_and_takes_new_weights(device):
    a, weights = noise(5, 96), dn.quantize_weights(noise(96, 64))
    layer = dn.Matmul(a, weights, algorithm="fast", device=device)
    pickled = pickle.dumps(layer)
    assert len(pickled) < weights.nbytes + 1000
    np.testing.assert_array_equal(pickle.loads(pickled)(a), layer(a))
    other = dn.quantize_weights(-2 * noise(96, 64))
    layer.set_weights(other)
    assert_product(layer(a), a, other, rounds=True)
    assert_product(pickle.loads(pickle.dumps(layer))(a), a, other, rounds=True)
    with pytest.raises(ValueError, match="it must be like"):
        layer.set_weights(noise(96, 64))


def test_a_traced_product_is_one_kernel_with_its_post_ops(device):
    weights = dn.quantize_weights(noise(64, 64))
    model = dn.compile(lambda x: x @ weights + x, device=device)
    x = noise(2, 5, 64)
    np.testing.assert_allclose(model(x), x @ weights.dequantize() + x, F32_SUM, F32_SUM)
    assert len(model.profile(x)) == 1


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_model_streams_halves_for_one_row(device, dtype):
    b, x = noise(301, 230).astype(dtype), noise(1, 301).astype(dtype)
    b[7, 3] = np.inf
    model = dn.compile(lambda a: dn.matmul(a, b, dtype="float32"), device=device)
    np.testing.assert_allclose(model(x), x.astype(float) @ b.astype(float), F32_SUM, F32_SUM)
    (row,) = model.profile(x)
    assert row.path.endswith("quantized_matmul") == row.path.startswith("cpu")


@pytest.mark.parametrize(
    "variables",
    [{"DNNLPY_ARCH": "unknown"}, {"DNNLPY_CPU_ISA": "avx512_bf16"}, {"DNNLPY_CPU_ISA": "amx"}],
    ids=str,
)
def test_other_targets(python, variables):
    script = """
        import numpy as np
        import dnnlpy as dn

        rng = np.random.default_rng(0)
        weights = dn.quantize_weights(rng.standard_normal((100, 45)), symmetric=False)
        a = rng.integers(-127, 128, (37, 100)).astype(np.float32)
        a[:, ::8] = 127
        found = dn.matmul(a, weights, algorithm="fast", device="cpu")
        np.testing.assert_allclose(found, a @ weights.dequantize(), atol=1e-2)
    """
    python(script, **variables)
