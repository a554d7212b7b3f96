"""Result shapes, types and layouts, which no device has a say in."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small_layer import channels_last, ints

import dnnlpy as dn
from dnnlpy._problems.tensor import Tensor

F = torch.nn.functional


@pytest.fixture(autouse=True, scope="module")
def _on_the_reference():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DNNLPY_DEVICE", "reference")
        yield


def shape_or_error(function, *args, **keywords):
    try:
        return tuple(function(*args, **keywords).shape)
    except (ValueError, RuntimeError):
        return "error"


small = st.integers(1, 4)


@given(st.integers(1, 9), small, small, st.integers(0, 3), small, st.integers(0, 3), st.booleans())
def test_shapes_and_refusals_are_pytorchs(size, kernel, stride, padding, dilation, extra, ceil):
    x, w = torch.ones(1, 1, size), torch.ones(1, 1, kernel)
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    pooling = window | {"padding": min(padding, kernel // 2), "ceil_mode": ceil}
    for ours, theirs, second, keywords in [
        (dn.conv, F.conv1d, w, window),
        (dn.conv_transpose, F.conv_transpose1d, w, window | {"output_padding": extra}),
        (dn.max_pool, F.max_pool1d, kernel, pooling),
    ]:
        expected = shape_or_error(theirs, x, second, **keywords)
        expected = "error" if expected[-1] == 0 else expected
        assert shape_or_error(ours, x, second, **keywords) == expected


@pytest.mark.parametrize(
    ("function", "keywords", "expected"),
    [
        (dn.conv, {"padding": "valid"}, (5, 8)),
        (dn.conv, {"padding": "same", "stride": (2, 3)}, (4, 3)),
        (dn.conv, {"padding": [(2, 0), (-1, -3)]}, (7, 4)),
        (dn.conv, {"padding": (1, np.int64(5))}, (7, 18)),
        (dn.conv, {"stride": 10**30}, (1, 1)),
        (dn.conv, {"stride": [2], "dilation": np.array([1, 2])}, (3, 4)),
        (dn.conv_transpose, {"padding": "same", "stride": 3}, (21, 27)),
        (dn.conv_transpose, {"padding": -2}, (13, 14)),
    ],
)
def test_forms_of_the_window(function, keywords, expected):
    assert function(ints(1, 1, 7, 9), ints(1, 1, 3, 2), **keywords).shape[2:] == expected


@pytest.mark.parametrize(
    ("src", "weights", "keywords", "expected"),
    [
        ("float16", "float64", {}, "float16"),
        ("bfloat16", "int64", {}, "bfloat16"),
        ("float32", "bool", {}, "float32"),
        ("int64", "float32", {}, "float64"),
        ("uint8", "int8", {}, "int32"),
        ("uint8", "float16", {}, "float32"),
        ("int8", "int8", {"quant": dn.Quant(src_zero_point=1, dst_scale=2)}, "int32"),
        ("int8", "int8", {"quant": dn.Quant(src_scale=0.5)}, "float32"),
        ("int8", "int8", {"quant": dn.Quant(weight_scale=[1, 1])}, "float32"),
        ("float32", "float32", {"dtype": torch.bfloat16}, "bfloat16"),
        ("float32", "float32", {"out": np.empty((2, 2), "uint8")}, "uint8"),
    ],
)
def test_the_type_of_the_result(src, weights, keywords, expected):
    assert dn.matmul(np.ones((2, 2), src), np.ones((2, 2), weights), **keywords).dtype == expected


def test_a_list_is_float64_whatever_it_holds():
    for rows in ([[1, 2]], [np.ones(2, "float32")], ((True, False),)):
        assert dn.matmul(rows, np.ones((2, 1), "float32")).dtype == np.float64


@pytest.mark.parametrize(
    ("x", "layout", "is_channels_last"),
    [
        (ints(2, 3, 5), None, False),
        (channels_last(ints(2, 3, 5)), None, True),
        (channels_last(ints(2, 6, 5))[:, ::-2], None, True),
        (channels_last(ints(2, 1, 5)), None, False),
        (channels_last(ints(2, 3, 5)), "plain", False),
        (ints(2, 3, 5), "channels_last", True),
    ],
)
def test_the_layout_of_the_result(x, layout, is_channels_last):
    y = dn.conv(x, ints(4, x.shape[1], 2), layout=layout)
    assert (np.moveaxis(y, 1, -1) if is_channels_last else y).flags.c_contiguous


@pytest.mark.parametrize(
    ("a", "b"),
    [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 4, 3), (3,)), ((5, 1, 2, 3), (4, 3, 2)), ((0, 3), (3,))],
)
def test_matmul_broadcasts_as_numpy(a, b):
    np.testing.assert_array_equal(dn.matmul(ints(*a), ints(*b)), ints(*a) @ ints(*b), strict=True)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-7, 7)), max_size=3))
def test_a_view_knows_its_span_and_never_misses_an_overlap(axes):
    shape, strides = (tuple(axis[i] for axis in axes) for i in (0, 1))
    view = Tensor(shape, strides, np.dtype("float32"))
    places = [4 * int(np.dot(index, strides)) for index in np.ndindex(shape)]
    assert view.span == ((min(places), max(places) + 4) if places else (0, 0))
    assert view.overlaps_itself() or len(set(places)) == len(places)
