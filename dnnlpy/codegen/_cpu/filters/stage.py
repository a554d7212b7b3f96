"""What every part of a filter's kernel works with: its variant, its windows and its scratch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

from ....ir import _dsl as ir
from ..._filter import FilterMath, SlidingWindow
from ..shared import jobs

BLOCK = 4  # the vectors that are computed together. Staged rows are padded to whole blocks.
# How the z axis is filtered. Without a ring, each result reads its source planes again.
Depth = Literal["none", "ring", "reread"]


class FilterVariant(NamedTuple):
    math: FilterMath
    lanes: int
    rank: int
    depth: Depth
    is_folded: (
        bool  # elements whose weights mirror each other are combined before they are weighted
    )
    adds_fill: bool  # borders are staged as 0, and `FillTerms` adds the fill to the results


class FilterStage:
    """A worker's scratch is one buffer of the work type, cut into regions that the plan names."""

    def __init__(self, k: ir.Builder, variant: FilterVariant) -> None:
        self.k = k
        self.variant = variant
        self.math = variant.math
        self.lanes = variant.lanes
        self.block = BLOCK * variant.lanes
        self.windows = {name: SlidingWindow(k, name) for name in "zyx"}
        self.channels = k.argument("channels", low=1)
        self.pitch = k.argument("pitch", low=1)  # from one staged row to the next
        # The offset of a staged row's start. It aligns the first element after the left border.
        self.skew = k.argument("skew", low=0)
        self.scratch = k.buffer("rows", self.math.work)
        self.worker = jobs.worker(k)
        self.start = k.let("own", self.worker * k.argument("rows_each"))

    def region(self, name: str) -> ir.Expr:
        return self.start + self.k.argument(f"{name}_at")

    def weight(self, name: str, tap: ir.Expr) -> ir.Expr:
        """A staged weight of the axis `name`."""
        return self.k.let("weight", ir.load(self.scratch, self.region(f"{name}_weights") + tap))

    @contextmanager
    def each_block(self, length: ir.Expr) -> Iterator[ir.Expr]:
        with self.k.loop("x", length, step=self.block) as x:
            yield x

    def load(self, at: ir.Expr) -> list[ir.Expr]:
        """One block."""
        starts = (at + i * self.lanes for i in range(BLOCK))
        return [self.k.let("staged", ir.load(self.scratch, i, self.lanes)) for i in starts]

    def store(self, at: ir.Expr, block: Sequence[ir.Expr]) -> None:
        for i, vector in enumerate(block):
            self.k.store(self.scratch, at + i * self.lanes, vector)

    def totals(self, at: ir.Expr | None = None, weight: ir.Expr | None = None) -> list[ir.Var]:
        """A block of running totals, which start with a first term if one is given."""
        first = [self.math.neutral(self.lanes)] * BLOCK if at is None else self.load(at)
        return [self.k.mutable("total", v if weight is None else weight * v) for v in first]

    def add(self, totals: Sequence[ir.Var], at: ir.Expr, weight: ir.Expr | None = None) -> None:
        for total, value in zip(totals, self.load(at), strict=True):
            self.k.assign(total, self.math.combined(total, value, weight))
