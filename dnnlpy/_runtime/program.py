"""A program: launches, constants and an arena, submitted in one call. `linker.py` makes one."""

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..codegen._plan import COUNTER_BYTES
from . import arena, discovery, kernels, loader
from . import array as usm
from .array import AnyArray, Array
from .discovery import Device
from .staging import staged
from .stream import Stream

if TYPE_CHECKING:
    from .native import LaunchList, Patch, SizeValues


class Blueprint(NamedTuple):
    """All that a program is made of. Apart from its kernels and constants, it is plain data."""

    kernels: list[Any]  # each is a `LoadedKernel`
    launches: list[Any]  # as `LaunchList` takes them, but with numbers for their kernels
    patches: "list[Patch]"
    launch_counts: list[int]  # of each plan
    arguments: int
    constants: list[Any]  # each is an `Array`
    tables: list[int | None]  # the constant that each one replaces, if any kernel reads it
    arena_bytes: int
    arena_slot: int | None  # where a call's sizes give `arena_bytes`, if any size is free
    workers: int


class Program:
    """Any number of threads may share it. With free sizes, only what `bound` gives can run."""

    def __init__(
        self, device: Device, blueprint: Blueprint, keeps_large_arena: bool = True
    ) -> None:
        self.device = device
        self.blueprint = blueprint
        self.arena_bytes = blueprint.arena_bytes
        self._arenas: set[Any] = set()  # those that it has needed stay allocated
        loaded, facts = blueprint.kernels, device._stream.facts
        is_callable = loaded and all(kernel.signature.takes_addresses for kernel in loaded)
        has_own_arena = self.arena_bytes and blueprint.arena_slot is None
        self._launches: LaunchList = loader.native().LaunchList(
            device._stream.native,
            [(loaded[kernel].handle, *rest) for kernel, *rest in blueprint.launches],
            blueprint.arguments,
            [_counter(device._stream), *blueprint.constants],
            arena.Arena(device, self.arena_bytes, keeps_large_arena) if has_own_arena else None,
            facts.is_cpu and blueprint.workers == 1 < facts.compute_units,
            kernels.dispatcher(device) if is_callable else None,
            blueprint.patches,
        )

    def bound(self, values: "SizeValues", tables: Sequence[Array]) -> "Program":
        """The program for one call's sizes and tables."""
        made = object.__new__(Program)  # `copy.copy` takes several times as long
        made.__dict__.update(self.__dict__)
        (made.arena_bytes,) = values.whole([self.blueprint.arena_slot or 0])
        own_arena = None
        if made.arena_bytes:
            own_arena = arena.Arena(self.device, made.arena_bytes, keeps_large=True)
            self._arenas.add(own_arena.shared)
        pairs = zip(self.blueprint.tables, tables, strict=True)
        replaced = {number: array for number, array in pairs if number}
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
            float(np.median([sum(itertools.islice(run, count)) for run in runs]))
            for count in self.blueprint.launch_counts
        ]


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
