"""How many workers the CPU device's kernels are launched with."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from .._problems import arguments
from . import machine

_chosen: int | None = None
_override: ContextVar[int | None] = ContextVar("threads", default=None)


def set_num_threads(n: int) -> None:
    """Sets the CPU device's number of workers for all later calls, on every thread."""
    global _chosen
    _chosen = arguments.integer("n", n, 1, 2**31 - 1)


def get_num_threads() -> int:
    """The CPU device's number of workers."""
    return _override.get() or _chosen or _default(False)


def core_limit() -> int:
    """How many threads may be at work at once, in the calls of all threads together."""
    shared = _chosen or _default(False)
    own = _override.get()
    return own if own and own > shared else shared


def at_most(n: int) -> AbstractContextManager[None]:
    """Within this context, this thread's calls use no more than `n` workers."""
    return exactly(min(n, get_num_threads()))


def in_dask_task() -> AbstractContextManager[None]:
    """Within this context, this thread ignores the OMP_NUM_THREADS=1 that Dask sets."""
    return exactly(_chosen or _default(True))


@contextmanager
def exactly(n: int) -> Iterator[None]:
    """Within this context, this thread's calls use `n` workers."""
    token = _override.set(n)
    try:
        yield
    finally:
        _override.reset(token)


@functools.cache
def _default(is_dask_task: bool) -> int:
    if own := os.environ.get("DNNLPY_NUM_THREADS", "").strip():
        if count := _count(own):
            return count
        raise ValueError(f"DNNLPY_NUM_THREADS is {own!r}; it must be a whole number above 0")
    # A bad value in another library's variable is ignored here. That library reports it.
    sycl = _count(os.environ.get("DPCPP_CPU_NUM_CUS", ""))
    openmp = _count(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0])  # the outermost level
    if openmp == 1 and (is_dask_task or _runs_dask_workers()):
        openmp = 0
    return sycl or openmp or machine.usable_cores()


def _count(text: str) -> int:
    """0 for a text that is no count."""
    return int(text) if text.strip().isdecimal() else 0


def _runs_dask_workers() -> bool:
    """Dask sets OMP_NUM_THREADS=1 in each worker's process, and in the one that starts them."""
    distributed = sys.modules.get("distributed")
    kinds = (getattr(distributed, name, None) for name in ("Worker", "Nanny"))
    return any(getattr(kind, "_instances", None) for kind in kinds)
