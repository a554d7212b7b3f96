"""Chooses the register tile of a depthwise convolution, and says how long it takes."""

import math
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.problem import Conv
from ..._plan import ceil_div
from ..._target import Target
from ..shared.walk import has_long_sums
from .depthwise_sums import Sharing

_MAX_SHARED_TAPS = 7
_MAX_ROWS = 7
_SHORT_ROWS = 2
_MAX_SUMS = 16  # more would only lengthen the build
_SPARE_REGISTERS = 2  # for a vector of the source, and its mask
_TILE_CYCLES = 10  # to find a tile's source and results
_EPILOGUE_CYCLES = 2


class TileShape(NamedTuple):
    """How the tiles of a layer lie, whatever their size."""

    axis: int  # of a box, whose axis 0 is the batch
    sharing: Sharing | None
    taps: int  # of the whole kernel

    @classmethod
    def of(cls, problem: Conv) -> "TileShape":
        kernel = tuple(axis.kernel for axis in problem.axes)
        last = len(kernel)
        innermost = next((i for i in range(last - 1, 0, -1) if kernel[i - 1] > 1), last)
        own = problem.axes[innermost - 1]
        dilated = own.span > own.kernel
        shares = (
            not (problem.transposed or has_long_sums(problem))
            and own.stride <= own.kernel <= _MAX_SHARED_TAPS
            and (own.stride == 1 or not dilated)
        )
        if not shares:
            return cls(last, None, math.prod(kernel))
        return cls(innermost, Sharing(kernel, own.stride, dilated), math.prod(kernel))

    @property
    def held_taps(self) -> int:
        """How many vectors of weights lie in registers at a time."""
        return self.sharing.kernel[self.axis - 1] if self.sharing else 1

    def places(self, rows: int) -> int:
        """How many vectors of the source a tile loads for those."""
        return (rows - 1) * (self.sharing.stride if self.sharing else 1) + self.held_taps

    def most_rows(self, vectors: int, target: Target) -> int:
        registers = 32 if target.vector_bytes >= 64 else 16
        rows = (registers - _SPARE_REGISTERS) // vectors - self.held_taps
        return max(min(rows, _MAX_SUMS // vectors, _MAX_ROWS), 1)

    def has_room(self, vectors: int, target: Target) -> bool:
        """Whether a tile of this width is tall enough to use each load several times."""
        return self.most_rows(vectors, target) >= self.held_taps

    def cycles(self, rows: int, vectors: int, length: int) -> float:
        """For one vector of channels in a line of `length` results."""
        products = rows * self.taps
        loads = (self.places(rows) / self.held_taps + 1) * self.taps
        # Each sum waits for its last product, so a small tile leaves the multipliers idle.
        chained = 4 * self.taps / vectors
        tile = max(products / 2 + loads / 8, loads / 2, chained) + _TILE_CYCLES / vectors
        return ceil_div(length, rows) * tile + length * _EPILOGUE_CYCLES

    def best_rows(self, vectors: int, length: int, target: Target, places: float = math.inf) -> int:
        """For lines of `length` results, with no more than so many places of the source.

        There are only two heights to choose from, so that a new size rarely needs a new kernel.
        """
        heights = range(1, self.most_rows(vectors, target) + 1)
        tall = max(rows for rows in heights if rows == 1 or self.places(rows) <= places)
        choices = (tall, min(tall, _SHORT_ROWS))
        return min(choices, key=lambda rows: self.cycles(rows, vectors, sizes.typical(length)))
