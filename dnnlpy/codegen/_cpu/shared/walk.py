"""A box of results, and the source elements and taps that it needs.

The batch is axis 0, with a kernel of one. A transposed convolution is a set of forward ones, one
for each phase of its stride, so a box of it takes every `stride`-th result and some of the taps.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.problem import Conv
from ...._problems.types import FLOATS
from ...._problems.window import Axis
from ....ir import _dsl as ir
from ..._long_sums import LONGEST_PLAIN_PRODUCT
from ..._plan import ceil_div, numbered
from . import jobs


class Walk(NamedTuple):
    """One axis of a box, inside a kernel.

    Result j, for j below `length`, lies at `dst + j * dst_step`. Its tap t, for t below `taps`,
    multiplies element `src + j * src_step + t * tap_step` by weight `weight + t * weight_step`.
    An element below 0, or from `src_extent` on, is padding.
    """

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
        """The walk of a kernel of one tap: each result takes the element at its own place."""
        one = ir.index(1)
        return cls(ir.index(length), first, one, first, one, one, one, ir.index(0), one, extent)

    @property
    def window(self) -> ir.Expr:
        """How many source elements lie from the first that it reads to the last."""
        return (self.length - 1) * self.src_step + (self.taps - 1) * self.tap_step + 1

    def result(self, j: ir.Value) -> ir.Expr:
        return self.dst + j * self.dst_step

    def holds(self, coordinate: ir.Expr) -> ir.Expr:
        """Whether that source element is real, and not padding."""
        return (coordinate >= 0) & (coordinate < self.src_extent)


def real_span(
    k: ir.Builder, first: ir.Expr, step: ir.Value, count: ir.Expr, extent: ir.Expr
) -> tuple[ir.Expr, ir.Expr]:
    """Which of `count` elements, `step` apart from `first` on, are real, as (begin, end)."""
    begin, end = (ir.ceil_div(ir.maximum(edge - first, 0), step) for edge in (0, extent))
    return k.let("begin", ir.minimum(begin, count)), k.let("end", ir.minimum(end, count))


class Lattice(NamedTuple):
    """Cuts the results into boxes when planning, and gives the arguments that `walks` reads."""

    axes: tuple[Axis, ...]
    steps: tuple[Axis, ...]  # the axes of the forward convolution that one phase is
    phases: tuple[int, ...]
    transposed: bool

    @classmethod
    def of(cls, batch: int, axes: Sequence[Axis], transposed: bool) -> "Lattice":
        axes = (Axis(batch, batch, 1, 1, 1, 0, 0), *axes)
        if not transposed:
            return cls(axes, axes, (1,) * len(axes), transposed)
        phases = tuple(sizes.minimum(axis.stride, axis.dst) for axis in axes)
        return cls(axes, tuple(map(_phase, axes)), phases, transposed)

    def box(self, budget: int) -> tuple[int, ...]:
        """The extents of a box of at most `budget` results."""
        # Where a transposed kernel is far longer than the source, distant results share no real
        # tap. A box that held them would multiply mostly padding.
        extents = [
            sizes.minimum(a.dst, a.src)
            if self.transposed and a.kernel > 2 * sizes.typical(a.src)
            else a.dst
            for a in self.steps
        ]
        return jobs.box_of(extents, budget)

    def seen_by(self, box: Sequence[int]) -> list[Axis]:
        """The steps, with no more taps than one box can take."""
        if not self.transposed:
            return list(self.steps)
        reach = (ceil_div(a.src + n - 1, a.dilation) for a, n in zip(self.steps, box, strict=True))
        return [
            axis._replace(kernel=min(axis.kernel, max(taps, 1)))
            if not sizes.is_free(taps)
            else axis
            for axis, taps in zip(self.steps, reach, strict=True)
        ]

    def counts(self, box: Sequence[int]) -> list[int]:
        """How many boxes lie along each axis."""
        parts = zip(self.steps, box, self.phases, strict=True)
        return [ceil_div(axis.dst, size) * phases for axis, size, phases in parts]

    def values(self, box: Sequence[int]) -> dict[str, int]:
        values = numbered("box", box) | numbered("boxes", self.counts(box))
        for field in Axis._fields:  # the padding becomes "axis_before1" and so on
            values |= numbered(f"axis_{field}", (getattr(axis, field) for axis in self.axes))
        if self.transposed:
            values |= numbered("phases", self.phases)
            values |= numbered("period", map(_period, self.axes))
            values |= numbered("inverse", map(_inverse, self.axes))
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


def _inverse(axis: Axis) -> int:
    """The inverse of minus the period, modulo the distance between a phase's taps."""
    return pow(-_period(axis), -1, _phase(axis).dilation)


def walks(k: ir.Builder, box_index: ir.Expr, rank: int, transposed: bool = False) -> list[Walk]:
    """The walks of one box, along the batch and `rank` spatial axes."""
    return walks_at(k, jobs.unflatten(k, box_index, k.arguments("boxes", rank + 1)), transposed)


def walks_at(k: ir.Builder, places: Sequence[ir.Expr], transposed: bool) -> list[Walk]:
    """As `walks`, given the box's number along each axis. Its phases count fastest."""
    return [
        (_transposed if transposed and i else _forward)(k, i, at) for i, at in enumerate(places)
    ]


def forward_walk(k: ir.Builder, i: int, first: ir.Expr, count: ir.Expr) -> Walk:
    """The walk of `count` results from `first` on, along axis `i` of a forward convolution."""
    walk = Walk.over(k.let("first", first), k.let("count", count), k.argument(f"axis_src{i}"))
    if i == 0:
        return walk
    stride, taps, dilation, before = _geometry(k, i)
    src = k.let("src", walk.dst * stride - before)
    return walk._replace(src=src, src_step=stride, taps=taps, tap_step=dilation)


def _forward(k: ir.Builder, i: int, place: ir.Expr) -> Walk:
    box = k.argument(f"box{i}")
    first = k.let("first", place * box)
    return forward_walk(k, i, first, ir.minimum(box, k.argument(f"axis_dst{i}") - first))


def _transposed(k: ir.Builder, i: int, place: ir.Expr) -> Walk:
    stride, _, dilation, before = _geometry(k, i)
    box = k.argument(f"box{i}")
    period = k.argument(f"period{i}")
    extent = k.argument(f"axis_src{i}")
    block, phase = jobs.unflatten(k, place, (0, k.argument(f"phases{i}")))
    first = k.let("first", phase + block * box * stride)
    left = ir.maximum(ir.ceil_div(k.argument(f"axis_dst{i}") - first, stride), 0)
    count = k.let("count", ir.minimum(box, left))
    tap_step = k.let("tap_step", dilation // (stride // period))
    # The taps run from last to first, so that the source runs forwards.
    last = _last_tap(k, i, first + before, tap_step)
    src = k.let("src", (first + before - last * dilation) // stride)
    # Taps that meet no real element from any result of the box are left out.
    taps = (last + period) // period
    begin, end = real_span(k, src + count - 1, tap_step, taps, extent + count - 1)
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


def _last_tap(k: ir.Builder, i: int, reach: ir.Expr, tap_step: ir.Expr) -> ir.Expr:
    """The last tap t for which the stride divides `reach - t * dilation`, or else -1.

    Divided by the greatest common divisor of stride and dilation, the first such tap solves
    `t * tap_step = rest + m * period`. Taken modulo `tap_step`, that gives m.
    """
    stride, kernel, _, _ = _geometry(k, i)
    period = k.argument(f"period{i}")
    common = k.let("common", stride // period)
    remainder = k.let("remainder", (reach % stride + stride) % stride)
    rest = k.let("rest", remainder // common)
    m = k.let("m", rest % tap_step * k.argument(f"inverse{i}") % tap_step)
    # This is (rest + m * period) / tap_step, in a form that stays within 64 bits.
    first = k.let("first_tap", period // tap_step * m + (rest + period % tap_step * m) // tap_step)
    exists = ir.equal(rest * common, remainder) & (first < kernel)
    return k.let("last_tap", ir.select(exists, kernel - 1 - (kernel - 1 - first) % period, -1))


def _geometry(k: ir.Builder, i: int) -> list[ir.Expr]:
    return [k.argument(f"axis_{name}{i}") for name in ("stride", "kernel", "dilation", "before")]


def has_long_sums(problem: Conv) -> bool:
    """Whether a convolution sums in blocks. That follows from its weights' shape and its steps."""
    lattice = Lattice.of(problem.batch, problem.axes, problem.transposed)
    terms = problem.in_channels * math.prod(axis.kernel for axis in lattice.steps)
    return problem.sum_type in FLOATS and terms > LONGEST_PLAIN_PRODUCT
