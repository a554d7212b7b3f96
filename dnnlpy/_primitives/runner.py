"""Runs one operation, on a device or on the reference, for arrays of any geometry."""

import abc
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .._operations import plan, run_reference
from .._problems.epilogue import PREVIOUS
from .._problems.problem import Operation
from .._problems.tensor import Tensor
from .._runtime import array as usm
from .._runtime import compiler, isa, log, threads
from .._runtime.array import AnyArray, Array, geometry, pointer_of
from .._runtime.discovery import Device, with_threads
from .._runtime.linker import PlacedPlan, link, pack
from ..codegen._arch import Arch
from ..codegen._plan import Place
from ..codegen._schedule import Schedule
from ..codegen._target import Target
from . import shortcuts
from .arrays import allocator, host_empty
from .binding import Binding, bind
from .calls import CallCache, Hazard, PreparedCall

Arrays = dict[str, AnyArray]
Outs = tuple[AnyArray, ...]


class Runner(abc.ABC):
    """`constants` are a primitive object's own copies of its weights; a function has none."""

    target: Target

    def __init__(self, operation: Operation, constants: Mapping[str, AnyArray] | None) -> None:
        self.operation = operation
        self.constants = dict(constants or {})
        self.reused = constants is not None

    def __call__(self, inputs: Arrays, outs: Outs, place: Any) -> list[AnyArray]:
        """Results go to `outs`, else to new arrays from `allocator(spec, place)`."""
        call = self._call_for(inputs, outs)
        if len(outs) == 2 and _share_memory(outs[0], outs[1]):
            raise ValueError("the two arrays of out overlap")
        for result, name, distances, may_coincide in call.hazards:
            distance = _distance(outs[result], inputs[name])
            if distance in distances and not (may_coincide and distance == 0):
                return self(inputs | {name: _snapshot(inputs[name])}, outs, place)
        return self._run(call, inputs, outs, place)

    def bind(self, inputs: Mapping[str, Tensor], outs: list[Tensor]) -> Binding:
        constants = {name: geometry(array) for name, array in self.constants.items()}
        return bind(self.operation, {**constants, **inputs}, outs)

    def prepare(
        self, binding: Binding, inputs: Mapping[str, Tensor], outs: list[Tensor]
    ) -> PreparedCall:
        hazards = []
        for i, (result, out) in enumerate(zip(binding.results, outs, strict=False)):
            for name, tensor in inputs.items():
                in_place = name.startswith("operand") and result == "dst"
                same_view = in_place and binding.tensors[name] == binding.tensors[result]
                hazards.append(Hazard(i, name, _collisions(out, tensor), same_view))
        return PreparedCall(binding, hazards, *self._compile(binding, list(inputs)))

    def _call_for(self, inputs: Arrays, outs: Outs) -> PreparedCall:
        tensors = {name: geometry(array) for name, array in inputs.items()}
        views = [geometry(out) for out in outs]
        binding = self.bind(tensors, views)
        if PREVIOUS in binding.tensors and not outs:
            raise ValueError("out is None, but a `sum` post-op or a beta other than 0 reads it")
        return self.prepare(binding, tensors, views)

    @abc.abstractmethod
    def _compile(self, binding: Binding, names: list[str]) -> tuple[Any, ...]:
        """The plan and the program of a `PreparedCall`, as far as it has them."""

    @abc.abstractmethod
    def _run(
        self, call: PreparedCall, inputs: Arrays, outs: Outs, place: Any
    ) -> list[AnyArray]: ...


class ReferenceRunner(Runner):
    target = Target.from_arch(Arch.cpu)

    def _compile(self, binding: Binding, names: list[str]) -> tuple[Any, ...]:
        if getattr(binding.problem, "algorithm", "") == "winograd":
            binding.schedule(self.target, self.reused)  # refuses what the CPU device would
        return ()

    def _run(self, call: PreparedCall, inputs: Arrays, outs: Outs, place: Any) -> list[AnyArray]:
        binding = call.binding
        if any(isinstance(array, Array) for array in (*inputs.values(), *outs)):
            host_inputs: Arrays = {name: np.asarray(array) for name, array in inputs.items()}
            host = self(host_inputs, tuple(map(np.asarray, outs)), None)
            for out, values in zip(outs, host, strict=False):
                if isinstance(out, Array):
                    usm.overwrite(out, np.asarray(values))
        else:
            host = list(outs or map(host_empty, binding.results.values()))
            arrays = self.constants | inputs | dict(zip(binding.results, host, strict=True))
            arrays[PREVIOUS] = arrays["dst"]
            if not binding.is_empty:
                views = {name: _viewed(arrays[name], t) for name, t in binding.tensors.items()}
                run_reference(binding.problem, views)
        if outs or not isinstance(place, Array):
            return list(outs or host)
        return [usm.upload(np.asarray(values), place.device, place.usm_type) for values in host]


class DeviceRunner(Runner):
    """The context of its `calls` is (the number of threads, `context`, the inputs' names)."""

    def __init__(
        self,
        operation: Operation,
        constants: Mapping[str, AnyArray] | None,
        device: Device,
        target: Target,
        calls: CallCache,
        context: Any = None,
    ) -> None:
        super().__init__(operation, constants)
        self.device = device
        self.target = target
        self.schedule: Schedule | None = None  # an object keeps its first, which fixes the packing
        self._calls = calls
        self._context = context
        self._packed: dict[str, Array] | None = None

    def __call__(self, inputs: Arrays, outs: Outs, place: Any) -> list[AnyArray]:
        if self.device._reads_host:
            return super().__call__(inputs, outs, place)
        # Host arrays go to this device with their gaps, so those with wide gaps are copied first.
        compact_outs = tuple(map(_compact, outs))
        compact_inputs = {name: _compact(array) for name, array in inputs.items()}
        results = super().__call__(compact_inputs, compact_outs, place)
        for out, result in zip(outs, results, strict=False):
            if out is not result:
                np.asarray(out)[...] = result
        return list(outs or results)

    def _call_for(self, inputs: Arrays, outs: Outs) -> PreparedCall:
        workers = threads.get_num_threads()
        key = self._calls.key((workers, self._context, tuple(inputs)), inputs.values(), outs)
        if call := self._calls.get(key):
            compiler.counts["hits"] += bool(call.program and not self.reused)
            return call
        with threads.exactly(workers):  # even if another thread sets their number meanwhile
            call = super()._call_for(inputs, outs)
        self._calls.add(key, call)
        return call

    def _compile(self, binding: Binding, names: list[str]) -> tuple[Any, ...]:
        self.target = isa.completed(self.target, self.device, binding.wanted_features)
        target = with_threads(self.target)
        schedule = self.schedule or binding.schedule(target, self.reused)
        if self.reused:
            self.schedule = schedule
        if binding.is_empty:
            return ()
        made = plan(binding.problem, binding.tensors, target, schedule)
        arguments = [*names, *binding.results]
        places = {name: Place(name) for name in (*arguments, *self.constants)}
        if self.reused and self._packed is None:
            self._packed = pack(self.device, target, PlacedPlan(made, places), self.constants)
        constants = self.constants | (self._packed or {})
        placed = PlacedPlan(made, places | {name: Place(name) for name in constants})
        program = link(self.device, target, [placed], arguments, constants, keeps_large_arena=False)
        return made, program

    def _run(self, call: PreparedCall, inputs: Arrays, outs: Outs, place: Any) -> list[AnyArray]:
        results = list(outs or (allocator(s, place)() for s in call.binding.results.values()))
        if call.program and call.plan:
            verbose = log.is_verbose()
            start = time.perf_counter()
            arrays = list(inputs.values())
            call.program.run_on(arrays, results, self.device, are_new=not outs, wait=verbose)
            if verbose:
                elapsed = (time.perf_counter() - start) * 1e3
                log.report(f"ran {call.plan.path} to {results[0].shape} in {elapsed:.3f} ms")
            elif shortcuts.is_watched():
                self._report(call, inputs, results)
        return results

    def _report(self, call: PreparedCall, inputs: Arrays, results: list[AnyArray]) -> None:
        program, arrays = call.program, list(inputs.values())
        if program and program.runs_directly_on([*arrays, *results], self.device):
            hazards = [
                (list(inputs).index(name), distances.start, distances.stop, may_coincide)
                for _, name, distances, may_coincide in call.hazards
            ]
            shortcuts.report(shortcuts.Run(program, arrays, results, hazards))


def _compact(array: AnyArray) -> AnyArray:
    if isinstance(array, Array):
        return array
    low, high = geometry(array).span
    return array.copy(order="K") if high - low > 2 * array.nbytes else array


def _distance(origin: AnyArray, array: AnyArray) -> int:
    return pointer_of(array) - pointer_of(origin)


def _collisions(a: Tensor, b: Tensor) -> range:
    """The distances of `b` from `a`, in bytes, at which their spans meet."""
    return (
        range(a.span[0] - b.span[1] + 1, a.span[1] - b.span[0]) if a.size and b.size else range(0)
    )


def _share_memory(a: AnyArray, b: AnyArray) -> bool:
    return _distance(a, b) in _collisions(geometry(a), geometry(b))


def _snapshot(array: AnyArray) -> AnyArray:
    return usm.duplicate(array) if isinstance(array, Array) else array.copy(order="K")


def _viewed(array: AnyArray, tensor: Tensor) -> Any:
    size = tensor.dtype.itemsize
    bits = np.asarray(array).view(f"u{size}")  # as_strided cannot describe bfloat16
    return as_strided(bits, tensor.shape, [stride * size for stride in tensor.strides]).view(
        tensor.dtype
    )
