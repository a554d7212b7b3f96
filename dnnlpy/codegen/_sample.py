"""What the CPU's and the GPU's sampling share: all the work at one point.

A point's taps are found in scalar arithmetic, and then serve a run of channels.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from .._problems.sample import MAX_DENSE_SAMPLES, Sample, math_type
from ..ir import _dsl as ir
from ._plan import Tensors, Values, numbered, stride_values, strides_of
from ._sample_taps import MAX_UNROLLED_TAPS, Tap, axis_taps, bounded, clamped, combined_taps
from ._types import SCALARS


class SampleVariant(NamedTuple):
    problem: Sample
    scalars: tuple[tuple[str, ir.Scalar], ...]  # of each array
    rank: int
    coordinate_type: ir.Scalar
    sum_type: ir.Scalar
    lanes: int  # for a `Point`, more than one needs dense channels, and enough to fill them
    block: int  # the channels whose sums are kept at once

    @classmethod
    def of(cls, problem: Sample, tensors: Tensors, lanes: int, block: int) -> "SampleVariant":
        scalars = tuple(sorted((name, SCALARS[each.dtype]) for name, each in tensors.items()))
        coordinates, sums = (SCALARS[math_type(tensors[n].dtype)] for n in ("coordinates0", "src"))
        return cls(problem, scalars, len(tensors["src"].shape) - 2, coordinates, sums, lanes, block)


def values_of(tensors: Tensors) -> Values:
    images, channels, *extents = tensors["src"].shape
    width = channels // tensors["coordinates0"].shape[1]
    return (
        stride_values(tensors) | numbered("size", extents) | {"image_count": images, "width": width}
    )


class Point:
    """One place in (batch, groups, rows, columns), and `count` channels of its group."""

    def __init__(
        self, k: ir.Builder, variant: SampleVariant, place: Sequence[ir.Expr], first: ir.Value,
        count: ir.Expr,
    ) -> None:  # fmt: skip
        self.k, self.variant, self.problem = k, variant, variant.problem
        self.place, self.count = place, count
        self.scalars = dict(variant.scalars)
        self.type = ir.Type(variant.sum_type, variant.lanes)
        self.src_strides = strides_of(k, "src", variant.rank + 2)
        self.dst_strides = strides_of(k, "dst", 4)
        self.extents = k.arguments("size", variant.rank, low=1)
        image = place[0]
        if "images" in self.scalars:
            named = ir.load(self._buffer("images"), image * k.argument("images_stride0"))
            image = bounded(ir.cast(named, k.index_type.scalar), k.argument("image_count") - 1)
        channel = k.let("channel", place[1] * k.argument("width") + first)
        self.src_start = k.let("src_start", ir.dot([image, channel], self.src_strides[:2]))
        self.dst_start = k.let(
            "dst_start", ir.dot([place[0], channel, *place[2:]], self.dst_strides)
        )
        if variant.lanes > 1:
            self.src_strides[1] = self.dst_strides[1] = ir.Const(1, k.index_type)
        self.scale = self._read("scales", variant.sum_type) if "scales" in self.scalars else None

    def write(self) -> None:
        starts = self._per_axis("coordinates")
        if self.problem.pooling:
            self._pool(starts)
            return
        axes = [self._taps(axis, x) for axis, x in enumerate(starts)]
        if math.prod(map(len, axes)) <= MAX_UNROLLED_TAPS:
            for channel, _, terms in self._each_vector(combined_taps(self.k, axes), 0, self.count):
                self._store(channel, functools.reduce(self._combined, terms))
            return
        with self._totals(0.0) as (totals, first, count):
            self._add_sample(axes, totals, first, count)

    def _pool(self, starts: list[ir.Expr]) -> None:
        k = self.k
        spans, counts = self._per_axis("spans"), self._per_axis("counts")
        runs = list(map(self._near_samples, starts, spans, counts, self.extents))
        has_samples = k.let("has_samples", ir.all_of(count >= 1 for count in counts))
        initial: ir.Value = 0.0
        if self.problem.pooling == "max":
            initial = ir.select(has_samples, ir.Const(-math.inf, self.type), 0)
        else:
            total = ir.cast(functools.reduce(ir.Expr.__mul__, counts), self.type.scalar)
            share = ir.select(has_samples, 1 / total, 0)
            self.scale = k.let("scale", share if self.scale is None else share * self.scale)
        with self._totals(initial) as (totals, first, count), ExitStack() as nest:
            axes = []
            for axis, (skipped, taken) in enumerate(runs):
                step = ir.cast(nest.enter_context(k.loop("sample", taken)), skipped.type.scalar)
                middle = starts[axis] + (skipped + step + 0.5) * spans[axis] / counts[axis]
                axes.append(self._taps(axis, middle))
            self._add_sample(axes, totals, first, count)

    def _near_samples(
        self, start: ir.Expr, span: ir.Expr, count: ir.Expr, extent: ir.Expr
    ) -> tuple[ir.Expr, ir.Expr]:
        """How many of a bin's samples to skip, and to take. A huge bin costs what the image does.

        Those that are left out are 0. If there are any, one that is taken is 0 too.
        """
        k = self.k
        step = k.let("step", span / count)
        is_dense = k.let("is_dense", step < 0.5)
        before = clamped(k, ir.call("floor", (-1 - start) / step) - 2, 0, count - 1)
        skipped = k.let("skipped", ir.select(is_dense, ir.Const(0, step.type), before))
        left = ir.maximum(ir.cast(count - skipped, k.index_type.scalar), 1)  # floats may cancel
        most = ir.select(is_dense, MAX_DENSE_SAMPLES, 2 * extent + 16)
        return skipped, k.let("taken", ir.select(count >= 1, ir.minimum(left, most), 0))

    @contextmanager
    def _totals(self, initial: ir.Value) -> Iterator[tuple[ir.Buffer, ir.Expr, ir.Expr]]:
        """For each block of channels: its running totals, its first channel and their number."""
        k, lanes, block = self.k, self.variant.lanes, self.variant.block
        start = initial if isinstance(initial, ir.Expr) else ir.Const(initial, self.type)
        totals = k.allocate("totals", self.type.scalar, block)
        with k.loop("block", self.count, step=block) as first:
            count = k.let("count", ir.minimum(self.count - first, block))
            with k.loop("slot", count, step=lanes) as slot:
                k.store(totals, slot, start)
            yield totals, first, count
            with k.loop("slot", count, step=lanes) as slot:
                self._store(self._channel(first + slot), ir.load(totals, slot, lanes))

    def _add_sample(
        self, axes: list[list[Tap]], totals: ir.Buffer, first: ir.Expr, count: ir.Expr
    ) -> None:
        """The taps of the inner axes are unrolled, and those of the others are loops."""
        k, axes = self.k, list(axes)
        with ExitStack() as nest:
            for axis, taps in enumerate(axes):
                if math.prod(map(len, axes)) > MAX_UNROLLED_TAPS:
                    number = nest.enter_context(k.loop("tap", len(taps)))
                    axes[axis] = [Tap(*(_chosen(k, number, f) for f in zip(*taps, strict=True)))]
            for _, slot, terms in self._each_vector(combined_taps(self.k, axes), first, count):
                total = ir.load(totals, slot, self.variant.lanes)
                k.store(totals, slot, functools.reduce(self._combined, [*terms, total]))

    def _each_vector(
        self, taps: list[Tap], first: ir.Value, count: ir.Expr
    ) -> Iterator[tuple[ir.Expr, ir.Expr, list[ir.Expr]]]:
        """Writes the caller's body with a vector's channel, its slot, and its weighted taps.

        It does so twice if a tap may be a zero, since most points need no mask.
        """
        k, lanes = self.k, self.variant.lanes
        is_inside = k.let("is_inside", ir.all_of(tap.is_real for tap in taps))
        for is_masked in (False,) if is_inside == ir.TRUE else (False, True):
            branch = k.otherwise() if is_masked else k.when(is_inside)
            with branch, k.loop("slot", count, step=lanes) as slot:
                channel = self._channel(first + slot)
                start = k.let("start", self.src_start + channel * self.src_strides[1])
                terms = []
                for offset, weight, is_real in taps:
                    mask = is_real if is_masked else ir.TRUE
                    element = ir.load(self._buffer("src"), start + offset, lanes, 1, mask)
                    terms.append(k.let("term", ir.cast(element, self.type.scalar) * weight))
                yield channel, slot, terms

    def _channel(self, wanted: ir.Expr) -> ir.Expr:
        """A ragged last vector moves back over the one before it, and so needs no mask."""
        lanes = self.variant.lanes
        return (
            self.k.let("channel", ir.minimum(wanted, self.count - lanes)) if lanes > 1 else wanted
        )

    def _combined(self, a: ir.Expr, b: ir.Expr) -> ir.Expr:
        if self.problem.pooling != "max":
            return a + b
        a, b = self.k.let("a", a), self.k.let("b", b)
        return ir.select((a > b) | ir.unequal(a, a), a, b)

    def _store(self, channel: ir.Expr, total: ir.Expr) -> None:
        dst = self._buffer("dst")
        result = ir.cast(total if self.scale is None else total * self.scale, dst.scalar)
        self.k.store(dst, self.dst_start + channel * self.dst_strides[1], result)

    def _taps(self, axis: int, x: ir.Expr) -> list[Tap]:
        extent, stride = self.extents[axis], self.src_strides[axis + 2]
        return axis_taps(self.k, self.problem, x, extent, stride, self.type.scalar)

    def _per_axis(self, kind: str) -> list[ir.Expr]:
        variant = self.variant
        return [self._read(f"{kind}{a}", variant.coordinate_type) for a in range(variant.rank)]

    def _read(self, name: str, scalar: ir.Scalar) -> ir.Expr:
        at = ir.dot(self.place, strides_of(self.k, name, 4))
        return self.k.let("given", ir.cast(ir.load(self._buffer(name), at), scalar))

    def _buffer(self, name: str) -> ir.Buffer:
        return self.k.buffer(name, self.scalars[name])


def _chosen(k: ir.Builder, number: ir.Expr, options: Sequence[ir.Expr]) -> ir.Expr:
    chosen = options[0]
    for i, option in enumerate(options[1:], 1):
        chosen = ir.select(ir.equal(number, i), option, chosen)
    return k.let("chosen", chosen)
