"""Arrays that depend only on free sizes, such as positions, shapes and the tables of a resize."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _sizes as sizes
from .._problems.types import S64, DType

Elements = list[Any]  # of an array, in row-major order; each is a number or a `Size`

_LONGEST_SHARED = 2**14


@dataclass(frozen=True)
class FromSizes:
    """A host step: `function(*arguments)` gives the elements, for each new set of sizes."""

    shape: tuple[int, ...]
    dtype: DType
    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def array(self) -> NDArray[Any]:
        """It pins any size that is still free."""
        return self.array_for(*sizes.pinned((self.shape, self.arguments)))

    def array_for(self, shape: tuple[int, ...], arguments: tuple[Any, ...]) -> NDArray[Any]:
        """Given its shape and arguments with one call's numbers in them."""
        with np.errstate(over="ignore"):  # a large size is infinite in float16
            return np.asarray(self.function(*arguments), self.dtype, order="C").reshape(shape)

    def lengthened(self) -> "FromSizes | None":
        """A table with no free size that begins with this one in every call, if there is one."""
        if self.function not in (progression, repeated_places):
            return None
        count, *others = self.arguments
        if sizes.is_free(*others) or count > _LONGEST_SHARED:
            return None
        shape = (_LONGEST_SHARED, *self.shape[1:])
        return FromSizes(shape, self.dtype, self.function, (_LONGEST_SHARED, *others))


def listed(*elements: Any) -> Sequence[Any]:
    """The `function` of an array whose elements are the arguments."""
    return elements


def progression(count: int, start: float, step: float) -> NDArray[Any]:
    return np.asarray(start + np.arange(count, dtype=S64) * step)


def repeated_places(count: int, times: int) -> NDArray[Any]:
    """The element at each place of an axis in which every element stands so many times."""
    return np.arange(count) // times


def rolled_places(extent: int, shift: int) -> NDArray[Any]:
    return np.roll(np.arange(extent), shift)


def interleaved_places(extent: int, first: int, count: int, step: int) -> NDArray[Any]:
    """The places in an axis that is followed by the `count` elements that replace its slice."""
    picks = np.arange(extent)
    picks[first::step][:count] = extent + np.arange(count)
    return picks


def lie_within(places: NDArray[Any], low: int, extent: int) -> bool:
    return bool(not places.size or low <= places.min() <= places.max() < extent)
