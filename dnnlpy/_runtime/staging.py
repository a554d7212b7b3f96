"""Takes a program's arrays to a device that cannot read the host, and its results back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._problems.tensor import Spec
from . import array as usm
from . import discovery
from .array import AnyArray, Array
from .discovery import Device


class DeviceCopy(NamedTuple):
    """A host array's bytes on the device, gaps and all, so that its strides hold there too."""

    memory: Array
    address: int  # of the first element

    @classmethod
    def of(cls, host: NDArray[Any], device: Device, is_new: bool = False) -> "DeviceCopy":
        """Copies the array to the device.

        For a new array, which holds nothing, it only allocates.
        """
        low, high = usm.geometry(host).span
        memory = allocate_bytes(device, high - low)
        if not is_new:
            device._stream.copy(memory._pointer, host.ctypes.data + low, high - low)
        return cls(memory, memory._pointer - low)

    def write_to(self, host: NDArray[Any]) -> None:
        """Leaves the gaps between the elements alone."""
        offset = self.address - self.memory._pointer
        if self.memory.size == host.nbytes:
            stream = self.memory._memory.stream
            stream.copy(host.ctypes.data - offset, self.memory._pointer, host.nbytes)
        else:
            raw = np.asarray(self.memory)
            host[...] = np.ndarray(host.shape, host.dtype, raw, offset, host.strides)


def allocate_bytes(device: Device, size: int) -> Array:
    return usm.allocate(Spec(size, np.uint8), discovery.own_device(device._stream))


@contextmanager
def staged(
    device: Device, inputs: Sequence[AnyArray], results: Sequence[AnyArray], are_new: bool
) -> Iterator[list[AnyArray | int]]:
    """Gives all the arrays as the device can reach them. The body must wait for its work."""
    arrays = [*inputs, *results]
    copies = {
        i: DeviceCopy.of(array, device, are_new and i >= len(inputs))
        for i, array in enumerate(arrays)
        if not (isinstance(array, Array) or device._reads_host)
    }
    yield [copies[i].address if i in copies else array for i, array in enumerate(arrays)]
    for i, result in enumerate(results, len(inputs)):
        if i in copies:
            copies[i].write_to(np.asarray(result))
