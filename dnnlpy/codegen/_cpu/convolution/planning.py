"""Gives a convolution to the generator that its schedule names."""

from dataclasses import replace

from ...._problems.problem import Conv
from ..._bilinear import TILE_NAMES
from ..._plan import Launch, Place, Plan, Tensors
from ..._schedule import Schedule, Space
from ..._target import Target
from ..winograd import exact
from ..winograd import planning as winograd
from . import depthwise, direct, grouped, phases, plain_costs, plain_depthwise, planar

_TILE = {"rows": range(2, 13), "vectors": range(1, 5)}
SPACE: Space = {
    "direct": {**_TILE, "block": range(1, direct.MAX_BLOCK + 1)},
    "parts": {"block": range(1, direct.MAX_BLOCK + 1)},  # direct, on bfloat16 parts of float32
    "depthwise": {"vectors": range(1, 5), "block": range(1, 2**16)},
    "winograd": {
        **_TILE,
        "block": range(1, winograd.MAX_BLOCK + 1),
        **dict.fromkeys(TILE_NAMES, range(1, 7)),
    },
    exact.NAME: exact.PARAMETERS,
}
_CONVOLUTIONS = {"direct": direct.plan, "depthwise": depthwise.plan, "winograd": winograd.plan}


def plan(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    if schedule.algorithm == "winograd" and problem.transposed:
        return _flipped(problem, tensors, target, schedule)
    if schedule.algorithm == "parts":
        return direct.plan(problem, tensors, target, schedule)
    if schedule.algorithm == exact.NAME:
        return exact.plan(problem, tensors, target, schedule)
    if phases.applies(problem, tensors):
        return phases.plan(problem, tensors, target)
    made = _CONVOLUTIONS[schedule.algorithm](problem, tensors, target, schedule)
    transposes = plain_depthwise.applies(problem, tensors)
    if schedule.algorithm != "winograd" and planar.applies(problem, tensors):
        is_only_way = problem.depthwise and not transposes
        lanes = target.vector_bytes // problem.sum_type.itemsize
        if is_only_way or plain_costs.prefers_rows(problem, lanes):
            return planar.plan(problem, tensors, target, schedule, made)
    if transposes:
        return plain_depthwise.plan(problem, tensors, target, schedule, made)
    if schedule.algorithm == "direct" and grouped.applies(problem, tensors, target):
        return grouped.plan(problem, tensors, target, schedule, made)
    return made


def _flipped(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    """With strides of 1, a transposed convolution is a forward one whose taps run backwards."""
    axes = tuple(
        axis._replace(before=axis.span - 1 - axis.before, after=axis.span - 1 - axis.after)
        for axis in problem.axes
    )
    weights = tensors["weights"]
    tap_strides = weights.strides[3:]
    last_tap = sum((axis.kernel - 1) * step for axis, step in zip(axes, tap_strides, strict=True))
    flipped = weights._replace(strides=(*weights.strides[:3], *(-step for step in tap_strides)))
    forward = replace(problem, axes=axes, transposed=False)
    made = plan(forward, {**tensors, "weights": flipped}, target, schedule)
    places = {"weights": Place("weights", last_tap * weights.dtype.itemsize)}

    def placed(launches: tuple[Launch, ...]) -> tuple[Launch, ...]:
        return tuple(replace(run, places={**run.places, **places}) for run in launches)

    return replace(made, launches=placed(made.launches), prepare=placed(made.prepare))
