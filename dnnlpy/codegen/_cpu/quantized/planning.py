"""Plans the product with a packed matrix, and the copying of its columns."""

import math
from dataclasses import replace
from typing import Any

from .... import _sizes as sizes
from ...._problems.packing import PANEL
from ...._problems.quantized import NORM_SCALE, SECOND, QuantizedGemm, TakeColumns
from ...._problems.types import S8, U8
from ....ir import _dsl as ir
from ..._epilogue import Access, Fusion
from ..._instructions import matrix_form
from ..._plan import Launch, Plan, Tensors, ceil_div, is_ragged, round_up, stride_values
from ..._quantized import ColumnTaker, PackedMatrix, product_values, with_merged_rows
from ..._recipe import kernel_writer
from ..._schedule import Schedule
from ..._target import Target
from ..matrix.registers import SIDE
from ..shared import jobs
from .arithmetic import Arithmetic, InBytePairs, InBytes, InFloats
from .operands import Variant
from .row_kernel import MAX_ROWS, STREAMS, row_kernel
from .tile_kernel import Tiling, tile_kernel

_WORD_BYTES = 4
_LINE_WORDS = 16
_LEAST_BAND = 24  # fewer rows do not repay a core's own pass over all the weights
_JOB_PRODUCTS = 2**16  # a job has at least so many
_TAKEN_ELEMENTS = 2**12  # in a job


def plan(problem: QuantizedGemm, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    views, packing = with_merged_rows(problem, tensors), problem.packing
    variant = _variant(problem, tensors, views, target)
    blocks = packing.blocks(problem.k)
    values = product_values(problem, views) | {
        "groups": blocks * packing.padded_block // packing.group,
        "panels": ceil_div(problem.n, PANEL),
        "eps": problem.norm_eps or 0.0,
        f"{SECOND}_blocks": blocks,
    }
    if NORM_SCALE in tensors:
        values |= stride_values({NORM_SCALE: tensors[NORM_SCALE]})
    m = math.prod(problem.rows)
    is_few = sizes.surely(sizes.less(m, MAX_ROWS + 1))
    launch, words = (_few_rows if is_few else _tiles)(problem, variant, values, target)
    scratch = {name: launch.groups[0] * size * _WORD_BYTES for name, size in words.items()}
    kind = "quantized_matmul" + "_bytes" * isinstance(variant.arithmetic, InBytes)
    return Plan(f"{target.path}:{kind}", (launch,), scratch)


def _few_rows(
    problem: QuantizedGemm, variant: Variant, values: dict[str, Any], target: Target
) -> tuple[Launch, dict[str, int]]:
    """The launch, and the words of each scratch buffer for one worker."""
    wanted = min(values["panels"], problem.multiply_adds // _JOB_PRODUCTS)
    workers = jobs.workers_for(wanted, target)
    turns = ceil_div(ceil_div(values["panels"], workers), STREAMS // (2 if problem.paired else 1))
    m = math.prod(problem.rows)
    staged = round_up(m * values["groups"] * variant.arithmetic.staged_words, _LINE_WORDS)
    recipe = row_kernel(variant, problem.paired, sizes.are_same(m, 1))
    values = values | {"m": m, "turns": turns, "staged_size": staged}
    launch = jobs.launch(recipe, values, workers * turns, replace(target, compute_units=workers))
    return launch, {"staged": staged}


def _tiles(
    problem: QuantizedGemm, variant: Variant, values: dict[str, Any], target: Target
) -> tuple[Launch, dict[str, int]]:
    """As `_few_rows`."""
    m, arithmetic = math.prod(problem.rows), variant.arithmetic
    matrix = None
    if isinstance(arithmetic, InBytes) and arithmetic.lanes == SIDE:
        rows_by_codes = replace(arithmetic.instruction, src=ir.Scalar.S8, weights=ir.Scalar.U8)
        matrix = matrix_form(rows_by_codes, target.features)
    tiling = Tiling.of(arithmetic, matrix if matrix and m > SIDE else None)
    row_words = values["groups"] * arithmetic.staged_words
    band_rows = _band_rows(m, row_words, tiling.rows, target)
    run_columns = PANEL * sizes.maximum(_JOB_PRODUCTS // (band_rows * PANEL * max(problem.k, 1)), 1)
    runs = ceil_div(problem.n, run_columns)
    staged = round_up(band_rows * row_words, _LINE_WORDS)
    cut = {"m": m, "band_rows": band_rows, "runs": runs, "run_columns": run_columns}
    values = values | cut | {"staged_size": staged}
    count = ceil_div(m, band_rows) * runs
    launch = jobs.launch(tile_kernel(variant, tiling), values, count, target)
    return launch, {"staged": staged, "unpacked": values["groups"] * tiling.unpacked_words}


def _variant(problem: QuantizedGemm, tensors: Tensors, views: Tensors, target: Target) -> Variant:
    packing, last = problem.packing, len(views["dst"].shape) - 1
    computed = {problem.paired: views["dst"]} if problem.paired else {}
    fusion = Fusion.of(problem.epilogue, {**views, **computed}, last)
    return Variant(
        _arithmetic(problem, tensors, target),
        Access.of("src", views["src"], last),
        fusion._replace(tensors=tuple(each for each in fusion.tensors if each.name in views)),
        ragged_k=is_ragged(problem.k, packing.block) or packing.block != packing.padded_block,
        ragged_n=is_ragged(problem.n, PANEL),
        normalises=problem.norm_eps is not None,
        norm_scale=Access.of(NORM_SCALE, tensors[NORM_SCALE], 0) if NORM_SCALE in tensors else None,
    )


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
