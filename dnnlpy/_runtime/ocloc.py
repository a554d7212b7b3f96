"""OpenCL C to SPIR-V, which is all that Level Zero takes, through the GPU driver's libocloc."""

import ctypes
import functools
from ctypes import POINTER, byref, c_char_p, c_uint32, c_uint64, c_void_p

from .._problems.errors import BuildError, DeviceError
from ..codegen._target import DeviceFacts

_LIBRARY = "libocloc.so"
_SOURCE = b"kernel.cl"
_LOG = "stdout.log"
# SPIR-V is the same for every device, but libocloc wants one to take the extensions from. For a
# device that it does not know, these have float64, and each of its releases knows one of them.
_STAND_INS = ("pvc", "skl")


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError:
        return None


def available() -> bool:
    return _library() is not None


def to_spirv(source: str, options: str, facts: DeviceFacts) -> bytes:
    logs = []
    for device in _STAND_INS if facts.is_cpu else (f"{facts.pci_id:#06x}", *_STAND_INS):
        status, outputs = _invoke(source, "-device", device, "-spv_only", "-options", options)
        spirv = b"".join(data for name, data in outputs.items() if name.endswith(".spv"))
        if status == 0 and spirv:
            return spirv
        logs.append(f"for device {device}:\n{outputs.get(_LOG, b'').decode(errors='replace')}")
    raise BuildError("libocloc did not compile a kernel " + "\n".join(logs))


def _invoke(source: str, *arguments: str) -> tuple[int, dict[str, bytes]]:
    """Compiles in memory, and gives the exit status and the files that were made."""
    if (library := _library()) is None:
        raise DeviceError(
            f"Level Zero needs {_LIBRARY} to compile kernels, and it was not found. Install "
            "intel-ocloc (in Debian 12, intel-opencl-icd), or use device='opencl:gpu'."
        )
    words = [b"ocloc", b"compile", b"-q", b"-file", _SOURCE, *map(str.encode, arguments)]
    text = source.encode() + b"\0"
    count, data = c_uint32(), POINTER(c_void_p)()
    sizes, names = POINTER(c_uint64)(), POINTER(c_char_p)()
    outputs = byref(count), byref(data), byref(sizes), byref(names)
    sources = 1, byref(c_char_p(text)), byref(c_uint64(len(text))), byref(c_char_p(_SOURCE))
    no_headers = 0, None, None, None
    argv = (c_char_p * len(words))(*words)
    status = library.oclocInvoke(len(words), argv, *sources, *no_headers, *outputs)
    try:
        return status, {
            names[i].decode(): ctypes.string_at(data[i], sizes[i]) for i in range(count.value)
        }
    finally:
        library.oclocFreeOutput(*outputs)
