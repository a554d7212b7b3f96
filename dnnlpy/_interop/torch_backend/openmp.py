"""Keeps PyTorch's threads from competing with the device's.

After each parallel operator, OpenMP's workers spin for milliseconds in wait for the next one, on
the cores that the next program needs. A small operator therefore runs without them. Ending the
workers before each program costs more than their spinning does.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

MAX_SERIAL_ELEMENTS = 2**20  # in all of an operator's tensors; a larger one gains from threads

# The name is looked up in the OpenMP runtime that PyTorch is linked with, if it has one. Unlike
# `torch.set_num_threads`, it affects only the calling thread.
_set_threads = getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", lambda _: None)


def on_one_thread(operator: Callable[..., Any]) -> Callable[..., Any]:
    def serial_operator(*arguments: Any, **named: Any) -> Any:
        threads = torch.get_num_threads()
        try:
            _set_threads(1)
            return operator(*arguments, **named)
        finally:
            _set_threads(threads)

    return serial_operator
