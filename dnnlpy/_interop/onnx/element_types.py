"""ONNX's element types, by the numbers and names that its standard fixes."""

import ml_dtypes
import numpy as np

from ..._problems.errors import UnsupportedError
from ..._problems.types import DType

# Each type's name in ONNX and, if dnnlpy has it, in NumPy. Its place is its number.
_STANDARD = (
    ("undefined", None), ("float", "float32"), ("uint8", "uint8"), ("int8", "int8"),
    ("uint16", "uint16"), ("int16", "int16"), ("int32", "int32"), ("int64", "int64"),
    ("string", None), ("bool", "bool"), ("float16", "float16"), ("double", "float64"),
    ("uint32", "uint32"), ("uint64", "uint64"), ("complex64", None), ("complex128", None),
    ("bfloat16", "bfloat16"), ("float8e4m3fn", "float8_e4m3fn"),
    ("float8e4m3fnuz", "float8_e4m3fnuz"), ("float8e5m2", "float8_e5m2"),
    ("float8e5m2fnuz", "float8_e5m2fnuz"), ("uint4", None), ("int4", None), ("float4e2m1", None),
    ("float8e8m0", "float8_e8m0fnu"), ("uint2", None), ("int2", None),
    ("float6e2m3", None), ("float6e3m2", None),
)  # fmt: skip
_TYPES = {code: np.dtype(name) for code, (_, name) in enumerate(_STANDARD) if name}
TYPE_CODES: dict[DType, int] = {dtype: code for code, dtype in _TYPES.items()}
TYPE_NAMES = {code: name for code, (name, _) in enumerate(_STANDARD)}

# Only initializers may have these types, and only a few operators take them.
INT4, UINT4 = NIBBLES = (np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4))


def element_type(code: int) -> DType:
    if code in _TYPES:
        return _TYPES[code]
    if code <= 0:
        raise ValueError(f"{code} does not name an element type")
    raise UnsupportedError(f"the type {TYPE_NAMES.get(code, code)}")
