"""The reference against PyTorch in float64, on seeded random problems."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tolerances import F64_SUM

import dnnlpy as dn
from dnnlpy._reference import gemm, windows

REF = {"device": "reference"}


@pytest.fixture(params=[False, True], ids=["whole", "blocked"], autouse=True)
def block_size(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(windows, "BLOCK_ELEMENTS", 60)
        monkeypatch.setattr(gemm, "_PANEL", 3)


def pick(rng, low, high, count):
    return tuple(rng.integers(low, high + 1, count).tolist())


def leaf(rng, shape):
    return torch.tensor(rng.standard_normal(shape), requires_grad=True)


def data(*tensors):
    return [tensor.detach().numpy() for tensor in tensors]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected.detach().numpy(), rtol=F64_SUM, atol=F64_SUM)


def torch_pads(padding):
    return [amount for pair in reversed(padding) for amount in pair]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("seed", range(18))
def test_convolution_and_its_gradients(seed, transposed):
    rng = np.random.default_rng(seed)
    rank = seed % 3 + 1
    batch, groups, inner, outer = pick(rng, 1, 3, 4)
    kernel = pick(rng, 1, 3, rank)
    options = {"stride": pick(rng, 1, 3, rank), "dilation": pick(rng, 1, 2, rank), "groups": groups}
    padding = [pick(rng, -1, 2 if transposed else 4, 2) for _ in range(rank)]
    x = leaf(rng, (batch, groups * inner, *pick(rng, 5 if transposed else 7, 8, rank)))
    bias = leaf(rng, groups * outer)
    if transposed:
        name, w = "conv_transpose", leaf(rng, (groups * inner, outer, *kernel))
        full = getattr(F, f"conv_transpose{rank}d")(x, w, **options)
        y = F.pad(full, [-amount for amount in torch_pads(padding)]) + bias.view(-1, *[1] * rank)
    else:
        name, w = "conv", leaf(rng, (groups * outer, inner, *kernel))
        y = getattr(F, f"conv{rank}d")(F.pad(x, torch_pads(padding)), w, bias, **options)
    grad = leaf(rng, y.shape)
    y.backward(grad)

    options |= {"padding": padding, **REF}
    assert_close(getattr(dn, name)(*data(x, w, bias), **options), y)
    grad_x = getattr(dn, f"{name}_backward_data")(*data(grad, w), tuple(x.shape), **options)
    assert_close(grad_x, x.grad)
    found = getattr(dn, f"{name}_backward_weights")(*data(x, grad), tuple(w.shape), **options)
    assert_close(found[0], w.grad)
    assert_close(found[1], bias.grad)


def pooling(seed):
    rng = np.random.default_rng(seed)
    rank = seed % 3 + 1
    kernel = pick(rng, 1, 4, rank)
    padding = tuple(int(rng.integers(size // 2 + 1)) for size in kernel)
    options = {"stride": pick(rng, 1, 3, rank), "padding": padding, "ceil_mode": bool(seed % 2)}
    shape = (*pick(rng, 1, 3, 2), *pick(rng, 7, 9, rank))
    # Few distinct values, so that maxima tie.
    x = torch.tensor(rng.integers(0, 4, shape).astype(np.float64), requires_grad=True)
    return rng, rank, x, kernel, options


@pytest.mark.parametrize("seed", range(18))
def test_max_pool_and_its_gradient(seed):
    rng, rank, x, kernel, options = pooling(seed)
    options["dilation"] = pick(rng, 1, 2, rank)
    y, indices = getattr(F, f"max_pool{rank}d")(x, kernel, return_indices=True, **options)
    grad = leaf(rng, y.shape)
    y.backward(grad)

    found, where = dn.max_pool(*data(x), kernel, return_indices=True, **options, **REF)
    assert_close(found, y)
    np.testing.assert_array_equal(where, indices.numpy())
    grad_x = dn.max_pool_backward(*data(grad), where, tuple(x.shape), kernel, **options, **REF)
    assert_close(grad_x, x.grad)


@pytest.mark.parametrize("count_include_pad", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_avg_pool_and_its_gradient(seed, count_include_pad):
    rng, rank, x, kernel, options = pooling(seed)
    options["count_include_pad"] = count_include_pad
    y = getattr(F, f"avg_pool{rank}d")(x, kernel, **options)
    grad = leaf(rng, y.shape)
    y.backward(grad)

    assert_close(dn.avg_pool(*data(x), kernel, **options, **REF), y)
    grad_x = dn.avg_pool_backward(*data(grad), tuple(x.shape), kernel, **options, **REF)
    assert_close(grad_x, x.grad)


def test_dilated_average_with_uneven_padding():
    x = leaf(np.random.default_rng(0), (2, 1, 11))
    ones = torch.ones(1, 1, 3, dtype=torch.float64)
    sums, counts = (
        F.conv1d(F.pad(values, (3, -1)), ones, stride=2, dilation=2)
        for values in (x, torch.ones_like(x))
    )
    options = {"stride": 2, "padding": [(3, -1)], "dilation": 2, **REF}
    assert_close(dn.avg_pool(*data(x), 3, **options), sums / 3)
    assert_close(dn.avg_pool(*data(x), 3, count_include_pad=False, **options), sums / counts)


@pytest.mark.parametrize(
    "shapes", [((7, 5), (5, 8)), ((2, 1, 4, 7), (3, 7, 5)), ((7,), (2, 7, 4)), ((4, 0), (0, 5))]
)
def test_matmul(shapes):
    a, b = (leaf(np.random.default_rng(0), shape) for shape in shapes)
    assert_close(dn.matmul(*data(a, b), **REF), a @ b)


def test_brgemm_with_offsets_alpha_and_beta():
    rng = np.random.default_rng(0)
    a, b, old, bias = (leaf(rng, shape) for shape in ((3, 5, 7), (2, 7, 4), (5, 4), 4))
    picks = {"a_offsets": [2, 0, 2, 1], "b_offsets": [0, 1, 1, 0]}
    expected = torch.addbmm(old, a[picks["a_offsets"]], b[picks["b_offsets"]], alpha=2, beta=0.5)
    out = old.detach().numpy().copy()
    dn.brgemm(*data(a, b, bias), alpha=2, beta=0.5, out=out, **picks, **REF)
    assert_close(out, expected + bias)


def test_zero_points_leave_padding_at_real_zero():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 256, (2, 4, 6, 5), np.uint8)
    w = rng.integers(-128, 128, (6, 2, 3, 3), np.int8)
    x_zero, w_zero = rng.integers(0, 256, 4), rng.integers(-9, 9, 6)
    real = (x - x_zero[:, None, None], w - w_zero[:, None, None, None])
    expected = F.conv2d(*(torch.tensor(v, dtype=torch.float64) for v in real), padding=2, groups=2)
    quant = dn.Quant(src_zero_point=x_zero, weight_zero_point=w_zero)
    actual = dn.conv(x, w, padding=2, groups=2, quant=quant, **REF)
    assert actual.dtype == np.int32
    np.testing.assert_array_equal(actual, expected.numpy())


def test_infinite_weight_on_padding_gives_nan():
    x, w = torch.ones(1, 1, 4).double(), torch.tensor([[[np.inf, 1, 1]], [[1, 1, 1]]]).double()
    assert_close(dn.conv(*data(x, w), padding=1, **REF), F.conv1d(F.pad(x, (1, 1)), w))
