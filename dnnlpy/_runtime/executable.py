"""A plan's launches, built and bound, so that a run only has to supply its arrays."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ..codegen._emit import packed_scalars, program
from ..codegen._plan import COUNTER, Launch, round_up
from ..codegen._target import Target
from ..ir._stmt import Kernel
from . import loader
from .discovery import Device
from .programs import MAX_KERNELS, kernel_for


@functools.lru_cache(maxsize=MAX_KERNELS)
def _source(kernel: Kernel, target: Target) -> str:
    return program([kernel], target)


class Executable:
    """`arguments` names the buffers whose pointers a run passes; `fixed` ones never change."""

    def __init__(
        self,
        device: Device,
        target: Target,
        launches: Sequence[Launch],
        arguments: Sequence[str],
        fixed: Mapping[str, int],
        scratch: Mapping[str, int],
    ) -> None:
        self._stream = device._stream
        self._fixed = [*fixed.values(), self._stream.counter()]
        self._scratch_offsets, self._scratch_size = [], 0
        for size in scratch.values():
            self._scratch_offsets.append(self._scratch_size)
            self._scratch_size += round_up(size, 128) + 128
        slots = {name: i for i, name in enumerate([*arguments, *fixed, COUNTER, *scratch])}
        self._sequence = loader.native().Sequence(
            (
                kernel_for(device, _source(kernel, target), kernel.name),
                [slots[buffer.name] for buffer in kernel.buffers],
                packed_scalars(kernel, values),
                kernel.takes_addresses,
                tuple(n * size for n, size in zip(groups, kernel.work_group, strict=True)),
                kernel.work_group,
            )
            for kernel, values, groups in ((run.kernel, run.values, run.groups) for run in launches)
        )

    def run(self, pointers: list[int], lent_to: Sequence[Any] = (), wait: bool = False) -> None:
        stream = self._stream
        loader.require_unforked()
        pointers = pointers + self._fixed
        try:
            with stream.lock:
                if self._scratch_size:
                    start, _held = stream.scratch(self._scratch_size)
                    pointers += [start + offset for offset in self._scratch_offsets]
                stream.submit(self._sequence, pointers, lent_to)
        finally:
            if wait:  # even on an interrupt: the caller may free what the kernels are using
                stream.wait()
