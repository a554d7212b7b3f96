"""Users' arrays of every kind, taken in as NumPy arrays or `Array`s and handed back in kind."""

import math
import os
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._problems import arguments, types
from .._problems.tensor import Spec, dense_strides
from .._runtime import array as usm
from .._runtime import discovery
from .._runtime.array import AnyArray, Array

_CACHE_LINE = 64


def view(name: str, obj: Any) -> AnyArray:
    """The same memory, where the object has any."""
    if type(obj) is np.ndarray or isinstance(obj, Array):
        return obj
    if _is_torch(obj):
        return _from_torch(name, obj)
    if hasattr(obj, "__sycl_usm_array_interface__"):
        return usm.borrow(obj)
    if isinstance(obj, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; fill it first")
    if hasattr(obj, "__dlpack__") and not hasattr(obj, "__array__"):
        return np.from_dlpack(obj)
    try:
        return np.asarray(obj)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None


def readable(name: str, obj: Any) -> AnyArray:
    """A view, or a copy in a type and alignment that kernels can load."""
    array = view(name, obj)
    if array.dtype in types.READABLE and _is_aligned(array):
        return array
    dtype = array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype
    if dtype not in types.READABLE:
        if not (np.can_cast(dtype, types.F64) or dtype.kind == "f"):
            raise TypeError(f"{name} has type {dtype}; it must be an array of real numbers")
        dtype = types.S32 if np.can_cast(dtype, types.S32) else types.F64
    converted = np.asarray(array).astype(dtype)
    return usm.upload(converted, array.device) if isinstance(array, Array) else converted


def source(name: str, obj: Any) -> AnyArray:
    """A call's first array. Its type decides the arithmetic, so only lists and int64 convert."""
    array = view(name, obj)
    if array.dtype in types.RESULTS and _is_aligned(array) and not isinstance(obj, list | tuple):
        return array
    result = readable(name, array)
    if result.dtype == types.S64 or isinstance(obj, list | tuple):
        wide = np.asarray(result, types.F64)
        return usm.upload(wide, result.device) if isinstance(result, Array) else wide
    if array.dtype.newbyteorder("=").name != result.dtype.name:
        types.require(name, array.dtype, types.RESULTS)
    return result


def writable(out: Any) -> tuple[AnyArray, ...]:
    """The arrays of an `out` argument."""
    if out is None:
        return ()
    arrays = []
    for obj in out if isinstance(out, tuple | list) else (out,):
        if not (isinstance(obj, np.ndarray | Array) or _is_torch(obj) or _is_usm(obj)):
            raise TypeError(f"out must be an array that can be written, not {type(obj).__name__}")
        array = view("out", obj)
        if not (array._writable if isinstance(array, Array) else array.flags.writeable):
            raise ValueError("out is read-only")
        if not (array.dtype.isnative and _is_aligned(array)):
            raise ValueError("out must be aligned to its elements, and in the machine's byte order")
        if _is_torch(obj):
            _announce_write(obj)
        arrays.append(array)
    return tuple(arrays)


def like(example: Any, result: AnyArray) -> Any:
    """`result`, as the same kind of array as `example`."""
    if isinstance(result, Array):
        if not type(example).__module__.startswith("dpnp"):
            return result
        dpnp = sys.modules["dpnp"]
        result._memory.lent = True
        interface = SimpleNamespace(
            __sycl_usm_array_interface__=usm.usm_interface(result), of=result
        )
        shared = dpnp.tensor.asarray(interface)
        return dpnp.asarray(shared) if isinstance(example, dpnp.ndarray) else shared
    if _is_torch(example):
        torch = sys.modules["torch"]
        if result.dtype == types.BF16:
            return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(result)
    return result


def require_room(spec: Spec) -> None:
    size = math.prod(spec.shape) * spec.dtype.itemsize
    pages = os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 0
    if size > (pages * os.sysconf("SC_PAGE_SIZE") if pages else sys.maxsize):
        raise MemoryError(f"an array of shape {spec.shape} needs {size} bytes, more than there are")


def host_empty(spec: Spec) -> NDArray[Any]:
    """Aligned to a cache line, so that vectors do not straddle two."""
    size = spec.dtype.itemsize
    raw = np.empty(math.prod(spec.shape) * size + _CACHE_LINE, np.uint8)
    strides = tuple(stride * size for stride in dense_strides(spec))
    return np.ndarray(spec.shape, spec.dtype, raw, -raw.ctypes.data % _CACHE_LINE, strides)


def asarray(obj: Any, *, device: Any = None, usm_type: str | None = None) -> Any:
    """`obj` as an `Array` in the same layout. USM is shared unless it has to move.

    On the reference there is no USM, and the result is a NumPy array.
    """
    wanted = _usm_type(usm_type)
    array = view("obj", obj)
    if isinstance(array, Array):
        place = array.device if device is None else discovery.resolve(device)
        own = array._memory.stream.queue.sycl_device
        named = isinstance(device, str) and place and place.queue.sycl_device == own
        if named or (place and place._stream is array._memory.stream):
            if usm_type in (None, array.usm_type):
                return array
        wanted = usm_type or array.usm_type
    else:
        place = discovery.resolve(device)
    host = np.asarray(readable("obj", array))
    return usm.upload(host, discovery.for_host_data(place), wanted) if place else host


def empty(
    shape: Any,
    dtype: Any,
    *,
    layout: str = "plain",
    device: Any = None,
    usm_type: str | None = None,
) -> Any:
    """An `Array` whose values are not set. On the reference it is a NumPy array."""
    spec, wanted = Spec(shape, dtype, layout), _usm_type(usm_type)
    require_room(spec)
    place = discovery.resolve(device)
    return usm.allocate(spec, discovery.for_host_data(place), wanted) if place else host_empty(spec)


def _usm_type(usm_type: str | None) -> str:
    return "device" if usm_type is None else arguments.choice("usm_type", usm_type, usm.USM_TYPES)


def _is_aligned(array: AnyArray) -> bool:
    if isinstance(array, Array):
        return array._pointer % array.dtype.itemsize == 0
    return array.flags.aligned


def _is_usm(obj: Any) -> bool:
    return hasattr(obj, "__sycl_usm_array_interface__")


def _is_torch(obj: Any) -> bool:
    return "torch" in sys.modules and isinstance(obj, sys.modules["torch"].Tensor)


def _from_torch(name: str, tensor: Any) -> NDArray[Any]:
    torch = sys.modules["torch"]
    if not tensor.is_cpu or tensor.layout != torch.strided:
        raise TypeError(
            f"{name} is a {tensor.layout} tensor on {tensor.device}; use a dense CPU one"
        )
    tensor = tensor.detach().resolve_neg()
    array: NDArray[Any]
    if tensor.dtype == torch.bfloat16:
        array = tensor.view(torch.int16).numpy().view(types.BF16)
    else:
        array = tensor.numpy()
    return array


def _announce_write(tensor: Any) -> None:
    """Autograd must learn that a tensor it may have saved has changed."""
    if tensor.is_neg():
        raise ValueError("out is a lazily negated tensor, which cannot be written in place")
    sys.modules["torch"].autograd.graph.increment_version(tensor)
