"""Plans a recurrence: which sequences a team of jobs takes, and how many jobs share their units."""

from .... import _sizes as sizes
from ...._problems.recurrence import RecurrenceProblem
from ..._plan import Plan, Tensors, ceil_div, is_ragged, round_up
from ..._recurrence import STATE, CellVariant, arguments, state_elements
from ..._schedule import Schedule
from ..._target import Target
from ..shared import jobs
from ..shared.microkernel import Tile
from ..shared.pack import pack
from .kernel import SUMS, kernel
from .rounds import MAX_ROUNDS

_MAX_ROWS = 24  # of a team, so that its states stay cached beside the weights
_MIN_PART_BYTES = 2**17  # of weights; a smaller part does not repay meeting the others at each step
_MAX_PARTS = 8  # each job reads every other's part of the state at each step


def plan(problem: RecurrenceProblem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    tile = Tile.of(6, 2, problem.sum_type, target)
    packing = pack({"weights": tensors["weights"].permute(0, 2, 1)}, tile, False, 0, target)
    blocks = tile.panels(problem.hidden)
    rows, parts = _cut(problem, tile, target)
    bands = ceil_div(problem.batch, rows)
    values = arguments(problem, tensors, tile.width)
    values |= {"rows": rows, "bands": bands, "parts": parts, "blocks": blocks}
    part_blocks = ceil_div(blocks, parts)
    sums_pitch = (part_blocks * problem.cell.gates + 1) * tile.width
    values |= {"part_blocks": part_blocks, "sums_pitch": sums_pitch, "sums_size": rows * sums_pitch}
    recipe = kernel(CellVariant.of(problem, tensors), tile, is_ragged(problem.hidden, tile.width))
    run = jobs.launch(recipe, values, problem.directions * bands * parts, target)
    words = {STATE: state_elements(problem, tile.width), SUMS: run.groups[0] * rows * sums_pitch}
    scratch = {name: count * tile.scalar.size for name, count in words.items()}
    return packing.before(Plan(f"{target.path}:{problem.cell.kind}", (run,), scratch))


def _cut(problem: RecurrenceProblem, tile: Tile, target: Target) -> tuple[int, int]:
    """A team's rows of the batch, and its number of jobs. Neither changes a bit of the result.

    Directions and rows go to cores first, since those never wait for each other. But fewer rows
    than a tile's wait for their weights, and then it is quicker to share those out.
    """
    cores = jobs.workers_for(target.compute_units, target)
    weight_bytes = problem.cell.gates * problem.hidden * problem.hidden * tile.scalar.size
    most_parts = sizes.minimum(weight_bytes // _MIN_PART_BYTES, _MAX_PARTS)
    most_parts = sizes.minimum(most_parts, tile.panels(problem.hidden))
    most_parts *= sizes.less(2 * problem.steps, MAX_ROUNDS)
    least_rows = sizes.choose(sizes.less(1, most_parts), tile.rows, 1)
    bands = round_up(ceil_div(problem.batch, _MAX_ROWS), ceil_div(cores, problem.directions))
    bands = sizes.maximum(sizes.minimum(bands, problem.batch // least_rows), 1)
    rows = ceil_div(problem.batch, bands)
    teams = problem.directions * ceil_div(problem.batch, rows)
    return rows, sizes.maximum(sizes.minimum(cores // teams, most_parts), 1)
