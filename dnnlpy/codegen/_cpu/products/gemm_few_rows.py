"""Products of very few rows by packed weights, which mostly wait for those to come from memory.

One or two tiles then prefetch all of the next step between them. They take its panels in turn,
since memory serves several long streams side by side faster than one after another.
"""

from ....ir import _dsl as ir
from ..shared.microkernel import LINE_BYTES, Prefetch, Tile

STREAMS = 4  # panels in a step


def short_height(tile: Tile) -> int:
    return tile.rows // 2 + 1


def most_rows(tile: Tile) -> int:
    """Few rows fill at most two short tiles."""
    return 2 * short_height(tile)


def row_tile(tile: Tile, count: ir.Expr, is_first: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """The first row and the height of a tile: one that is short or full, or one of two short."""
    short = short_height(tile)
    is_full = (count > short) & (count <= tile.rows)
    return ir.select(is_first, ir.index(0), short), ir.select(is_full, ir.index(tile.rows), short)


class PanelStreams(Prefetch):
    """A cursor that visits a step's panels in turn, and passes `rate` more words of each."""

    gap: ir.Expr  # from one panel to the next
    first: ir.Expr
    last: ir.Expr  # where the last panel starts

    @classmethod
    def of(cls, k: ir.Builder, tile: Tile, first: ir.Expr, panels: ir.Expr) -> "PanelStreams":
        made = cls(k.mutable("ahead", first), k.argument("rate"))
        made.gap = k.let("gap", k.argument("words") * tile.width)
        made.first = k.let("first_panel", first)
        made.last = k.let("last_panel", made.first + (panels - 1) * made.gap)
        return made

    def advance(self, k: ir.Builder, tile: Tile, panels: ir.Buffer) -> None:
        for word in range(0, tile.prefetch_rate(tiles=1), LINE_BYTES // tile.scalar.size):
            k.run("dn_prefetch", ir.address(panels, self.cursor + word))
        step = ir.select(self.cursor < self.last, self.gap, self.first - self.last + self.rate)
        k.assign(self.cursor, self.cursor + step)
