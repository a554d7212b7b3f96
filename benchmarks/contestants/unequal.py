"""Models on unequal cores: a busy process is pinned to one of them, and takes half of its time."""

import os
import pkgutil
import signal
import subprocess
import sys
import time
from functools import cache, partial

from benchmarks.contestants import Runner, in_spells
from benchmarks.models import Model

# It ends with its parent, even while it is stopped.
_BUSY_PROGRAM = """
import ctypes, os, signal
ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
os.kill(os.getpid(), signal.SIGSTOP)
while True:
    pass
"""


@cache
def _busy_process() -> "subprocess.Popen[bytes]":
    """It is stopped, but for this contestant's turns."""
    process = subprocess.Popen([sys.executable, "-c", _BUSY_PROGRAM])
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    return process


def _prepared(contestant: str, work: Model) -> Runner:
    runner: Runner = pkgutil.resolve_name(f"{__package__}.{contestant}:float32")(work)
    return runner


def _mean_seconds(runner: Runner, seconds: float) -> float:
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        runner.run()
        calls += 1
    return elapsed / calls


def _slowed(contestant: str, work: Model) -> Runner:
    runner, busy = _prepared(contestant, work), _busy_process()

    def spell(seconds: float) -> float:
        busy.send_signal(signal.SIGCONT)
        try:
            return _mean_seconds(runner, seconds)
        finally:
            busy.send_signal(signal.SIGSTOP)

    return in_spells(spell, runner.result(runner.run()))


dnnlpy = partial(_slowed, "ours")
openvino = partial(_slowed, "ov")
onnxruntime = partial(_slowed, "ort")


def ideal(work: Model) -> Runner:
    """Our time on equal cores, scaled for the loss of half a core."""
    runner, cores = _prepared("ours", work), len(os.sched_getaffinity(0))
    return in_spells(
        lambda seconds: _mean_seconds(runner, seconds) * cores / (cores - 0.5),
        runner.result(runner.run()),
    )
