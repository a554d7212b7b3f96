"""Plans the product with a packed matrix, and the copying of its columns."""

import math

from .... import _sizes as sizes
from ...._problems.packing import PANEL
from ...._problems.quantized import QuantizedGemm, TakeColumns
from ...._problems.types import S8, U8
from ....ir import _dsl as ir
from ..._epilogue import Access, Fusion
from ..._plan import Plan, Tensors, ceil_div, is_ragged, round_up
from ..._quantized import ColumnTaker, PackedMatrix, product_values, with_merged_rows
from ..._recipe import kernel_writer
from ..._schedule import Schedule
from ..._target import Target
from ..shared import jobs
from .arithmetic import Arithmetic, InBytePairs, InBytes, InFloats
from .kernel import Variant, product_kernel

_WORD_BYTES = 4
_LINE_WORDS = 16
_LEAST_BAND = 24  # fewer rows do not repay a core's own pass over all the weights
_JOB_PRODUCTS = 2**14  # a job has at least so many
_TAKEN_ELEMENTS = 2**12  # in a job


def plan(problem: QuantizedGemm, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    views, packing = with_merged_rows(problem, tensors), problem.packing
    arithmetic = _arithmetic(problem, tensors, target)
    m, last = math.prod(problem.rows), len(views["dst"].shape) - 1
    variant = Variant(
        arithmetic,
        Access.of("src", views["src"], last),
        Fusion.of(problem.epilogue, views, last),
        rows=1 if sizes.are_same(m, 1) else arithmetic.tile_rows,
        ragged_k=is_ragged(problem.k, packing.block) or packing.block != packing.padded_block,
        ragged_n=is_ragged(problem.n, PANEL),
    )
    groups = packing.blocks(problem.k) * packing.padded_block // packing.group
    row_words = groups * arithmetic.staged_words
    band_rows = _band_rows(m, row_words, variant.rows, target)
    run_columns = PANEL * sizes.maximum(_JOB_PRODUCTS // (band_rows * PANEL * max(problem.k, 1)), 1)
    runs = ceil_div(problem.n, run_columns)
    unpacked_size = groups * variant.unpacked_words * (variant.rows > 1)
    scratch_size = round_up(unpacked_size + band_rows * row_words + 1, _LINE_WORDS)
    values = product_values(problem, views) | {
        "m": m, "band_rows": band_rows, "runs": runs, "run_columns": run_columns,
        "all_groups": ceil_div(problem.n, PANEL) * groups, "unpacked_size": unpacked_size,
        "scratch_size": scratch_size,
    }  # fmt: skip
    launch = jobs.launch(product_kernel(variant), values, ceil_div(m, band_rows) * runs, target)
    scratch = {"scratch": launch.groups[0] * scratch_size * _WORD_BYTES}
    kind = "quantized_matmul" + "_bytes" * isinstance(arithmetic, InBytes)
    return Plan(f"{target.path}:{kind}", (launch,), scratch)


def _arithmetic(problem: QuantizedGemm, tensors: Tensors, target: Target) -> Arithmetic:
    matrix, lanes = PackedMatrix.of(problem.packing, tensors), target.vector_bytes // _WORD_BYTES
    instruction = target.special_instruction(U8, S8, small_weights=True)
    if not (problem.may_round and instruction):
        return InFloats(matrix, lanes)
    return (InBytePairs if instruction.needs_small_weights else InBytes)(matrix, lanes, instruction)


def _band_rows(m: int, row_words: int, tile_rows: int, target: Target) -> int:
    """A staged band stays in its core's cache. Each core gets its own, if there are enough rows."""
    fitting = target.cache_bytes // 2 // max(row_words * _WORD_BYTES, 1)
    bands = ceil_div(m, max(fitting, _LEAST_BAND))
    cores = target.compute_units
    bands = sizes.choose(sizes.less(m, _LEAST_BAND * cores), bands, round_up(bands, cores))
    return round_up(ceil_div(m, bands), tile_rows)


def plan_columns(
    problem: TakeColumns, tensors: Tensors, target: Target, schedule: Schedule
) -> Plan:
    values = ColumnTaker.values(problem, tensors)
    values["count"] = count = tensors["src"].size * values["blocks"]
    values["per_job"] = per_job = ceil_div(_TAKEN_ELEMENTS, problem.packing.block)
    recipe = _columns_kernel(ColumnTaker.of(problem, tensors))
    launch = jobs.launch(recipe, values, ceil_div(count, per_job), target)
    return Plan(f"{target.path}:take_columns", (launch,))


@kernel_writer
def _columns_kernel(taker: ColumnTaker) -> ir.Kernel:
    k = ir.Builder("take_columns")
    with jobs.each_job(k, jobs.worker(k)) as job:
        first = k.let("first", job * k.argument("per_job"))
        end = ir.minimum(first + k.argument("per_job"), k.argument("count"))
        with k.loop("i", end, start=first) as i:
            taker.copy_block(k, *jobs.unflatten(k, i, [0, k.argument("blocks", low=1)]))
    return jobs.finish(k, 8)
