"""From plans to a `Program`: it builds their kernels, and gives each buffer its place.

Making a program takes three steps. A generator *plans* each problem, `pack` prepares a plan's
weights, and `link` does the rest.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .. import _sizes as sizes
from .._problems.epilogue import PREVIOUS
from .._sizes.tape import Tape
from ..codegen._plan import COUNTER, Launch, Place, Plan
from ..codegen._signature import KernelSignature
from ..codegen._target import Target
from . import arena, kernels
from .array import AnyArray, Array
from .discovery import Device
from .kernels import Progress
from .program import Blueprint, Program
from .staging import DeviceCopy, allocate_bytes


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
        program = link(device, target, [preparation], arguments, keeps_large_arena=False)
        program.run_on(list(inputs.values()), list(packed.values()), are_new=True)
    return packed


def link(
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
    tables: Iterable[Hashable] = (),
) -> Program:
    """The program that runs the plans in order.

    Each `Place` names a memory: one of the `arguments`, which a run passes in that order, or of
    the `constants`, or of the `temporaries`, which are given by their sizes in bytes. An array's
    memory starts at its first element. Host constants are copied to the device.

    With a `tape`, the plans may have free sizes, and each call replaces the constants `tables`.
    """
    offsets, arena_bytes = arena.plan_arena(_lifetimes(plans, temporaries or {}))
    arena.require_room(device, arena_bytes)
    recipes = (launch.recipe for placed in plans for launch in placed.launches)
    loaded = kernels.load_all(device, target, recipes, on_build)
    numbers = {recipe: number for number, recipe in enumerate(loaded)}
    pointers = _Pointers(device, arguments, constants or {}, offsets)
    binder = _Binder(tape)
    for step, placed in enumerate(plans):
        for launch in placed.launches:
            locate = functools.partial(pointers.locate, step, placed)
            binder.add(launch, numbers[launch.recipe], loaded[launch.recipe].signature, locate)
    blueprint = Blueprint(
        kernels=list(loaded.values()),
        launches=binder.launches,
        patches=binder.patches,
        launch_counts=[len(placed.launches) for placed in plans],
        arguments=len(arguments),
        constants=pointers.constants,
        tables=[pointers.constant_numbers.get(name) for name in tables],
        arena_bytes=sizes.example(arena_bytes),
        arena_slot=tape.slot(arena_bytes) if tape else None,
        workers=target.compute_units,
    )
    return Program(device, blueprint, keeps_large_arena)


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

    A run's pointers are the arguments', the arena's, the counter's, and the `constants`'.
    """

    def __init__(
        self,
        device: Device,
        arguments: Sequence[Hashable],
        constants: Mapping[Hashable, AnyArray],
        arena_offsets: Mapping[Hashable, int],
    ) -> None:
        self._device = device
        self._given = constants
        self._counter = len(arguments) + 1
        self._found = {memory: (i, 0) for i, memory in enumerate(arguments)}
        self._found |= {memory: (len(arguments), at) for memory, at in arena_offsets.items()}
        self.constants: list[Array] = []  # those that are read
        self.constant_numbers: dict[Hashable, int] = {}  # they count from the counter

    def locate(self, step: int, placed: PlacedPlan, place: Place) -> tuple[int, int]:
        """`place` is in one of the arrays that the plan knows by name."""
        name = "dst" if place.memory == PREVIOUS else str(place.memory)
        if name == COUNTER:
            return self._counter, place.offset
        memory, offset = placed.places.get(name) or Place(_PlanBuffer(step, name))
        if memory not in self._found:
            if memory not in self._given:
                raise KeyError(f"{name!r} of the plan {placed.plan.path} lies in no known memory")
            self.constant_numbers[memory] = len(self.constants) + 1
            self._found[memory] = self._add_constant(self._given[memory])
        pointer, start = self._found[memory]
        return pointer, start + offset + place.offset

    def _add_constant(self, array: AnyArray) -> tuple[int, int]:
        start = 0
        if not isinstance(array, Array):
            copy = DeviceCopy.of(array, self._device)
            array = copy.memory
            start = copy.address - array._pointer
        self.constants.append(array)
        return self._counter + len(self.constants), start


class _Binder:
    """Lists the launches as the extension takes them, with a patch for each free size in them."""

    def __init__(self, tape: Tape | None) -> None:
        self._tape = tape
        self.launches: list[Any] = []
        self.patches: list[Any] = []

    def add(
        self, launch: Launch, kernel: int, signature: KernelSignature,
        locate: Callable[[Place], tuple[int, int]],
    ) -> None:  # fmt: skip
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
            kernel, [pointer for pointer, _ in buffers], offsets,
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
