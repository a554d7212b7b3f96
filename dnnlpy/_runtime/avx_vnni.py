"""Decides whether this process may run AVX-VNNI, the form of VNNI that needs no AVX-512.

Kernels spell it in assembly, which the compiler does not check against the CPU. So before its first
use on a machine, a child process checks such kernels against the reference.
"""

import functools
import warnings

from . import machine, trial
from .discovery import Device

is_on_trial = False  # the child sets this, so that it runs what is yet to be checked

_CHILD = ("-m", "dnnlpy.verify._avx_vnni_trial")
_TWIN_FLAGS = frozenset(["avx512_vnni", "avx512vl"])


def is_present() -> bool:
    return "avx_vnni" in machine.cpu_features().split()


def twin_is_present() -> bool:
    """Whether the CPU has the same instructions in AVX-512's encoding."""
    return _TWIN_FLAGS.issubset(machine.cpu_features().split())


@functools.lru_cache(maxsize=64)
def is_usable(device: Device) -> bool:
    """It warns if the CPU has AVX-VNNI and the answer is still no."""
    if not is_present():
        return False
    variables = {"DNNLPY_CPU_ISA": "avx_vnni"}
    fault = "" if is_on_trial else trial.fault(device, "AVX-VNNI", _CHILD, variables)
    if fault:
        message = f"dnnlpy takes plain AVX2 in place of this CPU's AVX-VNNI, because {fault}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return not fault
