"""Determinants of square matrices."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from . import types
from .problem import Description, Problem
from .tensor import Spec, Tensor
from .types import FLOATS


@dataclass(frozen=True)
class Determinant(Problem):
    """It is its own problem. "src" is (batch, order, order), and "dst" (batch,)."""

    keeps_types: ClassVar[bool] = True

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "x"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        src = inputs["src"]
        types.require("x", src.dtype, FLOATS)
        if len(src.shape) != 3 or src.shape[1] != src.shape[2]:
            raise ValueError(f"x has shape {src.shape}; it must be a batch of square matrices")
        return Description(self, {"src": src}, {"dst": Spec(src.shape[:1], src.dtype)})
