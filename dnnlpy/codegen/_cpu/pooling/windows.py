"""What the kernels of pooling share: where a window lies, and the order in which it is reduced.

A window is reduced one axis at a time, the last axis outermost. In an image, each column gets a
sum of its own, and those sums are then added. So neighbouring windows can share their columns, and
every layout gives the same bits.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._long_sums import BlockedSums

AVERAGE_BLOCK = 32  # terms of a long sum
TapRange = tuple[ir.Value, ir.Value]  # as (begin, end)


class PoolAxis(NamedTuple):
    """An axis as the forward pass has it."""

    extent: ir.Expr
    windows: ir.Expr
    kernel: ir.Expr
    stride: ir.Expr
    dilation: ir.Expr
    before: ir.Expr
    after: ir.Expr

    @classmethod
    def of(cls, k: ir.Builder, i: int, dilated: bool, backward: bool = False) -> "PoolAxis":
        ends = ("dst", "src") if backward else ("src", "dst")
        fields = (*ends, "kernel", "stride", "dilation", "before", "after")
        axis = cls(*(k.argument(f"axis_{field}{i}") for field in fields))
        return axis if dilated else axis._replace(dilation=ir.index(1))

    @property
    def real_end(self) -> ir.Expr:
        """Negative padding crops the source."""
        return self.extent + ir.minimum(self.after, 0)

    def origin(self, window: ir.Expr) -> ir.Expr:
        return window * self.stride - self.before

    def taps_below(self, window: ir.Expr, end: ir.Value) -> ir.Expr:
        taps = ir.ceil_div(end - self.origin(window), self.dilation)
        return ir.minimum(ir.maximum(taps, 0), self.kernel)

    def real_taps(self, window: ir.Expr, extended: bool = False) -> tuple[ir.Expr, ir.Expr]:
        """The taps that meet an element of the source, as (begin, end)."""
        if extended:
            return ir.index(0), self.taps_below(window, self.extent + self.after)
        return self.taps_below(window, 0), self.taps_below(window, self.real_end)

    def windows_over(self, x: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """The windows whose span holds element `x`, as (begin, end)."""
        reach = (self.kernel - 1) * self.dilation
        begin = ir.maximum(ir.ceil_div(x + self.before - reach, self.stride), 0)
        end = ir.minimum(ir.ceil_div(x + self.before + 1, self.stride), self.windows)
        return begin, ir.select(x < self.real_end, end, 0)

    def divisor(self, window: ir.Expr, count_padding: bool) -> ir.Expr:
        if count_padding:
            return self.taps_below(window, self.extent + self.after)
        begin, end = self.real_taps(window)
        return ir.maximum(end - begin, 0)


class Reducer(NamedTuple):
    is_sum: bool  # or else a maximum
    type: ir.Type
    neutral: float  # what an empty window gives
    long: bool  # it sums in blocks

    @classmethod
    def of(cls, kind: str, vector: ir.Type, stored: ir.Scalar, long: bool) -> "Reducer":
        if kind == "avg":
            return cls(True, vector, 0, long)
        return cls(False, vector, -math.inf if vector.scalar.is_float else stored.limits[0], long)

    def start(self, k: ir.Builder, vectors: int) -> list[ir.Var]:
        return [k.mutable("total", ir.Const(self.neutral, self.type)) for _ in range(vectors)]

    def reduce(
        self,
        k: ir.Builder,
        vectors: int,
        ranges: Sequence[TapRange],
        read: Callable[[list[ir.Expr]], Iterable[ir.Expr]],
    ) -> list[ir.Expr]:
        """Loops over the ranges, the first outermost. `read` gives the vectors under one tap."""
        if not ranges:
            return [k.let("x", x) for x in read([])]
        (begin, end), *inner = ranges
        totals = self.start(k, vectors)
        blocks = BlockedSums(k, totals, AVERAGE_BLOCK, self.long)
        with k.loop("tap", end, start=begin) as tap:
            blocks.reach(tap)
            parts = self.reduce(k, vectors, inner, lambda taps: read([tap, *taps]))
            for total, x in zip(totals, parts, strict=True):
                k.assign(total, total + x if self.is_sum else _largest(k, [total, x], [x]))
        blocks.finish()
        return list(totals)

    def of_column(self, k: ir.Builder, terms: Sequence[ir.Expr], shape: Sequence[int]) -> ir.Expr:
        """As `reduce`, written out. A NaN's bits and a 0's sign are left to `of_window`."""
        if not self.is_sum:
            return _largest(k, terms, terms[1:])  # no number replaces a NaN that comes first
        for taps in reversed(shape):
            groups = (terms[i : i + taps] for i in range(0, len(terms), taps))
            terms = [functools.reduce(operator.add, group) for group in groups]
        return terms[0]

    def of_window(self, k: ir.Builder, columns: Sequence[ir.Expr]) -> ir.Expr:
        if self.is_sum:
            return functools.reduce(operator.add, columns, ir.Const(0, self.type))
        return _largest(k, columns, columns)

    @property
    def quotient(self) -> ir.Scalar:
        """The type of an average."""
        return ir.Scalar.F64 if self.type.scalar.size == 8 else ir.Scalar.F32


def _largest(k: ir.Builder, terms: Sequence[ir.Expr], tested: Sequence[ir.Expr]) -> ir.Expr:
    """NaN if one of `tested` is. All bits set are a NaN, so two cost one compare and an `or`."""
    top, *others = terms
    for x in others:
        top = k.let("top", ir.select(x > top, x, top))
    if not (top.type.scalar.is_float and tested):
        return top
    is_nan = functools.reduce(operator.or_, (ir.unequal(x, x) for x in tested))
    bits = ir.Type(ir.Scalar.S64 if top.type.scalar.size == 8 else ir.Scalar.S32, top.type.lanes)
    return ir.bitcast(ir.select(is_nan, -1, ir.bitcast(top, bits)), top.type)
