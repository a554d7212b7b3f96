"""What a constant border adds to the results of a separable filter of several axes.

Each of the problem's passes meets the fill anew, so their order matters to the fill, although not
to the source's own elements. The kernel has an order of its own. It therefore stages the border
as 0, and adds what the fill would have become in the problem's order.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ....ir import _dsl as ir
from ..shared.rows import Interval
from .stage import FilterStage


class RowFill(NamedTuple):
    """A result gets `base`, and `slope` times its weights that lie outside along x."""

    base: ir.Expr
    slope: ir.Expr


class FillTerms:
    """The argument `z_pass` is the place of z among the problem's passes, and so for y and x."""

    def __init__(self, stage: FilterStage, columns: Interval) -> None:
        k = stage.k
        self.stage = stage
        self.sums = {name: self._sum(name, 0, w.size) for name, w in stage.windows.items()}
        with k.loop("column", columns.end - columns.start) as column:
            outside = self._outside("x", (columns.start + column) // stage.channels)
            k.store(stage.scratch, stage.region("outside") + column, outside)

    def _sum(self, name: str, start: ir.Value, end: ir.Expr) -> ir.Expr:
        stage = self.stage
        total = stage.k.mutable("weights", ir.Const(0, ir.Type(stage.math.work)))
        with stage.k.loop("tap", end, start) as tap:
            stage.k.assign(total, total + stage.weight(name, tap))
        return total

    def _outside(self, name: str, result: ir.Expr) -> ir.Expr:
        """The sum of the weights that fall on the fill, for this result along one axis."""
        window = self.stage.windows[name]
        size = ir.select(window.is_constant, window.size, 0)
        first_inside = self.stage.k.let("inside", window.reach - result)
        before = self._sum(name, 0, ir.minimum(first_inside, size))
        after = self._sum(name, ir.maximum(first_inside + window.extent, 0), size)
        return self.stage.k.let("outside", before + after)

    def of_row(self, z: ir.Expr, y: ir.Expr) -> RowFill:
        """A pass takes the term so far times its weights inside, and the fill times the rest."""
        k = self.stage.k
        fill = self.stage.math.fill(k)
        outside = {"z": self._outside("z", z), "y": self._outside("y", y)}
        base = k.mutable("base", ir.Const(0, fill.type))
        slope = k.mutable("slope", base)
        with k.loop("pass", len(self.sums)) as number:
            for name, weights in outside.items():
                with k.when(ir.equal(k.argument(f"{name}_pass"), number)):
                    inside = k.let("inside", self.sums[name] - weights)
                    k.assign(base, base * inside + fill * weights)
                    k.assign(slope, slope * inside)
            with k.when(ir.equal(k.argument("x_pass"), number)):
                k.assign(slope, fill - base)
                k.assign(base, base * self.sums["x"])
        return RowFill(base, slope)

    def add(self, totals: Sequence[ir.Var], x: ir.Expr, row: RowFill) -> None:
        stage = self.stage
        for total, outside in zip(totals, stage.load(stage.region("outside") + x), strict=True):
            stage.k.assign(total, total + ir.fma(row.slope, outside, row.base))
