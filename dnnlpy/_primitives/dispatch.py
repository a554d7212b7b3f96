"""A call's way from users' arrays to a runner on the right device, and back."""

import functools
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .._problems import conv
from .._problems.problem import Operation
from .._runtime import discovery
from .._runtime.array import AnyArray, Array, geometry
from .._runtime.discovery import Device
from ..codegen._arch import Arch
from ..codegen._emit import program
from ..codegen._generate import plan
from ..codegen._target import Target
from ..tuning._choose import revision
from . import arrays
from .binding import bind
from .options import Named
from .runner import Arrays, DeviceRunner, ReferenceRunner, Runner

_LABELS = {"src": "the first array", "weights": "the weights"}
_capture: ContextVar[tuple[Target, list[str]] | None] = ContextVar("capture", default=None)


def call(operation: Operation, named: Named, out: Any, device: Any, example: Any) -> Any:
    """One function call. Its results are of the same kind as `example`."""
    inputs, outs = take(named), arrays.writable(out)
    if capture := _capture.get():
        capture[1].append(_source(operation, inputs, outs, capture[0]))
        return out
    runner = runner_for(operation, locate(device, (*inputs.values(), *outs)))
    return finish(runner, inputs, outs, out, example)


def take(named: Named) -> Arrays:
    """The first array is the source, whose type decides the arithmetic."""
    inputs = {}
    for name, obj in named.items():
        convert = arrays.readable if inputs else arrays.source
        inputs[name] = convert(_LABELS.get(name, name), obj)
    return inputs


def finish(
    runner: Runner, inputs: Arrays, outs: tuple[AnyArray, ...], out: Any, example: Any
) -> Any:
    first = next(iter(inputs.values()))
    results = runner(inputs, outs, first if isinstance(first, Array) else None)
    if outs:
        return out
    converted = tuple(arrays.like(example, result) for result in results)
    return converted if len(converted) > 1 else converted[0]


def locate(device: Any, data: Iterable[Any]) -> Device | None:
    """The device that was asked for, else the one where the data lives. None is the reference."""
    resident = next((array for array in data if isinstance(array, Array)), None)
    if resident is None:
        found = discovery.resolve(device)
        return found and discovery.for_host_data(found)
    home = discovery.own_device(resident._memory.stream)
    if device is None:
        return home
    found = discovery.resolve(device)
    # A filter names a device, not a context, so the data's own context will do.
    same = found and isinstance(device, str) and found.queue.sycl_device == home.queue.sycl_device
    return home if same else found


def runner_for(operation: Operation, device: Device | None) -> Runner:
    if device is None:
        return ReferenceRunner(operation, None)
    tables = revision() if isinstance(operation, conv.Forward | conv.BackwardData) else None
    return _runner(operation, device, device.target, device._takes_spirv, tables)


@functools.lru_cache(maxsize=256)
def _runner(operation: Operation, device: Device, target: Target, *_settings: Hashable) -> Runner:
    return DeviceRunner(operation, None, device, target)


@contextmanager
def capture_source(arch: Arch | str) -> Iterator[list[str]]:
    """Function calls made meanwhile run nothing, and add their OpenCL C to the list."""
    sources: list[str] = []
    token = _capture.set((Target.from_arch(Arch(arch)), sources))
    try:
        yield sources
    finally:
        _capture.reset(token)


def _source(
    operation: Operation, inputs: Arrays, outs: tuple[AnyArray, ...], target: Target
) -> str:
    tensors = {name: geometry(array) for name, array in inputs.items()}
    binding = bind(operation, tensors, [geometry(out) for out in outs])
    if binding.is_empty:
        return ""
    made = plan(binding.problem, binding.tensors, target, binding.schedule(target, reused=True))
    return program((launch.kernel for launch in made.prepare + made.launches), target)
