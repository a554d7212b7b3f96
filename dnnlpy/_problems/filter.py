"""Image filters: a window slides along up to three axes of an array of any rank."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from . import types
from .problem import Description, Problem
from .result import Result, require_shape
from .tensor import Spec, Tensor
from .types import BOOL, F32, F64, FLOATS, DType

MAX_FILTERED_AXES = 3

Kind = Literal["separable", "dense", "mean", "max", "min"]


class FilterAxis(NamedTuple):
    """Result i has the window of `size` source elements from `i + trim[0] - before` on.

    `mode` says how "a b c d" goes on past its ends, in SciPy's words:

    constant    k k | a b c d | k k         reflect     b a | a b c d | d c
    nearest     a a | a b c d | d d         mirror      c b | a b c d | c b
    wrap        c d | a b c d | a b
    """

    axis: int
    size: int
    before: int
    mode: str
    symmetry: int = 0  # 1 or -1 promises an odd number of weights, equal to that times their mirror
    trim: tuple[int, int] = (0, 0)  # how many results are left out at each end
    # For a chunk of a larger array, so that it is rounded as that would be:
    phase: int = 0  # where result 0 lies in the whole axis, modulo `size`
    whole_extent: int = 0

    @property
    def reach(self) -> int:
        """How far the window of result 0 starts before the source does. It may be negative."""
        return self.before - self.trim[0]


@dataclass(frozen=True)
class FilterProblem(Problem):
    """Filters "src" into "dst". Beyond an axis whose mode is "constant", elements are `fill`.

    separable   Correlates along each of `axes` in turn, and every pass meets `fill` anew.
                "weights" is a vector: the weights of one axis after those of another.
    dense       "weights" has an axis for each of `axes`. A weight of 0 counts for nothing, even
                on a NaN.
    mean        The mean of the window.
    max, min    Its largest or smallest element, or NaN if it holds one.

    With `flipped`, the weights of each axis are read backwards. All arithmetic is in `work_type`,
    and is rounded once. An integer result saturates, and a boolean is true unless it rounds to 0.
    The exact results lie within `bounds`, if given, and rounding must not take them outside.
    """

    kind: Kind
    axes: tuple[FilterAxis, ...]
    fill: float
    flipped: bool
    work_type: DType
    bounds: tuple[int, int] | None


@dataclass(frozen=True)
class Filter:
    """A dense filter's weights may have further axes of one element, anywhere."""

    kind: Kind
    axes: tuple[FilterAxis, ...]
    result: Result
    fill: float = 0.0
    flipped: bool = False
    is_average: bool = False  # the weights are positive and sum to 1
    readable_types: ClassVar[tuple[DType, ...]] = types.NUMERIC

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "input"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        src = inputs["src"]
        shape = list(src.shape)
        for each in self.axes:
            shape[each.axis] -= sum(each.trim)
        views = {"src": src}
        sizes = tuple(each.size for each in self.axes)
        if self.kind == "separable":
            views["weights"] = inputs["weights"]
            require_shape("weights", views["weights"].shape, (sum(sizes),))
        elif self.kind == "dense":
            views["weights"] = _squeezed(inputs["weights"])
            require_shape("weights", views["weights"].shape, sizes)
        fill = self.fill if any(each.mode == "constant" for each in self.axes) else 0.0
        dtype = src.dtype if self.result.dtype is None else self.result.dtype
        is_exact = self.kind in ("max", "min") and src.dtype == dtype and _holds(dtype, fill)
        work_type = dtype if is_exact else filter_sum_type(src.dtype, dtype)
        # A narrower result rounds an average's error away.
        is_bounded = (self.is_average or self.kind == "mean") and dtype == work_type == F32
        bounds = _bounds(src.dtype, fill) if is_bounded else None
        problem = FilterProblem(self.kind, self.axes, fill, self.flipped, work_type, bounds)
        return Description(problem, views, {"dst": Spec(shape, dtype)})


def filter_sum_type(src: DType, dst: DType) -> DType:
    is_wide = src.itemsize >= 4 and src != F32
    return F64 if is_wide or dst == F64 else F32


def _squeezed(tensor: Tensor) -> Tensor:
    return tensor.permute(*(axis for axis, extent in enumerate(tensor.shape) if extent != 1))


def _bounds(dtype: DType, fill: float) -> tuple[int, int] | None:
    """The range of an integer type, unless the fill lies outside it."""
    if dtype in FLOATS:
        return None
    low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return (low, high) if low <= fill <= high else None


def _holds(dtype: DType, value: float) -> bool:
    """Whether this is an integer type that holds the value, and int64 does too."""
    if dtype in FLOATS or not math.isfinite(value) or value != int(value):
        return False
    bits = 1 if dtype == BOOL else min(8 * dtype.itemsize - (dtype.kind == "i"), 63)
    return (-(2**bits) if dtype.kind == "i" else 0) <= value < 2**bits
