"""The bridge from NumPy's types to the IR's, and from those to OpenCL C's."""

from .._problems import types
from ..ir._types import Scalar

SCALARS = {
    types.F32: Scalar.F32,
    types.F64: Scalar.F64,
    types.F16: Scalar.F16,
    types.BF16: Scalar.BF16,
    types.S8: Scalar.S8,
    types.U8: Scalar.U8,
    types.S32: Scalar.S32,
    types.S64: Scalar.S64,
    types.S16: Scalar.S16,
    types.U16: Scalar.U16,
    types.BOOL: Scalar.U8,
}

# Halves are kept as their bits, so that no kernel needs an extension to read them.
OPENCL = {
    Scalar.BOOL: "int",
    Scalar.S8: "char",
    Scalar.U8: "uchar",
    Scalar.S16: "short",
    Scalar.U16: "ushort",
    Scalar.S32: "int",
    Scalar.U32: "uint",
    Scalar.S64: "long",
    Scalar.F16: "ushort",
    Scalar.BF16: "ushort",
    Scalar.F32: "float",
    Scalar.F64: "double",
}

# For the `struct` module, which lays out a kernel's scalar arguments.
STRUCT_CODES = {Scalar.S32: "i", Scalar.S64: "q", Scalar.F32: "f", Scalar.F64: "d"}
