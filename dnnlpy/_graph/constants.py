"""Constants on a device, plain or packed. Each lasts as long as some program reads it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from .. import _sizes as sizes
from .._primitives.binding import Binding
from .._problems.problem import Role
from .._runtime import array as usm
from .._runtime import discovery
from .._runtime.array import Array
from .._runtime.discovery import Device
from .._runtime.kernels import load_all
from .._runtime.linker import PlacedPlan, pack
from ..codegen._arch import Arch
from ..codegen._plan import Place, Plan
from ..codegen._target import Target
from .evaluate import data_of
from .graph import Value
from .layout import PlacedNode, Storage

Sharing = Callable[[Array], Array]

_resident: WeakValueDictionary[tuple[Any, ...], Array] = WeakValueDictionary()


def has_constant_weights(node: PlacedNode, binding: Binding, target: Target) -> bool:
    memories = [each.memory for each in _packed_from(node, binding, target).values()]
    return bool(memories) and all(isinstance(m, Value) and m.is_constant for m in memories)


def _packed_from(node: PlacedNode, binding: Binding, target: Target) -> dict[str, Storage]:
    """The inputs that a plan's `prepare` launches may read."""
    roles = binding.problem.roles
    packed = [Role.WEIGHTS, Role.WEIGHT_ZERO, *[Role.SOURCE_ZERO] * (target.arch is not Arch.cpu)]
    return {name: each for name, each in node.inputs.items() if roles.get(name) in packed}


class Constants(Mapping[Any, Array]):
    """What one program reads. A constant is computed and uploaded only if a kernel names it.

    It also lists the program's `tables`, which follow from the sizes and so come with each call.
    `sharing` may exchange each new array for an equal one, such as one that is mapped from disk.
    """

    def __init__(
        self, device: Device, target: Target, nodes: Iterable[PlacedNode], sharing: Sharing | None
    ) -> None:
        self._shared = sharing or (lambda array: array)
        self._device = discovery.own_device(device._stream)
        self._target = target
        memories = (storage.memory for node in nodes for storage in node.inputs.values())
        values = dict.fromkeys(memory for memory in memories if isinstance(memory, Value))
        self._arrays: dict[Any, Array | None] = {v: None for v in values if v.is_constant}
        self.tables = {}
        for value in values:
            if value.table and (longer := value.table.lengthened()):  # so no call has to make it
                found = _resident.get(key := (self._device, repr(longer)))
                found = self._resident_table(longer.array()) if found is None else found
                self._arrays[value] = _resident[key] = found
            elif value.table:
                self.tables[value] = value.table
        if self.tables:
            self._arrays |= dict.fromkeys(self.tables, self._resident_table(np.zeros(1)))

    def __getitem__(self, memory: Any) -> Array:
        array = self._arrays[memory]
        if array is None:
            array = _resident.get(key := (self._device, memory))
        if array is None:
            array = _resident[key] = self._shared(usm.adopt(_dense_data(memory), self._device))
        self._arrays[memory] = array
        return array

    def __contains__(self, memory: object) -> bool:
        return memory in self._arrays

    def __iter__(self) -> Iterator[Any]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def _resident_table(self, table: NDArray[Any]) -> Array:
        return usm.adopt(table, self._device, copies_small=False)

    def with_packed(self, node: PlacedNode, binding: Binding, placed: PlacedPlan) -> PlacedPlan:
        """The plan, changed to read packed weights. It packs them unless an earlier class has."""
        plan = placed.plan
        if not has_constant_weights(node, binding, self._target):
            return placed
        sources = _packed_from(node, binding, self._target)
        form = (
            self._device,
            *((n, s.memory, s.offset) for n, s in sources.items()),
            *self._form(plan),
        )
        keys = {name: (*form, name, size) for name, size in plan.packed.items()}
        found = {name: _resident.get(key) for name, key in keys.items()}
        packed = {name: array for name, array in found.items() if array is not None}
        if len(packed) < len(keys):
            arrays = {each.memory: _dense_data(each.memory) for each in sources.values()}
            packed = pack(self._device, self._target, placed, arrays)
            packed = {name: self._shared(array) for name, array in packed.items()}
            _resident.update((keys[name], array) for name, array in packed.items())
        places = {name: Place(array._memory) for name, array in packed.items()}
        self._arrays.update((array._memory, array) for array in packed.values())
        return PlacedPlan(plan, {**placed.places, **places})

    def _form(self, plan: Plan) -> Iterator[Any]:
        """A packed form's key: the packing kernels and their arguments, but no thread count."""
        loaded = load_all(self._device, self._target, (launch.recipe for launch in plan.prepare))
        for launch in plan.prepare:
            scalars = loaded[launch.recipe].signature.scalars
            values = tuple(launch.values[name] for name in scalars if name != "workers")
            yield launch.recipe, sizes.pinned(values), *launch.places.items()


def _dense_data(value: Any) -> Any:
    return np.require(data_of(value), requirements=("C", "A"))
