"""Asks for the operands that come next, a line at a time, from within the microkernel's loop.

A burst of prefetches between two tiles would stall until most of its lines had arrived.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.problem import Gemm
from ....ir import _dsl as ir
from ..._plan import Tensors, ceil_div
from ..._target import Target
from ..shared.microkernel import LINE_BYTES, Prefetch, Tile
from .gemm_blocks import GemmVariant

_NEAR_CACHES = 8  # an A that would fill so many second-level caches is taken to lie in the third


class Stream(NamedTuple):
    """Each iteration asks for so many `lines` at `start + cursor`, and passes `rate` elements."""

    buffer: ir.Buffer
    start: ir.Expr
    cursor: ir.Var
    rate: ir.Expr
    lines: int = 1


class Streams(Prefetch):
    """Any number of them, in the place of the microkernel's one cursor."""

    each: list[Stream]

    @classmethod
    def of(cls, *streams: Stream | None) -> "Streams | None":
        if not (each := [stream for stream in streams if stream]):
            return None
        made = cls(each[0].cursor, each[0].rate)
        made.each = each
        return made

    def with_single_lines(self) -> tuple["Streams", ir.Expr]:
        """These with one line an iteration each, and whether they then skip none."""
        single = Streams(self.cursor, self.rate)
        single.each = [stream._replace(lines=1) for stream in self.each]
        slow = [each.rate <= line_of(each.buffer) for each in self.each if each.lines > 1]
        return single, functools.reduce(operator.and_, slow) if slow else ir.FALSE

    def advance(self, k: ir.Builder, tile: Tile, panels: ir.Buffer) -> None:
        for buffer, start, cursor, rate, lines in self.each:
            for line in range(lines):
                k.run("dn_prefetch", ir.address(buffer, start + cursor + line * line_of(buffer)))
            k.assign(cursor, cursor + rate)


class Runs(NamedTuple):
    """Stretches of memory, `total` in all, each of `length` elements."""

    buffer: ir.Buffer
    start: Callable[[ir.Expr], ir.Expr]
    total: ir.Expr
    length: ir.Expr

    def fetch(self, k: ir.Builder, first: ir.Expr, step: ir.Expr) -> None:
        """Asks at once for every `step`-th run from `first` on, for which no stream is left."""
        with k.loop("run", self.total, start=first, step=step) as run:
            start = k.let("start", self.start(run))
            with k.loop("c", self.length, step=line_of(self.buffer)) as c:
                k.run("dn_prefetch_far", ir.address(self.buffer, start + c))


def line_of(buffer: ir.Buffer) -> int:
    """The elements in a cache line."""
    return LINE_BYTES // buffer.scalar.size


def prefetch_values(
    problem: Gemm, tensors: Tensors, target: Target, variant: GemmVariant, rows: int, panels: int,
    depth: int,
) -> dict[str, int]:  # fmt: skip
    """The arguments that spread a step's prefetches over the tiles of the step before."""
    tile, a, b = variant.tile, tensors["src"], tensors["weights"]
    tiles = ceil_div(rows, tile.rows)
    if not variant.b:
        is_far = sizes.less(_NEAR_CACHES * target.cache_bytes, a.size * a.dtype.itemsize)
        values = {"share": ceil_div(depth, tiles), "rate": tile.prefetch_rate(tiles)}
        return values | {"prefetched_rows": tile.rows * is_far}
    inner = sizes.minimum(depth * tile.depth, problem.k)
    columns = sizes.minimum(panels * tile.width, problem.n)
    runs, length, stride = inner, columns, b.strides[-2]
    if variant.b_by_columns:
        runs, length, stride = columns, inner, b.strides[-1]
    calls = tiles * panels
    is_unbroken = sizes.equal(stride, length)  # then each call takes an equal part
    part = ceil_div(runs * length, calls)
    runs = sizes.choose(is_unbroken, calls, runs)
    length, stride = (sizes.choose(is_unbroken, part, each) for each in (length, stride))
    rate = ceil_div(length, sizes.maximum(inner // (tile.depth * tile.unroll), 1))
    values = {"calls": calls, "runs": runs, "run_length": length, "run_stride": stride}
    return values | {"rate": rate, "prefetched_rows": tile.rows}
