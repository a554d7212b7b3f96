"""The table of element types, and the rules that give the type of a sum and of a result."""

from typing import Any, NamedTuple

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
U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)
# Kernels only move these, as bytes. The ONNX front end converts them with other operations.
FLOAT8: tuple[DType, ...] = tuple(
    np.dtype(getattr(ml_dtypes, f"float8_{name}"))
    for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
)


class ElementType(NamedTuple):
    """A row of the table of types."""

    dtype: DType
    benchdnn: str | None  # its name in batch files and tuning keys
    scalar: str  # the IR's scalar that holds it
    opencl: str
    sums: DType  # the type in which its products are summed
    # If OpenCL C cannot convert it: the macro of `kernels/convert.cl` that does, through float.
    conversions: str | None = None


# Halves are kept as their bits, so that no kernel needs an extension to read them.
ELEMENT_TYPES = (
    ElementType(F32, "f32", "f32", "float", F32),
    ElementType(F64, "f64", "f64", "double", F64),
    ElementType(F16, "f16", "f16", "ushort", F32, "DN_HALVES"),
    ElementType(BF16, "bf16", "bf16", "ushort", F32, "DN_HALVES"),
    ElementType(S8, "s8", "s8", "char", S32),
    ElementType(U8, "u8", "u8", "uchar", S32),
    ElementType(S32, "s32", "s32", "int", F64),
    ElementType(S64, None, "s64", "long", F64),
    ElementType(S16, None, "s16", "short", F32),
    ElementType(U16, None, "u16", "ushort", F32),
    ElementType(BOOL, None, "u8", "uchar", F32),
    ElementType(U32, None, "u32", "uint", F64),
    ElementType(U64, None, "u64", "ulong", F64),
    *(ElementType(dtype, None, "u8", "uchar", F32) for dtype in FLOAT8),
)
_SUMS = {row.dtype: row.sums for row in ELEMENT_TYPES}

BY_NAME = {row.benchdnn: row.dtype for row in ELEMENT_TYPES if row.benchdnn}
NAMES = {dtype: name for name, dtype in BY_NAME.items()}
FLOATS = tuple(row.dtype for row in ELEMENT_TYPES if "f" in row.scalar)
BYTES = (S8, U8)
RESULTS = (*BY_NAME.values(), S16, U16)
SOURCES = (*RESULTS, BOOL)  # what a layer's first array may be, and a pooling's result
READABLE = (*SOURCES, S64)  # what its other arrays may be
ALL = tuple(row.dtype for row in ELEMENT_TYPES)  # what an array or an ONNX tensor may be
NUMERIC = tuple(dtype for dtype in ALL if dtype not in FLOAT8)  # what a filter reads and writes
STORED = tuple(dtype for dtype in NUMERIC if dtype not in (U32, U64))  # what a public map does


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


def default_result(src: DType, weights: DType, scaled: bool) -> DType:
    if src in FLOATS:
        return src
    if src in BYTES:
        return S32 if weights in BYTES and not scaled else F32
    return _SUMS[src]


def sum_type(src: DType, weights: DType, dst: DType) -> DType:
    """The type in which products of `src` and `weights` are summed, for a result of type `dst`."""
    if src in FLOATS or (src in BYTES and weights in BYTES):
        return _SUMS[src]
    if src in BYTES and weights in FLOATS:
        return F32
    is_exact = weights not in FLOATS and dst not in FLOATS  # float32 would lose the low bits
    return F64 if is_exact or src == S32 or dst in (S32, F64) else F32
