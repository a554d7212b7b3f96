"""Constants on a device, plain or packed. Each lasts as long as some program reads it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from .._runtime import array as usm
from .._runtime import discovery
from .._runtime.array import Array
from .._runtime.discovery import Device
from .._runtime.program import PlacedPlan, pack
from ..codegen._arch import Arch
from ..codegen._plan import Place
from ..codegen._target import Target
from .evaluate import data_of
from .graph import Value, identity
from .layout import PlacedNode

_resident: WeakValueDictionary[tuple[Any, ...], Array] = WeakValueDictionary()


def is_packed_from(name: str, target: Target) -> bool:
    """Whether a plan's `prepare` launches may read the input of this name."""
    return "weight" in name or ("src_zero" in name and target.arch is not Arch.cpu)


class Constants(Mapping[Any, Array]):
    """What one program reads. A constant is computed and uploaded only if a kernel names it."""

    def __init__(self, device: Device, target: Target, nodes: Iterable[PlacedNode]) -> None:
        self._device = discovery.own_device(device._stream)
        self._target = target
        memories = (storage.memory for node in nodes for storage in node.inputs.values())
        self._arrays: dict[Any, Array | None] = {
            memory: None for memory in memories if isinstance(memory, Value) and memory.is_constant
        }

    def __getitem__(self, memory: Any) -> Array:
        array = self._arrays[memory]
        if array is None:
            array = _resident.get(key := (self._device, memory))
        if array is None:
            array = _resident[key] = usm.adopt(_dense_data(memory), self._device)
        self._arrays[memory] = array
        return array

    def __contains__(self, memory: object) -> bool:
        return memory in self._arrays

    def __iter__(self) -> Iterator[Any]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def with_packed(self, node: PlacedNode, placed: PlacedPlan) -> PlacedPlan:
        """The plan, reading weights that are packed already: now, or for an earlier shape."""
        plan = placed.plan
        sources = {n: each for n, each in node.inputs.items() if is_packed_from(n, self._target)}
        recipes = (launch.recipe for launch in plan.prepare)
        form = (self._device, identity(node.operation, {}), *sources.items(), *recipes)
        keys = {name: (*form, name, size) for name, size in plan.packed.items()}
        found = {name: _resident.get(key) for name, key in keys.items()}
        packed = {name: array for name, array in found.items() if array is not None}
        if len(packed) < len(keys):
            arrays = {each.memory: _dense_data(each.memory) for each in sources.values()}
            packed = pack(self._device, self._target, placed, arrays)
            _resident.update((keys[name], array) for name, array in packed.items())
        self._arrays.update((id(array), array) for array in packed.values())
        places = {name: Place(id(array)) for name, array in packed.items()}
        return PlacedPlan(plan, {**placed.places, **places})


def _dense_data(value: Any) -> Any:
    return np.require(data_of(value), requirements=("C", "A"))
