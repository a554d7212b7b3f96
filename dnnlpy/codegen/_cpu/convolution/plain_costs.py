"""Chooses between lanes along the rows and lanes along the channels, for plain arrays.

Costs are rough cycles for one pixel of the result, in all its channels. The choice changes no bit.
"""

import math

from .... import _sizes as sizes
from ...._problems.problem import Conv
from ..._plan import ceil_div, round_up
from ..shared.walk import Lattice
from .planar_kernel import VECTORS

_ROW = 25  # to start and to end a row
_STRIDED = 1.5  # to load or store an element that is not next to the last one
_DENSE = 0.2
_TRANSPOSED = 3  # to move a vector of channels from planes or to them
_PIXEL = 3  # to list where a pixel lies


def prefers_rows(problem: Conv, lanes: int) -> bool:
    problem = sizes.typical(problem)
    return _along_rows(problem, lanes) <= _along_channels(problem, lanes)


def _along_rows(problem: Conv, lanes: int) -> float:
    steps = Lattice.of(problem.batch, problem.axes, problem.transposed).steps
    *_, column, row = steps
    length = max(row.dst, 1)
    reading = _ROW / length + (_STRIDED if row.stride > 1 else _DENSE)
    is_spaced = problem.transposed and problem.axes[-1].stride > 1
    writing = _ROW / length + (_STRIDED if is_spaced else _DENSE)
    # The sums between two rows are dropped, and so are those that fill a plane's last tile.
    height = max(column.dst, 1)
    plane = (height - 1) * (length + (row.span - 1) // row.stride) + length
    computed = round_up(plane, VECTORS * lanes) / (height * length)
    products = problem.in_channels * math.prod(axis.kernel for axis in steps) * computed / lanes
    read = problem.in_channels * math.prod(min(axis.stride, axis.span) for axis in steps)
    return problem.groups * (read * reading + problem.out_channels * (0.6 * products + writing))


def _along_channels(problem: Conv, lanes: int) -> float:
    steps = Lattice.of(problem.batch, problem.axes, problem.transposed).steps
    vectors = ceil_div(problem.groups * problem.in_channels, lanes)
    taps = math.prod(axis.kernel for axis in steps)
    moving = _TRANSPOSED * lanes / 8
    read = vectors * math.prod(min(axis.stride, axis.kernel) for axis in steps) * moving
    if problem.depthwise:
        return read + vectors * (0.6 * taps + moving + _PIXEL + 1)
    row = steps[-1]
    is_spaced = problem.transposed and problem.axes[-1].stride > 1
    writing = _ROW / max(row.dst, 1) + _STRIDED if is_spaced else _DENSE
    group = 0.7 * taps * problem.in_channels + 2 * moving + problem.out_channels * writing
    return read + _PIXEL + problem.groups * group
