"""Runs a check that may end its process in a child, and keeps the verdict with the kernels."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from . import cache, compiler
from .discovery import Device

_SECONDS = 120
# Code that is wrong raises these itself. Any other signal comes from outside, such as Ctrl-C.
_FAULT_SIGNALS = (signal.SIGILL, signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT)
_OUT_OF_MEMORY = re.compile("MemoryError|bad_alloc|out of memory|cannot allocate", re.IGNORECASE)


def fault(device: Device, name: str, arguments: Sequence[str], variables: Mapping[str, str]) -> str:
    """What went wrong in the check of that name, or nothing.

    The child is Python with the `arguments` and then the device's filter. It must print "passed".
    A failure that another run might not repeat is not kept.
    """
    from . import recipes  # it imports the emitter, which a warm start does without

    identity = f"{name} trial {recipes.sources_digest()}"
    key = cache.RECIPE_PREFIX + compiler.key_of(device, identity)
    if (kept := cache.read(key)) is not None:
        return kept.decode()
    try:
        child = _run([*arguments, device.filter], variables)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"its check did not run ({error})"
    if child.returncode < 0 and -child.returncode not in _FAULT_SIGNALS:
        return f"its check was stopped by signal {-child.returncode}"
    if child.returncode and _OUT_OF_MEMORY.search(child.stderr):
        return "its check ran out of memory"
    verdict = _verdict(child)
    cache.write(key, verdict.encode())
    return verdict


def _run(arguments: list[str], variables: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    inherited = {name: text for name, text in os.environ.items() if name != "DNNLPY_ARCH"}
    # The child imports what this process does, and nothing from the working folder besides.
    search = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONSAFEPATH": "1"}
    return subprocess.run(
        [sys.executable, *arguments],
        env={**inherited, **search, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_SECONDS,
        check=False,
    )


def _verdict(child: subprocess.CompletedProcess[str]) -> str:
    if child.returncode < 0:
        return f"its check crashed with signal {-child.returncode}"
    if child.returncode or child.stdout.split()[-1:] != ["passed"]:
        return f"its check failed: {(child.stderr.strip() or 'no reason').splitlines()[-1]}"
    return ""
