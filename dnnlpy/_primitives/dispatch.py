"""A call's way from users' arrays to a runner on the right device, and back."""

import functools
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from .._operations import TUNED, plan
from .._problems.problem import Operation
from .._runtime import programs
from .._runtime.array import AnyArray, Array, geometry
from .._runtime.discovery import Device
from .._runtime.executable import Shortcuts
from ..codegen._arch import Arch
from ..codegen._emit import program
from ..codegen._target import Target
from ..tuning._choose import revision
from . import arrays
from .arrays import locate
from .binding import bind
from .options import Named
from .runner import Arrays, DeviceRunner, ReferenceRunner, Runner

MAX_RUNNERS = 256
_PLAIN_OUTS = (type(None), Array, np.ndarray)
_capture: ContextVar[tuple[Target, list[str]] | None] = ContextVar("capture", default=None)
_shortcuts = Shortcuts(
    1024, b"DNNLPY_VERBOSE", b"DNNLPY_DEVICE", b"DNNLPY_ARCH", b"DNNLPY_FORCE_SPIRV"
)


def call(operation: Operation, named: Named, out: Any, device: Any, example: Any) -> Any:
    """One function call. Its results are of the same kind as `example`."""
    capture = _capture.get()
    context = (
        operation,
        device.queue if type(device) is Device else device,
        revision() if isinstance(operation, TUNED) else None,
        capture is None,
        type(example),
        *named,
    )
    if (result := _shortcuts.run(context, named.values(), out)) is not None:
        programs.counts["hits"] += 1
        return result
    inputs, outs = take(named, operation.names), arrays.writable(out)
    if capture:
        capture[1].append(_source(operation, inputs, outs, capture[0]))
        return out
    runner = runner_for(operation, locate(device, (*inputs.values(), *outs)))
    result = finish(runner, inputs, outs, out, example)
    remember(_shortcuts, context, runner, named, inputs, out, example)
    return result


def take(named: Named, names: Mapping[str, str] | None = None) -> Arrays:
    """The first array is the source, whose type decides the arithmetic."""
    inputs: Arrays = {}
    for name, obj in named.items():
        convert = arrays.readable if inputs else arrays.source
        inputs[name] = convert(label(name, names or {}), obj)
    return inputs


def label(name: str, names: Mapping[str, str]) -> str:
    return names.get(name, "an array in post_ops" if name.startswith("operand") else name)


def finish(
    runner: Runner, inputs: Arrays, outs: tuple[AnyArray, ...], out: Any, example: Any
) -> Any:
    first = next(iter(inputs.values()))
    results = runner(inputs, outs, first if isinstance(first, Array) else None)
    converted = (out,) if outs else tuple(arrays.like(example, result) for result in results)
    # Whoever reads a dpnp array waits elsewhere, which on the CPU device leaves a core idle.
    made = results[0]
    if isinstance(made, Array) and arrays.is_dpnp(converted[0]) and made.device._reads_host:
        made._memory.stream.wait()
    return converted if len(converted) > 1 else converted[0]


def remember(
    shortcuts: Shortcuts,
    context: Any,
    runner: Runner,
    named: Named,
    inputs: Arrays,
    out: Any,
    example: Any,
) -> None:
    """Adds a call that has just run, if its arrays went in and came out as they were."""
    same_kind = type(example) is type(inputs["src"]) and type(out) in _PLAIN_OUTS
    unconverted = same_kind and all(named[name] is inputs[name] for name in named)
    if unconverted and (shortcut := runner.shortcut(inputs, out)):
        shortcuts.add(context, inputs.values(), out, shortcut)


def runner_for(operation: Operation, device: Device | None) -> Runner:
    if device is None:
        return ReferenceRunner(operation, None)
    tables = revision() if isinstance(operation, TUNED) else None
    return _runner(operation, device, device.target, device.queue, device._takes_spirv, tables)


@functools.lru_cache(maxsize=MAX_RUNNERS)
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
