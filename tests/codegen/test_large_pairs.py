"""AVX2's product of bytes saturates, yet layers that take it are exact for any weights."""

import numpy as np
import pytest
from placement import assert_same, normal, placed, whole_numbers

import dnnlpy as dn
from dnnlpy._primitives import primitive
from dnnlpy._problems import small_weights
from dnnlpy._problems.epilogue import Step


@pytest.fixture(autouse=True)
def _plain_avx2(monkeypatch):
    monkeypatch.setenv("DNNLPY_CPU_ISA", "avx2")


def trained(shape, spread=25):
    return (normal(shape) * spread).clip(-128, 127).astype(np.int8)


def assert_exact(x, w, bias=None, **options):
    x = placed(x, "channels_last")
    op = dn.Convolution(x, w, bias, algorithm="direct", device="cpu", **options)
    assert "= dn_small_dot" in op.source
    assert_same(op(x), dn.conv(x, w, bias, device="reference", **options))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((24, 90, 3, 3), {"padding": 1, "quant": dn.Quant(src_zero_point=200)}),
        pytest.param((32, 3, 7, 7), {"stride": 2}, marks=pytest.mark.slow),
        pytest.param((40, 64, 1, 1), {"groups": 2}, marks=pytest.mark.slow),
    ],
)
def test_any_weights_are_exact_whatever_the_hint(monkeypatch, shape, options):
    monkeypatch.setattr(small_weights, "_MOST_LISTED", 1)
    x = whole_numbers((1, shape[1] * options.get("groups", 1), 9, 11), "uint8", most=255)
    x[:, :, :7] = 255
    at_the_limit = np.full(shape, 64, np.int8)
    at_the_limit[::3] = -64
    at_the_limit[3, 1], at_the_limit[10, 2] = -65, 65
    for w in (trained(shape), at_the_limit, np.full(shape, -128, np.int8)):
        assert_exact(x, w, **options)


@pytest.mark.parametrize(("spread", "is_hinted"), [(25, True), (60, False)])
def test_the_hint_follows_the_share_of_large_pairs(spread, is_hinted):
    x = dn.Spec((1, 64, 5), "uint8")
    op = dn.Convolution(x, np.zeros((200, 64, 3), np.int8), device="reference")
    op.set_weights(trained((200, 64, 3), spread))
    assert op._example_call.binding.problem.prefers_bytes == is_hinted


def test_packed_results_round_to_even_and_saturate():
    special = [np.nan, np.inf, -np.inf, 1e30, -1e30, 3e9, 7e4, -7e4, -0.0, 0.49999997]
    bias = np.array([*special, *(np.arange(-3, 259) + 0.5)], np.float32)
    x, w = np.zeros((1, 4, 7), np.uint8), np.zeros((len(bias), 4, 1), np.int8)
    assert_exact(x, w, bias, dtype="uint8")


def test_packed_results_find_every_entry_of_a_table(monkeypatch):
    table = np.random.default_rng(0).permutation(256).astype(np.uint8)
    steps = (Step("lookup", table=table.tobytes()),)  # only a model's passes write this step
    monkeypatch.setattr(primitive.options, "post_op_steps", lambda _: (steps, {}))
    x = placed(np.zeros((1, 4, 7), np.uint8), "channels_last")
    places = np.arange(-8, 264, dtype=np.float32)
    op = dn.Convolution(x, np.zeros((272, 4, 1), np.int8), places, dtype="uint8", device="cpu")
    assert "dn_look_up_bytes(dn_round" in op.source
    assert_same(op(x)[0, :, 3], table[places.clip(0, 255).astype(int)])
