"""A chain of steps on each element of an array. With no steps it is a copy or a conversion."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from .epilogue import PREVIOUS, Chain, Epilogue, map_epilogue, operand_views
from .problem import Description, Problem
from .result import Result
from .tensor import Spec, Tensor
from .types import DType


@dataclass(frozen=True)
class MapProblem(Problem):
    """Each element of "src" goes through the epilogue into "dst", which has the same shape."""

    epilogue: Epilogue


@dataclass(frozen=True)
class Elementwise:
    """With `wraps` the math is NumPy's int64 or uint64, and the store is `astype`'s."""

    result: Result
    post_ops: Chain
    wraps: bool = False
    keeps_types: ClassVar[bool] = True

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "x"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        src = inputs["src"]
        dtype = stored_type(self.result, inputs, src.dtype)
        epilogue = map_epilogue(inputs, self.post_ops, src.dtype, dtype, self.wraps)
        views = {"src": src} | map_operands(epilogue, inputs, src.shape)
        results = {"dst": self.result.spec(src.shape, dtype, src)}
        return Description(MapProblem(epilogue), views, results)


@dataclass(frozen=True)
class Bitcast:
    """A copy of the same bits, as another type of the same size."""

    dtype: DType
    keeps_types: ClassVar[bool] = True

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "x"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        src, dtype = inputs["src"], self.dtype
        if src.dtype.itemsize != dtype.itemsize:
            raise TypeError(f"x has type {src.dtype}, which differs in size from {dtype}")
        problem = MapProblem(Epilogue((), dtype, dtype))
        views = {"src": src._replace(dtype=dtype)}
        return Description(problem, views, {"dst": Spec(src.shape, dtype)})


def stored_type(result: Result, inputs: Mapping[str, Tensor], default: DType) -> DType:
    """As `Result.type`, for an operation whose result may have any type."""
    if result.dtype is not None:
        return result.dtype
    return inputs[PREVIOUS].dtype if PREVIOUS in inputs else default


def map_operands(
    epilogue: Epilogue, inputs: Mapping[str, Tensor], shape: tuple[int, ...]
) -> dict[str, Tensor]:
    """The epilogue's arrays. The channels are axis 1, or the only axis of a vector."""
    return operand_views(epilogue, inputs, shape, channel_axis=min(len(shape) - 1, 1))
