"""`precision="bfloat16"`: what it narrows, what it must leave alone, and its warning."""

import warnings

import ml_dtypes
import numpy as np
import pytest
from tolerances import F64_ROUNDING

import dnnlpy as dn

pytestmark = pytest.mark.filterwarnings("ignore:.*no faster")
RELU = [dn.post.relu()]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def weights(*shape):
    return normal(*shape, seed=sum(shape)) / np.float32(np.prod(shape[1:]) ** 0.5)


def both(function, *inputs):
    """The model in halves, its result, and that of the reference in float32."""
    model = dn.compile(function, device="cpu", precision="bfloat16")
    return model, model(*inputs), dn.compile(function, device="reference")(*inputs)


def error(found, expected):
    assert found.dtype == expected.dtype
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def mobile(x):
    y = dn.max_pool(dn.conv(x, weights(16, 3, 3, 3), padding=1, post_ops=RELU), 2)
    z = dn.conv(y, weights(96, 16, 1, 1), post_ops=RELU)
    z = dn.conv(z, weights(96, 1, 3, 3), groups=96, padding=1, post_ops=RELU)
    z = dn.conv(z, weights(16, 96, 1, 1)) + y
    return dn.conv(dn.group_norm(dn.concat([y, z], axis=1), 4), weights(16, 32, 1, 1))


@pytest.mark.parametrize("isa", ["avx512_bf16", "amx"])
def test_activations_stay_in_halves_from_the_first_layer_to_the_last(monkeypatch, isa):
    monkeypatch.setenv("DNNLPY_CPU_ISA", isa)
    x = normal(1, 3, 56, 56)
    model, found, expected = both(mobile, x)
    assert 1e-4 < error(found, expected) < 0.01
    nodes = model._main.plans._classes[-1].compiled.planned
    types = [each.node.results["dst"].tensor.dtype.name for each in nodes]
    assert types == ["bfloat16"] * (len(nodes) - 1) + ["float32"]
    assert any("chain" in each.placed.plan.path for each in nodes)


def test_the_reference_rounds_too():
    x = normal(1, 3, 12, 12)
    exact, rounded = (
        dn.compile(mobile, device="reference", precision=each)(x)
        for each in ("float32", "bfloat16")
    )
    assert 1e-4 < error(rounded, exact) < 0.02


def test_a_row_that_a_huge_fill_hides_altogether_stays_finite():
    def scores(x, mask):
        hidden = x @ weights(16, 16) + mask * np.finfo(np.float32).min
        return dn.softmax(hidden) @ weights(16, 16)

    mask = np.zeros((4, 1), np.float32)
    mask[2] = 1
    _, found, expected = both(scores, normal(4, 16), mask)
    assert error(found, expected) < 0.01


def test_joined_masks_stay_finite_through_a_pooling():
    def pooled(x, old, new, live):
        filled = dn.conv(x, weights(8, 8, 1)) + dn.concat([old, new], axis=2)
        return dn.conv(dn.max_pool(filled, 2) * live, weights(8, 8, 1))

    old, new = np.zeros((1, 1, 4), np.float32), np.full((1, 1, 4), np.finfo(np.float32).min)
    _, found, expected = both(pooled, normal(1, 8, 8), old, new, np.float32([1, 1, 0, 0]))
    assert error(found, expected) < 0.01


def test_a_residual_stream_gathers_no_roundings():
    """Each block adds far less than half a unit in the last place of bfloat16."""

    def blocks(x):
        x = x @ weights(16, 16)
        for _ in range(3):
            x = x + dn.layer_norm(x) @ (weights(16, 16) * np.float32(1e-4))
        return x

    x = np.eye(16, dtype=np.float32)
    _, found, expected = both(blocks, x)
    start = weights(16, 16).astype(ml_dtypes.bfloat16).astype(np.float32)
    assert error(found - start, expected - weights(16, 16)) < 0.05


def test_positions_and_float64_keep_their_digits():
    def angles(positions, x):
        table = positions @ np.float32([[1, 0.37]])
        return (table * 2).astype(np.int32), x @ weights(16, 16).astype(np.float64)

    positions = np.arange(1000, 1100, dtype=np.float32)[:, None]
    _, found, expected = both(angles, positions, normal(4, 16).astype(np.float64))
    np.testing.assert_array_equal(found[0], expected[0])
    assert error(found[1], expected[1]) < 10 * F64_ROUNDING


def test_a_cpu_without_the_instructions_says_so_once(monkeypatch):
    monkeypatch.setenv("DNNLPY_CPU_ISA", "avx2")
    model = dn.compile(lambda x: x @ weights(16, 16), device="cpu", precision="bfloat16")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (4, 5):
            assert error(model(normal(rows, 16)), normal(rows, 16) @ weights(16, 16)) < 0.01
    assert ["no faster" in str(each.message) for each in caught] == [True]
    assert caught[0].filename == __file__
