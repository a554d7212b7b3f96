"""Reductions, softmax and norms on any GPU. A work-item reduces a few elements of one row.

The parts of a row are interleaved, so that neighbouring work-items read neighbouring elements.
Levels of short parts make a tree, which keeps sums accurate in float32.
"""

from collections.abc import Iterator

from ... import _sizes as sizes
from ..._problems.errors import NoFloat64Error
from ..._problems.reduce import SCANS, Reduction
from ..._problems.types import F64
from ...ir import _dsl as ir
from .._plan import Launch, Plan, Tensors, Values, ceil_div
from .._recipe import kernel_writer
from .._reduction.kernel import PartWriter, Position, ReductionVariant
from .._reduction.levels import ReductionPlanner
from .._reduction.nest import Nest, memory_order
from .._schedule import Schedule
from .._target import Target
from .index import LIBRARY, Divisor, each_element, element_group, index_type, launch_each, unravel

_LONGEST_PART = 16
_LONGEST_FREE_PART = 1024  # of the last level, where sizes are free and the call's are untypical


def plan(problem: Reduction, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    is_double = F64 in (problem.value_type, problem.epilogue.math_type)
    if is_double and not target.fp64:
        raise NoFloat64Error(
            f"a {problem.kind} of {tensors['src'].dtype} takes float64, which this device lacks; "
            "use float32, or device='cpu'"
        )
    return _GpuPlanner(
        problem, tensors, target, ir.Scalar.F64 if is_double else ir.Scalar.F32
    ).plan()


class _GpuPlanner(ReductionPlanner):
    def lane_axis(self, nest: Nest, axes: tuple[int, ...]) -> int:
        """The axis along which neighbouring work-items lie."""
        order = memory_order(self.sources["src"])
        return nest.kept - 1 if order and order[-1] not in axes else len(nest.shape) - 1

    def axes_to_cut(self) -> tuple[int, ...] | None:
        if self.problem.kind in SCANS:
            return None
        length = Nest.of(self.sources, self.axes).length
        is_short = sizes.typical(length) <= _LONGEST_PART and length <= _LONGEST_FREE_PART
        return None if is_short else self.axes

    def launch(self, variant: ReductionVariant, nest: Nest, values: Values) -> tuple[Launch, int]:
        parts = ceil_div(nest.length, _LONGEST_PART) if variant.cuts_rows else 1
        recipe = _kernel(variant, index_type(nest.tensors), element_group(self.target))
        values = {**values, "rows": nest.rows, "parts": parts, "length": nest.length}
        return launch_each(recipe, values, nest.rows * parts), parts


@kernel_writer
def _kernel(variant: ReductionVariant, index: ir.Scalar, items: int) -> ir.Kernel:
    k = ir.Builder(variant.name, index)
    with each_element(k) as item:
        if variant.along_rows:
            row, part = unravel(k, item, [Divisor.argument(k, "parts")])
        else:
            part, row = unravel(k, item, [Divisor.argument(k, "rows")])
        _GpuPart(k, variant, row, part).write()
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))


class _GpuPart(PartWriter):
    lanes = 1

    def __init__(self, k: ir.Builder, variant: ReductionVariant, row: ir.Expr, part: ir.Expr):
        self.k = k
        self.variant = variant
        self.statistic = variant.statistic
        self.number = part
        self.extents = Divisor.arguments(k, "extent", variant.rank)
        self.row = unravel(k, row, self.extents[1 : variant.kept])
        self.start = self._position(part)
        self.length = Divisor.argument(k, "parts").count_below(k.argument("length") - part)

    def positions(self) -> Iterator[tuple[Position, ir.Expr]]:
        k = self.k
        with k.loop("flat", k.argument("length"), self.number, k.argument("parts")) as flat:
            yield self._position(flat), ir.TRUE

    def _position(self, flat: ir.Expr) -> Position:
        return [*self.row, *unravel(self.k, flat, self.extents[self.variant.kept + 1 :])]
