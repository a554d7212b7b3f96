"""The largest or smallest elements along an axis, in order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from .problem import Description, Problem
from .tensor import Spec, Tensor
from .types import S64


@dataclass(frozen=True)
class TopKProblem(Problem):
    """ "src" is (outer, length, inner). "dst" and the int64 "indices" are (outer, k, inner).

    The best element comes first, and of equal ones the earlier. NaN is larger than any number, and
    the two zeros are equal.
    """

    largest: bool


@dataclass(frozen=True)
class TopK:
    k: int
    largest: bool
    keeps_types: ClassVar[bool] = True

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "x"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        src = inputs["src"]
        outer, length, inner = src.shape
        if not 0 <= self.k <= length:
            raise ValueError(f"k is {self.k}; it must be from 0 to the axis's {length} elements")
        shape = (outer, self.k, inner)
        results = {"dst": Spec(shape, src.dtype), "indices": Spec(shape, S64)}
        return Description(TopKProblem(self.largest), {"src": src}, results)
