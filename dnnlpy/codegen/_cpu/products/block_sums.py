"""Adds up the blocks of long sums, which other launches have computed side by side."""

from collections.abc import Sequence

from .... import _sizes as sizes
from ...._problems.epilogue import Epilogue
from ...._problems.problem import Gemm
from ...._problems.tensor import Spec, Tensor, dense
from ....ir import _dsl as ir
from ..._epilogue import Access, Fusion, parameter_values
from ..._long_sums import BLOCKS_PER_CARRY, sum_of_slices
from ..._plan import Launch, Tensors, stride_values
from ..._recipe import kernel_writer
from ..._target import Target
from ..shared import jobs, rows
from ..shared.microkernel import Tile
from ..shared.source import lanes_below

BLOCK_SUMS = "block_sums"
OUTER_AXES = 2  # fewer are padded to this, so that they share a kernel
_JOB_TERMS = 2**15


def layout(problem: Gemm, tensors: Tensors, blocks: int) -> tuple[Tensor, Epilogue]:
    """The array of the blocks' sums, and the epilogue that stores them as they are."""
    sums = dense(Spec((blocks, *tensors["dst"].shape), problem.sum_type))
    return sums, Epilogue((), problem.sum_type, problem.sum_type)


def add_up(problem: Gemm, tensors: Tensors, sums: Tensor, tile: Tile, target: Target) -> Launch:
    """The launch that turns the `sums` into the results, through the epilogue."""
    epilogue = problem.epilogue
    axes = [axis for axis, extent in enumerate(tensors["dst"].shape) if extent > 1]
    results = {name: tensors[name] for name in ("dst", *epilogue.operands)}
    results[BLOCK_SUMS] = sums.permute(*range(1, len(sums.shape)), 0)
    views = arranged(results, axes, OUTER_AXES + 1)
    shape = views["dst"].shape
    last = len(shape) - 1
    views[BLOCK_SUMS] = views[BLOCK_SUMS].permute(last + 1, *range(last + 1))
    recipe = _kernel(
        Access.of(BLOCK_SUMS, views[BLOCK_SUMS], last + 1),
        tile.lanes,
        Fusion.of(epilogue, views, last).after_products(tensors, target),
    )
    blocks = sums.shape[0]
    values = stride_values(views) | parameter_values(epilogue) | {"blocks": blocks}
    box = rows.box_for(shape, tile.lanes, sizes.maximum(_JOB_TERMS // blocks, tile.lanes))
    return rows.launch(recipe, values, shape, box, target, {})


def arranged(views: Tensors, axes: Sequence[int], rank: int) -> dict[str, Tensor]:
    """The views with only these of the result's axes, in this order, padded to at least `rank`."""
    own = len(views["dst"].shape)
    return {
        name: view.permute(*axes, *range(own, len(view.shape))).insert_axes(
            *range(rank - len(axes))
        )
        for name, view in views.items()
    }


@kernel_writer
def _kernel(block_sums: Access, lanes: int, fusion: Fusion) -> ir.Kernel:
    """Adds up each result's blocks in order, with the carries that `gemm_product.py` makes."""
    k = ir.Builder("add_blocks")
    buffer, strides = block_sums.bind(k)
    blocks = k.argument("blocks")
    with (
        rows.each_box(k, len(strides) - 1) as (*box, columns),
        rows.each_position(k, box) as outer,
        k.loop("column", columns.end, columns.start, lanes) as column,
    ):
        mask = lanes_below(column, lanes, columns.end)

        def read(block: ir.Expr) -> ir.Expr:
            return ir.load(buffer, ir.dot([block, *outer, column], strides), lanes, 1, mask)

        total = sum_of_slices(k, ir.Type(buffer.scalar, lanes), blocks, read, BLOCKS_PER_CARRY)
        fusion.store(k, total, fusion.offsets(k, [*outer, column]), mask)
    return jobs.finish(k, lanes, reserved_regs=6)
