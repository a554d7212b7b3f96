"""Measures a device's peak rate of multiply-adds."""

import time
from typing import Any

from .._problems.errors import DeviceError
from .._problems.tensor import Spec
from .._problems.types import DType
from .._runtime import array as usm
from .._runtime import discovery, isa
from .._runtime.discovery import Device
from .._runtime.linker import PlacedPlan, link
from ..codegen import _peak
from ..codegen._instructions import matrix_form
from ..codegen._plan import Launch, Place, Plan
from ..codegen._target import Target, cpu_features_for, target_of

_REPEATS = 40


def measure_peak(device: Any = None) -> float:
    """Of float32, in GFLOP/s: the best of several short runs."""
    found = _resolved(device)
    target = discovery.with_threads(target_of(found._stream.facts))
    return _rate(found, target, *_peak.launch(target))


def measure_matrix_peak(device: Any, src: DType, weights: DType) -> float:
    """That of AMX on operands of these types, in GOP/s."""
    from ..codegen._cpu.matrix import peak  # generators load on first use

    found = _resolved(device)
    target = discovery.with_threads(isa.completed(found.target, found, cpu_features_for(src)))
    on_vectors = target.special_instruction(src, weights)
    instruction = on_vectors and matrix_form(on_vectors, target.features)
    if not instruction:
        raise DeviceError(f"{found.name} has no AMX for {src} and {weights}")
    return _rate(found, target, *peak.launch(target, instruction))


def _resolved(device: Any) -> Device:
    found = discovery.resolve(device)
    if found is None:
        raise DeviceError("the reference has no peak to measure")
    return discovery.for_host_data(found)


def _rate(found: Device, target: Target, launch: Launch, operations: int) -> float:
    dst = usm.allocate(Spec(1, "float32"), found)
    placed = PlacedPlan(Plan("peak", (launch,)), {"dst": Place("dst")})
    program = link(found, target, [placed], ["dst"])
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        program.run([dst], wait=True)
        times.append(time.perf_counter() - start)
    return operations / min(times) / 1e9
