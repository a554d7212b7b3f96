"""DLPack capsules, both ways.

NumPy builds and owns the capsules that we export. We then patch the fields that it cannot express.
"""

import ctypes
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._problems.types import BF16, BOOL, DType

CPU, ONEAPI = 1, 14  # DLDeviceType
_HOST_READABLE = (CPU, 3, 11, 13)  # also CUDA's and ROCm's pinned memory, and CUDA's managed memory
_BFLOAT = 4  # DLDataTypeCode
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", _BFLOAT: "bfloat", 5: "complex"}
_BOOL = 6
_READ_ONLY = 1  # DLPACK_FLAG_BITMASK_READ_ONLY
_IS_COPIED = 2  # DLPACK_FLAG_BITMASK_IS_COPIED


class _TensorHead(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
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
    tensor, versioned = _contents(capsule)
    if versioned and copied:
        versioned.flags |= _IS_COPIED
    tensor.device_type, tensor.device_id = device
    if is_bfloat:
        tensor.type_code = _BFLOAT
    return capsule


class CapsuleView(NamedTuple):
    """What a capsule describes. Its memory lasts as long as the capsule."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in elements; None is row-major
    dtype: DType
    read_only: bool


def read(capsule: Any) -> CapsuleView:
    """The capsule is not marked as consumed, so its own destructor releases the memory."""
    tensor, versioned = _contents(capsule)
    return CapsuleView(
        (tensor.data or 0) + tensor.byte_offset,
        tuple(tensor.shape[: tensor.ndim]),
        tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        _type_of(tensor),
        bool(versioned and versioned.flags & _READ_ONLY),
    )


def host_view(name: str, obj: Any) -> NDArray[Any]:
    """An array on the memory of a DLPack object. Unlike `numpy.from_dlpack`, it knows bfloat16."""
    try:
        capsule = obj.__dlpack__(max_version=(1, 0))
    except TypeError:  # it is older than versioned capsules
        capsule = obj.__dlpack__()
    if (device_type := _contents(capsule)[0].device_type) not in _HOST_READABLE:
        raise BufferError(
            f"{name} is on a DLPack device of type {device_type}, which dnnlpy cannot read; "
            "copy it to the host"
        )
    view = read(capsule)
    if 0 in view.shape:  # it may have no address
        return np.empty(view.shape, view.dtype)
    interface = {
        "version": 3,
        "data": (view.pointer, view.read_only),
        "shape": view.shape,
        "strides": view.strides and tuple(stride * view.dtype.itemsize for stride in view.strides),
        "typestr": f"|V{view.dtype.itemsize}",  # the interface has no name for bfloat16
    }
    # The array keeps this object, and with it the capsule and the memory.
    described = SimpleNamespace(__array_interface__=interface, capsule=capsule)
    return np.asarray(described).view(view.dtype)


def _contents(capsule: Any) -> tuple[_TensorHead, _VersionedHead | None]:
    """The older kind of capsule has only the tensor."""
    name = _name_of(capsule)
    if name == b"dltensor":
        return _TensorHead.from_address(_pointer_of(capsule, name)), None
    head = _VersionedHead.from_address(_pointer_of(capsule, b"dltensor_versioned"))
    if head.version[0] != 1:
        raise BufferError(f"the capsule is of DLPack {head.version[0]}, and dnnlpy reads DLPack 1")
    return head.tensor, head


def _type_of(tensor: _TensorHead) -> DType:
    if tensor.lanes == 1 and (tensor.type_code, tensor.bits) == (_BOOL, 8):
        return BOOL
    name = f"{_TYPE_NAMES.get(tensor.type_code)}{tensor.bits}"
    if tensor.lanes != 1 or name not in np.sctypeDict:
        raise TypeError(
            f"NumPy has no type for DLPack's code {tensor.type_code} with {tensor.bits} bits and "
            f"{tensor.lanes} lanes"
        )
    return np.dtype(name)
