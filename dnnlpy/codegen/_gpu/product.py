"""The one kernel behind convolutions, their gradients and matrix products."""

from collections.abc import Hashable
from typing import Protocol, cast

from ...ir import _dsl as ir
from .._plan import Launch, Values, ceil_div
from .._recipe import kernel_writer
from .._target import Target
from .index import LIBRARY, Divisor, launch, unravel, work_item
from .local import local_tile
from .operands import ProductLayout, ProductOperands, TileWalk
from .subgroup import sub_group_tile
from .tiling import USUAL_SUMS


class Product(Hashable, Protocol):
    """All that is compiled into a kernel about where its matrices come from and go."""

    def operands(self, k: ir.Builder, matrix: ir.Expr) -> ProductOperands: ...


def multiply(
    name: str,
    product: Product,
    layout: ProductLayout,
    index: ir.Scalar,
    target: Target,
    values: Values,
    matrices: int,
) -> Launch:
    """Launches `matrices` products. `values` holds the layout's, and `m`, the rows of each."""
    bands = ceil_div(cast(int, values["m"]), layout.tiling.rows)
    kernel = _kernel(name, product, layout, index)
    groups = matrices * bands * cast(int, values["blocks"])
    return launch(kernel, {**values, "bands": bands}, groups)


def path(name: str, layout: ProductLayout, target: Target) -> str:
    arithmetic = layout.arithmetic
    tiling = layout.tiling
    tile = f"subgroup{arithmetic.sub_group}" if arithmetic.sub_group else "local"
    emulated = "-emulated" * (arithmetic.instruction.feature in target.emulated)
    return (
        f"{target.hardware}:{name}:{tile}:{arithmetic.instruction.name}{emulated}:"
        f"{tiling.rows}x{tiling.columns}"
    )


@kernel_writer
def _kernel(name: str, product: Product, layout: ProductLayout, index: ir.Scalar) -> ir.Kernel:
    k = ir.Builder(name, index)
    arithmetic = layout.arithmetic
    tiling = layout.tiling
    # Neighbouring work-groups share their rows, so those stay in the cache.
    extents = [Divisor.argument(k, "bands"), Divisor.argument(k, "blocks")]
    matrix, band, block = unravel(k, work_item(k, "group_id"), extents)
    walk = TileWalk(
        k, layout, product.operands(k, matrix), k.let("first", band * tiling.rows), block
    )
    item = work_item(k, "local_id")
    (sub_group_tile if arithmetic.sub_group else local_tile)(walk, item)

    libraries = [LIBRARY]
    if arithmetic.sub_group:
        libraries.append("gpu_subgroup.cl")
    sums = tiling.item_sums * arithmetic.sums.size // 4 * (1 + layout.long)  # in registers
    # With the usual sums, dpas's operands are too many. Only a card with dpas has a larger tile.
    is_full = arithmetic.instruction.is_collective and sums >= USUAL_SUMS
    is_large = arithmetic.sub_group > 0 and tiling.item_sums > USUAL_SUMS
    return k.finish(
        work_group=(tiling.items, 1, 1),
        sub_group=arithmetic.sub_group,
        doubles_registers=is_full or is_large,
        reserved_regs=sums + 48,  # the operands of a step, and those on their way
        libraries=tuple(libraries),
    )
