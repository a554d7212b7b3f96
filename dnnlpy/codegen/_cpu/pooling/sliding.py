"""Pooling with a small window, where the channels lie together and fill their vectors.

The window slides along a row of results. Each step reduces the columns that it has newly reached,
and keeps those that the next step shares. They wait in a buffer and not in registers, so that the
channels can be the innermost loop: the shared cache is quickest when it is read in order.
"""

import itertools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.problem import Pool
from ....ir import _dsl as ir
from ..._epilogue import Fusion, parameter_values
from ..._plan import Launch, Tensors, is_ragged, stride_values
from ..._recipe import kernel_writer
from ..._target import Target
from ..._types import SCALARS
from ..shared import jobs, rows
from ..shared.rows import Interval
from ..shared.source import Source
from ..shared.walk import Lattice
from .windows import PoolAxis, Reducer

_MAX_TAPS = 9
_HELD_ELEMENTS = 2048  # of the shared columns; they stay in the first-level cache
_Column = Callable[[ir.Expr, ir.Expr], list[ir.Expr]]


class SlidingVariant(NamedTuple):
    reducer: Reducer
    count_padding: bool
    window: tuple[int, ...]
    shared: int  # columns that a window has in common with the next
    vectors: int
    src: Source
    fusion: Fusion


def applies(problem: Pool, tensors: Tensors, target: Target) -> bool:
    if problem.backward or "indices" in tensors or not Source.of("src", tensors, 1).is_dense:
        return False
    return (
        not is_ragged(problem.channels, target.vector_bytes // problem.sum_type.itemsize)
        and all(axis.dilation == 1 for axis in problem.axes)
        and math.prod(axis.kernel for axis in problem.axes) <= _MAX_TAPS
    )


def launch(problem: Pool, tensors: Tensors, target: Target) -> Launch:
    lanes = target.vector_bytes // problem.sum_type.itemsize
    src = Source.of("src", tensors, 1)._replace(padding_mode=problem.padding_mode)
    window = tuple(int(axis.kernel) for axis in problem.axes)
    shared = int(sizes.maximum(window[-1] - problem.axes[-1].stride, 0))
    vectors = next((v for v in (4, 2) if not is_ragged(problem.channels, v * lanes)), 1)
    vector = ir.Type(SCALARS[problem.sum_type], lanes)
    variant = SlidingVariant(
        reducer=Reducer.of(problem.kind, vector, src.access.scalar, long=False),
        count_padding=problem.count_padding,
        window=window,
        shared=shared,
        vectors=vectors,
        src=src,
        fusion=Fusion.of(problem.epilogue, tensors, 1),
    )
    batch, channels, *spatial = shape = tensors["dst"].shape
    chunk = jobs.even_part(channels, _HELD_ELEMENTS // max(shared, 1), vectors * lanes)
    results = jobs.JOB_CYCLES // 2 // math.prod(window) * lanes
    images, *box = jobs.box_of((batch, *spatial), results // chunk)
    lattice = Lattice.of(problem.batch, problem.axes, transposed=False)
    geometry = lattice.values((1,) * len(lattice.axes)) | stride_values(tensors)
    values = geometry | parameter_values(problem.epilogue)
    return rows.launch(_kernel(variant), values, shape, (images, chunk, *box), target, {})


@kernel_writer
def _kernel(variant: SlidingVariant) -> ir.Kernel:
    k = ir.Builder("sliding_pool")
    with (
        rows.each_box(k, len(variant.window) + 2) as (batch, channels, *outer, across),
        rows.each_position(k, [batch, *outer]) as position,
    ):
        _Row(k, variant, position, channels).slide(*across)
    return jobs.finish(k, variant.reducer.type.lanes, reserved_regs=6)


class _Row:
    """A row of results. `position` gives its place in the batch and on the outer axes."""

    def __init__(
        self, k: ir.Builder, variant: SlidingVariant, position: list[ir.Expr], channels: Interval
    ) -> None:
        self.k = k
        self.variant = variant
        self.reducer = variant.reducer
        self.position = position
        self.channels = channels
        self.lanes = lanes = variant.reducer.type.lanes
        self.width = variant.vectors * lanes
        self.starts = range(0, self.width, lanes)  # of the vectors that are taken together
        *self.outer, self.last = (
            PoolAxis.of(k, i + 1, dilated=False)._replace(kernel=ir.index(taps))
            for i, taps in enumerate(variant.window)
        )
        pairs = zip(self.outer, position[1:], strict=True)
        self.origins = [k.let("origin", axis.origin(at)) for axis, at in pairs]
        self.held = k.allocate("held", variant.reducer.type.scalar, _HELD_ELEMENTS)
        # Where channel 0 of each shared column would lie in `held`.
        self.slots = [
            k.mutable("slot", i * k.argument("box1") - channels.start)
            for i in range(variant.shared)
        ]

    def slide(self, left: ir.Expr, right: ir.Expr) -> None:
        """The results from `left` to `right`. Windows with no padding have a loop of their own."""
        k, variant, last = self.k, self.variant, self.last
        if self.slots:
            with k.loop("tap", variant.shared) as tap, self._each_group() as c:
                at = self.slots[0] + tap * k.argument("box1") + c
                column = self._any_column(c, last.origin(left) + tap)
                for start, total in zip(self.starts, column, strict=True):
                    k.store(self.held, at + start, total)
        is_inside = ir.all_of(
            (origin >= 0) & (origin + axis.kernel <= axis.real_end)
            for axis, origin in zip(self.outer, self.origins, strict=True)
        )
        room = ir.maximum(last.real_end + last.before - last.kernel + 1, 0)
        inner_end = ir.minimum(ir.ceil_div(room, last.stride), right)
        inner_end = k.let("inner_end", ir.select(is_inside, inner_end, 0))
        x = k.mutable("x", left)
        with k.repeat_while(x < right):
            with k.when((last.origin(x) >= 0) & (x < inner_end)):
                with k.loop("x", inner_end, k.let("first", x)) as inner:
                    self._step(inner, self._inner_column, ir.index(math.prod(variant.window)))
                k.assign(x, inner_end)
            with k.otherwise():
                pairs = zip([*self.outer, last], [*self.position[1:], x], strict=True)
                count = math.prod(axis.divisor(at, variant.count_padding) for axis, at in pairs)
                self._step(k.let("x", x), self._any_column, ir.maximum(count, 1))
                k.assign(x, x + 1)

    def _each_group(self) -> AbstractContextManager[ir.Expr]:
        return self.k.loop("c", self.channels.end, self.channels.start, self.width)

    def _step(self, x: ir.Expr, column: _Column, count: ir.Expr) -> None:
        """The results of window `x`. An average has `count` terms."""
        k, reducer, fusion = self.k, self.reducer, self.variant.fusion
        taps, shared = self.variant.window[-1], self.variant.shared
        # The new columns take the slots of those that the window leaves behind.
        turn = min(taps - shared, shared)
        slots = [k.let("slot", each) for each in (*self.slots[turn:], *self.slots[:turn])]
        origin = k.let("origin", self.last.origin(x))
        divisor = k.let("divisor", ir.cast(ir.cast(count, ir.Scalar.S32), reducer.quotient))
        n, *outer = self.position
        with self._each_group() as c:
            fresh = [column(c, origin + tap) for tap in range(shared, taps)]
            offsets = fusion.offsets(k, [n, c, *outer, x])
            for start, *new in zip(self.starts, *fresh, strict=True):
                held = (ir.load(self.held, slot + c + start, self.lanes) for slot in self.slots)
                columns = [*(k.let("held", each) for each in held), *new]
                for i in range(shared - turn, shared):
                    k.store(self.held, slots[i] + c + start, columns[taps - shared + i])
                total = reducer.of_window(k, columns)
                if reducer.is_sum:
                    total = ir.cast(total, reducer.quotient) / divisor
                moved = fusion.along_lanes(k, offsets, ir.index(start))
                fusion.store(k, k.let("result", total), moved, ir.TRUE)
        for slot, turned in zip(self.slots, slots, strict=True):
            k.assign(slot, turned)

    def _inner_column(self, c: ir.Expr, x: ir.Expr) -> list[ir.Expr]:
        """The window's part of the source's column `x`, reduced. It must have no padding."""
        k, shape = self.k, self.variant.window[:-1]
        strides = self.variant.src.strides(k)
        corner = ir.dot([self.position[0], c, *self.origins, x], strides)
        corner = k.let("corner", ir.call("dn_opaque", corner, pure=False))
        taps = itertools.product(*map(range, shape))
        places = [corner + ir.dot(tap, strides[2:-1]) for tap in taps]
        return [
            self.reducer.of_column(k, [self._read(at + start) for at in places], shape)
            for start in self.starts
        ]

    def _any_column(self, c: ir.Expr, x: ir.Expr) -> list[ir.Expr]:
        k, src, last = self.k, self.variant.src, self.last
        x = k.let("column", x)
        end = last.extent + last.after if src.is_extended else last.real_end
        is_real = x < end if src.is_extended else (x >= 0) & (x < end)
        pairs = zip(self.outer, self.position[1:], strict=True)
        ranges = [axis.real_taps(at, src.is_extended) for axis, at in pairs]

        def read(taps: list[ir.Expr]) -> list[ir.Expr]:
            place = [*(origin + tap for origin, tap in zip(self.origins, taps, strict=True)), x]
            place, _ = src.locate(k, place, [axis.extent for axis in (*self.outer, last)])
            at = ir.dot([self.position[0], c, *place], src.strides(k))
            at = k.let("at", ir.call("dn_opaque", at, pure=False))
            return [self._read(at + start) for start in self.starts]

        totals = self.reducer.start(k, self.variant.vectors)
        with k.when(is_real):
            found = self.reducer.reduce(k, self.variant.vectors, ranges, read)
            for total, value in zip(totals, found, strict=True):
                k.assign(total, value)
        return list(totals)

    def _read(self, at: ir.Expr) -> ir.Expr:
        return self.k.let("x", self.variant.src.read(self.k, at, self.reducer.type))
