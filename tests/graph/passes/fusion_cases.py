"""Cases for the passes that move steps, or join several nodes into one."""

import numpy as np
from pass_cases import (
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
)

from dnnlpy._graph import ops
from dnnlpy._graph.graph import apply, constant, scalar
from dnnlpy._graph.ops import step
from dnnlpy._problems import conv, pool, reduce
from dnnlpy._problems.attention import Attention
from dnnlpy._problems.elementwise import Elementwise
from dnnlpy._problems.epilogue import Step
from dnnlpy._problems.gemm import Brgemm
from dnnlpy._problems.norm import GroupNorm, LayerNorm
from dnnlpy._problems.types import BF16, BOOL, BYTES, F16, F32, F64, FLOATS, S8, S32, U8
from dnnlpy._problems.window import Window

CUBE = (4, 4, 4)
SAME = Window(1, 1, 1)  # keeps the size under a kernel of 3
PAIRS = np.array([[0, 1], [1, 2], [2, 3], [3, 0]])

# Every operation that takes post-ops. The arguments are cubes, and so is each result but one.
LAYERS = {
    "conv": lambda x, w: convolution(x, ops.cut(w, 2, slice(3)), padding=1),
    "conv_transpose": lambda x, w: convolution(x, ops.cut(w, 2, slice(1)), transposed=True),
    "backward_data": lambda x, w: apply(
        conv.BackwardData(SAME, 1, False, ops.DEFAULT, x.shape),
        src=x,
        weights=ops.cut(w, 2, slice(3)),
    ),
    "matmul": product,
    "brgemm": lambda x, w: apply(Brgemm(ops.DEFAULT, (), 0.5, 0), src=x, weights=w),
    "attention": lambda x, w: apply(Attention(ops.DEFAULT, (), 1, False), src=x, keys=w, values=w),
    "max_pool": lambda x, w: pooling(x, "max", 3, 1, 1),
    "avg_pool": lambda x, w: pooling(x, "avg", 3, 1, 1),
    "avg_pool_backward": lambda x, w: apply(
        pool.Backward("avg", 3, SAME, False, ops.DEFAULT, x.shape), src=x
    ),
    "resample": lambda x, w: ops.resample(x, {1: PAIRS}, {1: np.full((4, 2), 0.5, F32)}),
    "softmax": lambda x, w: ops.softmax(x, 1),
    "layer_norm": lambda x, w: apply(LayerNorm(ops.DEFAULT, (), (2,), 0.25), src=x, scale=w),
    "group_norm": lambda x, w: apply(GroupNorm(ops.DEFAULT, (), 2, 0.25), src=x),
    "sum": lambda x, w: ops.reduce(ops.expand(x, (2, *x.shape)), "sum", [0]),
}

KINDS["lift_above_views"] = {f"after {layer}" for layer in LAYERS} | {"prelu", "select", "sub"}
VIEWS = {
    "rotated": lambda y: ops.transpose(y, [1, 2, 0]),
    "swapped": ops.swap_last_axes,
    "split": lambda y: ops.reshape(y, (-1, 2, 2, 4)),
    "merged": lambda y: ops.reshape(y, (-1, 16)),
    "heads": lambda y: ops.transpose(ops.reshape(y, (-1, 4, 2, 2)), [0, 2, 1, 3]),
}


@family("lift_above_views", layer=LAYERS, view=("swapped", "split"))
def steps_after_each_layer(draw, layer, view):
    def build(x, w):
        return step("tanh", VIEWS[view](LAYERS[layer](x, w)))

    return Case(build, [draw.array(CUBE), draw.array(CUBE)])


@family("lift_above_views", view=VIEWS, axis=(0, 1, -1, None), op=("sub", "bus", "prelu", "select"))
def operands_through_views(draw, view, axis, op):
    """A reshape cannot take along an operand that varies along only part of a source's axis."""
    shape = VIEWS[view](draw.constant(CUBE)).shape
    operand = draw.array(shape if axis is None else along(axis, shape))

    def build(x, w, operand):
        y = VIEWS[view](product(x, w))
        if op == "select":
            return ops.where(step("gt", operand, 0), y, operand)
        return step("sub", operand, y) if op == "bus" else step(op, y, operand)

    fires = (view, axis) not in (("split", 1), ("heads", 1), ("heads", -1))
    return Case(build, [draw.array(CUBE), draw.array(CUBE), operand], fires)


@family("lift_above_views", miss=("slice", "larger", "shared", "input", "channel_slopes"))
def steps_that_stay_below_views(draw, miss):
    slopes = draw.constant((4,))

    def build(x, w):
        y = x if miss == "input" else product(x, w)
        viewed = ops.cut(y, 1, slice(None, None, -1)) if miss == "slice" else VIEWS["rotated"](y)
        if miss == "channel_slopes":
            prelu = Elementwise(ops.DEFAULT, (Step("prelu", ("operand0",)),))
            return apply(prelu, src=viewed, operand0=slopes)
        result = step("sub", viewed, ops.reshape(slopes, (4, 1, 1, 1)) if miss == "larger" else 2)
        return [result, y] if miss == "shared" else result

    return Case(build, [draw.array(CUBE), draw.array(CUBE)], False)


KINDS["fuse_chains"] = {*LAYERS, "round_f16", "round_bf16", "round_u8", "round_s8", "select"}
KINDS["fuse_chains"] |= {dtype.name for dtype in (*FLOATS, *BYTES, BOOL)}


@family("fuse_chains", layer=LAYERS, axis=(0, -2, -1), dtype=FLOATS)
def epilogues(draw, layer, axis, dtype):
    op, is_first = draw.pick("sub", "max", "prelu"), draw.pick(*NO_YES)
    shape = along(axis, CUBE[1:] if layer == "brgemm" else CUBE)

    def build(x, w, operand):
        y = LAYERS[layer](x, w)
        z = step(op, y, operand) if is_first else step(op, operand, y)
        return step("mul", step("tanh", z), y)

    return Case(build, [draw.array(each, dtype) for each in (CUBE, CUBE, shape)])


@family("fuse_chains", seed=range(40))
def random_chains(draw, seed):
    """Each step reads any earlier values. The steps are exact, so the type does not matter."""
    dtype = draw.pick(*FLOATS)
    choices = ["max", "min", "neg", "abs", *["where"] * (dtype != F64)]  # float64 does not fuse it
    plan = [
        (draw.pick(*choices), *draw.rng.integers(i + 3, size=2)) for i in range(draw.pick(3, 8, 24))
    ]

    def build(*values):
        values = [*values, step("neg", values[0])][1:]
        for op, a, b in plan:
            last, other = values[-1], values[a]
            if op == "where":
                values.append(ops.where(step("lt", last, values[b]), other, last))
            elif op in ("max", "min"):
                values.append(step(op, other, last) if b % 2 else step(op, last, other))
            else:
                values.append(step(op, last))
        return values[-1]

    shapes = (CUBE, (4, 1, 4), (4, 4))
    arrays = [draw.with_specials(shapes[0], dtype), *(draw.array(s, dtype) for s in shapes[1:])]
    return Case(build, arrays, tolerance=0)


@family("fuse_chains", narrow=(F16, BF16, U8, S8), after_layer=NO_YES)
def roundings_inside_a_chain(draw, narrow, after_layer):
    def build(x):
        y = pooling(x, "max") if after_layer else x
        return step("add", ops.cast(step("mul", y, 128, dtype=narrow), F32), 1)

    return Case(build, [draw.array(CUBE)], tolerance=0)


@family("fuse_chains", op=("mul", "max", "bit_and", "bit_or", "bit_xor"))
def logic(draw, op):
    def build(x, y):
        both = step(op, step("gt", x, 0), step("gt", y, 0))
        return both if "bit" in op else ops.where(both, x, scalar(7, F32))

    return Case(build, [draw.with_specials(CUBE), draw.array(CUBE)], "bit" not in op, 0)


@family("fuse_chains", miss=("output", "larger", "integers", "float64", "boolean_sum", "concat"))
def nodes_that_stay_apart(draw, miss):
    def build(x, flags):
        y = step("neg", x)
        return {
            "output": lambda: [y, step("abs", y)],
            "larger": lambda: step("sub", ops.expand(x, (4, *x.shape)), y),
            "integers": lambda: ops.cast(step("add", ops.cast(y, S32), 2**24 + 1), F64),
            "float64": lambda: step("add", ops.cast(y, F64), 2**-40),
            "boolean_sum": lambda: ops.cast(step("add", flags, flags), F32),
            "concat": lambda: step("abs", ops.concat([x, y], 1)),
        }[miss]()

    return Case(build, [draw.array(CUBE), draw.array(CUBE) > 0], False, 0)


KINDS["fuse_prologues"] = {*reduce.KINDS, "float32", "float64", "float16", "uint8"}


@family("fuse_prologues", kind=reduce.KINDS, axes=((0,), (2,), (0, 1)), dtype=(F32, F64, F16, U8))
def prologues(draw, kind, axes, dtype):
    wide, keepdims = F64 if dtype == F64 else F32, draw.pick(*NO_YES)
    op, shape = draw.pick("sub", "prelu"), along(draw.pick(0, 1, 2), CUBE)
    offset = draw.constant((4,), wide)

    def build(x, operand):
        y = step(op, ops.cast(x, wide), operand)
        reduced = ops.reduce(step("mul", step("abs", y), y), kind, axes, keepdims)
        return reduced if "arg" in kind else step("max", reduced, offset)

    x = draw.bytes(CUBE, U8) if dtype == U8 else draw.with_specials(CUBE, dtype)
    return Case(build, [x, draw.array(shape, wide)])


@family("fuse_prologues", miss=("shared", "float16", "integers", "cast"))
def maps_that_stay_before_a_reduction(draw, miss):
    def build(x):
        y = ops.cast(x, F32) if miss == "cast" else step("mul", x, x)
        return [ops.reduce(y, "sum", [1]), *[y] * (miss == "shared")]

    dtype = {"shared": F32, "integers": S32}.get(miss, F16)
    return Case(build, [(draw.array(CUBE) * 9).astype(dtype)], False)


KINDS["merge_siblings"] = conv_kinds(["conv"], groupings=["dense"]) | {"relu", "uint8"}
KINDS["merge_siblings"] |= {dtype.name for dtype in FLOATS}


@family(
    "merge_siblings",
    rank=RANKS,
    has_bias=NO_YES,
    miss=(None, "transposed", "grouped", "depthwise", "padding", "kernel", "one_bias", "source"),
)
def sibling_convolutions(draw, rank, has_bias, miss):
    groups = groups_of(miss, 4) if miss in ("grouped", "depthwise") else 1
    kernels = (2, 3 if miss == "kernel" else 2)
    weights = [draw.constant((4, 4 // groups, *[kernel] * rank)) for kernel in kernels]
    biases = [
        draw.constant((4,)) if b else None for b in (has_bias, has_bias ^ (miss == "one_bias"))
    ]

    def build(x, y):
        sources, paddings = (x, y if miss == "source" else x), (0, int(miss == "padding"))
        layers = (
            convolution(src, w, groups, miss == "transposed", padding=padding, bias=bias)
            for src, w, padding, bias in zip(sources, weights, paddings, biases, strict=True)
        )
        return [pooling(step("relu", layer), "max") for layer in layers]

    return Case(build, [draw.array((1, *[4] * (rank + 1))) for _ in range(2)], not miss)


@family(
    "merge_siblings",
    shape=((4,), (4, 4), CUBE),
    columns=((4, 4), (1, 4, 7)),
    bias=(None, "columns", "rows", "scalar"),
    is_batched=NO_YES,
)
def sibling_products(draw, shape, columns, bias, is_batched):
    dtype = draw.pick(*FLOATS, U8)
    floats = F32 if dtype == U8 else dtype
    weights = [draw.constant((*[4] * is_batched, 4, n), floats) for n in columns]
    rows = (4, 1) if len(shape) > 1 else (1,)
    shapes = [{"columns": (n,), "rows": rows, "scalar": ()}.get(bias) for n in columns]
    biases = [draw.constant(each, floats) if bias else None for each in shapes]

    def build(x):
        layers = (product(x, w, bias=b) for w, b in zip(weights, biases, strict=True))
        return [ops.cut(layer, -1, slice(None, None, -1)) for layer in layers]

    x = draw.bytes(shape, U8) if dtype == U8 else draw.array(shape, dtype)
    return Case(build, [x], (bias != "rows" or len(shape) == 1) and not is_batched)


@family("merge_siblings", scales=((), (4,), (4, 1)), miss=(None, "zero_point", "scale", "residual"))
def sibling_products_of_bytes(draw, scales, miss):
    """The source's zero point and scale come with the call."""
    layers = [(constant(draw.bytes((4, 4), S8)), draw.constant(scales)) for _ in range(2)]

    def build(x, zero, other_zero, scale, other_scale, residual):
        zeros = zero, other_zero if miss == "zero_point" else zero
        factors = scale, other_scale if miss == "scale" else scale
        results = []
        for (weights, own), zero_point, factor in zip(layers, zeros, factors, strict=True):
            sums = product(x, weights, F32, src_zero_point=zero_point)
            y = step("mul", step("mul", sums, own), residual if miss == "residual" else factor)
            results.append(ops.cut(y, -1, slice(None, None, -1)))
        return results

    numbers = np.array(7, S32), np.array(200, S32), draw.array(()), draw.array(())
    return Case(
        build, [draw.bytes(CUBE, U8), *numbers, draw.array(CUBE)], not miss and scales != (4, 1)
    )


KINDS["shuffle_channels_last"] = {"float32", "uint8"}


@family("shuffle_channels_last", rank=RANKS, block=(2, 3), channels=(4, 16), dtype=(F32, U8))
def pixel_shuffles(draw, rank, block, channels, dtype):
    def build(x):
        batch, _, *spatial = x.shape
        order = [axis for i in range(rank) for axis in (2 + rank + i, 2 + i)]
        blocks = ops.reshape(x, (batch, channels, *[block] * rank, *spatial))
        large = (batch, channels, *(block * extent for extent in spatial))
        return ops.reshape(ops.transpose(blocks, [0, 1, *order]), large)

    x = draw.bytes((2, channels * block**rank, *[block] * rank), U8).astype(dtype)
    return Case(build, [x], channels == 16, 0)


KINDS["chain_convolutions"] = {"conv 2d dense", "conv 2d depthwise", "relu", "add"}


@family(
    "chain_convolutions",
    first_kernel=(1, 3),
    stride=(1, 2),
    projects=NO_YES,
    miss=(None, "output", "operand", "transposed", "grouped"),
)
def mobile_blocks(draw, first_kernel, stride, projects, miss):
    groups = 2 if miss == "grouped" else 16
    shapes = ((16, 16, first_kernel, first_kernel), (16, 16 // groups, 3, 3), (16, 16, 1, 1))
    weights, biases = [draw.constant(s) for s in shapes], [draw.constant((16,)) for _ in shapes]

    def build(x):
        y = step("relu", convolution(x, weights[0], padding="same", bias=biases[0]))
        own_stride = 1 if miss == "operand" else stride
        z = convolution(
            y,
            weights[1],
            groups,
            miss == "transposed",
            stride=own_stride,
            padding=1,
            bias=biases[1],
        )
        z = step("relu", step("add", z, y) if miss == "operand" else z)
        if projects:
            z = convolution(z, weights[2], bias=biases[2])
        z = step("add", z, x) if stride == 1 else z
        return [z, y] if miss == "output" else z

    return Case(build, [draw.array((1, 16, 8, 8))], not miss)
