"""Attention: a work-item goes through all keys for one query and a few columns of the result."""

import math
from typing import NamedTuple

from ..._problems.attention import AttentionProblem
from ...ir import _dsl as ir
from .._attention import attention_values, divisor, masked, reference_score
from .._epilogue import Access, Fusion
from .._math import quick_exp
from .._plan import Plan, Tensors, ceil_div
from .._recipe import kernel_writer
from .._schedule import Schedule
from .._target import Target
from .._types import SCALARS
from .index import LIBRARY, Divisor, each_element, element_group, index_type, launch_each, unravel

_COLUMNS = 16
_BLOCK = 256  # keys whose terms are summed apart, which keeps a long sum accurate


class GpuAttentionVariant(NamedTuple):
    sums: ir.Scalar
    inputs: tuple[Access, ...]
    is_causal: bool
    undefined_rows: str
    fusion: Fusion
    index: ir.Scalar
    items: int


def plan(problem: AttentionProblem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    last = len(problem.batch) + 1
    names = (name for name in ("src", "keys", "values", "mask") if name in tensors)
    variant = GpuAttentionVariant(
        SCALARS[problem.sum_type],
        tuple(Access.of(name, tensors[name], last) for name in names),
        problem.is_causal,
        problem.undefined_rows,
        Fusion.of(problem.epilogue, tensors, last),
        index_type(tensors),
        element_group(target),
    )
    parts = ceil_div(problem.width, _COLUMNS)
    values = attention_values(problem, tensors) | {"parts": parts}
    run = launch_each(_kernel(variant), values, math.prod(problem.batch) * problem.queries * parts)
    return Plan(f"{target.hardware}:attention", (run,))


@kernel_writer
def _kernel(variant: GpuAttentionVariant) -> ir.Kernel:
    k = ir.Builder("attention", variant.index)
    extents = Divisor.arguments(k, "batch", variant.fusion.lane_axis - 1)
    extents += [Divisor.argument(k, "query_count"), Divisor.argument(k, "parts")]
    with each_element(k) as at:
        *batch, query, part = unravel(k, at, extents[1:])
        column = k.let("column", part * _COLUMNS)
        inside = ir.ramp(column, _COLUMNS) < k.argument("width")
        row = QueryRow(k, variant, batch, query, column, inside).weighted_values()
        variant.fusion.store(k, row, variant.fusion.offsets(k, [*batch, query, column]), inside)
    return k.finish(work_group=(variant.items, 1, 1), reserved_regs=64, libraries=(LIBRARY,))


class QueryRow(NamedTuple):
    """One query, and the columns of the result from `column` on that are `inside` it."""

    k: ir.Builder
    variant: GpuAttentionVariant
    batch: list[ir.Expr]
    query: ir.Expr
    column: ir.Expr
    inside: ir.Expr

    def weighted_values(self) -> ir.Expr:
        k, variant = self.k, self.variant
        end: ir.Expr = k.argument("key_count")
        end = k.let("end", ir.minimum(end, self.query + 1)) if variant.is_causal else end
        largest = k.mutable("largest", ir.Const(-math.inf, ir.Type(variant.sums)))
        total, sums = self._new_sums()
        with k.loop("block", end, step=_BLOCK) as first:
            before_block = k.let("earlier", largest)
            part_total, part_sums = self._new_sums()
            with k.loop("key", ir.minimum(first + _BLOCK, end), start=first) as key:
                score = self._score(key)
                earlier = k.let("earlier", largest)
                k.assign(largest, ir.select(score > largest, score, largest))
                decay = k.let("decay", quick_exp(earlier - reference_score(largest)))
                weight = k.let("weight", quick_exp(score - reference_score(largest)))
                k.assign(part_total, ir.fma(part_total, decay, weight))
                k.assign(part_sums, ir.fma(weight, self._values(key), part_sums * decay))
            decay = k.let("decay", quick_exp(before_block - reference_score(largest)))
            k.assign(total, ir.fma(total, decay, part_total))
            k.assign(sums, ir.fma(sums, decay, part_sums))
        k.assign(sums, sums / divisor(total, variant.undefined_rows))
        if variant.undefined_rows == "zero":
            with k.when(ir.unequal(total, total)):  # the sum is 0, unless a value is not finite
                k.assign(sums, 0)
                with k.loop("key", k.argument("key_count")) as key:
                    k.assign(sums, sums + 0 * self._values(key))
        return sums

    def _new_sums(self) -> tuple[ir.Var, ir.Var]:
        """The total of some weights, and their sums of values."""
        total = self.k.mutable("total", ir.Const(0, ir.Type(self.variant.sums)))
        return total, self.k.mutable("sums", ir.Const(0, ir.Type(self.variant.sums, _COLUMNS)))

    def _score(self, key: ir.Expr) -> ir.Expr:
        k, (queries, keys, _, *masks) = self.k, self.variant.inputs
        scale = k.argument("scale", self.variant.sums)
        score = k.mutable("score", ir.Const(0, scale.type))
        with k.loop("i", k.argument("depth")) as i:
            query = self._read(queries, self.query, i) * scale
            k.assign(score, ir.fma(query, self._read(keys, key, i), score))
        for mask in masks:
            k.assign(score, masked(k, score, self._read(mask, self.query, key), mask.scalar))
        return k.let("score", score)

    def _values(self, key: ir.Expr) -> ir.Expr:
        return self._read(self.variant.inputs[2], key, self.column, self.inside)

    def _read(
        self, access: Access, row: ir.Expr, column: ir.Expr, mask: ir.Expr = ir.TRUE
    ) -> ir.Expr:
        buffer, strides = access.bind(self.k)
        at = ir.dot([*self.batch, row, column], strides)
        return ir.cast(ir.load(buffer, at, mask.type.lanes, strides[-1], mask), self.variant.sums)
