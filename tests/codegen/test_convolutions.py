"""Random convolutions of every option, on the device, against the reference and PyTorch."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from placement import arrays, assert_same, normal, placed, results, whole_numbers
from tolerances import F32_FUNCTION

import dnnlpy as dn

# Below, at and above a vector and a panel.
CHANNELS = st.sampled_from([1, 3, 7, 8, 9, 16, 17, 24, 33])
TWO_LAYOUTS = ("channels_last", "plain")


class Layer(NamedTuple):
    src: tuple
    weights: tuple
    options: dict


@st.composite
def layers(draw, transposed=False, ranks=(1, 2, 3)):
    groups, inputs, outputs = draw(
        st.tuples(st.sampled_from([1, 1, 2, 3]), CHANNELS, CHANNELS)
        | st.tuples(st.sampled_from([2, 8, 19]), st.just(1), st.sampled_from([1, 1, 2]))
    )
    rank = draw(st.sampled_from(ranks))

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    kernel, stride, dilation = each(1, 4), each(1, 3), each(1, 3)
    padding = tuple(zip(each(-1, 4), each(-1, 4), strict=True))
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    if transposed:
        least = [
            max(-(-(sum(p) + 1 - n) // s) + 1, 1)
            for p, n, s in zip(padding, spans, stride, strict=True)
        ]
        options["output_padding"] = tuple(draw(st.integers(0, s - 1)) for s in stride)
        weights = (groups * inputs, outputs, *kernel)
    else:
        least = [max(n - sum(p), 3) for p, n in zip(padding, spans, strict=True)]
        weights = (groups * outputs, inputs, *kernel)
    spatial = [n + extra for n, extra in zip(least, each(0, 18 // rank), strict=True)]
    return Layer((draw(st.integers(1, 3)), groups * inputs, *spatial), weights, options)


def by_torch(x, w, bias, transposed, padding, output_padding=None, **options):
    rank, pad = x.ndim - 2, torch.nn.functional.pad
    if not transposed:
        x = pad(x, [side for pair in reversed(padding) for side in pair])
        return getattr(torch, f"conv{rank}d")(x, w, bias, **options)
    whole = getattr(torch, f"conv_transpose{rank}d")(x, w, **options)
    sides = [
        (-before, extra - after)
        for (before, after), extra in zip(padding, output_padding, strict=True)
    ]
    grown = pad(whole, [max(side, 0) for pair in reversed(sides) for side in pair])
    cropped = pad(grown, [min(side, 0) for pair in reversed(sides) for side in pair])
    return cropped + bias.reshape(-1, *[1] * rank)


def tensor(array):
    return torch.tensor(np.ascontiguousarray(array, np.float64), requires_grad=True)


@pytest.mark.parametrize("transposed", [False, True])
@settings(max_examples=45)
@given(data=st.data())
def test_forward(device, transposed, data):
    layer = data.draw(layers(transposed))
    x, w = data.draw(arrays(layer.src)), data.draw(arrays(layer.weights))
    channels = w.shape[1] * layer.options["groups"] if transposed else w.shape[0]
    bias = data.draw(arrays((channels,), layouts=("plain",)))
    function = dn.conv_transpose if transposed else dn.conv
    options = layer.options | ({} if transposed else {"algorithm": "direct"})
    expected = function(x, w, bias, device="reference", **options)
    oracle = by_torch(tensor(x), tensor(w), tensor(bias), transposed, **layer.options)
    np.testing.assert_array_equal(expected, oracle.detach())
    out = data.draw(results(expected))
    assert_same(function(x, w, bias, device=device, out=out, **options), expected)
    op = (dn.ConvolutionTranspose if transposed else dn.Convolution)(
        x, w, bias, device=device, **options
    )
    assert op.path != "reference"
    assert "kernel void" in op.source


@settings(max_examples=25)
@given(data=st.data())
def test_filters_on_plain_arrays(device, data):
    rank, groups = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 3]))
    inputs, outputs = data.draw(st.sampled_from([(1, 1), (1, 8), (5, 3)]))
    sizes = st.integers(8, 5000 if rank == 1 else 200 // rank**2)
    x = data.draw(
        arrays((2, groups * inputs, *(data.draw(sizes) for _ in range(rank))), layouts=("plain",))
    )
    w = whole_numbers(
        (groups * outputs, inputs, *(data.draw(st.integers(1, 5)) for _ in range(rank)))
    )
    padding = [[data.draw(st.integers(-1, 11)) for _ in range(2)] for _ in range(rank)]
    options = {"bias": whole_numbers(len(w)), "groups": groups, "padding": padding}
    expected = dn.conv(x, w, device="reference", **options)
    out = data.draw(results(expected, ("plain",)))
    assert_same(dn.conv(x, w, device=device, out=out, **options), expected)


@pytest.mark.parametrize("transposed", [False, True])
@settings(max_examples=16)
@given(data=st.data())
def test_gradients_agree_with_autograd(device, transposed, data):
    layer = data.draw(layers(transposed))
    x, w = (data.draw(arrays(shape, layouts=TWO_LAYOUTS)) for shape in layer[:2])
    channels = w.shape[1] * layer.options["groups"] if transposed else w.shape[0]
    leaves = tensor(x), tensor(w), tensor(np.zeros(channels))
    y = by_torch(*leaves, transposed, **layer.options)
    grad_y = data.draw(arrays(tuple(y.shape), layouts=TWO_LAYOUTS))
    expected = [g.numpy().astype("f") for g in torch.autograd.grad(y, leaves, tensor(grad_y))]
    outs = [data.draw(results(gradient, TWO_LAYOUTS)) for gradient in expected]
    name = "conv_transpose" if transposed else "conv"
    options = layer.options | {"device": device}
    getattr(dn, f"{name}_backward_data")(grad_y, w, x.shape, out=outs[0], **options)
    getattr(dn, f"{name}_backward_weights")(x, grad_y, w.shape, out=tuple(outs[1:]), **options)
    for out, gradient in zip(outs, expected, strict=True):
        assert_same(out, gradient)


@pytest.mark.parametrize(
    ("src", "weights"),
    [
        ((2, 150, 19, 21), (140, 150, 3, 3)),
        ((1, 3, 2000), (5, 3, 601)),
        ((3, 64, 30, 30), (64, 1, 3, 3)),
    ],
)
def test_weight_gradient_over_many_blocks(device, src, weights):
    x, groups = placed(whole_numbers(src), "channels_last"), src[1] // weights[1]
    spatial = (n - k + 1 for n, k in zip(src[2:], weights[2:], strict=True))
    grad_y = placed(whole_numbers((src[0], weights[0], *spatial), seed=1), "channels_last")
    actual, expected = (
        dn.conv_backward_weights(x, grad_y, weights, groups=groups, device=place)
        for place in (device, "reference")
    )
    assert_same(actual[0], expected[0])
    assert_same(actual[1], expected[1])


@pytest.mark.parametrize(
    "types",
    [
        "float16 float16 float32 float16",
        "bfloat16 bfloat16 bfloat16 bfloat16",
        "bfloat16 float32 int8 float32",
        "float32 float64 int32 int8",
        "float32 float16 float16 uint8",
        "float64 float32 float64 float64",
        "float64 float64 uint8 bfloat16",
        "uint8 float32 float32 float32",
        "int8 int8 int32 int32",
        "uint8 int8 float32 float16",
    ],
)
@pytest.mark.parametrize("groups", [1, 11])
def test_mixed_types(device, types, groups):
    src, weights, bias, dst = types.split()
    x = placed(whole_numbers((2, 11, 9, 10), src, most=8), "channels_last")
    w, b = whole_numbers((11, 11 // groups, 3, 3), weights, 1), whole_numbers(11, bias, 2)
    options = {"padding": 1, "groups": groups, "dtype": dst}
    assert_same(
        dn.conv(x, w, b, device=device, **options), dn.conv(x, w, b, device="reference", **options)
    )


@settings(max_examples=20)
@given(data=st.data())
def test_int8_with_zero_points_is_exact(device, data):
    transposed = data.draw(st.booleans())
    layer = data.draw(layers(transposed, ranks=(1, 2)))
    x, w = (
        data.draw(
            arrays(shape, data.draw(st.sampled_from(["uint8", "int8"])), TWO_LAYOUTS, most=127)
        )
        for shape in layer[:2]
    )
    outputs = w.shape[1] * layer.options["groups"] if transposed else w.shape[0]

    def points(count):
        return whole_numbers(count if data.draw(st.booleans()) else (), "int32", count, 128)

    quant = dn.Quant(
        src_zero_point=points(x.shape[1]),
        weight_zero_point=points(outputs),
        dst_zero_point=points(outputs),
    )
    function, options = (
        dn.conv_transpose if transposed else dn.conv,
        layer.options | {"quant": quant},
    )
    expected = function(x, w, device="reference", **options)
    out = data.draw(results(expected, TWO_LAYOUTS))
    assert_same(function(x, w, device=device, out=out, **options), expected)


def test_extreme_bytes_do_not_saturate(device):
    x, w = np.full((1, 512, 3, 3), 255, np.uint8), np.full((17, 512, 3, 3), -128, np.int8)
    for bias in (np.full(17, 3, np.int32), np.full(17, 3, np.float32)):
        assert (dn.conv(x, w, bias, device=device) == 255 * -128 * 512 * 9 + 3).all()


def test_requantisation_rounds_half_to_even_and_saturates(device):
    x = np.array([1, 3, 5, -1, -3, 127, -128], np.int8).reshape(1, 1, 7)
    quant = dn.Quant(src_scale=0.5, weight_scale=[1, 4], dst_scale=[1, 0.5], dst_zero_point=2)
    y = dn.conv(x, np.ones((2, 1, 1), np.int8), quant=quant, dtype="int8", device=device)
    assert y[0].tolist() == [[2, 4, 4, 2, 0, 66, -62], [6, 14, 22, -2, -10, 127, -128]]


@pytest.mark.parametrize("groups", [1, 2])
def test_a_kernel_as_large_as_the_image(device, groups):
    x, w = whole_numbers((2, 4, 200, 90)), whole_numbers((6, 4 // groups, 101, 92), seed=1)
    options = {"stride": (3, 2), "dilation": (2, 1), "padding": ((5, -1), (3, 4)), "groups": groups}
    oracle = by_torch(tensor(x), tensor(w), None, False, **options).detach()
    for place in (device, "reference"):
        np.testing.assert_array_equal(dn.conv(x, w, device=place, **options), oracle)


@pytest.mark.parametrize(
    ("kernel", "dtype", "options"),
    [
        ((3, 3), "float32", {}),
        ((3, 3), "float32", {"padding_mode": "reflect"}),
        ((3, 3), "int8", {}),
        ((2, 5), "float32", {"post_ops": [dn.post.hardswish(), dn.post.gelu_erf()]}),
    ],
)
@pytest.mark.parametrize(("width", "dilation"), [(33, 4), (5, 7), (201, 2), (65, 18)])
def test_dilated_depthwise_layers(device, kernel, dtype, options, width, dilation):
    x = placed(whole_numbers((2, 40, 9, width)).astype(dtype), "channels_last")
    w = whole_numbers((40, 1, *kernel), seed=1).astype(dtype)
    options = options | {"groups": 40, "dilation": (2, dilation), "padding": (2, 2 * dilation)}
    expected = dn.conv(x, w, device="reference", **options)
    np.testing.assert_allclose(
        dn.conv(x, w, device=device, **options), expected, F32_FUNCTION, F32_FUNCTION
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_huge_steps_need_no_huge_memory(device, transposed):
    x, w = whole_numbers((1, 3, 1 if transposed else 9, 9)), whole_numbers((3, 3, 2, 2), seed=1)
    function = dn.conv_transpose if transposed else dn.conv
    options = {"stride": (10**15, 2), "dilation": (10**9, 3)}
    options["padding"] = ((0, 10**9 - 1) if transposed else (10**9, 0), (1, 1))
    assert_same(
        function(x, w, device=device, **options), function(x, w, device="reference", **options)
    )


@pytest.mark.parametrize(("groups", "channels"), [(1, 40), (40, 40)])
def test_an_infinite_weight_over_padding_is_nan(device, groups, channels):
    x, w = normal((1, channels, 6, 6)), normal((channels, channels // groups, 3, 3))
    w[:, :, 0, 0] = np.inf
    options = {"padding": 1, "groups": groups}
    actual, expected = (dn.conv(x, w, device=place, **options) for place in (device, "reference"))
    assert_same(np.isnan(actual), np.isnan(expected))
