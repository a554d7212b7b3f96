"""Plans products that would leave most of the microkernel's tile empty.

Rows, columns and batch are all just axes of the result here. The cheapest becomes the lanes. A
long sum is cut into its blocks, which form one more such axis, and a last launch adds them up.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.epilogue import Epilogue
from ...._problems.problem import Gemm
from ...._problems.tensor import Tensor, tensor_of
from ....ir import _dsl as ir
from ..._batches import merge_batch
from ..._epilogue import Access, Fusion, parameter_values
from ..._long_sums import BLOCK
from ..._plan import Launch, Place, Plan, Tensors, ceil_div, is_ragged, round_up, stride_values
from ..._schedule import Schedule
from ..._target import Target
from ..._types import SCALARS
from ..shared import jobs, rows
from ..shared.microkernel import Tile
from ..shared.pack import PACKED
from . import block_sums, gemm
from .block_sums import BLOCK_SUMS
from .gemm_blocks import CACHE_WAY, WAYS
from .thin_kernel import MAX_WAITING, RUN, ThinVariant, product_kernel

_FACTORS = ("src", "weights")
_THIN = 8  # rows or columns
_TINY = 16  # rows and columns
_LEAST_CYCLES = 2**16  # speeding up less work would not repay a build
# Nor would a modest batch of short products, as attention has at each short length of its input.
_MODEST_CYCLES = 2**19
_SHORT_CYCLES = 2**12
_TILE_SIDE = 4
_STRETCH = 4  # rows of a wide factor that stream from memory together
_TILES_AHEAD = 4
_POINTERS = 8  # the registers that a loop has for its rows' addresses
_JOB_TERMS = 2**16
_WIDE_COLUMNS = 2048  # a job takes so many of a wide factor, so that its rows stream well


class _Tiling(NamedTuple):
    """Which axes of the result a register tile spans, and its size."""

    row_axis: int
    lane_axis: int
    rows: int
    vectors: int
    lanes: int


def plan(problem: Gemm, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    """The general plan, with other launches where those are quicker. Both pack the same weights."""
    general = gemm.plan(problem, tensors, target, schedule)
    problem, tensors = merge_batch(problem, tensors)
    tile = gemm.tile_of(problem, tensors, target)
    thin = None
    if not general.prepare:
        thin = _thin_plan(problem, tensors, tile, target, "weights")
    elif problem.n <= _THIN and tile.depth == 1 and not any(tensors["weights"].strides[:-2]):
        # A single packed panel is an ordinary matrix with longer rows.
        *batch, _, _ = shape = tensors["weights"].shape
        panel = tensor_of(shape, (*(0 for _ in batch), tile.width, 1), problem.sum_type)
        thin = _thin_plan(problem, {**tensors, "weights": panel}, tile, target, PACKED)
    return replace(thin, prepare=general.prepare, packed=general.packed) if thin else general


def _thin_plan(
    problem: Gemm, tensors: Tensors, tile: Tile, target: Target, weights: str
) -> Plan | None:
    """None where the microkernel's `tile` is the better way. B lies in the array `weights`."""
    usual, usual_tensors = sizes.typical((problem, dict(tensors)))
    if not _is_thin(usual, usual_tensors, tile):
        return None
    budget = _microkernel_cycles(usual, usual_tensors, tile)
    are_short = usual.m <= _TINY and budget < math.prod(usual.batch) * _SHORT_CYCLES
    if budget < (_MODEST_CYCLES if are_short else _LEAST_CYCLES):
        return None
    factors = _factors(problem, tensors)
    results = {name: tensors[name].insert_axes(0) for name in ("dst", *problem.epilogue.operands)}
    memories = {"src": "src", "weights": weights}
    path = f"{target.path}:brgemm_thin"
    depth = gemm.block_length(problem.k)
    if problem.k <= depth:
        places = {name: Place(memory) for name, memory in memories.items()}
        views = _blocks(factors, 1, problem.k) | results
        run, cycles = _product(views, problem.epilogue, tile, target, places)
        return Plan(path, (run,)) if cycles < budget else None

    whole, rest = divmod(problem.k, depth)
    sums, plain = block_sums.layout(problem, tensors, whole + bool(rest))
    runs = []
    for first, count, length in ((0, whole, depth), (whole, 1, rest))[: 1 + bool(rest)]:
        places = {"dst": Place(BLOCK_SUMS, first * sums.strides[0] * sums.dtype.itemsize)}
        for name, factor in factors.items():
            skipped = first * depth * factor.strides[-1] * factor.dtype.itemsize
            places[name] = Place(memories[name], skipped)
        views = _blocks(factors, count, length) | {
            "dst": sums._replace(shape=(count, *sums.shape[1:]))
        }
        runs.append(_product(views, plain, tile, target, places))
    if sum(cycles for _, cycles in runs) >= budget:
        return None
    launches = (*(run for run, _ in runs), block_sums.add_up(problem, tensors, sums, tile, target))
    return Plan(path, launches, {BLOCK_SUMS: sums.span[1]})


def _is_thin(problem: Gemm, tensors: Tensors, tile: Tile) -> bool:
    is_quantised = "src_zero_point" in tensors or "weight_zero_point" in tensors
    if problem.terms is not None or is_quantised or tile.takes_float_pairs:
        return False
    short, long = sorted((problem.m, problem.n))
    return problem.k > 0 and (short <= _THIN or long <= _TINY)


def _microkernel_cycles(problem: Gemm, tensors: Tensors, tile: Tile) -> float:
    """A rough count for the general kernel, which packs B and pads the result to whole tiles."""
    vectors = tile.panels(problem.n) * tile.vectors
    height = max(problem.m, tile.rows)
    packing = 4 if tensors["weights"].strides[-1] == 1 else 8
    staging = 0 if tensors["src"].strides[-1] == 1 else height / 2
    step = (vectors * (height * 0.7 + packing) + staging) / tile.depth
    return math.prod(problem.batch) * (400 + problem.k * step + height * (20 + 4 * vectors))


def _factors(problem: Gemm, tensors: Tensors) -> dict[str, Tensor]:
    """A and B, both with the axes (*batch, m, n, k)."""
    rank = len(problem.batch)
    shape = (*problem.batch, problem.m, problem.n, problem.k)
    a = tensors["src"].insert_axes(rank + 1)
    b = tensors["weights"].permute(*range(rank), rank + 1, rank).insert_axes(rank)
    return {"src": a._replace(shape=shape), "weights": b._replace(shape=shape)}


def _blocks(factors: Tensors, count: int, length: int) -> dict[str, Tensor]:
    """The factors of `count` blocks of the inner axis, which get a new first axis."""
    return {
        name: Tensor((count, *shape[:-1], length), (length * strides[-1], *strides), dtype)
        for name, (shape, strides, dtype) in factors.items()
    }


def _tilings(views: Tensors, lanes: int, may_narrow: bool) -> Iterator[_Tiling]:
    shape = views["dst"].shape
    for row_axis, lane_axis in itertools.permutations(range(len(shape)), 2):
        extent = shape[lane_axis]
        narrow = next(n for n in (1, 4, 8, lanes) if n >= min(extent, lanes))
        steps = [views[name].strides[lane_axis] for name in _FACTORS]
        widths = [1]
        if extent > lanes and set(steps) <= {0, 1}:
            widths += [2, _TILE_SIDE]
        elif extent > lanes and all(_is_read_by_vectors(views[n], lane_axis) for n in _FACTORS):
            widths += [2]
        # More than a few sums pay only by sharing loads. AVX2 has half the registers for them.
        is_shared = not all(views[name].strides[row_axis] for name in _FACTORS)
        for height, vectors in itertools.product((1, 2, _TILE_SIDE), widths):
            if height * vectors <= (lanes if is_shared else _TILE_SIDE) or height == 1:
                yield _Tiling(row_axis, lane_axis, height, vectors, narrow if may_narrow else lanes)


def _is_read_by_vectors(factor: Tensor, lane_axis: int) -> bool:
    return factor.strides[lane_axis] in (0, 1) or factor.strides[-1] == 1


def _cycles(views: Tensors, tiling: _Tiling) -> float:
    """A rough count, from the instructions of one tile."""
    row_axis, lane_axis, height, vectors, lanes = tiling
    shape = list(views["dst"].shape)
    inner = views["src"].shape[-1]
    real_lanes = min(lanes, shape[lane_axis])
    reads = 0.0
    for name in _FACTORS:
        strides = views[name].strides
        copies = height if strides[row_axis] else 1
        if strides[lane_axis] == 0 or real_lanes == 1:
            reads += copies * inner / 2
        elif strides[lane_axis] == 1:
            reads += copies * inner * vectors
        elif strides[-1] == 1:
            reads += copies * vectors * _transposing_cycles(views[name], tiling, copies)
        else:
            reads += copies * inner * 2 * real_lanes
    arithmetic = inner * max(height * vectors / 2, 4 if inner > 16 else 1)
    is_dense = views["dst"].strides[lane_axis] == 1 or real_lanes == 1
    stores = min(height, shape[row_axis]) * vectors * 3 * (1 if is_dense else real_lanes)
    shape[row_axis] = ceil_div(shape[row_axis], height)
    shape[lane_axis] = ceil_div(shape[lane_axis], vectors * lanes)
    entering = 20 / shape[row_axis] / shape[lane_axis]
    return math.prod(shape) * (max(reads, arithmetic) + reads / 8 + stores + 20 + entering)


def _transposing_cycles(factor: Tensor, tiling: _Tiling, rows: int) -> float:
    """For all the terms of one vector, in a tile that reads so many `rows` of the factor."""
    inner, width = factor.shape[-1], tiling.vectors * tiling.lanes
    is_known = _is_known(factor, tiling.lane_axis)
    if is_known and inner <= RUN and factor.shape[tiling.lane_axis] >= width:
        return inner * inner
    each = 1 + tiling.lanes / 8
    steps = [factor.strides[tiling.lane_axis], factor.strides[tiling.row_axis] * (rows > 1)]
    if inner > BLOCK // 2 and inner in steps:  # several runs in one page come slowly from memory
        each *= 2
    if not is_known and rows * width > _POINTERS:
        each *= 1.5
    # A line is read in several runs. Between those, it must keep its place in the cache.
    alike = math.gcd(factor.strides[tiling.lane_axis] * factor.dtype.itemsize, CACHE_WAY)
    if rows * min(width, factor.shape[tiling.lane_axis]) * alike > WAYS * CACHE_WAY:
        each *= 3
    return (round_up(inner, RUN) + RUN) * each


def _product(
    views: Tensors, epilogue: Epilogue, tile: Tile, target: Target, places: dict[str, Place]
) -> tuple[Launch, float]:
    """The launch that sums one block for each result, and its cycles."""
    # Not every step and conversion is defined for narrow vectors.
    may_narrow = not epilogue.steps and SCALARS[epilogue.dst_type] is tile.scalar
    may_narrow &= not sizes.is_free(*views["dst"].shape)
    usual = sizes.typical(dict(views))
    tiling = min(_tilings(usual, tile.lanes, may_narrow), key=lambda each: _cycles(usual, each))
    cycles = _cycles(usual, tiling)
    tiled = (tiling.row_axis, tiling.lane_axis)
    shape = views["dst"].shape
    outer = [axis for axis, n in enumerate(shape) if axis not in tiled and n > 1]
    views = block_sums.arranged(views, [*outer, *tiled], block_sums.OUTER_AXES + 2)
    shape = views["dst"].shape
    width = tiling.vectors * tiling.lanes
    inner = views["src"].shape[-1]
    variant = ThinVariant(
        factors=tuple(_access(name, views[name], tiling) for name in _FACTORS),
        rows=tiling.rows,
        vectors=tiling.vectors,
        type=ir.Type(tile.scalar, tiling.lanes),
        fusion=Fusion.of(epilogue, views, len(shape) - 1).after_products(views, target),
        ragged=is_ragged(shape[-1], width),
        short=not sizes.surely(sizes.less(width - 1, shape[-1])),
        width=shape[-1] if tiling.lanes < tile.lanes else None,
        inner=inner if sizes.surely(sizes.less(inner, RUN + 1)) else None,
        short_sum=not sizes.surely(sizes.less(RUN - 1, inner)),
        unbroken=tuple(name for name in _FACTORS if _is_unbroken(views[name], -2)),
    )
    box = _box(views, tiling, target)
    values = stride_values(views) | parameter_values(epilogue)
    stretch = sizes.choose(sizes.less(2 * width, box[-1]), _STRETCH, inner)
    values |= {"inner": inner, "stretch": stretch}
    values |= {f"{name}_ahead": _ahead(views[name], tiling, stretch) for name in _FACTORS}
    return rows.launch(product_kernel(variant), values, shape, box, target, places), cycles


def _access(name: str, factor: Tensor, tiling: _Tiling) -> Access:
    """Compiles in whether the tile's rows share the factor, and how its lanes are read."""
    *outer, row_step, lane_step, term_step = factor.strides
    lane_step = lane_step if factor.shape[-2] > 1 else 0
    strides = (
        *(None for _ in outer),
        0 if row_step == 0 and tiling.rows > 1 else None,
        lane_step if lane_step in (0, 1) or _is_known(factor, -2) else None,
        1 if term_step == 1 and lane_step != 1 else None,
    )
    return Access(name, SCALARS[factor.dtype], strides)


def _is_unbroken(factor: Tensor, lane_axis: int) -> bool:
    """Whether each lane's terms follow the last lane's."""
    step, inner = factor.strides[lane_axis], factor.shape[-1]
    return factor.strides[-1] == 1 and sizes.are_same(step, inner) and step != 1


def _is_known(factor: Tensor, lane_axis: int) -> bool:
    """Whether the lanes' distance is compiled in: that of blocks, or of very short dense rows.

    Those take few values, and save a register for each lane.
    """
    inner = factor.shape[-1]
    if sizes.is_free(inner) or not _is_unbroken(factor, lane_axis):
        return False
    return inner <= RUN or (inner > BLOCK // 2 and inner % gemm.BLOCK_MULTIPLE == 0)


def _ahead(factor: Tensor, tiling: _Tiling, stretch: int) -> int:
    """How many elements ahead of its loads a factor with dense lanes is prefetched."""
    is_streamed = sizes.less(stretch, factor.shape[-1])
    far = tiling.lanes * tiling.vectors * _TILES_AHEAD
    return sizes.choose(is_streamed, stretch * factor.strides[-1], far)


def _continues_terms(factor: Tensor) -> bool:
    """Whether its lanes lie far apart, and another axis leads on to each one's next terms."""
    (*extents, _, inner), (*steps, lane_step, term_step) = sizes.typical(factor[:2])
    is_next = (extent > 1 and step == inner for extent, step in zip(extents, steps, strict=True))
    return term_step == 1 and lane_step > inner and any(is_next)


def _box(views: Tensors, tiling: _Tiling, target: Target) -> list[int]:
    """A job's results. It takes most along the axes that are closest together in the factors."""
    shape = views["dst"].shape
    box = [*(1 for _ in shape[:-2]), tiling.rows, tiling.vectors * tiling.lanes]
    wanted = _JOB_TERMS // sizes.maximum(views["src"].shape[-1], 8)
    if tiling.vectors > 1 and all(views[name].strides[-2] in (0, 1) for name in _FACTORS):
        wanted = sizes.maximum(wanted, _WIDE_COLUMNS * tiling.rows)
    budget = sizes.minimum(wanted, math.prod(shape) // (2 * target.compute_units))

    def distance(axis: int) -> int:
        return max(abs(sizes.typical(views[name].strides[axis])) for name in _FACTORS)

    last = len(shape) - 1
    axes = sorted(range(len(shape)), key=distance)
    is_cut = any(_continues_terms(views[name]) for name in _FACTORS)
    for axis in axes:
        if axis == last and is_cut:  # one tile follows its lanes through their blocks
            break
        others = math.prod(sizes.minimum(box[a], n) for a, n in enumerate(shape) if a != axis)
        most = budget // others
        if axis == last:
            most = sizes.minimum(most, MAX_WAITING // tiling.rows)
        box[axis] = jobs.even_part(shape[axis], most, box[axis])
    return box
