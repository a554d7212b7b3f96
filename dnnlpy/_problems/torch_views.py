"""PyTorch's tensors as NumPy arrays on the same memory. This never imports PyTorch itself.

`Tensor.numpy` and `torch.from_numpy` leave a tensor that cannot be resized, so neither is used.
A view keeps its tensor alive, but resizing the tensor frees the memory under the view. So a view
must not outlive the call that made it: keep the tensor, or a copy.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import types
from .tensor import Spec, dense_strides

_SHARED_TYPES = (types.BF16, *map(np.dtype, "?bBhHiIlLefdFD"))  # that both libraries have


class _TensorMemory(ctypes.Array[ctypes.c_char]):
    """The bytes from a tensor's first element on. NumPy keeps this as the `base` of a view."""

    _type_ = ctypes.c_char
    _length_ = sys.maxsize
    tensor: Any


def is_tensor(obj: Any) -> bool:
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor_type is not None and isinstance(obj, tensor_type)


def refuse_dual(name: str, tensor: Any) -> None:
    if sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(
            f"{name} is a dual tensor, and dnnlpy has no forward-mode derivatives; use reverse "
            "mode, or PyTorch's own operators"
        )


def view(name: str, tensor: Any) -> NDArray[Any]:
    torch = sys.modules["torch"]
    refuse_dual(name, tensor)
    if not tensor.is_cpu or tensor.layout != torch.strided:
        raise TypeError(
            f"{name} is a {tensor.layout} tensor on {tensor.device}; use a dense CPU one. "
            "Only dnnlpy's own functions, objects and models also take xpu tensors."
        )
    if tensor.dtype not in _numpy_types():
        raise TypeError(f"{name} is a tensor of type {tensor.dtype}, which NumPy lacks")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"{name} is a {type(tensor).__name__}, a tensor with no memory of its own")
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    try:
        has_elements = is_stored(tensor)
    except RuntimeError as error:
        raise TypeError(f"{name} is a tensor that NumPy cannot view: {error}") from None
    if not has_elements and tensor.numel():
        raise ValueError(f"{name} is a tensor whose storage does not hold all its elements")
    return _unchecked_view(tensor)


def is_stored(tensor: Any) -> bool:
    """Whether a dense tensor's memory holds all its elements, and holds them as they are."""
    if tensor.is_neg() or not tensor.data_ptr():
        return False
    needed = tensor.storage_offset() * tensor.itemsize + span_bytes(tensor)
    return bool(needed <= tensor.untyped_storage().nbytes())


def with_views(name: str, obj: Any) -> Any:
    """`obj`, ready for `numpy.asarray`: a tensor is viewed, and so is each one in nested lists."""
    if isinstance(obj, list | tuple) and "torch" in sys.modules:
        return [with_views(name, item) for item in obj]
    return view(name, obj) if is_tensor(obj) else obj


def span_bytes(tensor: Any) -> int:
    """The bytes from the start of a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.itemsize)


def memory_of(tensor: Any) -> Any:
    """A buffer that starts at the tensor's first element. Its length is not the tensor's."""
    memory = _TensorMemory.from_address(tensor.data_ptr())
    memory.tensor = tensor
    return memory


def allocator(spec: Spec) -> Callable[[], NDArray[Any]]:
    """Makes views of new tensors, which `as_tensor` then gives without a copy."""
    strides = dense_strides(spec)
    return lambda: _unchecked_view(_new_tensor(spec.shape, strides, spec.dtype))


def allocator_like(dense: Any) -> Callable[[], Any]:
    """Makes tensors of the same geometry, without keeping that one alive."""
    torch = sys.modules["torch"]
    geometry = tuple(dense.shape), dense.stride()
    # Inductor's code allocates by this private function, which takes half the time.
    guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
    if quick := getattr(guards, "_empty_strided_cpu", None):
        return functools.partial(quick, *geometry, dense.dtype)
    return functools.partial(torch.empty_strided, *geometry, dtype=dense.dtype, device="cpu")


def as_tensor(result: NDArray[Any]) -> Any:
    """A dense result as a tensor that owns its memory: a copy, unless `allocator` made it."""
    if isinstance(result.base, _TensorMemory):
        return result.base.tensor
    strides = [stride // result.itemsize for stride in result.strides]
    tensor = _new_tensor(result.shape, strides, result.dtype)
    _unchecked_view(tensor)[...] = result
    return tensor


def announce_write(tensor: Any) -> None:
    """Tells autograd that a tensor is about to change, since it may have saved that tensor."""
    torch = sys.modules["torch"]
    if tensor.is_neg():
        raise ValueError("out is a lazily negated tensor, which cannot be written in place")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError("out requires a gradient, which writing it would not record")
    write_counter()((tensor,))


def write_counter() -> Callable[[tuple[Any, ...]], None]:
    """The function that raises the versions of tensors. The public one only wraps the other."""
    torch = sys.modules["torch"]
    public: Callable[[tuple[Any, ...]], None] = torch.autograd.graph.increment_version
    return getattr(torch._C, "_increment_version", public)


@functools.cache
def torch_type(dtype: types.DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


@functools.cache
def _numpy_types() -> dict[Any, types.DType]:
    return {torch_type(dtype): dtype for dtype in _SHARED_TYPES}


def _new_tensor(shape: Any, strides: Any, dtype: types.DType) -> Any:
    torch = sys.modules["torch"]
    return torch.empty_strided(shape, strides, dtype=torch_type(dtype), device="cpu")


def _unchecked_view(tensor: Any) -> NDArray[Any]:
    dtype = _numpy_types()[tensor.dtype]
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    memory = memory_of(tensor) if tensor.numel() else bytearray(1)  # an empty one has no address
    return np.ndarray(tensor.shape, dtype, memory, 0, strides)
