"""Attention against PyTorch in float64, with every array against an inaccessible page."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from placement import normal, placed
from tolerances import F16_ROUNDING, F32_LARGE, F32_SUM, F64_FUNCTION

import dnnlpy as dn


def expected(q, k, v, mask=None, **options):
    q, k, v = (torch.tensor(each.astype(np.float64)) for each in (q, k, v))
    if mask is not None:
        mask = torch.tensor(mask if mask.dtype == bool else mask.astype(np.float64))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options).numpy()


def operands(queries, keys, depth, width, dtype="float32"):
    shapes = (2, 3, queries, depth), (2, 1, keys, depth), (2, 1, keys, width)
    return [placed(normal(shape, dtype, seed)) for seed, shape in enumerate(shapes)]


@pytest.fixture(params=["cpu", "unknown", "reference"])
def where(request, device, monkeypatch):
    if request.param == "unknown":
        monkeypatch.setenv("DNNLPY_ARCH", "unknown")
    return "reference" if request.param == "reference" else device


@pytest.mark.parametrize("kind", ["plain", "causal", "bool", "added"])
@settings(max_examples=12)
@given(sizes=st.tuples(*map(st.sampled_from, [(1, 31, 70), (2, 17, 300), (2, 64), (3, 16, 40)])))
def test_sizes_around_the_tile(where, kind, sizes):
    q, k, v = operands(*sizes)
    noise = normal((2, 1, *sizes[:2]), seed=5)
    mask = {"bool": placed(noise > 0.5), "added": placed(noise)}.get(kind)
    found = dn.attention(q, k, v, mask, is_causal=kind == "causal", device=where)
    wanted = expected(q, k, v, mask, is_causal=kind == "causal")
    np.testing.assert_allclose(found, wanted, atol=F32_SUM / 2)


@pytest.mark.parametrize(("queries", "depth", "width"), [(2, 1, 1), (3, 3, 2), (1, 19, 43)])
def test_few_queries_of_narrow_heads(device, queries, depth, width):
    q, k, v = operands(queries, 2501, depth, width)
    found = dn.attention(q, k, v, device=device)
    np.testing.assert_allclose(found, expected(q, k, v), atol=F32_SUM / 2)


@pytest.mark.parametrize("queries", [1, 3, 4, 8, 9, 24, 25])
def test_a_mask_that_all_queries_share(device, queries):
    q, k, v = operands(queries, 131, 32, 16)
    mask = placed(normal((2, 1, 1, 131), seed=5))
    found = dn.attention(q, k, v, mask, device=device)
    np.testing.assert_allclose(found, expected(q, k, v, mask), atol=F32_SUM / 2)


@pytest.mark.parametrize("fill", [-1e4, np.finfo(np.float32).min, -np.inf])
def test_padding_is_skipped_only_where_it_has_no_weight(device, fill):
    q, k, v = (normal((7, n, 16), seed=seed) for seed, n in enumerate((40, 300, 300)))
    lengths = np.array([1, 170, 300, 30, 30, 30, 30]).reshape(-1, 1, 1)
    mask = np.where(np.arange(300) < lengths, 0, fill).astype(np.float32)
    k[3, 290] = 1e6 * q[3, 35]  # it outweighs a mild mask
    k[4, 299, 0] = np.nan
    v[5, 100, 3] = np.inf
    mask[6, :, :30] = fill  # now all keys are alike
    q[6] = 0
    found = dn.attention(*map(placed, (q, k, v, mask)), device=device)
    wanted = dn.attention(q, k, v, mask, device="reference")
    assert np.isnan(wanted[4]).all()
    assert np.isnan(wanted[5, :, 3]).all()
    np.testing.assert_allclose(found, wanted, atol=F32_SUM / 2)


@pytest.mark.parametrize("fill", [-1e4, np.finfo(np.float32).min, -np.inf])
def test_a_written_out_causal_mask_skips_only_keys_of_no_weight(device, fill):
    q, k, v = (normal((6, n, 16), seed=seed) for seed, n in enumerate((70, 301, 301)))
    mask = np.tile(np.where(np.tri(70, 301, 200), 0, fill).astype(np.float32), (6, 1, 1))
    k[1, 290] = 1e6 * q[1, 35]  # it outweighs a mild mask
    v[2, 300, 3] = np.inf
    mask[3, 20], q[3, 20] = fill, 0  # for this query all keys are alike
    mask[4, 5, 299] = 3
    mask[5, 5, 299] = np.nan
    found = dn.attention(*map(placed, (q, k, v, mask)), device=device)
    wanted = dn.attention(q, k, v, mask, device="reference")
    assert np.isnan(wanted[2, :, 3]).all()
    np.testing.assert_allclose(found, wanted, atol=F32_SUM / 2)


@pytest.mark.parametrize("queries", [2, 40])
def test_large_scores_and_hidden_keys(where, queries):
    q, k, v = operands(queries, 600, 16, 16)
    mask = np.zeros((2, 1, queries, 600), np.float32)
    mask[:, :, :, :300] = -np.inf  # a whole first block
    mask[:, :, 1] = -np.inf
    found = dn.attention(q, k, v, mask + 1000, scale=8, device=where)
    np.testing.assert_allclose(found, expected(q, k, v, mask, scale=8), atol=F32_LARGE / 2)
    assert not found[:, :, 1].any()


@pytest.mark.parametrize("queries", [3, 5])
def test_nan_stays_in_its_row(where, queries):
    q, k, v = operands(queries, 9, 4, 4)
    q[0, 1, 2, 0] = np.nan
    assert np.array_equal(
        np.isnan(dn.attention(q, k, v, device=where)), np.isnan(q @ np.ones((4, 4)))
    )


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", F64_FUNCTION), ("float16", F16_ROUNDING)]
)
@pytest.mark.parametrize("queries", [2, 20])
def test_types_strides_and_post_ops(device, dtype, tolerance, queries):
    q, k, v = (placed(each, "reversed") for each in operands(queries, 33, 10, 12, dtype))
    found = dn.attention(q, k, v, post_ops=[dn.post.relu()], device=device)
    assert found.dtype == dtype
    np.testing.assert_allclose(found, np.maximum(expected(q, k, v), 0), atol=tolerance)


def test_a_long_sequence_needs_no_square(device):
    q = np.zeros((1, 1, 20_000, 8), np.float32)
    v = np.full(q.shape, 100.1, np.float32)
    tracemalloc.start()
    found = dn.attention(q, q, v, device=device)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(found, 100.1, rtol=F32_SUM)
    assert peak < 2**26


def test_wrong_shapes_are_named():
    q = np.ones((2, 4), np.float32)
    with pytest.raises(ValueError, match="as many columns as q"):
        dn.attention(q, q.T, q)
    with pytest.raises(ValueError, match="mask has shape"):
        dn.attention(q, q, q, np.ones((3, 3), bool))
