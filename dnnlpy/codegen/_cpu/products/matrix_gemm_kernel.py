"""The kernel of matmul and brgemm on AMX. `matrix_gemm.py` explains its pieces and rounds.

A job's rows of A stay in the second-level cache, while its panels of B go by one after another.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ....ir import _dsl as ir
from ..._long_sums import BLOCKS_PER_CARRY, carry_stored
from ..._recipe import kernel_writer
from ..matrix.product import MatrixProduct, Operands, Panel, prefetch_row
from ..matrix.registers import SIDE, TileRegisters
from ..shared import jobs
from ..shared.source import lanes_below
from .gemm_blocks import GemmBlock, GemmStep, GemmVariant, Round
from .matrix_gemm_operands import MAX_ROWS, BandsOfA, HalvesOfB

__all__ = ["MAX_ROWS", "kernel"]


@kernel_writer
def kernel(variant: GemmVariant) -> ir.Kernel:
    k = ir.Builder("brgemm")
    worker = jobs.worker(k)
    registers = TileRegisters(k)
    stage = _MatrixGemmStage(k, variant, worker, registers)
    with jobs.each_job(k, worker) as job:
        stage.run(job, following=ir.minimum(job + 1, k.argument("jobs") - 1))
    registers.release()
    return jobs.finish(k, variant.tile.lanes, variant.tile.reserved_regs, feeds_amx=True)


class _MatrixGemmStage:
    def __init__(
        self, k: ir.Builder, variant: GemmVariant, worker: ir.Expr, registers: TileRegisters
    ) -> None:
        self._k = k
        self._variant = variant
        self._tile = variant.tile
        self._registers = registers
        self._fusion = variant.fusion.holding_scalars(k, SIDE)
        self._a = BandsOfA(k, variant, worker)
        self._b = HalvesOfB(k, variant, worker)
        self._partial = k.buffer("partial", self._tile.scalar)
        self._partial_start = k.let("partial_start", worker * k.argument("partial_size"))
        self._kept = k.mutable("kept", -1)

    def run(self, job: ir.Expr, following: ir.Expr) -> None:
        """Computes a job's block. `following` is the job that will probably come next."""
        k = self._k
        variant = self._variant
        block = GemmBlock.of(k, variant, job)
        rounds = k.argument("rounds", low=1)
        # Neighbouring jobs share their B if they pack it, and otherwise their A.
        shared = k.let("shared", job // k.argument(f"count{variant.batch_rank + 1}"))
        is_kept = k.let("is_kept", ir.equal(shared, self._kept) & ir.equal(rounds, 1))
        k.assign(self._kept, shared)
        with k.loop("round", rounds) as number:
            this = Round.of(k, variant, block, number)
            with k.when(ir.TRUE if variant.b else ~is_kept):
                self._a.read(this)
            with k.when(~is_kept):
                self._b.pack(this)
            last = k.let("last", number + 1 >= rounds)
            if self._tile.scalar.is_float:
                self._carry(block, number, last)
            next_block = GemmBlock.of(k, variant, ir.select(last, following, job))
            ahead = Round.of(k, variant, next_block, ir.select(last, 0, number + 1))
            self._multiply(this, ahead.head, number, last)

    def _multiply(self, this: Round, ahead: GemmStep, number: ir.Expr, last: ir.Expr) -> None:
        k = self._k
        block = this.head.block

        @contextmanager
        def runs() -> Iterator[tuple[ir.Expr, ir.Expr]]:
            with this.each_piece() as (i, piece):
                yield self._a.offset(i, piece), self._b.word(i, piece)

        def take(labels: Sequence[ir.Expr], row: ir.Expr, sums: list[ir.Expr]) -> None:
            (panel,) = labels
            at = k.let("at", self._partial_start + (panel * block.rows + row) * self._tile.width)
            totals = {i * SIDE: k.mutable("total", total) for i, total in enumerate(sums)}
            with k.when(number > 0):
                for lane, total in totals.items():
                    k.assign(total, ir.load(self._partial, at + lane, SIDE) + total)
            with k.when(last):
                self._store(block, row, block.left + panel * self._tile.width, totals)
            with k.otherwise():
                for lane, total in totals.items():
                    k.store(self._partial, at + lane, total)

        operands = Operands(
            self._a.buffer,
            self._a.rows,
            self._b.buffer,
            step_words=SIDE,
            run_steps=k.let("run_steps", ir.ceil_div(this.head.words, SIDE)),
            runs=runs,
            run_count=this.pieces,
            origin=self._a.origin,
            part_sizes=(k.argument("patch_part_size"), k.argument("packed_part_size")),
        )
        product = MatrixProduct(k, self._registers, self._tile, operands, take)
        with k.loop("panel", block.panels) as panel:
            ends = k.let("ends", panel + 1 >= block.panels)
            halves = self._b.halves(block, panel)
            described = Panel(
                halves,
                is_wide=block.left + panel * self._tile.width + SIDE < k.argument("n"),
                labels=(panel,),
                initial=self._b.initial_sums(this, halves),
                following=self._b.following(this.head, panel + 1, ends, ahead),
                following_words=ir.select(ends, ahead.words, this.head.words),
            )
            product.multiply(described, ends)

    def _carry(self, block: GemmBlock, number: ir.Expr, last: ir.Expr) -> None:
        """Carries the partial sums into their totals. Before the last round, it adds those back."""
        k = self._k
        totals = k.buffer("totals", self._tile.scalar)
        end = self._partial_start + block.rows * block.panels * self._tile.width
        has_totals = number > BLOCKS_PER_CARRY
        is_due = ~last & (number > 0) & ir.equal(number % BLOCKS_PER_CARRY, 0)
        with k.when(is_due), k.loop("i", end, self._partial_start, SIDE) as i:
            carry_stored(k, totals, self._partial, i, SIDE, has_totals)
        with k.when(last & has_totals), k.loop("i", end, self._partial_start, SIDE) as i:
            k.store(self._partial, i, ir.load(totals, i, SIDE) + ir.load(self._partial, i, SIDE))

    def _store(
        self, block: GemmBlock, row: ir.Expr, left: ir.Expr, totals: dict[int, ir.Var]
    ) -> None:
        """It also prefetches for the same row of the next tile, whose lines would each miss."""
        k = self._k
        tile = self._tile
        fusion = self._fusion
        wraps = row + tile.rows >= block.rows
        next_row = ir.select(wraps, row & (tile.rows - 1), row + tile.rows)
        ahead = [*block.batch, block.top + next_row, ir.select(wraps, left + tile.width, left)]
        for access in fusion.tensors:
            if access.name in fusion.varying and access.strides[-1] == 1:
                prefetch_row(k, access, fusion.offsets(k, ahead)[access.name], tile)
        for lane, total in totals.items():
            offsets = fusion.offsets(k, [*block.batch, block.top + row, left + lane])
            mask = lanes_below(left + lane, SIDE, k.argument("n"), self._variant.ragged_n)
            is_used = left + lane < k.argument("n") if lane and self._variant.ragged_n else ir.TRUE
            with k.when(is_used):
                fusion.store(k, total, offsets, mask)
