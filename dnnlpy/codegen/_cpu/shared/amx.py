"""The microkernel on AMX's tile registers. It reads the same rows and panels as the one on vectors.

A register holds 16 rows of 16 words. Four hold sums, two hold 16 steps of 32 rows of A, and two
those steps of 32 columns of B. A register is loaded from rows that are evenly spaced. Other rows,
and a run's last few steps, are first copied and filled up with zeros, which changes no bit.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from ....ir import _dsl as ir
from .microkernel import Sums, Tile
from .source import lanes_below

_SIDE = 16
_ROW_BYTES = 64
_REGISTERS = 8
_FIRST_OF_A = 4  # registers 0 to 3 hold the sums
_FIRST_OF_B = 6
_HALVES = range(2)
_STATE_WORDS = 32 + _REGISTERS * _SIDE * _SIDE  # the emulation keeps its registers in these
_CONFIGURATION = (
    bytes([1]).ljust(16, b"\0")  # palette 1
    + (_ROW_BYTES.to_bytes(2, "little") * _REGISTERS).ljust(32, b"\0")
    + bytes([_SIDE] * _REGISTERS).ljust(16, b"\0")
)


class AmxRun(NamedTuple):
    """`words` steps, from `offset` past each row's start in A and from `panel` in B."""

    offset: ir.Expr
    panel: ir.Expr
    words: ir.Expr


class AmxOperands(NamedTuple):
    a: ir.Buffer
    row: Callable[[ir.Expr], ir.Expr]  # where each of the tile's rows starts, spare ones too
    b: ir.Buffer
    pitch: ir.Value  # between the steps of the panel
    # Where the 16 steps from a multiple of 16 on lie in a row, unless they follow the ones before.
    column: Callable[[ir.Expr], ir.Expr] | None = None


@contextmanager
def registers(k: ir.Builder, tile: Tile) -> Iterator["TileRegisters | None"]:
    """Configures the registers for the block, if the tile uses them, and then gives them back."""
    if tile.matrix is None:
        yield None
        return
    state = k.allocate("tile_state", ir.Scalar.S32, _STATE_WORDS)
    for i in range(len(_CONFIGURATION) // 4):
        word = int.from_bytes(_CONFIGURATION[4 * i : 4 * i + 4], "little")
        k.store(state, i, ir.Const(word, ir.Type(ir.Scalar.S32)))
    k.run("dn_amx_configure", ir.address(state, 0))
    yield TileRegisters(k, tile, state)
    k.run("dn_amx_release", ir.address(state, 0))


class TileRegisters(NamedTuple):
    k: ir.Builder
    tile: Tile
    state: ir.Buffer

    @contextmanager
    def product(
        self,
        operands: AmxOperands,
        runs: Callable[[], AbstractContextManager[AmxRun]],
        height: ir.Expr,
    ) -> Iterator[tuple[ir.Expr, Sums]]:
        """Sums over the loop that `runs` writes. Then loops over `height` rows of the sums."""
        k = self.k
        tile = self.tile
        stored = k.allocate("tile_sums", tile.scalar, tile.rows * tile.width)
        rows = _Rows.of(k, operands.row)
        for left in range(0, tile.vectors, 2):
            vectors = range(left, min(left + 2, tile.vectors))
            places = list(itertools.product(_HALVES, vectors))
            for half, vector in places:
                self._run("dn_amx_zero", _sums_register(half, vector))
            with runs() as run:
                self._multiply_add(operands, rows, run, vectors)
            for half, vector in places:
                to = ir.address(stored, (half * tile.width + vector) * _SIDE)
                self._run("dn_amx_store", _sums_register(half, vector), to, tile.width * 4)
        with k.loop("r", height) as r:
            starts = range(0, tile.width, tile.lanes)
            vectors_of_row = (ir.load(stored, r * tile.width + i, tile.lanes) for i in starts)
            yield r, [[k.mutable("sum", vector) for vector in vectors_of_row]]

    def _multiply_add(
        self, operands: AmxOperands, rows: "_Rows", run: AmxRun, vectors: range
    ) -> None:
        k = self.k
        a, _, b, pitch, column = operands
        per_word = 4 // a.scalar.size

        def offsets(word: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
            in_row = column(word) if column else word * per_word
            return k.let("at", run.offset + in_row), k.let("step", run.panel + word * pitch)

        whole = k.let("whole", ir.select(rows.are_even, run.words // _SIDE * _SIDE, 0))
        with k.loop("k", whole, step=_SIDE) as word:
            at, step = offsets(word)
            self._load_columns(b, step + vectors[0] * _SIDE, pitch, vectors)
            for half in _HALVES:
                start = ir.address(a, rows.firsts[half] + at)
                self._load_rows_and_multiply(
                    half, start, rows.spacings[half] * a.scalar.size, vectors
                )
        with k.loop("k", run.words, start=whole, step=_SIDE) as word:
            at, step = offsets(word)
            count = k.let("count", ir.minimum(_SIDE, run.words - word))
            with k.when(ir.equal(count, _SIDE)):
                self._load_columns(b, step + vectors[0] * _SIDE, pitch, vectors)
            with k.otherwise():
                copy = _last_steps(k, b, step + vectors[0] * _SIDE, pitch, count, len(vectors))
                self._load_columns(copy, 0, len(vectors) * _SIDE, vectors)
            copy = rows.gathered(a, at, count * per_word)
            for half in _HALVES:
                start = ir.address(copy, half * _SIDE * _SIDE * per_word)
                self._load_rows_and_multiply(half, start, _ROW_BYTES, vectors)

    def _load_columns(self, b: ir.Buffer, at: ir.Value, pitch: ir.Value, vectors: range) -> None:
        for i in range(len(vectors)):
            self._run("dn_amx_load", _FIRST_OF_B + i, ir.address(b, at + i * _SIDE), pitch * 4)

    def _load_rows_and_multiply(
        self, half: int, start: ir.Expr, stride: ir.Value, vectors: range
    ) -> None:
        assert self.tile.matrix is not None
        self._run("dn_amx_load", _FIRST_OF_A + half, start, stride)
        for i, vector in enumerate(vectors):
            sums = _sums_register(half, vector)
            self._run(self.tile.matrix.spelling, sums, _FIRST_OF_A + half, _FIRST_OF_B + i)

    def _run(self, function: str, *arguments: ir.Value) -> None:
        self.k.run(function, ir.address(self.state, 0), *map(ir.index, arguments))


class _Rows(NamedTuple):
    """Where the rows of a tile start, and how they are spaced in each half of it."""

    k: ir.Builder
    starts: ir.Buffer
    firsts: list[ir.Expr]
    spacings: list[ir.Expr]
    are_even: ir.Expr

    @classmethod
    def of(cls, k: ir.Builder, row: Callable[[ir.Expr], ir.Expr]) -> "_Rows":
        starts = k.allocate("row_starts", ir.Scalar.S64, len(_HALVES) * _SIDE)
        with k.loop("r", starts.size) as r:
            k.store(starts, r, row(r))
        firsts = []
        spacings = []
        strays = k.mutable("strays", 0)
        for half in _HALVES:
            first = k.let("first", ir.load(starts, half * _SIDE))
            spacing = k.let("spacing", ir.load(starts, half * _SIDE + 1) - first)
            with k.loop("r", _SIDE, start=2) as r:
                k.assign(strays, strays | (ir.load(starts, half * _SIDE + r) - first - r * spacing))
            firsts.append(first)
            spacings.append(spacing)
        return cls(k, starts, firsts, spacings, k.let("are_even", ir.equal(strays, 0)))

    def gathered(self, a: ir.Buffer, at: ir.Expr, elements: ir.Expr) -> ir.Buffer:
        """A dense copy of so many elements of each row."""
        k = self.k
        length = _ROW_BYTES // a.scalar.size
        copy = k.allocate("gathered", a.scalar, self.starts.size * length)
        with k.group(ir.MASK_GROUP), k.loop("r", self.starts.size) as r:
            start = k.let("start", ir.load(self.starts, r) + at)
            for i in range(0, length, _SIDE):
                part = ir.load(a, start + i, _SIDE, mask=lanes_below(i, _SIDE, elements))
                k.store(copy, r * length + i, part)
        return copy


def _last_steps(
    k: ir.Builder, b: ir.Buffer, at: ir.Expr, pitch: ir.Value, count: ir.Expr, vectors: int
) -> ir.Buffer:
    """A copy of fewer than 16 steps. What follows them might be NaN, or no memory at all."""
    copy = k.allocate("last_steps", b.scalar, _SIDE * vectors * _SIDE)
    with k.loop("step", _SIDE) as step:
        for i in range(vectors):
            part = ir.load(b, at + step * pitch + i * _SIDE, _SIDE, mask=step < count)
            k.store(copy, (step * vectors + i) * _SIDE, part)
    return copy


def _sums_register(half: int, vector: int) -> int:
    return 2 * half + vector % 2
