"""Plans attention: its tiles, blocks of keys and scratch. `attention_kernel.py` writes it."""

import math

from .... import _sizes as sizes
from ...._problems.attention import AttentionProblem
from ...._problems.types import BF16
from ..._attention import attention_values
from ..._epilogue import Fusion
from ..._plan import Plan, Tensors, ceil_div, round_up
from ..._schedule import Schedule
from ..._target import Target
from ..shared import jobs
from ..shared.microkernel import Tile
from ..shared.source import Source
from .attention_kernel import AttentionVariant, kernel

_MAX_KEYS = 256  # in a block
_BLOCK_ELEMENTS = 2**16  # of a block's keys and values, which so stay in the second-level cache
_KEPT_ELEMENTS = 2**20  # up to so many, a worker keeps all blocks staged for the following panels


def plan(problem: AttentionProblem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    tile = Tile.of(8 if target.vector_bytes >= 64 else 4, 2, problem.sum_type, target)
    value_tile = tile
    if tensors["src"].dtype == tensors["keys"].dtype == BF16:
        tile = tile.taking(BF16, target).on_matrix_unit(target, problem.depth)
    if tensors["values"].dtype == tensors["dst"].dtype == BF16:
        value_tile = value_tile.taking(BF16, target).on_matrix_unit(
            target, sizes.typical(problem.keys)
        )
    # A spare vector keeps rows of a power of two from crowding a few of the cache's sets.
    key_pitch = round_up(ceil_div(problem.depth, tile.depth), tile.lanes) + tile.lanes
    value_pitch = round_up(problem.width, tile.lanes) + tile.lanes
    most = min(_BLOCK_ELEMENTS // (key_pitch + value_pitch), _MAX_KEYS)
    block = jobs.even_part(problem.keys, most, tile.lanes)
    keeps_all = sizes.less(problem.keys * (key_pitch + value_pitch), _KEPT_ELEMENTS + 1)
    room = sizes.choose(keeps_all, round_up(max(problem.keys, 1), block), block)
    words = {
        "staged_queries": key_pitch * tile.width,
        "staged_keys": room * key_pitch,
        "staged_values": room * value_pitch,
        "staged_mask": block * tile.width,
        "scores": block * tile.width,
        "sums": value_pitch * tile.width,
    }
    panels = ceil_div(problem.queries, tile.width)
    values = attention_values(problem, tensors) | {f"{name}_size": n for name, n in words.items()}
    values |= {"key_pitch": key_pitch, "value_pitch": value_pitch, "block": block, "panels": panels}
    values["keeps_all"] = keeps_all
    last = len(problem.batch) + 1
    variant = AttentionVariant(
        tile,
        value_tile,
        Source.of("src", tensors, last),
        Source.of("keys", tensors, last),
        Source.of("values", tensors, last),
        Source.of("mask", tensors, last) if "mask" in tensors else None,
        problem.is_causal,
        problem.undefined_rows,
        Fusion.of(problem.epilogue, tensors, last).after_products(tensors, target),
    )
    run = jobs.launch(kernel(variant), values, math.prod(problem.batch) * panels, target)
    scratch = {name: run.groups[0] * size * tile.scalar.size for name, size in words.items()}
    return Plan(f"{target.path}:attention", (run,), scratch)
