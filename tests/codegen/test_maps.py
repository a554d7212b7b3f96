"""Elementwise chains, copies, concatenation and gathers, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from placement import arrays, assert_same, normal, placed, results, whole_numbers

import dnnlpy as dn
from dnnlpy._primitives.dispatch import call, capture_source
from dnnlpy._problems.gather import Gather

EXTENTS = st.sampled_from([1, 2, 3, 5, 16, 17, 70])
SHAPES = st.lists(EXTENTS, min_size=1, max_size=4).filter(lambda s: np.prod(s) < 40_000).map(tuple)


@pytest.fixture(params=["own", "unknown"])
def place(request, device, monkeypatch):
    """The device, with its own kernels and with the portable GPU ones."""
    if request.param != "own":
        monkeypatch.setenv("DNNLPY_ARCH", request.param)
    return device


@st.composite
def permuted(draw, shape, dtype="float32"):
    """An array whose axes lie in any order in memory."""
    order = draw(st.permutations(range(len(shape))))
    return draw(arrays(tuple(shape[a] for a in order), dtype, most=100)).transpose(
        np.argsort(order)
    )


@settings(max_examples=80)
@given(data=st.data(), shape=SHAPES)
def test_a_chain_on_any_strides(place, data, shape):
    x = data.draw(permuted(shape))
    other = data.draw(permuted(tuple(data.draw(st.sampled_from([1, n])) for n in shape)))
    out = data.draw(results(x))
    assert_same(dn.elementwise(x, [dn.post.sub(other)], out=out, device=place), x - other)


@pytest.mark.parametrize("shape", [(2, 3, 224, 224), (1, 96, 56, 56), (1, 35, 9, 131)])
@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
def test_copies_between_layouts_keep_every_bit(device, shape, dtype):
    size = np.prod(shape) * np.dtype(dtype).itemsize
    x = placed(np.frombuffer(np.random.default_rng(0).bytes(size), dtype).reshape(shape))
    there = dn.elementwise(x, out=placed(np.zeros_like(x), "channels_last"), device=device)
    back = dn.elementwise(there, out=placed(np.zeros_like(x)), device=device)
    assert there.tobytes() == back.tobytes() == x.tobytes()


@pytest.mark.parametrize("layout", ["plain", "channels_last"])
def test_an_image_is_normalised_into_short_rows(device, layout):
    image = placed(whole_numbers((2, 3, 101, 113), "uint8", most=255), layout)
    mean, rows = whole_numbers((3, 1, 1)), placed(whole_numbers((2, 1, 101, 113)))
    out = placed(np.zeros(image.shape, "f"), "channels_last")
    dn.elementwise(image, [dn.post.sub(mean), dn.post.mul(rows)], out=out, device=device)
    assert_same(out, (image - mean) * rows)


def test_long_and_ragged_rows_in_place_and_side_by_side(device):
    for width in (12, 255, 256, 301):
        x, row, column = (whole_numbers(shape) for shape in [(5, width), (width,), (5, 1)])
        x, expected = placed(x), (x + row) * column
        ops = [dn.post.add(placed(row)), dn.post.mul(x)]
        assert_same(dn.elementwise(x, ops[:1], device=device), x + row)
        assert_same(dn.concat([x, x], 1, device=device), np.concatenate([x, x], 1))
        squares = (x + row) * x
        assert_same(
            dn.elementwise(x.copy(), [ops[0], dn.post.mul(column)], device=device), expected
        )
        assert_same(dn.elementwise(x, ops, out=x, device=device), squares)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32"])
def test_many_ragged_rows_take_each_element_once_in_place(device, dtype):
    for shape in (3000, 9), (3000, 17), (700, 49), (3, 40_003):
        x = placed(whole_numbers(shape, dtype, most=20))
        column = whole_numbers((shape[0], 1), dtype, most=20)
        expected = x + column
        assert_same(dn.elementwise(x, [dn.post.add(column)], out=x, device=device), expected)


def test_ranks_from_zero_to_many(place):
    for x in (normal(()), normal((0, 3)), normal((2, 3, 2, 4, 2, 3, 2, 2)).T):
        assert_same(
            dn.elementwise(x, [dn.post.sub(np.float32(1))], device=place), np.asarray(x - 1)
        )


def test_sizes_of_one_and_ragged_tails_share_a_kernel():
    with capture_source("cpu") as sources:
        for batch, length in [(1, 1), (3, 1), (1, 7), (2, 16), (4, 129)]:
            mask = normal((batch, 1, 1, length))
            dn.elementwise(normal((batch, 12, length, length)), [dn.post.sub(mask)])
    assert len(set(sources)) == 1


@settings(max_examples=40)
@given(data=st.data(), shape=SHAPES, lengths=st.lists(st.integers(0, 40), min_size=1, max_size=4))
def test_concat_on_any_strides(place, data, shape, lengths):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    shapes = [
        tuple(n if a == axis % len(shape) else e for a, e in enumerate(shape)) for n in lengths
    ]
    parts = [data.draw(arrays(each)) for each in shapes]
    expected = np.concatenate(parts, axis)
    out = data.draw(results(expected))
    assert_same(dn.concat(parts, axis, out=out, device=place), expected)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_concat_of_many_short_rows(device, dtype):
    parts = [placed(whole_numbers((3, 300, n), most=99).astype(dtype)) for n in (2, 7, 1, 3, 8, 13)]
    expected = np.concatenate(parts, 2)
    out = placed(np.zeros_like(expected))
    assert_same(dn.concat(parts, 2, out=out, device=device), expected)


def test_concat_promotes_types_and_slices_its_operands(device):
    parts = [whole_numbers((5, 3), "int8"), whole_numbers((5, 20), "float32")]
    bias, before = whole_numbers(23), whole_numbers((5, 23), seed=1)
    for where in (device, "reference"):
        chain = [dn.post.add(bias), dn.post.sum(2)]
        out = dn.concat(parts, 1, post_ops=chain, out=before.copy(), device=where)
        assert_same(out, np.concatenate(parts, 1) + bias + 2 * before)
    assert_same(dn.concat(parts, None, device=device), np.concatenate(parts, None))
    large = [np.array([2**62 + 1]), np.array([-7], "int32")]
    assert dn.concat(large, device=device).tolist() == [2**62 + 1, -7]


@pytest.mark.parametrize(
    ("parts", "axis", "message"),
    [
        ([], 0, "at least one"),
        ([normal(())], 0, "is a scalar"),
        ([normal((2, 3)), normal((2, 4))], 0, r"arrays\[1\] has shape \(2, 4\)"),
        ([normal((2, 3)), normal(2)], 1, r"arrays\[1\] has shape \(2,\)"),
        ([normal((2, 3))], 2, "axis is 2"),
    ],
)
def test_concat_names_what_is_wrong(parts, axis, message):
    with pytest.raises(ValueError, match=message):
        dn.concat(parts, axis, device="reference")


def gather(x, indices, where, *options):
    fault = np.zeros(1, "int32")
    named = {"src": x, "indices": indices, "fault": fault}
    return call(Gather(*options), named, None, where, x), fault[0]


@settings(max_examples=40)
@given(data=st.data(), shape=SHAPES, elements=st.booleans())
def test_gathers_on_any_strides(place, data, shape, elements):
    x, axis = data.draw(permuted(shape)), data.draw(st.integers(0, len(shape) - 1))
    picks = data.draw(st.sampled_from([(), (1,), (19,), (2, 3)]))
    picks = (*shape[:axis], 4, *shape[axis + 1 :]) if elements else picks
    indices = np.random.default_rng(0).integers(-shape[axis], shape[axis], picks)
    expected = np.asarray((np.take_along_axis if elements else np.take)(x, indices, axis))
    for where in (place, "reference"):
        found, fault = gather(x, indices, where, axis, elements)
        assert_same(found, expected)
        assert fault == 0


@pytest.mark.parametrize("axis", [0, 1])
def test_an_index_out_of_range_faults_and_reads_nothing(place, axis):
    x = placed(1 + normal((20, 20)) ** 2)
    for wrong, negative in [(20, True), (-21, True), (-1, False), (2**32, True), (-(2**63), True)]:
        for where in (place, "reference"):
            found, fault = gather(x, np.array([3, wrong]), where, axis, False, negative)
            assert fault == 1
            assert_same(found, np.stack([x.take(3, axis), np.zeros(20, "f")], axis))
