"""Asks a SYCL device for the facts that decide its architecture and code path."""

import contextlib
import os
import sys
from typing import Any

from ..codegen._target import DeviceFacts
from . import loader

_CL_DEVICE_EXTENSIONS = 0x1030
_CL_DEVICE_IP_VERSION_INTEL = 0x4250
_BEFORE_AVX512 = ("core-avx2", "corei7-avx", "corei7")  # values of CL_CONFIG_CPU_TARGET_ARCH


def pci_id(device: Any) -> int:
    """0 if the driver does not tell."""
    utils = loader.dpctl().utils
    with contextlib.suppress(Exception):
        return int(utils.intel_device_info(device).get("device_id", 0))
    # That also asks for the free memory, which Level Zero knows only through Sysman. Where Sysman
    # is missing or denied, SYCL throws. dpctl's query for the id alone is private.
    with contextlib.suppress(Exception):
        return int(utils._device_queries.intel_device_info_device_id(device))
    return 0


def opencl_twin(device: Any) -> Any:
    """The same hardware under the OpenCL backend, or None."""
    if device.backend.name == "opencl":
        return device

    def alike(backend: str) -> list[Any]:
        found = loader.dpctl().get_devices(backend=backend, device_type="gpu")
        return [other for other in found if pci_id(other) == pci_id(device)]

    # Identical cards pair up in the order in which each backend lists them.
    twins = alike("opencl")
    siblings = alike(device.backend.name)
    place = siblings.index(device) if device in siblings else 0
    return twins[min(place, len(twins) - 1)] if twins else None


def _vector_bytes(device: Any) -> int:
    """A CPU gives its own width even when its compiler is held to an older instruction set."""
    own = 4 * int(device.native_vector_width_float)
    is_held = device.is_cpu and os.environ.get("CL_CONFIG_CPU_TARGET_ARCH") in _BEFORE_AVX512
    return min(own, 32) if is_held else own


def facts_of(device: Any) -> DeviceFacts:
    extensions = ip_version = b""
    if (twin := opencl_twin(device)) is not None:
        extensions = loader.native().device_info(twin, _CL_DEVICE_EXTENSIONS)
        with contextlib.suppress(RuntimeError):  # only Intel's drivers know this query
            ip_version = loader.native().device_info(twin, _CL_DEVICE_IP_VERSION_INTEL)
    return DeviceFacts(
        is_cpu=device.is_cpu,
        vendor=device.vendor,
        pci_id=pci_id(device),
        ip_version=int.from_bytes(ip_version, sys.byteorder),
        extensions=frozenset(extensions.rstrip(b"\0").decode().split()),
        sub_group_sizes=tuple(device.sub_group_sizes),
        compute_units=device.max_compute_units,
        max_work_group=device.max_work_group_size,
        local_memory=device.local_mem_size,
        max_allocation=device.max_mem_alloc_size,
        cache_bytes=device.global_mem_cache_size,
        vector_bytes=_vector_bytes(device),
        fp64=device.has_aspect_fp64,
    )
