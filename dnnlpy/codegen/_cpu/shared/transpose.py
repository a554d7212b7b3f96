"""Transposes a square of vectors in registers, which costs far less than reading lane by lane."""

from collections.abc import Sequence

from ....ir import _dsl as ir

Square = tuple[ir.Buffer, ir.Value, ir.Value]  # a buffer, the first row's start, and the pitch


def transpose(k: ir.Builder, lanes: int, source: Square, result: Square) -> None:
    """Stores the transpose of `source` in `result`, which may be the same square."""
    a, a_start, a_pitch = source
    b, b_start, b_pitch = result
    rows = [ir.load(a, a_start + i * a_pitch, lanes) for i in range(lanes)]
    for i, row in enumerate(transposed(k, rows)):
        k.store(b, b_start + i * b_pitch, row)


def transposed(k: ir.Builder, rows: Sequence[ir.Expr]) -> list[ir.Expr]:
    """Each round swaps the off-diagonal blocks of one size.

    Rows with more lanes than there are rows hold several squares side by side.
    """
    rows = [k.let("line", row) for row in rows]
    lanes = rows[0].type.lanes
    for size in (2**i for i in range(len(rows).bit_length() - 1)):
        starts = range(0, lanes, 2 * size)
        for upper in (i for i in range(len(rows)) if not i & size):
            pair = rows[upper], rows[upper + size]
            for shift in (0, size):
                picks = (
                    ir.index(first + start + shift + i)
                    for start in starts
                    for first in (0, lanes)
                    for i in range(size)
                )
                rows[upper + shift] = k.let("swapped", ir.call("dn_pick", *pair, *picks))
    return rows
