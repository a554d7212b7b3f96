"""Operations on a matrix of few bits. `packing.py` describes the arrays that hold it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from . import types
from .epilogue import Chain, Epilogue, fuse, operand_views
from .packing import NAMES, Packing
from .problem import Description, Problem
from .result import Result, require_shape
from .tensor import Spec, Tensor
from .types import F32, FLOATS, S32, S64, DType

_T = TypeVar("_T")

NORM_SCALE = "norm_scale"
SECOND = "second"  # it starts the names of a second matrix's arrays


@dataclass(frozen=True)
class QuantizedGemm(Problem):
    """The product of "src" (*rows, k) and a packed matrix (k, n), summed in float32.

    With `may_round`, each `packing.group` elements of a row of "src" may be rounded to signed bytes
    that share a scale.

    Only the CPU takes the last two fields. With `norm_eps`, each row goes through an RMS norm,
    and is multiplied by the optional `NORM_SCALE` (k,). With `paired`, there is one row, and the
    epilogue's operand of that name is no array, but the row's product with a second matrix.
    """

    rows: tuple[int, ...]
    n: int
    k: int
    packing: Packing
    epilogue: Epilogue
    may_round: bool
    norm_eps: float | None = None
    paired: str | None = None

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.rows) * self.n * self.k * (2 if self.paired else 1)


@dataclass(frozen=True)
class QuantizedMatmul:
    result: Result
    post_ops: Chain
    packing: Packing
    shape: tuple[int, int]  # of the matrix
    algorithm: str = "auto"
    norm_eps: float | None = None  # these two are as in `QuantizedGemm`
    paired: str | None = None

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
        computed = {self.paired: Tensor((), (), F32)} if self.paired else {}
        views = operand_views(epilogue, {**inputs, **computed}, shape, len(shape) - 1)
        views |= {"src": a, **self.packing.views(inputs, k, n)}
        if self.paired:
            del views[self.paired]
            second = self.packing.views(second_matrix(inputs), k, n)
            views |= {f"{SECOND}_{name}": view for name, view in second.items()}
        if NORM_SCALE in inputs:
            views[NORM_SCALE] = inputs[NORM_SCALE].broadcast((k,), "the norm's scale")
        problem = QuantizedGemm(
            shape[:-1], n, k, self.packing, epilogue, self.algorithm == "fast", self.norm_eps,
            self.paired,
        )  # fmt: skip
        return Description(problem, views, {"dst": Spec(shape, epilogue.dst_type)})


def second_matrix(named: Mapping[str, _T]) -> dict[str, _T]:
    """Its arrays, under the names that a first matrix's have."""
    return {name: named[key] for name in NAMES if (key := f"{SECOND}_{name}") in named}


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
