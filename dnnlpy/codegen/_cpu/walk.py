"""A box of results, and the source elements and taps that it needs.

The batch is axis 0, with a kernel of one. A transposed convolution is a set of forward ones, one
for each phase of its stride, so a box of it takes every `stride`-th result and some of the taps.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..._problems.window import Axis
from ...ir import _dsl as ir
from .._plan import ceil_div, numbered
from . import jobs


class Walk(NamedTuple):
    """Along one axis: result `dst + j * dst_step`, for j below `length`, takes its tap t below
    `taps` from source `src + j * src_step + t * tap_step` and weight `weight + t * weight_step`."""

    length: ir.Expr
    dst: ir.Expr
    dst_step: ir.Expr
    src: ir.Expr
    src_step: ir.Expr
    taps: ir.Expr
    tap_step: ir.Expr
    weight: ir.Expr
    weight_step: ir.Expr
    src_extent: ir.Expr

    @classmethod
    def over(cls, first: ir.Expr, length: ir.Value, extent: ir.Expr) -> "Walk":
        """Of a kernel of one: each result takes the element at its own place."""
        one = ir.index(1)
        return cls(ir.index(length), first, one, first, one, one, one, ir.index(0), one, extent)

    def holds(self, coordinate: ir.Expr) -> ir.Expr:
        """Whether that source element is real, and not padding."""
        return (coordinate >= 0) & (coordinate < self.src_extent)


def real_span(
    k: ir.Builder, first: ir.Expr, step: ir.Value, count: ir.Expr, extent: ir.Expr
) -> tuple[ir.Expr, ir.Expr]:
    """Of `count` elements, `step` apart from `first` on: the first real one, and their end."""
    begin, end = (ir.ceil_div(ir.maximum(edge - first, 0), step) for edge in (0, extent))
    return k.let("begin", ir.minimum(begin, count)), k.let("end", ir.minimum(end, count))


class Lattice(NamedTuple):
    """The host's side of the walks. `steps` are the axes as one phase sees them."""

    axes: tuple[Axis, ...]
    steps: tuple[Axis, ...]
    phases: tuple[int, ...]
    transposed: bool

    @classmethod
    def of(cls, batch: int, axes: Sequence[Axis], transposed: bool) -> "Lattice":
        axes = (Axis(batch, batch, 1, 1, 1, 0, 0), *axes)
        if not transposed:
            return cls(axes, axes, (1,) * len(axes), transposed)
        return cls(
            axes, tuple(map(_phase, axes)), tuple(min(a.stride, a.dst) for a in axes), transposed
        )

    def box(self, budget: int) -> tuple[int, ...]:
        """Where a transposed kernel far outgrows the source, distant results share no real tap."""
        extents = [
            min(a.dst, a.src) if self.transposed and a.kernel > 2 * a.src else a.dst
            for a in self.steps
        ]
        return jobs.box_of(extents, budget)

    def seen_by(self, box: Sequence[int]) -> list[Axis]:
        """The steps, with as many taps as one box may take."""
        if not self.transposed:
            return list(self.steps)
        return [
            a._replace(kernel=min(a.kernel, max(ceil_div(a.src + count - 1, a.dilation), 1)))
            for a, count in zip(self.steps, box, strict=True)
        ]

    def counts(self, box: Sequence[int]) -> list[int]:
        parts = zip(self.steps, box, self.phases, strict=True)
        return [ceil_div(axis.dst, size) * phases for axis, size, phases in parts]

    def values(self, box: Sequence[int]) -> dict[str, int]:
        values = numbered("box", box) | numbered("boxes", self.counts(box))
        values |= numbered("phases", self.phases) | numbered("period", map(_period, self.axes))
        for field in Axis._fields:
            values |= numbered(f"axis_{field}", (getattr(axis, field) for axis in self.axes))
        return values


def _period(axis: Axis) -> int:
    """Taps this far apart fall on results of the same phase."""
    return axis.stride // math.gcd(axis.stride, axis.dilation)


def _phase(axis: Axis) -> Axis:
    return axis._replace(
        dst=ceil_div(axis.dst, axis.stride),
        kernel=ceil_div(axis.kernel, _period(axis)),
        stride=1,
        dilation=axis.dilation * _period(axis) // axis.stride,
    )


def walks(k: ir.Builder, box_index: ir.Expr, rank: int, transposed: bool = False) -> list[Walk]:
    """The walks of one box, along the batch and `rank` spatial axes."""
    places = jobs.unflatten(k, box_index, k.arguments("boxes", rank + 1))
    return [
        (_transposed if transposed and i else _forward)(k, i, at) for i, at in enumerate(places)
    ]


def _forward(k: ir.Builder, i: int, place: ir.Expr) -> Walk:
    zero, one, box = ir.index(0), ir.index(1), k.argument(f"box{i}")
    first = k.let("first", place * box)
    count = k.let("count", ir.minimum(box, k.argument(f"axis_dst{i}") - first))
    extent = k.argument(f"axis_src{i}")
    if i == 0:
        return Walk.over(first, count, extent)
    stride, taps, dilation, before = _geometry(k, i)
    src = k.let("src", first * stride - before)
    return Walk(count, first, one, src, stride, taps, dilation, zero, one, extent)


def _transposed(k: ir.Builder, i: int, place: ir.Expr) -> Walk:
    stride, kernel, dilation, before = _geometry(k, i)
    box, period = k.argument(f"box{i}"), k.argument(f"period{i}")
    block, phase = jobs.unflatten(k, place, (0, k.argument(f"phases{i}")))
    first = k.let("first", phase + block * box * stride)
    left = ir.maximum(ir.ceil_div(k.argument(f"axis_dst{i}") - first, stride), 0)
    # The taps run from last to first, so that the source runs forwards.
    last = k.mutable("last_tap", -1)
    with k.loop("tap", kernel, start=ir.maximum(kernel - period, 0)) as tap:
        with k.when(ir.equal((first + before - tap * dilation) % stride, 0)):
            k.assign(last, tap)
    count, extent = k.let("count", ir.minimum(box, left)), k.argument(f"axis_src{i}")
    src = k.let("src", (first + before - last * dilation) // stride)
    tap_step = k.let("tap_step", dilation // (stride // period))
    # Taps that meet no real element from any result of the box are left out.
    begin, end = real_span(
        k, src + count - 1, tap_step, (last + period) // period, extent + count - 1
    )
    return Walk(
        length=count,
        dst=first,
        dst_step=stride,
        src=k.let("src", src + begin * tap_step),
        src_step=ir.index(1),
        taps=k.let("taps", ir.maximum(end - begin, 0)),
        tap_step=tap_step,
        weight=k.let("weight", last - begin * period),
        weight_step=k.let("weight_step", -period),
        src_extent=extent,
    )


def _geometry(k: ir.Builder, i: int) -> list[ir.Expr]:
    return [k.argument(f"axis_{name}{i}") for name in ("stride", "kernel", "dilation", "before")]
