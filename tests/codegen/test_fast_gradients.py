"""The backward passes of a convolution with `algorithm` and `post_ops`."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from placement import LAYOUTS, assert_same, normal, placed, results
from tolerances import F32_SUM

import dnnlpy as dn
from dnnlpy._graph.graph import Graph, Value, node_of
from dnnlpy._graph.passes.algorithms import choose_algorithms
from dnnlpy._primitives import options as parsers
from dnnlpy._runtime import threads
from dnnlpy.codegen._schedule import Schedule
from dnnlpy.tuning._choose import forcing

WINOGRAD = {"algorithm": "winograd", "device": "cpu"}  # only the CPU has these kernels


def relative_error(actual, expected):
    return np.abs(actual - expected).max() / np.abs(expected).max()


@st.composite
def layers(draw, channels, weight_shape):
    """A source, a gradient and the padding between them."""
    sizes = draw(st.tuples(st.integers(1, 3), st.integers(5, 24), st.integers(5, 24)))
    padding = [[draw(st.integers(-1, 4)) for _ in range(2)] for _ in range(2)]
    x = normal((sizes[0], channels, *sizes[1:]))
    parts = zip(sizes[1:], padding, weight_shape[2:], strict=True)
    spatial = [size + sum(pair) - taps + 1 for size, pair, taps in parts]
    return x, normal((sizes[0], weight_shape[0], *spatial), seed=2), padding


@settings(max_examples=20)
@given(data=st.data())
def test_winograd_gradient_of_the_source(data):
    layout = data.draw(st.sampled_from(["plain", "channels_last"]))
    w = placed(normal((37, 35, 3, 3), seed=1), layout, data.draw(st.booleans()))
    x, grad, padding = data.draw(layers(35, w.shape))
    grad = placed(grad, layout, data.draw(st.booleans()))
    expected = dn.conv_backward_data(grad, w, x.shape, padding=padding, device="reference")
    out = data.draw(results(expected, (layout,)))
    dn.conv_backward_data(grad, w, x.shape, padding=padding, out=out, **WINOGRAD)
    assert relative_error(out, expected) < 2 * F32_SUM


def test_gradient_of_the_source_is_infinite_where_the_direct_one_is():
    w = placed(normal((37, 35, 3, 3), seed=1), "channels_last")
    grad = placed(normal((1, 37, 12, 12)), "channels_last")
    grad[0, 3, 5, 6] = np.inf
    direct = dn.conv_backward_data(grad, w, (1, 35, 12, 12), padding=1, device="reference")
    fast = dn.conv_backward_data(grad, w, direct.shape, padding=1, **WINOGRAD)
    finite = np.isfinite(direct)
    assert_same(fast[~finite], direct[~finite])
    assert relative_error(fast[finite], direct[finite]) < 2 * F32_SUM


def test_post_ops_follow_the_gradient_of_the_source(device):
    w, grad, residual = normal((8, 16, 3, 3)), normal((2, 8, 5, 5)), normal((2, 16, 9, 9))
    options = {"stride": 2, "padding": 1, "device": device}
    plain = dn.conv_backward_data(grad, w, residual.shape, **options)
    post_ops = [dn.post.add(residual), dn.post.relu()]
    fused = dn.conv_backward_data(grad, w, residual.shape, post_ops=post_ops, **options)
    assert_same(fused, np.maximum(plain + residual, 0))


@pytest.mark.parametrize("place", ["cpu", "reference"])
def test_insisting_where_winograd_does_not_apply(place):
    x, grad, w = normal((1, 4, 9, 9)), normal((1, 4, 5, 5)), normal((4, 4, 3, 3))
    options = {"algorithm": "winograd", "device": place}
    with pytest.raises(ValueError, match="winograd"):
        dn.conv_backward_data(grad, w, x.shape, stride=2, padding=1, **options)
    with pytest.raises(ValueError, match="winograd"):
        dn.conv_backward_weights(x, grad, w.shape, dilation=2, **options)


def test_a_model_settles_the_algorithm():
    def gradients(x, grad, w):
        options = {"padding": 1, "algorithm": "auto"}
        grad_w, _ = dn.conv_backward_weights(x, grad, w.shape, **options)
        return dn.conv_backward_data(grad, w, x.shape, **options), grad_w

    x, grad = (placed(normal((4, 64, 16, 16), seed=i), "channels_last") for i in range(2))
    w = normal((64, 64, 3, 3))
    model = dn.compile(gradients, device="cpu", algorithm="direct")
    assert "winograd" not in str(model.profile(x, grad, w))
    expected, _ = dn.conv_backward_weights(x, grad, w.shape, padding=1, device="cpu")
    assert_same(model(x, grad, w)[1], expected)
    assert "winograd" in str(dn.compile(gradients, device="cpu").profile(x, grad, w))


@pytest.mark.parametrize("read", [["dst"], ["dst", "grad_bias"]])
def test_a_graph_computes_the_gradient_of_a_bias_only_if_it_is_read(read):
    layer = parsers.conv_backward_weights(
        (4, 4, 1), "auto", transposed=False, stride=1, padding=0, dilation=1, groups=1,
        dtype=None, layout=None,
    )  # fmt: skip
    x = Value((1, 4, 9), np.dtype("float32"))
    node = node_of(layer, {"src": x, "grad": x})
    (kept,) = choose_algorithms(Graph((x,), tuple(map(node.result, read))), "auto").nodes()
    assert list(kept.results) == read


@settings(max_examples=20)
@given(data=st.data())
def test_winograd_gradient_of_the_weights(data):
    shape = 37, 35, 3, 3
    layout = data.draw(st.sampled_from(["plain", "channels_last"]))
    x, grad, padding = data.draw(layers(35, shape))
    x, grad = (placed(array, layout, data.draw(st.booleans())) for array in (x, grad))
    expected = dn.conv_backward_weights(x, grad, shape, padding=padding, device="reference")
    out = data.draw(results(expected[0])), data.draw(results(expected[1], ["plain"]))
    dn.conv_backward_weights(x, grad, shape, padding=padding, out=out, **WINOGRAD)
    assert relative_error(out[0], expected[0]) < F32_SUM


@pytest.mark.parametrize(
    ("src", "weights", "options"),
    [
        ((8, 64, 56, 56), (64, 64, 3, 3), {}),
        ((8, 512, 7, 7), (512, 512, 3, 3), {}),
        ((9, 64, 256, 256), (64, 64, 3, 3), {}),  # so long that it transforms back on the way
        ((2, 160, 14, 14), (128, 80, 3, 3), {"groups": 2}),
        ((2, 32, 27, 28), (32, 32, 3, 3), {"stride": 2}),
        ((2, 32, 27, 28), (32, 32, 1, 5), {"stride": (2, 1)}),
        ((1, 32, 9, 10, 11), (32, 32, 3, 3, 3), {}),
    ],
)
def test_error_of_the_gradient_of_the_weights(src, weights, options):
    """The source is positive, as after a ReLU. Two of the gradients are then made infinite."""
    x = placed(np.abs(normal(src)), "channels_last")
    options = {"padding": 1, **options}
    shape = dn.Convolution(x, np.ones(weights, "f"), device="reference", **options).result_spec()
    grad = placed(normal(shape.shape, seed=1), "channels_last")
    grad[0, 3, 2, 0] = x[-1, 5, 4, -1] = np.inf
    expected, _ = dn.conv_backward_weights(x, grad, weights, device="cpu", **options)
    actual, _ = dn.conv_backward_weights(x, grad, weights, **options, **WINOGRAD)
    finite = np.isfinite(expected)
    assert 0.9 < finite.mean() < 1
    assert_same(actual[~finite], expected[~finite])
    assert relative_error(actual[finite], expected[finite]) < F32_SUM


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_weights_are_transformed_alike_inside_the_kernel_and_before_it(layout):
    """The two passes find different axes of the same weights dense."""
    x = placed(normal((2, 150, 9, 10)), "channels_last")
    w = placed(normal((150, 150, 3, 3), seed=1), layout)
    packed = Schedule.of("winograd", rows=6, vectors=2, block=7, tile_d=1, tile_h=2, tile_w=2)
    for run in (partial(dn.conv, x, w), partial(dn.conv_backward_data, x, w, x.shape)):
        with forcing(packed):
            before = run(padding=1, **WINOGRAD)
        with forcing(packed.but(fused=1)):
            assert_same(run(padding=1, **WINOGRAD), before)
        assert relative_error(before, run(padding=1, device="reference")) < F32_SUM


@pytest.mark.parametrize(
    ("channels", "weights", "algorithm"),
    [
        (3, (64, 3, 7, 7), "direct"),
        (64, (64, 64, 3, 3), "winograd"),
        (64, (64, 1, 3, 3), "direct"),
    ],
)
def test_sliced_sums_do_not_depend_on_the_threads(channels, weights, algorithm):
    x = placed(normal((4, channels, 64, 64)), "plain" if channels == 3 else "channels_last")
    grad = placed(normal((4, 64, 64, 64), seed=1), "channels_last")
    options = {"padding": "same", "groups": channels // weights[1]}
    expected = dn.conv_backward_weights(x, grad, weights, device="reference", **options)
    found = []
    for count in (1, 7):
        with threads.exactly(count):
            found.append(
                dn.conv_backward_weights(
                    x, grad, weights, algorithm=algorithm, device="cpu", **options
                )
            )
    for alone, shared, exact in zip(*found, expected, strict=True):
        assert_same(alone, shared)
        assert relative_error(alone, exact) < F32_SUM


def test_a_graph_fuses_steps_into_the_gradient_of_a_pooling(device):
    x = placed(normal((2, 32, 9, 9)), "channels_last")
    grad, indices = dn.max_pool(x, 3, stride=2, return_indices=True, device=device)

    def gradient(x, grad, indices):
        return dn.max_pool_backward(grad, indices, x.shape, 3, stride=2, device=device) + x

    model = dn.compile(gradient, device=device)
    assert model.profile(x, grad, indices)[0].operators == "max_pool_backward + add"
    assert_same(model(x, grad, indices), gradient(x, grad, indices))
