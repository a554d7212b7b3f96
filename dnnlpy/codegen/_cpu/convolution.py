"""Gives a convolution to the generator that its schedule names."""

from ..._problems.problem import Conv
from .._plan import Plan, Tensors
from .._schedule import Schedule, Space
from .._target import Target
from . import depthwise, direct, planar, winograd

_TILE = {"rows": range(2, 13), "vectors": range(1, 5)}
SPACE: Space = {
    "direct": {**_TILE, "block": range(1, direct.MAX_BLOCK + 1)},
    "depthwise": {"vectors": range(1, 5), "block": range(1, 2**16)},
    "winograd": {
        **_TILE,
        "block": range(1, winograd.MAX_BLOCK + 1),
        **dict.fromkeys(winograd.TILE_NAMES, range(1, 7)),
    },
}
_CONVOLUTIONS = {"direct": direct.plan, "depthwise": depthwise.plan, "winograd": winograd.plan}


def plan(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    made = _CONVOLUTIONS[schedule.algorithm](problem, tensors, target, schedule)
    if schedule.algorithm != "winograd" and planar.applies(problem, tensors):
        return planar.plan(problem, tensors, target, schedule, made)
    return made
