"""Seeded random graphs give the same with every pass as on the reference with none."""

import numpy as np
import pytest
from graph_checks import as_placed, as_written, assert_close, graph_of, on_device

from dnnlpy._graph import ops
from dnnlpy._graph.graph import apply, constant
from dnnlpy._primitives import options
from dnnlpy._problems.norm import GroupNorm
from dnnlpy._problems.types import BF16, BOOL, F16, F32, S32, U8


class RandomGraph:
    """Grows from recent values mostly, but shares values and weights freely. All have rank 4."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.weights = {}
        self.values = []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def noise(self, *shape):
        if shape not in self.weights or self.rng.random() < 0.6:
            self.weights[shape] = constant(self.rng.standard_normal(shape, np.float32))
        return self.weights[shape]

    def alike(self, x, but=None):
        """An earlier value of the same shape, but for one axis."""
        same = [i for i in range(4) if i != but]
        return self.pick(*(v for v in self.values if all(v.shape[i] == x.shape[i] for i in same)))

    def __call__(self, *inputs):
        self.values = list(inputs)
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        for _ in range(self.rng.integers(3, 14)):
            x = self.values[-1] if self.rng.random() < 0.7 else self.pick(*self.values)
            value = self.pick(*kinds, self.add_conv, self.add_constant_step)(x)
            if value.size <= 4000:
                self.values.append(value)
        return [self.values[-1], *(self.pick(*self.values) for _ in range(self.pick(0, 0, 1, 2)))]

    def add_conv(self, x):
        channels, kernel = x.shape[1], self.pick(1, 3)
        groups = self.pick(1, 1, channels)
        layer = options.conv_forward(
            (), algorithm="auto", transposed=False, stride=self.pick(1, 1, 2), padding=kernel // 2,
            dilation=1, groups=groups, dtype=None, layout=None,
        )  # fmt: skip
        columns = channels if groups > 1 else self.pick(channels, 6)
        bias = self.pick({}, {"bias": self.noise(columns)})
        weights = self.noise(columns, channels // groups, kernel, kernel)
        return apply(layer, src=x, weights=weights, **bias)

    def add_pool(self, x):
        layer = options.pool_forward(
            (), kind=self.pick("max", "avg"), kernel=3, stride=1, padding=1, dilation=1,
            ceil_mode=False, count_include_pad=False, dtype=None, layout=None,
        )  # fmt: skip
        return apply(layer, src=x)

    def add_product(self, x):
        return ops.matmul(x, self.noise(x.shape[-1], self.pick(x.shape[-1], 6)))

    def add_constant_step(self, x):
        """Along any axis, which square shapes make easy to mistake for the channels."""
        axis = self.rng.integers(4)
        operand = self.pick(self.noise(x.shape[axis], *[1] * (3 - axis)), self.noise())
        pair = self.pick((x, operand), (operand, x))
        return ops.step(self.pick("add", "mul", "sub", "max"), *pair)

    def add_step(self, x):
        return ops.step(
            self.pick("add", "mul", "sub", "min"),
            *self.pick((x, self.alike(x)), (self.alike(x), x)),
        )

    def add_activation(self, x):
        step = ops.step(self.pick("relu", "tanh", "logistic", "abs"), x)
        return self.pick(step, ops.step("mul", x, step))

    def add_transpose(self, x):
        return ops.transpose(x, self.rng.permutation(4).tolist())

    def add_reshape(self, x):
        flat = ops.reshape(x, self.pick((-1,), (x.shape[0], -1), (-1, x.shape[3])))
        return ops.reshape(ops.step("neg", flat), self.pick(x.shape, self.rng.permutation(x.shape)))

    def add_slice(self, x):
        part = self.pick(slice(None, None, -1), slice(None, None, 2), slice(-2, None), slice(3))
        return ops.cut(x, self.rng.integers(4), part)

    def add_concat(self, x):
        axis = int(self.rng.integers(4))
        middle = x.shape[axis] // 2
        halves = [ops.cut(x, axis, slice(middle)), ops.cut(x, axis, slice(middle, None))]
        parts = self.pick([x], halves, halves[::-1])
        return ops.concat([*parts, self.alike(x, axis)], axis)

    def add_pad(self, x):
        widths = [self.pick((0, 0), (0, 0), (1, 0)) for _ in range(2)] + [(1, 0), (0, 2)]
        zero = constant(np.zeros((), np.float32))
        padded = ops.pad(x, widths, self.pick(zero, zero, self.noise(), "edge"))
        return self.pick(self.add_conv, self.add_pool)(padded)

    def add_reduction(self, x):
        kind = self.pick("mean", "sum", "max")
        return ops.step("sub", x, ops.reduce(ops.step("abs", x), kind, [self.pick(1, 2, 3)], True))

    def add_norm(self, x):
        norm = GroupNorm(ops.DEFAULT, (), self.pick(1, x.shape[1]), 0.1)
        return self.pick(apply(norm, src=x), ops.softmax(ops.step("tanh", x), self.pick(1, 3)))


def case(seed):
    rng = np.random.default_rng(seed)
    shape = [(1, 6, 6, 6), (2, 8, 5, 4), (1, 3, 1, 7)][seed % 3]
    arrays = [rng.standard_normal(shape, np.float32) for _ in range(2)]
    arrays[1] = np.moveaxis(np.moveaxis(arrays[1], 1, -1).copy(), -1, 1)
    return graph_of(RandomGraph(seed), *arrays), arrays


@pytest.mark.parametrize("first", range(0, 1000, 250))
def test_passes_and_layouts(first):
    for seed in range(first, first + 250):
        graph, arrays = case(seed)
        assert_close(as_placed(graph, arrays), as_written(graph, arrays))


@pytest.mark.parametrize("seed", range(1000, 1012))
def test_on_the_device(device, seed):
    graph, arrays = case(seed)
    assert_close(on_device(graph, arrays, device), as_written(graph, arrays))


@pytest.mark.parametrize("narrow", [F16, BF16, S32, U8, BOOL])
def test_a_chain_of_casts_keeps_each_rounding(device, narrow):
    x = np.float32([0, 0.3, 1.7, 2.5, 100.123, 255])
    graph = graph_of(lambda x: ops.step("add", ops.cast(ops.cast(x, narrow), F32), 1), x)
    assert np.array_equal(on_device(graph, [x], device)[0], x.astype(narrow).astype(F32) + 1)
