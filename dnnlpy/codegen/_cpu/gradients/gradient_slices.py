"""Cuts the long sums of a weight gradient into slices, so that few weights still give many jobs.

A slice is a run of boxes of pixels. Each gives a gradient of its own, and the ordinary reduction
adds them. The cut follows from the shapes alone, so no bit depends on the number of threads.
"""

from dataclasses import dataclass, replace

from .... import _sizes as sizes
from ...._problems.reduce import Reduce, Reduction
from ...._problems.result import Result
from ...._problems.tensor import Tensor, tensor_of
from ...._problems.types import DType
from ....ir import _dsl as ir
from ..._plan import Place, Plan, ceil_div
from ..._schedule import ONCE
from ..._target import Target
from ..maps import reduction

_JOBS = 32  # to aim for
_SLICES = "slices"


@dataclass(frozen=True)
class Slices:
    count: int
    boxes: int  # in all the slices together
    result: Tensor
    summed: DType

    @classmethod
    def of(cls, boxes: int, fewest: int, jobs: int, result: Tensor, summed: DType) -> "Slices":
        """A slice has at least `fewest` boxes. Without slices there would be about `jobs` jobs.

        Free sizes get the count of a typical size, so in a small call some slices may be empty.
        """
        usual, fewest, jobs = sizes.typical((boxes, fewest, jobs))
        most = max(min(ceil_div(_JOBS, jobs), usual // max(fewest, 1)), 1)
        count = 1 << (most.bit_length() - 1)  # most numbers of cores share a power of two evenly
        return cls(count, boxes, result, summed)

    @property
    def longest(self) -> int:
        return ceil_div(self.boxes, self.count)

    @property
    def values(self) -> dict[str, int]:
        return {"slices": self.count, "all_boxes": self.boxes}

    @property
    def dst(self) -> Tensor:
        """What a kernel writes: the result, with an axis of slices in front."""
        result = self.result
        if self.count == 1:
            return result.insert_axes(0)
        strides = [0] * len(result.shape)
        size = 1
        for axis in sorted(range(len(strides)), key=lambda axis: abs(result.strides[axis])):
            strides[axis] = size
            size *= result.shape[axis]
        return tensor_of((self.count, *result.shape), (size, *strides), self.summed)

    def added(self, plan: Plan, target: Target, name: str = "dst") -> Plan:
        """The whole plan for the result `name`, given one that writes `dst` under that name."""
        if self.count == 1:
            return plan
        total = Reduce(Result(self.result.dtype, None), (), "sum", (0,), keepdims=True)
        problem = total.describe({"src": self.dst}).problem
        assert isinstance(problem, Reduction)
        tensors = {"src": self.dst, "dst": self.result.insert_axes(0)}
        adding = reduction.plan(problem, tensors, target, ONCE)
        launches = [replace(run, places={name: Place(_SLICES)}) for run in plan.launches]
        places = {"src": Place(_SLICES), "dst": Place(name)}
        launches += (replace(run, places={**run.places, **places}) for run in adding.launches)
        scratch = {**plan.scratch, **adding.scratch, _SLICES: self.dst.size * self.summed.itemsize}
        return Plan(plan.path, tuple(launches), scratch)


@dataclass(frozen=True)
class SliceBoxes:
    """The boxes of one slice, inside a kernel."""

    first: ir.Expr
    count: ir.Expr

    @classmethod
    def of(cls, k: ir.Builder, number: ir.Expr) -> "SliceBoxes":
        boxes = k.argument("all_boxes")
        first, end = (
            k.let("edge", boxes * i // k.argument("slices")) for i in (number, number + 1)
        )
        return cls(first, k.let("boxes", end - first))
