"""Which taps of a kernel reach a result, and which source elements they meet."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..._problems.window import Axis
from ...ir import _dsl as ir
from .index import Divisor


class Taps(NamedTuple):
    """Along one axis, the i-th of `length` taps is `first + i * period`, at `origin + i * step`."""

    length: ir.Expr
    first: ir.Expr
    period: ir.Expr
    origin: ir.Expr
    step: ir.Expr

    def tap(self, i: ir.Expr) -> ir.Expr:
        return self.first + i * self.period

    def place(self, i: ir.Expr) -> ir.Expr:
        return self.origin + i * self.step


class Slide(NamedTuple):
    """One spatial axis, whose sizes are kernel arguments named after `Axis`'s fields."""

    k: ir.Builder
    axis: int

    @classmethod
    def each(cls, k: ir.Builder, rank: int) -> list["Slide"]:
        return [cls(k, axis) for axis in range(rank)]

    def size(self, name: str) -> ir.Expr:
        return self.k.argument(f"{name}{self.axis}")

    def divisor(self, name: str) -> Divisor:
        return Divisor.argument(self.k, f"{name}{self.axis}")

    def holds(self, place: ir.Expr) -> ir.Expr:
        return (place >= 0) & (place < self.size("src"))

    def origin(self, window: ir.Expr) -> ir.Expr:
        return self.k.let("origin", window * self.size("stride") - self.size("before"))

    def taps_below(self, origin: ir.Expr, edge: ir.Value) -> ir.Expr:
        """How many taps of the window at `origin` lie below `edge`."""
        return ir.minimum(self.divisor("dilation").count_below(edge - origin), self.size("kernel"))

    def all_taps(self, window: ir.Expr) -> Taps:
        zero, one = (ir.Const(value, window.type) for value in (0, 1))
        return Taps(self.size("kernel"), zero, one, self.origin(window), self.size("dilation"))

    def real_taps(self, window: ir.Expr, extended: bool) -> Taps:
        """The taps of a pooling window that meet an element, which `extended` padding repeats."""
        taps = self.all_taps(window)
        first = taps.first if extended else self.k.let("first", self.taps_below(taps.origin, 0))
        count = self.k.let("count", self.taps_below(taps.origin, self.size("end")) - first)
        return taps._replace(length=count, first=first, origin=taps.place(first))

    def landing_taps(self, result: ir.Expr, real_only: bool) -> Taps:
        """The transposed taps that land on `result`. `real_only` leaves out those from padding."""
        k = self.k
        stride = self.size("stride")
        dilation = self.size("dilation")
        reach = k.let("reach", result + self.size("before"))
        low = ir.Const(0, reach.type)
        high = self.size("kernel")
        start: ir.Expr = low
        if real_only:
            start = k.let("start", self.taps_below((self.size("src") - 1) * stride, reach))
            high = k.let("high", self.taps_below(low, reach + 1))
        period = self.divisor("period")
        # Remainders repeat after a period, so a search that long finds a tap if there is one.
        limit = k.let("limit", ir.minimum(start + period.value, high))
        # With no dilation, the search can begin at its answer.
        skipped = ir.select(ir.equal(dilation, 1), ((reach - start) % stride + stride) % stride, 0)
        first = k.mutable("first", start + skipped)
        with k.repeat_while((first < limit) & ir.unequal((reach - first * dilation) % stride, 0)):
            k.assign(first, first + 1)
        count = k.let("count", ir.select(first < limit, period.count_below(high - first), 0))
        origin = k.let("origin", (reach - first * dilation) // stride)
        return Taps(count, k.let("first", first), period.value, origin, self.size("retreat"))


def axis_values(axes: Sequence[Axis]) -> dict[str, int]:
    """The arguments of each `Slide`."""
    values: dict[str, int] = {}
    for i, axis in enumerate(axes):
        common = math.gcd(axis.stride, axis.dilation)
        sizes = axis._asdict() | {
            "period": axis.stride // common,
            "retreat": -axis.dilation // common,
        }
        values |= {f"{name}{i}": size for name, size in sizes.items()}
    return values
