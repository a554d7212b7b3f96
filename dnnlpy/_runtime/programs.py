"""From OpenCL C to a kernel that can be launched, by way of the caches in memory and on disk."""

import functools
import hashlib
import os
import sys
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .._problems.errors import BuildError
from . import cache, loader, ocloc
from .discovery import Device

MAX_KERNELS = 256  # in memory; one that is in use lives on after it is evicted

counts: Counter[str] = Counter()
_kernels: OrderedDict[tuple[Any, ...], Any] = OrderedDict()
# Builds do not run faster side by side. A finalizer may call in while its thread holds this.
_lock = threading.RLock()


class CacheInfo(NamedTuple):
    builds: int
    hits: int
    disk_hits: int


def cache_info() -> CacheInfo:
    """How many kernels this process has compiled, found in memory, and found on disk."""
    return CacheInfo(*(counts[name] for name in CacheInfo._fields))


def is_verbose() -> bool:
    return os.environ.get("DNNLPY_VERBOSE", "0") not in ("", "0")


def report(line: str) -> None:
    print(f"dnnlpy: {line}", file=sys.stderr)


def kernel_for(device: Device, source: str, name: str) -> Any:
    loader.require_unforked()
    key = (device._stream, device._takes_spirv, source, name)
    with _lock:
        if key in _kernels:
            counts["hits"] += 1
            _kernels.move_to_end(key)
        else:
            load = functools.partial(_load, device, name)
            _kernels[key] = _from_disk_or_compiler(device, source, name, load)
            if len(_kernels) > MAX_KERNELS:
                _kernels.popitem(last=False)
        return _kernels[key]


def binary_for(device: Device, source: str) -> bytes:
    """What the compiler makes of a source that is only to be looked at."""
    with _lock:
        return bytes(_from_disk_or_compiler(device, source, "a probe", bytes))


def _from_disk_or_compiler(
    device: Device, source: str, name: str, load: Callable[[bytes], Any]
) -> Any:
    options = _options(device)
    identity = (_fingerprint(device), device._takes_spirv, options, source)
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    if (binary := cache.read(key)) is not None:
        try:
            kernel = load(binary)
        except BuildError:
            pass  # whole, yet the driver will not have it: build it again
        else:
            counts["disk_hits"] += 1
            return kernel
    start = time.perf_counter()
    binary = _compile(device, source, options)
    kernel = load(binary)
    counts["builds"] += 1
    cache.write(key, binary)
    if is_verbose():
        report(f"built {name} for {device.filter} in {time.perf_counter() - start:.3f} s")
    return kernel


def _options(device: Device) -> str:
    if device._stream.facts.is_cpu and not device._takes_spirv:
        return "-cl-std=CL1.2 -cl-fp32-correctly-rounded-divide-sqrt -DDN_X86"
    return "-cl-std=CL1.2 -cl-fp32-correctly-rounded-divide-sqrt"


def _compile(device: Device, source: str, options: str) -> bytes:
    if device._takes_spirv:
        return ocloc.to_spirv(source, options, device._stream.facts)
    try:
        binary: bytes = loader.native().compile(device.queue, source.encode(), options.encode())
    except RuntimeError as error:
        raise BuildError(f"a kernel did not compile for {device.filter}:\n{error}") from None
    return binary


def _load(device: Device, name: str, binary: bytes) -> Any:
    program, options = loader.dpctl().program, _options(device)
    try:
        if device._takes_spirv:
            return program.create_program_from_spirv(device.queue, binary).get_sycl_kernel(name)
        return loader.native().load(device.queue, binary, options.encode(), name.encode())
    except (RuntimeError, program.SyclProgramCompilationError) as error:
        raise BuildError(f"{device.filter} did not load kernel {name}: {error}") from None


def cpu_features() -> str:
    with Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        return next(line for line in lines if line.startswith("flags"))


@functools.lru_cache(maxsize=64)
def _fingerprint(device: Device) -> tuple[Any, ...]:
    """All that a binary depends on. Machines with different CPUs may share a home folder."""
    features = cpu_features()
    settings = sorted(item for item in os.environ.items() if item[0].startswith("CL_CONFIG_"))
    driver = device.queue.sycl_device.driver_version
    return device.name, device.backend, device._stream.facts.pci_id, driver, features, settings
