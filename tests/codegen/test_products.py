"""Random matmuls and brgemms, on the device, against the reference and NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from placement import arrays, assert_same, normal, placed, results, whole_numbers
from tolerances import F32_LARGE

import dnnlpy as dn
from dnnlpy._runtime import threads

SIZES = st.sampled_from([1, 5, 6, 7, 15, 16, 17, 48, 67])
INNER = st.sampled_from([0, 1, 3, 8, 31, 64, 383, 1100])
LAYOUTS = ("plain", "plain", "channels_last", "reversed")


@settings(max_examples=30)
@given(data=st.data())
def test_matmul(device, data):
    m, n, k = data.draw(SIZES), data.draw(SIZES), data.draw(INNER)
    shapes = data.draw(
        st.sampled_from(
            [
                ((m, k), (k, n)),
                ((2, 1, m, k), (3, k, n)),
                ((3, m, k), (k, n)),
                ((k,), (2, k, n)),
                ((m, k), (k,)),
            ]
        )
    )
    a, b = (data.draw(arrays(shape, layouts=LAYOUTS)) for shape in shapes)
    expected = np.matmul(a, b)
    assert_same(dn.matmul(a, b, device="reference"), expected)
    assert_same(dn.matmul(a, b, device=device, out=data.draw(results(expected, LAYOUTS))), expected)
    op = dn.Matmul(a, b, device=device)
    assert op.path != "reference"
    assert_same(op(a), expected)


@settings(max_examples=20)
@given(data=st.data())
def test_brgemm(device, data):
    m, n, k = data.draw(SIZES), data.draw(SIZES), data.draw(INNER)
    a, b = (data.draw(arrays(shape, layouts=("plain",))) for shape in ((3, m, k), (3, k, n)))
    picks = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), max_size=5)
    kind = data.draw(st.sampled_from(["strided", "address", "offset"]))
    pairs = data.draw(picks) if kind == "offset" else [(0, 0), (1, 1), (2, 2)]
    alpha, beta = data.draw(st.sampled_from([(1, 0), (2, 1), (0.5, -2)]))
    bias, before = whole_numbers(n), whole_numbers((m, n), seed=1)
    expected = alpha * sum(a[i] @ b[j] for i, j in pairs) + beta * before + bias
    options = {"alpha": alpha, "beta": beta, "device": device}
    if kind == "offset":
        options |= {"a_offsets": [i for i, _ in pairs], "b_offsets": [j for _, j in pairs]}
    if kind == "address":
        a, b = [placed(matrix) for matrix in a], [placed(matrix) for matrix in b]
    stale = before if beta else np.full_like(before, np.nan)
    assert_same(dn.brgemm(a, b, bias, out=placed(stale), **options), expected)
    assert_same(dn.Brgemm(a, b, bias, **options)(a, out=placed(stale)), expected)


@pytest.mark.parametrize(("m", "n", "k"), [(13, 32, 64), (7, 19, 1031)])
@pytest.mark.parametrize(
    "types", ["uint8 int8", "int8 uint8", "bfloat16 bfloat16", "float64 float16"]
)
def test_types(device, types, m, n, k):
    a, b = (
        placed(whole_numbers(s, t, most=9))
        for s, t in zip(((m, k), (k, n)), types.split(), strict=True)
    )
    points = {
        "src_zero_point": whole_numbers(k, "int32"),
        "weight_zero_point": whole_numbers(n, "int32"),
    }
    quant = dn.Quant(**points) if "int" in types else None
    expected = dn.matmul(a, b, quant=quant, device="reference")
    assert_same(dn.matmul(a, b, quant=quant, device=device), expected)
    assert_same(dn.Matmul(a, b, quant=quant, device=device)(a), expected)


def test_a_product_of_many_blocks_has_the_bits_of_its_parts(device):
    a, b = normal((1100, 704)), normal((704, 608), seed=1)
    whole = dn.matmul(a, b, device=device)
    np.testing.assert_allclose(whole, a.astype("d") @ b, atol=F32_LARGE)
    assert_same(dn.matmul(a[1050:], b[:, 32:96], device=device), whole[1050:, 32:96])
    assert_same(dn.Matmul(a, b, device=device)(a), whole)


@pytest.mark.parametrize("k", [384, 385])
def test_the_longest_uncut_sum_has_the_same_bits_in_every_tile(device, k):
    """A call stages rows that lie 4 KiB apart, and an object's many tiles prefetch less."""
    a, b = normal((100, 1024))[:, :k], normal((k, 64), seed=1)
    whole = dn.matmul(a, b, device=device)
    np.testing.assert_allclose(whole, a.astype("d") @ b, atol=F32_LARGE)
    assert_same(dn.Matmul(a, b, device=device)(a), whole)
    assert_same(dn.matmul(a[90:], b, device=device), whole[90:])


def test_int32_accumulates_without_a_float(device):
    out = np.full((2, 2), 2**30 + 1, np.int32)
    dn.brgemm(
        np.ones((1, 2, 2), np.int8), np.ones((1, 2, 2), np.int8), beta=1, out=out, device=device
    )
    assert (out == 2**30 + 3).all()


@pytest.mark.parametrize(
    ("a", "b", "added"),
    [
        ((2, 3, 5, 16), (16, 16), (2, 3, 5, 16)),
        ((4, 1, 16), (16, 16), (16,)),
        ((2, 3, 5, 16), (16, 16), (5, 16)),
        ((2, 3, 5, 16), (2, 1, 16, 16), (2, 1, 1, 16)),
        ((2, 3, 1, 16), (2, 3, 16, 16), (16,)),
        ((5, 16), (1, 3, 16, 16), (16,)),
    ],
)
def test_batch_axes_merge_only_where_every_array_allows(device, a, b, added):
    a, b, added = (whole_numbers(shape, seed=i) for i, shape in enumerate((a, b, added)))
    options = {"post_ops": [dn.post.add(added)], "device": device}
    assert_same(dn.matmul(a, b, **options), a @ b + added)
    assert_same(dn.Matmul(a, b, **options)(a), a @ b + added)


def test_a_linear_layer_needs_no_build_for_a_new_batch_or_length(device):
    b = whole_numbers((32, 64))
    layer = dn.Matmul(np.ones((2, 9, 32), "f"), b, device=device)
    layer(np.ones((2, 9, 32), "f"))
    before = dn.cache_info()
    for shape in (1, 1, 32), (1, 700, 32), (5, 1, 32), (3, 41, 32):
        a = whole_numbers(shape)
        assert_same(layer(a), a @ b)
    after = dn.cache_info()
    assert (after.builds, after.disk_hits) == (before.builds, before.disk_hits)


@pytest.mark.parametrize("columns", [24, 200])
def test_few_rows_of_packed_weights_have_the_bits_of_many(device, columns):
    a, b = normal((40, 420)), normal((420, columns), seed=1)
    layer = dn.compile(lambda x: dn.matmul(x, b), device=device)
    wanted = layer(a)
    np.testing.assert_allclose(wanted, a.astype(np.float64) @ b, atol=F32_LARGE)
    for rows in range(1, 14):
        assert np.array_equal(layer(placed(a[:rows])), wanted[:rows])


@pytest.mark.parametrize(("terms", "k"), [(41, 64), (150, 100), (9, 300), (9, 420)])
def test_a_long_sum_has_the_same_bits_however_the_cores_share_it(device, terms, k):
    a, b = normal((terms, 21, k)), normal((terms, k, 40), seed=1)
    with threads.exactly(1):
        alone = dn.brgemm(a, b, device=device)
    np.testing.assert_allclose(alone, (a.astype("d") @ b).sum(0), atol=F32_LARGE)
    with threads.exactly(3):
        assert_same(dn.brgemm(a, b, device=device), alone)
        assert_same(dn.brgemm(a[:, 20:], b, device=device), alone[20:])
    assert_same(dn.Brgemm(a, b, device=device)(a), alone)


def test_bytes_of_many_short_terms_are_compensated(device):
    a, b = (
        whole_numbers((70, 9, 22), "int8", most=100),
        whole_numbers((70, 22, 40), "int8", most=99),
    )
    expected = (a.astype(np.int32) @ b).sum(0, dtype=np.int32)
    assert_same(dn.brgemm(a, b, device=device), expected)
    assert_same(dn.Brgemm(a, b, device=device)(a), expected)
