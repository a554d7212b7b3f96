"""Plans a convolution of plain arrays with few results a group, such as a filter on an image.

A job is a box of results in one group. It uses the packed weights of the direct or depthwise plan.
"""

import dataclasses
import math
from collections.abc import Iterator

from .... import _sizes as sizes
from ...._problems.problem import Conv
from ...._problems.types import BF16
from ....ir import _dsl as ir
from ..._epilogue import Fusion, parameter_values
from ..._plan import Plan, Tensors, numbered, round_up, stride_values
from ..._schedule import Schedule
from ..._target import Target
from ..._types import SCALARS
from ..shared import cuts
from ..shared.patch import Patch
from ..shared.source import Source
from ..shared.walk import Lattice, has_long_sums
from . import depthwise, direct
from .planar_kernel import MAX_SPAN, SHARED_TAPS, VECTORS, PlanarVariant, kernel

_MIN_RESULTS = 256  # in a box
_MAX_RESULTS = 4096
_MAX_STRIDE = 3


def applies(problem: Conv, tensors: Tensors) -> bool:
    in_halves = tensors["src"].dtype == tensors["weights"].dtype == BF16
    if in_halves and not problem.depthwise and direct.takes_pairs(problem):
        return False
    if problem.transposed:
        suits = all(axis.dilation == 1 for axis in problem.axes)
    else:
        small_steps = all(a.stride <= _MAX_STRIDE and a.span <= MAX_SPAN for a in problem.axes)
        suits = small_steps or not _is_stepped(problem)
    return (
        problem.out_channels <= direct.MAX_PLANAR_CHANNELS
        and problem.in_channels > 0
        and SCALARS[problem.sum_type].is_float
        and "src_zero_point" not in tensors
        and suits
        and tensors["src"].strides[-1] == tensors["dst"].strides[-1] == 1
    )


def plan(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule, base: Plan) -> Plan:
    """`base` is the plan that this one replaces, and packs the weights."""
    variant = _variant(problem, tensors, target, schedule)
    lattice = Lattice.of(problem.batch, problem.axes, problem.transposed)
    cut = cuts.quickest(_cuts(problem, lattice, variant.type.lanes, target), target)
    values = stride_values(tensors) | lattice.values(cut.choice)
    values |= _scratch_layout(problem, lattice, cut.choice, variant.type.lanes)
    values |= {
        "words": math.prod(tensors["weights"].shape[2:]),
        "groups": problem.groups,
        "in_channels": problem.in_channels,
        "out_channels": problem.out_channels,
        "group_columns": 1 if problem.depthwise else round_up(problem.out_channels, variant.width),
    }
    run = cut.launch(kernel(variant), values | parameter_values(problem.epilogue), target)
    scratch = {
        name: run.groups[0] * values[f"{name}_size"] * variant.type.scalar.size
        for name in ("patch", "sums")
    }
    return dataclasses.replace(base, path=f"{base.path}_planar", launches=(run,), scratch=scratch)


def _is_stepped(problem: Conv) -> bool:
    """Each phase of a transposed convolution has a stride of 1."""
    return not problem.transposed and any(a.stride > 1 or a.dilation > 1 for a in problem.axes)


def _is_tall(problem: Conv) -> bool:
    """Whether a result's terms run down the columns of its window, and those are long."""
    if not problem.depthwise or len(problem.axes) < 2 or has_long_sums(problem):
        return False
    rows = problem.axes[-2]
    taps = rows.kernel // (rows.stride if problem.transposed else 1)
    return taps > SHARED_TAPS and not _is_stepped(problem)


def _variant(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule) -> PlanarVariant:
    rank = len(problem.axes)
    tile_of = depthwise.tile_of if problem.depthwise else direct.tile_of
    return PlanarVariant(
        rank=rank,
        depthwise=problem.depthwise,
        one_channel=problem.in_channels == 1,
        stepped=_is_stepped(problem),
        transposed=problem.transposed,
        spaced=problem.transposed and problem.axes[-1].stride > 1,
        tall=_is_tall(problem),
        long=has_long_sums(problem),
        type=ir.Type(SCALARS[problem.sum_type], target.vector_bytes // problem.sum_type.itemsize),
        width=tile_of(problem, target, schedule).width,
        src=Source.of("src", tensors, rank + 1)._replace(padding_mode=problem.padding_mode),
        fusion=Fusion.of(problem.epilogue, tensors, rank + 1).after_products(tensors, target),
    )


def _cuts(
    problem: Conv, lattice: Lattice, lanes: int, target: Target
) -> Iterator[cuts.JobCut[tuple[int, ...]]]:
    """Boxes to choose from. The first is the largest whose source rows stay in the cache."""
    rows = math.prod(axis.kernel for axis in lattice.steps[:-1]) * problem.in_channels
    most = min(max(target.cache_bytes // (4 * rows), _MIN_RESULTS), _MAX_RESULTS)
    for box in cuts.distinct(map(lattice.box, cuts.smaller(most, _MIN_RESULTS))):
        vectors = round_up(sizes.typical(math.prod(box)), VECTORS * lanes) // lanes
        cycles = (vectors * problem.out_channels * lattice.steps[-1].kernel + 4 * vectors) * rows
        yield cuts.JobCut(box, math.prod(lattice.counts(box)) * problem.groups, cycles)


def _scratch_layout(
    problem: Conv, lattice: Lattice, box: tuple[int, ...], lanes: int
) -> dict[str, int]:
    """The arguments that lay out a worker's patch and sums, in elements."""
    phased = [
        a._replace(kernel=(a.span - 1) // a.stride + 1, stride=1, dilation=1) for a in lattice.steps
    ]
    phases = [min(axis.stride, axis.span) for axis in lattice.steps[1:]]
    patch = Patch.of(phased, box, 1)
    step = VECTORS * lanes
    plane = round_up(patch.size, step) + lanes  # the extra vector staggers planes over cache sets
    row_pitch = patch.values[f"pitch{len(problem.axes) - 1}"]
    sums_pitch = round_up(box[-1], lanes) if _is_tall(problem) else row_pitch
    tile_rows = VECTORS if _is_tall(problem) else 1
    overrun = sizes.maximum(tile_rows * row_pitch, step)  # of the last tile
    layout = {
        "sums_pitch": sums_pitch,
        "plane": plane,
        "patch_size": problem.in_channels * math.prod(phases) * plane
        + round_up(overrun, lanes)
        + lanes,
        "sums_size": round_up(round_up(box[-2], tile_rows) * sums_pitch, step) + lanes,
    }
    return patch.values | numbered("planes", phases) | layout
