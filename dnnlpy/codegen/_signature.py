"""What a launch has to know of a kernel, apart from its code."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ..ir._stmt import Kernel
    from ._plan import Values


class KernelSignature(NamedTuple):
    """It holds only what JSON can, since it is stored on disk."""

    name: str
    buffers: Sequence[str]
    scalars: Sequence[str]
    layout: str  # of the last argument, in the notation of the `struct` module
    takes_addresses: bool
    work_group: Sequence[int]

    @classmethod
    def of(cls, kernel: Kernel) -> KernelSignature:
        from ._types import STRUCT_CODES  # it imports the IR, which a warm start does without

        buffers = [buffer.name for buffer in kernel.buffers]
        scalars = [var.name for var in kernel.scalars]
        codes = "Q" * len(buffers) * kernel.takes_addresses
        codes += "".join(STRUCT_CODES[var.type.scalar] for var in kernel.scalars)
        layout = f"{codes}0{codes[0]}"  # C pads a structure to its widest field, which comes first
        return cls(kernel.name, buffers, scalars, layout, kernel.takes_addresses, kernel.work_group)

    def field_of(self, scalar: int) -> tuple[str, int]:
        """The `struct` code of the scalar with this number, and the byte at which it starts."""
        field = len(self.buffers) * self.takes_addresses + scalar
        code = self.layout[field]
        return code, struct.calcsize(f"{self.layout[:field]}0{code}")

    def packed_scalars(self, values: Values) -> bytes:
        """The bytes of the last argument. Each run fills in the addresses, if there are any."""
        addresses = [0] * len(self.buffers) * self.takes_addresses
        return struct.pack(self.layout, *addresses, *[values[name] for name in self.scalars])
