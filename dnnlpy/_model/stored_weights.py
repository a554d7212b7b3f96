"""A model's constants on disk, plain or packed. Its plans share those that have equal bytes."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import xxhash
from blake3 import blake3
from numpy.typing import NDArray

from .._runtime import array as usm
from .._runtime import mapped
from .._runtime.array import Array
from .._runtime.discovery import Device

_ALIGNMENT = 128
# Several models may share a small constant, which must then not keep one's file mapped.
_SMALLEST_SHARED = 2**16


class Location(NamedTuple):
    digest: bytes
    entry: str
    start: int
    size: int


class StoredWeights:
    """The constants that a plan is the first to need go into one entry."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._locations: dict[bytes, Location] = {}
        self._arrays: WeakValueDictionary[tuple[Device, bytes], Array] = WeakValueDictionary()
        self._digests: WeakKeyDictionary[Array, bytes] = WeakKeyDictionary()

    def shared(self, array: Array) -> Array:
        """The array with these bytes that some plan has already, or else this one."""
        if array.nbytes < _SMALLEST_SHARED:
            return array
        return self._arrays.setdefault((array.device, self._digest(array)), array)

    def stored(self, arrays: Sequence[Array]) -> list[Location] | None:
        """Writes those that are not on disk yet. None if there is no room."""
        digests = list(map(self._digest, arrays))
        new = {d: a for d, a in zip(digests, arrays, strict=True) if d not in self._locations}
        entry = blake3(self._model.encode() + b"".join(new)).hexdigest()
        locations, end = {}, 0
        for digest, array in new.items():
            locations[digest] = Location(digest, entry, end, array.nbytes)
            end += array.nbytes + _padding(array)

        def fill(file: Any) -> None:
            for array in new.values():
                file.write(_bytes_of(array))
                file.write(bytes(_padding(array)))

        if new and (end > mapped.largest_entry() or mapped.write(entry, fill) is None):
            return None
        self._locations |= locations
        return [self._locations[digest] for digest in digests]

    def restored(self, device: Device, locations: Sequence[Location]) -> list[Array] | None:
        """None if an entry is missing or damaged. `stored` then writes its arrays again."""
        entries: dict[str, Any] = {}
        arrays = []
        for location in locations:
            digest, entry, start, size = location
            if (array := self._arrays.get((device, digest))) is None:
                if entry not in entries:
                    entries[entry] = mapped.read(entry)
                if entries[entry] is None:
                    self._locations = {
                        d: at for d, at in self._locations.items() if at.entry != entry
                    }
                    return None
                array = usm.adopt(entries[entry][start : start + size], device, copies_small=False)
                self._arrays[device, digest] = array
                self._digests[array] = digest
                self._locations[digest] = location
            arrays.append(array)
        return arrays

    def _digest(self, array: Array) -> bytes:
        if array not in self._digests:
            self._digests[array] = xxhash.xxh3_128_digest(_bytes_of(array).data)
        return self._digests[array]


def _bytes_of(array: Array) -> NDArray[np.uint8]:
    return array.__array__(copy=False if array._on_host() else None).reshape(-1).view(np.uint8)


def _padding(array: Array) -> int:
    return -array.nbytes % _ALIGNMENT
