"""The cost model for GPUs: the tiling that keeps the most of the device doing useful work."""

import itertools
import math

from .._problems.problem import Conv
from ..codegen._gpu.conv import phases_and_pixels
from ..codegen._gpu.tiling import FRAGMENT_BYTES, SPACE, VALUES, Tiling, ranked
from ..codegen._schedule import Schedule
from ..codegen._target import Target


def default(problem: Conv, target: Target, reused: bool) -> Schedule:
    if problem.algorithm == "winograd":
        raise ValueError(f"algorithm='winograd' does not apply on a GPU ({target.hardware})")
    return _usual(problem, target)[0].schedule


def candidates(problem: Conv, target: Target) -> list[Schedule]:
    """The usual tilings, then all others, those most like the best first."""
    usual = _usual(problem, target)
    if problem.depthwise:  # it has no tiles
        return [usual[0].schedule]
    every = itertools.starmap(Tiling, itertools.product(*VALUES))
    others = [t for t in every if t not in usual and t.fits(problem.sum_type, target)]
    others.sort(
        key=lambda t: sum(abs(math.log(a / b)) for a, b in zip(t, usual[0], strict=True) if b)
    )
    return [tiling.schedule for tiling in usual + others]


def applies(problem: Conv, target: Target, schedule: Schedule) -> bool:
    if schedule.algorithm not in SPACE or problem.algorithm == "winograd":
        return False
    return Tiling.of(schedule).fits(problem.sum_type, target)


def _usual(problem: Conv, target: Target) -> list[Tiling]:
    phases, pixels = phases_and_pixels(problem)
    matrices = problem.groups * math.prod(phases)
    m = problem.batch * math.prod(pixels)
    scattered = problem.transposed or problem.in_channels % FRAGMENT_BYTES != 0
    steps = len(problem.epilogue.steps)
    return ranked(problem.sum_type, target, matrices, m, problem.out_channels, steps, scattered)
