"""Runs one operation on one device, for arrays of any geometry."""

import abc
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .._operations import plan, run_reference
from .._problems.epilogue import PREVIOUS
from .._problems.problem import Operation
from .._problems.tensor import Spec, Tensor
from .._runtime import array as usm
from .._runtime import programs, vnni
from .._runtime.array import AnyArray, Array, geometry, pointer_of
from .._runtime.discovery import Device
from .._runtime.executable import Executable, Shortcuts
from ..codegen._arch import Arch
from ..codegen._plan import Plan
from ..codegen._schedule import Schedule
from ..codegen._target import Target
from .arrays import host_allocator, host_empty
from .binding import Binding, bind

Arrays = dict[str, AnyArray]
_MAX_GEOMETRIES = 64


@dataclass(frozen=True)
class Call:
    """All that is known of a call before its arrays' addresses are."""

    binding: Binding
    # (result, input, the input's distances from the result at which they overlap, same view?)
    hazards: list[tuple[int, str, range, bool]]
    plan: Plan | None = None
    executable: Executable | None = None


class Runner(abc.ABC):
    """`constants` are a primitive object's own copies of its weights; a function has none."""

    target: Target

    def __init__(self, operation: Operation, constants: Mapping[str, AnyArray] | None) -> None:
        self.operation = operation
        self.constants = dict(constants or {})
        self.reused = constants is not None
        self._calls: dict[tuple[Any, ...], Call] = {}
        self._lock = threading.RLock()
        self.shortcuts = Shortcuts(_MAX_GEOMETRIES, b"DNNLPY_VERBOSE")  # of a primitive object

    def __call__(self, inputs: Arrays, outs: tuple[AnyArray, ...], place: Any) -> list[AnyArray]:
        """Results go to `outs`, else to new arrays beside the `Array` `place`, else to the host."""
        key = _key(inputs, outs)
        if (call := self._calls.get(key)) is None:
            tensors = {name: geometry(array) for name, array in inputs.items()}
            views = [geometry(out) for out in outs]
            binding = self.bind(tensors, views)
            if PREVIOUS in binding.tensors and not outs:
                raise ValueError("out is None, but a `sum` post-op or a beta other than 0 reads it")
            call = self.prepare(binding, tensors, views)
            with self._lock:
                if len(self._calls) >= _MAX_GEOMETRIES:
                    del self._calls[next(iter(self._calls))]
                self._calls[key] = call
        elif call.executable and not self.reused:
            programs.counts["hits"] += 1
        if len(outs) == 2 and _share_memory(outs[0], outs[1]):
            raise ValueError("the two arrays of out overlap")
        for result, name, distances, same_view in call.hazards:
            distance = _distance(outs[result], inputs[name])
            if distance in distances and not (same_view and distance == 0):
                return self(inputs | {name: _snapshot(inputs[name])}, outs, place)
        return self._run(call, inputs, outs, place)

    def shortcut(self, inputs: Arrays, out: AnyArray | None) -> Any:
        """For repeating a call that has just run, where only its addresses will need a look."""
        return None

    def bind(self, inputs: Mapping[str, Tensor], outs: list[Tensor]) -> Binding:
        constants = {name: geometry(array) for name, array in self.constants.items()}
        return bind(self.operation, {**constants, **inputs}, outs)

    def prepare(self, binding: Binding, inputs: Mapping[str, Tensor], outs: list[Tensor]) -> Call:
        hazards = []
        for i, (result, out) in enumerate(zip(binding.results, outs, strict=False)):
            for name, tensor in inputs.items():
                in_place = name.startswith("operand") and result == "dst"
                same_view = in_place and binding.tensors[name] == binding.tensors[result]
                hazards.append((i, name, _collisions(out, tensor), same_view))
        with self._lock:
            return Call(binding, hazards, *self._compile(binding, list(inputs)))

    @abc.abstractmethod
    def _compile(self, binding: Binding, names: list[str]) -> tuple[Any, ...]:
        """The rest of a `Call`."""

    @abc.abstractmethod
    def _run(
        self, call: Call, inputs: Arrays, outs: tuple[AnyArray, ...], place: Array | None
    ) -> list[AnyArray]: ...


class ReferenceRunner(Runner):
    target = Target.from_arch(Arch.cpu)

    def _compile(self, binding: Binding, names: list[str]) -> tuple[Any, ...]:
        if getattr(binding.problem, "algorithm", "") == "winograd":
            binding.schedule(self.target, self.reused)  # refuses what the CPU device would
        return ()

    def _run(
        self, call: Call, inputs: Arrays, outs: tuple[AnyArray, ...], place: Array | None
    ) -> list[AnyArray]:
        binding = call.binding
        if any(isinstance(array, Array) for array in (*inputs.values(), *outs)):
            host = self({n: np.asarray(a) for n, a in inputs.items()}, _on_host(outs), None)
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
        if outs or place is None:
            return list(outs or host)
        return [usm.upload(np.asarray(values), place.device, place.usm_type) for values in host]


class DeviceRunner(Runner):
    def __init__(
        self,
        operation: Operation,
        constants: Mapping[str, AnyArray] | None,
        device: Device,
        target: Target,
        schedule: Schedule | None = None,
    ) -> None:
        super().__init__(operation, constants)
        self.device, self.target = device, target
        self.schedule = schedule  # a primitive object keeps its first, which fixes the packing
        self._packed: dict[str, Array] | None = None
        self._reads_host = device._reads_host

    def _compile(self, binding: Binding, names: list[str]) -> tuple[Any, ...]:
        if binding.multiplies_bytes:  # asking may take a build, which floats are spared
            self.target = vnni.completed(self.target, self.device)
        schedule = self.schedule or binding.schedule(self.target, self.reused)
        if binding.is_empty:
            return ()
        made = plan(binding.problem, binding.tensors, self.target, schedule)
        launches, scratch = made.launches, dict(made.scratch)
        if self.reused:
            self.schedule = schedule
            self._packed = self._pack(made) if self._packed is None else self._packed
        else:
            launches, scratch = made.prepare + launches, {**made.packed, **scratch}
        fixed, arguments = self.constants | (self._packed or {}), [*names, *binding.results]
        return made, Executable(self.device, self.target, launches, arguments, fixed, scratch)

    def _pack(self, made: Plan) -> dict[str, Array]:
        packed = {
            n: usm.allocate(Spec(size, np.uint8), self.device) for n, size in made.packed.items()
        }
        if made.prepare:
            fixed = self.constants | packed
            Executable(self.device, self.target, made.prepare, (), fixed, made.scratch).run([])
        return packed

    def _run(
        self, call: Call, inputs: Arrays, outs: tuple[AnyArray, ...], place: Array | None
    ) -> list[AnyArray]:
        given = (*inputs.values(), *outs)
        queues, touches_host = self._lent_to(given), _touches_host(given)
        if touches_host and not self._reads_host:
            return self._staged(inputs, outs, place)
        results = list(outs or (_allocator(s, place)() for s in call.binding.results.values()))
        if call.executable and call.plan:
            verbose, start = programs.is_verbose(), time.perf_counter()
            with self.device._stream.fenced(queues, finishes=touches_host or verbose):
                call.executable.run([*inputs.values(), *results], wait=touches_host or verbose)
            if verbose:
                elapsed = (time.perf_counter() - start) * 1e3
                programs.report(f"ran {call.plan.path} to {results[0].shape} in {elapsed:.3f} ms")
        return results

    def shortcut(self, inputs: Arrays, out: AnyArray | None) -> Any:
        outs = () if out is None else (out,)
        call, given = self._calls.get(_key(inputs, outs)), (*inputs.values(), *outs)
        if not (call and call.executable) or len(call.binding.results) > 1:
            return None
        touches_host = _touches_host(given)
        if self._lent_to(given) or (touches_host and not self._reads_host) or programs.is_verbose():
            return None
        hazards = [
            (list(inputs).index(name), distances.start, distances.stop, same_view)
            for _, name, distances, same_view in call.hazards
        ]
        place = given[0] if isinstance(given[0], Array) else None
        allocate = None if outs else _allocator(call.binding.results["dst"], place)
        return call.executable.shortcut(hazards, allocate, touches_host)

    def _lent_to(self, arrays: tuple[AnyArray, ...]) -> list[Any]:
        """The queues on which others may have work for these arrays, or may look for ours."""
        stream = self.device._stream
        queues = [] if self.device._users_queue is None else [self.device._users_queue]
        for array in arrays:
            if not isinstance(array, Array):
                continue
            if array._memory.stream is not stream:
                raise ValueError(
                    f"an array on {array.device} belongs to another SYCL device or context than "
                    f"the call, on {self.device}; move it with dnnlpy.asarray(array, device=queue)"
                )
            if array._memory.lent and (queue := stream.queue_of(array._memory)) not in queues:
                queues.append(queue)
        return queues

    def _staged(
        self, inputs: Arrays, outs: tuple[AnyArray, ...], place: Array | None
    ) -> list[AnyArray]:
        """Host arrays go to the device's memory, and results come back."""

        def staged(array: AnyArray) -> Array:
            return array if isinstance(array, Array) else usm.upload(array, self.device)

        moved: Arrays = {name: staged(array) for name, array in inputs.items()}
        results = self(moved, tuple(map(staged, outs)), place or moved["src"])
        self.device._stream.wait()
        for out, result in zip(outs, results, strict=False):
            if not isinstance(out, Array):
                out[...] = np.asarray(result)
        return list(outs or (results if place else _on_host(results)))


def _key(inputs: Arrays, outs: tuple[AnyArray, ...]) -> tuple[Any, ...]:
    return (*inputs, *[(a.shape, a.strides, a.dtype) for a in (*inputs.values(), *outs)])


def _touches_host(arrays: tuple[AnyArray, ...]) -> bool:
    return any(type(array) is not Array for array in arrays)


def _allocator(spec: Spec, place: Array | None) -> Callable[[], AnyArray]:
    return host_allocator(spec) if place is None else usm.allocator_beside(spec, place)


def _on_host(arrays: Any) -> tuple[AnyArray, ...]:
    return tuple(map(np.asarray, arrays))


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
