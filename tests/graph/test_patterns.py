"""Each pattern is recognised, and what only looks like it is not."""

import cProfile
import math
import pstats

import numpy as np
import pytest
from graph_checks import as_placed, as_written, assert_close, graph_of, launches, on_device

from dnnlpy._graph import ops
from dnnlpy._graph.graph import apply, constant, scalar
from dnnlpy._graph.ops import step
from dnnlpy._primitives import options
from dnnlpy._problems.norm import GroupNorm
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


def layer_norm(x, mean_axis=2, axis=2, power=2, swapped=False, keep=True, eps_outside=False):
    mean = ops.reduce(x, "mean", [mean_axis], keep)
    deviation = step("sub", mean, x) if swapped else step("sub", x, mean)
    variance = ops.reduce(step("power", deviation, power), "mean", [axis], keep)
    if eps_outside:
        return step("div", deviation, step("add", step("sqrt", variance), 0.1))
    return step("div", deviation, step("sqrt", step("add", variance, 0.1)))


def test_layer_norm():
    assert checked(layer_norm, noise(4, 4, 4)) == ["layer_norm"]


@pytest.mark.parametrize(
    "change",
    [{"mean_axis": 1}, {"power": 4}, {"swapped": True}, {"keep": False}, {"eps_outside": True}],
    ids=str,
)
def test_what_only_looks_like_a_layer_norm(change):
    assert len(checked(lambda x: layer_norm(x, **change), noise(4, 4, 4))) > 1


@pytest.mark.parametrize(("grouped", "fused"), [((2, 4, -1), True), ((1, 4, -1), False)])
def test_group_norm_by_way_of_instance_norm(grouped, fused):
    def model(x):
        norm = GroupNorm(ops.DEFAULT, (), 4, 1e-5)
        y = apply(norm, src=ops.reshape(x, grouped), scale=constant(noise(4)))
        return ops.reshape(y, x.shape)

    x = np.moveaxis(noise(2, 3, 3, 8), -1, 1)
    assert (checked(model, x)[0] == "group_norm") == fused


@pytest.mark.parametrize(
    ("divisor", "shift", "half", "fused"),
    [(math.sqrt(2), 1, 0.5, True), (1.4, 1, 0.5, False), (math.sqrt(2), 2, 0.5, False),
     (math.sqrt(2), 1, 0.25, False), (-math.sqrt(2), 1, 0.5, False)],
)  # fmt: skip
@pytest.mark.parametrize("half_first", [False, True])
def test_gelu(divisor, shift, half, fused, half_first):
    def gelu(x):
        gate = step("add", step("erf", step("div", x, divisor)), shift)
        if half_first:
            return step("mul", step("mul", x, half), gate)
        return step("mul", step("mul", x, gate), half)

    assert (checked(gelu, noise(50)) == ["gelu_erf"]) == fused


@pytest.mark.parametrize(("power", "fused"), [(3, True), (2, False)])
def test_gelu_by_tanh(power, fused):
    def gelu(x):
        inner = step("add", x, step("mul", step("power", x, power), 0.044715))
        gate = step("add", step("tanh", step("mul", inner, math.sqrt(2 / math.pi))), 1)
        return step("mul", step("mul", x, 0.5), gate)

    assert (checked(gelu, noise(50)) == ["gelu_tanh"]) == fused


@pytest.mark.parametrize(("sum_axis", "fused"), [(1, True), (0, False)])
@pytest.mark.parametrize("log", [False, True])
def test_softmax(sum_axis, fused, log):
    def softmax(x):
        shifted = step("sub", x, ops.reduce(x, "max", [1], True))
        total = ops.reduce(step("exp", shifted), "sum", [sum_axis], True)
        if log:
            return step("sub", shifted, step("log", total))
        return step("div", step("exp", shifted), total)

    assert (checked(softmax, noise(5, 5)) == ["softmax"]) == fused


def attention(q, k, v, mask, axis=-1, swapped=False, scale_mask=False, guard=False, divide=False):
    scores = ops.matmul(step("mul", q, 0.5), ops.swap_last_axes(k))
    scores = step("div", scalar(2, F32), scores) if divide else step("div", scores, 2)
    scores = step("add", scores, mask)
    weights = ops.softmax(step("mul", scores, 3) if scale_mask else scores, axis)
    if guard:
        weights = ops.where(step("isnan", weights), scalar(0, F32), weights)
    return ops.matmul(v, weights) if swapped else ops.matmul(weights, v)


ATTENTION_INPUTS = [noise(2, 6, 6, seed=seed) for seed in range(4)]


@pytest.mark.parametrize(
    "change", [{"axis": 1}, {"swapped": True}, {"scale_mask": True}, {"divide": True}], ids=str
)
def test_what_only_looks_like_attention(change):
    assert "attention" not in checked(lambda *x: attention(*x, **change), *ATTENTION_INPUTS)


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


def test_an_infinite_scale_is_not_folded():
    def model(x):
        return step("mul", conv(x, noise(8, 8, 1, 1)), math.inf)

    assert checked(model, noise(1, 8, 4, 4)) == ["conv + mul"]


def test_counting_stays_exact_under_a_scale(device):
    mask = np.ones((1, 64, 24, 24), np.float32)
    mask[..., 5:15, 5:15] = 0
    graph = graph_of(lambda x: step("div", conv(x, np.ones((64, 64, 3, 3), "f"), 1), 576), mask)
    (share,) = on_device(graph, [mask], device)
    assert not share[..., 6:14, 6:14].any()
    assert (share[..., 16:23, 1:23] == 1).all()


def test_zero_padding_joins_a_convolution():
    def model(x):
        return conv(ops.pad(x, [(0, 0), (0, 0), (0, 1), (2, 0)], scalar(0, F32)), noise(8, 8, 3, 3))

    assert checked(model, noise(1, 8, 5, 5)) == ["conv"]


@pytest.mark.parametrize("shape", [(1, 8, 32, 33), (2, 8, 600)])
@pytest.mark.parametrize(
    ("shift", "padding", "fused"), [(0, 1, True), (1, 1, False), (0, 0, False)]
)
def test_nearest_upsampling_joins_a_convolution(shape, shift, padding, fused):
    def model(x):
        picks = {axis: (np.arange(2 * n)[:, None] + shift) // 2 % n for axis, n in enumerate(shape)}
        large = ops.resample(x, {axis: table for axis, table in picks.items() if axis > 1})
        return step("relu", conv(large, noise(8, 8, *[3] * (len(shape) - 2)), padding))

    assert ("resample" not in checked(model, noise(*shape))) == fused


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


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "edge", "wrap"])
@pytest.mark.parametrize(("own", "expected"), [(0, ["conv"]), (1, ["resample", "conv"])])
def test_repeating_padding_joins_a_convolution_that_has_none(mode, own, expected):
    def model(x):
        return conv(ops.pad(x, [(0, 0), (0, 0), (1, 7), (2, 0)], mode), noise(8, 8, 3, 3), own)

    assert checked(model, noise(1, 8, 5, 5)) == expected
