"""A direct convolution and the depthwise one after it in one kernel, against the two run apart."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from placement import assert_same, normal, placed
from tolerances import F32_MODEL

import dnnlpy as dn
from dnnlpy import _operations
from dnnlpy._primitives.binding import bind
from dnnlpy._problems import conv
from dnnlpy._problems.chain import ConvChain, input_name
from dnnlpy._problems.epilogue import Step
from dnnlpy._problems.result import Result
from dnnlpy._problems.window import Window
from dnnlpy._runtime.array import geometry
from dnnlpy._runtime.linker import PlacedPlan, link
from dnnlpy.codegen._arch import Arch
from dnnlpy.codegen._cpu.convolution.chain_cuts import chain_length
from dnnlpy.codegen._plan import Place
from dnnlpy.codegen._target import Target


class Layer:
    """A convolution with a bias, and then ReLU6 or the sum with a residual."""

    def __init__(self, shape, residual=None, stride=1, padding=0, dilation=1, groups=1):
        self.options = {"stride": stride, "padding": padding, "dilation": dilation}
        self.groups = groups
        self.arrays = {"weights": normal(shape, seed=1), "bias": normal(shape[0], seed=2)}
        if residual is not None:
            self.arrays["operand0"] = residual

    def __call__(self, x):
        weights, bias, *residual = self.arrays.values()
        post_ops = [dn.post.add(*residual) if residual else dn.post.clip(0, 6)]
        options = {"groups": self.groups, "algorithm": "direct", "device": "cpu", **self.options}
        return dn.conv(x, weights, bias, post_ops=post_ops, **options)

    @property
    def operation(self):
        step = Step("add", ("operand0",)) if "operand0" in self.arrays else Step("clip", (), 0, 6)
        window = Window.parse(**self.options)
        return conv.Forward(window, self.groups, False, Result(None, None), (step,), "direct")


def bound(x, layers, outs=()):
    arrays = {"src": x}
    for i, layer in enumerate(layers):
        arrays |= {input_name(i, name): array for name, array in layer.arrays.items()}
    chain = ConvChain(tuple(layer.operation for layer in layers))
    tensors = {name: geometry(array) for name, array in arrays.items()}
    return bind(chain, tensors, [geometry(out) for out in outs]), arrays


def check(x, layers, threads=2, layout="channels_last", **changes):
    """Compares the chain's bits with those of the layers in turn, and returns its plan."""
    expected = x
    for layer in layers:
        expected = layer(expected)
    out = placed(np.full(expected.shape, np.nan, "f"), layout)
    binding, arrays = bound(x, layers, [out])
    device = dn.empty(1, "f", device="cpu").device
    target = dataclasses.replace(device.target, compute_units=threads, **changes)
    plan = _operations.plan(binding.problem, binding.tensors, target, None)
    names = [*arrays, "dst"]
    program = link(device, target, [PlacedPlan(plan, {n: Place(n) for n in names})], names)
    program.run_on(list(arrays.values()), [out])
    assert_same(out, expected)
    return plan


def block(channels, expanded, kernel=3, **options):
    depthwise = Layer((expanded, 1, kernel, kernel), groups=expanded, **options)
    return [Layer((expanded, channels, 1, 1)), depthwise]


def image(*shape):
    return placed(normal(shape), "channels_last")


def test_a_pair_is_one_launch_with_no_buffer_between():
    layers = block(16, 96, stride=2, padding=((0, 1), (0, 1)))
    plan = check(image(4, 16, 112, 112), layers)
    assert len(plan.launches) == 1
    between = 4 * 96 * 112 * 112 * 4
    assert sum(plan.scratch.values()) < between / 30


@pytest.mark.parametrize(("kernel", "stride", "project"), [(3, 1, True), (5, 2, False)])
@settings(max_examples=25)
@given(data=st.data())
def test_any_size_padding_and_threads(kernel, stride, project, data):
    padding = [[data.draw(st.integers(-1, 6)) for _ in range(2)] for _ in range(2)]
    sizes = data.draw(st.tuples(st.integers(11, 40), st.sampled_from([7, 14, 29, 131, 300])))
    x = image(data.draw(st.integers(1, 2)), 8, *sizes)
    across = {
        "stride": data.draw(st.integers(1, 4)),
        "dilation": data.draw(st.integers(1, 7 // kernel)),
    }
    steps = {"stride": (stride, across["stride"]), "dilation": (1, across["dilation"])}
    layers = block(8, 136, kernel, padding=padding, **steps)
    layers += [Layer((24, 136, 1, 1))] * project
    check(x, layers, threads=data.draw(st.sampled_from([1, 2, 5])))


@pytest.mark.parametrize("dilation", [2, 3])
def test_a_dilated_depthwise_layer(dilation):
    layers = block(8, 136, padding=dilation, dilation=dilation)
    check(image(2, 8, 33, 131), [*layers, Layer((24, 136, 1, 1))])


def test_a_stride_that_skips_rows():
    check(image(2, 8, 33, 29), block(8, 136, padding=2, stride=(4, 1), dilation=(2, 1)))


def test_a_stem_from_planes_to_planes():
    layers = [
        Layer((32, 3, 3, 3), stride=2, padding=1),
        Layer((32, 1, 3, 3), padding=1, groups=32),
        Layer((16, 32, 1, 1), residual=normal((1, 16, 112, 112))),
    ]
    check(placed(normal((1, 3, 224, 224))), layers, layout="plain")


def test_strided_arrays_and_operands_between_the_layers_on_avx2():
    first = Layer((20, 5, 1, 1), residual=normal((2, 20, 23, 17), seed=3))
    second = Layer((20, 1, 3, 3), residual=normal((2, 20, 23, 17), seed=4), padding=1, groups=20)
    x = placed(normal((2, 5, 23, 17)), "reversed")
    check(x, [first, second], layout="every_other", vector_bytes=32, cache_bytes=2**14)


def test_the_reference_runs_the_layers_in_turn():
    x = image(1, 8, 9, 9)
    layers = [*block(8, 136, padding=1), Layer((24, 136, 1, 1))]
    expected = layers[2](layers[1](layers[0](x)))
    binding, arrays = bound(x, layers)
    views = {"dst": np.empty_like(expected)}
    for name, array in arrays.items():
        shape, strides, _ = binding.tensors[name]
        views[name] = np.lib.stride_tricks.as_strided(array, shape, [4 * s for s in strides])
    _operations.run_reference(binding.problem, views)
    np.testing.assert_allclose(views["dst"], expected, atol=F32_MODEL)


@pytest.mark.parametrize(
    ("size", "channels", "arch", "dtype", "length"),
    [
        (56, 24, Arch.cpu, "float32", 3),
        (7, 160, Arch.cpu, "float32", 2),  # bands of so few rows would be mostly halo
        (56, 24, Arch.cpu, "float64", 0),
        (56, 24, Arch.xe2, "float32", 0),
    ],
)
def test_where_a_chain_pays(size, channels, arch, dtype, length):
    layers = [*block(channels, 6 * channels, padding=1), Layer((channels, 6 * channels, 1, 1))]
    binding, _ = bound(np.empty((1, channels, size, size), dtype), layers)
    target = Target(arch, compute_units=2, vector_bytes=64, cache_bytes=2**20)
    assert chain_length(binding.problem.layers, target) == length
