"""Packs the right matrix of a product: converted, less its zero point, and padded with zeros.

The result is (block of columns, matrix, row / interleave, column, row % interleave).
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ... import _sizes as sizes
from ..._problems.tensor import Tensor
from ...ir import _dsl as ir
from .._plan import Launch, numbered
from .._recipe import kernel_writer
from .._target import Target
from .._types import SCALARS
from .index import LIBRARY, Divisor, each_element, element_group, index_type, launch_each, unravel
from .operands import PACKED


class Matrices(NamedTuple):
    """A view (*matrices, *terms, inner, n) of the array `name`. `rank` axes count the matrices."""

    name: str
    view: Tensor
    rank: int
    zero_point: Tensor | None = None  # one for each column of each matrix, or the same for all


def pack(
    source: Matrices, scalar: ir.Scalar, target: Target, values: Mapping[str, int], first: int = 0
) -> tuple[Launch, int]:
    """The launch that packs the rows from `first` on, and the bytes that it fills.

    `values` are those of a `ProductLayout`.
    """
    name, view, rank, zero_point = source
    count = values["blocks"] * values["packed_rows"] * values["columns"]
    terms = math.prod(view.shape[rank:-2])
    index = index_type({name: view}, (), count, terms * values["padded"])
    ranks = rank, len(view.shape) - 2 - rank
    scalars = SCALARS[view.dtype], scalar
    kernel = _kernel(name, ranks, scalars, zero_point is not None, index, element_group(target))
    complete = {**values, **numbered("extent", view.shape), **numbered("step", view.strides)}
    complete |= {"first": first, "terms": terms, "slices": values["pitch"] // values["interleave"]}
    if zero_point is not None:
        complete |= numbered("zero_step", zero_point.strides)
    return launch_each(kernel, complete, count), sizes.maximum(count, 1) * scalar.size


@kernel_writer
def _kernel(
    name: str,
    ranks: tuple[int, int],
    scalars: tuple[ir.Scalar, ir.Scalar],
    has_zero_point: bool,
    index: ir.Scalar,
    items: int,
) -> ir.Kernel:
    k = ir.Builder("pack", index)
    given, packed = scalars
    matrices, slices, columns, interleave, padded = (
        Divisor.argument(k, size)
        for size in ("matrices", "slices", "columns", "interleave", "padded")
    )
    extents = Divisor.arguments(k, "extent", sum(ranks))
    with each_element(k) as at:
        block, matrix, part, column, rest = unravel(k, at, [matrices, slices, columns, interleave])
        row = k.let("row", k.argument("first") + part * interleave.value + rest)
        term, inner = unravel(k, row, [padded])
        column = k.let("column", block * columns.value + column)
        limits = (term, "terms"), (inner, "inner"), (column, "n")
        real = k.let("real", ir.all_of(place < k.argument(size) for place, size in limits))
        position = unravel(k, matrix, extents[1 : ranks[0]]) if ranks[0] else []
        position += unravel(k, term, extents[ranks[0] + 1 :]) if ranks[1] else []
        offset = ir.dot([*position, inner, column], k.arguments("step", sum(ranks) + 2))
        value = ir.cast(ir.load(k.buffer(name, given), offset, mask=real), packed)
        if has_zero_point:
            zeros = k.buffer("weight_zero_point", ir.Scalar.S32)
            offset = ir.dot([matrix, column], k.arguments("zero_step", 2))
            value = value - ir.cast(ir.load(zeros, offset, mask=real), packed)
        k.store(k.buffer(PACKED, packed), at, value)
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))
