"""From OpenCL C to a kernel that can be launched, by way of the binaries on disk."""

import contextlib
import functools
import os
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from blake3 import blake3

from .._problems.errors import BuildError
from . import cache, loader, log, machine, ocloc, threads
from .discovery import Device

if TYPE_CHECKING:
    from .builders import Builders

_EXACT_DIVISION = "-cl-fp32-correctly-rounded-divide-sqrt"
# The guard of the CPU runtime's header of sub-group functions, which takes 15 ms to parse.
_WITHOUT_SUB_GROUPS = " -D_OPENCL_CTH_"
# Without these, Intel's GPU compiler may address a buffer with 32 bits.
_LARGE_BUFFERS = {
    "opencl": "-cl-intel-greater-than-4GB-buffer-required",
    "level_zero": "-ze-opt-greater-than-4GB-buffer-required",
}

# A kernel on disk, as plain data: the digest of its source, and then its signature's fields.
Stored = tuple[Any, ...]

_T = TypeVar("_T")

counts: Counter[str] = Counter()


class Job(NamedTuple):
    source: str
    name: str  # for messages
    load: Callable[[bytes], Any]  # takes the binary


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
    return blake3(repr(identity).encode()).hexdigest()


def digest_of(source: str) -> str:
    return blake3(source.encode()).hexdigest()


def kernel_for(device: Device, source: str, name: str) -> Any:
    """dpctl's handle for the kernel of that name."""
    loader.require_unforked()
    return _from_disk_or_compiler(device, Job(source, name, functools.partial(load, device, name)))


def binary_for(device: Device, source: str) -> bytes:
    """What the compiler makes of a source that is only to be looked at."""
    return bytes(_from_disk_or_compiler(device, Job(source, "a probe", bytes)))


def from_disk(device: Device, digest: str, load: Callable[[bytes], _T]) -> _T | None:
    """What `load` makes of the binary of the source with this digest, or None if there is none."""
    if (binary := cache.read(key_of(device, digest))) is None:
        return None
    try:
        kernel = load(binary)
    except BuildError:  # the entry is whole, but the driver refuses it
        return None
    counts["disk_hits"] += 1
    return kernel


def built(device: Device, jobs: Iterable[Job]) -> Generator[tuple[Job, Any]]:
    """Compiles, loads and stores sources that all differ. They may finish in any order."""
    begun: dict[str, tuple[Job, float]] = {}

    def sources() -> Iterator[str]:
        for job in jobs:
            begun[job.source] = job, time.perf_counter()
            yield job.source

    options = functools.partial(_options_for, device)
    if builders := _builders_of(device):
        binaries = builders.compiled(sources(), options, threads.core_limit())
    else:
        binaries = ((source, b"") for source in sources())
    with contextlib.closing(binaries):
        for source, delivered in binaries:
            job, start = begun[source]
            binary = delivered or _compile(device, source, options(source), job.name)
            kernel = job.load(binary)
            counts["builds"] += 1
            cache.write(key_of(device, digest_of(source)), binary)
            if log.is_verbose():
                seconds = time.perf_counter() - start
                log.report(f"built {job.name} for {device.filter} in {seconds:.3f} s")
            yield job, kernel


def hire_builders(device: Device, count: int) -> None:
    """Has so many child processes stand by for `built`, if the device can use them."""
    if builders := _builders_of(device):
        builders.hire(count)


def _builders_of(device: Device) -> "Builders | None":
    return _builders(device) if compiles_for_x86(device) else None


@functools.cache
def _builders(device: Device) -> "Builders | None":
    from .builders import Builders  # a warm start does without its imports

    identity = f"{device.name}\n{device.queue.sycl_device.driver_version.strip()}"
    library = loader.CPU_RUNTIME
    return Builders(library, identity, dict(_settings(device))) if library else None


def _from_disk_or_compiler(device: Device, job: Job) -> Any:
    if (kernel := from_disk(device, digest_of(job.source), job.load)) is None:
        ((_, kernel),) = built(device, [job])
    return kernel


def compiles_for_x86(device: Device) -> bool:
    """Whether Intel's CPU runtime compiles the source itself, and so offers more than OpenCL C."""
    return device._stream.facts.is_cpu and not device._takes_spirv


def _options(device: Device) -> str:
    """For the step from OpenCL C to SPIR-V, or all the way to a binary."""
    if device._takes_spirv:
        return f"-cl-std=CL1.2 {_EXACT_DIVISION}"
    return f"-cl-std=CL1.2 {_machine_options(device)}" + " -DDN_X86" * compiles_for_x86(device)


def _options_for(device: Device, source: str) -> str:
    """With those that only make its build quicker."""
    has_spare_header = compiles_for_x86(device) and "sub_group" not in source
    return _options(device) + _WITHOUT_SUB_GROUPS * has_spare_header


def _machine_options(device: Device) -> str:
    """For the step to machine code. SPIR-V does not carry them, so they are given as it loads."""
    facts = device._stream.facts
    if facts.is_intel_gpu and facts.max_allocation > 2**32:
        return f"{_EXACT_DIVISION} {_LARGE_BUFFERS[device.backend]}"
    return _EXACT_DIVISION


def _compile(device: Device, source: str, options: str, name: str = "a kernel") -> bytes:
    if device._takes_spirv:
        return ocloc.to_spirv(source, options, device._stream.facts)
    try:
        binary: bytes = loader.native().compile(device.queue, source.encode(), options.encode())
    except RuntimeError as error:
        raise BuildError(f"{name} did not compile for {device.filter}:\n{error}") from None
    return binary


def load(device: Device, name: str, binary: bytes) -> Any:
    """dpctl's handle for the binary's kernel of that name."""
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
    settings = _settings(device)
    driver = device.queue.sycl_device.driver_version
    return device.name, device.backend, device._stream.facts.pci_id, driver, features, settings


@functools.lru_cache(maxsize=64)
def _settings(device: Device) -> list[tuple[str, str]]:
    """The CPU runtime's variables at the device's first use. It reads them only once."""
    return sorted(item for item in os.environ.items() if item[0].startswith("CL_CONFIG_"))
