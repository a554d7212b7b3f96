"""A block of a weight gradient on AMX.

A sum runs over pixels, and AMX wants the steps of a row side by side. So the staged source is
transposed, into one row of pixels for each channel at each tap.
"""

from collections.abc import Sequence

from ....ir import _dsl as ir
from ..matrix.product import Halves, MatrixProduct, Operands, Panel
from ..matrix.registers import SIDE, TileRegisters
from ..matrix.rows import EvenRows
from ..shared.transpose import transposed
from .direct_gradient_stage import PIXELS, DirectGradientStage, DirectGradientVariant, WeightBlock
from .weight_sink import WeightSink

_PITCH = PIXELS + SIDE  # with a power of two, the rows would share cache sets


def transposed_words(rows: int) -> int:
    """The size of a worker's buffer, with room for a whole last band."""
    return (rows + SIDE) * _PITCH


class MatrixGradientStage(DirectGradientStage):
    def __init__(
        self,
        k: ir.Builder,
        variant: DirectGradientVariant,
        worker: ir.Expr,
        registers: TileRegisters,
    ) -> None:
        super().__init__(k, variant, worker)
        self.registers = registers
        self.transposed = k.buffer("transposed", self.tile.scalar)
        self.start["transposed"] = k.let("start", worker * k.argument("transposed_size"))

    def multiply(self, block: WeightBlock, sink: WeightSink, pixels: ir.Expr) -> None:
        k = self.k
        width = self.tile.width
        steps = k.let("steps", ir.ceil_div(pixels, SIDE))
        self._transpose(block, sink, pixels)

        def take(labels: Sequence[ir.Expr], row: ir.Expr, sums: list[ir.Expr]) -> None:
            at = k.let("at", self.partial_at(labels[0], row))
            for lane, total in zip((0, SIDE), sums, strict=True):
                k.store(self.partial, at + lane, ir.load(self.partial, at + lane, SIDE) + total)

        first = self.start["transposed"]
        rows = EvenRows(sink.rows, ir.index(_PITCH), lambda band: first + band * SIDE * _PITCH)
        operands = Operands(self.transposed, rows, self.panels, SIDE, steps, b_pitch=width)
        product = MatrixProduct(k, self.registers, self.tile, operands, take)
        with k.loop("panel", block.panels) as panel:
            start = k.let("start", self.panel_at(panel))
            with k.loop("i", steps * SIDE * width, start=pixels * width, step=SIDE) as i:
                k.store(self.panels, start + i, ir.Const(0, self.tile.type))
            is_wide = block.left + panel * width + SIDE < k.argument("out_channels")
            described = Panel(Halves(start, start + SIDE), is_wide, labels=(panel,))
            product.multiply(described, ends=panel + 1 >= block.panels)

    def _transpose(self, block: WeightBlock, sink: WeightSink, pixels: ir.Expr) -> None:
        """Zeros follow the last pixel, up to a whole step."""
        k = self.k
        with (
            k.loops("tap", block.taps) as tap,
            k.loop("channel", block.channels, step=SIDE) as channel,
            k.loop("pixel", pixels, step=SIDE) as pixel,
        ):
            row = k.let("row", sink.row(channel, tap))
            at = k.let("at", ir.load(self.rows, row))
            lines = []
            for i in range(SIDE):
                place = ir.load(self.pixels, ir.minimum(pixel + i, pixels - 1))
                lines.append(ir.load(self.patch, at + place, SIDE, mask=pixel + i < pixels))
            to = k.let("to", self.start["transposed"] + row * _PITCH + pixel)
            for i, line in enumerate(transposed(k, lines)):
                own = to + i * sink.channel_step * _PITCH
                k.store(self.transposed, own, line, mask=channel + i < block.channels)
