"""Reductions, moments and cumulative sums: from options and shapes to problems."""

from collections.abc import Mapping
from dataclasses import dataclass

from . import types
from .elementwise import map_operands, stored_type
from .epilogue import Chain, Epilogue, fuse
from .problem import Description, Problem
from .result import Result
from .tensor import Spec, Tensor
from .types import F32, F64, FLOATS, S32, S64, DType

KINDS = ("sum", "mean", "max", "min", "prod", "argmax", "argmin")
SCANS = ("scan_sum", "scan_prod", "scan_logsumexp")
NORMALISING = ("softmax", "log_softmax", "norm", "rms_norm")


@dataclass(frozen=True)
class Reduction(Problem):
    """Works on each *row* of "src": the elements that differ only in their places along `axes`.

    All arrays have the rank of "src". An element goes through `prologue`, whose arrays have the
    shape of "src", and is then of the prologue's `dst_type`: float32, float64 or int64.

    The `KINDS` give one value for each row, so "dst" has one element along each of `axes`. NaN wins
    in "max", "min", "argmax" and "argmin". The last two give the first such element's row-major
    index in its row. Integer sums and products wrap. "moments" gives the mean, and "variance".
    "deviation" gives the root of that biased variance, taken before it is rounded to float32.

    The `NORMALISING` kinds give a value for each element. The norms divide by the root of `eps`
    plus the variance, or for "rms_norm" plus the mean square. The `SCANS` give each element that
    reduction of its row up to itself. For all of these, "dst" may be the very view that "src" is.
    """

    kind: str
    axes: tuple[int, ...]
    prologue: Epilogue
    epilogue: Epilogue
    eps: float = 0.0

    @property
    def value_type(self) -> DType:
        return self.prologue.dst_type


def float_type(src: DType) -> DType:
    """The type in which statistics of `src` are given: the smallest that loses nothing."""
    return F64 if src in (F64, S32, S64) else F32


def source(inputs: Mapping[str, Tensor], axes: tuple[int, ...]) -> Tensor:
    """The source, once it is known to have these axes."""
    src = inputs["src"]
    types.require("x", src.dtype, types.STORED)
    if list(axes) != sorted(set(axes) & set(range(len(src.shape)))):
        raise ValueError(f"axes {axes} must be different axes of shape {src.shape}, in order")
    return src


def converted_to(dtype: DType) -> Epilogue:
    """The chain with no steps."""
    return Epilogue((), dtype, dtype)


def row_shape(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of an array that holds one value for each row."""
    return tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))


class OnRows:
    """The base of the operations on rows. Their errors call the source `x`, as the user does."""

    keeps_types = True  # integers of every width are read as they are

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "x"}


@dataclass(frozen=True)
class Reduce(OnRows):
    """`pre_ops` is applied to each element first. Its arrays broadcast to the source's shape."""

    result: Result
    post_ops: Chain
    kind: str
    axes: tuple[int, ...]
    keepdims: bool
    pre_ops: Chain = ()

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        src = source(inputs, self.axes)
        if self.kind.startswith("arg") and not all(src.shape[axis] for axis in self.axes):
            raise ValueError(f"{self.kind} needs an element along axes {self.axes} of {src.shape}")
        dropped = () if self.keepdims else self.axes
        kept = row_shape(src.shape, self.axes)
        shape = tuple(extent for axis, extent in enumerate(kept) if axis not in dropped)

        value_type = float_type(src.dtype) if src.dtype in FLOATS or self.pre_ops else S64
        prologue = Epilogue(self.pre_ops, value_type, value_type)
        dtype = stored_type(self.result, inputs, self._default_type(src.dtype, value_type))
        epilogue = fuse(inputs, self.post_ops, self._row_type(src.dtype, value_type, dtype), dtype)

        views = {"src": src} | map_operands(prologue, inputs, src.shape)
        for name, view in map_operands(epilogue, inputs, shape).items():
            views[name] = view.insert_axes(*dropped)
        spec = Spec(shape, dtype) if dropped else self.result.spec(shape, dtype, src)
        problem = Reduction(self.kind, self.axes, prologue, epilogue)
        return Description(
            problem, views, {"dst": spec}, {"dst": lambda dst: dst.insert_axes(*dropped)}
        )

    def _default_type(self, src: DType, value_type: DType) -> DType:
        if self.kind.startswith("arg"):
            return S64
        if src in FLOATS:
            return src
        if self.kind == "mean" or self.pre_ops:
            return float_type(src)
        return src if self.kind in ("max", "min") else value_type

    def _row_type(self, src: DType, value_type: DType, dst: DType) -> DType:
        """The type in which a row's value enters the epilogue."""
        is_whole = self.kind.startswith("arg") or (value_type == S64 and self.kind != "mean")
        if is_whole and not self.post_ops:
            return S64
        return F64 if dst == F64 or (is_whole and dst in (S32, S64)) else float_type(src)


@dataclass(frozen=True)
class Moments(OnRows):
    """Each row's mean, as "dst", and its biased variance. The reduced axes stay."""

    axes: tuple[int, ...]

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        src = source(inputs, self.axes)
        dtype = F64 if src.dtype == F64 else F32
        spec = Spec(row_shape(src.shape, self.axes), dtype, src.layout)
        prologue = converted_to(float_type(src.dtype))
        problem = Reduction("moments", self.axes, prologue, converted_to(dtype))
        return Description(problem, {"src": src}, {"dst": spec, "variance": spec})


@dataclass(frozen=True)
class Scan(OnRows):
    """An inclusive "sum", "prod" or "logsumexp", of the source's type. Booleans give int64."""

    axis: int
    kind: str = "sum"

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        src = source(inputs, (self.axis,))
        default = S64 if src.dtype == types.BOOL else src.dtype
        spec = Spec(src.shape, stored_type(Result(None, None), inputs, default), src.layout)
        prologue = converted_to(float_type(src.dtype) if src.dtype in FLOATS else S64)
        epilogue = prologue._replace(dst_type=spec.dtype)
        problem = Reduction(f"scan_{self.kind}", (self.axis,), prologue, epilogue)
        return Description(problem, {"src": src}, {"dst": spec})
