"""Element types, and the rules that give the type of a sum and of a result."""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
S8: DType = np.dtype(np.int8)
U8: DType = np.dtype(np.uint8)
S32: DType = np.dtype(np.int32)
S64: DType = np.dtype(np.int64)
S16: DType = np.dtype(np.int16)
U16: DType = np.dtype(np.uint16)
BOOL: DType = np.dtype(np.bool_)  # a byte that is 0 or 1

BY_NAME = {"f32": F32, "f64": F64, "f16": F16, "bf16": BF16, "s8": S8, "u8": U8, "s32": S32}
NAMES = {dtype: name for name, dtype in BY_NAME.items()}
FLOATS = (F32, F64, F16, BF16)
BYTES = (S8, U8)
RESULTS = tuple(BY_NAME.values())
READABLE = (*RESULTS, S64)  # what a layer's operands may be
STORED = (*READABLE, S16, U16, BOOL)  # what a kernel can load and store


def require(name: str, dtype: DType, allowed: tuple[DType, ...]) -> None:
    if dtype not in allowed:
        listed = ", ".join(map(str, allowed))
        raise TypeError(f"{name} has type {dtype}; it must be one of {listed}")


def parse(dtype: Any, allowed: tuple[DType, ...] = RESULTS) -> DType:
    """The `dtype` argument, which may also be a type of PyTorch's."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    try:
        parsed: DType = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"dtype={dtype!r} does not name an element type") from None
    require("dtype", parsed, allowed)
    return parsed


def sum_type(src: DType, weights: DType, names: tuple[str, str]) -> DType:
    """The type in which products of `src` and `weights` are summed."""
    require(names[0], src, FLOATS + BYTES)
    if src in FLOATS:
        return F64 if src == F64 else F32
    require(f"with an 8-bit {names[0]}, {names[1]}", weights, BYTES + FLOATS)
    return S32 if weights in BYTES else F32


def default_result(src: DType, summed: DType, scaled: bool) -> DType:
    if src in FLOATS:
        return src
    return S32 if summed == S32 and not scaled else F32
