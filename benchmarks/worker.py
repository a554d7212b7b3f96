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

from benchmarks.agreement import sample
from benchmarks.contestants import Runner
from benchmarks.workloads import Workload

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


class Worker:
    def __init__(self) -> None:
        self.runner: Runner | None = None

    def prepare(self, function: str, work: Workload) -> str | None:
        """The runner's code path, or None if the contestant cannot run on this CPU."""
        prepare: Callable[[Workload], Runner | None] = pkgutil.resolve_name(function)
        self.runner = prepare(work)
        return self.runner.path if self.runner else None

    def result(self) -> NDArray[np.float64] | None:
        """Run once, and return a `sample` of the result."""
        assert self.runner
        output = self.runner.run()
        self.runner.wait()
        result = self.runner.result(output)
        return None if result is None else sample(result)

    def turn(self, seconds: float) -> float:
        """The mean seconds of a call, once the threads are awake and the caches warm."""
        if seconds:
            self._repeat(seconds / 4)
        return self._repeat(seconds)

    def _repeat(self, seconds: float) -> float:
        """It waits after every call, as the peers must."""
        assert self.runner
        run = self.runner.run
        wait = self.runner.wait
        calls = 0
        start = self.runner.clock()
        end = time.perf_counter() + seconds
        while not calls or time.perf_counter() < end:
            run()
            wait()
            calls += 1
        return (self.runner.clock() - start) / calls

    def memory(self) -> int | None:
        assert self.runner
        return self.runner.memory()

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
