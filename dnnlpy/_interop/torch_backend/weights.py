"""Primitives that last as long as the tensors that they were packed from stay the same."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

_COMPARED_WHOLE = 64 * 1024  # bytes; of a larger tensor, evenly spaced samples are compared
_SAMPLES, _SAMPLE_BYTES = 32, 64


class _Entry(NamedTuple):
    primitive: Any
    state: tuple[list[int], bytes]
    probes: list[memoryview]
    finalizers: list[Any]


class PackedWeights:
    """One layer's primitives. All instances of a module class share a graph, and so this."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, ...], _Entry] = {}

    def get(self, tensors: Sequence[Tensor], pack: Callable[[], Any]) -> Any:
        # The graph's guards fix shapes, strides and types. So where the addresses are the same,
        # the probes point into these very tensors.
        key = tuple([tensor.data_ptr() for tensor in tensors])
        entry = self._entries.get(key)
        probes = entry.probes if entry else [p for tensor in tensors for p in _probes(tensor)]
        # Versions miss edits through `.data` or NumPy, and batch norm's own updates.
        state = [0 if t.is_inference() else t._version for t in tensors], b"".join(probes)
        if entry is None or entry.state != state:
            finalizers = [
                weakref.ref(tensor.untyped_storage(), lambda _: self._entries.pop(key, None))
                for tensor in tensors
            ]
            entry = self._entries[key] = _Entry(pack(), state, probes, finalizers)
        return entry.primitive


def _probes(tensor: Tensor) -> list[memoryview]:
    """Views of a tensor's bytes that do not keep it alive."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size()
    memory = memoryview((ctypes.c_char * size).from_address(tensor.data_ptr()))
    if size <= _COMPARED_WHOLE:
        return [memory]
    starts = (i * (size - _SAMPLE_BYTES) // (_SAMPLES - 1) for i in range(_SAMPLES))
    return [memory[start : start + _SAMPLE_BYTES] for start in starts]
