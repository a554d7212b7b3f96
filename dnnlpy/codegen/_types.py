"""The table of element types, indexed as generators and the emitter need it."""

from .._problems.types import ELEMENT_TYPES
from ..ir._types import Scalar

SCALARS = {row.dtype: Scalar(row.scalar) for row in ELEMENT_TYPES}
# The IR's BOOL is a condition, which no array holds.
OPENCL = {Scalar.BOOL: "int"} | {Scalar(row.scalar): row.opencl for row in ELEMENT_TYPES}
CONVERSIONS = {Scalar(row.scalar): row.conversions for row in ELEMENT_TYPES if row.conversions}

# For the `struct` module, which lays out a kernel's scalar arguments.
STRUCT_CODES = {Scalar.S32: "i", Scalar.U32: "I", Scalar.S64: "q", Scalar.U64: "Q"}
STRUCT_CODES |= {Scalar.F32: "f", Scalar.F64: "d"}
