"""The one register tile that every product on the CPU runs in.

It multiplies rows of A, found anywhere by their offsets, by a packed panel of B. Each sum takes its
products one by one in the order of the panel, so its bits do not depend on the tile or the blocks.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ...._problems.types import DType
from ....ir import _dsl as ir
from ..._instructions import Instruction, general, matrix_form, special
from ..._plan import Tensors, ceil_div, round_up
from ..._target import Target
from ..._types import SCALARS
from .parts import PARTS, PRODUCTS
from .source import zero_byte

LINE_BYTES = 64
Sums = list[list[ir.Var]]


class Tile(NamedTuple):
    """`rows` by `vectors` registers of sums, and the instruction that adds to them.

    A word of a panel has the type of a sum, and holds the `depth` weights of one step.
    """

    rows: int
    vectors: int
    lanes: int
    instruction: Instruction
    matrix: Instruction | None = None  # if set, `matrix/` runs the products, on the same words
    products: int = 1  # if more, so many products of bfloat16 parts stand for one of float32

    @classmethod
    def of(cls, rows: int, vectors: int, summed: DType, target: Target) -> "Tile":
        """With the instruction that takes any operands, once they are converted."""
        lanes = target.vector_bytes // summed.itemsize
        return cls(rows, vectors, lanes, general("cpu", SCALARS[summed]))

    @classmethod
    def fitting(cls, columns: int, summed: DType, target: Target) -> "Tile":
        """The tile that wastes least on so many columns; of equals, the one that loads least."""
        wide = target.vector_bytes >= 64  # AVX-512 also has 32 registers, where AVX2 has 16
        shapes = ((6, 4), (8, 3), (8, 2), (8, 1)) if wide else ((6, 2), (4, 3), (8, 1))
        tiles = [cls.of(rows, vectors, summed, target) for rows, vectors in shapes]
        return min(
            tiles, key=lambda t: t.panels(columns) * t.width * (1.3 if t.vectors == 1 else 1)
        )

    def for_operands(self, tensors: Tensors, target: Target, small_weights: bool = False) -> "Tile":
        """With a faster instruction, if one takes "src" and "weights" as they are stored."""
        src, weights = tensors["src"].dtype, tensors["weights"].dtype
        faster = target.special_instruction(src, weights, small_weights)
        # Compensation can only make up for a zero point that is one value of the source's type.
        compensable = "src_zero_point" not in tensors or zero_byte(tensors) in tensors
        if faster is None or faster.sums is not self.scalar:
            return self
        if not compensable or "weight_zero_point" in tensors:
            return self
        if (
            faster.needs_small_weights
        ):  # A, a product and a vector of ones take three of 16 registers
            return self._replace(instruction=faster, rows=min(self.rows, 13 // self.vectors - 1))
        return self._replace(instruction=faster)

    def taking(self, operands: DType, target: Target) -> "Tile":
        """With the target's instruction for two operands of this type, if it has one."""
        faster = target.special_instruction(operands, operands)
        return self._replace(instruction=faster) if faster else self

    def on_matrix_unit(self, target: Target) -> "Tile":
        """With AMX, if the target has it for this tile's operands."""
        matrix = matrix_form(self.instruction, target.features)
        if self.matrix or self.depth == 1 or matrix is None or self.lanes != matrix.tile[1]:
            return self
        return self._replace(rows=2 * matrix.tile[0], vectors=2, matrix=matrix)

    @classmethod
    def in_bfloat16_parts(cls, target: Target, is_coarse: bool) -> "Tile":
        """For float32 on AMX. Six products are as accurate as its own; three keep 16 digits."""
        matrix = matrix_form(general("cpu", ir.Scalar.F32), target.features)
        pairs = special("cpu", ("bf16",), ir.Scalar.BF16, ir.Scalar.BF16)
        assert matrix is not None and pairs is not None
        rows, lanes = matrix.tile
        return cls(2 * rows, 2, lanes, pairs, matrix, products=3 if is_coarse else 6)

    @property
    def suffix(self) -> str:
        """What ends the name of a path that multiplies in parts."""
        return f"_bf16x{self.products}" if self.in_parts else ""

    @property
    def packed(self) -> "Tile":
        """The tile for which its weights are packed. AMX takes two such panels at a time."""
        return self._replace(vectors=1, matrix=None) if self.matrix else self

    @property
    def matrix_depth(self) -> int:
        """The elements in a whole step of AMX."""
        return LINE_BYTES // self.staged.size

    @property
    def in_parts(self) -> bool:
        return self.products > 1

    @property
    def stored_parts(self) -> int:
        """How many copies of each operand are staged or packed."""
        return PARTS if self.in_parts else 1

    @property
    def read_parts(self) -> int:
        """How many of those its products read."""
        return 1 + max(part for _, part in PRODUCTS[self.products])

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def scalar(self) -> ir.Scalar:
        """The type of the sums."""
        return self.instruction.sums

    @property
    def staged(self) -> ir.Scalar:
        """The type in which it reads A."""
        return self.instruction.src

    @property
    def depth(self) -> int:
        return self.instruction.depth

    @property
    def takes_float_pairs(self) -> bool:
        """A word that is half used must then be padded with 0 in both operands: 0 * NaN is NaN."""
        return self.depth > 1 and self.scalar.is_float

    def padded(self, channels: int) -> int:
        """How many elements a pixel of so many channels takes in a run of the microkernel."""
        return round_up(channels, self.depth) if self.takes_float_pairs else channels

    @property
    def unroll(self) -> int:
        """Over more than two steps of a tall, full tile, the compiler loads early and spills.

        It does so over two, where AVX-VNNI's tile takes all 16 registers.
        """
        if self.instruction.library == "cpu_avx_vnni.cl" and (self.rows + 1) * self.vectors >= 15:
            return 1
        is_crowded = self.rows > 6 and self.rows * self.vectors > 20
        return min(self.instruction.unroll, 2) if is_crowded else self.instruction.unroll

    @property
    def type(self) -> ir.Type:
        return ir.Type(self.scalar, self.lanes)

    @property
    def reserved_regs(self) -> int:
        """The general registers that its loop needs, and hoisted values must leave to it."""
        return 11 if self.matrix else self.rows + 5

    def leaves_a_register(self, target: Target) -> bool:
        """Whether one is left after the sums, one step of B and one element of A."""
        return (self.rows + 1) * self.vectors + 1 < (32 if target.vector_bytes >= 64 else 16)

    def panels(self, columns: int) -> int:
        return ceil_div(columns, self.width)

    def prefetch_rate(self, tiles: int) -> int:
        """Words to prefetch in each iteration, so that `tiles` tiles cover the next panel."""
        return ceil_div(self.unroll * self.width, tiles)


class Prefetch(NamedTuple):
    """A cursor that runs through the panels ahead of their use, by `rate` words an iteration."""

    cursor: ir.Var
    rate: ir.Expr

    def advance(self, k: ir.Builder, tile: Tile, panels: ir.Buffer) -> None:
        """Asks for every line that it passes, as long as three tiles or more share the work.

        Lines that are skipped, or asked only into the second-level cache, arrive late.
        """
        for word in range(0, tile.prefetch_rate(tiles=3), LINE_BYTES // tile.scalar.size):
            k.run("dn_prefetch", ir.address(panels, self.cursor + word))
        k.assign(self.cursor, self.cursor + self.rate)


@contextmanager
def row_tiles(k: ir.Builder, tile: Tile, count: ir.Expr) -> Iterator[tuple[ir.Expr, ir.Expr]]:
    """Covers `count` rows with tiles of full height and of one less, so that few rows are wasted.

    Yields a tile's first row and its height. Only a count too small to be split so leaves the last
    tile reaching past it.
    """
    tiles = k.let("tiles", ir.ceil_div(count, tile.rows))
    full = k.let("full_tiles", ir.maximum(count - tiles * (tile.rows - 1), 0))
    with k.loop("tile", tiles) as i:
        first = k.let("first_row", i * (tile.rows - 1) + ir.minimum(i, full))
        yield first, k.let("height", ir.select(i < full, tile.rows, tile.rows - 1))


def for_height(k: ir.Builder, tile: Tile, height: ir.Expr, body: Callable[[int], None]) -> None:
    with k.when(ir.equal(height, tile.rows)):
        body(tile.rows)
    with k.otherwise():
        body(tile.rows - 1)


def new_sums(k: ir.Builder, tile: Tile, rows: int) -> Sums:
    zero = ir.Const(0, tile.type)
    return [[k.mutable("sum", zero) for _ in range(tile.vectors)] for _ in range(rows)]


def _places(tile: Tile, sums: Sums) -> Iterator[tuple[int, ir.Var]]:
    for r, row in enumerate(sums):
        for v, total in enumerate(row):
            yield r * tile.width + v * tile.lanes, total


def add_stored(k: ir.Builder, tile: Tile, sums: Sums, buffer: ir.Buffer, at: ir.Value) -> None:
    for place, total in _places(tile, sums):
        k.assign(total, ir.load(buffer, at + place, tile.lanes) + total)


def store_sums(k: ir.Builder, tile: Tile, sums: Sums, buffer: ir.Buffer, at: ir.Value) -> None:
    for place, total in _places(tile, sums):
        k.store(buffer, at + place, total)


def add_sums(k: ir.Builder, tile: Tile, sums: Sums, buffer: ir.Buffer, at: ir.Value) -> None:
    for place, total in _places(tile, sums):
        k.store(buffer, at + place, ir.load(buffer, at + place, tile.lanes) + total)


def multiply_add(
    k: ir.Builder,
    tile: Tile,
    sums: Sums,
    a: ir.Buffer,
    rows: Sequence[ir.Expr],
    b: ir.Buffer,
    panel: ir.Expr,
    words: ir.Expr,
    *,
    ragged: bool = True,
    unrolled: bool = True,
    prefetch: Prefetch | None = None,
    column: Callable[[ir.Expr], ir.Expr] | None = None,
    pitch: ir.Expr | None = None,
) -> None:
    """Adds `words` steps of the panel. Unless `ragged`, they are a multiple of the tile's unroll.

    A row's elements follow one another, or lie where `column` says for each step. The panel's steps
    lie `pitch` words apart, which by default is the tile's width.
    """
    apart = tile.width if pitch is None else pitch
    per_word = tile.scalar.size // a.scalar.size  # `a` may hold elements, or whole words

    def step(i: ir.Expr, weights: ir.Expr) -> None:
        at = k.let("column", column(i)) if column else i * per_word
        columns = [
            k.let("b", ir.load(b, weights + v * tile.lanes, tile.lanes))
            for v in range(tile.vectors)
        ]
        for row, totals in zip(rows, sums, strict=True):
            word = ir.bitcast(ir.load(a, row + at, per_word), ir.Type(tile.scalar))
            spread = k.let("a", ir.broadcast(word, tile.lanes))
            for total, vector in zip(totals, columns, strict=True):
                k.assign(total, tile.instruction(spread, vector, total))

    if not unrolled:
        with k.loop("k", words) as i:
            step(i, panel + i * apart)
        return
    whole = k.let("whole", words // tile.unroll * tile.unroll if ragged else words)
    weights = k.mutable("weights", panel)  # a running offset takes the compiler fewer registers
    with k.loop("k", whole, step=tile.unroll) as first:
        if prefetch:
            prefetch.advance(k, tile, b)
        with k.loop("u", tile.unroll, unroll=tile.unroll) as u:
            step(first + u, weights + u * apart)
        k.assign(weights, weights + tile.unroll * apart)
    if ragged and tile.unroll > 1:
        with k.loop("k", words, start=whole) as i:
            step(i, panel + i * apart)


def compensate(k: ir.Builder, tile: Tile, sums: Sums, buffer: ir.Buffer, at: ir.Value) -> None:
    """Subtracts the stored row of compensation from every row of sums."""
    for place, total in _places(tile, sums):
        k.assign(total, total - ir.load(buffer, at + place % tile.width, tile.lanes))


def add_compensation(
    k: ir.Builder,
    tile: Tile,
    sums: Sums,
    zero: ir.Expr,
    b: ir.Buffer,
    at: ir.Expr,
    words: ir.Expr,
    pitch: ir.Expr | None = None,
) -> None:
    """Adds what `words` steps give for a row of A that is all `zero`, the byte for a real 0.

    An instruction that takes the bytes as they are stored makes every sum too large by that.
    """
    apart = tile.width if pitch is None else pitch
    row = k.let("zeros", ir.bitcast(ir.broadcast(zero, tile.depth), ir.Type(tile.scalar)))
    with k.loop("k", words) as i:
        for place, total in _places(tile, sums):
            column = ir.load(b, at + i * apart + place, tile.lanes)
            k.assign(total, tile.instruction(row, column, total))
