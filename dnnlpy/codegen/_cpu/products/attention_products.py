"""Attention's two products, on vectors or on AMX: rows of keys or values by a panel of queries."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....ir import _dsl as ir
from ..matrix.product import Halves, MatrixProduct, Operands, Panel
from ..matrix.registers import SIDE, TileRegisters
from ..matrix.rows import EvenRows
from ..shared import microkernel as micro
from ..shared.microkernel import Tile

_NARROW_ROWS = 8  # of a tile that is one vector wide


class PanelProduct(NamedTuple):
    """For AMX, both operands must have zeros after their `words`, up to a whole step."""

    a: ir.Buffer
    row: Callable[[ir.Expr], ir.Expr]  # where a row starts
    rows: ir.Expr
    pitch: ir.Expr  # between the rows of a band of AMX
    word_pitch: ir.Expr | None  # between the words of a row, unless they follow each other
    b: ir.Buffer
    panel: ir.Expr
    words: ir.Expr
    is_wide: ir.Expr  # the panel's second vector holds a query
    take: Callable[[ir.Expr, int, ir.Expr], None]  # is given a row, a first lane and their sums

    def run(self, k: ir.Builder, tile: Tile, registers: TileRegisters | None) -> None:
        if registers and tile.matrix:
            self._on_matrix_unit(k, tile, registers)
            return
        with k.when(self.is_wide):
            self._on_vectors(k, tile, tile.width)
        with k.otherwise():
            narrow = tile._replace(rows=min(_NARROW_ROWS, tile.lanes), vectors=1)
            self._on_vectors(k, narrow, tile.width)

    def _on_vectors(self, k: ir.Builder, tile: Tile, width: int) -> None:
        apart = self.word_pitch
        column = None if apart is None else lambda word: word * apart

        def multiply(first: ir.Expr, height: int) -> None:
            starts = [k.let("row", self.row(first + r)) for r in range(height)]
            sums = micro.new_sums(k, tile, height)
            micro.multiply_add(
                k, tile, sums, self.a, starts, self.b, self.panel, self.words,
                column=column, pitch=ir.index(width),
            )  # fmt: skip
            for i, totals in enumerate(sums):
                for v, total in enumerate(totals):
                    self.take(first + i, v * tile.lanes, total)

        if tile.lanes % tile.rows == 0:
            with k.loop("row", self.rows, step=tile.rows) as first:
                multiply(first, tile.rows)
            return
        # The usual counts are multiples of a vector, which full and short tiles cover exactly.
        first = k.mutable("first_row", 0)
        short = tile.rows - 2
        with k.repeat_while(first < self.rows):
            left = k.let("left", self.rows - first)
            with k.when((left > 2 * short) | ((left > short) & (left <= tile.rows))):
                multiply(k.let("row", first), tile.rows)
                k.assign(first, first + tile.rows)
            with k.otherwise():
                multiply(k.let("row", first), short)
                k.assign(first, first + short)

    def _on_matrix_unit(self, k: ir.Builder, tile: Tile, registers: TileRegisters) -> None:
        """Where words lie apart, each square of 16 rows and 16 words has been transposed."""

        def take(labels: Sequence[ir.Expr], row: ir.Expr, sums: list[ir.Expr]) -> None:
            for v, total in enumerate(sums):
                self.take(row, v * SIDE, total)

        operands = Operands(
            self.a,
            EvenRows(self.rows, self.pitch, lambda band: self.row(band * SIDE)),
            self.b,
            step_words=SIDE,
            run_steps=k.let("steps", ir.ceil_div(self.words, SIDE)),
            a_step=None if self.word_pitch is None else SIDE * self.word_pitch,
            b_pitch=tile.width,
        )
        panel = Panel(Halves(self.panel, self.panel + SIDE), self.is_wide)
        MatrixProduct(k, registers, tile, operands, take).multiply(panel)
