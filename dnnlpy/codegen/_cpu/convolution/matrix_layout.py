"""How a direct convolution lies in memory for AMX: its steps, its boxes and its patch.

The padded patch is one flat list of pixels, so that a band of rows goes on past the end of a line.
The sums of the slots that fall on the padding are dropped.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.problem import Conv
from ...._problems.tensor import Tensor
from ...._problems.window import Axis
from ..._long_sums import LONGEST_PLAIN_PRODUCT
from ..._plan import ceil_div, round_up
from ..matrix.registers import SIDE
from ..matrix.steps import MIN_COLUMNS, Steps, beats_vectors
from ..shared import jobs
from ..shared.microkernel import Tile
from ..shared.patch import SLACK, AxisLayout, Patch
from ..shared.walk import Lattice

_MERGING_GAIN = 1.4  # in steps; rows of merged taps cross cache lines, and so load more slowly
_MAX_IDLE_SLOTS = 1.15  # for each used one, before a strided layer copies its lines for each tap
_MAX_LINE = 64  # results; a box of longer lines has so few of them that it stages mostly halo


class Runs(NamedTuple):
    """A sum as `number` runs. Each is a tap's channels or, if `merged`, a whole row of taps."""

    number: int
    steps: Steps
    merged: bool

    @classmethod
    def of(cls, problem: Conv, tile: Tile) -> "Runs | None":
        """None if vectors are the faster way. It follows from the weights' shape alone.

        Floats must not be read past a run, since a neighbour's NaN times a weight of 0 is NaN.
        """
        channels = problem.in_channels
        if problem.out_channels < MIN_COLUMNS or channels == 0:
            return None
        taps = math.prod(axis.kernel for axis in problem.axes)
        words = ceil_div(channels, tile.depth)
        if problem.groups > 1 and tile.scalar.is_float:
            steps = Steps.exact(words)
        elif taps == 1 and channels % tile.depth == 0:
            steps = Steps.exact_if_cheap(words)
        else:
            steps = Steps.padded(words)
        runs = cls(taps, steps, merged=False)
        if problem.groups == 1 and not problem.transposed:
            row = problem.axes[-1].kernel
            row_words = ceil_div(tile.padded(channels) * row, tile.depth)
            steps = (Steps.exact if tile.scalar.is_float else Steps.padded)(row_words)
            if _MERGING_GAIN * steps.number <= row * runs.steps.number:
                runs = cls(taps // row, steps, merged=True)
        # Each step rounds a sum once, where a vector's multiply-add does so for each term.
        is_short = tile.scalar.is_integer or runs.all_steps * tile.products <= LONGEST_PLAIN_PRODUCT
        useful = ceil_div(channels * taps, tile.depth)
        return runs if is_short and beats_vectors(useful, runs.all_steps) else None

    @property
    def all_steps(self) -> int:
        return self.number * self.steps.number


def box_of(lattice: Lattice, budget: int) -> tuple[int, ...]:
    """As `Lattice.box`, with shorter lines where the taps reach over several of them."""
    *outer, last = lattice.steps
    if any(axis.kernel > axis.stride for axis in outer):
        last = last._replace(dst=sizes.minimum(last.dst, jobs.even_part(last.dst, _MAX_LINE, SIDE)))
    return lattice._replace(steps=(*outer, last)).box(budget)


def flat_patch(axes: Sequence[Axis], box: Sequence[int], pixel: int, adjacent_taps: bool) -> Patch:
    """As `Patch.of`, with lines that lie a whole number of slots apart, and few slots between them.

    A stride would skip whole lines. So such an axis is unfolded, with a list of lines for each tap.
    """
    line = Patch.of(axes[-1:], box[-1:], pixel, adjacent_taps)
    last = AxisLayout(*(line.values[f"{name}0"] for name in AxisLayout._fields))
    width = sizes.typical(box[-1])
    has_short_lines = round_up(width, SIDE) > _MAX_IDLE_SLOTS * width
    layouts = [last]
    size = round_up(line.size - SLACK, last.result_pitch)
    for axis, count in zip(reversed(axes[:-1]), reversed(box[:-1]), strict=True):
        window = (count - 1) * axis.stride + axis.span
        is_smaller = sizes.typical(count * axis.kernel) < sizes.typical(window)
        if is_smaller or (axis.stride > 1 and has_short_lines):
            layouts.insert(0, AxisLayout(1, 0, size, 0))
            size *= count
        else:
            steps = (sizes.minimum(step, window) * size for step in (axis.stride, axis.dilation))
            layouts.insert(0, AxisLayout(0, size, *steps))
            size *= window
    for i, (axis, layout) in enumerate(zip(axes[:-1], layouts[:-1], strict=True)):
        if layout.unfold:  # the slack takes what the last store of a list spills
            layouts[i] = layout._replace(pitch=size + SLACK, tap_pitch=size + SLACK)
            size = (size + SLACK) * axis.kernel
    return Patch.laid_out(layouts, size + SIDE * last.result_pitch + SLACK)


def last_band(problem: Conv, src: Tensor) -> tuple[int, int]:
    """1 if the source's pixels are evenly spaced and fill a band, and the last band's start."""
    extents = (problem.batch, *(axis.src for axis in problem.axes))
    strides = (src.strides[0], *src.strides[2:])
    spacing = strides[-1]
    is_even = sizes.less(0, spacing) * sizes.less(SIDE - 1, math.prod(extents))
    for i in range(len(extents) - 1):
        follows = sizes.equal(strides[i], spacing * math.prod(extents[i + 1 :]))
        is_even *= sizes.maximum(follows, sizes.equal(extents[i], 1))
    return is_even, (math.prod(extents) - SIDE) * spacing
