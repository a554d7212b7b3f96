"""A program: launches, constants and an arena, submitted in one call.

Making one takes three steps. A generator *plans* each problem, `pack` prepares a plan's weights,
and `Program` *builds* the kernels and binds their buffers.
"""

import functools
import itertools
import operator
import statistics
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import _sizes as sizes
from .._problems.epilogue import PREVIOUS
from .._sizes.tape import Tape
from ..codegen._plan import COUNTER, COUNTER_BYTES, Launch, Place, Plan
from ..codegen._target import Target
from . import arena, discovery, kernels, loader
from . import array as usm
from .array import AnyArray, Array
from .discovery import Device
from .kernels import LoadedKernel, Progress
from .staging import DeviceCopy, allocate_bytes, staged
from .stream import Stream

if TYPE_CHECKING:
    from .native import BoundLaunch, LaunchList, Patch, Shortcut, SizeValues


class PlacedPlan(NamedTuple):
    """A plan, with the place of each of its problem's arrays, and perhaps of its packed buffers.

    Where those are not placed, they are temporaries, which every run fills again.
    """

    plan: Plan
    places: Mapping[str, Place]

    @property
    def launches(self) -> tuple[Launch, ...]:
        is_packed = self.plan.packed.keys() <= self.places.keys()
        return self.plan.launches if is_packed else self.plan.prepare + self.plan.launches

    @property
    def unplaced(self) -> dict[str, int]:
        """The sizes of the plan's own buffers that have no place."""
        sizes = {**self.plan.packed, **self.plan.scratch}
        return {name: size for name, size in sizes.items() if name not in self.places}


@dataclass(frozen=True)
class _PlanBuffer:
    """The name of a plan's own memory, which equals none that a caller may choose."""

    step: int
    name: str


def pack(
    device: Device, target: Target, placed: PlacedPlan, constants: Mapping[Any, AnyArray]
) -> dict[str, Array]:
    """Runs a plan's `prepare` launches on the constants, and gives the buffers that they fill."""
    plan = placed.plan
    packed = {name: allocate_bytes(device, size) for name, size in plan.packed.items()}
    if plan.prepare:
        named = (place.memory for place in placed.places.values())
        inputs = {memory: constants[memory] for memory in named if memory in constants}
        results = {name: Place(_PlanBuffer(0, name)) for name in packed}
        # Packing does not depend on the source's size, so it uses no scratch memory that does.
        scratch = {name: size for name, size in plan.scratch.items() if not sizes.is_free(size)}
        preparation = PlacedPlan(
            Plan(plan.path, plan.prepare, scratch), {**placed.places, **results}
        )
        arguments = [*inputs, *(place.memory for place in results.values())]
        program = Program(device, target, [preparation], arguments, keeps_large_arena=False)
        program.run_on(list(inputs.values()), list(packed.values()), are_new=True)
    return packed


class Program:
    """Runs the plans in order. Any number of threads may share it.

    Each `Place` names a memory: one of the `arguments`, which a run passes in that order, or of
    the `constants`, or of the `temporaries`, which are given by their sizes in bytes. An array's
    memory starts at its first element. Host constants are copied to the device.

    With a `tape`, the plans may have free sizes, and only what `bound` gives can run.
    """

    def __init__(
        self,
        device: Device,
        target: Target,
        plans: Sequence[PlacedPlan],
        arguments: Sequence[Hashable],
        constants: Mapping[Any, AnyArray] | None = None,
        temporaries: Mapping[Any, int] | None = None,
        *,
        on_build: Progress | None = None,
        keeps_large_arena: bool = True,
        tape: Tape | None = None,
    ) -> None:
        self.device = device
        offsets, self.arena_bytes = arena.plan_arena(_lifetimes(plans, temporaries or {}))
        arena.require_room(device, self.arena_bytes)
        recipes = (launch.recipe for placed in plans for launch in placed.launches)
        loaded = kernels.load_all(device, target, recipes, on_build)

        pointers = _Pointers(device, arguments, constants or {}, offsets)
        binder = _Binder(tape)
        for step, placed in enumerate(plans):
            for launch in placed.launches:
                locate = functools.partial(pointers.locate, step, placed)
                binder.add(launch, loaded[launch.recipe], locate)
        is_callable = all(kernel.signature.takes_addresses for kernel in loaded.values())
        self._launch_counts = [len(placed.launches) for placed in plans]
        self._constant_numbers = pointers.constant_numbers
        self._arena_slot = tape.slot(self.arena_bytes) if tape else 0
        self._arenas: set[Any] = set()  # those that it has needed stay allocated
        self._launches: LaunchList = loader.native().LaunchList(
            device._stream.native,
            binder.launches,
            len(arguments),
            pointers.resident,
            arena.Arena(device, self.arena_bytes, keeps_large_arena)
            if offsets and not tape
            else None,
            _must_keep_to_one_core(device, target),
            kernels.dispatcher(device) if binder.launches and is_callable else None,
            binder.patches,
        )

    def bound(self, values: "SizeValues", tables: Mapping[Any, Array]) -> "Program":
        """The program for one call's sizes. The `tables` replace the constants of those names."""
        made = object.__new__(Program)  # `copy.copy` takes several times as long
        made.__dict__.update(self.__dict__)
        (made.arena_bytes,) = values.whole([self._arena_slot])
        own_arena = None
        if made.arena_bytes:
            own_arena = arena.Arena(self.device, made.arena_bytes, keeps_large=True)
            self._arenas.add(own_arena.shared)
        numbers = self._constant_numbers
        replaced = {numbers[name]: array for name, array in tables.items() if name in numbers}
        made._launches = self._launches.bound(values, own_arena, replaced)
        return made

    def run(self, arrays: Sequence[AnyArray | int], wait: bool = False) -> None:
        """Queues all launches. The device must be able to reach the arrays, or their addresses."""
        loader.require_unforked()
        self._launches.run(arrays, wait)

    def run_on(
        self,
        inputs: Sequence[AnyArray],
        results: Sequence[AnyArray],
        device: Device | None = None,
        *,
        are_new: bool = False,
        wait: bool = False,
    ) -> None:
        """Runs on users' arrays, in order with other libraries' work on them.

        It waits if any is on the host. `device` may stand for another queue of the same device.
        Results that `are_new` hold nothing yet, so nothing of them has to go to the device.
        """
        device = device or self.device
        arrays = [*inputs, *results]
        on_host = not all(isinstance(array, Array) for array in arrays)
        wait = wait or on_host
        with device._stream.fenced(_queues_to_fence(device, arrays), finishes=wait):
            if on_host and not device._reads_host:
                with staged(device, inputs, results, are_new) as reachable:
                    self.run(reachable, wait)
            else:
                self.run(arrays, wait)

    def runs_directly_on(self, arrays: Sequence[AnyArray], device: Device) -> bool:
        """Whether `run_on` would neither stage nor fence, so that `run` or a shortcut will do."""
        is_reachable = device._reads_host or all(isinstance(array, Array) for array in arrays)
        return is_reachable and not _queues_to_fence(device, arrays)

    def time_each(self, arrays: Sequence[AnyArray], repeats: int = 10) -> list[float]:
        """Each plan's median time in seconds, over whole runs, so that caches are as in use."""
        self.device._stream.wait()
        with staged(self.device, arrays, (), False) as reachable:
            runs = [iter(self._launches.time_each(reachable)) for _ in range(repeats)]
        return [
            statistics.median(sum(itertools.islice(run, count)) for run in runs)
            for count in self._launch_counts
        ]

    def shortcut(
        self,
        hazards: Iterable[tuple[int, int, int, bool]],
        allocate: Callable[[], AnyArray] | None,
        wait: bool,
    ) -> "Shortcut":
        """A way to run it wholly in the extension, where its last argument is its one result."""
        made: Shortcut = loader.native().Shortcut(self._launches, hazards, allocate, wait)
        return made


def _lifetimes(
    plans: Sequence[PlacedPlan], temporaries: Mapping[Hashable, int]
) -> dict[Hashable, arena.Lifetime]:
    """A temporary lives from the first plan that names it to the last."""
    lifetimes: dict[Hashable, arena.Lifetime] = {}
    for step, placed in enumerate(plans):
        for name, size in placed.unplaced.items():
            lifetimes[_PlanBuffer(step, name)] = arena.Lifetime(size, step, step)
        for memory, _ in placed.places.values():
            if memory in temporaries:
                first = lifetimes[memory].first if memory in lifetimes else step
                lifetimes[memory] = arena.Lifetime(temporaries[memory], first, step)
    return lifetimes


class _Pointers:
    """Finds each buffer as a pointer's number and an offset from it.

    A run's pointers are the arguments', the arena's, and those of the constants that are read.
    """

    def __init__(
        self,
        device: Device,
        arguments: Sequence[Hashable],
        constants: Mapping[Hashable, AnyArray],
        arena_offsets: Mapping[Hashable, int],
    ) -> None:
        self._device = device
        self._constants = constants
        self._first_constant = len(arguments) + 1
        self._found = {memory: (i, 0) for i, memory in enumerate(arguments)}
        self._found |= {memory: (len(arguments), at) for memory, at in arena_offsets.items()}
        self.resident = [_counter(device._stream)]
        self.constant_numbers: dict[Hashable, int] = {}  # their places in `resident`

    def locate(self, step: int, placed: PlacedPlan, place: Place) -> tuple[int, int]:
        """`place` is in one of the arrays that the plan knows by name."""
        name = "dst" if place.memory == PREVIOUS else str(place.memory)
        if name == COUNTER:
            return self._first_constant, place.offset
        memory, offset = placed.places.get(name) or Place(_PlanBuffer(step, name))
        if memory not in self._found:
            if memory not in self._constants:
                raise KeyError(f"{name!r} of the plan {placed.plan.path} lies in no known memory")
            self.constant_numbers[memory] = len(self.resident)
            self._found[memory] = self._add_constant(self._constants[memory])
        pointer, start = self._found[memory]
        return pointer, start + offset + place.offset

    def _add_constant(self, array: AnyArray) -> tuple[int, int]:
        start = 0
        if not isinstance(array, Array):
            copy = DeviceCopy.of(array, self._device)
            array = copy.memory
            start = copy.address - array._pointer
        self.resident.append(array)
        return self._first_constant + len(self.resident) - 1, start


class _Binder:
    """Lists the launches as the extension takes them, with a patch for each free size in them."""

    def __init__(self, tape: Tape | None) -> None:
        self._tape = tape
        self.launches: list[BoundLaunch] = []
        self.patches: list[Patch] = []

    def add(
        self, launch: Launch, kernel: LoadedKernel, locate: Callable[[Place], tuple[int, int]]
    ) -> None:
        signature = kernel.signature
        buffers = [locate(launch.places.get(name) or Place(name)) for name in signature.buffers]
        offsets = [offset for _, offset in buffers]
        global_size = list(map(operator.mul, launch.groups, signature.work_group))
        values = dict(launch.values)
        if self._tape:
            offsets = [self._patched(each, "o", i) for i, each in enumerate(offsets)]
            global_size = [self._patched(each, "g", i) for i, each in enumerate(global_size)]
            for i, name in enumerate(signature.scalars):
                if sizes.is_free(values[name]):
                    values[name] = self._patched(values[name], *signature.field_of(i))
        self.launches.append((
            kernel.handle, [pointer for pointer, _ in buffers], offsets,
            signature.packed_scalars(values), signature.takes_addresses, global_size,
            signature.work_group,
        ))  # fmt: skip

    def _patched(self, number: Any, kind: str, place: int) -> Any:
        if not (self._tape and sizes.is_free(number)):
            return number
        if kind in "iI" and not np.iinfo(kind).min <= number <= np.iinfo(kind).max:
            raise OverflowError(f"{number} does not fit a kernel's argument")
        self.patches.append((len(self.launches), kind, place, self._tape.slot(number)))
        return sizes.example(number)


def _must_keep_to_one_core(device: Device, target: Target) -> bool:
    """Whether one thread is set, although the CPU runtime has more."""
    facts = device._stream.facts
    return facts.is_cpu and target.compute_units == 1 < facts.compute_units


def _queues_to_fence(device: Device, arrays: Sequence[AnyArray]) -> list[Any]:
    """The queues on which others may have work for these arrays, or may look for ours."""
    stream = device._stream
    queues = [] if device._users_queue is None else [device._users_queue]
    for array in arrays:
        if not isinstance(array, Array):
            continue
        if array._memory.stream is not stream:
            raise ValueError(
                f"an array on {array.device} belongs to another SYCL device or context than "
                f"the call, on {device}; move it with dnnlpy.asarray(array, device=queue)"
            )
        if array._memory.lent and (queue := stream.queue_of(array._memory)) not in queues:
            queues.append(queue)
    return queues


@functools.cache
def _counter(stream: Stream) -> Array:
    """The int32s that kernels find at 0 and leave at 0."""
    return usm.upload(np.zeros(COUNTER_BYTES, np.uint8), discovery.own_device(stream))
