"""Which of a graph's inputs' sizes are left free, and which of those are taken to be one size."""

from collections.abc import Iterable, Sequence
from typing import Any

from .. import _sizes as sizes


class Extents:
    """What is known of one array's shape. An axis is free once it has varied, or is known to."""

    def __init__(
        self,
        declared: Sequence[Any] | None = None,
        *,
        are_free: bool = False,
        fixed_axes: Sequence[int] = (),
    ) -> None:
        """`are_free` holds for any rank but the `declared` one, and all but the `fixed_axes`."""
        self._are_free = are_free
        self._fixed_axes = fixed_axes
        self._by_rank: dict[int, list[int | None]] = {}
        if declared is not None:
            self._by_rank[len(declared)] = [n if isinstance(n, int) else None for n in declared]

    def note(self, shape: Sequence[int]) -> list[int]:
        """Gives the free axes. Those along which `shape` has a free size are among them."""
        fixed = [None if sizes.is_free(extent) else extent for extent in shape]
        first = [
            None if self._are_free and axis not in self._fixed_axes else extent
            for axis, extent in enumerate(fixed)
        ]
        seen = self._by_rank.setdefault(len(shape), first)
        seen[:] = [a if a == b else None for a, b in zip(seen, fixed, strict=True)]
        return [axis for axis, extent in enumerate(seen) if extent is None]


def shared_sizes(arrays: Iterable[Iterable[tuple[int, int, Any]]]) -> dict[int, int]:
    """For the place of each free number of a call, the place of the one that stands for it.

    Each array is given as (place, axis, number) for its free numbers. Equal extents of two arrays,
    such as tokens and their mask, are taken to be one size. Those of one array are not, since an
    image may be square by chance. A guess that proves wrong costs one more class of shapes.
    """
    places: dict[int, int] = {}
    by_axis: dict[tuple[int, Any], int] = {}
    by_number: dict[Any, int] = {}
    for array in arrays:
        own = []
        for place, axis, number in array:
            places[place] = place
            if type(number) is int and number > 1:
                places[place] = by_axis.setdefault((axis, number), by_number.get(number, place))
                own.append((number, places[place]))
        by_number = dict(reversed(own)) | by_number
    return places
