"""Times contestants in turns, each in a process that is stopped while another one runs."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.contestants import CONTESTANTS, Contestant
from benchmarks.results import Timing
from benchmarks.suites import Pace
from benchmarks.workloads import Workload

ROOT = Path(__file__).parent.parent
_ENVIRONMENT = {
    "DNNLPY_DEVICE": "cpu",
    # Freed memory stays with the process, so allocating a result costs no page faults.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
}


class RaceError(Exception):
    """A contestant failed, or gave another result than the rest."""


class _Process:
    def __init__(self, name: str, contestant: Contestant) -> None:
        self.name = name
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                cwd=ROOT,
                env={**os.environ, **_ENVIRONMENT, **contestant.environment},
            )

    def send(self, method: str, *arguments: object) -> None:
        self.process.send_signal(signal.SIGCONT)
        with suppress(ConnectionError):  # `receive` reports a process that has died.
            self.connection.send((method, arguments))

    def receive(self) -> Any:
        try:
            answer, error = self.connection.recv()
        except (EOFError, ConnectionError):
            raise RaceError(f"{self.name} died with status {self.process.wait()}") from None
        # Thread pools spin after a call, and would take the cores from the next contestant.
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if error:
            raise RaceError(f"{self.name} failed:\n{error}")
        return answer

    def call(self, method: str, *arguments: object) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


class Race:
    """Starts each contestant when it is first needed, and keeps it until `close`."""

    def __init__(self, contestants: Mapping[str, Contestant] = CONTESTANTS) -> None:
        self.contestants = contestants
        self.processes: dict[str, _Process] = {}

    def close(self) -> None:
        while self.processes:
            self.processes.popitem()[1].close()

    def _process(self, name: str) -> _Process:
        if name not in self.processes:
            self.processes[name] = _Process(name, self.contestants[name])
        return self.processes[name]

    def peak_gflops(self) -> float:
        """The best of some seconds: a virtual machine's CPUs may share one core for a while."""
        measure = "dnnlpy._primitives.peak:measure_peak"
        return max(float(self._process("dnnlpy").call("evaluate", measure)) for _ in range(20))

    def time(self, work: Workload, names: Sequence[str], pace: Pace) -> Timing:
        processes = [self._process(name) for name in names]
        for process in processes:
            process.send("prepare", self.contestants[process.name].prepare, work)
        paths = {process.name: process.receive() for process in processes}
        self._check_agreement(work, {process.name: process.call("result") for process in processes})
        turns: dict[str, list[float]] = {name: [] for name in names}
        for _ in range(pace.rounds):
            for process in processes:
                turns[process.name].append(process.call("turn", pace.seconds, pace.calls_per_wait))
            processes.append(processes.pop(0))
        for process in processes:
            process.call("release")
        return Timing(turns, paths[names[0]])

    def _check_agreement(self, work: Workload, results: Mapping[str, NDArray[Any] | None]) -> None:
        """Compare everyone with the most exact contestant, a peer where there is a tie."""
        arrays = {name: result for name, result in results.items() if result is not None}
        if not arrays:
            return
        judge = min(reversed(arrays), key=lambda name: self.contestants[name].tolerance)
        expected = arrays.pop(judge)
        for name, result in arrays.items():
            disagree = f"{name} and {judge} disagree on {work.name}"
            if result.shape != expected.shape:
                raise RaceError(f"{disagree}: {result.size} values against {expected.size}")
            error = np.abs(result - expected).max() / np.abs(expected).max()
            allowed = self.contestants[name].tolerance
            if not error <= allowed:  # NaN fails too.
                raise RaceError(f"{disagree} by {error:.1e} of the largest value, over {allowed:g}")
