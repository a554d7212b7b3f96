"""DLPack capsules. NumPy builds and owns them; two fields that it cannot express are set after."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._problems.types import BF16

CPU, ONEAPI = 1, 14  # DLDeviceType
_BFLOAT = 4  # DLDataTypeCode
_VERSIONED_HEADER = 32  # bytes before the tensor: version, manager, deleter and flags


class _TensorHead(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(view: NDArray[Any], device: tuple[int, int], max_version: tuple[int, int] | None) -> Any:
    is_bfloat = view.dtype == BF16
    capsule = (view.view(np.uint16) if is_bfloat else view).__dlpack__(max_version=max_version)
    name = _name_of(capsule)
    offset = _VERSIONED_HEADER if name == b"dltensor_versioned" else 0
    tensor = _TensorHead.from_address(_pointer_of(capsule, name) + offset)
    tensor.device_type, tensor.device_id = device
    if is_bfloat:
        tensor.type_code = _BFLOAT
    return capsule
