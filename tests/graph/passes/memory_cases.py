"""Cases for the layout, which fires when it needs no copy, and for writing over inputs."""

import numpy as np
from fusion_cases import CUBE, LAYERS, SAME
from packed_cases import matrix
from pass_cases import KINDS, NO_YES, RANKS, Case, convolution, family, pooling, product

from dnnlpy._graph import ops
from dnnlpy._graph.graph import apply, constant
from dnnlpy._graph.indexing import top_k
from dnnlpy._graph.ops import step
from dnnlpy._graph.sampling import grid_sample
from dnnlpy._problems import conv
from dnnlpy._problems.types import BF16, F16, F32

KINDS["lay_out"] = {*LAYERS, "reshape"}
PICKS = constant(np.array([2, 0, 3, 3]))
PRODUCERS = LAYERS | {
    "map": lambda x, w: step("sub", x, w),
    "broadcast": lambda x, w: step("sub", ops.cut(x, 0, slice(1)), w),
    "gather": lambda x, w: ops.gather(x, PICKS, 1),
    "backward_weights": lambda x, w: apply(
        conv.BackwardWeights(SAME._replace(padding="same"), 1, False, ops.DEFAULT, CUBE),
        src=x,
        grad=w,
    ),
}


@family("lay_out", producer=PRODUCERS, axis=(0, -2, -1))
def parts_written_into_a_concat(draw, producer, axis):
    def build(x, w):
        joined = ops.concat([PRODUCERS[producer](x, w), PRODUCERS[producer](w, x)], axis)
        return ops.reshape(joined, (-1,))

    return Case(build, [draw.array(CUBE), draw.array(CUBE)])


@family("lay_out", axis=(0, 1, 2), miss=("input", "constant", "twice", "two_concats", "slice"))
def parts_that_must_be_copied(draw, axis, miss):
    fixed = draw.constant(CUBE)

    def build(x, w):
        y, z = product(x, w), product(w, x)
        other = {"input": x, "constant": fixed, "twice": y, "slice": ops.cut(z, axis, slice(1, 3))}
        joined = ops.concat([y, other.get(miss, z)], axis)
        return [joined, ops.concat([z, y], axis)] if miss == "two_concats" else joined

    return Case(build, [draw.array(CUBE), draw.array(CUBE)], False)


@family("lay_out", order=((0, 2, 1), (1, 2, 0), (2, 0, 1), (2, 1, 0)), reader=("map", "reshape"))
def transposed_inputs(draw, order, reader):
    def build(x, w):
        moved = ops.transpose(x, order)
        return step("sub", moved, w) if reader == "map" else ops.reshape(moved, (-1,))

    return Case(build, [draw.array(CUBE), draw.array(CUBE)], reader == "map")


@family("lay_out", rank=RANKS, last=("conv", "pooling"), is_channels_last=NO_YES)
def channels_last_between_layers(draw, rank, last, is_channels_last):
    """A dense convolution can write a plain output itself, but a pooling cannot."""
    weights = [draw.constant((6, 6, *[1] * rank)) for _ in range(2)]

    def build(x):
        y = convolution(x, weights[0])
        return convolution(y, weights[1]) if last == "conv" else pooling(y, "max")

    x = draw.array((1, *[6] * (rank + 1)))
    if is_channels_last:
        x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    return Case(build, [x], last == "conv")


@family("lay_out", kind=("top_k", "sample", "packed_product"))
def results_written_into_the_output(draw, kind):
    grid = constant(np.linspace(-1.2, 1.2, 24, dtype=F32).reshape(1, 3, 4, 2))
    columns = matrix(draw, 16, 7).columns(ops.arange(7), F32)
    build = {
        "top_k": lambda x: top_k(x, 3, -1),
        "sample": lambda x: grid_sample(x, grid, "linear", "zeros", align_corners=False),
        "packed_product": lambda x: product(x, ops.swap_last_axes(columns)),
    }
    return Case(build[kind], [draw.array((1, 2, 5, 16))])


@family("lay_out", stride=(1, 2))
def a_chain_of_convolutions(draw, stride):
    weights = [draw.constant(shape) for shape in ((16, 16, 1, 1), (16, 1, 3, 3))]

    def build(x):
        y = convolution(convolution(x, weights[0]), weights[1], 16, stride=stride)
        return ops.transpose(y, [0, 2, 3, 1])

    return Case(build, [draw.array((1, 16, 8, 8))])


KINDS["overwrite_inputs"] = set(LAYERS) - {"brgemm"}
OVERWRITE_THEIR_SOURCE = ("softmax", "layer_norm", "group_norm", "map")


def temporary(x, w):
    """A value in memory of its own, which no later step is fused into."""
    return ops.gather(step("sub", x, w), PICKS, 1)


@family("overwrite_inputs", reader=sorted(PRODUCERS.keys() - {"broadcast"}))
def dead_sources(draw, reader):
    def build(x, w):
        return ops.gather(PRODUCERS[reader](temporary(x, w), w), PICKS, 0)

    return Case(build, [draw.array(CUBE), draw.array(CUBE)], reader in OVERWRITE_THEIR_SOURCE)


@family("overwrite_inputs", reader=sorted(KINDS["overwrite_inputs"]), is_also_source=NO_YES)
def dead_operands(draw, reader, is_also_source):
    def build(x, w):
        operand = temporary(x, w)
        y = LAYERS[reader](operand if is_also_source else x, w)
        return ops.gather(step("sub", y, operand), PICKS, 0)

    fires = not is_also_source or reader in OVERWRITE_THEIR_SOURCE
    return Case(build, [draw.array(CUBE), draw.array(CUBE)], fires)


@family("overwrite_inputs", miss=("read_later", "output", "transposed", "reversed", "part", "type"))
def sources_that_must_be_kept(draw, miss):
    def build(x, w):
        y = temporary(x, w)
        read = {
            "transposed": lambda: step("sub", y, ops.swap_last_axes(y)),
            "reversed": lambda: step("neg", ops.cut(y, 1, slice(None, None, -1))),
            "part": lambda: step("neg", ops.cut(y, 0, slice(1, None))),
            "type": lambda: ops.cast(y, BF16),
        }.get(miss, lambda: step("neg", y))()
        others = {"read_later": [ops.gather(y, PICKS, 2)], "output": [y]}.get(miss, [])
        return [ops.gather(read, PICKS, 1), *others]

    dtype = F16 if miss == "type" else F32
    return Case(build, [draw.array(CUBE, dtype), draw.array(CUBE, dtype)], False)
