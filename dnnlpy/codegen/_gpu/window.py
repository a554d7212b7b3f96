"""Depthwise convolution and pooling: each work-item walks the window of a few channels."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ... import _sizes as sizes
from ..._problems.pool import MAX_LAST_NAN
from ..._problems.problem import Conv, Pool
from ...ir import _dsl as ir
from .._borders import locate
from .._epilogue import Access, parameter_values
from .._long_sums import BLOCK, LongSums
from .._plan import Launch, Plan, Tensors, is_ragged, numbered, stride_values
from .._recipe import kernel_writer
from .._schedule import Schedule
from .._target import Target
from .._types import SCALARS
from .doubles import Ending, fusion_of
from .index import LIBRARY, Divisor, each_element, element_group, index_type, launch_each, unravel
from .operands import PACKED, LeftMatrix, multiply_add
from .pack import Matrices, pack
from .taps import Slide, Taps, axis_values
from .tiling import RUN


class _WindowVariant(NamedTuple):
    kind: str  # "depthwise", or the kind of a `Pool`
    transposed: bool
    source: LeftMatrix
    fusion: Ending
    indices: Access | None
    channels_last: bool  # the order in which work-items take the result
    long: bool  # its sums are compensated
    lanes: int
    index_type: ir.Scalar
    items: int
    padding_mode: str


def depthwise(problem: Conv, tensors: Tensors, target: Target) -> Plan:
    rank = len(problem.axes)
    channels = problem.groups
    taps = math.prod(axis.kernel for axis in problem.axes)
    zero_point = tensors.get("weight_zero_point")
    view = tensors["weights"].permute(*range(3, 3 + rank), 1, 0)
    source = Matrices("weights", view, 0, zero_point and zero_point.insert_axes(0))
    values = dict.fromkeys(("inner", "padded", "blocks", "interleave", "matrices"), 1)
    values |= {"n": channels, "columns": channels, "pitch": taps, "packed_rows": taps}
    packing, size = pack(source, SCALARS[problem.sum_type], target, values)
    run = _launch("depthwise", problem.transposed, problem, tensors, target, {})
    return Plan(f"{target.hardware}:depthwise", (run,), prepare=(packing,), packed={PACKED: size})


def pool(problem: Pool, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    axes = [axis.reversed() if problem.backward else axis for axis in problem.axes]
    is_extended = problem.padding_mode != "zeros"
    ends = [
        axis.src + (axis.after if is_extended else sizes.minimum(axis.after, 0)) for axis in axes
    ]
    # The elements that an average counts.
    starts = [-axis.before if problem.count_padding else 0 for axis in axes]
    stops = [axis.src + axis.after for axis in axes] if problem.count_padding else ends
    values = numbered("end", ends) | numbered("counted", starts) | numbered("uncounted", stops)
    run = _launch(problem.kind, problem.backward, problem, tensors, target, values)
    return Plan(f"{target.hardware}:{problem.kind}_pool" + "_backward" * problem.backward, (run,))


def _launch(
    kind: str,
    transposed: bool,
    problem: Conv | Pool,
    tensors: Tensors,
    target: Target,
    values: dict[str, int],
) -> Launch:
    dst = tensors["dst"]
    src = Access.of("src", tensors["src"], 1)
    channels_last = dst.layout == "channels_last"
    lanes = RUN if channels_last and not is_ragged(dst.shape[1], RUN) else 1
    variant = _WindowVariant(
        kind,
        transposed,
        LeftMatrix(src, "src_zero_point" in tensors, SCALARS[problem.sum_type]),
        fusion_of(problem.epilogue, tensors, 1, target),
        Access.of("indices", tensors["indices"], 1) if "indices" in tensors else None,
        channels_last,
        kind in ("depthwise", "avg") and math.prod(axis.kernel for axis in problem.axes) > BLOCK,
        lanes,
        index_type(tensors, problem.axes),
        element_group(target),
        problem.padding_mode,
    )
    values = values | {"vectors": dst.shape[1] // lanes} | axis_values(problem.axes)
    arguments = values | stride_values(tensors) | parameter_values(problem.epilogue)
    return launch_each(_kernel(variant), arguments, dst.size // lanes)


@kernel_writer
def _kernel(variant: _WindowVariant) -> ir.Kernel:
    k = ir.Builder(variant.kind + "_window", variant.index_type)
    slides = Slide.each(k, len(variant.source.access.strides) - 2)
    vectors = Divisor.argument(k, "vectors")
    extents = [slide.divisor("dst") for slide in slides]
    with each_element(k) as at:
        if variant.channels_last:
            image, *pixel, vector = unravel(k, at, [*extents, vectors])
        else:
            image, vector, *pixel = unravel(k, at, [vectors, *extents])
        window = _WindowReader(
            k, variant, slides, image, k.let("channel", vector * variant.lanes), pixel
        )
        if variant.kind == "depthwise":
            result = window.weighted_sum()
        elif variant.transposed:
            result = window.gradient()
        else:
            result = window.average() if variant.kind == "avg" else window.maximum()
        variant.fusion.store(k, result, variant.fusion.offsets(k, [image, window.channel, *pixel]))
    return k.finish(work_group=(variant.items, 1, 1), reserved_regs=32, libraries=(LIBRARY,))


class _WindowReader(NamedTuple):
    k: ir.Builder
    variant: _WindowVariant
    slides: list[Slide]
    image: ir.Expr
    channel: ir.Expr
    pixel: list[ir.Expr]

    def weighted_sum(self) -> ir.Expr:
        k = self.k
        lanes = self.variant.lanes
        total = self._running(0)
        with self._each_tap(total) as (tap, places):
            # Going forward, padding is a 0 that is multiplied like any element.
            meets_zeros = not self.variant.transposed and self.variant.padding_mode == "zeros"
            inside = ir.all_of(map(Slide.holds, self.slides, places))
            value = self._read(places, inside if meets_zeros else ir.TRUE)
            at = self._flat(tap, "kernel") * k.argument("vectors") * lanes + self.channel
            weight = ir.load(k.buffer(PACKED, total.type.scalar), at, lanes)
            k.assign(total, multiply_add(value, weight, total))
        return total

    def maximum(self) -> ir.Expr:
        k = self.k
        scalar = self.variant.source.access.scalar
        indices = self.variant.indices
        best = self._running(-math.inf if scalar.is_float else scalar.limits[0])
        found = k.mutable("found", ir.Const(-1, ir.Type(self.variant.index_type, best.type.lanes)))
        with self._each_tap() as (_, places):
            value = k.let("value", self._read(places))
            stays = (value <= best) | ir.unequal(best, best)  # no number beats a NaN
            if self.variant.kind == MAX_LAST_NAN:
                stays &= ir.equal(value, value)
            if indices:
                k.assign(found, ir.select(stays & (found >= 0), found, self._flat(places, "src")))
            k.assign(best, ir.select(stays, best, value))
        if indices:
            buffer, strides = indices.bind(k)
            at = ir.dot([self.image, self.channel, *self.pixel], strides)
            k.store(buffer, at, ir.cast(found, buffer.scalar), strides[1])
        return best

    def average(self) -> ir.Expr:
        total = self._running(0)
        with self._each_tap(total) as (_, places):
            self.k.assign(total, total + self._read(places))
        return self._divided(total, self.pixel)

    def gradient(self) -> ir.Expr:
        k = self.k
        indices = self.variant.indices
        total = self._running(0)
        with self._each_tap(total) as (_, windows):
            share = self._read(windows)
            if indices:
                buffer, strides = indices.bind(k)
                at = ir.dot([self.image, self.channel, *windows], strides)
                chosen = ir.load(buffer, at, self.variant.lanes, strides[1])
                share = ir.select(ir.equal(chosen, self._flat(self.pixel, "dst")), share, 0)
            else:
                share = self._divided(share, windows)
            k.assign(total, total + share)
        places = zip(self.slides, self.pixel, strict=True)
        uncropped = ir.all_of(place < slide.size("end") for slide, place in places)
        return ir.select(uncropped, total, 0)

    @contextmanager
    def _each_tap(self, *sums: ir.Var) -> Iterator[tuple[list[ir.Expr], list[ir.Expr]]]:
        """Loops over the taps, giving each one's coordinates in the kernel and in the source.

        It keeps the `sums` accurate, to which the loop's body adds.
        """
        long_sums = LongSums(self.k, sums, self.variant.long)
        taps = list(map(self._taps, self.slides, self.pixel))
        with self.k.loops("tap", [along.length for along in taps]) as numbers:
            places = list(map(Taps.place, taps, numbers))
            extents = [slide.size("src") for slide in self.slides]
            places, _ = locate(self.k, places, extents, self.variant.padding_mode)
            yield list(map(Taps.tap, taps, numbers)), places
            long_sums.carry()
        long_sums.finish()

    def _taps(self, slide: Slide, at: ir.Expr) -> Taps:
        if self.variant.transposed:
            return slide.landing_taps(at, real_only=True)
        if self.variant.kind == "depthwise":
            return slide.all_taps(at)
        return slide.real_taps(at, self.variant.padding_mode != "zeros")

    def _read(self, places: list[ir.Expr], mask: ir.Expr = ir.TRUE) -> ir.Expr:
        source = self.variant.source
        _, strides = source.access.bind(self.k)
        at = ir.dot([self.image, self.channel, *places], strides)
        return source.load(self.k, at, strides[1], self.channel, self.variant.lanes, mask)

    def _running(self, start: float) -> ir.Var:
        lanes = ir.Type(self.variant.source.scalar, self.variant.lanes)
        return self.k.mutable("running", ir.Const(start, lanes))

    def _flat(self, places: list[ir.Expr], extent: str) -> ir.Expr:
        flat = places[0]
        for slide, place in zip(self.slides[1:], places[1:], strict=True):
            flat = flat * slide.size(extent) + place
        return flat

    def _divided(self, total: ir.Expr, window: list[ir.Expr]) -> ir.Expr:
        count: ir.Expr = ir.Const(1, self.k.index_type)
        for slide, at in zip(self.slides, window, strict=True):
            origin = slide.origin(at)
            first, stop = (
                slide.taps_below(origin, slide.size(e)) for e in ("counted", "uncounted")
            )
            count = count * ir.maximum(stop - first, 0)
        scalar = total.type.scalar if total.type.scalar.is_float else self.variant.fusion.math
        count = self.k.let("count", ir.cast(ir.maximum(count, 1), scalar))
        if scalar.is_float:
            return ir.cast(total, scalar) / count
        size = self.k.let("size", ir.select(total < 0, -total, total))
        whole = self.k.let("whole", size // count)
        # Twice the remainder reaches `count` at a tie, and an odd quotient then tips it.
        rounded = whole + ir.select(2 * (size % count) + whole % 2 > count, 1, 0)
        return ir.select(total < 0, -rounded, rounded)
