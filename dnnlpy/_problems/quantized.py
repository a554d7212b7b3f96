"""Operations on a matrix of few bits. `packing.py` describes the arrays that hold it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from . import types
from .epilogue import Chain, Epilogue, fuse, operand_views
from .packing import Packing
from .problem import Description, Problem
from .result import Result, require_shape
from .tensor import Spec, Tensor
from .types import F32, FLOATS, S32, S64, DType


@dataclass(frozen=True)
class QuantizedGemm(Problem):
    """The product of "src" (*rows, k) and a packed matrix (k, n), summed in float32.

    With `may_round`, each `packing.group` elements of a row of "src" may be rounded to signed bytes
    that share a scale.
    """

    rows: tuple[int, ...]
    n: int
    k: int
    packing: Packing
    epilogue: Epilogue
    may_round: bool

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.rows) * self.n * self.k


@dataclass(frozen=True)
class QuantizedMatmul:
    result: Result
    post_ops: Chain
    packing: Packing
    shape: tuple[int, int]  # of the matrix
    algorithm: str = "auto"

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "a", "weights": "b"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        a, (k, n) = inputs["src"], self.shape
        types.require("a", a.dtype, FLOATS)
        if a.shape[-1:] != (k,):
            raise ValueError(
                f"a has shape {a.shape} and b {self.shape}; a's columns must match b's {k} rows"
            )
        shape = (*a.shape[:-1], n)
        epilogue = fuse(inputs, self.post_ops, F32, self.result.type(inputs, a.dtype))
        views = operand_views(epilogue, inputs, shape, channel_axis=len(shape) - 1)
        views |= {"src": a, **self.packing.views(inputs, k, n)}
        problem = QuantizedGemm(shape[:-1], n, k, self.packing, epilogue, self.algorithm == "fast")
        return Description(problem, views, {"dst": Spec(shape, epilogue.dst_type)})


@dataclass(frozen=True)
class TakeColumns(Problem):
    """Row i of "dst" is the column of the packed matrix whose number is `src[i]`, dequantised.

    A number below 0 counts from the end. One out of range gives zeros, and stores 1 to "fault".
    """

    packing: Packing
    shape: tuple[int, int]  # of the matrix
    dtype: DType

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "indices"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        indices, fault = inputs["src"], inputs["fault"]
        types.require("indices", indices.dtype, (S32, S64))
        require_shape("indices", indices.shape, (indices.size,))
        views = {"src": indices, "fault": fault, **self.packing.views(inputs, *self.shape)}
        return Description(self, views, {"dst": Spec((indices.size, self.shape[0]), self.dtype)})
