"""Times contestants in turns, each in a process that is stopped while another one runs."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from benchmarks import agreement, saturation
from benchmarks.contestants import CONTESTANTS, Contestant
from benchmarks.holds import Hold
from benchmarks.language import Generation
from benchmarks.libraries import Library
from benchmarks.models import ROOT, Model
from benchmarks.results import Timing
from benchmarks.suites import Pace
from benchmarks.traffic import Stream, TextStream
from benchmarks.workloads import Workload

_ENVIRONMENT = {
    "DNNLPY_DEVICE": "cpu",
    # Freed memory stays with the process, so allocating a result costs no page faults.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
}


class RaceError(Exception):
    """A contestant failed, or gave another result than the rest."""


class _Process:
    def __init__(self, name: str, variables: Mapping[str, str]) -> None:
        self.name = name
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                cwd=ROOT,
                env={**os.environ, **_ENVIRONMENT, **variables},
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

    def __init__(
        self, contestants: Mapping[str, Contestant] = CONTESTANTS, hold: Hold | None = None
    ) -> None:
        self.contestants = contestants
        self.hold = hold
        self.saturates: dict[str, bool] = {}
        self.processes: dict[str, _Process] = {}

    def close(self) -> None:
        while self.processes:
            self.processes.popitem()[1].close()

    def _process(self, name: str) -> _Process:
        if name not in self.processes:
            held = self.hold.environment if self.hold else {}
            self.processes[name] = _Process(name, {**self.contestants[name].environment, **held})
        return self.processes[name]

    def _saturates(self, process: _Process) -> bool:
        if process.name not in self.saturates:
            process.call("prepare", self.contestants[process.name].prepare, saturation.PROBE)
            self.saturates[process.name] = saturation.shows_in(process.call("result"))
        return self.saturates[process.name]

    def peak_gflops(self) -> float:
        """The best of some seconds: a virtual machine's CPUs may share one core for a while."""
        measure = "dnnlpy._primitives.peak:measure_peak"
        return max(float(self._process("dnnlpy").call("evaluate", measure)) for _ in range(20))

    def time(self, work: Workload, names: Sequence[str], pace: Pace) -> Timing:
        if isinstance(work, Model):
            work.export_if_missing()
        if isinstance(work, Stream | Library | Generation):
            work.path()  # it is made or downloaded once, before the contestants ask for it
        processes = [self._process(n) for n in names if not self.hold or self.hold.admits(n)]
        suspects = saturation.SUSPECTS if saturation.can_occur(work) else ()
        saturating = [p.name for p in processes if p.name in suspects and self._saturates(p)]
        for process in processes:
            process.send("prepare", self.contestants[process.name].prepare, work)
        paths = {process.name: process.receive() for process in processes}
        processes = [process for process in processes if paths[process.name] is not None]
        # A saturating peer's layer is simply wrong. Its model has an error, like any other.
        checked = [p for p in processes if isinstance(work, Model) or p.name not in saturating]
        errors = self._check_results(work, checked)
        turns: dict[str, list[float]] = {name: [] for name in names}
        for _ in range(pace.rounds):
            for process in processes:
                turns[process.name].append(process.call("turn", pace.seconds))
            processes = processes[1:] + processes[:1]
        memory = {each.name: size for each in processes if (size := each.call("memory"))}
        for process in processes:
            process.call("release")
        return Timing(turns, paths.get(names[0]) or "", errors, memory, saturating)

    def _check_results(self, work: Workload, processes: list[_Process]) -> dict[str, float]:
        """For a model, it gives each contestant's error."""
        results = {p.name: result for p in processes if (result := p.call("result")) is not None}
        try:
            if isinstance(work, Model) or (isinstance(work, TextStream) and work.is_quantised):
                expected = agreement.sample(work.expected())
                return agreement.check_model(results, expected, self.contestants)
            agreement.check_among(results, self.contestants)
        except agreement.DisagreementError as error:
            raise RaceError(str(error)) from None
        return {}
