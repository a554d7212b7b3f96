"""dpctl's memory objects for USM that already exists, which is what dpnp builds its arrays on."""

from types import SimpleNamespace
from typing import Any

from . import loader


def interface(pointer: int, queue: Any, read_only: bool = False) -> dict[str, Any]:
    """The part of `__sycl_usm_array_interface__` that says where the memory is."""
    return {"version": 1, "data": (pointer, read_only), "syclobj": queue}


def at(pointer: int, queue: Any, owner: Any, size: int = 1) -> Any:
    """A dpctl object for these bytes, which keeps their Python `owner` alive."""
    as_bytes = interface(pointer, queue) | {"shape": (size,), "typestr": "|u1"}
    described = SimpleNamespace(__sycl_usm_array_interface__=as_bytes, owner=owner)
    return loader.dpctl().memory.as_usm_memory(described)


def co_owner(owner: Any) -> Any:
    """A new dpctl object that shares the ownership of `owner`'s USM, or None if it cannot.

    dpnp keeps other memory alive through a host task that takes the GIL. SYCL's scheduler may wait
    for that task under its own lock, while a thread that has the GIL waits for the lock.
    """
    if hasattr(owner, "get_array"):  # a dpnp.ndarray, which wraps a usm_ndarray
        owner = owner.get_array()
    memory = getattr(owner, "usm_data", owner)
    return type(memory)(memory) if type(memory).__module__.startswith("dpctl.memory") else None
