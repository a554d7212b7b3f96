"""The options that every operation takes for its result."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from . import arguments, types
from .tensor import LAYOUTS, Spec, Tensor
from .types import DType


class Result(NamedTuple):
    dtype: DType | None
    layout: str | None

    @classmethod
    def parse(
        cls, dtype: Any, layout: Any = None, allowed: tuple[DType, ...] = types.RESULTS
    ) -> "Result":
        return cls(
            None if dtype is None else types.parse(dtype, allowed),
            None if layout is None else arguments.choice("layout", layout, LAYOUTS),
        )

    def type(self, inputs: Mapping[str, Tensor], default: DType) -> DType:
        """The type that was asked for, else that of `out` if `inputs` has it, else the default."""
        if self.dtype is not None:
            return self.dtype
        dtype = inputs["out"].dtype if "out" in inputs else default
        if dtype != default:
            types.require("out", dtype, types.RESULTS)
        return dtype

    def spec(self, shape: tuple[int, ...], dtype: DType, like: Tensor) -> Spec:
        return Spec(shape, dtype, self.layout or like.layout)


def require_spatial(name: str, shape: tuple[int, ...]) -> None:
    if not 3 <= len(shape) <= 5:
        raise ValueError(
            f"{name} has shape {shape}; it must have a batch axis, a channel axis and 1 to 3 "
            "spatial axes"
        )


def require_shape(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise ValueError(f"{name} has shape {shape}; the other arguments call for {expected}")
