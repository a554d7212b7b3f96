"""Cases for the passes on quantised graphs.

The scales are powers of two. Then float32 rounds nothing in these small layers, ties are common,
and every byte must agree.
"""

import numpy as np
from pass_cases import (
    GROUPINGS,
    KINDS,
    NO_YES,
    RANKS,
    Case,
    along,
    conv_kinds,
    convolution,
    family,
    groups_of,
    pooling,
    product,
    weight_shape,
)

from dnnlpy._graph import ops
from dnnlpy._graph.graph import constant, node_of, scalar
from dnnlpy._graph.ops import dequantize, quantize, step
from dnnlpy._problems.quantize import DynamicQuantize
from dnnlpy._problems.types import BYTES, F32, S8, S32, U8

CUBE = (4, 4, 4)
BOTH = {"uint8", "int8"}


def coding(draw, dtype, exponent, shape=(), sign=1):
    """A scale near `2 ** exponent` that varies over `shape`, and a zero point near the middle."""
    powers = np.resize(draw.rng.permutation(3), shape) if shape else draw.pick(0, 1)
    zero_point = draw.pick(-9, -2, 5, 12) + 128 * (dtype == U8)
    return constant(np.asarray(sign * 2.0 ** (exponent - powers), F32)), scalar(zero_point, dtype)


def eighths(draw, shape):
    return constant(np.asarray(draw.rng.integers(-40, 40, shape) / 8, F32))


KINDS["keep_bytes"] = {"max_pool", "avg_pool", "mean", "slice", "transpose", "reshape", *BOTH}
PAIRS = np.array([[0, 1], [1, 2], [2, 3], [3, 0]])
WIDTHS = [(0, 0), (1, 0), (1, 2)]
PICKS = {
    "slice": lambda x: ops.cut(x, 1, slice(None, 0, -1)),
    "transpose": lambda x: ops.transpose(x, [1, 2, 0]),
    "reshape": lambda x: ops.reshape(x, (-1, 2)),
    "concat": lambda x: ops.concat([x, x], 1),
    "zeros": lambda x: ops.pad(x, WIDTHS, scalar(0, F32)),
    "reflect": lambda x: ops.pad(x, WIDTHS, "reflect"),
    "odd_fill": lambda x: ops.pad(x, WIDTHS, scalar(0.3, F32)),
    "max_pool": lambda x: pooling(x, "max", 3, 2, 1),
    "empty_windows": lambda x: pooling(x, "max", 1, 1, 1),
    "expand": lambda x: ops.expand(x, (4, *x.shape)),
}
AVERAGES = {
    "mean": lambda x: ops.reduce(x, "mean", [1]),
    "sum": lambda x: ops.reduce(x, "sum", [1]),
    "avg_pool": lambda x: pooling(x, "avg", 2, 2, 1),
    "overhang": lambda x: pooling(ops.cut(x, 2, slice(3)), "avg", 2, 2, 0, True, True),
    "counted_padding": lambda x: pooling(x, "avg", 2, 2, 1, count_padding=True),
    "interpolation": lambda x: ops.resample(x, {2: PAIRS}, {2: np.full((4, 2), 0.5, F32)}),
    "weighted_sum": lambda x: ops.resample(x, {2: PAIRS}, {2: np.full((4, 2), 0.25, F32)}),
}
SCALINGS = {"positive": {}, "negative": {"sign": -1}, "per_channel": {"shape": (4, 1)}}


@family("keep_bytes", move=PICKS | AVERAGES, dtype=BYTES, scaling=SCALINGS)
def after_a_dequantisation(draw, move, dtype, scaling):
    factors = coding(draw, dtype, -3, **SCALINGS[scaling])
    stays = ["odd_fill", "empty_windows", "sum", "counted_padding", "weighted_sum"]
    stays += ["max_pool"] * (scaling == "negative")

    def build(x):
        return (PICKS | AVERAGES)[move](dequantize(x, *factors))

    return Case(build, [draw.bytes(CUBE, dtype)], move not in stays and scaling != "per_channel")


@family("keep_bytes", move=[*PICKS, "mean"], dtype=BYTES, sign=(1, -1))
def before_a_quantisation(draw, move, dtype, sign):
    factors = coding(draw, dtype, -6, sign=sign)
    stays = ["empty_windows", "expand", "mean", *["max_pool"] * (sign < 0)]

    def build(x):
        return quantize((PICKS | AVERAGES)[move](x), *factors)

    return Case(build, [draw.array(CUBE)], move not in stays)


@family("keep_bytes", dtype=BYTES, shape=((), (4, 1), (4,)))
def signed_bytes_become_unsigned(draw, dtype, shape):
    encoding, decoding = coding(draw, dtype, -6, shape), coding(draw, dtype, -6, shape)

    def build(x):
        return dequantize(quantize(x, *encoding), *decoding)

    return Case(build, [draw.array(CUBE)], dtype == S8, 0)


KINDS["sum_bytes"] = conv_kinds() | BOTH


@family("sum_bytes", rank=RANKS, transposed=NO_YES, grouping=GROUPINGS, axis=(None, 0, 1, 2))
def dequantised_convolutions(draw, rank, transposed, grouping, axis):
    """`axis` is the one of the weights along which their scale varies."""
    dtype, weight_type, groups = draw.pick(*BYTES), draw.pick(*BYTES), groups_of(grouping, 4)
    shape = weight_shape(4, 4, groups, (2,) * rank, transposed)
    factors = coding(draw, weight_type, -6, () if axis is None else along(axis, shape))
    weights = dequantize(constant(draw.bytes(shape, weight_type)), *factors)
    own, bias = coding(draw, dtype, -4), draw.pick(None, eighths(draw, (4,)))
    mode = "zeros" if transposed else draw.pick("zeros", "reflect")

    def build(x):
        real = dequantize(x, *own)
        return convolution(
            real, weights, groups, transposed, padding=1, padding_mode=mode, bias=bias
        )

    fires = axis in (None, int(transposed)) or shape[axis] == 1
    return Case(build, [draw.bytes((1, *[4] * (rank + 1)), dtype)], fires)


@family("sum_bytes", axis=(1, 2))
def source_scales_that_vary(draw, axis):
    weights = dequantize(constant(draw.bytes((4, 4, 1), S8)), *coding(draw, S8, -6))
    own = coding(draw, U8, -4, along(axis, CUBE))
    return Case(lambda x: convolution(dequantize(x, *own), weights), [draw.bytes(CUBE, U8)], False)


BIAS_SHAPES = (None, (), (4,), (4, 1), (4, 4))


@family("sum_bytes", rank=(2, 3), axis=(None, 0, -2, -1), bias_shape=BIAS_SHAPES, is_turned=NO_YES)
def dequantised_products(draw, rank, axis, bias_shape, is_turned):
    dtype, weight_type, shape = draw.pick(*BYTES), draw.pick(*BYTES), (4,) * rank
    factors = coding(draw, weight_type, -6, () if axis is None else along(axis, shape))
    weights = dequantize(constant(draw.bytes(shape, weight_type)), *factors)
    weights = ops.swap_last_axes(weights) if is_turned else weights
    own, bias = coding(draw, dtype, -4), None if bias_shape is None else eighths(draw, bias_shape)
    fires = axis is None or axis % rank == rank - 1 - is_turned
    x = draw.bytes(draw.pick((4, 4), CUBE), dtype)
    return Case(lambda x: product(dequantize(x, *own), weights, bias=bias), [x], fires)


@family("sum_bytes", bias_shape=BIAS_SHAPES, bias_type=(S32, F32), dtype=BYTES)
def integer_products(draw, bias_shape, bias_type, dtype):
    """A float bias is rounded with the int32 result, so it must stay in the layer."""
    weights, zero_point = constant(draw.bytes((4, 4), draw.pick(*BYTES))), scalar(3, S32)
    bias = (
        None if bias_shape is None else constant((draw.array(bias_shape) * 900).astype(bias_type))
    )

    def build(x):
        return ops.cast(product(x, weights, bias=bias, src_zero_point=zero_point), F32)

    return Case(build, [draw.bytes(CUBE, dtype)], bias is None or bias_type == S32, 0)


@family("sum_bytes", layer=("product", "conv", "transposed"), dtype=BYTES, most=(40, 127, 255))
def zero_points_for_each_column(draw, layer, dtype, most):
    """Where the differences fit signed bytes, they become the weights."""
    lowest = np.iinfo(dtype).min
    stored = draw.rng.integers(0, most + 1, (4, 4) if layer == "product" else CUBE) + lowest
    zeros = constant((draw.rng.integers(0, most + 1, 4) + lowest).astype(S32))
    weights = constant(stored.astype(dtype))

    def build(x):
        if layer == "product":
            return ops.cast(product(x, weights, weight_zero_point=zeros), F32)
        return ops.cast(convolution(x, weights, 1, layer != "conv", weight_zero_point=zeros), F32)

    return Case(build, [draw.bytes(CUBE, U8)], tolerance=0)


KINDS["tabulate"] = {"lookup", "logistic", "prelu", *BOTH}
FUNCTIONS = {
    "same": lambda x, y: x,
    "silu": lambda x, y: step("mul", x, step("logistic", x)),
    "log": lambda x, y: step("log", x),  # this gives NaN and -inf
    "prelu": lambda x, y: step("prelu", x, 0.1),
    "two_arrays": lambda x, y: step("mul", x, y),
    "of_the_column": lambda x, y: step("mul", x, constant(np.arange(16, dtype=F32))),
    "transposed": lambda x, y: step("max", x, ops.swap_last_axes(x)),
    "larger": lambda x, y: step("max", x, ops.expand(scalar(1, F32), (2, 1, 1))),
}


@family("tabulate", function=FUNCTIONS, source=BYTES, result=BYTES)
def functions_of_bytes(draw, function, source, result):
    before, after = (scalar(0.043, F32), scalar(7, source)), (scalar(0.037, F32), scalar(9, result))

    def build(x, y):
        return quantize(FUNCTIONS[function](dequantize(x, *before), dequantize(y, *before)), *after)

    every_byte = np.arange(256).astype(source).reshape(16, 16)
    fires = function in ("same", "silu", "log", "prelu", "larger")
    return Case(build, [every_byte, draw.bytes((16, 16), source)], fires)


@family("tabulate", dtype=BYTES, reads_source=NO_YES)
def tables_of_tables(draw, dtype, reads_source):
    first, second, third = (coding(draw, dtype, exponent) for exponent in (-4, -6, -5))

    def build(x):
        real = dequantize(x, *first)
        gate = dequantize(quantize(step("tanh", real), *second), *second)
        return quantize(step("mul", gate, real if reads_source else gate), *third)

    return Case(build, [np.arange(256).astype(dtype)])


KINDS["fold_rescaling"] = conv_kinds() | {"matmul", "add_scaled", "fma", "clip", "relu", *BOTH}
CLIPS = {
    "none": lambda y: y,
    "relu": lambda y: step("relu", y),
    "clip": lambda y: step("clip", y, alpha=-1.03, beta=2.51),
}


@family("fold_rescaling", rank=RANKS, transposed=NO_YES, grouping=GROUPINGS, axis=(1, -1))
def requantised_convolutions(draw, rank, transposed, grouping, axis):
    """`axis` is the one of the result along which an added constant varies."""
    dtype, groups, shape = draw.pick(*BYTES), groups_of(grouping, 4), (1, *[4] * (rank + 1))
    stored = draw.bytes(weight_shape(4, 4, groups, (1,) * rank, transposed), S8)
    factors = coding(draw, S8, -6, along(int(transposed), stored.shape))
    weights, offset = dequantize(constant(stored), *factors), eighths(draw, along(axis, shape))
    own, clip = coding(draw, dtype, -5), CLIPS[draw.pick(*CLIPS)]
    last, has_residual = coding(draw, draw.pick(*BYTES), -3, sign=draw.pick(1, -1)), rank == 2

    def build(x):
        real = dequantize(x, *own)
        y = step("add", convolution(real, weights, groups, transposed), offset)
        return quantize(clip(step("sub", real, y) if has_residual else y), *last)

    return Case(build, [draw.bytes(shape, dtype)], axis == 1)


@family(
    "fold_rescaling",
    shapes=(((4, 4), (4, 4)), ((4,), CUBE), (CUBE, (4,)), ((4,), (4,))),
    axis=(-1, -2),
    op=("add", "mul"),
)
def requantised_products(draw, shapes, axis, op):
    weights, last = constant(draw.bytes(shapes[1], S8)), coding(draw, U8, 0)
    is_scalar = shapes == ((4,), (4,))
    operand = eighths(draw, () if is_scalar else along(axis, (4, 4)))

    def build(x):
        return quantize(step(op, step("div", product(x, weights, F32), 512), operand), *last)

    return Case(build, [draw.bytes(shapes[0], U8)], axis == -1 and not is_scalar)


@family("fold_rescaling", clip=CLIPS, dtype=BYTES, miss=(None, "broadcast", "product", "channels"))
def sums_of_bytes(draw, clip, dtype, miss):
    first, last = coding(draw, dtype, -4), coding(draw, dtype, -3, sign=draw.pick(1, -1))
    second = coding(draw, U8, -4, (4, 1) if miss == "channels" else ())

    def build(x, y):
        pair = dequantize(x, *first), dequantize(y, *second)
        return quantize(CLIPS[clip](step("mul" if miss == "product" else "sub", *pair)), *last)

    other = draw.bytes((4, 1) if miss == "broadcast" else CUBE, U8)
    return Case(build, [draw.bytes(CUBE, dtype), other], not miss)


KINDS["spread_dynamic_scales"] = {"mul", "expand"}


@family("spread_dynamic_scales", is_conv=NO_YES, per_channel=NO_YES, miss=(None, "floats", "free"))
def dynamically_scaled_sums(draw, is_conv, per_channel, miss):
    weights = constant(draw.bytes((4, 4, 1) if is_conv else (4, 4), S8))
    fixed = draw.constant(along(1 if is_conv else 2, CUBE) if per_channel else ())

    def build(x, free):
        coded = node_of(DynamicQuantize(), {"src": x})
        zero_point = ops.cast(coded.result("zero_point"), S32)
        layer = convolution if is_conv else product
        sums = ops.cast(layer(coded.result(), weights, src_zero_point=zero_point), F32)
        scales = step("mul", coded.result("scale"), free if miss == "free" else fixed)
        return step("mul", x if miss == "floats" else sums, scales)

    return Case(build, [draw.array(CUBE), draw.array(fixed.shape)], not miss, 0)
