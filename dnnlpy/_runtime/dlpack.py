"""DLPack capsules. NumPy builds and owns them; what it cannot express is filled in after."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._problems.types import BF16

CPU, ONEAPI = 1, 14  # DLDeviceType
_BFLOAT = 4  # DLDataTypeCode
_IS_COPIED = 2  # DLPACK_FLAG_BITMASK_IS_COPIED


class _TensorHead(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


class _VersionedHead(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _TensorHead),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(
    view: NDArray[Any], device: tuple[int, int], max_version: tuple[int, int] | None, copied: bool
) -> Any:
    """A capsule of `view`, whose memory is on `device`. `copied` says that nobody else has it."""
    is_bfloat = view.dtype == BF16
    capsule = (view.view(np.uint16) if is_bfloat else view).__dlpack__(max_version=max_version)
    name = _name_of(capsule)
    if name == b"dltensor_versioned":
        head = _VersionedHead.from_address(_pointer_of(capsule, name))
        head.flags |= _IS_COPIED if copied else 0
        tensor = head.tensor
    else:  # the older kind of capsule has no flags
        tensor = _TensorHead.from_address(_pointer_of(capsule, name))
    tensor.device_type, tensor.device_id = device
    if is_bfloat:
        tensor.type_code = _BFLOAT
    return capsule
