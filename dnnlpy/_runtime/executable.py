"""A plan's launches, built and bound, so that a run only has to supply its arrays."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._problems.epilogue import PREVIOUS
from .._problems.tensor import Spec
from ..codegen._emit import packed_scalars, program
from ..codegen._plan import COUNTER, COUNTER_BYTES, Launch, round_up
from ..codegen._target import Target
from ..ir._stmt import Kernel
from . import array as usm
from . import discovery, loader
from .array import AnyArray, Array
from .discovery import Device
from .programs import MAX_KERNELS, kernel_for
from .stream import Stream

if TYPE_CHECKING:
    from . import _native

MAX_SHARED_SCRATCH = 256 * 2**20  # more is allocated for each run, and not kept
_scratch: dict[Stream, Array] = {}


class Executable:
    """`arguments` names the buffers that a run passes, in order; `fixed` ones never change."""

    def __init__(
        self,
        device: Device,
        target: Target,
        launches: Sequence[Launch],
        arguments: Sequence[str],
        fixed: Mapping[str, AnyArray],
        scratch: Mapping[str, int],
    ) -> None:
        self._stream = stream = device._stream
        self._scratch_offsets, self._scratch_size = [], 0
        for size in scratch.values():
            self._scratch_offsets.append(self._scratch_size)
            self._scratch_size += round_up(size, 128) + 128
        self._owns_scratch = self._scratch_size > MAX_SHARED_SCRATCH
        bound: dict[str, AnyArray | int] = {**fixed, COUNTER: _counter(stream)}
        if self._owns_scratch:
            arguments = [*arguments, *scratch]
        elif scratch:
            bound["all scratch"] = whole = _shared_scratch(stream, self._scratch_size)
            bound |= zip(scratch, self._parts(whole), strict=True)
        slots = {name: i for i, name in enumerate([*arguments, *bound])}
        slots[PREVIOUS] = slots.get("dst", 0)
        built = [
            (
                kernel_for(device, _source(kernel, target), kernel.name),
                [slots[buffer.name] for buffer in kernel.buffers],
                packed_scalars(kernel, values),
                kernel.takes_addresses,
                tuple(n * size for n, size in zip(groups, kernel.work_group, strict=True)),
                kernel.work_group,
            )
            for kernel, values, groups in ((run.kernel, run.values, run.groups) for run in launches)
        ]
        self._sequence: _native.Sequence = loader.native().Sequence(
            stream.native, built, len(arguments), list(bound.values())
        )

    def run(self, arrays: Sequence[AnyArray | int], wait: bool = False) -> None:
        loader.require_unforked()
        if self._owns_scratch:
            scratch = _bytes(self._stream, self._scratch_size)
            arrays = [*arrays, *self._parts(scratch)]
        self._sequence.run(arrays, wait)

    def shortcut(
        self,
        hazards: Iterable[tuple[int, int, int, bool]],
        allocate: Callable[[], AnyArray] | None,
        wait: bool,
    ) -> "_native.Shortcut | None":
        if self._owns_scratch:
            return None
        made: _native.Shortcut = loader.native().Shortcut(self._sequence, hazards, allocate, wait)
        return made

    def _parts(self, scratch: Array) -> list[int]:
        return [scratch._pointer + offset for offset in self._scratch_offsets]


class Shortcuts:
    """Calls that can be repeated on arrays of the same kind and geometry, wholly in the extension.

    `run(context, inputs, out)` gives the result, or None where no such call was added while
    the environment's `variables` were as they are now.
    """

    def __init__(self, capacity: int, *variables: bytes) -> None:
        self._capacity, self._variables = capacity, list(variables)
        self._table: _native.Shortcuts | None = None  # there may be no extension to load
        self.run: Callable[[Any, Iterable[Any], Any], Any] = lambda *_: None

    def add(
        self, context: Any, inputs: Iterable[AnyArray], out: Any, shortcut: "_native.Shortcut"
    ) -> None:
        table = self._table or loader.native().Shortcuts(self._variables, self._capacity)
        table.add(context, inputs, out, shortcut)
        self._table, self.run = table, table.run


@functools.lru_cache(maxsize=MAX_KERNELS)
def _source(kernel: Kernel, target: Target) -> str:
    return program([kernel], target)


def _bytes(stream: Stream, size: int) -> Array:
    return usm.allocate(Spec(size, np.uint8), discovery.own_device(stream))


def _shared_scratch(stream: Stream, size: int) -> Array:
    """Calls run one after another, so they share it. Executables keep the one they were given."""
    scratch = _scratch.get(stream)
    if scratch is None or scratch.size < size:
        scratch = _scratch[stream] = _bytes(stream, 1 << (size - 1).bit_length())
    return scratch


@functools.cache
def _counter(stream: Stream) -> Array:
    """The int32s that kernels find at 0 and leave at 0."""
    return usm.upload(np.zeros(COUNTER_BYTES, np.uint8), discovery.own_device(stream))
