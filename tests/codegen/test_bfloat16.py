"""Products of bfloat16 in pairs. Naming the set has every machine run them, if need be emulated."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from placement import arrays, assert_same, normal, placed, results, whole_numbers
from test_attention import operands
from test_convolutions import TWO_LAYOUTS, layers
from tolerances import BF16_ROUNDING, F32_SUM

import dnnlpy as dn


@pytest.fixture(autouse=True)
def _pairs(monkeypatch):
    monkeypatch.setenv("DNNLPY_CPU_ISA", "avx512_bf16")


@settings(max_examples=16)
@given(data=st.data())
def test_convolutions(data):
    transposed = data.draw(st.booleans())
    layer = data.draw(layers(transposed, ranks=(2,)))
    x = data.draw(arrays(layer.src, bfloat16, TWO_LAYOUTS))
    w = data.draw(arrays(layer.weights, bfloat16, TWO_LAYOUTS))
    function = dn.conv_transpose if transposed else dn.conv
    options = layer.options | ({} if transposed else {"algorithm": "direct"})
    expected = function(x, w, device="reference", **options)
    out = data.draw(results(expected, TWO_LAYOUTS))
    assert_same(function(x, w, device="cpu", out=out, **options), expected)


@settings(max_examples=20)
@given(data=st.data())
def test_images_of_three_channels(data):
    width = data.draw(st.sampled_from([7, 16, 21, 50]))
    x = data.draw(arrays((2, 3, 8, width), bfloat16, TWO_LAYOUTS))
    w = whole_numbers((16, 3, 3, 5), bfloat16)
    options = {"stride": data.draw(st.integers(1, 2)), "padding": data.draw(st.integers(-1, 5))}
    expected = dn.conv(x, w, device="reference", **options)
    assert_same(dn.conv(x, w, device="cpu", **options), expected)


@pytest.mark.parametrize("channels", [3, 8, 37])
def test_bits_depend_on_no_layout_batch_or_neighbour(channels):
    """An odd channel's pair must not take in the next pixel, whose NaN would then spread."""
    x = normal((3, channels, 9, 20), bfloat16)
    x[1, 0, 4, 7] = np.nan
    w = normal((8 if channels == 8 else 24, channels, 3, 3), bfloat16, seed=1)
    op = dn.Convolution(x, w, algorithm="direct", device="cpu")
    assert "= dn_bf16_dot" in op.source and op.path.startswith("cpu:avx512_bf16")
    first = op(x)
    expected = dn.conv(x, w, device="reference", dtype="float32")
    np.testing.assert_allclose(first.astype("f"), expected, rtol=BF16_ROUNDING, atol=F32_SUM)
    assert_same(op(placed(x, "channels_last")), first)
    assert_same(op(x[1:2]), first[1:2])


@settings(max_examples=12)
@given(data=st.data())
def test_products(data):
    m, n = data.draw(st.sampled_from([(1, 67), (20, 200)]))
    k = data.draw(st.sampled_from([0, 3, 48, 64, 1031]))
    a = data.draw(arrays((2, m, k), bfloat16, ("plain",)))
    b = data.draw(arrays((2, k, n), bfloat16, TWO_LAYOUTS))
    expected = (a.astype("f") @ b.astype("f")).sum(0).astype(bfloat16)
    assert_same(dn.brgemm(a, b, device="cpu"), expected)
    op = dn.Brgemm(a, b, device="cpu")
    assert "= dn_bf16_dot" in op.source
    assert_same(op(a), expected)


@pytest.mark.parametrize("isa", ["avx512_bf16", "amx"])
@settings(max_examples=12)
@given(sizes=st.tuples(*map(st.sampled_from, [(1, 45), (17, 64, 301), (19, 64), (3, 40)])))
def test_attention(monkeypatch, isa, sizes):
    monkeypatch.setenv("DNNLPY_CPU_ISA", isa)
    q, k, v = operands(*sizes, bfloat16)
    found = dn.attention(q, k, v, is_causal=True, device="cpu")
    wanted = dn.attention(q, k, v, is_causal=True, device="reference", dtype="float32")
    np.testing.assert_allclose(
        found.astype("f"), wanted, rtol=BF16_ROUNDING, atol=2 * BF16_ROUNDING
    )


def test_a_subnormal_weight_does_not_spoil_the_other_of_its_pair():
    q, k, v = (np.zeros((2, 3, rows, 16), bfloat16) for rows in (200, 4, 4))
    q[..., 0], q[..., 1] = 1, np.linspace(0, 20, 200)
    k[..., 1, 0], k[..., 1, 1], k[..., 3, 0] = -80, -1, -1000
    v[..., 0, :], v[..., 2, :] = 1, 3
    assert (dn.attention(q, k, v, scale=1, device="cpu") == 2).all()


def test_attention_rounds_no_weight_for_a_wider_result():
    q, k, v = operands(40, 70, 32, 32, bfloat16)
    found, wanted = (dn.attention(q, k, v, dtype="f", device=d) for d in ("cpu", "reference"))
    np.testing.assert_allclose(found, wanted, atol=F32_SUM / 2)


@pytest.mark.parametrize(("batch", "side"), [(2, 5), (5, 9), (3, 30)])
def test_gradients(batch, side):
    x = placed(whole_numbers((batch, 19, side, side), bfloat16), "channels_last")
    grad = placed(whole_numbers((batch, 21, side - 2, side - 2), bfloat16, seed=1))
    w = whole_numbers((21, 19, 3, 3), bfloat16, seed=2)
    options = {"algorithm": "direct", "dtype": "float32"}
    for function, arguments in (
        (dn.conv_backward_weights, (x, grad, w.shape)),
        (dn.conv_backward_data, (grad, w, x.shape)),
    ):
        found, wanted = (function(*arguments, device=d, **options) for d in ("cpu", "reference"))
        np.testing.assert_equal(found, wanted)


def test_subnormals_count_as_zero_unless_the_set_is_avx512(monkeypatch):
    a = np.full((1, 2), 2.0**-130, bfloat16)
    b = np.full((2, 16), 2.0**100, bfloat16)
    assert not dn.matmul(a, b, device="cpu").any()
    assert_same(dn.max_pool(a[None], 2, device="cpu"), a[None, :, :1])
    monkeypatch.setenv("DNNLPY_CPU_ISA", "avx512")
    assert (dn.matmul(a, b, device="cpu") == 2.0**-29).all()


def test_the_emulation_has_the_bits_of_the_instructions(python, tmp_path):
    """A compiler that is held to AVX2 must not be asked for them, which would end the process."""
    a = normal((7, 70), bfloat16) * np.logspace(-41, 0, 7)[:, None].astype(bfloat16)
    b = normal((70, 64), bfloat16, seed=1)
    np.savez(tmp_path / "operands.npz", a=a.view("u2"), b=b.view("u2"))
    script = f"""
        import os, ml_dtypes, numpy as np, dnnlpy as dn
        a, b = (x.view(ml_dtypes.bfloat16) for x in np.load(r"{tmp_path}/operands.npz").values())
        print(dn.Matmul(a, b, device="cpu").path)
        os.environ["DNNLPY_CPU_ISA"] = "avx512_bf16"
        op = dn.Matmul(a, b, device="cpu")
        print(op.path, op(a).tobytes().hex())
    """
    done = python(script, CL_CONFIG_CPU_TARGET_ARCH="core-avx2", DNNLPY_CPU_ISA=None)
    own, forced, bits = done.stdout.split()
    assert "bf16" not in own and forced == "cpu:avx512_bf16-emulated:brgemm"
    assert bits == dn.Matmul(a, b, device="cpu")(a).tobytes().hex()


def test_an_unknown_set_is_refused(monkeypatch):
    monkeypatch.setenv("DNNLPY_CPU_ISA", "sse")
    with pytest.raises(ValueError, match="DNNLPY_CPU_ISA is 'sse'; it must be one of avx2, "):
        dn.matmul(whole_numbers((2, 2)), whole_numbers((2, 2)), device="cpu")
