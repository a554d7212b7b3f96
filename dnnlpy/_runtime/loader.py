"""Gets Intel's CPU runtime, dpctl and the extension into the process, in the right order."""

import contextlib
import ctypes
import functools
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from .._problems.errors import DeviceError

forked = False  # whether this process was forked from one that had loaded a driver


def _cpu_runtime() -> Path | None:
    """The library that its wheel's RECORD names. `importlib.metadata` would take 40 ms to tell."""
    for folder in sys.path:
        with contextlib.suppress(OSError):
            for name in os.listdir(folder or "."):
                if name.startswith("intel_opencl_rt-") and name.endswith(".dist-info"):
                    for line in Path(folder, name, "RECORD").read_text("utf-8").splitlines():
                        if (path := line.partition(",")[0]).endswith("/libintelocl.so"):
                            return Path(folder, path).resolve()
    return None


CPU_RUNTIME = _cpu_runtime()
# OpenCL's loader has no search path of its own, so it finds these only if they are loaded already.
_NEEDED_BY_OPENCL_LOADER = ("libintlc.so.5", "libsvml.so", "libirng.so", "libimf.so")


def register_cpu_runtime() -> None:
    """Names the runtime to OpenCL's loader, since the wheel's own .icd file has a wrong path.

    The loader reads this once, when something first lists the devices. The runtime is also told
    not to print stack traces, because for those it would replace the process's signal handlers.
    Unlike restoring the handlers afterwards, that also works when another library starts it.
    """
    known = list(filter(None, os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)))
    os.environ["CL_DISABLE_STACK_TRACE"] = "1"
    if CPU_RUNTIME:
        # A runtime inherited from another environment would be a second copy in the process.
        others = [path for path in known if Path(path).name != CPU_RUNTIME.name]
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join([*others, str(CPU_RUNTIME)])
        _load_shared_libraries(CPU_RUNTIME.parent)


def _load_shared_libraries(folder: Path) -> None:
    """A process has one library of each name, so ours must come before any that hides the runtime.

    The system's OpenCL loader is usually ocl-icd, which ignores OCL_ICD_FILENAMES. OpenVINO brings
    a TBB that is too old for the runtime. Ours serve those libraries too, and start no driver.
    """
    for name in (*_NEEDED_BY_OPENCL_LOADER, "libOpenCL.so.1", "libtbb.so.12"):
        with contextlib.suppress(OSError):  # the first use of a device reports the trouble
            ctypes.CDLL(str(folder / name))


@functools.cache
def dpctl() -> Any:
    """The dpctl package with its submodules, or None where it is not installed."""
    try:
        package = importlib.import_module("dpctl")
    except ImportError:
        return None
    for module in ("memory", "program", "utils"):
        importlib.import_module(f"dpctl.{module}")
    return package


@functools.cache
def native() -> Any:
    """The extension. The dynamic linker cannot find `libsycl.so`, so dpctl must load it first."""
    dpctl()
    try:
        return importlib.import_module("dnnlpy._runtime.native")
    except ImportError as error:
        raise DeviceError(
            f"dnnlpy's extension did not load ({error}); reinstall dnnlpy to build it for this "
            "dpctl, or use device='reference'"
        ) from error


def require_unforked() -> None:
    if forked:
        raise DeviceError(
            "this process was forked from one that had used a SYCL device, and drivers do not "
            "survive a fork; start workers with multiprocessing's 'spawn' method"
        )


def _after_fork() -> None:
    global forked
    if "dpctl" in sys.modules:
        maps = Path("/proc/self/maps").read_bytes()
        forked = any(driver in maps for driver in (b"libintelocl", b"libigdrcl", b"libze_intel"))


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_after_fork)
