"""Random poolings and their gradients, on the device, against the reference and PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from placement import arrays, assert_same, placed, results, whole_numbers
from tolerances import F32_FUNCTION, F32_NORM

import dnnlpy as dn
from dnnlpy._problems.types import BY_NAME

PAIRS = (
    "f32 s32 f16 bf16 s8 u8 s8:u8 u8:s8 s8:f32 f32:s8 u8:f32 f32:u8 s8:f16 f16:s8 u8:f16 f16:u8 f64"
)


@st.composite
def poolings(draw, torch_can=False):
    rank = draw(st.integers(1, 3))

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    kernel = each(1, 4)
    options = {"kernel": kernel, "stride": each(1, 3), "ceil_mode": draw(st.booleans())}
    if torch_can:
        options["padding"] = tuple(draw(st.integers(0, k // 2)) for k in kernel)
    else:
        options["dilation"] = draw(st.sampled_from([1, each(1, 3)]))
        options["padding"] = tuple(zip(each(-1, 5), each(-1, 5), strict=True))
    spatial = tuple(n + (4 if torch_can else 12) for n in each(0, 24 // rank**2))
    return (draw(st.integers(1, 2)), draw(st.sampled_from([1, 5, 8, 19, 64])), *spatial), options


@pytest.mark.parametrize("indexed", [False, True])
@settings(max_examples=20)
@given(data=st.data())
def test_max(device, indexed, data):
    shape, options = data.draw(poolings())
    x = data.draw(arrays(shape))
    x[x == 4], x[x == -4] = data.draw(st.sampled_from([(4, -4), (np.nan, -np.inf)]))
    expected, indices = dn.max_pool(x, return_indices=True, device="reference", **options)
    if not indexed:
        assert_same(
            dn.max_pool(x, device=device, out=data.draw(results(expected)), **options), expected
        )
        return
    outs = data.draw(results(expected)), data.draw(results(indices))
    dn.max_pool(x, return_indices=True, device=device, out=outs, **options)
    assert_same(outs[0], expected)
    assert_same(outs[1], indices)
    grad_y = data.draw(arrays(expected.shape))
    gradient = dn.max_pool_backward(grad_y, outs[1], shape, device="reference", **options)
    out = data.draw(results(gradient))
    assert_same(
        dn.max_pool_backward(grad_y, outs[1], shape, device=device, out=out, **options), gradient
    )


@settings(max_examples=25)
@given(data=st.data())
def test_average(device, data):
    shape, options = data.draw(poolings())
    options["count_include_pad"] = data.draw(st.booleans())
    x = data.draw(arrays(shape))
    expected = dn.avg_pool(x, device="reference", **options)
    assert_same(
        dn.avg_pool(x, device=device, out=data.draw(results(expected)), **options), expected
    )
    grad_y = data.draw(arrays(expected.shape))
    gradient = dn.avg_pool_backward(grad_y, shape, device="reference", **options)
    out = dn.avg_pool_backward(
        grad_y, shape, device=device, out=data.draw(results(gradient)), **options
    )
    np.testing.assert_allclose(out, gradient, rtol=0, atol=2 * F32_NORM)


@pytest.mark.parametrize("kind", ["max", "avg"])
@settings(max_examples=8)
@given(pooling=poolings(torch_can=True))
def test_agrees_with_torch(device, kind, pooling):
    shape, options = pooling
    assume(len(shape) == 4)
    x, options = whole_numbers(shape), dict(options)
    kernel, leaf = options.pop("kernel"), torch.tensor(x, requires_grad=True)
    y = getattr(torch.nn.functional, f"{kind}_pool2d")(leaf, kernel, **options)
    op = dn.Pooling(x, kind, kernel, device=device, **options)
    assert op.path != "reference"
    np.testing.assert_allclose(op(x), y.detach(), rtol=F32_FUNCTION / 2)
    grad_y = whole_numbers(tuple(y.shape), seed=1)
    y.backward(torch.tensor(grad_y))
    if kind == "max":
        _, indices = dn.max_pool(x, kernel, return_indices=True, device=device, **options)
        gradient = dn.max_pool_backward(grad_y, indices, shape, kernel, device=device, **options)
    else:
        gradient = dn.avg_pool_backward(grad_y, shape, kernel, device=device, **options)
    np.testing.assert_allclose(gradient, leaf.grad, rtol=0, atol=2 * F32_NORM)


@pytest.mark.parametrize("pair", PAIRS.split())
@pytest.mark.parametrize("function", [dn.max_pool, dn.avg_pool])
def test_configurations(device, function, pair):
    src, dst = (BY_NAME[name] for name in (pair.split(":") * 2)[:2])
    most = {"s32": 2**30, "f32": 300, "u8": 255}.get(pair.split(":")[0], 127)
    x = placed(whole_numbers((2, 11, 23), src, most=most), "channels_last")
    options = {"stride": 2, "padding": 4, "dtype": dst}
    assert_same(
        function(x, 4, device=device, **options), function(x, 4, device="reference", **options)
    )
