"""`dn.compile` and `dn.Model`, as a user meets them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tolerances import F32_FUNCTION, F32_SUM

import dnnlpy as dn

pytestmark = pytest.mark.usefixtures("on_device")
RNG = np.random.default_rng(0)
W1, W2 = (RNG.standard_normal(shape, np.float32) for shape in ((16, 16, 3, 3), (16, 16, 1, 1)))


def image(size=9, batch=1):
    return RNG.standard_normal((batch, 16, size, size), np.float32)


def block(x):
    y = dn.conv(x, W1, padding=1, post_ops=[dn.post.relu()])
    return dn.softmax(dn.conv(y, W2) * 0.1 + x, axis=1)


def test_new_sizes_give_what_the_calls_give_and_build_nothing():
    model = dn.compile(block)
    model(image())
    builds = dn.cache_info().builds
    inputs = [image(size, batch) for size, batch in ((5, 1), (20, 3), (9, 2))]
    results = [model(x) for x in inputs]
    assert dn.cache_info().builds == builds
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_allclose(result, block(x), atol=F32_SUM)
    assert model.inputs == {"x": ((None, 16, None, None), np.float32)}


@pytest.mark.parametrize("where", [None, "reference"])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (1 - a) / (2 + b * b) ** 2 - -abs(b),
        lambda a, b: np.float64(2) * a + np.ones(4, np.float32),
        lambda a, b: (a * 9).astype("int32") // 2 + (b * 9).astype("int32") % 3,
        lambda a, b: (a * 9).astype("int32") / 2,
        lambda a, b: ((a > b) & ~(b == 0)) * a,
        lambda a, b: a @ b.transpose(0, 2, 1),
        lambda a, b: np.ones((5, 3), np.float32) @ a,
        lambda a, b: a[-1, ::-1, None, 1:] + b[..., 2:, :3][0],
        lambda a, b: a.T.reshape(-1, 2).reshape((3, 8))[:, 9:],
    ],
)
def test_operators_are_numpys(function, where):
    a, b = RNG.standard_normal((2, 2, 3, 4), np.float32)
    found, expected = dn.compile(function, device=where)(a, b=b), function(a, b)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, rtol=F32_SUM, atol=F32_FUNCTION)


def test_every_function_and_object_can_be_traced():
    layer = dn.Convolution(image(), W2)

    def function(x, mask):
        y, indices = dn.max_pool(layer(x), 2, return_indices=True)
        y = dn.concat([dn.resize(y, (9, 9), mode="linear"), dn.group_norm(x, 4)], axis=1)
        y = dn.elementwise(dn.layer_norm(y), [dn.post.tanh()])
        return dn.reduce(dn.attention(y, y, y, mask), "mean", axis=(2, 3)), indices

    x, mask = image(), np.tri(9, dtype=bool)
    for found, expected in zip(dn.compile(function)(x, mask), function(x, mask), strict=True):
        np.testing.assert_allclose(found, expected, atol=F32_SUM)


def test_results_share_no_memory():
    table = np.arange(6, dtype=np.float32)
    model = dn.compile(lambda x: (x, x, x[::-1], table))
    x = np.ones(6, np.float32)
    arrays = [x, table, *model(x), *model(x)]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])
    table[:] = 0  # it was copied at the trace
    assert model(x)[3].tolist() == [0, 1, 2, 3, 4, 5]


def test_a_result_is_of_the_first_arguments_kind():
    model, x = dn.compile(block), image()
    for convert, kind in ((torch.tensor, torch.Tensor), (dn.asarray, dn.Array)):
        result = model(convert(x))
        assert isinstance(result, kind)
        assert np.array_equal(np.asarray(result), model(x))


def test_numbers_are_arguments_of_the_trace():
    model = dn.compile(lambda x, *rest, gain=1.0: sum(rest, x) * gain)
    x = np.ones(3, np.float32)
    assert model(x, x, gain=2.0).tolist() == [4] * 3
    assert np.signbit(model(x, gain=-0.0)).all()
    assert not np.signbit(model(x, gain=0.0)).any()


def test_threads_share_a_model_and_their_number_changes_no_bit():
    model, inputs = dn.compile(block), [image(size) for size in (7, 30, 41)] * 20
    expected = [model(x) for x in inputs[:3]] * 20
    before = dn.get_num_threads()
    try:
        for workers in (1, 3, 4):
            dn.set_num_threads(workers)
            with ThreadPoolExecutor(4) as pool:
                assert all(map(np.array_equal, pool.map(model, inputs), expected))
    finally:
        dn.set_num_threads(before)


def test_a_model_may_be_dropped_while_its_calls_are_queued():
    x = dn.asarray(image(60, 4))
    expected = np.asarray(dn.compile(block)(x))
    results = [dn.compile(block)(x) for _ in range(5)]
    assert all(np.array_equal(result, expected) for result in results)


def test_the_profile_and_the_graphs_show_what_is_fused():
    model, x = dn.compile(block), image()
    profile = model.profile(x)
    assert [row.operators for row in profile] == ["conv + relu", "conv + add", "softmax", "copy"]
    assert all(row.seconds > 0 and row.path in str(profile) for row in profile)
    assert profile[0].share_of_peak > 0
    graphs = model.graphs(x)
    assert "[mul]" in graphs["written"]
    assert "[mul]" not in graphs["fold_affine"]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: np.asarray(x), TypeError, "no elements yet"),
        (lambda x: x if x[0, 0, 0, 0] > 0 else -x, TypeError, "cannot branch"),
        (lambda x: x[[0]], TypeError, "basic slices"),
        (lambda x: x[3], IndexError, "out of bounds"),
        (lambda x: x.reshape(7, -1), ValueError, "cannot be reshaped"),
        (lambda x: dn.conv(x, W2, out=image()), ValueError, "cannot use out"),
        (lambda x: dn.conv(x, W2[:, :3]), ValueError, "16 channels"),
        (lambda x: x.reshape(-1, 1, 1, 1) * x.reshape(-1, 1, 1) * x.reshape(-1, 1) * x.reshape(-1),
         MemoryError, "needs"),
    ],
)  # fmt: skip
def test_what_cannot_be_traced_is_named(function, error, message):
    with pytest.raises(error, match=message):
        dn.compile(function)(image())
