"""Chooses the axis along which a kernel's lanes run.

The dense axis is the natural choice, since one instruction loads a whole vector of it. But a short
dense axis leaves most lanes empty. A long strided axis is then quicker, although it is read one
lane at a time. Where that begins depends on the kernel, so each has its own measured limits here.

Thin products choose their lane axis together with their register tile, in `products/thin.py`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .... import _sizes as sizes
from ..._plan import round_up


class LaneRule(NamedTuple):
    short: int  # the lanes leave a dense axis of at most this length ...
    long: int  # ... for another axis of at least this length

    def choose(self, extents: Sequence[int]) -> int:
        """The index of the lane axis. The candidates come outermost first, the dense one last."""
        extents = sizes.typical(tuple(extents))
        dense = len(extents) - 1
        if extents[dense] > self.short:
            return dense
        return next((a for a in reversed(range(dense)) if extents[a] >= self.long), dense)

    def leaves_dense_axis(self, dense: int, other: int) -> bool:
        """The same choice between two axes, given their extents."""
        return self.choose((other, dense)) == 0


MAP_LANES = LaneRule(short=8, long=256)
RESAMPLE_LANES = LaneRule(short=4, long=256)
FILTER_LANES = LaneRule(short=15, long=16)
REDUCTION_LANES = LaneRule(short=7, long=4096)


def reading_speed(extent: int, stride: int, lanes: int) -> float:
    """A relative speed, for comparing two axes of which both or neither may be dense.

    Empty lanes are wasted, and lanes that are read one by one take about four times as long.
    """
    extent = sizes.typical(extent)
    return extent / round_up(extent, lanes) * (4 if stride == 1 else 1)
