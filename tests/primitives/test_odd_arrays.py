"""Every odd array gives the right result, or a clear error with `out` untouched."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from small_layer import BIAS, W, X, assert_equal, convolved, ints

import dnnlpy as dn

Y = convolved(X)


@pytest.fixture(params=["device", "reference"], autouse=True)
def _anywhere(request, device, monkeypatch):
    monkeypatch.setenv("DNNLPY_DEVICE", device if request.param == "device" else "reference")


def conv(x=X, w=W, bias=BIAS, **keywords):
    return dn.conv(x, w, bias, padding=1, **keywords)


def unaligned(array):
    moved = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), offset=1)
    moved[...] = array
    return moved


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def in_records(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("tag", "uint8")])
    records["value"] = array
    return records["value"]


DISGUISES = {
    "unaligned": unaligned,
    "read_only": read_only,
    "in_records": in_records,
    "byte_swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "every_other": lambda array: np.repeat(array, 2, -1)[..., ::2],
    "subclass": lambda array: array.view(np.recarray),
    "buffer": memoryview,
}


@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_inputs_in_disguise(disguise):
    conv(), conv()  # a call like an earlier one must not be mistaken for it
    for _ in range(2):
        y = conv(disguise(X), disguise(W), disguise(BIAS))
        assert (type(y), y.dtype) == (np.ndarray, np.float32)
        assert_equal(y, Y)


def test_broadcast_inputs():
    x, w = np.broadcast_to(X[:1, :, :1], X.shape), np.broadcast_to(W[:1], W.shape)
    assert_equal(conv(x, w), convolved(x, w))


@pytest.mark.parametrize("stride", [0, -4, 3, 2**62])
def test_an_axis_of_one_element_may_have_any_stride(stride):
    x = as_strided(X, (1, 4, 9), (stride, *X.strides[1:]))
    out = as_strided(np.empty_like(X), x.shape, x.strides)
    assert_equal(conv(x, out=out), Y[:1])
    assert_equal(conv(dn.asarray(x)), Y[:1])


def test_lists_and_other_real_types():
    assert_equal(conv(X, W.astype("int16"), BIAS.astype("int64").tolist()), Y)
    for x in (X.tolist(), X.astype("int64"), dn.asarray(X.astype("int64"))):
        y = conv(x)
        assert y.dtype == np.float64
        assert_equal(y, Y)


def test_empty_results():
    assert conv(X[:0]).shape == (0, 4, 9)
    assert conv(dn.asarray(X[:0])).shape == (0, 4, 9)
    assert conv(X, W[:0], BIAS[:0]).shape == (2, 0, 9)
    assert dn.conv(X[..., :0], W, padding="same").shape == (2, 4, 0)
    assert [y.shape for y in dn.max_pool(X[:, :0], 3, return_indices=True)] == [(2, 0, 3)] * 2


def test_empty_sums():
    only_bias = np.broadcast_to(BIAS[:, None], Y.shape)
    assert_equal(conv(X[:, :0], W[:, :0]), only_bias)
    assert_equal(dn.conv(X[..., :0], W, BIAS, padding=[(5, 6)]), only_bias)
    assert_equal(dn.matmul(ints(2, 0), ints(0, 3)), np.zeros((2, 3)))
    assert_equal(dn.brgemm(np.empty((2**40, 2, 0), "f4"), np.empty((2**40, 0, 1))), [[0], [0]])
    assert_equal(dn.brgemm(ints(0, 2, 4), ints(0, 4, 3)), np.zeros((2, 3)))


def test_a_strided_out_keeps_its_gaps():
    whole = np.full((2, 4, 18), 77, "float32")
    out = whole[::-1, :, ::-2]
    assert conv(out=out) is out
    assert_equal(out, Y)
    assert (whole[..., ::2] == 77).all()


@pytest.mark.parametrize("shift", [-71, -1, 0, 1, 71])
def test_out_may_overlap_the_source(shift):
    conv(out=np.empty_like(X))
    memory = np.zeros(3 * X.size, "float32")
    x, out = (memory[at : at + X.size].reshape(X.shape) for at in (X.size, X.size + shift))
    for _ in range(2):
        x[...] = X
        assert_equal(conv(x, out=out), Y)


def test_out_may_be_an_array_on_the_device_that_is_the_source():
    conv(dn.asarray(X), out=dn.asarray(X))
    x = dn.asarray(X)
    assert_equal(conv(x, out=x), Y)
    assert_equal(convolved(X), Y)  # asarray copied


@pytest.mark.parametrize("view", [np.s_[:], np.s_[..., ::-1], np.s_[:1]], ids=str)
def test_out_may_be_or_overlap_a_post_ops_array(view):
    for _ in range(2):
        out = X.copy()
        assert_equal(conv(post_ops=[dn.post.add(out[view])], out=out), Y + X[view])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (read_only, "out is read-only"),
        (unaligned, "out must be aligned"),
        (DISGUISES["byte_swapped"], "in the machine's byte order"),
        (lambda out: as_strided(out, strides=(0, 36, 4)), "out overlaps itself"),
        (lambda out: as_strided(out, strides=(144, 32, 4)), "out overlaps itself"),
        (lambda out: out[..., 1:], r"out has shape \(2, 4, 8\), but the result has \(2, 4, 9\)"),
        (lambda out: out.astype("float64"), "out has type float64, but the result has float32"),
    ],
)
def test_a_wrong_out_is_left_untouched(spoil, message):
    conv(dtype="float32", out=np.empty_like(X))
    out = spoil(np.full_like(X, 77))
    with pytest.raises((ValueError, TypeError), match=message):
        conv(dtype="float32", out=out)
    assert (out == 77).all()


def test_two_results_come_back_as_the_pair_that_was_given():
    pair = np.empty((2, 4, 3), "float32"), np.empty((2, 4, 3), "int64")
    assert dn.max_pool(X, 3, return_indices=True, out=pair) is pair
    assert_equal(np.take_along_axis(X, pair[1], 2), pair[0])
    with pytest.raises(ValueError, match="the two arrays of out overlap"):
        dn.max_pool(X, 3, return_indices=True, out=(pair[1].view("float32")[..., :3], pair[1]))


def test_offsets_are_checked_against_the_array_that_is_used():
    class Shrinking:
        count = 3

        def __array__(self, dtype=None, copy=None):
            self.count -= 1
            return np.ones((max(self.count, 0), 2, 4), "float32")

    y = dn.brgemm(Shrinking(), np.ones((1, 4, 3), "float32"), a_offsets=[1])
    assert_equal(y, np.full((2, 3), 4))
