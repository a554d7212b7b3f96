"""Finds SYCL devices, and turns a `device` argument into one."""

import functools
import os
import sys
import warnings
from dataclasses import replace
from typing import Any

from .._problems.errors import DeviceError, FallbackWarning
from ..codegen._arch import Arch
from ..codegen._target import CPU_ISAS, Target, arch_of, target_of
from . import loader, machine, ocloc, threads
from .facts import opencl_twin
from .stream import Stream, stream_of

INSTALL_HINT = (
    "On Linux x86-64, `pip install dpctl intel-opencl-rt` gives the CPU device; an Intel GPU also "
    "needs its driver (intel-opencl-icd on Debian and Ubuntu)."
)
_IMPORT_ORDER_HINT = (
    "The CPU runtime is installed, but a library that was imported earlier may hide it: import "
    "dnnlpy first, before dpctl, dpnp and OpenVINO. Check ONEAPI_DEVICE_SELECTOR too."
)


class Device:
    """A SYCL device in one context. `queue` is the dpctl queue that its work is ordered on."""

    __module__ = "dnnlpy"

    def __init__(self, stream: Stream, queue: Any = None) -> None:
        self._stream = stream
        self._users_queue = queue
        self.queue: Any = stream.queue if queue is None else queue
        device = stream.queue.sycl_device
        self.name: str = device.name.strip()
        self.backend: str = device.backend.name
        self.filter: str = device.get_unpartitioned_parent_device().filter_string
        self.arch: Arch = arch_of(stream.facts)
        self._system_memory: bool = device.is_cpu and device.has_aspect_usm_system_allocations

    @property
    def target(self) -> Target:
        """What kernels are written for: this device, or what DNNLPY_ARCH and DNNLPY_CPU_ISA say."""
        arch = os.environ.get("DNNLPY_ARCH", "")
        return with_threads(_target(self._stream, arch, os.environ.get("DNNLPY_CPU_ISA", "")))

    @property
    def path(self) -> str:
        """The name of its code path."""
        return self.target.path

    @property
    def _takes_spirv(self) -> bool:
        return self.backend != "opencl" or os.environ.get("DNNLPY_FORCE_SPIRV") == "1"

    @property
    def _reads_host(self) -> bool:
        return self._system_memory and not self._takes_spirv

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and self._stream is other._stream

    def __hash__(self) -> int:
        return hash(self._stream)

    def __repr__(self) -> str:
        return f"<dnnlpy.Device {self.filter}, {self.name!r}, {self.arch.value}>"


@functools.lru_cache(maxsize=64)
def _target(stream: Stream, forced: str, isa: str) -> Target:
    if forced and forced.lower() not in Arch.__members__:
        raise ValueError(
            f"DNNLPY_ARCH is {forced!r}; it must be one of {', '.join(Arch.__members__)}"
        )
    if stream.facts.is_cpu:
        _warn_without_fma()
    target = target_of(stream.facts, Arch[forced.lower()] if forced else None)
    return _with_isa(target, isa) if isa and target.arch is Arch.cpu else target


def _with_isa(target: Target, name: str) -> Target:
    """The set's optional instructions come later, from `isa.completed`, which probes for them."""
    isa = name.lower()
    if isa not in CPU_ISAS:
        raise ValueError(f"DNNLPY_CPU_ISA is {name!r}; it must be one of {', '.join(CPU_ISAS)}")
    vector_bytes, _, flag = CPU_ISAS[isa]
    is_there = vector_bytes <= target.vector_bytes and flag in machine.cpu_features().split()
    emulated = () if is_there else (isa,)
    return replace(target, vector_bytes=vector_bytes, isa=isa, more_emulated=emulated)


@functools.cache
def _warn_without_fma() -> None:
    """The runtime can also be told to compile for an older CPU than it runs on."""
    older = os.environ.get("CL_CONFIG_CPU_TARGET_ARCH") in ("corei7", "corei7-avx")
    if older or "fma" not in machine.cpu_features().split():
        message = (
            "the CPU device has no FMA instructions, so each multiply-add is emulated, and "
            "dnnlpy runs hundreds of times slower; a virtual machine may be hiding them"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=users_level())


def with_threads(target: Target) -> Target:
    """A CPU's target for the present number of threads. Any other stays as it is."""
    workers = threads.get_num_threads() if target.arch is Arch.cpu else target.compute_units
    return target if workers == target.compute_units else replace(target, compute_units=workers)


def devices() -> list[Device]:
    """Every CPU and GPU that SYCL finds through OpenCL or Level Zero."""
    return [_of_sycl_device(device) for device in _sycl_devices()]


def resolve(device: Any) -> Device | None:
    """The device for host data, or None for the reference."""
    if names_reference(device):
        return None
    if device is None:
        device = os.environ.get("DNNLPY_DEVICE") or None
    loader.require_unforked()
    if device is None:
        return _default()
    if isinstance(device, str):
        return _of_filter(device)
    if isinstance(device, Device):
        return device
    if (dpctl := loader.dpctl()) is not None:
        if isinstance(queue := getattr(device, "sycl_queue", device), dpctl.SyclQueue):
            return of_queue(queue)
        if isinstance(device, dpctl.SyclDevice):
            return _of_sycl_device(device)
    raise TypeError(
        f"device must be a filter string, 'reference', or a device or queue, not {device!r}"
    )


def names_reference(device: Any) -> bool:
    """It starts no driver."""
    name = os.environ.get("DNNLPY_DEVICE") if device is None else device
    return isinstance(name, str) and name == "reference"


def for_host_data(device: Device) -> Device:
    """Level Zero needs libocloc. Without it, the same GPU can still compile through OpenCL."""
    if device.backend == "opencl" or ocloc.available():
        return device
    twin = opencl_twin(device.queue.sycl_device)
    return device if twin is None else _of_sycl_device(twin)


@functools.lru_cache(maxsize=64)
def of_queue(queue: Any) -> Device:
    stream = stream_of(queue)
    return own_device(stream) if queue == stream.queue else Device(stream, queue)


@functools.cache
def own_device(stream: Stream) -> Device:
    return Device(stream)


def _sycl_devices() -> list[Any]:
    loader.require_unforked()
    found = loader.dpctl().get_devices() if loader.dpctl() else []
    usable = ("opencl", "level_zero")
    return [d for d in found if (d.is_cpu or d.is_gpu) and d.backend.name in usable]


def _of_sycl_device(device: Any) -> Device:
    return own_device(stream_of(loader.dpctl().get_device_cached_queue(device)))


@functools.lru_cache(maxsize=64)
def _of_filter(text: str) -> Device:
    known = _sycl_devices()
    if known:
        dpctl = loader.dpctl()
        try:
            device = dpctl.SyclDevice(text) if text.strip() and text.isprintable() else None
        except dpctl.SyclDeviceCreationError:
            device = None
        if device in known:
            return _of_sycl_device(device)
    listed = ", ".join(device.filter_string for device in known) or "none"
    raise DeviceError(f"no SYCL device matches {text!r} (found: {listed}). {_hint(known)}")


@functools.cache
def _default() -> Device | None:
    known = _sycl_devices()
    if not known:
        message = f"no SYCL device was found, so the NumPy reference runs. {_hint(known)}"
        warnings.warn(message, FallbackWarning, stacklevel=users_level())
        return None
    return _of_sycl_device(min(known, key=lambda device: not device.is_cpu))


def users_level() -> int:
    """The `stacklevel`, for our caller, of the nearest frame outside this package."""
    frame = sys._getframe(1)
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "dnnlpy":
        frame = frame.f_back
        level += 1
    return level


def _hint(known: list[Any]) -> str:
    missed = loader.CPU_RUNTIME and loader.dpctl() and not any(d.is_cpu for d in known)
    return _IMPORT_ORDER_HINT if missed else INSTALL_HINT
