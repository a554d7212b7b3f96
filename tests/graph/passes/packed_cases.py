"""Cases for the passes on products with packed matrices."""

import numpy as np
from pass_cases import KINDS, NO_YES, Case, family, product

import dnnlpy as dn
from dnnlpy._graph import ops
from dnnlpy._graph.graph import constant
from dnnlpy._graph.quantized import Matrix
from dnnlpy._problems.types import F32

KINDS["keep_weights_packed"] = set()


def matrix(draw, depth, count, bits=4):
    weights = dn.quantize_weights(draw.array((depth, count)), bits=bits, block=16)
    arrays = {name: constant(array) for name, array in weights._arrays.items()}
    return Matrix(weights._packing, weights.shape, arrays)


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
