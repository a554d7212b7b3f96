"""Portable kernels for packed matrices. Neighbouring work-items read neighbouring words."""

from ..._problems.packing import PANEL
from ..._problems.quantized import QuantizedGemm, TakeColumns
from ...ir import _dsl as ir
from .._epilogue import Access, Fusion
from .._plan import Plan, Tensors
from .._quantized import ColumnTaker, PackedMatrix, product_values, with_merged_rows
from .._recipe import kernel_writer
from .._schedule import Schedule
from .._target import Target
from .index import LIBRARY, each_element, element_group, launch_each, unravel

_ZERO = ir.Const(0, ir.Type(ir.Scalar.F32))


def plan(problem: QuantizedGemm, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    views = with_merged_rows(problem, tensors)
    matrix, src = PackedMatrix.of(problem.packing, tensors), Access.general("src", views["src"])
    recipe = _product(matrix, src, Fusion.general(problem.epilogue, views), element_group(target))
    launch = launch_each(recipe, product_values(problem, views), views["dst"].size)
    return Plan(f"{target.hardware}:portable:quantized_matmul", (launch,))


@kernel_writer
def _product(matrix: PackedMatrix, src: Access, fusion: Fusion, items: int) -> ir.Kernel:
    """A work-item makes one result."""
    k = ir.Builder("quantized_matmul")
    packing = matrix.packing
    a, strides = src.bind(k)
    extents = [*k.arguments("extent", len(strides) - 1, low=1)[1:], k.argument("n", low=1)]
    with each_element(k) as element:
        *row, column = unravel(k, element, extents)
        panel, lane = k.let("panel", column // PANEL), k.let("lane", column % PANEL)
        total = k.mutable("total", _ZERO)
        with k.loop("block", k.argument("blocks")) as block:
            at = k.let("at", matrix.block_at(k, panel, block) + lane)
            zero = matrix.zero(k, at)
            end = k.let("end", ir.minimum((block + 1) * packing.block, k.argument("depth")))
            part = k.mutable("part", _ZERO)
            with k.loop("word", packing.block_words) as word:
                word_at = matrix.word_at(k, panel, block * packing.block_words + word) + lane
                for i, code in enumerate(matrix.codes(matrix.words(k, word_at))):
                    place = block * packing.block + word * packing.per_word + i
                    x = ir.load(a, ir.dot([*row, place], strides), mask=place < end)
                    k.assign(part, ir.fma(ir.cast(x, ir.Scalar.F32), code - zero, part))
            k.assign(total, ir.fma(part, matrix.scale(k, at), total))
        fusion.store(k, total, fusion.offsets(k, [*row, column]))
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))


def plan_columns(
    problem: TakeColumns, tensors: Tensors, target: Target, schedule: Schedule
) -> Plan:
    values = ColumnTaker.values(problem, tensors)
    recipe = _columns(ColumnTaker.of(problem, tensors), element_group(target))
    launch = launch_each(recipe, values, tensors["src"].size * values["blocks"])
    return Plan(f"{target.hardware}:portable:take_columns", (launch,))


@kernel_writer
def _columns(taker: ColumnTaker, items: int) -> ir.Kernel:
    k = ir.Builder("take_columns")
    with each_element(k) as element:
        taker.copy_block(k, *unravel(k, element, [k.argument("blocks", low=1)]))
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))
