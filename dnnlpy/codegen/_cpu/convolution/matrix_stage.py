"""The stage of a direct convolution on AMX. `matrix_layout.py` lays out its patch and weights."""

import math
from collections.abc import Sequence

from ....ir import _dsl as ir
from ..matrix.product import Halves, MatrixProduct, Operands, Panel
from ..matrix.registers import SIDE, TileRegisters
from ..matrix.rows import NO_LIMIT, ListedRows, choose_place
from ..shared.patch import Stager
from ..shared.walk import Walk
from .direct_stage import DirectStage, DirectVariant
from .sinks import Columns


class MatrixStage(DirectStage):
    """It decides as it runs whether to read the source in place, so one kernel does both."""

    def __init__(
        self,
        k: ir.Builder,
        variant: DirectVariant,
        worker: ir.Expr,
        capacity: int,
        registers: TileRegisters,
    ) -> None:
        variant = variant._replace(fusion=variant.fusion.holding_scalars(k, variant.tile.lanes))
        super().__init__(k, variant, worker, capacity)
        self.registers = registers
        self.in_place, self.origin = choose_place(k, variant.src, self.a)

    def compute(self, box: list[Walk], panel: ir.Expr, shift: ir.Value = 0) -> None:
        with self.k.group(ir.MASK_GROUP):
            self._multiply(self._product(shift), box, panel, shift, ir.TRUE)

    def compute_panels(self, box: list[Walk], begin: ir.Value, end: ir.Expr) -> None:
        product = self._product(0)
        with self.k.loop("panel", end, start=begin) as panel:
            # A box of planes is stored as a whole, and so needs all its sums first.
            ends = ir.TRUE if self.variant.fusion.along_rows else panel + 1 >= end
            self._multiply(product, box, panel, 0, ends)

    def _make_room_for_rows(self, capacity: int) -> None:
        self.rows = ListedRows(self.k, capacity)

    def _read_rows(self, box: list[Walk], shift: ir.Value) -> None:
        k = self.k
        start = k.mutable("first_pixel", self._in_place(box) + shift)
        with k.when(~self.in_place):
            k.assign(start, self._stage(box, shift))
        batch, _, *spatial = self.variant.src.strides(k)
        pairs = zip((batch, *spatial), k.arguments("result_pitch", len(box)), strict=True)
        *pitches, spacing = (k.let("pitch", ir.select(self.in_place, a, b)) for a, b in pairs)
        last_start = k.let("limit", ir.select(self.in_place, k.argument("last_band"), NO_LIMIT))
        *outer, line = box
        with (
            self.rows.listing(spacing),
            k.loops("j", [walk.length for walk in outer]) as j,
            self.rows.stretch(
                k.let("line", start + ir.dot(j, pitches)), line.length, last_start
            ) as (pixel, x),
        ):
            self.sink.locate(pixel, list(map(Walk.result, box, [*j, x])))
        with k.when(self.rows.length > 0):
            self.sink.end_locating(k.let("pixels", self.rows.length))

    def _stager(self, shift: ir.Value) -> Stager:
        part_size = self.k.argument("patch_part_size") if self.tile.in_parts else None
        filled = self.k.argument("filled")
        return super()._stager(shift)._replace(filled=filled, part_size=part_size)

    def _product(self, shift: ir.Value) -> MatrixProduct:
        k = self.k

        def take(labels: Sequence[ir.Expr], pixel: ir.Expr, sums: list[ir.Expr]) -> None:
            group, first = labels
            self.sink.take_row(
                sums[: self.tile.vectors], pixel, Columns(group, first, ir.index(shift))
            )

        operands = Operands(
            self.a,
            self.rows,
            self.b,
            step_words=k.argument("step_words", low=1),
            run_steps=k.argument("run_steps", low=1),
            runs=self._runs,
            run_count=math.prod(self._tap_counts()),
            origin=self.origin,
            part_sizes=(k.argument("patch_part_size"), k.argument("packed_part_size")),
        )
        return MatrixProduct(k, self.registers, self.tile, operands, take)

    def _multiply(
        self,
        product: MatrixProduct,
        box: list[Walk],
        panel: ir.Expr,
        shift: ir.Value,
        ends: ir.Expr,
    ) -> None:
        k = self.k
        group, own = self._group_of(panel)
        left, right = self._packed_panels(group, own)
        columns = Columns(group, k.let("column", own * self.tile.width), ir.index(shift))
        weights = self._halves(left, right)
        described = Panel(
            weights,
            is_wide=right > left,
            labels=(columns.group, columns.first),
            a_offset=k.let("first_channel", group * k.argument("in_channels")),
            initial=self._initial_sums(weights, (left, right)),
            following=self._following(panel),
            following_words=k.argument("panel_words"),
        )
        product.multiply(described, ends)
        self.sink.end_box(box, columns)

    def _following(self, panel: ir.Expr) -> Halves | None:
        if self.tile.vectors == 1:  # the next panel is then another worker's
            return None
        k = self.k
        following = k.let("following", ir.select(panel + 1 < k.argument("panels"), panel + 1, 0))
        return self._halves(*self._packed_panels(*self._group_of(following)))

    def _packed_panels(self, group: ir.Expr, own: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """The numbers of a panel's two halves, or twice that of its only one."""
        k = self.k
        count = k.argument("packed_group_panels")
        left = k.let("left", group * count + self.tile.vectors * own)
        if self.tile.vectors == 1:
            return left, left
        return left, k.let("right", ir.select(2 * own + 1 < count, left + 1, left))

    def _halves(self, left: ir.Expr, right: ir.Expr) -> Halves:
        size = self.k.argument("panel_size")
        return Halves(self.k.let("half", left * size), self.k.let("half", right * size))

    def _initial_sums(self, weights: Halves, numbers: Sequence[ir.Expr]) -> ir.Buffer | None:
        """Less the compensation, which so costs the epilogue nothing."""
        if self.zero is None:
            return None
        initial = self.k.allocate("initial_sums", self.tile.scalar, 2 * SIDE)
        for i, (start, number) in enumerate(zip(weights, numbers, strict=True)):
            ((compensation,),) = self._compensation(start, number * SIDE)
            self.k.store(initial, i * SIDE, 0 - compensation)
        return initial
