"""Other libraries' USM, taken through DLPack with no copy: above all PyTorch's `xpu` tensors."""

import ctypes
import sys
from types import SimpleNamespace
from typing import Any

from .._problems import torch_views
from .._problems.errors import DeviceError
from .._problems.tensor import Spec
from . import array as usm
from . import discovery, dlpack, dpctl_memory, loader
from .array import Array
from .stream import stream_of

_QUEUE_CAPSULE = b"SyclQueueRef"  # a capsule keeps the pointer to its name, so this must last
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


def is_oneapi(obj: Any) -> bool:
    """Whether it offers memory of a SYCL device through DLPack."""
    return hasattr(obj, "__dlpack_device__") and obj.__dlpack_device__()[0] == dlpack.ONEAPI


def borrow(name: str, obj: Any) -> Array:
    """An array on the memory of an `xpu` tensor, or of an object for which `is_oneapi` holds."""
    loader.require_unforked()
    if loader.dpctl() is None:
        raise DeviceError(f"{name} is on a SYCL device, but dpctl did not load; use a host copy")
    queue, capsule = _of_tensor(name, obj) if torch_views.is_tensor(obj) else _of_other(name, obj)
    view = dlpack.read(capsule)
    if 0 in view.shape:  # it may have no address
        return usm.allocate(Spec(view.shape, view.dtype), discovery.of_queue(queue))
    interface = dpctl_memory.interface(view.pointer, queue, view.read_only)
    interface |= {"shape": view.shape, "strides": view.strides, "typestr": view.dtype}
    try:
        return usm.borrow(SimpleNamespace(__sycl_usm_array_interface__=interface, owner=capsule))
    except ValueError:
        raise DeviceError(
            f"{name} is not memory of the SYCL context in which dnnlpy sees its device. Both "
            "libraries must load the same libsycl.so, and DLPack can only pass memory of a "
            "platform's default context. Copy it to the host instead."
        ) from None


def _of_tensor(name: str, tensor: Any) -> tuple[Any, Any]:
    """PyTorch's DLPack orders no work on `xpu`, so calls are fenced with its current stream."""
    torch = sys.modules["torch"]
    torch_views.refuse_dual(name, tensor)
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} is a {tensor.layout} tensor; use a dense one")
    address = torch.xpu.current_stream(tensor.device).sycl_queue
    queue = loader.dpctl().SyclQueue(_new_capsule(address, _QUEUE_CAPSULE, None))
    return queue, tensor.detach().resolve_neg().__dlpack__()


def _of_other(name: str, obj: Any) -> tuple[Any, Any]:
    dpctl = loader.dpctl()
    devices = dpctl.get_devices()
    number = obj.__dlpack_device__()[1]
    if not 0 <= number < len(devices):
        raise DeviceError(f"{name} is on SYCL device {number}, but dnnlpy sees {len(devices)}")
    queue = dpctl.get_device_cached_queue(devices[number])
    try:
        return queue, obj.__dlpack__(stream=stream_of(queue).queue, max_version=(1, 0))
    except TypeError:  # it takes no queue, or is older than versioned capsules
        return queue, obj.__dlpack__()
