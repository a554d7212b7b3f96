"""What the passes achieve together, in launches and on the device. `passes/` tests each alone."""

import cProfile
import pstats

import numpy as np
import pytest
from graph_checks import as_placed, as_written, assert_close, graph_of, launches, on_device

from dnnlpy._graph import ops
from dnnlpy._graph.graph import apply, constant, scalar
from dnnlpy._graph.ops import step
from dnnlpy._primitives import options
from dnnlpy._problems.types import F32


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def checked(function, *arrays):
    """The operators of each launch, once the results are known to be right."""
    graph = graph_of(function, *arrays)
    assert_close(as_placed(graph, arrays), as_written(graph, arrays))
    return launches(graph, arrays)


def conv(x, weights, padding=0, groups=1):
    layer = options.conv_forward(
        (), algorithm="auto", transposed=False, stride=1, padding=padding, dilation=1,
        groups=groups, dtype=None, layout=None,
    )  # fmt: skip
    return apply(layer, src=x, weights=constant(weights))


def layer_norm(x):
    deviation = step("sub", x, ops.reduce(x, "mean", [2], True))
    variance = ops.reduce(step("power", deviation, 2), "mean", [2], True)
    return step("div", deviation, step("sqrt", step("add", variance, 0.1)))


def test_layer_norm():
    assert checked(layer_norm, noise(4, 4, 4)) == ["layer_norm"]


def attention(q, k, v, mask, guard):
    scores = step("div", ops.matmul(step("mul", q, 0.5), ops.swap_last_axes(k)), 2)
    weights = ops.softmax(step("add", scores, mask), -1)
    if guard:
        weights = ops.where(step("isnan", weights), scalar(0, F32), weights)
    return ops.matmul(weights, v)


ATTENTION_INPUTS = [noise(2, 6, 6, seed=seed) for seed in range(4)]


@pytest.mark.parametrize("guard", [False, True])
def test_attention_keeps_the_meaning_of_undefined_rows(device, guard):
    q, k, v, mask = (array.copy() for array in ATTENTION_INPUTS)
    mask[0, 1] = -np.inf
    q[:, 3, 0] = np.nan
    v[1, 2, 4] = np.inf
    graph = graph_of(lambda *x: attention(*x, guard=guard), q, k, v, mask)
    assert launches(graph, [q, k, v, mask]) == ["attention"]
    assert_close(on_device(graph, [q, k, v, mask], device), as_written(graph, [q, k, v, mask]))


@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min, -3.0])
def test_attention_whose_mask_fills_in_a_number(device, fill):
    def model(q, k, v, hidden):
        scores = ops.where(hidden, scalar(fill, F32), ops.matmul(q, ops.swap_last_axes(k)))
        return ops.matmul(ops.softmax(scores, -1), v)

    arrays = [*ATTENTION_INPUTS[:3], ~np.tri(6, k=-1, dtype=bool)]  # the first row sees nothing
    graph = graph_of(model, *arrays)
    assert launches(graph, arrays) == ["eq", "attention"]
    assert_close(on_device(graph, arrays, device), as_written(graph, arrays))


@pytest.mark.parametrize(("shape", "left"), [((8, 1, 1), "conv"), ((8,), "conv + mul + add")])
def test_a_batch_norm_is_folded_only_along_the_channels(shape, left):
    def model(x):
        y = step("mul", conv(x, noise(8, 8, 1, 1)), constant(noise(*shape, seed=1)))
        return step("add", y, constant(noise(*shape, seed=2)))

    assert checked(model, noise(1, 8, 8, 8)) == [left]


def test_counting_stays_exact_under_a_scale(device):
    mask = np.ones((1, 64, 24, 24), np.float32)
    mask[..., 5:15, 5:15] = 0
    graph = graph_of(lambda x: step("div", conv(x, np.ones((64, 64, 3, 3), "f"), 1), 576), mask)
    (share,) = on_device(graph, [mask], device)
    assert not share[..., 6:14, 6:14].any()
    assert (share[..., 16:23, 1:23] == 1).all()


@pytest.mark.parametrize("block", [2, 3])
def test_a_pixel_shuffle_is_one_copy(block):
    def model(x):
        y = conv(x, noise(16 * block**2, 8, 1, 1))
        blocks = ops.transpose(ops.reshape(y, (2, 16, block, block, 5, 7)), (0, 1, 4, 2, 5, 3))
        return conv(ops.reshape(blocks, (2, 16, 5 * block, 7 * block)), noise(8, 16, 1, 1))

    assert checked(model, noise(2, 8, 5, 7)).count("copy") == 1


def test_splits_and_concats_are_free():
    def block(x):
        y = conv(x, noise(16, 8, 1, 1))
        halves = [ops.cut(y, 1, slice(8)), ops.cut(y, 1, slice(8, 16))]
        joined = ops.concat([*halves, conv(halves[1], noise(8, 8, 3, 3), 1)], 1)
        grown = ops.concat([*halves, joined], 1)
        return conv(grown, noise(8, 40, 1, 1))

    assert checked(block, noise(1, 8, 5, 5)).count("copy") == 1  # `y` is needed in two places


def test_siblings_share_a_launch_and_a_step_crosses_views():
    def model(x):
        q, k = (ops.matmul(x, constant(noise(8, 8, seed=seed))) for seed in (1, 2))
        y = ops.transpose(
            ops.matmul(ops.matmul(q, ops.swap_last_axes(k)), constant(noise(5, 6))), [0, 2, 1]
        )
        return ops.transpose(step("relu", y), [0, 2, 1])

    assert checked(model, noise(2, 5, 8)) == ["matmul", "matmul", "matmul + relu"]


def test_passes_take_linear_time():
    def calls(length):
        def model(x):
            for i in range(length // 4):
                x = ops.reshape(
                    ops.transpose(step("add", step("mul", x, 1.001), i), [1, 0]), (4, 6)
                )
            return x

        graph = graph_of(model, x := noise(4, 6))
        with cProfile.Profile() as profile:
            launches(graph, [x])
        return pstats.Stats(profile).total_calls

    assert calls(2_000) < 11 * calls(200)
