"""Cases for the passes that change a layer's weights, window or algorithm."""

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
from dnnlpy._graph.graph import apply, constant, node_of, scalar
from dnnlpy._graph.ops import step
from dnnlpy._problems import conv
from dnnlpy._problems.types import BF16, F16, F32, F64, FLOATS, U8
from dnnlpy._problems.window import Window

KINDS["fold_affine"] = conv_kinds() | {"add", "sub", "mul", "div", *(t.name for t in FLOATS)}


@family(
    "fold_affine",
    rank=RANKS,
    transposed=NO_YES,
    grouping=GROUPINGS,
    outputs=(4, 8),
    steps=(("mul",), ("div",), ("sub",), ("sub", "div", "mul", "add")),
)
def channel_constants(draw, rank, transposed, grouping, outputs, steps):
    """With 4 outputs, every axis of the source and of the result has 4 elements."""
    dtype, groups = draw.pick(F32, F64), groups_of(grouping, 4)
    weights = draw.constant(weight_shape(4, outputs, groups, (3,) * rank, transposed), dtype)
    bias = draw.pick(None, draw.constant((outputs,), dtype))
    leading = draw.pick((), (1,))
    operands = [draw.factor((*leading, outputs, *[1] * rank), dtype) for _ in steps]
    swapped = draw.pick(*NO_YES)

    def build(x):
        y = convolution(x, weights, groups, transposed, padding=1, bias=bias)
        for op, operand in zip(steps, operands, strict=True):
            y = step(op, operand, y) if swapped and op in ("add", "mul") else step(op, y, operand)
        return y

    return Case(build, [draw.array((2 if rank == 3 else 4, *[4] * (rank + 1)), dtype)])


@family(
    "fold_affine",
    transposed=NO_YES,
    op=("add", "mul"),
    shape=((), (1, 1), (4,), (4, 1), (4, 1, 1, 1), (4, 4, 1), (4, 1, 1, 1, 1), (1, 1, 4, 1, 1)),
)
def constants_along_other_axes(draw, transposed, op, shape):
    weights, operand = draw.constant((4, 4, 1, 1)), draw.factor(shape)

    def build(x):
        return step(op, convolution(x, weights, transposed=transposed), operand)

    return Case(build, [draw.array((4, 4, 4, 4))], shape in ((), (1, 1)))


@family(
    "fold_affine",
    miss=(
        "infinite", "nan", "huge", "tiny", "zero_divisor", "huge_divisor", "inverse", "direct",
        "counting", "given_weights", "given_scale", "float16", "shared", "one_channel",
    ),
)  # fmt: skip
def scales_that_must_stay(draw, miss):
    dtype = F16 if miss == "float16" else F32
    numbers = {"infinite": np.inf, "nan": np.nan, "huge": 1e30, "tiny": 1e-37}
    numbers |= {"zero_divisor": 0, "huge_divisor": 1e37}
    scale = constant(np.array([2, 3, 4, numbers.get(miss, 5)], dtype)[:, None])
    data = draw.array((1 if miss == "one_channel" else 4, 4, 1), dtype)
    weights = constant(np.sign(data) if miss == "counting" else data)

    def build(x, given_weights, given_scale):
        own = given_weights if miss == "given_weights" else weights
        y = convolution(x, own, algorithm="direct" if miss == "direct" else "auto")
        if miss == "inverse":
            return step("div", scale, y)
        op = "div" if "divisor" in miss else "mul"
        scaled = step(op, y, given_scale if miss == "given_scale" else scale)
        return [scaled, y] if miss == "shared" else scaled

    arrays = [draw.array(shape, dtype) for shape in ((4, 4, 4), (4, 4, 1), (4, 1))]
    return Case(build, arrays, False)


@family(
    "fold_affine",
    shapes=(((4, 4), (4, 4)), ((4, 4, 4), (4, 4)), ((4,), (4, 4, 4)), ((4, 4, 4), (4,))),
    axis=(-1, -2),
    op=("add", "mul"),
    has_bias=NO_YES,
    is_given=NO_YES,
)
def products(draw, shapes, axis, op, has_bias, is_given):
    dtype = draw.pick(*FLOATS)
    weights, operand = draw.constant(shapes[1], dtype), draw.array(along(axis, (4, 4)), dtype)
    bias, fixed = draw.constant((4, 1), dtype) if has_bias else None, constant(operand)

    def build(x, given):
        return step(op, product(x, weights, bias=bias), given if is_given else fixed)

    fires = (op, axis, has_bias) == ("add", -1, False) and len(shapes[1]) > 1
    return Case(build, [draw.array(shapes[0], dtype), operand], fires)


KINDS["fold_padding"] = conv_kinds(["conv"]) | {"max_pool", "avg_pool", "uint8"}
FILLS = (0, "reflect", "symmetric", "edge", "wrap")


def padded(x, widths, fill):
    how = fill if isinstance(fill, str) else scalar(fill, x.dtype)
    return ops.pad(x, [(0, 0)] * (x.rank - len(widths)) + widths, how)


def some_widths(draw, rank):
    """They differ between the ends and the axes, and may be longer than the axis."""
    longest = draw.pick((1, 2), (2, 0), (0, 5))
    return [draw.pick((0, 0), (1, 0), (0, 2)) for _ in range(rank - 1)] + [longest]


@family("fold_padding", rank=RANKS, grouping=GROUPINGS, fill=FILLS, own=(0, 1, "same"))
def before_a_convolution(draw, rank, grouping, fill, own):
    dtype, groups, widths = draw.pick(*FLOATS, U8), groups_of(grouping, 4), some_widths(draw, rank)
    weights = draw.constant(weight_shape(4, 4, groups, (3,) * rank), F32 if dtype == U8 else dtype)
    stride = draw.pick(1, 2)

    def build(x):
        return convolution(padded(x, widths, fill), weights, groups, stride=stride, padding=own)

    shape = (1, *[4] * (rank + 1))
    x = draw.bytes(shape, U8) if dtype == U8 else draw.array(shape, dtype)
    return Case(build, [x], not fill or not own)


@family("fold_padding", rank=RANKS, kind=("max", "avg"), fill=FILLS, miss=(None, "own", "ceil"))
def before_a_pooling(draw, rank, kind, fill, miss):
    widths, counts = some_widths(draw, rank), draw.pick(*NO_YES)

    def build(x):
        return pooling(
            padded(x, widths, fill), kind, 3, 2, int(miss == "own"), counts, miss == "ceil"
        )

    return Case(build, [draw.with_specials((1, *[4] * (rank + 1)))], bool(fill) and not miss)


@family("fold_padding", miss=("fill", "channels", "transposed", "crop", "own_mode", "two_modes"))
def padding_that_must_stay(draw, miss):
    weights = draw.constant((4, 4, 3, 3))
    own = {"crop": {"padding": -1}, "own_mode": {"padding": 1, "padding_mode": "reflect"}}

    def build(x):
        if miss == "two_modes":
            picks = {2: np.pad(np.arange(4), 2, "edge"), 3: np.pad(np.arange(4), 2, "wrap")}
            x = ops.resample(x, {axis: table[:, None] for axis, table in picks.items()})
        else:
            x = padded(x, [(1, 1)] * (2 + (miss == "channels")), int(miss == "fill"))
        return convolution(x, weights, transposed=miss == "transposed", **own.get(miss, {}))

    return Case(build, [draw.array((1, 2 if miss == "channels" else 4, 4, 4))], False)


KINDS["fold_upsampling"] = conv_kinds(["conv"], (1, 2)) | {"relu", "float32", "bfloat16"}


def upsampled(x, axes, shift=0):
    tables = {a: (np.arange(2 * x.shape[a])[:, None] + shift) // 2 % x.shape[a] for a in axes}
    return ops.resample(x, tables)


@family("fold_upsampling", rank=(1, 2), grouping=GROUPINGS, transposed=NO_YES, dtype=(F32, BF16))
def upsampling(draw, rank, grouping, transposed, dtype):
    groups, padding = groups_of(grouping, 4), draw.pick(1, "same")
    weights, bias = draw.constant((4, 4 // groups, *[3] * rank)), draw.constant((4,))

    def build(x):
        large = upsampled(x, range(2, x.rank))
        return step(
            "relu", convolution(large, weights, groups, transposed, padding=padding, bias=bias)
        )

    return Case(
        build, [draw.array((4, 4, 256) if rank == 1 else (4, 4, 16, 16), dtype)], not transposed
    )


@family(
    "fold_upsampling",
    miss=(
        "shifted", "one_axis", "padding", "padding_mode", "stride", "dilation", "direct", "float64",
        "bytes", "infinite", "residual", "volume",
    ),
)  # fmt: skip
def upsampling_that_must_stay(draw, miss):
    shape = (2, 1, 8, 8, 8) if miss == "volume" else (1, 1, 32, 32)
    data = draw.array((1, 1, *[3] * (len(shape) - 2)))
    data.flat[4] = np.inf if miss == "infinite" else 2
    weights = constant(data)
    changes = {"padding": 0, "padding_mode": "reflect", "stride": 2, "dilation": 2}
    options = {"padding": 1} | ({miss: changes[miss]} if miss in changes else {})

    def build(x):
        large = upsampled(x, range(2 + (miss == "one_axis"), x.rank), int(miss == "shifted"))
        y = convolution(
            large, weights, algorithm="direct" if miss == "direct" else "auto", **options
        )
        return step("add", y, large) if miss == "residual" else y

    dtype = F64 if miss == "float64" else F32
    return Case(
        build, [draw.bytes(shape, U8) if miss == "bytes" else draw.array(shape, dtype)], False
    )


KINDS["choose_algorithms"] = conv_kinds()


@family("choose_algorithms", rank=RANKS, transposed=NO_YES, grouping=GROUPINGS, counts=NO_YES)
def counting_weights(draw, rank, transposed, grouping, counts):
    groups, algorithm = groups_of(grouping, 4), draw.pick("auto", "fast")
    data = np.rint(draw.array((4, 4 // groups, *[3] * rank))).clip(-1, 1)
    data.flat[-1] = 1 if counts else 2
    weights = constant(data)

    def build(x):
        return convolution(x, weights, groups, transposed, algorithm)

    return Case(build, [draw.array((1, *[4] * (rank + 1)))], counts, 0)


@family("choose_algorithms", is_constant=NO_YES)
def linear_layers(draw, is_constant):
    weights = draw.array((4, 3))

    def build(x, given):
        return product(x, constant(weights) if is_constant else given)

    return Case(build, [draw.array((2, 4)), weights], is_constant, 0)


@family("choose_algorithms", transposed=NO_YES, algorithm=("auto", "direct"))
def source_gradients(draw, transposed, algorithm):
    weights = constant(np.sign(draw.array((4, 4, 3))))

    def build(grad):
        layer = conv.BackwardData(
            Window(1, 1, 1), 1, transposed, ops.DEFAULT, grad.shape, algorithm
        )
        return apply(layer, src=grad, weights=weights)

    return Case(build, [draw.array((4, 4, 4))], algorithm == "auto", 0)


@family(
    "choose_algorithms", transposed=NO_YES, results=(["dst"], ["grad_bias"], ["dst", "grad_bias"])
)
def weight_gradients(draw, transposed, results):
    def build(x, grad):
        layer = conv.BackwardWeights(Window(1, 1, 1), 1, transposed, ops.DEFAULT, (4, 4, 3))
        return list(map(node_of(layer, {"src": x, "grad": grad}).result, results))

    return Case(build, [draw.array((4, 4, 4)), draw.array((4, 4, 4))], results == ["dst"], 0)
