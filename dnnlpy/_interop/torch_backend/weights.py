"""Primitives that last as long as the tensors that they were packed from stay the same."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..torch_changes import fingerprint


class _Entry(NamedTuple):
    primitive: Any
    fingerprints: list[Hashable]
    finalizers: list[Any]


class PackedWeights:
    """One layer's primitives. All instances of a module class share a graph, and so this."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}

    def get(self, tensors: Sequence[Tensor], pack: Callable[[], Any]) -> Any:
        # The graph's guards fix shapes, strides and types. An entry is dropped with any of its
        # storages, so their ids cannot be reused.
        key = tuple([(id(t.untyped_storage()), t.storage_offset()) for t in tensors])
        entry = self._entries.get(key)
        fingerprints = [fingerprint(tensor) for tensor in tensors]
        if entry is None or entry.fingerprints != fingerprints:
            finalizers = [
                weakref.ref(tensor.untyped_storage(), lambda _: self._entries.pop(key, None))
                for tensor in tensors
            ]
            entry = self._entries[key] = _Entry(pack(), fingerprints, finalizers)
        return entry.primitive
