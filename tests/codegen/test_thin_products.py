"""Thin and tiny products have kernels of their own, which must give the general kernel's bits.

`brgemm` never takes them, so a sum of one product is the standard here.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from placement import assert_same, normal, placed, whole_numbers
from tolerances import F32_LARGE, F32_NORM

import dnnlpy as dn
from dnnlpy._runtime import threads
from dnnlpy.codegen._cpu.products import thin


def general(a, b, **options):
    return dn.brgemm(a[None], b[None], device="cpu", **options)


def assert_same_bits(actual, expected):
    assert_same(actual, expected)
    assert actual.tobytes() == expected.tobytes()


@pytest.fixture
def plans(monkeypatch):
    """Lists what the thin planner answers."""
    answers = []
    planner = thin._thin_plan
    monkeypatch.setattr(thin, "_thin_plan", lambda *a: answers.append(planner(*a)) or answers[-1])
    return answers


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((1003, 1501), (1501, 1)),
        ((1, 1501), (1501, 4099)),
        ((1, 1_000_003), (1_000_003, 1)),
        ((100_003, 3), (3, 3)),
        ((100_003, 3), (3, 1)),
        ((3, 3), (3, 100_003)),
        ((2003, 5), (5, 45)),
        ((20_001, 3, 3), (20_001, 3, 3)),
        ((3, 3), (20_001, 3, 3)),
        ((50, 1, 3, 3), (41, 3, 3)),
        ((1101, 1, 70), (1101, 70, 90)),
    ],
)
def test_real_sizes(plans, a_shape, b_shape):
    a, b = placed(normal(a_shape)), placed(normal(b_shape, seed=1))
    found = dn.matmul(a, b, device="cpu")
    assert plans[-1] is not None
    expected = a.astype(np.float64) @ b
    np.testing.assert_allclose(found, expected, atol=F32_NORM * np.abs(expected).max() + F32_LARGE)
    batch = found.shape[:-2]
    for place in {(0,) * len(batch), (-1,) * len(batch)}:
        pair = (np.broadcast_to(x, batch + x.shape[-2:])[place] for x in (a, b))
        assert_same_bits(found[place], general(*pair))


@pytest.mark.parametrize(("columns", "dtype"), [(3, "float64"), (37, "float32")])
def test_a_gram_matrix_on_any_number_of_threads(plans, columns, dtype):
    x = placed(normal((30_011, columns), dtype))
    for count in (1, 7):
        with threads.exactly(count):
            found = dn.matmul(x.T, x, device="cpu")
        assert (plans[-1] is not None) == (columns < 16)
        assert_same_bits(found, general(placed(np.ascontiguousarray(x.T)), x))


@settings(max_examples=16)
@given(st.data())
def test_bits_depend_on_no_shape_or_layout(data):
    sides = data.draw(st.sampled_from([1, 2, 5, 8])), data.draw(st.integers(1, 150))
    m, n = data.draw(st.permutations(sides))
    # Around the ends of a vector, of a block, and of the blocks between two carries.
    k = data.draw(st.sampled_from([1, 16, 383, 512, 8192, 16384])) + data.draw(st.integers(0, 2))
    layouts = st.sampled_from(["plain", "channels_last", "every_other", "reversed"])
    a = placed(normal((2, m, k)), data.draw(layouts), data.draw(st.booleans()))
    b = placed(normal((2, k, n), seed=1), data.draw(layouts), data.draw(st.booleans()))
    out = placed(np.full((2, m, n), np.nan, np.float32), data.draw(layouts))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(thin, "_microkernel_cycles", lambda *_: np.inf)
        dn.matmul(a, b, out=out, device="cpu")
    assert_same_bits(out[1], general(np.array(a[1], order="C"), np.array(b[1], order="C")))


@pytest.mark.parametrize("k", [5, 700])
def test_epilogues_and_packed_weights(plans, k):
    a, b, bias = normal((9001, k)), normal((k, 2), seed=1), normal(2, seed=2)
    post_ops = [dn.post.gelu_erf(), dn.post.sum(0.5)]
    before = normal((9001, 2), "float16", seed=3)
    expected = general(a, b, bias=bias, post_ops=post_ops, out=before.copy())
    found = dn.matmul(a, b, bias, post_ops=post_ops, out=before.copy(), device="cpu")
    assert plans[-1] is not None
    assert_same_bits(found, expected)
    op = dn.Matmul(a, b, bias, post_ops=post_ops, dtype="float16", device="cpu")
    assert_same_bits(op(a, out=before.copy()), expected)


def test_integers_and_values_that_are_not_finite(plans):
    a, b = whole_numbers((3, 99_991), "uint8", most=100), whole_numbers(99_991, "int8", most=100)
    assert_same(dn.matmul(a, b, device="cpu"), a.astype(np.int32) @ b)
    assert plans[-1] is not None
    x, ones = normal((3, 99_991)), np.ones(99_991, np.float32)
    x[0, 17], x[1, -1] = np.inf, np.nan
    found = dn.matmul(x, ones, device="cpu")
    assert found[0] == np.inf and np.isnan(found[1]) and np.isfinite(found[2])


def test_attention_at_short_lengths_keeps_the_general_kernel(plans):
    for length in (1, 2, 3, 8, 16):
        q = normal((8, 12, length, 64))
        dn.matmul(dn.matmul(q, q.swapaxes(2, 3), device="cpu"), q, device="cpu")
    assert plans and not any(plans)
