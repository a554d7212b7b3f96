"""Random numbers that are a function of a key and of their places, and of nothing else.

The generator is Philox4x32-10 (Salmon and others, "Parallel random numbers: as easy as 1, 2, 3").
It turns a key and a counter into a block of four 32-bit words. The first int64 of our key is
Philox's key. Its counter is the block's number, and above that the second int64.

Each run of `4 * RUN` elements takes `RUN` blocks: first all their first words, then all their
second ones, and so on. Vectors of any width then store whole.

All arithmetic on the words is made of correctly rounded float operations in a fixed order, so every
device and the reference give the same bits.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from . import arguments, types
from .problem import Description, Problem
from .result import require_shape
from .tensor import Spec, Tensor
from .types import F32, F64, FLOATS, S64, DType

RUN = 16
SQRT_HALF_BITS = 0x3F3504F3
# Series in x^2, with the highest power first. The first is for |x| < 0.172, the others for pi / 2.
ATANH_OVER_X = tuple(1 / n for n in range(9, 0, -2))
SINE_OVER_X = tuple((-1) ** (n // 2) / math.factorial(n) for n in range(11, 0, -2))
COSINE = tuple((-1) ** (n // 2) / math.factorial(n) for n in range(12, -1, -2))


@dataclass(frozen=True)
class RandomProblem(Problem):
    """Fills the vector "dst" with `min(draw * scale + shift, top)`. "src" is the key, two int64s.

    That is computed in `math_type`. A uniform draw is in [0, 1), and has 24 bits in float32 and 32
    in float64. Normal draws are float32, and come in pairs from two words, by Box and Muller's way.
    """

    is_normal: bool
    scale: float
    shift: float
    top: float
    math_type: DType


@dataclass(frozen=True)
class Random:
    """`first` and `second` are the mean and the deviation, or the ends of the interval."""

    count: int
    dtype: DType
    distribution: str
    first: float = 0.0
    second: float = 1.0
    keeps_types: ClassVar[bool] = True

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "key"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        key = inputs["src"]
        types.require("key", key.dtype, (S64,))
        require_shape("key", key.shape, (2,))
        types.require("the result", self.dtype, FLOATS)
        math_type = F64 if self.dtype == F64 else F32
        if arguments.choice("distribution", self.distribution, ("normal", "uniform")) == "normal":
            problem = RandomProblem(True, self.second, self.first, math.inf, math_type)
        else:
            scale = self.second - self.first
            problem = RandomProblem(False, scale, self.first, self._top(), math_type)
        return Description(problem, {"src": key}, {"dst": Spec((self.count,), self.dtype)})

    def _top(self) -> float:
        """The largest result, so that none is rounded up to the interval's end."""
        if not self.first < self.second:
            return math.inf
        with np.errstate(over="ignore"):
            end, lowest = np.array([self.second, -math.inf]).astype(self.dtype)
        below = end if float(end) < self.second else np.nextafter(end, lowest)
        return max(float(below), self.first)
