"""Products of bytes with signed weights, which a CPU with VNNI multiplies four at a time."""

import dataclasses
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from placement import arrays, assert_same, placed, results, whole_numbers
from test_convolutions import TWO_LAYOUTS, layers

import dnnlpy as dn
from dnnlpy._runtime import machine

# On both sides of each end of each byte type's range.
ZERO_POINTS = st.sampled_from([0, 0, 3, 127, 128, 255, 256, -1, -128, -129])


@st.composite
def sources(draw, shape):
    dtype = draw(st.sampled_from(["uint8", "int8"]))
    values = whole_numbers(shape, "uint8", draw(st.integers(0, 9)), most=255).view(dtype)
    return placed(values, draw(st.sampled_from(TWO_LAYOUTS)), draw(st.booleans()))


@settings(max_examples=40)
@given(data=st.data())
def test_convolutions(device, data):
    transposed = data.draw(st.booleans())
    layer = data.draw(layers(transposed, ranks=(1, 2)))
    x, w = data.draw(sources(layer.src)), data.draw(arrays(layer.weights, "int8", most=127))
    function = dn.conv_transpose if transposed else dn.conv
    options = layer.options | {"quant": dn.Quant(src_zero_point=data.draw(ZERO_POINTS))}
    expected = function(x, w, device="reference", **options)
    out = data.draw(results(expected, TWO_LAYOUTS))
    assert_same(function(x, w, device=device, out=out, **options), expected)


@settings(max_examples=20)
@given(data=st.data())
def test_products(device, data):
    m, n = data.draw(st.sampled_from([(1, 16), (13, 67), (20, 200)]))
    k = data.draw(st.sampled_from([0, 3, 20, 64, 2051]))
    a, b = data.draw(sources((2, m, k))), data.draw(arrays((2, k, n), "int8", TWO_LAYOUTS, 127))
    zero = data.draw(ZERO_POINTS)
    expected = ((a.astype("i8") - zero) @ b).sum(0).astype("i4")
    options = {"quant": dn.Quant(src_zero_point=zero), "device": device}
    assert_same(dn.brgemm(a, b, **options), expected)
    assert_same(dn.Brgemm(a, b, **options)(a), expected)


@pytest.mark.parametrize(
    ("dtype", "zero", "kernel", "stride", "mode"),
    [
        ("uint8", 255, (3, 3), 1, "zeros"),
        ("int8", -7, (7, 2), 2, "reflect"),
        ("uint8", 0, (1, 3), 2, "zeros"),
    ],
)
def test_a_depthwise_layer_takes_four_columns_in_a_word(device, dtype, zero, kernel, stride, mode):
    w = whole_numbers((96, 1, *kernel), "int8", most=127)
    options = {"stride": stride, "padding": 2, "padding_mode": mode, "groups": 96}
    options["quant"] = dn.Quant(src_zero_point=zero)
    for size in ((3, 3), (11, 30)):
        x = placed(whole_numbers((2, 96, *size), "uint8", most=255).view(dtype), "channels_last")
        assert_same(
            dn.conv(x, w, device=device, **options), dn.conv(x, w, device="reference", **options)
        )


@pytest.mark.parametrize("channels", [6, 8])
def test_a_pointwise_layer_reads_no_byte_past_its_source(device, channels):
    x = placed(whole_numbers((1, channels, 5), "uint8", most=255), "channels_last")
    w = whole_numbers((16, channels, 1), "int8", most=127)
    options = {"quant": dn.Quant(src_zero_point=9)}
    assert_same(
        dn.conv(x, w, device=device, **options), dn.conv(x, w, device="reference", **options)
    )


@pytest.mark.parametrize("vector_bytes", [32, None])
def test_a_cpu_with_vnni_uses_it(monkeypatch, vector_bytes):
    own = dn.asarray(np.ones(1), device="cpu").device.target
    target = dataclasses.replace(own, vector_bytes=vector_bytes or own.vector_bytes)
    monkeypatch.setattr(dn.Device, "target", property(lambda device: target))
    x, w = np.full((1, 64, 3), -128, np.int8), np.full((16, 64, 1), -128, np.int8)
    op = dn.Convolution(x, w, device="cpu")
    assert (op(x) == 128 * 128 * 64).all()
    uses_it = re.search("= dn_(vnni|vex)_dot", op.source) is not None
    assert (" dp4a " in str(op.key)) == uses_it == ("vnni" in machine.cpu_features())


def test_a_compiler_held_to_avx2_gets_short_vectors_and_no_vnni_of_avx512(python):
    script = """
        import numpy as np, dnnlpy as dn
        x = np.ones((1, 64, 3), np.uint8)
        op = dn.Convolution(x, np.ones((16, 64, 1), np.int8), device="cpu")
        print(op.key, op(x).max())
    """
    done = python(script, CL_CONFIG_CPU_TARGET_ARCH="core-avx2", DNNLPY_CPU_ISA=None)
    hardware, instruction, *_, largest = done.stdout.split()
    expected = "dp4a" if "avx_vnni" in machine.cpu_features().split() else "mad"
    assert (hardware, instruction, largest) == ("cpu:avx2", expected, "64")


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_floats_become_bytes_by_rounding_to_even_and_saturating(device, dtype):
    ties = np.arange(-130, 258) + 0.5
    x = np.array([*ties, np.nan, np.inf, -np.inf, 1e30, -1e30, -0.0, 0.49999997], np.float32)
    limits = np.iinfo(dtype)
    expected = np.clip(np.rint(np.nan_to_num(x)), limits.min, limits.max).astype(dtype)
    y = dn.matmul(np.ones((1, 1), np.float32), x[None], dtype=dtype, device=device)
    assert_same(y[0], expected)
