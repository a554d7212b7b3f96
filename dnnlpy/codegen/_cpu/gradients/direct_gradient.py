"""The gradient of a convolution's weights, as a direct sum.

A job owns a block of the weights and goes through a slice of the pixels, box by box and in order,
so nothing is added atomically. In the microkernel a row is one input channel at one tap, and a step
is one pixel. On bfloat16 a step is that pixel in two images, one from each half of the batch.
"""

import math

from .... import _sizes as sizes
from ...._problems.problem import WeightGradient
from ...._problems.types import BF16, F32
from ....ir import _dsl as ir
from ..._epilogue import Access
from ..._long_sums import BLOCKS_PER_CARRY
from ..._plan import Plan, Tensors, ceil_div, numbered, round_up, stride_values
from ..._recipe import kernel_writer
from ..._target import Target
from ..matrix.registers import tile_registers
from ..matrix.steps import MIN_COLUMNS
from ..shared import jobs
from ..shared.microkernel import Tile
from ..shared.patch import Patch, staggered
from ..shared.source import Source
from ..shared.walk import Lattice
from .direct_gradient_stage import (
    MAX_ROWS,
    PIXELS,
    DirectGradientStage,
    DirectGradientVariant,
    WeightBlock,
)
from .gradient_slices import Slices
from .matrix_gradient_stage import MatrixGradientStage, transposed_words
from .weight_sink import order_values

_SLICE_PIXELS = 1024  # a shorter slice spends too much of its time on storing
_MAX_CHANNELS = 128
_MAX_COLUMNS = 128


def matrix_tile(problem: WeightGradient, tensors: Tensors, target: Target) -> Tile | None:
    """The tile of AMX, if that takes this gradient."""
    if not tensors["src"].dtype == tensors["grad"].dtype == BF16 or problem.sum_type != F32:
        return None
    tile = Tile.of(0, 0, problem.sum_type, target).taking(BF16, target).on_matrix_unit(target)
    is_wide = min(problem.in_channels, problem.out_channels) >= MIN_COLUMNS
    return tile if tile.matrix and is_wide else None


def plan(problem: WeightGradient, tensors: Tensors, target: Target) -> Plan:
    tile = Tile.fitting(problem.out_channels, problem.sum_type, target)
    if problem.batch > 1 and tensors["src"].dtype == tensors["grad"].dtype == BF16:
        tile = tile.taking(BF16, target)
    tile = matrix_tile(problem, tensors, target) or tile
    lattice = Lattice.of(ceil_div(problem.batch, tile.depth), problem.axes, False)
    box = lattice.box(PIXELS)
    kernel = tensors["dst"].shape[3:]
    all_rows = problem.in_channels * math.prod(kernel)
    slices = Slices.of(
        boxes=math.prod(lattice.counts(box)),
        fewest=ceil_div(_SLICE_PIXELS, math.prod(box)),
        jobs=problem.groups
        * ceil_div(all_rows, MAX_ROWS)
        * ceil_div(problem.out_channels, _MAX_COLUMNS),
        result=tensors["dst"],
        summed=problem.sum_type,
    )
    most_channels = min(MAX_ROWS // math.prod(kernel), _MAX_CHANNELS)
    channels = jobs.even_part(problem.in_channels, most_channels, tile.lanes)
    channels = min(channels, problem.in_channels)
    taps = jobs.box_of(kernel, MAX_ROWS // channels)  # so a job stages only what its taps read
    counts = [slices.count, problem.groups, ceil_div(problem.in_channels, channels)]
    counts += map(ceil_div, kernel, taps)
    panels = tile.panels(problem.out_channels)
    wanted = ceil_div(target.compute_units, math.prod(counts))
    chunk = jobs.even_part(panels, min(_MAX_COLUMNS // tile.width, ceil_div(panels, wanted)))
    counts.append(ceil_div(panels, chunk))

    src = Source.of("src", tensors, 1)
    variant = DirectGradientVariant(
        rank=len(problem.axes),
        tile=tile,
        src=src,
        grad=Source.of("grad", tensors, 1),
        dst=Access.general("dst", slices.dst),
        # A transpose of so few planes would move mostly zeros.
        patch_planes=not src.is_dense
        and tensors["src"].strides[-1] == 1
        and channels <= 8
        and not tile.matrix,
        ragged_channels=problem.in_channels % tile.lanes != 0,
        ragged_panels=problem.out_channels % tile.width != 0,
    )
    axes = [axis._replace(kernel=n) for axis, n in zip(lattice.axes, (1, *taps), strict=True)]
    patch = Patch.of(axes, box, 1 if variant.patch_planes else staggered(channels))
    rows = channels * math.prod(taps)
    words = {
        "patch": round_up(patch.size * (channels if variant.patch_planes else 1), 64) * tile.depth,
        "panels": chunk * PIXELS * tile.width * tile.depth,
        "partial": chunk * (rows + tile.rows) * tile.width,
    }
    if tile.matrix:
        words["transposed"] = transposed_words(rows)
    words["totals"] = words["partial"] * sizes.less(BLOCKS_PER_CARRY, slices.longest)
    values = stride_values({**tensors, "dst": slices.dst}) | order_values(slices.dst)
    values |= lattice.values(box) | patch.values | slices.values
    values |= numbered("count", counts) | numbered("taps", taps)
    values |= {f"{name}_size": size for name, size in words.items()}
    values |= {"in_channels": problem.in_channels, "out_channels": problem.out_channels}
    values |= {"batch": problem.batch}
    values |= {"channels": channels, "rows": rows, "chunk": chunk, "plane_size": patch.size}
    run = jobs.launch(_kernel(variant), values, math.prod(counts), target)
    scratch = {name: run.groups[0] * size * tile.scalar.size for name, size in words.items()}
    return slices.added(Plan(f"{target.path}:weight_gradient", (run,), scratch), target)


@kernel_writer
def _kernel(variant: DirectGradientVariant) -> ir.Kernel:
    k = ir.Builder("weight_gradient")
    worker = jobs.worker(k)
    with tile_registers(k, variant.tile.matrix is not None) as registers:
        stage = (
            MatrixGradientStage(k, variant, worker, registers)
            if registers
            else DirectGradientStage(k, variant, worker)
        )
        with jobs.each_job(k, worker) as job:
            stage.run(WeightBlock.of(k, variant, job))
    return jobs.finish(k, variant.tile.lanes, variant.tile.reserved_regs, registers is not None)
