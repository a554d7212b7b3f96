"""Plans a 3x3 layer of bytes by Winograd's method, in integers. Its sums are those of a direct one.

`exact_filters.py` says why they are exact. A job is a block of tiles and one panel of channels.
"""

import math
from collections.abc import Iterator

from .... import _sizes as sizes
from ...._problems.problem import Conv
from ...._problems.types import S8, S16, S32, U8
from ..._epilogue import parameter_values
from ..._instructions import Instruction
from ..._plan import Plan, Tensors, ceil_div, numbered, round_up, stride_values
from ..._schedule import Schedule
from ..._target import Target
from ..shared import cuts, jobs, planes
from ..shared.microkernel import Tile
from ..shared.pack import PACKED
from ..shared.patch import SLACK, staggered
from ..shared.source import Source
from .exact_filters import MAX_CHANNELS, RESULTS, TAPS
from .exact_kernel import CHANNELS, ExactVariant, kernel, packer

NAME = "exact_winograd"
MAX_BLOCK = 96
PARAMETERS = {"tile": RESULTS, "block": range(1, MAX_BLOCK + 1)}

_STAGGER = 64  # bytes between the points' planes, which would otherwise share their cache sets
# Costs are in the time of one vector multiply-add of VNNI.
_SOURCE_COST = 10  # for each point and vector of channels
_RESULT_COST = 6  # for each point and vector of columns
_FROM_CACHE = 0.25  # for each byte of weights that is read from the shared cache
_FROM_MEMORY = 0.8  # the same in a model, whose weights outgrow that cache
_MIN_GAIN = 1.15  # the model is rough, and the weights take up to eight times the memory


def applies(problem: Conv) -> bool:
    return (
        problem.may_transform_bytes
        and problem.sum_type == S32
        and not problem.transposed
        and problem.groups == 1
        and 0 < problem.in_channels <= MAX_CHANNELS
        and [(a.kernel, a.span, a.stride) for a in problem.axes] == [(TAPS, TAPS, 1)] * 2
    )


def schedules(problem: Conv, target: Target) -> list[Schedule]:
    """One for each size of tile. A block's transformed source takes half the core's cache."""
    if not applies(problem):
        return []
    tile = Tile.fitting(problem.out_channels, S32, target)
    found = []
    for results in RESULTS:
        fitting = target.cache_bytes // 2 // (_points(results) * problem.in_channels * S16.itemsize)
        block = min(max(fitting, 3 * tile.rows), 5 * tile.rows)
        found.append(Schedule.of(NAME, tile=results, block=block))
    return found


def schedule_if_faster(problem: Conv, target: Target) -> Schedule | None:
    """The best of `schedules`, if it clearly beats the direct sum. None beats AMX."""
    if not (options := schedules(problem, target)) or "amx" in target.features:
        return None
    best = min(options, key=lambda schedule: _cost(problem, target, schedule))
    return (
        best if _cost(problem, target, best) * _MIN_GAIN < _direct_cost(problem, target) else None
    )


def _step_cost(instruction: Instruction) -> float:
    """Without VNNI, a step takes two instructions on 16-bit pairs and three on bytes."""
    return 2.2 if instruction.needs_small_weights else 1 if instruction.feature else 1.5


def _direct_cost(problem: Conv, target: Target) -> float:
    tile = _tile(problem, target)
    bytes_first = target.special_instruction(U8, S8, problem.prefers_bytes)
    instruction = bytes_first or tile.instruction
    vectors = tile.panels(problem.out_channels) * tile.vectors
    steps = TAPS * ceil_div(TAPS * problem.in_channels, instruction.depth) * vectors
    pixels = problem.batch * math.prod(axis.dst for axis in problem.axes)
    reading = _byte_cost(target) * steps * tile.type.size
    return math.hypot(pixels * steps * _step_cost(instruction), reading)


def _cost(problem: Conv, target: Target, schedule: Schedule) -> float:
    tile = _tile(problem, target)
    tiles = math.prod(_tile_counts(problem, schedule.get("tile")))
    block = jobs.even_part(tiles, schedule.get("block"))
    rows = max(block, ceil_div(block, tile.rows) * (tile.rows - 1))
    vectors = tile.panels(problem.out_channels) * tile.vectors
    points = _points(schedule.get("tile"))
    steps = points * _words(problem) * vectors
    products = rows * steps * _step_cost(tile.instruction)
    transforms = _SOURCE_COST * ceil_div(problem.in_channels, CHANNELS) + _RESULT_COST * vectors
    size = steps * tile.type.size
    blocks = ceil_div(tiles, block)
    first = math.hypot(products, _byte_cost(target) * size)
    later = math.hypot(products, _FROM_CACHE * size * (size > target.cache_bytes))
    return first + (blocks - 1) * later + blocks * block * points * transforms


def _byte_cost(target: Target) -> float:
    """That of the first reading of the weights."""
    return _FROM_MEMORY if target.in_model else _FROM_CACHE


def plan(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    tile, results = _tile(problem, target), schedule.get("tile")
    variant = ExactVariant(
        results,
        tile,
        Source.of("src", tensors, 1)._replace(padding_mode=problem.padding_mode),
        planes.fusion_for(problem.epilogue, tensors, target),
        ragged_channels=problem.in_channels % CHANNELS != 0,
        ragged_panels=problem.out_channels % tile.width != 0,
    )
    ways = _cuts(problem, variant, schedule.get("block"), target.compute_units)
    cut = cuts.quickest(ways, target)
    values = stride_values(tensors) | _arguments(problem, variant, cut.choice)
    run = cut.launch(kernel(variant), values | parameter_values(problem.epilogue), target)
    types = {"patch": S16, "transformed": S16, "products": S32, "sums": S32}
    scratch = {
        name: run.groups[0] * values[f"{name}_size"] * dtype.itemsize
        for name, dtype in types.items()
    }
    panels = tile.panels(problem.out_channels)
    recipe = packer(results, tile._replace(rows=0), Source.of("weights", tensors, 1))
    packing = jobs.launch(recipe, values, panels, target)
    size = panels * _points(results) * _words(problem) * tile.width * S32.itemsize
    path = f"{target.path}:winograd_{results}x{results}_exact"
    return Plan(path, (run,), scratch, (packing,), {PACKED: size})


def _tile(problem: Conv, target: Target) -> Tile:
    return Tile.fitting(problem.out_channels, S32, target).taking(S16, target)


def _points(results: int) -> int:
    return (results + TAPS - 1) ** 2


def _words(problem: Conv) -> int:
    """The pairs of channels in one product. They are a multiple of any unrolling."""
    return round_up(problem.in_channels, CHANNELS // 2) // 2


def _tile_counts(problem: Conv, results: int) -> list[int]:
    return [problem.batch, *(ceil_div(axis.dst, results) for axis in problem.axes)]


def _cuts(
    problem: Conv, variant: ExactVariant, most: int, threads: int
) -> Iterator[cuts.JobCut[int]]:
    """Ways to cut the work, as the tiles in a block. The schedule's own is first."""
    tile, points = variant.tile, _points(variant.results)
    tiles = math.prod(_tile_counts(problem, variant.results))
    panels = tile.panels(problem.out_channels)

    def shared_out(limit: int) -> int:
        """If there are blocks enough, each thread gets as many, and none is transformed twice."""
        count = sizes.maximum(ceil_div(tiles, limit), 1)
        count = sizes.choose(sizes.less(count, threads), count, round_up(count, threads))
        return sizes.maximum(ceil_div(tiles, count), 1)

    for block in cuts.distinct(map(shared_out, cuts.smaller(most))):
        usual = sizes.typical(block)
        product = cuts.product_cycles(tile, usual, _words(problem))
        yield cuts.JobCut(
            block,
            jobs=ceil_div(tiles, block) * panels,
            cycles=points * (product + usual * tile.vectors * _RESULT_COST / 2),
            setup=points * usual * problem.in_channels / CHANNELS * _SOURCE_COST / 2,
            sharing=panels,
        )


def _arguments(problem: Conv, variant: ExactVariant, block: int) -> dict[str, int]:
    """Sizes and pitches are in elements. A worker's part of a buffer takes NAME_size."""
    tile, results = variant.tile, variant.results
    tiles = _tile_counts(problem, results)
    pixel = round_up(problem.in_channels, CHANNELS)
    longest_row = sizes.minimum(block, tiles[-1]) * results
    values = numbered("tiles", tiles) | {
        "all_tiles": math.prod(tiles),
        "block": block,
        "in_channels": problem.in_channels,
        "out_channels": problem.out_channels,
        "panels": tile.panels(problem.out_channels),
        "words": _words(problem),
        "rate": tile.prefetch_rate(ceil_div(block, tile.rows)),
        "pixel": pixel,
        "pitch": staggered(pixel),
        "patch_size": round_up(variant.side * (longest_row + TAPS - 1) * pixel, SLACK) + SLACK,
        "sums_pitch": round_up(longest_row, tile.lanes) * tile.width,
    }
    values["sums_size"] = results * values["sums_pitch"]
    for field in ("src", "dst", "before"):
        values |= numbered(f"axis_{field}", (getattr(axis, field) for axis in problem.axes))
    for name, row, dtype in (("transformed", values["pitch"], S16), ("products", tile.width, S32)):
        line = _STAGGER // dtype.itemsize
        plane = round_up((block + tile.rows) * row, 2 * line) + line
        values |= {f"{name}_plane": plane, f"{name}_size": _points(results) * plane}
    return values
