"""Attention on any GPU. A work-group takes a block of queries through all keys, a block at a time.

Both products go through local memory. A work-item keeps the running softmax of four queries, and
makes their scores for four keys of each block, and a few columns of their results.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from ..._problems.attention import AttentionProblem
from ...ir import _dsl as ir
from .._attention import Rules, Sight, attention_values, divisor, masked, reference_score
from .._epilogue import Access, Fusion
from .._math import quick_exp
from .._plan import Plan, Tensors, ceil_div
from .._recipe import kernel_writer
from .._schedule import Schedule
from .._target import Target
from .._types import SCALARS
from .index import LIBRARY, Divisor, index_type, launch, unravel, work_item
from .tiling import RUN

_SIDE = 8  # a work-group is a square of work-items
_BLOCK = _SIDE * RUN  # of queries, of keys, and of the elements of their dot products
_PITCH = _BLOCK + RUN  # spreads transposing stores over the banks of local memory


class GpuAttentionVariant(NamedTuple):
    sums: ir.Scalar
    inputs: tuple[Access, ...]
    rules: Rules
    undefined_rows: str
    fusion: Fusion
    index_type: ir.Scalar
    lanes: int  # a work-item's columns of the result
    sub_group: int  # Intel's compiler would take a wider one, and spill


def plan(problem: AttentionProblem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    last = len(problem.batch) + 1
    names = (name for name in ("src", "keys", "values", "mask") if name in tensors)
    variant = GpuAttentionVariant(
        SCALARS[problem.sum_type],
        tuple(Access.of(name, tensors[name], last) for name in names),
        Rules.of(problem, tensors),
        problem.undefined_rows,
        Fusion.of(problem.epilogue, tensors, last),
        index_type(tensors),
        RUN if problem.width <= _BLOCK or target.sub_group == 8 else 2 * RUN,  # more would spill
        target.sub_group,
    )
    bands = ceil_div(problem.queries, _BLOCK)
    parts = ceil_div(problem.width, _SIDE * variant.lanes)
    values = attention_values(problem, tensors) | {"bands": bands, "parts": parts, "block": _BLOCK}
    run = launch(_kernel(variant), values, math.prod(problem.batch) * bands * parts)
    return Plan(f"{target.hardware}:attention", (run,))


@kernel_writer
def _kernel(variant: GpuAttentionVariant) -> ir.Kernel:
    k = ir.Builder("attention", variant.index_type)
    band = _QueryBand(k, variant)
    largest = k.mutable("largest", ir.broadcast(band.sight.largest, RUN))
    total = k.mutable("total", ir.broadcast(band.sight.total, RUN))
    sums = band.new_sums()
    start, end = band.sight.start(band.first_query), band.sight.end(band.first_query + _BLOCK - 1)

    with k.loop("first_key", end, start, step=_BLOCK) as first_key:
        scores = band.scores(first_key)
        earlier = k.let("earlier", largest)
        k.assign(largest, band.largest(scores, earlier))
        reference = k.let("reference", reference_score(largest))
        weights = [band.exp(score - reference) for score in scores]
        block_total, block_sums = band.weighted_values(first_key, weights)
        decay = k.let("decay", band.exp(earlier - reference))
        k.assign(total, ir.fma(total, decay, block_total))
        for row, block_sum in enumerate(block_sums):
            k.assign(sums[row], ir.fma(sums[row], ir.shuffle(decay, row), block_sum))

    for row in range(RUN):
        band.store(row, sums[row], k.let("total", ir.shuffle(total, row)))
    return k.finish(
        work_group=(_SIDE**2, 1, 1),
        sub_group=variant.sub_group,
        reserved_regs=112,
        libraries=(LIBRARY,),
    )


class _QueryBand:
    """A work-group's queries. A vector of scores holds one key's, for a work-item's queries."""

    def __init__(self, k: ir.Builder, variant: GpuAttentionVariant) -> None:
        self.k = k
        self.variant = variant
        extents = Divisor.arguments(k, "batch", variant.fusion.lane_axis - 1)
        extents += [Divisor.argument(k, "bands"), Divisor.argument(k, "parts")]
        *self.batch, band, part = unravel(k, work_item(k, "group_id"), extents[1:])
        self.first_query = k.let("first_query", band * _BLOCK)
        self.sight = Sight(k, variant.rules, self.batch, variant.sums)
        self.queries = k.argument("query_count")
        self.columns = _SIDE * variant.lanes
        self.first_column = k.let("first_column", part * self.columns)
        self.item = work_item(k, "local_id")
        self.x = k.let("x", self.item % _SIDE)
        self.y = k.let("y", self.item // _SIDE * RUN)
        # It holds queries and keys, transposed, and later the values.
        self.staged = k.allocate("staged", variant.sums, 2 * _BLOCK * _PITCH, "local")
        self.weights = k.allocate("weights", variant.sums, _BLOCK * _PITCH, "local")
        self.maxima = k.allocate("maxima", variant.sums, _SIDE * _PITCH, "local")

    def new_sums(self) -> list[ir.Var]:
        zero = ir.Const(0, ir.Type(self.variant.sums, self.variant.lanes))
        return [self.k.mutable("sums", zero) for _ in range(RUN)]

    def exp(self, x: ir.Expr) -> ir.Expr:
        """On Intel's GPUs, the table of `quick_exp` takes too many registers."""
        return ir.call("exp", x) if self.variant.sub_group else quick_exp(x)

    def scores(self, first_key: ir.Expr) -> list[ir.Expr]:
        """The block's masked scores, with -inf past the last key."""
        k = self.k
        queries, keys, *_ = self.variant.inputs
        scale = k.argument("scale", self.variant.sums)
        scores = [
            k.mutable("score", ir.Const(0, ir.Type(scale.type.scalar, RUN))) for _ in range(RUN)
        ]
        with k.loop("first", k.argument("depth"), step=_BLOCK) as first:
            with self._each_cell(_BLOCK) as (row, i):
                is_real = first + i < k.argument("depth")
                query = self._read(
                    queries, self.first_query + row, first + i, self.queries, is_real
                )
                key = self._read(keys, first_key + row, first + i, self.sight.keys, is_real)
                k.store(self.staged, i * _PITCH + row, ir.select(is_real, query * scale, 0))
                k.store(self.staged, (_BLOCK + i) * _PITCH + row, key)
            k.run("dn_barrier")
            with self._block_loop("i") as i:
                a = k.let("a", ir.load(self.staged, i * _PITCH + self.y, RUN))
                b = k.let("b", ir.load(self.staged, (_BLOCK + i) * _PITCH + self.x * RUN, RUN))
                for lane, score in enumerate(scores):
                    k.assign(score, ir.fma(a, ir.shuffle(b, lane), score))
            k.run("dn_barrier")
        return [self._masked(s, first_key + self.x * RUN + i) for i, s in enumerate(scores)]

    def largest(self, scores: list[ir.Expr], earlier: ir.Expr) -> ir.Expr:
        """The largest of `earlier` and all work-items' scores for these queries, NaN aside."""
        k = self.k

        def larger(a: ir.Expr, b: ir.Expr) -> ir.Expr:
            b = k.let("other", b)
            return k.let("larger", ir.select(b > a, b, a))

        k.store(self.maxima, self.x * _PITCH + self.y, functools.reduce(larger, scores, earlier))
        k.run("dn_barrier")
        each = (ir.load(self.maxima, x * _PITCH + self.y, RUN) for x in range(_SIDE))
        return functools.reduce(larger, each, earlier)

    def weighted_values(
        self, first_key: ir.Expr, weights: list[ir.Expr]
    ) -> tuple[ir.Var, list[ir.Var]]:
        """The block's total of weights, and its sums for each query."""
        k = self.k
        lanes = self.variant.lanes
        for i, weight in enumerate(weights):
            k.store(self.weights, (self.x * RUN + i) * _PITCH + self.y, weight)
        with self._each_cell(self.columns) as (key, column):
            at = self.first_column + column
            is_real = at < k.argument("width")
            value = self._read(
                self.variant.inputs[2], first_key + key, at, self.sight.keys, is_real
            )
            k.store(self.staged, key * self.columns + column, value)
        k.run("dn_barrier")
        total = k.mutable("total", ir.Const(0, weights[0].type))
        sums = self.new_sums()
        with self._block_loop("key") as key:
            weight = k.let("weight", ir.load(self.weights, key * _PITCH + self.y, RUN))
            value = k.let("value", ir.load(self.staged, key * self.columns + self.x * lanes, lanes))
            k.assign(total, total + weight)
            for row, row_sums in enumerate(sums):
                k.assign(row_sums, ir.fma(ir.shuffle(weight, row), value, row_sums))
        k.run("dn_barrier")
        return total, sums

    def store(self, row: int, sums: ir.Var, total: ir.Expr) -> None:
        k = self.k
        variant = self.variant
        query = k.let("query", self.first_query + self.y + row)
        column = k.let("column", self.first_column + self.x * variant.lanes)
        inside = ir.ramp(column, variant.lanes) < k.argument("width")
        with k.when(query < self.queries):
            k.assign(sums, sums / divisor(total, variant.undefined_rows))
            if variant.undefined_rows == "zero":
                with k.when(ir.unequal(total, total)):  # the sum is 0, unless a value is not finite
                    k.assign(sums, 0)
                    with k.loop("key", self.sight.keys) as key:
                        values = self._read(variant.inputs[2], key, column, self.sight.keys, inside)
                        k.assign(sums, sums + 0 * values)
            offsets = variant.fusion.offsets(k, [*self.batch, query, column])
            variant.fusion.store(k, sums, offsets, inside)

    def _masked(self, scores: ir.Expr, key: ir.Expr) -> ir.Expr:
        k = self.k
        key = k.let("key", key)
        query = self.first_query + self.y
        is_real = k.let("is_real", key < self.sight.keys)
        scores = self.sight.capped(scores)
        for mask in self.variant.inputs[3:]:
            each = (self._read(mask, query + i, key, self.queries, is_real) for i in range(RUN))
            scores = masked(k, scores, ir.vector(*each), mask.scalar)
        scores = self.sight.hidden(scores, query, key)
        return k.let("score", ir.select(is_real, scores, -math.inf))

    def _block_loop(self, name: str, step: int = 1) -> AbstractContextManager[ir.Expr]:
        """Were its length a constant, Intel's compiler would unroll all of it, and spill."""
        if self.variant.sub_group:
            return self.k.loop(name, self.k.argument("block"), step=step)
        return self.k.loop(name, _BLOCK, step=step, unroll=RUN)

    @contextmanager
    def _each_cell(self, columns: int) -> Iterator[tuple[ir.Expr, ir.Expr]]:
        """Shares out a block of rows, so that neighbouring work-items take neighbouring columns."""
        k = self.k
        rows = _SIDE**2 // columns
        with self._block_loop("row", rows) as row:
            yield k.let("row", row + self.item // columns), k.let("column", self.item % columns)

    def _read(
        self, access: Access, row: ir.Expr, column: ir.Expr, rows: ir.Expr, mask: ir.Expr
    ) -> ir.Expr:
        """0 where the mask is false, and past so many `rows`."""
        buffer, strides = access.bind(self.k)
        at = ir.dot([*self.batch, row, column], strides)
        mask = mask & (row < rows)
        return ir.cast(ir.load(buffer, at, mask.type.lanes, strides[-1], mask), self.variant.sums)
