"""Recognises what `ops.quantize` and `ops.dequantize` wrote, where the factors are constants."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...._problems.elementwise import Elementwise
from ...._problems.types import BYTES, F32, DType
from ... import ops
from ...evaluate import data_of
from ...graph import Value, constant
from ...match import arguments, only_step
from ...views import Reshape, Transpose

# Within these sizes, no product or quotient of a few scales leaves the normal range of float32.
_SMALLEST_SCALE = 2.0**-40
_LARGEST_SCALE = 2.0**20


class Coding(NamedTuple):
    """Bytes that stand for `(stored - zero_point) * scale`. Both arrays broadcast with them."""

    scale: NDArray[np.float32]
    zero_point: NDArray[Any]  # of the bytes' type

    @property
    def dtype(self) -> DType:
        return self.zero_point.dtype

    @property
    def is_uniform(self) -> bool:
        return self.scale.ndim == self.zero_point.ndim == 0

    @property
    def keeps_order(self) -> bool:
        return self.is_uniform and bool(self.scale > 0)

    def equals(self, other: "Coding") -> bool:
        return self.dtype == other.dtype and all(map(np.array_equal, self, other))

    def encode(self, real: Value) -> Value:
        return ops.quantize(real, constant(self.scale), constant(self.zero_point))

    def decode(self, stored: Value) -> Value:
        return ops.dequantize(stored, constant(self.scale), constant(self.zero_point))

    def encoded(self, number: float) -> int:
        """The byte for one number, under a uniform coding."""
        return int(data_of(self.encode(constant(np.array(number, F32)))))


def quantised(value: Value) -> tuple[Value, Coding] | None:
    """The float32 values that these bytes were rounded from, and how."""
    step = only_step(value)
    if value.dtype not in BYTES or step is None or step.op != "add":
        return None
    rounded = arguments(value["src"], "round")
    quotient = arguments(rounded[0], "div") if rounded else ()
    if not quotient or (quotient[0].shape, quotient[0].dtype) != (value.shape, F32):
        return None
    coding = _coding(quotient[1], value[step.operands[0]], value.dtype)
    return (quotient[0], coding) if coding else None


def dequantised(value: Value) -> tuple[Value, Coding] | None:
    """The bytes that these float32 values stand for, and how."""
    if value.is_constant and isinstance(value.operation, Reshape | Transpose):
        return _viewed(value)
    product = arguments(value, "mul")
    difference = arguments(product[0], "sub") if product else ()
    stored = uncast(difference[0], F32) if difference else None
    if stored is None or stored.dtype not in BYTES or stored.shape != value.shape:
        return None
    coding = _coding(product[1], difference[1], stored.dtype)
    return (stored, coding) if coding else None


def uniformly_dequantised(value: Value) -> tuple[Value, Coding] | None:
    found = dequantised(value)
    return found if found and found[1].is_uniform else None


def uncast(value: Value, dtype: DType) -> Value | None:
    """The source of a value that only converts it to that type."""
    operation = value.operation
    is_cast = isinstance(operation, Elementwise) and not operation.post_ops
    return value["src"] if is_cast and value.dtype == dtype else None


def all_bytes(dtype: DType) -> NDArray[Any]:
    """Each value of the type, in rising order."""
    limits = np.iinfo(dtype)
    return np.arange(limits.min, limits.max + 1).astype(dtype)


def _viewed(value: Value) -> tuple[Value, Coding] | None:
    """As `dequantised`, for a view of constant weights, such as Gemm's transpose."""
    found = dequantised(value["src"])
    if found is None:
        return None
    stored, coding = found
    view = value.operation
    if isinstance(view, Reshape):
        return (ops.reshape(stored, view.shape), coding) if coding.is_uniform else None
    scale, zero_point = (
        aligned(factor, value.rank).transpose(view.order) if factor.ndim else factor
        for factor in coding
    )
    return ops.transpose(stored, view.order), Coding(scale, zero_point)


def aligned(factor: NDArray[Any], rank: int) -> NDArray[Any]:
    """With the leading axes that broadcasting to that rank would add."""
    return factor.reshape((1,) * (rank - factor.ndim) + factor.shape)


def _coding(scale: Value, zero_point: Value, dtype: DType) -> Coding | None:
    if not all(each.is_constant and each.dtype == F32 for each in (scale, zero_point)):
        return None
    scales = _collapsed(scale)
    zeros = _collapsed(zero_point)
    sizes = np.abs(scales)
    is_moderate = np.all((sizes >= _SMALLEST_SCALE) & (sizes <= _LARGEST_SCALE))
    if not (scales.size and is_moderate and np.isin(zeros, all_bytes(dtype)).all()):
        return None
    return Coding(scales, zeros.astype(dtype))


def _collapsed(factor: Value) -> NDArray[Any]:
    """A scalar, if all its elements are the same."""
    data = np.asarray(data_of(ops.unexpanded(factor)))
    return np.array(data.flat[0]) if data.size and np.all(data == data.flat[0]) else data
