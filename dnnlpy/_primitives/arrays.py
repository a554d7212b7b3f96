"""Users' arrays of every kind, taken in as NumPy arrays or `Array`s and handed back in kind."""

import ctypes
import functools
import math
import reprlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._problems import arguments, torch_views, types
from .._problems.tensor import Spec, dense_strides
from .._runtime import array as usm
from .._runtime import discovery, dlpack, foreign
from .._runtime.array import AnyArray, Array
from .._runtime.machine import memory_bytes

_CACHE_LINE = 64
_UNALIGNED_BYTES = 4096  # aligning so small an array takes longer than it saves
_EXACT_IN_FLOAT64 = 2**53  # every integer up to this size


def view(name: str, obj: Any) -> AnyArray:
    """An array on the object's own memory, where it has any. Do not keep a tensor's view."""
    if type(obj) is np.ndarray or isinstance(obj, Array):
        return obj
    if torch_views.is_tensor(obj):
        return foreign.borrow(name, obj) if obj.is_xpu else torch_views.view(name, obj)
    if _is_usm(obj):
        return usm.borrow(obj)
    if foreign.is_oneapi(obj):
        return foreign.borrow(name, obj)
    if isinstance(obj, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; fill it first")
    if hasattr(obj, "__dlpack__") and not hasattr(obj, "__array__"):
        return dlpack.host_view(name, obj)
    obj = torch_views.with_views(name, obj)
    try:
        return np.asarray(obj)
    except (ValueError, TypeError) as error:
        if hasattr(obj, "__dlpack__"):  # its `__array__` may only lack a type, such as bfloat16
            return dlpack.host_view(name, obj)
        raise ValueError(f"{name} is not an array: {error}") from None


def readable(name: str, obj: Any, kept: tuple[types.DType, ...] = types.READABLE) -> AnyArray:
    """A view if the array is aligned and of a `kept` type, and otherwise a copy that is."""
    array = view(name, obj)
    if array.dtype in kept and _is_aligned(array):
        return array
    dtype = array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype
    if dtype not in kept:
        if not (np.can_cast(dtype, types.F64) or dtype.kind == "f"):
            found = (
                f"has type {dtype}"
                if array.ndim
                else f"is {reprlib.repr(np.asarray(array).item())}"
            )
            raise TypeError(f"{name} {found}; it must be an array of real numbers")
        dtype = types.S32 if np.can_cast(dtype, types.S32) else types.F64
    return _beside(array, np.asarray(array).astype(dtype))


def stored(name: str, obj: Any) -> AnyArray:
    """As `readable`, but any type that kernels can load is kept, and no integer is rounded."""
    array = view(name, obj)
    if array.dtype.kind == "u":  # int64 is kept, so only uint64 can be rounded
        _require_exact_in_float64(name, array)
    return readable(name, array, types.STORED)


def source(name: str, obj: Any, exact: bool = False) -> AnyArray:
    """A layer's first array. Its type decides the arithmetic, so only lists and int64 convert.

    They become float64. With `exact`, an integer that this would round is refused.
    """
    array = view(name, obj)
    if array.dtype in types.SOURCES and _is_aligned(array) and not isinstance(obj, list | tuple):
        return array
    result = readable(name, array)
    if result.dtype == types.S64 or isinstance(obj, list | tuple):
        if exact:
            _require_exact_in_float64(name, array)
        return _beside(result, np.asarray(result, types.F64))
    if array.dtype.newbyteorder("=").name != result.dtype.name:
        types.require(name, array.dtype, types.SOURCES)
    return result


def writable(out: Any) -> tuple[AnyArray, ...]:
    """The arrays of an `out` argument."""
    if out is None:
        return ()
    arrays = []
    for obj in out if isinstance(out, tuple | list) else (out,):
        on_host = isinstance(obj, np.ndarray) or torch_views.is_tensor(obj)
        if not (on_host or isinstance(obj, Array) or _is_usm(obj) or foreign.is_oneapi(obj)):
            raise TypeError(f"out must be an array that can be written, not {type(obj).__name__}")
        array = view("out", obj)
        if not (array._writable if isinstance(array, Array) else array.flags.writeable):
            raise ValueError("out is read-only")
        if not (array.dtype.isnative and _is_aligned(array)):
            raise ValueError("out must be aligned to its elements, and in the machine's byte order")
        if torch_views.is_tensor(obj):
            torch_views.announce_write(obj)
        arrays.append(array)
    return tuple(arrays)


def like(example: Any, result: AnyArray) -> Any:
    """`result`, as the same kind of array as `example`."""
    if isinstance(result, Array):
        if torch_views.is_tensor(example) and example.is_xpu:
            return sys.modules["torch"].from_dlpack(result)
        if not is_dpnp(example):
            return result
        if result.dtype == types.BF16:
            raise TypeError("dtype is bfloat16, which dpnp lacks; pass dnnlpy.asarray(x) instead")
        dpnp = sys.modules["dpnp"]
        shared = usm.usm_ndarray(result)
        return dpnp.asarray(shared) if isinstance(example, dpnp.ndarray) else shared
    return torch_views.as_tensor(result) if torch_views.is_tensor(example) else result


def in_kind(example: Any, results: Sequence[AnyArray]) -> Any:
    """New results as the same kind of array as `example`: one array, or a tuple of several."""
    converted = tuple(like(example, result) for result in results)
    wait_for_dpnp(converted[0], results[0])
    return converted if len(converted) > 1 else converted[0]


def wait_for_dpnp(returned: Any, result: AnyArray) -> None:
    """Waits on our own queue.

    dpnp would wait on another, and the CPU runtime would then leave the waiting thread's core idle.
    """
    if isinstance(result, Array) and is_dpnp(returned) and result.device._reads_host:
        result._memory.stream.wait()


def is_dpnp(obj: Any) -> bool:
    return type(obj).__module__.startswith("dpnp")


def require_room(spec: Spec) -> None:
    """Refuses an array larger than memory. Linux would grant it, and kill the process later."""
    size = math.prod(spec.shape) * spec.dtype.itemsize
    if size > memory_bytes():
        raise MemoryError(
            f"an array of shape {spec.shape} needs {size} bytes, and there are {memory_bytes()}"
        )


def allocator(spec: Spec, place: Any) -> Callable[[], AnyArray]:
    """Makes results beside `place` if that is an `Array`, else on the host and of its kind."""
    if isinstance(place, Array):
        return usm.allocator_beside(spec, place)
    return host_allocator(spec, place)


def host_empty(spec: Spec) -> NDArray[Any]:
    return host_allocator(spec)()


def host_allocator(spec: Spec, example: Any = None) -> Callable[[], NDArray[Any]]:
    """Makes arrays that are aligned to a cache line, so that vectors do not straddle two.

    If `example` is a tensor, PyTorch allocates them, and `like` then needs no copy.
    """
    if torch_views.is_tensor(example):
        return torch_views.allocator(spec)
    if spec.layout == "plain":
        return aligned_allocator(spec.shape, spec.dtype)
    strides = tuple(stride * spec.dtype.itemsize for stride in dense_strides(spec))
    return aligned_allocator(spec.shape, spec.dtype, strides)


def aligned_allocator(
    shape: tuple[int, ...], dtype: types.DType, strides: tuple[int, ...] | None = None
) -> Callable[[], NDArray[Any]]:
    """Makes dense NumPy arrays, which are row-major unless there are `strides`, in bytes."""
    size = math.prod(shape) * dtype.itemsize + _CACHE_LINE
    # `np.empty` would give an array with no elements strides of 0, unlike those of its layout.
    if _CACHE_LINE < size <= _UNALIGNED_BYTES and strides is None:
        return functools.partial(np.empty, shape, dtype)

    def allocate() -> Any:  # a subscripted type would be worked out anew for each allocator
        raw = np.empty(size, types.U8)
        address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))  # quicker than .ctypes
        return np.ndarray(shape, dtype, raw, -address % _CACHE_LINE, strides)

    return allocate


def asarray(obj: Any, *, device: Any = None, usm_type: str | None = None) -> Any:
    """`obj` as an `Array` in the same layout. USM is shared unless it has to move.

    On the reference there is no USM, and the result is a copy in a NumPy array.
    """
    wanted = _usm_type(usm_type)
    array = view("obj", obj)
    if isinstance(array, Array):
        wanted = usm_type or array.usm_type
    place = locate(device, [array])
    if isinstance(array, Array) and (place, wanted) == (array.device, array.usm_type):
        return array
    if array.dtype.kind == "u":  # uint64 becomes float64
        _require_exact_in_float64("obj", array)
    host = np.asarray(readable("obj", array))
    return usm.upload(host, place, wanted) if place else host.copy(order="K")


def empty(
    shape: Any,
    dtype: Any,
    *,
    layout: str = "plain",
    device: Any = None,
    usm_type: str | None = None,
) -> Any:
    """An `Array` whose values are not set. On the reference it is a NumPy array."""
    spec = Spec(shape, dtype, layout)
    wanted = _usm_type(usm_type)
    require_room(spec)
    place = locate(device, [])
    return usm.allocate(spec, place, wanted) if place else host_empty(spec)


def locate(device: Any, data: Iterable[Any]) -> discovery.Device | None:
    """The device that was asked for, else the one where the data lives. None is the reference."""
    resident = next((array for array in data if isinstance(array, Array)), None)
    if resident is None:
        found = discovery.resolve(device)
        return found and discovery.for_host_data(found)
    home = resident.device
    if device is None:
        return home
    found = discovery.resolve(device)
    # A filter or a device names no context, so the data stays in the context that it has.
    same = found and found.queue.sycl_device == home.queue.sycl_device
    return home if same and found and found._users_queue is None else found


def _require_exact_in_float64(name: str, array: AnyArray) -> None:
    if array.dtype.kind not in "iu" or array.dtype.itemsize < 8:
        return
    host = np.asarray(array)
    large = host[(host > _EXACT_IN_FLOAT64) | (host < -_EXACT_IN_FLOAT64)]
    # The type's largest values round up to a float that cannot be cast back.
    highest = np.nextafter(float(np.iinfo(host.dtype).max), 0)
    rounded = large[np.minimum(large.astype(types.F64), highest).astype(host.dtype) != large]
    if rounded.size:
        raise ValueError(
            f"{name} holds {rounded[0]}, which float64 cannot hold, and {host.dtype.name} is "
            "computed as float64 here; to accept the rounding, convert it to float64 yourself"
        )


def _beside(array: AnyArray, host: NDArray[Any]) -> AnyArray:
    """`host`, moved to where `array` lives."""
    return usm.upload(host, array.device, array.usm_type) if isinstance(array, Array) else host


def _usm_type(usm_type: str | None) -> str:
    return "device" if usm_type is None else arguments.choice("usm_type", usm_type, usm.USM_TYPES)


def _is_aligned(array: AnyArray) -> bool:
    if isinstance(array, Array):
        return array._pointer % array.dtype.itemsize == 0
    return array.flags.aligned


def _is_usm(obj: Any) -> bool:
    """Looks at the class first, because reading the attribute of an instance may be slow."""
    return any(hasattr(holder, "__sycl_usm_array_interface__") for holder in (type(obj), obj))
