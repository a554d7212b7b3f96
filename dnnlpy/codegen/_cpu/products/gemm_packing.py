"""Packs B inside a launch, one step of a job at a time."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from ....ir import _dsl as ir
from ..shared.pack import load_words, word
from ..shared.source import Source, lanes_below
from ..shared.transpose import transposed
from .gemm_blocks import GemmStep, GemmVariant


def pack_step(
    k: ir.Builder,
    variant: GemmVariant,
    step: GemmStep,
    buffer: ir.Buffer,
    start: Callable[[ir.Expr], ir.Expr],
) -> None:
    """Packs a step's panels of B. `start` says where each goes in `buffer`."""
    assert variant.b is not None
    packer = _Packer(k, variant, buffer, start)
    (packer.by_columns if variant.b_by_columns else packer.by_rows)(variant.b, step)


class _Packer(NamedTuple):
    k: ir.Builder
    variant: GemmVariant
    buffer: ir.Buffer
    start: Callable[[ir.Expr], ir.Expr]

    def by_rows(self, b: Source, step: GemmStep) -> None:
        k = self.k
        tile = self.variant.tile
        extents = step.words, step.block.panels  # the loops follow the way B lies in memory
        with k.loops("pack", extents if b.is_dense else extents[::-1]) as pair:
            w, panel = pair if b.is_dense else reversed(pair)
            with k.loop("lane", tile.width, step=tile.lanes, unroll=tile.vectors) as lane:
                column = k.let("column", step.block.left + panel * tile.width + lane)
                mask = lanes_below(column, tile.lanes, k.argument("n"), self.variant.ragged_n)

                def element(i: int) -> ir.Expr:
                    row = (step.first + w) * tile.depth + i
                    inside = row < k.argument("inner") if i and self.variant.ragged_k else ir.TRUE
                    at = ir.dot([*step.b, row, column], b.strides(k))
                    return b.read(k, at, tile.type, column, mask, inside)

                to = self.start(panel) + w * tile.width + lane
                k.store(self.buffer, to, word(tile, element))

    def by_columns(self, b: Source, step: GemmStep) -> None:
        """Reads vectors down the columns, and transposes them. A step holds whole vectors."""
        k = self.k
        tile = self.variant.tile
        buffer, strides = b.access.bind(k)
        with (
            k.loop("panel", step.block.panels) as panel,
            k.loop("lane", tile.width, step=tile.lanes) as lane,
            k.loop("word", step.words, step=tile.lanes) as w,
        ):
            column = k.let("column", step.block.left + panel * tile.width + lane)
            row = k.let("row", (step.first + w) * tile.depth)
            at = k.let("at", ir.dot([*step.b, 0, column], strides) + row)
            lines = []
            for i in range(tile.lanes):
                real = column + i < k.argument("n") if self.variant.ragged_n else ir.TRUE
                mask = functools.partial(self._rows_mask, row, real)
                lines.append(load_words(tile, buffer, at + i * strides[-1], mask))
            start = k.let("start", self.start(panel) + w * tile.width + lane)
            for i, line in enumerate(transposed(k, lines)):
                k.store(self.buffer, start + i * tile.width, line)

    def _rows_mask(self, row: ir.Expr, is_real: ir.Expr, skipped: int) -> ir.Expr:
        inner = self.k.argument("inner")
        return is_real & lanes_below(
            row + skipped, self.variant.tile.lanes, inner, self.variant.ragged_k
        )
