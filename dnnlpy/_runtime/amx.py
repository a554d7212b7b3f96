"""Decides whether this process may run AMX's instructions.

The AMX kernels have only ever run in emulation. So before their first use on a machine, a child
process checks them against the reference. Its verdict is kept beside the compiled kernels.
"""

import ctypes
import functools
import os
import subprocess
import sys
import warnings

from . import cache, compiler, kernels, machine
from .discovery import Device

is_on_trial = False  # the child sets this, so that it runs what is yet to be checked

_CHILD = ("-m", "dnnlpy.verify._amx_trial")
_TRIAL_SECONDS = 120
_FLAGS = frozenset(["amx_tile", "amx_bf16", "amx_int8"])
_SYS_ARCH_PRCTL = 158
_ARCH_REQ_XCOMP_PERM = 0x1023
_XFEATURE_XTILEDATA = 18


@functools.lru_cache(maxsize=64)
def is_usable(device: Device) -> bool:
    """It warns if the CPU has AMX and the answer is still no."""
    if not _FLAGS.issubset(machine.cpu_features().split()):
        return False
    fault = _ask_for_permission() or ("" if is_on_trial else _verdict(device))
    if fault:
        message = f"dnnlpy takes AVX-512 in place of this CPU's AMX, because {fault}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return not fault


def _ask_for_permission() -> str:
    """Linux ends a process that uses the tiles without asking. The answer holds for all threads."""
    arguments = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    if ctypes.CDLL(None, use_errno=True).syscall(*arguments) == 0:
        return ""
    return f"Linux refused it ({os.strerror(ctypes.get_errno())})"


def _verdict(device: Device) -> str:
    """What went wrong in the trial, or nothing."""
    key = cache.RECIPE_PREFIX + compiler.key_of(device, f"AMX trial {kernels.sources_digest()}")
    if (kept := cache.read(key)) is not None:
        return kept.decode()
    try:
        fault = _trial(device)
    except (OSError, subprocess.TimeoutExpired) as error:  # another time it may well run
        return f"its check did not run ({error})"
    cache.write(key, fault.encode())
    return fault


def _trial(device: Device) -> str:
    inherited = {name: text for name, text in os.environ.items() if name != "DNNLPY_ARCH"}
    # The child imports what this process does, and nothing from the working folder besides.
    search = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONSAFEPATH": "1"}
    child = subprocess.run(
        [sys.executable, *_CHILD, device.filter],
        env=inherited | search | {"DNNLPY_CPU_ISA": "amx"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_TRIAL_SECONDS,
        check=False,
    )
    if child.returncode < 0:
        return f"its check crashed with signal {-child.returncode}"
    if child.returncode or child.stdout.split()[-1:] != ["passed"]:
        return f"its check failed: {(child.stderr.strip() or 'no reason').splitlines()[-1]}"
    return ""
