"""Appending to a cache, for the CPU and the GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

from .. import _sizes as sizes
from .._problems.append import Append
from ..ir import _dsl as ir
from ._epilogue import Access
from ._plan import Tensors, stride_values

Accesses = tuple[Access, Access]


def accesses_of(tensors: Tensors) -> Accesses:
    return Access.of("rows", tensors["rows"], 3), Access.of("dst", tensors["dst"], 3)


def values_of(problem: Append, tensors: Tensors) -> dict[str, int]:
    _, heads, count, width = tensors["rows"].shape
    latest = sizes.minimum(tensors["src"].shape[2], problem.end - count)
    extents = {"heads": heads, "new_rows": count, "width": width}
    return {**stride_values(tensors), **extents, "end": problem.end, "latest_start": latest}


@contextmanager
def each_row(k: ir.Builder, batch: ir.Expr) -> Iterator[tuple[ir.Expr, ir.Expr]]:
    """Loops over the rows to write: each one's number in "dst", and in "rows"."""
    given = ir.load(k.buffer("starts", ir.Scalar.S32), batch * k.argument("starts_stride0"))
    start = ir.maximum(ir.cast(given, k.index_type.scalar), 0)
    start = k.let("start", ir.minimum(start, k.argument("latest_start")))
    is_sound = ir.equal(ir.load(k.buffer("fault", ir.Scalar.S32), 0), 0)
    with k.when(is_sound), k.loop("row", k.argument("end"), start) as row:
        yield row, k.let("new_row", row - start)


def copy(
    k: ir.Builder, accesses: Accesses, head: list[ir.Expr], rows: tuple[ir.Expr, ir.Expr],
    column: ir.Expr, lanes: int = 1, mask: ir.Expr = ir.TRUE,
) -> None:  # fmt: skip
    (src, src_strides), (dst, strides) = (access.bind(k) for access in accesses)
    row, new_row = rows
    at = ir.dot([*head, new_row, column], src_strides)
    line = ir.load(src, at, lanes, src_strides[-1], mask & (new_row < k.argument("new_rows")))
    k.store(dst, ir.dot([*head, row, column], strides), line, strides[-1], mask)
