"""Measures a device's peak rate of float32 multiply-adds."""

import time
from typing import Any

from .._problems.errors import DeviceError
from .._problems.tensor import Spec
from .._runtime import array as usm
from .._runtime import discovery
from .._runtime.program import PlacedPlan, Program
from ..codegen import _peak
from ..codegen._plan import Place, Plan
from ..codegen._target import target_of

_REPEATS = 40


def measure_peak(device: Any = None) -> float:
    """In GFLOP/s: the best of several short runs."""
    found = discovery.resolve(device)
    if found is None:
        raise DeviceError("the reference has no peak to measure")
    found = discovery.for_host_data(found)
    target = discovery.with_threads(target_of(found._stream.facts))
    dst = usm.allocate(Spec(1, "float32"), found)
    launch, operations = _peak.launch(target)
    placed = PlacedPlan(Plan("peak", (launch,)), {"dst": Place("dst")})
    program = Program(found, target, [placed], ["dst"])
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        program.run([dst], wait=True)
        times.append(time.perf_counter() - start)
    return operations / min(times) / 1e9
