"""Turns a square of vectors over in registers, which costs far less than reading lane by lane."""

from collections.abc import Sequence

from ...ir import _dsl as ir


def transposed(k: ir.Builder, rows: Sequence[ir.Expr]) -> list[ir.Expr]:
    """Each round swaps the off-diagonal blocks of one size."""
    rows, lanes = [k.let("line", row) for row in rows], len(rows)
    for size in (2**i for i in range(lanes.bit_length() - 1)):
        starts = range(0, lanes, 2 * size)
        for upper in (i for i in range(lanes) if not i & size):
            pair = rows[upper], rows[upper + size]
            for shift in (0, size):
                blocks = (
                    ir.shuffle(row, *range(start + shift, start + shift + size))
                    for start in starts
                    for row in pair
                )
                rows[upper + shift] = k.let("turned", ir.vector(*blocks))
    return rows
