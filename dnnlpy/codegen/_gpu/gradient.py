"""The gradient of a convolution's weights, as a product whose sums run over images and pixels.

The result is small and its sums are long, so they are cut into slices that run side by side. A
last kernel adds the slices in order.
"""

import math
from dataclasses import dataclass

from ... import _sizes as sizes
from ..._problems.problem import WeightGradient
from ...ir import _dsl as ir
from .._epilogue import Access
from .._plan import Launch, Plan, Tensors, ceil_div, round_up, stride_values
from .._schedule import Schedule
from .._target import Target
from .index import Divisor, index_type, unravel
from .operands import PACKED, LeftMatrix, Loader, ProductLayout, ProductOperands, Storer
from .pack import Matrices, pack
from .product import multiply, path
from .reduce import PARTIAL, add_slices, channel_sums
from .taps import Slide, axis_values
from .tiling import Arithmetic, ranked

_PACKED_ELEMENTS = 2**24  # the gradient is packed piece by piece, so scratch memory is bounded
_SHORTEST_SLICE = 256
_LONGEST_PLAIN_SLICE = 1024
_WORK_GROUPS = 512  # to aim for; were it the device's own count, that would change the sums' bits


def plan(problem: WeightGradient, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    if problem.algorithm == "winograd":
        raise ValueError("algorithm='winograd' is for the CPU; a GPU has only the direct sum")
    launches, scratch = channel_sums(problem, tensors, target, "grad_bias")
    name = f"{target.hardware}:bias_gradient"
    if problem.depthwise:
        more, memory = channel_sums(problem, tensors, target, "dst")
        name = f"{target.hardware}:depthwise_gradient"
    elif tensors["dst"].size:
        more, memory, name = _products(problem, tensors, target)
    else:
        more = []
        memory = {}
    buffers = {
        key: sizes.maximum(scratch.get(key, 0), memory.get(key, 0)) for key in scratch | memory
    }
    return Plan(name, (*launches, *more), buffers)


def _products(
    problem: WeightGradient, tensors: Tensors, target: Target
) -> tuple[list[Launch], dict[str, int], str]:
    axes = problem.axes
    groups = problem.groups
    grad = tensors["grad"]
    m = math.prod(axis.kernel for axis in axes) * problem.in_channels
    n = problem.out_channels
    inner = axes[-1].dst
    arithmetic = Arithmetic.of(tensors["src"].dtype, grad.dtype, problem.sum_type, target)
    products = groups * target.compute_units  # slicing will fill the device, whatever the tiling
    usable = target.for_operands(tensors["src"].dtype, grad.dtype)
    tiling = ranked(problem.sum_type, usable, products, m, n, scattered=True)[0]
    layout = ProductLayout.of(arithmetic, tiling, 1, inner, n, folded=True)
    layout = layout._replace(ragged_inner=True, short_inner=0)  # one kernel for every width

    terms = problem.batch * math.prod(axis.dst for axis in axes[:-1])
    length = terms * layout.padded(inner)
    room = max(_PACKED_ELEMENTS // (groups * round_up(n, tiling.columns)), 1)
    piece = round_up(sizes.minimum(sizes.maximum(length, 1), room), layout.depth)
    tiles = groups * ceil_div(m, tiling.rows) * ceil_div(n, tiling.columns)
    slices = sizes.minimum(ceil_div(_WORK_GROUPS, tiles), ceil_div(piece, _SHORTEST_SLICE))
    values = layout.values(groups, piece, inner, n) | axis_values(axes) | stride_values(tensors)
    values |= {"m": m, "terms": terms, "in_channels": problem.in_channels}
    values["slice"] = round_up(ceil_div(piece, slices), layout.depth)
    is_short = sizes.surely(sizes.less(values["slice"], _LONGEST_PLAIN_SLICE + 1))
    layout = layout._replace(long=not is_short)

    # (groups, batch, *pixels, out_channels)
    by_group = grad.permute(1, 0, *range(2, 2 + len(axes))).split_first(groups)
    source = Matrices("grad", by_group.permute(0, *range(2, 3 + len(axes)), 1), 1)
    product = _GradientProduct(
        LeftMatrix(Access.of("src", tensors["src"], 1), False, arithmetic.src)
    )
    partial = slices * groups * m * n
    launches: list[Launch] = []
    pieces = int(ceil_div(sizes.maximum(length, 1), round_up(room, layout.depth)))
    for first in (i * piece for i in range(pieces)):
        packing, size = pack(source, arithmetic.weights, target, values, first)
        index = index_type(tensors, axes, size, partial, length)
        span = {"first": first, "stop": sizes.minimum(first + piece, length)}
        run = multiply("gradient", product, layout, index, target, values | span, slices * groups)
        launches += packing, run
    dst = tensors["dst"].permute(0, *range(3, 3 + len(axes)), 2, 1)
    launches.append(add_slices("dst", dst, slices, arithmetic.sums, target))
    scratch = {PACKED: size, PARTIAL: partial * arithmetic.sums.size}
    return launches, scratch, path("gradient", layout, target)


@dataclass(frozen=True)
class _GradientProduct:
    """A row for each tap and input channel, and a term for each line of the gradient."""

    source: LeftMatrix

    def operands(self, k: ir.Builder, matrix: ir.Expr) -> ProductOperands:
        _, (batch_stride, channel_stride, *strides) = self.source.access.bind(k)
        slides = Slide.each(k, len(strides))
        channels = Divisor.argument(k, "in_channels")
        part, group = unravel(k, matrix, [Divisor.argument(k, "matrices")])
        first = k.argument("first")
        start = k.let("start", first + part * k.argument("slice"))
        stop = k.let("stop", ir.minimum(start + k.argument("slice"), k.argument("stop")))

        def loader(row: ir.Expr) -> Loader:
            *taps, channel = unravel(k, row, [*(s.divisor("kernel") for s in slides[1:]), channels])
            base = k.let("base", (group * channels.value + channel) * channel_stride)
            shifts = [
                k.let("shift", tap * slide.size("dilation") - slide.size("before"))
                for slide, tap in zip(slides, taps, strict=True)
            ]

            def load(term: ir.Expr, inner: ir.Expr, lanes: int, mask: ir.Expr) -> ir.Expr:
                image, *line = unravel(k, term, [slide.divisor("dst") for slide in slides[:-1]])
                pixel = zip(slides, [*line, inner], shifts, strict=True)
                places = [k.let("place", at * s.size("stride") + shift) for s, at, shift in pixel]
                at = base + image * batch_stride + ir.dot(places, strides)
                step = slides[-1].size("stride")
                places[-1] = ir.ramp(places[-1], lanes, step)
                mask &= ir.all_of(s.holds(place) for s, place in zip(slides, places, strict=True))
                return self.source.load(k, at, step * strides[-1], channel, lanes, mask)

            return load

        def storer(row: ir.Expr) -> Storer:
            def store(column: ir.Expr, sums: ir.Expr, mask: ir.Expr) -> None:
                partial = k.buffer(PARTIAL, sums.type.scalar)
                at = k.let("at", (matrix * k.argument("m") + row) * k.argument("n") + column)
                earlier = ir.load(partial, at, sums.type.lanes, mask=mask & (first > 0))
                k.store(partial, at, sums + earlier, mask=mask)

            return store

        first_row = group * k.argument("pitch") - first
        return ProductOperands(
            k.argument("terms"), lambda _: first_row, loader, storer, (start, stop)
        )
