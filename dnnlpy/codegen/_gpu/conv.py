"""Convolution as an implicit product: a row for each pixel, and a term for each tap.

A transposed one is a product for each phase of its stride, with the taps that land on that phase.
"""

import math
from dataclasses import dataclass
from functools import partial

from ... import _sizes as sizes
from ..._problems.problem import Conv
from ...ir import _dsl as ir
from .._borders import locate as locate_in_source
from .._epilogue import Access, parameter_values
from .._plan import Plan, Tensors, ceil_div, numbered, round_up, stride_values
from .._schedule import Schedule
from .._target import Target
from . import compensation, window, winograd
from .doubles import Ending, fusion_of
from .index import Divisor, index_type, unravel
from .operands import PACKED, LeftMatrix, Loader, ProductLayout, ProductOperands, Runs, Storer
from .pack import Matrices, pack
from .product import multiply, path
from .relayout import with_dense_terms
from .taps import Slide, axis_values
from .tiling import RUN, Arithmetic, Tiling


def phases_and_pixels(problem: Conv) -> tuple[list[int], list[int]]:
    """Along each axis, the number of products and the number of pixels in each."""
    strides = [axis.stride if problem.transposed else 1 for axis in problem.axes]
    pairs = list(zip(problem.axes, strides, strict=True))
    return [sizes.minimum(a.dst, s) for a, s in pairs], [ceil_div(a.dst, s) for a, s in pairs]


def plan_convolution(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    if problem.depthwise:
        return window.depthwise(problem, tensors, target)
    if schedule.algorithm == "winograd":
        return winograd.plan(problem, tensors, target, schedule)
    direct = partial(plan, problem, target=target, tiling=Tiling.of(schedule))
    return with_dense_terms(direct, tensors, 1, problem.in_channels, target)


def plan(problem: Conv, tensors: Tensors, target: Target, tiling: Tiling) -> Plan:
    axes = problem.axes
    groups = problem.groups
    inner = problem.in_channels
    n = problem.out_channels
    arithmetic = Arithmetic.of_product(tensors, problem.sum_type, target)
    taps = math.prod(axis.kernel for axis in axes)
    # Folding regroups dpas's sums, so only the weights' shape and type may decide it.
    folded = taps > 1 and not problem.transposed
    folded &= 0 < 2 * round_up(inner, RUN) <= max(arithmetic.fragment_depth, 2 * RUN)
    layout = ProductLayout.of(arithmetic, tiling, taps, inner, n, folded)
    values = layout.values(groups, taps * layout.padded(inner), inner, n)

    zero_point = tensors.get("weight_zero_point")
    weights = tensors["weights"].permute(0, *range(3, 3 + len(axes)), 2, 1)
    source = Matrices("weights", weights, 1, zero_point and zero_point.split_first(groups))
    packing, size = pack(source, arithmetic.weights, target, values)

    phases, pixels = phases_and_pixels(problem)
    m = problem.batch * math.prod(pixels)
    matrices = groups * math.prod(phases)
    values |= {"m": m, "taps": taps} | numbered("phases", phases) | numbered("pixels", pixels)
    is_inside = (a.before <= 0 and (a.dst - 1) * a.stride - a.before < a.src for a in axes)
    product = _ConvolutionProduct(
        LeftMatrix(
            Access.of("src", tensors["src"], 1), "src_zero_point" in tensors, arithmetic.src
        ),
        fusion_of(problem.epilogue, tensors, 1, target),
        problem.transposed,
        pointwise=taps == 1 and not problem.transposed and all(is_inside),
        padding_mode=problem.padding_mode,
    )
    index = index_type(tensors, axes, size, m * matrices * n)
    arguments = values | axis_values(axes) | stride_values(tensors)
    name = "conv_transpose" if problem.transposed else "conv"
    run = multiply(
        name, product, layout, index, target, arguments | parameter_values(problem.epilogue),
        matrices,
    )  # fmt: skip
    made = Plan(path(name, layout, target), (run,), prepare=(packing,), packed={PACKED: size})
    if product.source.keeps_zero_point:
        return compensation.with_compensation(made, arithmetic, target, taps, matrix_channels=inner)
    return made


@dataclass(frozen=True)
class _ConvolutionProduct:
    source: LeftMatrix
    fusion: Ending
    transposed: bool
    pointwise: bool  # there is one tap, and it never meets padding
    padding_mode: str

    def operands(self, k: ir.Builder, matrix: ir.Expr) -> ProductOperands:
        _, (batch_stride, channel_stride, *strides) = self.source.access.bind(k)
        slides = Slide.each(k, len(strides))
        zero = ir.Const(0, k.index_type)
        kernel = [slide.size("kernel") for slide in slides]
        counts: list[Divisor | ir.Expr]
        if self.transposed:
            group, *phases = unravel(k, matrix, [slide.divisor("phases") for slide in slides])
            taps = [s.landing_taps(p, False) for s, p in zip(slides, phases, strict=True)]
            counts = [ir.maximum(along.length, 1) for along in taps]
            terms = k.let("terms", math.prod((t.length for t in taps), start=zero + 1))
        else:
            group = matrix
            taps = [slide.all_taps(zero) for slide in slides]
            counts = [slide.divisor("kernel") for slide in slides]
            terms = zero + 1 if self.pointwise else k.argument("taps")
        first_channel = k.let("channel", group * k.argument("inner"))

        def tap_numbers(term: ir.Expr) -> list[ir.Expr]:
            return [zero for _ in slides] if self.pointwise else unravel(k, term, counts[1:])

        def packed_row(term: ir.Expr) -> ir.Expr:
            if self.transposed:
                tap: ir.Expr = zero
                for along, number, size in zip(taps, tap_numbers(term), kernel, strict=True):
                    tap = tap * size + along.tap(number)
                term = tap
            return group * k.argument("pitch") + term * k.argument("padded")

        def locate(row: ir.Expr) -> list[ir.Expr]:
            return unravel(k, row, [slide.divisor("pixels") for slide in slides])

        def window(row: ir.Expr) -> list[ir.Expr]:
            """A row's image, and where its first tap lies."""
            image, *pixel = locate(row)
            return [image] + [
                k.let("origin", along.origin + (at if self.transposed else at * s.size("stride")))
                for along, s, at in zip(taps, slides, pixel, strict=True)
            ]

        def moves(term: ir.Expr) -> list[ir.Expr]:
            return [
                number * along.step for number, along in zip(tap_numbers(term), taps, strict=True)
            ]

        def reach(origins: list[ir.Expr], term: ir.Expr) -> tuple[list[ir.Expr], ir.Expr]:
            """How far from `origins` a term's element lies, and whether there is one."""
            moved = moves(term)
            if self.pointwise:
                return moved, ir.TRUE
            place = [origin + move for origin, move in zip(origins, moved, strict=True)]
            extents = [slide.size("src") for slide in slides]
            place, is_real = locate_in_source(k, place, extents, self.padding_mode)
            if self.padding_mode != "zeros":
                moved = [x - origin for x, origin in zip(place, origins, strict=True)]
            return moved, is_real

        def is_real(row: ir.Expr, term: ir.Expr) -> ir.Expr:
            return reach(window(row)[1:], term)[1]

        def runs(row: ir.Expr) -> Runs:
            image, *origins = window(row)
            base = image * batch_stride + first_channel * channel_stride
            base = k.let("base", base + ir.dot(origins, strides))

            def run(term: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
                moved, is_inside = reach(origins, term)
                return base + ir.dot(moved, strides), is_inside

            return run

        def loader(row: ir.Expr) -> Loader:
            run = runs(row)

            def load(term: ir.Expr, inner: ir.Expr, lanes: int, mask: ir.Expr) -> ir.Expr:
                start, is_inside = run(term)
                at = start + inner * channel_stride
                channel = first_channel + inner
                return self.source.load(k, at, channel_stride, channel, lanes, is_inside & mask)

            return load

        def storer(row: ir.Expr) -> Storer:
            image, *pixel = locate(row)
            exists: ir.Expr = ir.TRUE
            if self.transposed:
                places = zip(slides, pixel, phases, strict=True)
                pixel = [k.let("pixel", at * s.size("stride") + phase) for s, at, phase in places]
                exists = ir.all_of(at < s.size("dst") for s, at in zip(slides, pixel, strict=True))

            def store(column: ir.Expr, sums: ir.Expr, mask: ir.Expr) -> None:
                position = [image, group * k.argument("n") + column, *pixel]
                self.fusion.store(k, sums, self.fusion.offsets(k, position), exists & mask)

            return store

        return ProductOperands(
            terms, packed_row, loader, storer,
            is_real=is_real if self.source.keeps_zero_point else None,
            dense=self.source.dense_rows(k, channel_stride, runs),
        )  # fmt: skip
