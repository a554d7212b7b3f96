"""OpenCL C to SPIR-V, which is all that Level Zero takes, through the GPU driver's libocloc."""

import ctypes
import functools
from ctypes import POINTER, byref, c_char_p, c_uint32, c_uint64, c_void_p

from .._problems.errors import BuildError, DeviceError
from ..codegen._target import DeviceFacts

_LIBRARY = "libocloc.so"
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
    text = source.encode() + b"\0"
    logs = []
    for device in _names_of(facts):
        arguments = ("-device", device, "-spv_only", "-options", options)
        status, outputs = _invoke(b"kernel.cl", text, *arguments)
        spirv = b"".join(data for name, data in outputs.items() if name.endswith(".spv"))
        if status == 0 and spirv:
            return spirv
        logs.append(f"for device {device}:\n{_log_in(outputs)}")
    raise BuildError("libocloc did not compile a kernel " + "\n".join(logs))


def build_log(spirv: bytes, options: str, facts: DeviceFacts) -> str:
    """What the driver's compiler says as it makes machine code of the SPIR-V."""
    if not available():
        return f"The compiler's log takes {_LIBRARY}, which was not found."
    device = _names_of(facts)[0]
    _, outputs = _invoke(
        b"kernel.spv", spirv, "-spirv_input", "-device", device, "-options", options
    )
    return f"libocloc says, for device {device}:\n{_log_in(outputs) or 'nothing'}"


def _names_of(facts: DeviceFacts) -> tuple[str, ...]:
    """What to give libocloc as the device, best first."""
    return _STAND_INS if facts.is_cpu else (f"{facts.pci_id:#06x}", *_STAND_INS)


def _log_in(outputs: dict[str, bytes]) -> str:
    return outputs.get(_LOG, b"").decode(errors="replace").strip("\0\n")


def _invoke(file: bytes, text: bytes, *arguments: str) -> tuple[int, dict[str, bytes]]:
    """Compiles a file in memory, and gives the exit status and the files that were made."""
    if (library := _library()) is None:
        raise DeviceError(
            f"Level Zero needs {_LIBRARY} to compile kernels, and it was not found. Install "
            "intel-ocloc (in Debian 12, intel-opencl-icd), or use device='opencl:gpu'."
        )
    words = [b"ocloc", b"compile", b"-file", file, *map(str.encode, arguments)]
    count = c_uint32()
    data = POINTER(c_void_p)()
    sizes = POINTER(c_uint64)()
    names = POINTER(c_char_p)()
    outputs = byref(count), byref(data), byref(sizes), byref(names)
    sources = 1, byref(c_char_p(text)), byref(c_uint64(len(text))), byref(c_char_p(file))
    no_headers = 0, None, None, None
    argv = (c_char_p * len(words))(*words)
    status = library.oclocInvoke(len(words), argv, *sources, *no_headers, *outputs)
    try:
        return status, {
            names[i].decode(): ctypes.string_at(data[i], sizes[i]) for i in range(count.value)
        }
    finally:
        library.oclocFreeOutput(*outputs)
