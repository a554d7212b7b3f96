"""Winograd's convolution: launches transform the source, judge it, multiply, and transform back.

Each point of a tile has a matrix product of its own, with a row for each tile. The transformed
source and the products lie in scratch memory as (group, point, tile, channel), so a large batch
is taken in pieces.
"""

import math
from dataclasses import dataclass

from ... import _sizes as sizes
from ..._problems.problem import Conv
from ..._problems.types import F32
from ...ir import _dsl as ir
from .._bilinear import Form, forms_of, minimal_filter
from .._epilogue import Access, parameter_values
from .._plan import Launch, Plan, Tensors, ceil_div, numbered, round_up, stride_values
from .._schedule import Schedule
from .._target import Target
from . import winograd_transforms as transforms
from .doubles import fusion_of
from .index import element_group, index_type, launch_each
from .operands import PACKED, Loader, ProductLayout, ProductOperands, Storer, load_aligned
from .product import multiply, path
from .tiling import Arithmetic, Tiling
from .winograd_transforms import PEAKS, PRODUCTS, TRANSFORMED, VERDICTS

_SCRATCH_BYTES = 2**28
_FREE_SCRATCH_BYTES = 2**30  # with free sizes, each number of pieces is a class of its own


def tile_counts(problem: Conv, forms: tuple[Form, ...]) -> list[int]:
    """How many tiles lie along each axis."""
    pairs = zip(problem.axes, forms, strict=True)
    return [ceil_div(axis.dst, form.results) for axis, form in pairs]


def point_count(forms: tuple[Form, ...]) -> int:
    return math.prod(minimal_filter(*form).products for form in forms)


def plan(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    forms = forms_of(problem, schedule)
    inner = problem.in_channels
    layout = ProductLayout.of(
        Arithmetic.of(F32, F32, F32, target), Tiling.of(schedule), 1, inner, 0
    )
    layout = layout._replace(ragged_inner=False)  # the scratch memory's rows are padded
    padded = layout.padded(inner)
    n = round_up(problem.out_channels, layout.store_lanes)
    matrices = problem.groups * point_count(forms)
    values = layout.values(matrices, padded, inner, n) | _sizes(problem, tensors, forms)
    arguments = values | parameter_values(problem.epilogue)

    tiles = problem.batch * math.prod(tile_counts(problem, forms))
    results = math.prod(form.results for form in forms)
    words = {  # of scratch memory for each tile
        TRANSFORMED: matrices * padded,
        PRODUCTS: matrices * n,
        PEAKS: problem.groups * padded,
        VERDICTS: problem.groups * results,
    }
    most = _FREE_SCRATCH_BYTES if sizes.is_free(tiles) else _SCRATCH_BYTES
    room = min(most, target.max_allocation) // (4 * sum(words.values()))
    pieces = int(ceil_div(tiles, max(room, 1)))
    piece = ceil_div(tiles, pieces)
    scratch = {name: 4 * piece * count for name, count in words.items()}
    packed_columns = values["blocks"] * values["columns"]
    packed = 4 * matrices * padded * packed_columns
    index = index_type(tensors, problem.axes, packed, *scratch.values())
    items = element_group(target)
    src, weights = (Access.of(name, tensors[name], 1) for name in ("src", "weights"))
    fusion = fusion_of(problem.epilogue, tensors, 1, target)
    source = transforms.PaddedSource(src, problem.padding_mode)
    forth = transforms.source_kernel(forms, source, index, items)
    judge = transforms.verdicts_kernel(forms, source, index, items)
    back = transforms.results_kernel(forms, source, weights, fusion, index, items, target.sub_group)

    launches: list[Launch] = []
    for first in (i * piece for i in range(pieces)):
        m = sizes.minimum(piece, tiles - first)
        part = arguments | {"first_tile": first, "m": m, "tile_results": results}
        launches += (
            launch_each(forth, part, problem.groups * m * padded),
            launch_each(judge, part, problem.groups * m * results),
            multiply("winograd", _PointProduct(), layout, index, target, part, matrices),
            launch_each(back, part, problem.groups * m * problem.out_channels),
        )
    packer = transforms.weights_kernel(forms, weights, index, items)
    packing = launch_each(packer, values, problem.groups * padded * packed_columns)
    name = "winograd_" + "x".join(str(form.results) for form in forms)
    return Plan(path(name, layout, target), tuple(launches), scratch, (packing,), {PACKED: packed})


def _sizes(problem: Conv, tensors: Tensors, forms: tuple[Form, ...]) -> dict[str, int]:
    """A transposed layer, whose strides are 1, is a forward one with its taps reversed."""
    axes = problem.axes
    weights = tensors["weights"]
    before = [axis.before for axis in axes]
    first_tap = 0
    if problem.transposed:
        before = [axis.kernel - 1 - axis.before for axis in axes]
        steps = weights.strides[3:]
        first_tap = sum((axis.kernel - 1) * step for axis, step in zip(axes, steps, strict=True))
        weights = weights._replace(strides=(*weights.strides[:3], *(-step for step in steps)))
    return {
        **stride_values({**tensors, "weights": weights}),
        **numbered("tiles", tile_counts(problem, forms)),
        **numbered("src", (axis.src for axis in axes)),
        **numbered("dst", (axis.dst for axis in axes)),
        **numbered("before", before),
        "first_tap": first_tap,
        "groups": problem.groups,
        "out_channels": problem.out_channels,
    }


@dataclass(frozen=True)
class _PointProduct:
    """Dense matrices in scratch memory. One kernel serves every layer that has the same tiling."""

    def operands(self, k: ir.Builder, matrix: ir.Expr) -> ProductOperands:
        first_row = k.let("first_row", matrix * k.argument("m"))

        def loader(row: ir.Expr) -> Loader:
            buffer = k.buffer(TRANSFORMED, ir.Scalar.F32)
            start = k.let("start", (first_row + row) * k.argument("padded"))
            return lambda term, inner, lanes, mask: load_aligned(buffer, start + inner, lanes)

        def storer(row: ir.Expr) -> Storer:
            buffer = k.buffer(PRODUCTS, ir.Scalar.F32)
            start = k.let("start", (first_row + row) * k.argument("n"))
            return lambda column, sums, mask: k.store(buffer, start + column, sums)

        packed_row = k.let("packed_row", matrix * k.argument("pitch"))
        return ProductOperands(ir.Const(1, k.index_type), lambda _: packed_row, loader, storer)
