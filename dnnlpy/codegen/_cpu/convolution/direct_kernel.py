"""The kernel of a direct convolution: a loop over jobs, around one stage."""

from ....ir import _dsl as ir
from ..._recipe import kernel_writer
from ..matrix.registers import TileRegisters, tile_registers
from ..shared import jobs
from ..shared.walk import walks
from .direct_stage import MAX_BLOCK, DirectStage, DirectVariant
from .matrix_stage import MatrixStage
from .vector_stage import VectorStage


@kernel_writer
def kernel(variant: DirectVariant) -> ir.Kernel:
    k = ir.Builder("convolution")
    worker = jobs.worker(k)
    with tile_registers(k, variant.tile.matrix is not None) as registers:
        stage = stage_of(k, variant, worker, registers)
        chunk = k.argument("chunk")
        ready_box = k.mutable("ready_box", -1)
        with jobs.each_job(k, worker) as job:
            box_index, part = jobs.unflatten(k, job, (0, k.argument("chunks")))
            box = walks(k, box_index, variant.rank, variant.transposed)
            with k.when(ir.unequal(box_index, ready_box)):
                k.assign(ready_box, box_index)
                stage.read(box)
            end = ir.minimum((part + 1) * chunk, k.argument("panels"))
            stage.compute_panels(box, part * chunk, end)
    return jobs.finish(k, variant.tile.lanes, variant.tile.reserved_regs, registers is not None)


def stage_of(
    k: ir.Builder,
    variant: DirectVariant,
    worker: ir.Expr,
    registers: TileRegisters | None,
    capacity: int = MAX_BLOCK,
) -> DirectStage:
    if registers and variant.tile.matrix:
        return MatrixStage(k, variant, worker, capacity, registers)
    return VectorStage(k, variant, worker, capacity)
