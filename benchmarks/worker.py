"""A contestant's process. It calls the methods that the race names and sends the answers."""

import ctypes
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.contestants import Runner
from benchmarks.workloads import Workload

_SAMPLE_SIZE = 1 << 18
_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


class Worker:
    def __init__(self) -> None:
        self.runner: Runner | None = None

    def prepare(self, function: str, work: Workload) -> str:
        prepare: Callable[[Workload], Runner] = pkgutil.resolve_name(function)
        self.runner = prepare(work)
        return self.runner.path

    def result(self) -> NDArray[np.float64] | None:
        """Run once. Return a small result flat, and a fixed sample of a large one."""
        assert self.runner
        output = self.runner.run()
        self.runner.wait()
        result = self.runner.result(output)
        if result is None:
            return None
        if result.size <= _SAMPLE_SIZE:
            return result.astype(np.float64).ravel()
        picks = np.random.default_rng(0).integers(result.size, size=_SAMPLE_SIZE)
        return np.asarray(result[np.unravel_index(picks, result.shape)], np.float64)

    def turn(self, seconds: float, calls_per_wait: int) -> float:
        """The mean seconds of a call, once the threads are awake and the caches warm."""
        if seconds:
            self._repeat(seconds / 4, 1)
        return self._repeat(seconds, calls_per_wait)

    def _repeat(self, seconds: float, calls_per_wait: int) -> float:
        assert self.runner
        run, wait, clock = self.runner.run, self.runner.wait, self.runner.clock
        calls, start, end = 0, clock(), time.perf_counter() + seconds
        while not calls or time.perf_counter() < end:
            for _ in range(calls_per_wait):
                run()
            wait()
            calls += calls_per_wait
        return (clock() - start) / calls

    def release(self) -> None:
        self.runner = None
        _libc.malloc_trim(0)

    def evaluate(self, function: str) -> Any:
        return pkgutil.resolve_name(function)()


def serve(connection: Connection) -> None:
    # A stopped process cannot notice that the race has died, so the kernel must end it.
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    worker = Worker()
    while True:
        method, arguments = connection.recv()
        try:
            connection.send((getattr(worker, method)(*arguments), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
