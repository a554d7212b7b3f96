"""Cases for `precision="bfloat16"`, among them every way for a mask's fill to reach a layer."""

import numpy as np
from fusion_cases import LAYERS
from pass_cases import (
    GROUPINGS,
    KINDS,
    NO_YES,
    RANKS,
    Case,
    conv_kinds,
    convolution,
    family,
    groups_of,
    pooling,
    product,
)
from tolerances import BF16_MODEL, F32_LARGE

from dnnlpy._graph import ops
from dnnlpy._graph.graph import apply, constant, node_of, scalar
from dnnlpy._graph.indexing import scatter
from dnnlpy._graph.ops import step
from dnnlpy._graph.sampling import grid_sample
from dnnlpy._problems.attention import Attention
from dnnlpy._problems.gemm import Brgemm
from dnnlpy._problems.norm import LayerNorm
from dnnlpy._problems.reduce import Moments, Scan
from dnnlpy._problems.types import F16, F32, F64

TOLERANCE = 1.5 * BF16_MODEL
LOWEST = np.finfo(F32).min
SHAPE = (1, 8, 8)
REVERSED = constant(np.arange(8)[::-1].copy())

KINDS["narrow_to_bfloat16"] = conv_kinds() | {"max_pool", "avg_pool", "concat", "gather"}


@family("narrow_to_bfloat16", rank=RANKS, transposed=NO_YES, grouping=GROUPINGS)
def convolutions(draw, rank, transposed, grouping):
    groups = groups_of(grouping, 16)
    first, last = (draw.constant((16, 16 // g, *[2] * rank)) for g in (groups, 1))
    bias = draw.constant((16,))

    def build(x):
        return convolution(step("relu", convolution(x, first, groups, transposed, bias=bias)), last)

    return Case(build, [draw.array((1, 16, *[3] * rank))], tolerance=TOLERANCE)


READERS = {name: LAYERS[name] for name in ("max_pool", "avg_pool", "softmax", "layer_norm")} | {
    "matmul": product,
    "brgemm": lambda y, w: apply(Brgemm(ops.DEFAULT, (), 1, 0), src=y, weights=w),
    "attention": lambda y, w: apply(
        Attention(ops.DEFAULT, (), 0.1, False), src=y, keys=w, values=w
    ),
    "concat": lambda y, w: ops.concat([y, w], 1),
    "gather": lambda y, w: ops.gather(y, REVERSED, 2),
    "resample": lambda y, w: ops.pad(y, [(0, 0), (1, 1), (0, 0)], "edge"),
    "expand": lambda y, w: ops.expand(y, (2, *y.shape)),
    "mean": lambda y, w: ops.reduce(y, "mean", [1], True),
    "moments": lambda y, w: ops.cast(
        node_of(Moments((1,)), {"src": y}).result("variance"), y.dtype
    ),
    "scan": lambda y, w: apply(Scan(1), src=y),
}


@family("narrow_to_bfloat16", reader=("sample", "scatter"))
def places_and_sums_that_stay_wide(draw, reader):
    """bfloat16 holds neither these coordinates, nor a sum of so many updates."""
    first, last = (draw.constant(shape) for shape in ((8, 8), (8, 8)))
    places = constant(np.linspace(0.5, 1, 16, dtype=F32).reshape(1, 1, 8, 2))
    rows = constant(np.zeros((600, 1, 1), np.int64))

    def build(x):
        y = step("abs", product(x, first))
        if reader == "scatter":
            return product(scatter(ops.cut(y, 0, slice(2)), rows, y, 0, "add"), last)
        grid = step("mul", places, ops.reduce(step("tanh", step("abs", x)), "max", [0, 1]))
        image = ops.reshape(y, (1, 1, 600, 8))
        return product(grid_sample(image, grid, "linear", "border", align_corners=True), last)

    return Case(build, [draw.array((600, 8))], tolerance=TOLERANCE)


@family("narrow_to_bfloat16", reader=READERS, dtype=(F32, F64, F16))
def between_two_products(draw, reader, dtype):
    first, middle, last = (draw.constant(shape, dtype) for shape in ((8, 8), SHAPE, (8, 8)))

    def build(x):
        return product(READERS[reader](step("tanh", product(x, first)), middle), last)

    x = (draw.array(SHAPE) / 4).astype(dtype)
    return Case(build, [x], dtype == F32, TOLERANCE if dtype == F32 else None)


@family("narrow_to_bfloat16", op=("sin", "floor"))
def short_sums_of_positions(draw, op):
    frequencies = draw.constant((1, 8))
    positions = np.arange(1000, 1008, dtype=F32)[:, None]
    return Case(lambda x: step(op, product(x, frequencies)), [positions], False, F32_LARGE)


def beside_zeros(x):
    """With a new last axis, along which the first element is `x` and the other 0."""
    column = ops.reshape(x, (*x.shape, 1))
    return ops.concat([column, step("mul", column, 0)], -1)


def padded_with(x, fill):
    return ops.cut(ops.pad(x, [(0, 0), (0, 0), (0, 3)], fill), 2, slice(3, None))


# Each takes a mask whose last columns hold the fill, and gives another of the same shape.
CARRIERS = {
    "itself": lambda m: m,
    "views": lambda m: ops.swap_last_axes(ops.cut(m, 2, slice(None, None, -1))),
    "concat": lambda m: ops.concat([ops.cut(m, 2, slice(4, None)), ops.cut(m, 2, slice(4))], 2),
    "gather": lambda m: ops.gather(m, REVERSED, 2),
    "gather_elements": lambda m: ops.gather(m, ops.expand(REVERSED, m.shape), 2, elements=True),
    "padding": lambda m: padded_with(m, "edge"),
    "interpolation": lambda m: ops.resample(
        m, {1: np.arange(16).reshape(8, 2) % 8}, {1: np.full((8, 2), 0.5, F32)}
    ),
    "max_pool": lambda m: pooling(m, "max", 3, 1, 1),
    "avg_pool": lambda m: pooling(m, "avg", 1),
    "max": lambda m: ops.reduce(m, "max", [1], True),
    "min": lambda m: ops.reduce(m, "min", [1], True),
    "sum": lambda m: ops.reduce(beside_zeros(m), "sum", [3]),
    "prologue": lambda m: ops.reduce(
        step("min", ops.expand(scalar(0, F32), m.shape), m), "min", [1], True
    ),
    "scan": lambda m: ops.reshape(apply(Scan(3), src=ops.reshape(m, (*m.shape, 1))), m.shape),
    "moments": lambda m: apply(Moments((0,)), src=m),
    "log_softmax": lambda m: ops.softmax(m, 2, log=True),
    "float64": lambda m: ops.cast(ops.cast(m, F64), F32),
}


def masked_case(draw, hide, *arrays):
    """The masked values are multiplied by 0, which gives NaN if a fill has become infinite."""
    first, last = (constant(draw.array((8, 8, 1)) / 3) for _ in range(2))

    def build(x, live, *others):
        filled = hide(lambda **more: convolution(x, first, **more), *others)
        moved = ops.gather(filled, REVERSED, 1)  # this keeps the steps on its two sides apart
        return convolution(step("add", step("mul", moved, live), x), last)

    live = np.zeros(SHAPE, F32)
    return Case(build, [draw.array(SHAPE), live, *arrays], tolerance=TOLERANCE)


def a_mask(fill=LOWEST):
    return np.broadcast_to(np.where(np.arange(8) >= 5, fill, 0), SHAPE).astype(F32, order="C")


@family("narrow_to_bfloat16", carrier=CARRIERS, origin=("input", "product", "clip"))
def fills_through_each_operation(draw, carrier, origin):
    def hide(layer, mask):
        if origin != "input":  # the fill appears after a layer, where no input could have put it
            flags = step("gt", pooling(layer(), "max", 1), 0)
            mask = step("mul", ops.cast(flags, F32), LOWEST)
        if origin == "clip":
            infinite = ops.where(flags, scalar(-np.inf, F32), scalar(0, F32))
            mask = step("clip", infinite, alpha=LOWEST, beta=0)
        return step("add", layer(padding="same"), CARRIERS[carrier](mask))

    return masked_case(draw, hide, a_mask())


# Each gives a value that holds a fill, which comes from a constant that no step reads.
CONSTANT_FILLS = {
    "padding": lambda layer, ids: padded_with(layer(), scalar(LOWEST, F32)),
    "concat": lambda layer, ids: ops.concat(
        [ops.cut(layer(), 2, slice(3)), ops.cut(constant(a_mask()), 2, slice(3, None))], 2
    ),
    "table": lambda layer, ids: step("add", layer(), ops.gather(constant(a_mask()), ids, 1)),
    "bias": lambda layer, ids: layer(bias=constant(a_mask()[0, 0])),
    "folded_bias": lambda layer, ids: step("add", layer(), constant(a_mask()[0, :1].T)),
    "norm_bias": lambda layer, ids: apply(
        LayerNorm(ops.DEFAULT, (), (2,), 0.25), src=layer(), bias=constant(a_mask())
    ),
    "float64": lambda layer, ids: step("add", layer(), constant(a_mask().astype(F64))),
    "two_halves": lambda layer, ids: step(
        "add", step("add", layer(), constant(a_mask(LOWEST / 2))), constant(a_mask(LOWEST / 2))
    ),
}


@family("narrow_to_bfloat16", place=CONSTANT_FILLS)
def fills_in_constants(draw, place):
    return masked_case(draw, CONSTANT_FILLS[place], np.arange(8))


@family("narrow_to_bfloat16", place=("padding", "folded_bias"))
def fills_given_as_a_number_or_a_vector(draw, place):
    def hide(layer, fill):
        return padded_with(layer(), fill) if place == "padding" else step("add", layer(), fill)

    return masked_case(draw, hide, np.full(() if place == "padding" else (8, 1), LOWEST, F32))
