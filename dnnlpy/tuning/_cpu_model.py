"""The CPU's cost model: a schedule from the shape, the caches and the vector width alone.

Costs are in the time of one vector multiply-add. They leave out the number of cores, so that the
choice of algorithm, and with it every bit of a result, is the same at every thread count.
"""

import itertools
import math
from collections.abc import Iterator

from .._problems.problem import WINOGRAD_NEEDS, Conv
from .._problems.types import BF16, S8, S32, U8
from ..codegen._bilinear import MAX_POINTS, TILE_NAMES, Form, forms_of, is_stable, minimal_filter
from ..codegen._cpu.convolution import depthwise, direct, matrix_costs
from ..codegen._cpu.convolution.matrix_layout import Runs
from ..codegen._cpu.shared.jobs import even_part
from ..codegen._cpu.shared.microkernel import Tile
from ..codegen._cpu.winograd import exact
from ..codegen._cpu.winograd import planning as winograd
from ..codegen._long_sums import LONGEST_PLAIN_PRODUCT
from ..codegen._plan import ceil_div
from ..codegen._schedule import Schedule
from ..codegen._target import Target

_MIN_AUTO_CHANNELS = 32
_STREAM = 0.25  # for each byte of weights from the shared cache
_FROM_MEMORY = 0.6  # the same for their first reading in a model, whose weights outgrow that cache
# The price of each byte that a model keeps in memory, by the bytes of a vector. Either keeps a
# network of many channels to about 1.35 times its weights, for 2% of its time.
_HOLD = {32: 0.8, 64: 0.2}
_SHORT_SUMS = 1.15  # Winograd's products have short sums and few rows, and so run slower
_PER_CYCLE = 2  # vector multiply-adds
_MIN_MATRIX_BLOCK = 224  # with fewer pixels, AMX waits for weights that are not cached
_PACK = 0.3  # for each byte of weights that a single call packs
_FUSED_BLOCK = 32  # tiles that share each transform of the weights, where the kernel does that
# Measured on random data, the error is 2.5e-8 of the largest result for each unit of error growth
# times the root of the channels. This bound keeps it at a fifth of the promised 1e-4.
_MAX_ERROR = 800
# With scaled products, the root mean square of the error is 1.4e-5 of the result's for each unit.
# This bound keeps it near 0.3%, so that few tiles fail the kernel's own test and are summed again.
_MAX_SCALED_ERROR = 240
_SCALED_TRANSFORMS = 4.0  # times `TRANSFORM_COST`, as measured with their scaling and checks
_SCALED_SUMS = 1.3  # in place of `_SHORT_SUMS`, since the sums have half as many steps


def default(problem: Conv, target: Target, reused: bool) -> Schedule:
    """A single call's tiles follow from its weights alone, so that new sizes build nothing."""
    if reused and (on_bytes := exact.schedule_if_faster(problem, target)):
        return on_bytes
    options = list(_winograd(problem, target, reused))
    if problem.algorithm != "winograd":
        options.append(_in_parts(problem, target) or _direct(problem, target, reused))
    if not options:
        raise ValueError(WINOGRAD_NEEDS)
    return min(options, key=lambda schedule: _cost(problem, target, schedule, reused))


def candidates(problem: Conv, target: Target) -> list[Schedule]:
    if problem.depthwise:
        shapes = itertools.product((56, 14, 224), (2, 4, 1))
        others = (Schedule.of("depthwise", block=block, vectors=count) for block, count in shapes)
        return list(dict.fromkeys([depthwise.usual_schedule(problem, target), *others]))
    bases = [*_winograd(problem, target, True), _direct(problem, target, True)]
    if tile := matrix_costs.tile_in_parts(problem, target):
        bases.append(Schedule.of("parts", block=_matrix_block(problem, target, tile)))
    bases = sorted(bases, key=lambda schedule: _cost(problem, target, schedule, True))[:4]
    wide = target.vector_bytes >= 64
    tiles = ((6, 4), (7, 4), (8, 3), (12, 2)) if wide else ((6, 2), (4, 3), (5, 2))
    found = list(bases)
    for base in bases:
        most = winograd.MAX_BLOCK if base.algorithm == "winograd" else direct.MAX_BLOCK
        blocks = (round(base.get("block") * factor) for factor in (2, 0.5, 4, 0.25))
        found += [base.but(block=min(max(block, 1), most)) for block in blocks]
        if not _matrix_tile(problem, target, base):
            found += [base.but(rows=rows, vectors=vectors) for rows, vectors in tiles]
    found += exact.schedules(problem, target)
    return [schedule for schedule in dict.fromkeys(found) if applies(problem, target, schedule)]


def applies(problem: Conv, target: Target, schedule: Schedule) -> bool:
    if schedule.algorithm == "parts":
        return matrix_costs.tile_in_parts(problem, target) is not None
    if schedule.algorithm == exact.NAME:
        return exact.applies(problem)
    if schedule.algorithm != "winograd":
        return problem.algorithm != "winograd" and problem.depthwise == (
            schedule.algorithm == "depthwise"
        )
    forms = forms_of(problem, schedule)
    return _allows_winograd(problem) and _is_accurate(problem, target, forms)


def _allows_winograd(problem: Conv) -> bool:
    fewest = {"direct": math.inf, "winograd": 1}.get(problem.algorithm, _MIN_AUTO_CHANNELS)
    # Winograd does not sum in blocks, so a long sum is left to the direct kernel.
    most = math.inf if problem.algorithm == "winograd" else LONGEST_PLAIN_PRODUCT
    return (
        problem.in_channels <= most
        and min(problem.in_channels, problem.out_channels) >= fewest
        and (problem.admits_winograd or problem.admits_wide_winograd)
    )


def _is_accurate(problem: Conv, target: Target, forms: tuple[Form, ...]) -> bool:
    takes_sections = len(forms) == 1 and forms[0].stride == 1 and forms[0].results < MAX_POINTS
    if not (takes_sections or all(is_stable(*form) for form in forms)):
        return False
    growth = math.prod(minimal_filter(*form).error_growth for form in forms)
    most = _MAX_SCALED_ERROR if winograd.pairs_for(problem, target) else _MAX_ERROR
    return growth * math.sqrt(problem.in_channels) <= most


def _direct(problem: Conv, target: Target, reused: bool) -> Schedule:
    if problem.depthwise:
        return depthwise.usual_schedule(problem, target)
    tile = Tile.fitting(problem.out_channels, problem.sum_type, target)
    if _in_pairs(problem, target):
        tile = tile.taking(BF16, target)
    taps = math.prod(axis.kernel for axis in problem.axes)
    panel = taps * problem.in_channels * tile.width * tile.staged.size
    if tile.vectors > 2 and panel > target.cache_bytes // 2:  # each tile reads all of it
        tile = tile._replace(rows=8 if target.vector_bytes >= 64 else 6, vectors=2)
    elif tile.vectors == 3:  # with more rows, the compiler spills the sums
        tile = tile._replace(rows=min(tile.rows, 6))
    pixel = problem.groups * problem.in_channels * tile.staged.size * min(taps, 3)
    # With few channels in the source or the result, staging the halo is dear.
    is_narrow = pixel <= 64 or (problem.out_channels <= 32 and taps > 1)
    most = direct.MAX_BLOCK if is_narrow else 112
    block = min(max(target.cache_bytes // 2 // max(pixel, 1), 56), most)
    schedule = Schedule.of("direct", rows=tile.rows, vectors=tile.vectors, block=block)
    if matrix_tile := _matrix_tile(problem, target, schedule):
        return schedule.but(block=_matrix_block(problem, target, matrix_tile))
    return schedule


def _in_parts(problem: Conv, target: Target) -> Schedule | None:
    """`choose` leaves the target that feature only if the operands are float32."""
    tile = matrix_costs.faster_tile_in_parts(problem, target)
    return Schedule.of("parts", block=_matrix_block(problem, target, tile)) if tile else None


def _matrix_tile(problem: Conv, target: Target, schedule: Schedule) -> Tile | None:
    """The tile of AMX, if this schedule runs on it."""
    if schedule.algorithm == "parts":
        return matrix_costs.tile_in_parts(problem, target)
    if schedule.algorithm != "direct" or "amx" not in target.features:
        return None
    is_bytes = problem.sum_type == S32
    instruction = target.special_instruction(*((U8, S8) if is_bytes else (BF16, BF16)))
    tile = direct.tile_of(problem, target, schedule)
    if instruction is None or instruction.sums is not tile.scalar:
        return None
    tile = tile._replace(instruction=instruction).on_matrix_unit(target)
    takes_operands = tile.matrix and (is_bytes or direct.takes_pairs(problem))
    return tile if takes_operands and Runs.of(problem, tile) else None


def _matrix_block(problem: Conv, target: Target, tile: Tile) -> int:
    """The patch takes a quarter of the second-level cache, and two panels lie beside it."""
    pixel = problem.groups * problem.in_channels * tile.staged.size * tile.stored_parts
    if not problem.transposed:
        pixel *= math.prod(min(axis.stride, axis.kernel) for axis in problem.axes)
    return min(max(target.cache_bytes // 4 // pixel, _MIN_MATRIX_BLOCK), direct.MAX_BLOCK)


def _in_pairs(problem: Conv, target: Target) -> bool:
    """`choose` leaves the target this feature only if the operands are bfloat16."""
    return "bf16" in target.features and direct.takes_pairs(problem)


def _winograd(problem: Conv, target: Target, reused: bool) -> Iterator[Schedule]:
    # A single call mostly has plain arrays, whose dilated tiles are slow to gather.
    if not _allows_winograd(problem) or not (reused or problem.admits_winograd):
        return
    tile = Tile.fitting(problem.out_channels, problem.sum_type, target)
    sizes = [
        (1,) if a.kernel <= a.stride else (4, 2, 3, 5, 6) if reused else (4, 2)
        for a in problem.axes
    ]
    # A block's transforms should stay in the cache. In 3D they are large, and with few channels
    # the weights are so small that a larger block saves nothing.
    most_tiles = tile.rows * (3 if len(problem.axes) == 3 or problem.in_channels <= 32 else 5)
    for results in itertools.product(*sizes):
        pairs = zip(results, problem.axes, strict=True)
        forms = tuple(Form(size, axis.kernel, axis.stride) for size, axis in pairs)
        if not _is_accurate(problem, target, forms):
            continue
        tiles = math.prod(winograd.tile_counts(problem, forms))
        block = even_part(tiles, most_tiles) if reused else 4 * tile.rows
        rows = max(even_part(block, tile.rows), 2)
        names = dict(zip(TILE_NAMES, (1, 1, *results)[-3:], strict=True))
        schedule = Schedule.of("winograd", rows=rows, vectors=tile.vectors, block=block, **names)
        yield schedule
        if not reused:
            points = math.prod(len(minimal_filter(*form).weights) for form in forms)
            size = points * problem.in_channels * problem.out_channels * 4
            if size > 2 * target.cache_bytes and not winograd.pairs_for(problem, target):
                yield schedule.but(fused=1, block=_FUSED_BLOCK)
            return


def _cost(problem: Conv, target: Target, schedule: Schedule, reused: bool) -> float:
    if problem.depthwise:
        return 0
    if tile := _matrix_tile(problem, target, schedule):
        weights = (
            problem.in_channels * problem.out_channels * math.prod(a.kernel for a in problem.axes)
        )
        packing = 0 if reused else _PACK * weights * tile.staged.size * tile.stored_parts
        return _PER_CYCLE * matrix_costs.cycles(problem, tile) + packing
    tile = Tile.of(schedule.get("rows"), schedule.get("vectors"), problem.sum_type, target)
    columns = tile.panels(problem.out_channels) * tile.width
    channels = problem.in_channels
    if schedule.algorithm == "direct":
        units = problem.batch * math.prod(axis.dst for axis in problem.axes)
        points = stored = math.prod(axis.kernel for axis in problem.axes)
        moved = 0.0
        slowdown = 1.0
        depth = 2 if _in_pairs(problem, target) else 1
    else:
        forms = forms_of(problem, schedule)
        filters = [minimal_filter(*form) for form in forms]
        units = math.prod(winograd.tile_counts(problem, forms))
        points = math.prod(f.products for f in filters)
        stored = math.prod(len(f.weights) for f in filters)
        depth = 2 if winograd.pairs_for(problem, target) else 1
        slowdown = _SCALED_SUMS if depth > 1 else _SHORT_SUMS
        moved = winograd.TRANSFORM_COST * points * len(forms) * (channels + columns) / tile.lanes
        moved *= _SCALED_TRANSFORMS if depth > 1 else 1
    block = even_part(units, schedule.get("block"))
    rows = max(block, ceil_div(block, tile.rows) * (tile.rows - 1))
    size = stored * channels * columns * 4 // depth
    multiply = slowdown * rows * points * channels * columns / tile.lanes / depth
    blocks = ceil_div(units, block)
    # Weights that fit the cache are still read once, if the other groups' push them out.
    is_pushed_out = reused and problem.groups * size > target.cache_bytes
    streaming_blocks = blocks if size > target.cache_bytes else int(is_pushed_out)
    if winograd.is_fused(schedule):
        multiply *= 1 + winograd.FUSED_ROWS / rows
        return blocks * (multiply + block * moved) + _PACK * channels * columns * 4
    waiting = streaming_blocks * (math.hypot(multiply, _STREAM * size) - multiply)
    if reused and streaming_blocks and target.in_model:
        waiting += math.hypot(multiply, _FROM_MEMORY * size) - math.hypot(multiply, _STREAM * size)
        waiting += _HOLD[target.vector_bytes] * size
    # Scaled weights are first packed as floats, and those are then read twice.
    packing = _PACK * size * (4 if depth > 1 and schedule.algorithm == "winograd" else 1)
    return blocks * (multiply + block * moved) + waiting + (0 if reused else packing)
