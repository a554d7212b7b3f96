"""Keeps PyTorch's idle threads off the cores while a program runs.

After each parallel operator, OpenMP's workers spin for milliseconds in wait for the next one.
"""

import ctypes

import torch

_PAUSE_SOFT = 1  # omp_pause_soft
# The name is looked up in the OpenMP runtime that PyTorch is linked with, if it has one.
_pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)


def stop_spinning() -> None:
    """Ends the calling thread's workers. PyTorch's next parallel operator starts new ones."""
    if _pause:
        _pause(_PAUSE_SOFT)
