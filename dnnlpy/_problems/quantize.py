"""Dynamic quantisation, whose scale and zero point follow from the array itself."""

from collections.abc import Mapping
from dataclasses import dataclass

from . import types
from .problem import Description, Problem
from .tensor import Spec, Tensor
from .types import F32, S32, U8


@dataclass(frozen=True)
class QuantizeProblem(Problem):
    """Gives "dst" the unsigned bytes `round(src / scale) + zero_point`, in float32 arithmetic.

    The 255 steps of the scalar "scale" span the elements of "src" and 0. It is 1 if all are 0, and
    NaN if any is NaN. The scalar "zero_point" is a byte, and "wide_zero_point" the same number as
    the int32 that layers take.
    """


@dataclass(frozen=True)
class DynamicQuantize:
    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "x"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        src = inputs["src"]
        types.require("x", src.dtype, (F32,))
        if not src.size:
            raise ValueError(f"x has shape {src.shape}; it must hold an element")
        results = {
            "dst": Spec(src.shape, U8, src.layout),
            "scale": Spec((), F32),
            "zero_point": Spec((), U8),
            "wide_zero_point": Spec((), S32),
        }
        return Description(QuantizeProblem(), {"src": src}, results)
