"""The cost model for GPUs: the tiling that keeps the most of the device doing useful work.

Costs are in the time of one multiply-add.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from .._problems.problem import WINOGRAD_NEEDS, Conv
from ..codegen._bilinear import TILE_NAMES, Form, forms_of, is_accurate
from ..codegen._gpu import winograd
from ..codegen._gpu.conv import phases_and_pixels
from ..codegen._gpu.tiling import (
    FRAGMENT_BYTES,
    SPACE,
    VALUES,
    Tiling,
    duration,
    has_much_tail,
    ranked,
)
from ..codegen._schedule import Schedule
from ..codegen._target import Target

_MIN_AUTO_CHANNELS = 32
_MOST_POINTS = 49  # a work-item's registers hold a Winograd tile of so many
_MOVE = 32  # for each float that goes to or from memory; measured on NVIDIA's H100
_LAUNCH = 5e7  # for each of Winograd's further launches


def default(problem: Conv, target: Target, reused: bool) -> Schedule:
    options = list(_winograd(problem, target, reused))
    if problem.algorithm != "winograd":
        options.append(_usual(problem, target)[0].schedule)
    if not options:
        raise ValueError(WINOGRAD_NEEDS)
    if len(options) == 1:
        return options[0]
    return min(options, key=lambda schedule: _cost(problem, target, schedule, reused))


def candidates(problem: Conv, target: Target) -> list[Schedule]:
    """The best Winograd tiles, the usual tilings, and the others by their likeness to those."""
    usual = _usual(problem, target)
    if problem.depthwise:  # it has no tiles
        return [usual[0].schedule]
    found = list(_winograd(problem, target, True))
    found = sorted(found, key=lambda schedule: _cost(problem, target, schedule, True))[:4]
    every = itertools.starmap(Tiling, itertools.product(*VALUES))
    others = [t for t in every if t not in usual and t.fits(problem.sum_type, target)]
    others.sort(
        key=lambda t: sum(abs(math.log(a / b)) for a, b in zip(t, usual[0], strict=True) if b)
    )
    if problem.algorithm == "winograd":
        found += (found[0].but(**tiling._asdict()) for tiling in usual + others)
    else:
        found += (tiling.schedule for tiling in usual + others)
    return [schedule for schedule in dict.fromkeys(found) if applies(problem, target, schedule)]


def applies(problem: Conv, target: Target, schedule: Schedule) -> bool:
    if schedule.algorithm not in SPACE or not Tiling.of(schedule).fits(problem.sum_type, target):
        return False
    if schedule.algorithm == "direct":
        return problem.algorithm != "winograd"
    forms = forms_of(problem, schedule)
    return _allows_winograd(problem, target) and is_accurate(forms, problem.in_channels)


def _usual(problem: Conv, target: Target) -> list[Tiling]:
    channels = problem.in_channels
    if target.dpas:
        scattered = has_much_tail(problem.sum_type, channels)
    else:
        scattered = problem.transposed or channels % FRAGMENT_BYTES != 0
    length = channels * _taps(problem)
    steps = len(problem.epilogue.steps)
    return ranked(problem.sum_type, target, *_direct_products(problem), steps, scattered, length)


def _direct_products(problem: Conv) -> tuple[int, int, int]:
    """The number of matrix products in a direct convolution, and the rows and columns of each."""
    phases, pixels = phases_and_pixels(problem)
    matrices = problem.groups * math.prod(phases)
    return matrices, problem.batch * math.prod(pixels), problem.out_channels


def _winograd_products(problem: Conv, forms: tuple[Form, ...]) -> tuple[int, int, int]:
    tiles = problem.batch * math.prod(winograd.tile_counts(problem, forms))
    return problem.groups * winograd.point_count(forms), tiles, problem.out_channels


def _taps(problem: Conv) -> int:
    return math.prod(axis.kernel for axis in problem.axes)


def _allows_winograd(problem: Conv, target: Target) -> bool:
    if not problem.admits_winograd or problem.algorithm == "direct":
        return False
    fewest = min(problem.in_channels, problem.out_channels)
    if problem.algorithm == "winograd":
        return fewest > 0
    return fewest >= _MIN_AUTO_CHANNELS and not target.dpas  # its products are in float32


def _winograd(problem: Conv, target: Target, reused: bool) -> Iterator[Schedule]:
    """A single call's tile follows from its weights alone, so that new sizes build nothing."""
    if not _allows_winograd(problem, target):
        return
    sizes = (4, 2, 3) if reused else (4, 2)
    choices = [
        [
            Form(size, axis.kernel, axis.stride)
            for size in (sizes if axis.kernel > axis.stride else [1])
        ]
        for axis in problem.axes
    ]
    accurate = [f for f in itertools.product(*choices) if is_accurate(f, problem.in_channels)]
    fitting = [forms for forms in accurate if winograd.point_count(forms) <= _MOST_POINTS]
    if not fitting and accurate and problem.algorithm == "winograd":
        fitting = [min(accurate, key=winograd.point_count)]
    for forms in fitting if reused else fitting[:1]:
        products = _winograd_products(problem, forms)
        tiling = ranked(problem.sum_type, replace(target, dpas=False), *products)[0]
        results = (1, 1, *(form.results for form in forms))[-3:]
        names = dict(zip(TILE_NAMES, results, strict=True))
        yield Schedule.of("winograd", **tiling._asdict(), **names)


def _cost(problem: Conv, target: Target, schedule: Schedule, reused: bool) -> float:
    tiling = Tiling.of(schedule)
    channels = problem.in_channels
    if schedule.algorithm == "direct":
        return duration(tiling, target, *_direct_products(problem)) * channels * _taps(problem)
    matrices, m, n = _winograd_products(problem, forms_of(problem, schedule))
    scratch = matrices * m * (channels + n)
    weights = matrices * channels * n
    arrays = math.prod(_direct_products(problem)[:2]) * (channels + n)
    multiply = duration(tiling, target, matrices, m, n) * channels
    transforms = _MOVE * (arrays + scratch + weights * (not reused)) + 2 * _LAUNCH
    return math.hypot(multiply, _MOVE * (scratch + weights)) + transforms
