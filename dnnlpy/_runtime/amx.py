"""Decides whether this process may run AMX's instructions.

No probe can tell whether the AMX kernels work with this compiler and CPU. So before their first
use on a machine, a child process checks them against the reference.
"""

import ctypes
import functools
import os
import warnings

from . import machine, trial
from .discovery import Device

is_on_trial = False  # the child sets this, so that it runs what is yet to be checked

# Each feature has a check of its own, so that a program waits only for the kernels that it can use.
CHECKS = {"amx": "AMX", "amx_parts": "AMX for float32"}

_CHILD = ("-m", "dnnlpy.verify._amx_trial")
_FLAGS = frozenset(["amx_tile", "amx_bf16", "amx_int8"])
_SYS_ARCH_PRCTL = 158
_ARCH_REQ_XCOMP_PERM = 0x1023
_XFEATURE_XTILEDATA = 18


def is_present() -> bool:
    return _FLAGS.issubset(machine.cpu_features().split())


@functools.lru_cache(maxsize=64)
def is_usable(device: Device, feature: str = "amx") -> bool:
    """It warns if the CPU has AMX and the answer is still no."""
    if not is_present():
        return False
    fault = _ask_for_permission() or _trial(device, feature)
    if fault:
        message = f"dnnlpy takes AVX-512 in place of this CPU's {CHECKS[feature]}, because {fault}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return not fault


def _ask_for_permission() -> str:
    """Linux ends a process that uses the tiles without asking. The answer holds for all threads."""
    arguments = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    if ctypes.CDLL(None, use_errno=True).syscall(*arguments) == 0:
        return ""
    return f"Linux refused it ({os.strerror(ctypes.get_errno())})"


def _trial(device: Device, feature: str) -> str:
    if is_on_trial:
        return ""
    return trial.fault(device, CHECKS[feature], (*_CHILD, feature), {"DNNLPY_CPU_ISA": "amx"})
