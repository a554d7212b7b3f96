"""From OpenCL C to a kernel that can be launched, by way of the binaries on disk."""

import functools
import hashlib
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from .._problems.errors import BuildError
from . import cache, loader, log, machine, ocloc
from .discovery import Device

_EXACT_DIVISION = "-cl-fp32-correctly-rounded-divide-sqrt"
# Without these, Intel's GPU compiler may address a buffer with 32 bits.
_LARGE_BUFFERS = {
    "opencl": "-cl-intel-greater-than-4GB-buffer-required",
    "level_zero": "-ze-opt-greater-than-4GB-buffer-required",
}

# A kernel on disk, as plain data: the digest of its source, and then its signature's fields.
Stored = tuple[Any, ...]

counts: Counter[str] = Counter()


class CacheInfo(NamedTuple):
    builds: int
    hits: int
    disk_hits: int


def cache_info() -> CacheInfo:
    """How many kernels this process has compiled, found in memory, and found on disk."""
    return CacheInfo(*(counts[name] for name in CacheInfo._fields))


def key_of(device: Device, text: str) -> str:
    """The name on disk of what this device's compiler makes of `text`."""
    identity = (_fingerprint(device), device._takes_spirv, _options(device), text)
    return hashlib.sha256(repr(identity).encode()).hexdigest()


def digest_of(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()


def kernel_for(device: Device, source: str, name: str) -> Any:
    """dpctl's handle for the kernel of that name."""
    loader.require_unforked()
    return _from_disk_or_compiler(device, source, name, functools.partial(_load, device, name))


def stored_kernel(device: Device, digest: str, name: str) -> Any:
    """As `kernel_for`, given only the source's digest. None if the disk has no such binary."""
    return _from_disk(key_of(device, digest), functools.partial(_load, device, name))


def binary_for(device: Device, source: str) -> bytes:
    """What the compiler makes of a source that is only to be looked at."""
    return bytes(_from_disk_or_compiler(device, source, "a probe", bytes))


def _from_disk(key: str, load: Callable[[bytes], Any]) -> Any:
    if (binary := cache.read(key)) is None:
        return None
    try:
        kernel = load(binary)
    except BuildError:  # the entry is whole, but the driver refuses it
        return None
    counts["disk_hits"] += 1
    return kernel


def _from_disk_or_compiler(
    device: Device, source: str, name: str, load: Callable[[bytes], Any]
) -> Any:
    key = key_of(device, digest_of(source))
    if (kernel := _from_disk(key, load)) is not None:
        return kernel
    start = time.perf_counter()
    binary = _compile(device, source, _options(device))
    kernel = load(binary)
    counts["builds"] += 1
    cache.write(key, binary)
    if log.is_verbose():
        log.report(f"built {name} for {device.filter} in {time.perf_counter() - start:.3f} s")
    return kernel


def compiles_for_x86(device: Device) -> bool:
    """Whether Intel's CPU runtime compiles the source itself, and so offers more than OpenCL C."""
    return device._stream.facts.is_cpu and not device._takes_spirv


def _options(device: Device) -> str:
    """For the step from OpenCL C to SPIR-V, or all the way to a binary."""
    if device._takes_spirv:
        return f"-cl-std=CL1.2 {_EXACT_DIVISION}"
    return f"-cl-std=CL1.2 {_machine_options(device)}" + " -DDN_X86" * compiles_for_x86(device)


def _machine_options(device: Device) -> str:
    """For the step to machine code. SPIR-V does not carry them, so they are given as it loads."""
    facts = device._stream.facts
    if facts.is_intel_gpu and facts.max_allocation > 2**32:
        return f"{_EXACT_DIVISION} {_LARGE_BUFFERS[device.backend]}"
    return _EXACT_DIVISION


def _compile(device: Device, source: str, options: str) -> bytes:
    if device._takes_spirv:
        return ocloc.to_spirv(source, options, device._stream.facts)
    try:
        binary: bytes = loader.native().compile(device.queue, source.encode(), options.encode())
    except RuntimeError as error:
        raise BuildError(f"a kernel did not compile for {device.filter}:\n{error}") from None
    return binary


def _load(device: Device, name: str, binary: bytes) -> Any:
    if device._takes_spirv:
        return _load_spirv(device, name, binary)
    try:
        return loader.native().load(device.queue, binary, _options(device).encode(), name.encode())
    except RuntimeError as error:
        raise BuildError(f"{device.filter} did not load kernel {name}: {error}") from None


def _load_spirv(device: Device, name: str, spirv: bytes) -> Any:
    """dpctl asks Level Zero for no log, and gives a null handle for a kernel that is missing."""
    programs = loader.dpctl().program
    options = _machine_options(device)
    try:
        program = programs.create_program_from_spirv(device.queue, spirv, options)
    except (RuntimeError, programs.SyclProgramCompilationError):
        told = ocloc.build_log(spirv, options, device._stream.facts)
        raise BuildError(f"{device.filter} did not build kernel {name}. {told}") from None
    if not program.has_sycl_kernel(name):
        told = ocloc.build_log(spirv, options, device._stream.facts)
        raise BuildError(f"{device.filter} built a program that lacks kernel {name}. {told}")
    return program.get_sycl_kernel(name)


@functools.lru_cache(maxsize=64)
def _fingerprint(device: Device) -> tuple[Any, ...]:
    """All that a binary depends on. Machines with different CPUs may share a home folder."""
    features = machine.cpu_features()
    settings = sorted(item for item in os.environ.items() if item[0].startswith("CL_CONFIG_"))
    driver = device.queue.sycl_device.driver_version
    return device.name, device.backend, device._stream.facts.pci_id, driver, features, settings
