"""AMX's eight tile registers: four of sums, two of rows of A, and two of columns of B.

Their shapes are state of the thread, and setting them takes as long as several products. So a
kernel has one `TileRegisters` for all its jobs and stages, and gives the registers back at its end.
It assumes nothing of what the thread ran before.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ....ir import _dsl as ir
from ..._instructions import Instruction

SIDE = 16  # a register holds up to so many rows of so many words
ROW_BYTES = 4 * SIDE
QUARTERS = ((0, 0), (0, 1), (1, 0), (1, 1))  # of a tile of 32 by 32 sums, as (lower, right)
_FIRST_OF_A = 4  # registers 0 to 3 hold the sums
_FIRST_OF_B = 6
_STATE_WORDS = 32 + 8 * SIDE * SIDE  # the emulation keeps its registers in these
_CLEARED_WORDS = 17  # the configuration, and the emulation's note that it is in force


class TileRegisters:
    """`lower` and `right` are 0 or 1, and pick a half of the 32 rows or of the 32 columns."""

    def __init__(self, k: ir.Builder) -> None:
        self._k = k
        self._state = k.allocate("tile_state", ir.Scalar.S32, _STATE_WORDS)
        self._words = k.mutable("configured_words", 0)
        for i in range(_CLEARED_WORDS):
            self._set(i, 0)

    def configure(self, words: ir.Value) -> None:
        """Shapes the registers for steps of so many words, unless they have that shape."""
        k = self._k
        with k.when(ir.unequal(self._words, words)):
            k.assign(self._words, words)
            self._set(0, 1)  # the palette
            # Two bytes hold the size of each register's rows, and one byte their number.
            for i, size in enumerate((ROW_BYTES, ROW_BYTES, 4 * words, ROW_BYTES)):
                self._set(4 + i, size * 0x0001_0001)
            self._set(12, SIDE * 0x0101_0101)
            self._set(13, SIDE * 0x0000_0101 + words * 0x0101_0000)
            self._run("dn_amx_configure")

    def release(self) -> None:
        with self._k.when(ir.unequal(self._words, 0)):
            self._run("dn_amx_release")

    def clear_sums(self, lower: int, right: int) -> None:
        self._run("dn_amx_zero", 2 * lower + right)

    def spread_sums(self, lower: int, right: int, row: ir.Expr) -> None:
        """Sets every row of those sums to the one at this address."""
        self._run("dn_amx_load", 2 * lower + right, row, 0)

    def store_sums(self, lower: int, right: int, to: ir.Expr, row_bytes: ir.Value) -> None:
        self._run("dn_amx_store", 2 * lower + right, to, row_bytes)

    def load_rows(self, lower: int, address: ir.Expr, row_bytes: ir.Value) -> None:
        self._run("dn_amx_load", _FIRST_OF_A + lower, address, row_bytes)

    def load_columns(self, right: int, address: ir.Expr, row_bytes: int, streams: ir.Expr) -> None:
        """Columns that `stream` are not kept in the first-level cache, so that the rows are."""
        with self._k.when(streams):
            self._run("dn_amx_stream", _FIRST_OF_B + right, address, row_bytes)
        with self._k.otherwise():
            self._run("dn_amx_load", _FIRST_OF_B + right, address, row_bytes)

    def multiply_add(self, instruction: Instruction, lower: int, right: int) -> None:
        self._run(instruction.spelling, 2 * lower + right, _FIRST_OF_A + lower, _FIRST_OF_B + right)

    def _set(self, word: int, value: ir.Value) -> None:
        self._k.store(self._state, word, ir.cast(ir.index(value), ir.Scalar.S32))

    def _run(self, function: str, *arguments: ir.Value) -> None:
        self._k.run(function, ir.address(self._state, 0), *map(ir.index, arguments))


@contextmanager
def tile_registers(k: ir.Builder, needed: bool) -> Iterator[TileRegisters | None]:
    """Goes around a kernel's loop over its jobs. It writes nothing unless they are `needed`."""
    registers = TileRegisters(k) if needed else None
    yield registers
    if registers:
        registers.release()
