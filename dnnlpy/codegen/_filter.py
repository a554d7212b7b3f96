"""What the CPU's and the GPU's image filters share: borders, weights and arithmetic."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from .._problems.filter import FilterAxis, FilterProblem, Kind
from .._problems.types import BOOL
from ..ir import _dsl as ir
from ._borders import folded
from ._plan import Tensors
from ._types import SCALARS

OUTSIDE = -1  # the source index of an element that takes the fill
UNFILTERED = FilterAxis(-1, 1, 0, "nearest")
OPENCL_LANES = 16  # in the longest vector of OpenCL C


class SlidingWindow:
    """One axis's window and border as kernel arguments, so that no size or mode costs a build."""

    def __init__(self, k: ir.Builder, name: str) -> None:
        self.k = k.scope(name)
        self.size = self.k.argument("size", low=1)
        self.reach = self.k.argument("reach")
        self.extent = self.k.argument("extent", low=1)  # of the source
        self.is_constant = ir.unequal(self.k.argument("is_constant"), 0)

    @staticmethod
    def values(name: str, each: FilterAxis, extent: int) -> dict[str, int]:
        # Past `extent`, a period of a reflecting mode runs backwards from `turn`.
        periods = {"wrap": extent, "reflect": 2 * extent, "mirror": 2 * extent - 2}
        period = periods.get(each.mode, 0)
        values = {
            "size": each.size,
            "reach": each.reach,
            "extent": extent,
            "is_constant": int(each.mode == "constant"),
            "period": period,
            "turn": period - (each.mode == "reflect"),
        }
        return ir.scoped(name, values)

    def source_index(self, position: ir.Expr) -> ir.Expr:
        """The element that tap t of result i reads, where `position` is i + t. Or OUTSIDE."""
        k = self.k
        period = k.argument("period")
        index = k.mutable("index", position - self.reach)
        with k.when((index < 0) | (index >= self.extent)):
            with k.when(period > 0):
                k.assign(index, folded(k, index, self.extent, period, k.argument("turn")))
            with k.otherwise():
                nearest = ir.minimum(ir.maximum(index, 0), self.extent - 1)
                k.assign(index, ir.select(self.is_constant, OUTSIDE, nearest))
        return k.let("index", index)


class WeightRun(NamedTuple):
    """Where an axis's weights lie. A dense filter's offsets add up over its axes."""

    first: int
    step: int


def weight_runs(problem: FilterProblem, tensors: Tensors) -> dict[FilterAxis, WeightRun]:
    if "weights" not in tensors:
        return {}
    strides = tensors["weights"].strides
    sizes = [each.size for each in problem.axes]
    starts = [0] * len(sizes)
    if problem.kind == "separable":
        strides *= len(sizes)
        starts = [0, *itertools.accumulate(sizes[:-1])]
    runs = {}
    for each, start, stride in zip(problem.axes, starts, strides, strict=True):
        last = start + each.size - 1
        runs[each] = (
            WeightRun(last * stride, -stride)
            if problem.flipped
            else WeightRun(start * stride, stride)
        )
    return runs


class FilterMath(NamedTuple):
    """A filter's types and operation, which are compiled in."""

    kind: Kind
    src: ir.Scalar
    weights: ir.Scalar | None
    work: ir.Scalar
    dst: ir.Scalar
    is_boolean: bool  # sums are stored as booleans
    bounds: tuple[int, int] | None  # results are clamped to them

    @classmethod
    def of(cls, problem: FilterProblem, tensors: Tensors) -> "FilterMath":
        return cls(
            problem.kind,
            SCALARS[tensors["src"].dtype],
            SCALARS[tensors["weights"].dtype] if "weights" in tensors else None,
            SCALARS[problem.work_type],
            SCALARS[tensors["dst"].dtype],
            tensors["dst"].dtype == BOOL and problem.work_type != BOOL,
            problem.bounds,
        )

    def fill(self, k: ir.Builder) -> ir.Expr:
        passed = self.work if self.work.is_float else ir.Scalar.S64
        return ir.cast(k.argument("fill", passed), self.work)

    def weight(self, k: ir.Builder, at: ir.Expr) -> ir.Expr:
        assert self.weights is not None
        return ir.cast(ir.load(k.buffer("weights", self.weights), at), self.work)

    def neutral(self, lanes: int) -> ir.Expr:
        """The value that `combined` leaves every other unchanged with."""
        low, high = (-math.inf, math.inf) if self.work.is_float else self.work.limits
        return ir.Const({"max": low, "min": high}.get(self.kind, 0), ir.Type(self.work, lanes))

    def combined(self, total: ir.Expr, value: ir.Expr, weight: ir.Expr | None = None) -> ir.Expr:
        """The sum, the larger or the smaller. `value` may be read several times."""
        if weight is not None:
            return ir.fma(weight, value, total)
        if self.kind not in ("max", "min"):
            return total + value
        if self.work.is_float:
            wins = total < value if self.kind == "max" else value < total
            return ir.select(ir.unequal(value, value), value, ir.select(wins, value, total))
        if value.type.lanes > OPENCL_LANES:
            return ir.call(f"dn_wide_{self.kind}", total, value)
        return (ir.maximum if self.kind == "max" else ir.minimum)(total, value)

    def result(self, k: ir.Builder, total: ir.Expr) -> ir.Expr:
        """A whole window's total in the type of "dst"."""
        if self.kind == "mean":
            scalar = self.work if self.work.is_float else ir.Scalar.F32
            total = ir.cast(total, scalar) / k.argument("window_size", scalar)
        if self.bounds:
            low, high = (ir.Const(bound, total.type) for bound in self.bounds)
            total = k.let("average", total)
            total = k.let("average", ir.select(total < high, total, high))
            total = ir.select(low < total, total, low)
        if self.is_boolean:
            total = ir.call("fabs", total) > 0.5
        return ir.cast(total, self.dst)


def math_values(problem: FilterProblem) -> dict[str, float]:
    """The arguments that `FilterMath` reads."""
    with np.errstate(over="ignore"):  # past float32's range, the fill is infinite
        fill = problem.work_type.type(problem.fill).item()
    return {"fill": fill, "window_size": math.prod(each.size for each in problem.axes)}
