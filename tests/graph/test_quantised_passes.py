"""The passes for quantised graphs, against the same graphs as they were written.

With scales that are powers of two, float32 rounds nothing in these small layers and ties are
common, so every byte must agree. With other scales, a rare near-tie may land one step away.
"""

import numpy as np
import pytest

from dnnlpy._graph import ops
from dnnlpy._graph.compiled import CompiledGraph
from dnnlpy._graph.evaluate import evaluate
from dnnlpy._graph.graph import Graph, Value, apply, constant, scalar
from dnnlpy._graph.pipeline import optimise
from dnnlpy._graph.settings import Settings
from dnnlpy._graph.text import operators
from dnnlpy._primitives.arrays import locate
from dnnlpy._problems import conv, pool
from dnnlpy._problems.gemm import Matmul
from dnnlpy._problems.tensor import Spec, dense
from dnnlpy._problems.types import BYTES, F32, S8, S32, U8
from dnnlpy._problems.window import Window
from dnnlpy.codegen._arch import Arch
from dnnlpy.codegen._target import Target

SEEDS = range(8)
SHAPE = (2, 8, 9, 7)


def window(stride=1, padding=0):
    return Window.parse(stride=stride, padding=padding, dilation=1)


def convolution(x, w, stride=1, padding=0, groups=1, transposed=False, **others):
    layer = conv.Forward(window(stride, padding), groups, transposed, ops.DEFAULT, (), "direct")
    return apply(layer, src=x, weights=w, **others)


def pooled(x, kind, kernel, padding, count_padding=False):
    layer = pool.Forward(
        kind, (kernel,) * 2, window(2, padding), count_padding, ops.DEFAULT, (), False
    )
    return apply(layer, src=x)


class Writer:
    """Writes a graph with random types, scales and zero points."""

    def __init__(self, seed, is_dyadic=True, dtype=None):
        self.rng = np.random.default_rng(seed)
        self.is_dyadic = is_dyadic
        self.dtype = dtype
        self.arrays = {}

    def bytes(self, shape=(), dtype=None):
        dtype = dtype or self.dtype or BYTES[self.rng.integers(2)]
        limits = np.iinfo(dtype)
        return np.asarray(self.rng.integers(limits.min, limits.max + 1, shape), dtype)

    def scale(self, size, shape=()):
        exponents = self.rng.integers(-1, 1, shape) if self.is_dyadic else -self.rng.random(shape)
        return constant(np.asarray(size * 2.0**exponents, F32))

    def coding(self, size):
        middle = self.bytes() // 2
        return self.scale(size), constant(
            np.asarray(middle + 64 * (middle.dtype == U8), middle.dtype)
        )

    def given(self, array):
        value = Value(array.shape, array.dtype)
        self.arrays[value] = array
        return value

    def input(self, shape=SHAPE, coding=None):
        scale, zero_point = coding or self.coding(2**-4)
        return ops.dequantize(self.given(self.bytes(shape, zero_point.dtype)), scale, zero_point)

    def weights(self, shape, axis=None, zero_point=None, dtype=S8):
        factors = () if axis is None else [n if i == axis else 1 for i, n in enumerate(shape)]
        zero_point = constant(np.asarray(0 if zero_point is None else zero_point, dtype))
        stored = constant(self.bytes(shape, dtype))
        return ops.dequantize(stored, self.scale(2**-8, factors), zero_point)

    def bias(self, count):
        """Neither its scale nor its zero point is that of any sum."""
        stored = constant(self.rng.integers(-500, 500, count).astype(S32))
        return ops.dequantize(stored, self.scale(2**-7, (count,)), scalar(17, S32))

    def encoded(self, x, size=2**-3):
        return ops.quantize(x, *self.coding(size))

    def rounded(self, x, size=2**-3, coding=None):
        coding = coding or self.coding(size)
        return ops.dequantize(ops.quantize(x, *coding), *coding)

    def check(self, result, device=None):
        """Compares, and gives the nodes that the passes left."""
        graph = Graph(tuple(self.arrays), (result,))
        optimised = optimise(graph, Settings(), Target(Arch.cpu))
        (expected,) = evaluate(graph.outputs, self.arrays)
        found = self._run(graph, device) if device else evaluate(optimised.outputs, self.arrays)[0]
        assert len(np.unique(expected)) > 8
        if self.is_dyadic:
            np.testing.assert_array_equal(found, expected, strict=True)
        else:
            distances = np.abs(found.astype(int) - expected)
            assert distances.max() <= 1
            assert distances.mean() < 0.005
        return optimised.nodes()

    def _run(self, graph, device):
        ends = ([dense(Spec(v.shape, v.dtype)) for v in each] for each in graph)
        found = np.empty(graph.outputs[0].shape, graph.outputs[0].dtype)
        CompiledGraph(graph, *ends, locate(device, ()), Settings()).bind().run(
            list(self.arrays.values()), [found]
        )
        return found


@pytest.fixture(params=[True, False], ids=["dyadic", "any_scales"])
def writers(request):
    return [Writer(seed, request.param) for seed in SEEDS]


@pytest.fixture
def exact_writers():
    return [Writer(seed) for seed in SEEDS]


def layers_read(nodes):
    """The types of the sources of the convolutions and products."""
    layers = (node for node in nodes if isinstance(node.operation, conv.Forward | Matmul))
    return {layer.inputs["src"].dtype for layer in layers}


def holds_only_bytes(nodes):
    return all(node.result().dtype in BYTES for node in nodes)


def gemm(w):
    """As ONNX's, with transposed weights and both factors."""
    product = ops.matmul(w.input((9, 20)), ops.swap_last_axes(w.weights((12, 20), axis=0)))
    return ops.step("add", ops.step("mul", product, -0.5), ops.step("mul", w.bias(12), 2))


LAYERS = {
    "per_tensor": lambda w: convolution(w.input(), w.weights((6, 8, 3, 3)), padding=1),
    "per_channel": lambda w: convolution(w.input(), w.weights((6, 8, 1, 1), 0), bias=w.bias(6)),
    "depthwise": lambda w: convolution(w.input(), w.weights((8, 1, 3, 3), 0), 2, 1, groups=8),
    "transposed": lambda w: convolution(w.input(), w.weights((8, 3, 3, 3), 1), 2, 1, 2, True),
    "centred_unsigned": lambda w: convolution(w.input(), w.weights((6, 8, 1, 1), 0, 128, U8)),
    "weight_zero_points": lambda w: convolution(
        w.input(), w.weights((6, 8, 3, 3), 0, w.bytes((6, 1, 1, 1), S8) // 4), padding=1
    ),
    "negative_weight_scale": lambda w: ops.matmul(
        w.input(), ops.dequantize(constant(w.bytes((7, 5), S8)), w.scale(-(2**-7)), scalar(3, S8))
    ),
    "gemm": gemm,
    "two_activations": lambda w: ops.step("div", ops.matmul(w.input(), w.input((2, 8, 7, 5))), 8),
    "unit_scale": lambda w: ops.step(
        "div", ops.matmul(w.input((9, 7), (scalar(1, F32), scalar(9, U8))), w.weights((7, 5))), 32
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_between_bytes_is_one_node(name, writers):
    for w in writers:
        nodes = w.check(w.encoded(LAYERS[name](w)))
        assert len(nodes) == 1
        assert layers_read(nodes) <= set(BYTES)


def test_a_sum_that_int32_cannot_hold_stays_in_floats():
    w = Writer(0)
    unit = scalar(1, F32), scalar(0, U8)
    x = ops.dequantize(w.given(np.full((1, 2**16), 255, U8)), *unit)
    weights = ops.dequantize(constant(np.tile(np.arange(240, 256, dtype=U8), (2**16, 1))), *unit)
    assert layers_read(w.check(ops.matmul(x, weights))) == {F32}


@pytest.mark.parametrize(
    ("step", "scale", "zero_point", "is_implied"),
    [
        (("relu", 0, 0), 2**-4, U8.type(0), True),
        (("relu", 0, 0), 2**-4, S8.type(-128), True),
        (("relu", 0, 0), 2**-4, U8.type(7), False),
        (("relu", 0, 0), -(2**-4), U8.type(255), True),
        (("relu", 0, 0), -(2**-4), S8.type(0), False),
        (("clip", 0, 6), 2**-6, U8.type(0), True),
        (("clip", 0, 6), 2**-4, U8.type(0), False),
        (("clip", -1.03, 2.51), -(2**-4), S8.type(5), False),
    ],
)
def test_a_relu_or_clip_is_dropped_only_where_saturation_implies_it(
    step, scale, zero_point, is_implied
):
    w = Writer(1)
    op, alpha, beta = step
    clipped = ops.step(op, LAYERS["per_tensor"](w), alpha=alpha, beta=beta)
    (node,) = w.check(ops.quantize(clipped, scalar(scale, F32), constant(np.array(zero_point))))
    assert ("clip" not in operators(node.operation)) == is_implied


def test_a_residual_is_added_in_the_epilogue_after_the_layer_has_rounded(exact_writers):
    for w in exact_writers:
        x = w.input()
        branch = w.rounded(convolution(x, w.weights((8, 8, 3, 3), 0), padding=1), 2**-4)
        assert len(w.check(w.encoded(ops.step("relu", ops.step("sub", x, branch))))) == 1


def test_an_addition_of_bytes_is_one_node(writers):
    for w in writers:
        assert len(w.check(w.encoded(ops.step("add", w.input(), w.input()), 2**-2))) == 1


def silu(w, x):
    return ops.step("mul", x, w.rounded(ops.step("logistic", x), 2**-7))


@pytest.mark.parametrize(
    "function", [silu, lambda w, x: ops.step("relu", x, alpha=0.1), lambda w, x: x]
)
def test_a_function_of_bytes_is_one_exact_table(function):
    for seed in SEEDS:
        w = Writer(seed, is_dyadic=False)
        result = w.encoded(function(w, w.input()), 2**-4)
        w.is_dyadic = True  # no byte may differ, whatever the scales
        (node,) = w.check(result)
        assert "lookup" in operators(node.operation)


MOVES = {
    "max_pool": lambda w, x: pooled(x, "max", 3, 1),
    "views": lambda w, x: ops.reshape(
        ops.transpose(ops.cut(x, 1, slice(1, 7)), [0, 2, 3, 1]), [-1]
    ),
    "nearest": lambda w, x: ops.resample(x, {2: np.arange(18)[:, None] // 2}),
    "zeros": lambda w, x: ops.pad(x, [(0, 0), (0, 0), (1, 2), (0, 1)], scalar(0, F32)),
    "reflection": lambda w, x: ops.pad(x, [(0, 0), (0, 0), (1, 2), (0, 1)], "reflect"),
    "concat": lambda w, x: ops.concat([x, w.input(), x], 1),
}


@pytest.mark.parametrize("name", MOVES)
def test_moves_keep_bytes(name, writers):
    for w in writers:
        assert holds_only_bytes(w.check(w.encoded(MOVES[name](w, w.input()))))


def test_a_maximum_under_a_negative_scale_is_not_that_of_the_bytes():
    for before, after in ((-1, 1), (1, -1), (-1, -1)):
        w = Writer(0)
        x = w.input(coding=(scalar(before / 8, F32), scalar(100, U8)))
        w.check(ops.quantize(pooled(x, "max", 2, 0), scalar(after / 4, F32), scalar(120, U8)))


@pytest.mark.parametrize(
    ("fill", "is_folded"), [(0, True), (0.5, False), (2**-9, False), (64, False)]
)
def test_only_padding_with_the_zero_point_joins_the_convolution(fill, is_folded, exact_writers):
    for w in exact_writers:
        padded = ops.pad(w.input(), [(0, 0), (0, 0), (1, 2), (0, 1)], scalar(fill, F32))
        nodes = w.check(convolution(padded, w.weights((6, 8, 2, 2))))
        assert (len(nodes) == 1) == is_folded


HALVES = np.full((8, 2), 0.5, F32)
PAIRS = np.arange(8)[:, None] + [0, 1]
AVERAGES = {
    "mean": lambda x: ops.reduce(x, "mean", [1]),
    "pool": lambda x: pooled(x, "avg", 2, 1),
    "pool_that_counts_padding": lambda x: pooled(x, "avg", 2, 1, count_padding=True),
    "linear_resize": lambda x: ops.resample(x, {2: PAIRS}, {2: HALVES}),
    "weights_that_are_no_average": lambda x: ops.resample(x, {2: PAIRS}, {2: HALVES / 2}),
}


@pytest.mark.parametrize("name", AVERAGES)
def test_averages(name, exact_writers):
    for w in exact_writers:
        assert len(w.check(w.encoded(AVERAGES[name](w.input())))) <= 2


def random_network(w, depth):
    def layer(x):
        kernel = int(w.rng.choice([1, 3]))
        groups = int(w.rng.choice([1, 2, 8]))
        weights = w.weights((8, 8 // groups, kernel, kernel), 0)
        return convolution(x, weights, padding=kernel // 2, groups=groups, bias=w.bias(8))

    def earlier():
        return values[w.rng.integers(len(values))]

    choices = [
        layer,
        lambda x: ops.step("relu", layer(x)),
        lambda x: silu(w, x),
        lambda x: ops.step("add", x, earlier()),
        lambda x: ops.step("mul", x, w.rounded(ops.step("logistic", earlier()), 2**-7)),
        lambda x: ops.cut(ops.concat([x, earlier()], 1), 1, slice(3, 11)),
    ]
    values = [w.input()]
    for choice in w.rng.integers(len(choices), size=depth):
        values.append(w.rounded(choices[choice](values[-1])))
    return ops.step("add", values[-1], values[0])


@pytest.mark.parametrize("seed", range(40))
def test_random_networks(seed):
    w = Writer(seed)
    assert F32 not in layers_read(w.check(random_network(w, depth=7)))


@pytest.mark.parametrize(
    ("dtype", "planes", "channels", "kernel", "stride"), [(U8, 3, 48, 3, 2), (S8, 2, 21, 5, 1)]
)
def test_a_mobile_block_on_the_device(dtype, planes, channels, kernel, stride, device):
    """A first layer from planes, a table in an epilogue, a depthwise layer and a residual."""
    for size in ((37, 50), (3, 4)):
        w = Writer(2, dtype=dtype)
        image = w.input((2, planes, *size))
        x = w.rounded(convolution(image, w.weights((channels, planes, 3, 3), 0), padding=1))
        x = w.rounded(silu(w, x), 2**-4)
        weights = w.weights((channels, 1, kernel, kernel), 0)
        x = w.rounded(convolution(x, weights, stride, kernel // 2, channels))
        branch = w.rounded(convolution(x, w.weights((channels, channels, 1, 1), 0)), 2**-2)
        w.check(w.encoded(ops.step("add", x, branch), 2**-1), device)


@pytest.mark.parametrize("arch", [None, "unknown"])
def test_each_entry_of_a_table_on_the_device(arch, device, monkeypatch):
    if arch:
        monkeypatch.setenv("DNNLPY_ARCH", arch)
    w = Writer(0)
    stored = w.given(np.resize(np.arange(-128, 128), 1000).astype(S8))
    wave = ops.step("sin", ops.dequantize(stored, scalar(1, F32), scalar(3, S8)))
    w.check(ops.quantize(wave, scalar(2**-7, F32), scalar(128, U8)), device)


def test_a_zero_point_that_is_known_only_at_run_time(device):
    """The inner axis takes several steps, and the sums are too large for float32 to hold."""
    w = Writer(0)
    zero_point = ops.cast(w.given(np.array(251, U8)), S32)
    a = w.given(w.bytes((7, 3000), U8) // 16)
    b = constant(np.abs(w.bytes((3000, 70), S8) // 2) + S8.type(60))
    sums = apply(Matmul(ops.DEFAULT, ()), src=a, weights=b, src_zero_point=zero_point)
    nodes = w.check(ops.cast(sums, F32), device)
    assert "src_zero_uint8" in nodes[-1].inputs
