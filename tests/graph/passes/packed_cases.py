"""Cases for the passes on products with packed matrices."""

import numpy as np
from pass_cases import KINDS, NO_YES, Case, family, product

import dnnlpy as dn
from dnnlpy._graph import ops
from dnnlpy._graph.graph import constant
from dnnlpy._graph.norms import layer_norm
from dnnlpy._graph.quantized import Matrix
from dnnlpy._problems.types import BF16, F16, F32

KINDS["keep_weights_packed"] = set()
KINDS["pack_halves"] = {"float16", "bfloat16"}
KINDS["fuse_into_packed_products"] = {"tanh"}


def matrix(draw, depth, count, bits=4):
    weights = dn.quantize_weights(draw.array((depth, count)), bits=bits, block=16)
    arrays = {name: constant(array) for name, array in weights._arrays.items()}
    return Matrix(weights._packing, weights.shape, arrays)


@family("choose_algorithms", algorithm=("auto", "direct"))
def packed_layers(draw, algorithm):
    weights = matrix(draw, 40, 7)
    return Case(weights.product, [draw.array((3, 40))], algorithm != "auto", algorithm=algorithm)


@family("keep_weights_packed", bits=(4, 8), rows=((), (3,), (2, 3)), with_bias=NO_YES)
def product_with_all_columns(draw, bits, rows, with_bias):
    b = ops.swap_last_axes(matrix(draw, 40, 7, bits).columns(ops.arange(7), F32))
    bias = draw.constant((7,)) if with_bias else None
    return Case(lambda x: product(x, b, bias=bias), [draw.array((*rows, 40))])


@family("keep_weights_packed", miss=("some_columns", "other_order", "other_axis"))
def product_with_another_matrix(draw, miss):
    numbers = {"some_columns": np.arange(9), "other_order": np.arange(16)[::-1].copy()}
    rows = matrix(draw, 16, 16).columns(constant(numbers.get(miss, np.arange(16))), F32)
    b = rows if miss == "other_axis" else ops.swap_last_axes(rows)
    return Case(lambda x: product(x, b), [draw.array((3, 16))], fires=False)


@family("fuse_into_packed_products", rows=(1, 3), with_scale=NO_YES, readers=(1, 2))
def norm_before_products(draw, rows, with_scale, readers):
    matrices = [matrix(draw, 40, 7 + i) for i in range(readers)]
    scale = draw.constant((40,)) if with_scale else None

    def build(x):
        normalised = layer_norm(x, (2,), 1e-2, scale, None, centred=False)
        return [each.product(normalised) for each in matrices]

    return Case(build, [draw.array((1, rows, 40))])


@family("fuse_into_packed_products", miss=("centred", "bias", "axes", "wide_scale", "also_output"))
def other_norms(draw, miss):
    weights = matrix(draw, 40, 7)
    scale = draw.constant((3, 40) if miss == "wide_scale" else (40,))
    bias = draw.constant((40,)) if miss == "bias" else None

    def build(x):
        axes = (0, 1) if miss == "axes" else (1,)
        normalised = layer_norm(x, axes, 1e-2, scale, bias, centred=miss == "centred")
        return [weights.product(normalised), *[normalised] * (miss == "also_output")]

    return Case(build, [draw.array((3, 40))], fires=False)


@family("fuse_into_packed_products", miss=(None, "rows", "source", "bits", "biases", "also_output"))
def gate(draw, miss):
    first, second = matrix(draw, 40, 7), matrix(draw, 40, 7, 8 if miss == "bits" else 4)
    bias = draw.constant((7,)) if miss == "biases" else None

    def build(x, other):
        up = second.product(other if miss == "source" else x, bias=bias)
        gated = ops.step("mul", ops.step("tanh", first.product(x, bias=bias)), up)
        return [gated, *[up] * (miss == "also_output")]

    shape = (2 if miss == "rows" else 1, 40)
    return Case(build, [draw.array(shape), draw.array(shape)], fires=miss is None)


@family("pack_halves", dtype=(F16, BF16), miss=(None, "rows", "small", "float32"))
def one_row_by_halves(draw, dtype, miss):
    dtype, depth = F32 if miss == "float32" else dtype, 30 if miss == "small" else 301
    weights, bias = draw.constant((depth, 230), dtype), draw.constant((230,), dtype)
    x = draw.array((1, 2 if miss == "rows" else 1, depth), dtype)
    return Case(lambda a: product(a, weights, bias=bias), [x], fires=miss is None)
