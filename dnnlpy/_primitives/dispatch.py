"""Hands a call's arrays to a runner on the right device, and returns its results."""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

from .._operations import TUNED, plan
from .._problems.problem import Operation
from .._problems.resize import AxisRule
from .._runtime import compiler, discovery
from .._runtime.array import Array, geometry
from .._runtime.discovery import Device
from .._runtime.threads import get_num_threads
from ..codegen._arch import Arch
from ..codegen._emit import program
from ..codegen._target import Target
from ..ir._stmt import Kernel
from ..tuning._revision import revision_reader
from . import arrays, shortcuts
from .arrays import locate
from .binding import bind
from .calls import CallCache
from .options import Named
from .runner import Arrays, DeviceRunner, Outs, ReferenceRunner, Runner

MAX_FUNCTION_CALLS = 4096

Render = Callable[[Iterable[Kernel], Target], str]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Placeholder(abc.ABC):
    """Stands for an array in a traced function. A call that gets one is recorded, and not run."""

    @abc.abstractmethod
    def record(self, operation: Operation, named: Mapping[str, Any], out: Any) -> Any:
        """Placeholders for the call's results."""

    @abc.abstractmethod
    def tables(self, rules: Mapping[int, AxisRule]) -> dict[str, Any]:
        """Placeholders for the inputs with which `Resample` resizes it. Sizes may be free."""


def placeholder_in(named: Named) -> Placeholder | None:
    return next((obj for obj in named.values() if isinstance(obj, Placeholder)), None)


class _Capture(NamedTuple):
    target: Target
    render: Render
    sources: list[str]


_capture: ContextVar[_Capture | None] = ContextVar("capture", default=None)
_calls = CallCache(MAX_FUNCTION_CALLS)


def repeatable(function: _Function) -> _Function:
    """Lets a repeated call skip the function, which must be pure and end in one `call`."""
    name = function.__name__

    @functools.wraps(function)
    def repeating(*arguments: Any, **named: Any) -> Any:
        if _capture.get():
            return function(*arguments, **named)
        context, given, out = (name, get_num_threads()), (arguments, named), named.get("out")
        if (result := _calls.repeat(context, given, out)) is None:
            return _calls.learn(context, given, out, lambda: function(*arguments, **named))
        compiler.counts["hits"] += 1
        return result

    return cast(_Function, repeating)


def call(operation: Operation, named: Named, out: Any, device: Any, example: Any) -> Any:
    """One function call. Its results are of the same kind as `example`."""
    if capture := _capture.get():
        capture.sources.append(_source(operation, take(named, operation), out, capture))
        return out
    device_key = device
    if device is not None and not isinstance(device, str):
        device = discovery.resolve(device)
        device_key = device and device.queue
    tuning = None
    if isinstance(operation, TUNED):
        revision = revision_reader()
        shortcuts.assume(revision, tuning := revision())
    context = (operation, device_key, tuning)
    run = functools.partial(_run, operation, named, out, device, example, context)
    if shortcuts.is_watched() or not (example is None or example is next(iter(named.values()))):
        return run()
    # This serves calls that are not `repeatable`, or that derive arrays from their arguments.
    key = (get_num_threads(), context, example is None)
    if (result := _calls.repeat(key, (named, out), out)) is None:
        return _calls.learn(key, (named, out), out, run)
    compiler.counts["hits"] += 1
    return result


def _run(
    operation: Operation, named: Named, out: Any, device: Any, example: Any, context: Any
) -> Any:
    if (traced := placeholder_in(named)) is not None:
        return traced.record(operation, named, out)
    inputs = take(named, operation)
    outs = arrays.writable(out)
    runner = runner_for(operation, locate(device, (*inputs.values(), *outs)), context)
    return finish(runner, inputs, outs, out, example)


def take(named: Named, operation: Operation) -> Arrays:
    """The call's arrays, in types that the operation reads.

    An operation whose `keeps_types` is true gets the `STORED` types as they are, and one with
    `readable_types` gets those. For the others, the first array is the source, whose type decides
    the arithmetic.
    """
    keeps_types = getattr(operation, "keeps_types", False)
    selects = getattr(operation, "kind", None) in ("max", "min")  # its results are source values
    inputs: Arrays = {}
    for name, obj in named.items():
        known_as = label(name, operation.names)
        if hasattr(operation, "readable_types"):
            inputs[name] = arrays.readable(known_as, obj, operation.readable_types)
        elif keeps_types:
            inputs[name] = arrays.stored(known_as, obj)
        elif inputs:
            inputs[name] = arrays.readable(known_as, obj)
        else:
            inputs[name] = arrays.source(known_as, obj, exact=selects)
    return inputs


def label(name: str, names: Mapping[str, str]) -> str:
    return names.get(name, "an array in post_ops" if name.startswith("operand") else name)


def runner_for(operation: Operation, device: Device | None, context: Any) -> Runner:
    if device is None:
        return ReferenceRunner(operation, None)
    return DeviceRunner(operation, None, device, device.target, _calls, context)


def finish(runner: Runner, inputs: Arrays, outs: Outs, out: Any, example: Any) -> Any:
    first = next(iter(inputs.values()))
    results = runner(inputs, outs, first if isinstance(first, Array) else example)
    if outs:
        arrays.wait_for_dpnp(out, results[0])
        return out
    return arrays.in_kind(example, results)


@contextmanager
def capture_source(arch: Arch | str | Target, render: Render = program) -> Iterator[list[str]]:
    """Within this context, calls run nothing, and add their kernels' text to the list."""
    target = arch if isinstance(arch, Target) else Target.from_arch(Arch(arch))
    capture = _Capture(target, render, [])
    token = _capture.set(capture)
    try:
        yield capture.sources
    finally:
        _capture.reset(token)


def _source(operation: Operation, inputs: Arrays, out: Any, capture: _Capture) -> str:
    tensors = {name: geometry(array) for name, array in inputs.items()}
    binding = bind(operation, tensors, [geometry(array) for array in arrays.writable(out)])
    if binding.is_empty:
        return ""
    target = capture.target
    made = plan(binding.problem, binding.tensors, target, binding.schedule(target, reused=True))
    return capture.render([launch.kernel for launch in made.prepare + made.launches], target)
