"""Plans products that would leave most of the microkernel's tile empty.

Rows, columns and batch are all just axes of the result here. The cheapest becomes the lanes. A
long sum is cut into its blocks, which form one more such axis, and a last launch adds them up.
"""

import math
from dataclasses import replace

from .... import _sizes as sizes
from ...._problems.epilogue import Epilogue
from ...._problems.problem import Gemm
from ...._problems.tensor import Tensor, tensor_of
from ....ir import _dsl as ir
from ..._batches import merge_batch
from ..._epilogue import Access, Fusion, parameter_values
from ..._plan import Launch, Place, Plan, Tensors, is_ragged, stride_values
from ..._schedule import Schedule
from ..._target import Target
from ..._types import SCALARS
from ..shared import jobs, rows
from ..shared.microkernel import Tile
from ..shared.pack import PACKED
from . import block_sums, gemm
from .block_sums import BLOCK_SUMS
from .thin_kernel import MAX_WAITING, RUN, ThinVariant, product_kernel
from .thin_tiling import FACTORS, Tiling, is_known, is_unbroken, quickest

_THIN = 8  # rows, columns or terms
_TINY = 16  # rows and columns
_LEAST_CYCLES = 2**16  # speeding up less work would not repay a build
# Nor would a modest batch of short products, as attention has at each short length of its input.
_MODEST_CYCLES = 2**19
_SHORT_CYCLES = 2**12
_FINISHING = 8  # the general kernel's cycles for a vector of results, beside its products
_STRETCH = 8  # rows of a wide factor that stream from memory together
_TILES_AHEAD = 4
_NARROW_AHEAD = 512  # elements of a factor that is one vector wide
_JOB_TERMS = 2**16
_WIDE_COLUMNS = 2048  # a job takes so many of a wide factor, so that its rows stream well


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
    return problem.k > 0 and (min(short, problem.k) <= _THIN or long <= _TINY)


def _microkernel_cycles(problem: Gemm, tensors: Tensors, tile: Tile) -> float:
    """A rough count for the general kernel, which packs B and pads the result to whole tiles."""
    vectors = tile.panels(problem.n) * tile.vectors
    height = max(problem.m, tile.rows)
    packing = 4 if tensors["weights"].strides[-1] == 1 else 8
    staging = 0 if tensors["src"].strides[-1] == 1 else height / 2
    step = (vectors * (height * 0.7 + packing) + staging) / tile.depth
    each = 400 + problem.k * step + height * (20 + _FINISHING * vectors)
    return math.prod(problem.batch) * each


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


def _product(
    views: Tensors, epilogue: Epilogue, tile: Tile, target: Target, places: dict[str, Place]
) -> tuple[Launch, float]:
    """The launch that sums one block for each result, and its cycles."""
    # Not every step and conversion is defined for narrow vectors.
    may_narrow = not epilogue.steps and SCALARS[epilogue.dst_type] is tile.scalar
    may_narrow &= not sizes.is_free(*views["dst"].shape)
    tiling, cycles = quickest(sizes.typical(dict(views)), tile.lanes, may_narrow)
    tiled = (tiling.row_axis, tiling.lane_axis)
    shape = views["dst"].shape
    outer = [axis for axis, n in enumerate(shape) if axis not in tiled and n > 1]
    views = block_sums.arranged(views, [*outer, *tiled], block_sums.OUTER_AXES + 2)
    shape = views["dst"].shape
    width = tiling.vectors * tiling.lanes
    inner = views["src"].shape[-1]
    variant = ThinVariant(
        factors=tuple(_access(name, views[name], tiling) for name in FACTORS),
        rows=tiling.rows,
        vectors=tiling.vectors,
        type=ir.Type(tile.scalar, tiling.lanes),
        fusion=Fusion.of(epilogue, views, len(shape) - 1).after_products(views, target),
        ragged=is_ragged(shape[-1], width),
        short=not sizes.surely(sizes.less(width - 1, shape[-1])),
        width=shape[-1] if tiling.lanes < tile.lanes else None,
        inner=inner if sizes.surely(sizes.less(inner, RUN + 1)) else None,
        short_sum=not sizes.surely(sizes.less(RUN - 1, inner)),
        unbroken=tuple(name for name in FACTORS if is_unbroken(views[name], -2)),
    )
    box = _box(views, tiling, target)
    values = stride_values(views) | parameter_values(epilogue)
    # With several tiles of rows it waits less for memory than for putting their sums aside.
    are_many = sizes.less(tiling.rows, shape[-2]) * (tiling.rows > 1)
    stretch = sizes.choose(sizes.less(2 * width, box[-1]), _STRETCH * (1 + are_many), inner)
    values |= {"inner": inner, "stretch": stretch}
    values |= {f"{name}_ahead": _ahead(views[name], tiling, stretch) for name in FACTORS}
    return rows.launch(product_kernel(variant), values, shape, box, target, places), cycles


def _access(name: str, factor: Tensor, tiling: Tiling) -> Access:
    """Compiles in whether the tile's rows share the factor, and how its lanes are read."""
    *outer, row_step, lane_step, term_step = factor.strides
    lane_step = lane_step if factor.shape[-2] > 1 else 0
    strides = (
        *(None for _ in outer),
        0 if row_step == 0 and tiling.rows > 1 else None,
        lane_step if lane_step in (0, 1) or is_known(factor, -2) else None,
        1 if term_step == 1 and lane_step != 1 else None,
    )
    return Access(name, SCALARS[factor.dtype], strides)


def _ahead(factor: Tensor, tiling: Tiling, stretch: int) -> int:
    """How many elements ahead of its loads a factor with dense lanes is prefetched."""
    if tiling.vectors == 1:
        return sizes.maximum(tiling.rows * factor.strides[-3], _NARROW_AHEAD)
    # The CPU follows a stretch's long rows by itself, and is only hindered by help.
    is_streamed = sizes.less(stretch, factor.shape[-1]) * (tiling.rows == 1)
    return sizes.choose(is_streamed, 0, tiling.lanes * tiling.vectors * _TILES_AHEAD)


def _continues_terms(factor: Tensor) -> bool:
    """Whether its lanes lie far apart, and another axis leads on to each one's next terms."""
    (*extents, _, inner), (*steps, lane_step, term_step) = sizes.typical(factor[:2])
    is_next = (extent > 1 and step == inner for extent, step in zip(extents, steps, strict=True))
    return term_step == 1 and lane_step > inner and any(is_next)


def _box(views: Tensors, tiling: Tiling, target: Target) -> list[int]:
    """A job's results. It takes most along the axes that are closest together in the factors."""
    shape = views["dst"].shape
    box = [*(1 for _ in shape[:-2]), tiling.rows, tiling.vectors * tiling.lanes]
    wanted = _JOB_TERMS // sizes.maximum(views["src"].shape[-1], 8)
    if tiling.vectors > 1 and all(views[name].strides[-2] in (0, 1) for name in FACTORS):
        wanted = sizes.maximum(wanted, _WIDE_COLUMNS * tiling.rows)
    budget = sizes.minimum(wanted, math.prod(shape) // (2 * target.compute_units))

    def distance(axis: int) -> int:
        return max(abs(sizes.typical(views[name].strides[axis])) for name in FACTORS)

    last = len(shape) - 1
    is_cut = any(_continues_terms(views[name]) for name in FACTORS)
    for axis in sorted(range(len(shape)), key=distance):
        if axis == last and is_cut:  # one tile follows its lanes through their blocks
            break
        others = math.prod(sizes.minimum(box[a], n) for a, n in enumerate(shape) if a != axis)
        most = budget // others
        if axis == last:
            most = sizes.minimum(most, MAX_WAITING // tiling.rows)
        box[axis] = jobs.even_part(shape[axis], most, box[axis])
    return box
