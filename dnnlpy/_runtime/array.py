"""Arrays in unified shared memory, and their traffic with the host."""

import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._problems import arguments
from .._problems.tensor import Spec, Tensor, dense_strides, tensor_of
from .._problems.types import DType
from . import discovery, dlpack, dpctl_memory, loader
from .discovery import Device
from .stream import stream_of

if TYPE_CHECKING:
    from .native import Memory

_Geometry = tuple[tuple[int, ...], tuple[int, ...], DType]  # shape, strides in bytes, type

USM_TYPES = ("device", "shared", "host")
_SMALLEST_ADOPTED = 2**16  # bytes


class Array:
    """An array on a SYCL device, from `asarray`, `empty` or a primitive. Strides count bytes."""

    __module__ = "dnnlpy"
    __slots__ = ("__weakref__", "_geometry", "_memory", "_pointer", "_writable")
    _geometry: _Geometry
    _memory: "Memory"
    _pointer: int
    _writable: bool

    def __init__(self) -> None:
        raise TypeError("make an Array with dnnlpy.asarray or dnnlpy.empty")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._geometry[0]

    @property
    def strides(self) -> tuple[int, ...]:
        return self._geometry[1]

    @property
    def dtype(self) -> DType:
        return self._geometry[2]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def usm_type(self) -> str:
        return self._memory.usm_type

    @property
    def device(self) -> Device:
        queue = self._memory.users_queue
        if queue is None:
            return discovery.own_device(self._memory.stream)
        return discovery.of_queue(queue)

    @property
    def sycl_queue(self) -> Any:
        """The queue that dpctl and dpnp know it by."""
        return self._memory.stream.queue_of(self._memory)

    @property
    def __sycl_usm_array_interface__(self) -> dict[str, Any]:
        """Waits for queued work. Strides and the offset count elements."""
        self._lend()
        view = _element_view(self)
        low = view.span[0]
        return dpctl_memory.interface(self._pointer + low, self.sycl_queue, not self._writable) | {
            "offset": -low // self.dtype.itemsize,
            "shape": self.shape,
            "strides": view.strides,
            "typestr": self.dtype.str,
        }

    @property
    def __usm_ndarray__(self) -> Any:
        """dpnp tries this first. Given only the interface, it mishandles offsets and size 0."""
        if "dpnp" not in sys.modules:
            raise AttributeError("__usm_ndarray__ is for dpnp, which is not imported")
        self._lend()
        return usm_ndarray(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """A copy on the host. With `copy=False` it is a view, where the host can read it."""
        self._memory.stream.wait(self._memory)
        if copy is False:
            if not self._on_host():
                raise ValueError(f"the host cannot read device memory on {self.device} in place")
            return np.asarray(_host_view(self, self._pointer, self), dtype, copy=False)
        if self._on_host():
            return np.array(_host_view(self, self._pointer, self), dtype)
        low, high = geometry(self).span
        raw = np.empty(high - low, np.uint8)
        self._memory.stream.copy(raw.ctypes.data, self._pointer + low, raw.size)
        return np.array(_host_view(self, raw.ctypes.data - low, raw), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if self.device._reads_host else self._oneapi_device()

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Waits for queued work, so the consumer's `stream` need not.

        Consumers mishandle negative strides, so an array that has one is copied.
        """
        device = self.__dlpack_device__() if dl_device is None else tuple(dl_device)
        to_host = device == (dlpack.CPU, 0)
        if not to_host and device != self._oneapi_device():
            raise BufferError(f"an array on {self.device} cannot go to DLPack device {dl_device}")
        unreadable = to_host and not self._on_host()
        view = _without_unused_signs(self)
        is_reversed = any(stride < 0 for stride in view.strides)
        if copy is False and unreadable:
            raise BufferError(f"the host cannot read device memory on {self.device} in place")
        if copy is False and is_reversed:
            raise BufferError(f"an array with negative strides {self.strides} must be copied")
        copied = bool(copy or unreadable or is_reversed)
        if to_host:
            return dlpack.export(view.__array__(copy=copied), (dlpack.CPU, 0), max_version, copied)
        if is_reversed:
            view = upload(np.asarray(view), self.device, self.usm_type)
        elif copied:
            view = duplicate(view)
        view._lend()
        view._memory.stream.wait(view._memory)
        described = _host_view(view, view._pointer, view)
        return dlpack.export(described, self._oneapi_device(), max_version, copied)

    def __reduce__(self) -> Any:
        raise TypeError("an Array's memory cannot be pickled; use numpy.asarray(array) for a copy")

    def __repr__(self) -> str:
        return f"<dnnlpy.Array {self.shape} {self.dtype} on {self.device.filter}>"

    def _on_host(self) -> bool:
        return self._memory.usm_type != "device" or self.device._reads_host

    def _lend(self) -> None:
        """From now on another library may queue work on this memory, so calls fence with it."""
        self._memory.stream.wait()
        self._memory.lent = True

    def _oneapi_device(self) -> tuple[int, int]:
        queue = self.sycl_queue
        if queue.sycl_context != queue.sycl_device.sycl_platform.default_context:
            raise BufferError("DLPack can only describe USM of its platform's default context")
        return dlpack.ONEAPI, queue.sycl_device.get_device_id()


AnyArray = NDArray[Any] | Array


def geometry(array: AnyArray) -> Tensor:
    return tensor_of(*_element_view(array))


def pointer_of(array: AnyArray) -> int:
    return array._pointer if isinstance(array, Array) else array.ctypes.data


def allocate(spec: Spec, device: Device, usm_type: str = "device") -> Array:
    return _allocate_view(Tensor(spec.shape, dense_strides(spec), spec.dtype), device, usm_type)


def allocator_beside(spec: Spec, other: Array) -> Callable[[], Array]:
    """Makes arrays on the queue and in the type of USM of `other`, without keeping it alive."""
    return _allocator(_in_bytes(Tensor(spec.shape, dense_strides(spec), spec.dtype)), other)


def allocator_like(dense: Array) -> Callable[[], Array]:
    return _allocator(dense._geometry, dense)


def _allocator(laid_out: _Geometry, other: Array) -> Callable[[], Array]:
    size = math.prod(laid_out[0]) * laid_out[2].itemsize
    stream = other._memory.stream
    usm_type = other._memory.usm_type
    queue = other._memory.users_queue
    return lambda: _array(*stream.allocate(size, usm_type, queue), laid_out)


def upload(host: NDArray[Any], device: Device, usm_type: str = "device") -> Array:
    """A dense copy on the device, with its axes in the same order in memory."""
    order = sorted(range(host.ndim), key=lambda axis: -abs(host.strides[axis]))
    if not host.transpose(order).flags.c_contiguous:
        host = host.copy(order="K")
    array = _allocate_view(_element_view(host), device, usm_type)
    array._memory.stream.copy(array._pointer, host.ctypes.data, host.nbytes)
    return array


def adopt(host: NDArray[Any], device: Device, copies_small: bool = True) -> Array:
    """A dense array that never changes again, as a program's constant.

    A device that reads the host needs no copy. A small array gets one, which aligns its vectors.
    """
    if not device._reads_host or (copies_small and host.nbytes < _SMALLEST_ADOPTED):
        return upload(host, device)
    memory = loader.native().Memory(device._stream, host, "host", host.nbytes, None)
    memory.lent = True  # so that it is never reused for another array
    return _array(host.ctypes.data, memory, (host.shape, host.strides, host.dtype), writable=False)


def duplicate(array: Array) -> Array:
    """A copy on the same device, with the same strides."""
    copy = _allocate_view(_element_view(array), discovery.own_device(array._memory.stream))
    _copy_span(copy._pointer, array)
    return copy


def stack(first: Array, arrays: list[AnyArray]) -> Array:
    """Arrays of one shape and type, copied into one on `first`'s device along a new first axis."""
    alike = [a for a in arrays if isinstance(a, Array) and a._memory.stream is first._memory.stream]
    if len(alike) < len(arrays) or any(array.strides != first.strides for array in alike):
        return upload(np.stack([np.asarray(array) for array in arrays]), first.device)
    shape, strides, dtype = geometry(first)
    low, high = geometry(first).span
    step = high - low
    whole = Tensor((len(arrays), *shape), (step // dtype.itemsize, *strides), dtype)
    stacked = _allocate_view(whole, first.device)
    for i, array in enumerate(alike):
        _copy_span(stacked._pointer + i * step, array)
    return stacked


def overwrite(array: Array, values: NDArray[Any]) -> None:
    """Writes host values into an array of any strides, and keeps what lies in its gaps."""
    stream = array._memory.stream
    low, high = geometry(array).span
    raw = np.empty(high - low, np.uint8)
    stream.wait(array._memory)
    stream.copy(raw.ctypes.data, array._pointer + low, raw.size)
    _host_view(array, raw.ctypes.data - low, raw)[...] = values
    stream.copy(array._pointer + low, raw.ctypes.data, raw.size)


def borrow(obj: Any) -> Array:
    """An array on the memory of anything that has `__sycl_usm_array_interface__`."""
    dpctl = loader.dpctl()
    loader.require_unforked()
    interface = obj.__sycl_usm_array_interface__
    shape = arguments.shape("shape", interface["shape"])
    dtype = np.dtype(interface["typestr"])
    strides = interface.get("strides") or dense_strides(Spec(shape, np.uint8))
    view = Tensor(shape, tuple(arguments.integer("strides", s) for s in strides), dtype)
    if len(view.strides) != len(shape) or dtype.hasobject or not dtype.itemsize:
        raise ValueError(f"__sycl_usm_array_interface__ describes no array of numbers: {interface}")
    start, read_only = interface["data"]
    queue = interface["syclobj"]
    if type(obj).__module__.startswith("dpnp"):
        usm_type = obj.usm_type
    else:  # dpctl checks that this is USM of that context
        found = dpctl_memory.at(start, queue, obj)
        usm_type = found.get_usm_type()
        queue = queue if isinstance(queue, dpctl.SyclQueue) else found.sycl_queue
        read_only = read_only and not isinstance(obj, type(found))  # dpctl's flag means writable
    low, high = view.span
    memory = loader.native().Memory(stream_of(queue), obj, usm_type, high - low, queue)
    pointer = start + interface.get("offset", 0) * dtype.itemsize
    return _array(pointer, memory, _in_bytes(view), not read_only)


def usm_ndarray(array: Array) -> Any:
    """dpnp's array on the same memory, which counts as lent from now on."""
    array._memory.lent = True
    view = _element_view(array)
    buffer = dpctl_memory.co_owner(array._memory.owner)
    if buffer is None:
        low, high = view.span
        buffer = dpctl_memory.at(array._pointer + low, array.sycl_queue, array, max(high - low, 1))
    offset = (array._pointer - buffer._pointer) // view.dtype.itemsize
    loader.native().set_queue(buffer, array.sycl_queue)
    shared = sys.modules["dpnp"].tensor.usm_ndarray(
        view.shape, view.dtype, view.strides, buffer, offset=offset
    )
    if not array._writable:
        shared.flags.writable = False
    return shared


def _without_unused_signs(array: Array) -> Array:
    """The same view, with no negative stride on an axis that is never stepped along."""
    strides = tuple(
        stride if extent > 1 and array.size else abs(stride)
        for extent, stride in zip(array.shape, array.strides, strict=True)
    )
    laid_out = (array.shape, strides, array.dtype)
    return _array(array._pointer, array._memory, laid_out, array._writable)


def _element_view(array: AnyArray) -> Tensor:
    size = array.dtype.itemsize
    return Tensor(array.shape, tuple(stride // size for stride in array.strides), array.dtype)


def _in_bytes(view: Tensor) -> _Geometry:
    return view.shape, tuple(stride * view.dtype.itemsize for stride in view.strides), view.dtype


def _array(pointer: int, memory: "Memory", laid_out: _Geometry, writable: bool = True) -> Array:
    array = Array.__new__(Array)
    array._pointer = pointer
    array._memory = memory
    array._geometry = laid_out
    array._writable = writable
    return array


def _allocate_view(view: Tensor, device: Device, usm_type: str = "device") -> Array:
    low, high = view.span
    pointer, memory = device._stream.allocate(high - low, usm_type, device._users_queue)
    return _array(pointer - low, memory, _in_bytes(view))


def _copy_span(to: int, array: Array) -> None:
    stream = array._memory.stream
    low, high = geometry(array).span
    stream.wait(array._memory)
    stream.copy(to + low, array._pointer + low, high - low)


def _host_view(like: Array, pointer: int, owner: Any) -> NDArray[Any]:
    """A NumPy array with that geometry at that address. Making it reads nothing."""
    interface = {
        "version": 3,
        "data": (pointer, not like._writable),
        "shape": like.shape,
        "strides": like.strides,
        "typestr": f"V{like.dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(like.dtype)
