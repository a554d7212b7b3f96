"""What every translation of an ATen operator is given, and the arithmetic that they share.

A translation takes an `Expected` and then all of the operator's arguments, in the order of its
schema. Tensors come as values and sizes as numbers. Its results are afterwards converted and
reshaped to what PyTorch traced, so it may leave them in a wider type, or with axes of one element.
It raises `ValueError` or `TypeError` for arguments that it cannot take.
"""

from collections.abc import Callable, Iterable, Set
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .... import _sizes as sizes
from ...._graph import ops
from ...._graph.graph import Value, constant, scalar
from ...._problems.errors import UnsupportedError
from ...._problems.types import BF16, F16, F32, F64, FLOATS, S64, DType

Operand = Value | float
Translation = Callable[..., Any]
_T = TypeVar("_T", bound=Translation)

OPERATORS: dict[str, Translation] = {}  # by names such as "aten.add.Tensor"


class Expected(NamedTuple):
    """What PyTorch's trace says of an operator's results, with the sizes of the call at hand."""

    shapes: list[tuple[int, ...]]
    dtypes: list[DType]
    used: Set[int]  # the results that something reads
    is_trained: bool  # whether its second argument, a layer's weights, gets a gradient
    reads_channels_last: Callable[[], bool]  # whether its first argument is dense in that layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]

    @property
    def dtype(self) -> DType:
        return self.dtypes[0]


def translates(names: str, library: str = "aten") -> Callable[[_T], _T]:
    """Enters a function for these operators. A name with no overload means the default one."""

    def enter(function: _T) -> _T:
        for name in names.split():
            OPERATORS[f"{library}.{name}{'' if '.' in name else '.default'}"] = function
        return function

    return enter


def require(holds: Any, what: str) -> None:
    if not holds:
        raise UnsupportedError(f"it needs {what}")


def require_floats(*values: Value) -> None:
    require(all(value.dtype in FLOATS for value in values), "floats")


def math_type(dtype: DType) -> DType:
    """PyTorch computes halves in float32, and rounds once at the end of an operator."""
    return F32 if dtype in (F16, BF16) else dtype


def wide(x: Value) -> Value:
    return ops.cast(x, math_type(x.dtype))


def converted(x: Operand, dtype: DType) -> Value:
    """An operand of an operator that promotes to `dtype`.

    PyTorch makes a tensor of a number and converts that like any other. So an integer wraps around,
    and a float is rounded, to a half by way of float32.
    """
    if isinstance(x, Value):
        return ops.cast(x, dtype)
    if sizes.is_free(x):
        exact = scalar(x, F64 if isinstance(x, float) else S64)
        return ops.cast(ops.cast(exact, math_type(dtype)), dtype)
    with np.errstate(over="ignore"):
        return constant(np.array(x).astype(math_type(dtype)).astype(dtype))


def number(x: float, dtype: DType) -> Value:
    """A parameter, such as a bound or a fill value. PyTorch raises for one that is out of range.

    It accepts -255 to -1 as uint8, and wraps those around.
    """
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        require((limits.min or -limits.max) <= x <= limits.max, f"a number that {dtype} holds")
    return converted(x, dtype)


def axes_of(x: Value, dims: int | Iterable[int] | None) -> tuple[int, ...]:
    """No dims mean all axes. PyTorch lets dim 0 or -1 stand for the axis that a scalar lacks."""
    listed = [dims] if isinstance(dims, int) else list(dims or range(x.rank))
    return ops.sorted_axes(listed, x.rank) if x.rank else ()


def total(x: Value, axes: Iterable[int]) -> Value:
    """The sum over these axes, which are kept with an extent of 1."""
    return ops.reduce(x, "sum", axes, keepdims=True)


def choose(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """As `where`. One of the two may be a number, which takes the other's type."""
    dtype = next(x.dtype for x in (if_true, if_false) if isinstance(x, Value))
    first, second = (x if isinstance(x, Value) else number(x, dtype) for x in (if_true, if_false))
    return ops.where(condition, first, second)


def one_minus(x: Value) -> Value:
    return ops.step("linear", x, alpha=-1, beta=1)


def times(x: Value, factor: float) -> Value:
    """The factor is not rounded to a half, even where `x` is one."""
    return x if factor == 1 else ops.step("mul", x, number(factor, math_type(x.dtype)))


add, sub, mul, div = (partial(ops.step, op) for op in ("add", "sub", "mul", "div"))
