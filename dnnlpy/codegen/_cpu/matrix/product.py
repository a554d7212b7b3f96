"""The loop of every product on AMX: tiles of 32 rows by 32 columns, one panel after another.

The matrix unit works beside the vector units. So a tile's sums wait in memory, and go through the
epilogue a few rows at a time, between the steps of the next tile. The next panel is prefetched in
the same gaps.

B is packed in *halves* of 16 columns, as [word][column], so that a register loads adjacent lines.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._epilogue import Access
from ..shared import parts
from ..shared.microkernel import LINE_BYTES, Tile
from .registers import QUARTERS, SIDE, TileRegisters
from .rows import Rows, address_of

_WIDTH = 2 * SIDE
_MAX_CACHED_STEPS = 16  # a longer panel does not stay in the first-level cache
_MAX_LABELS = 4

Runs = Callable[[], AbstractContextManager[tuple[ir.Expr, ir.Expr]]]
# Is given a panel's labels, a row's number, and its two vectors of sums.
Take = Callable[[Sequence[ir.Expr], ir.Expr, list[ir.Expr]], None]


def one_run() -> AbstractContextManager[tuple[ir.Expr, ir.Expr]]:
    return nullcontext((ir.index(0), ir.index(0)))


def prefetch_row(k: ir.Builder, access: Access, at: ir.Expr, tile: Tile) -> None:
    """Prefetches a tile's width of the result, or of an operand of its epilogue."""
    buffer = access.bind(k)[0]
    function = "dn_prefetch_to_write" if access.name == "dst" else "dn_prefetch"
    for lane in range(0, tile.width, LINE_BYTES // buffer.scalar.size):
        k.run(function, ir.address(buffer, at + lane))


class Operands(NamedTuple):
    """A sum is some runs, each of `run_steps` steps of `step_words` words."""

    a: ir.Buffer
    rows: Rows
    b: ir.Buffer
    step_words: ir.Value
    run_steps: ir.Expr
    # Writes the loop over the runs. Gives each one's offset in a row of A, and its first word in B.
    runs: Runs = one_run
    run_count: ir.Value = 1
    origin: ir.Expr | None = None  # the address that offsets in A count from, if not that of `a`
    a_step: ir.Expr | None = None  # the elements between two steps of a row, if they are apart
    b_pitch: int = SIDE  # between the words of a half
    part_sizes: tuple[ir.Value, ir.Value] = (0, 0)  # between the parts of a float32, in A and in B


class Halves(NamedTuple):
    """Where the halves of a panel start in B. They are the same if it has only one."""

    left: ir.Expr
    right: ir.Expr


class Panel(NamedTuple):
    halves: Halves
    is_wide: ir.Expr  # it has a second half
    labels: tuple[ir.Expr, ...] = ()  # what `take` must know of it
    a_offset: ir.Value = 0  # is added to the start of every row
    initial: ir.Buffer | None = None  # 32 values that the sums of each row start from
    following: Halves | None = None  # the weights to prefetch
    following_words: ir.Value = 0


class MatrixProduct:
    """Each call of `multiply` takes one panel, and hands the sums of every row to `take`."""

    def __init__(
        self, k: ir.Builder, registers: TileRegisters, tile: Tile, operands: Operands, take: Take
    ) -> None:
        assert tile.matrix is not None
        registers.configure(operands.step_words)
        self._k = k
        self._registers = registers
        self._tile = tile
        self._instruction = tile.matrix
        self._operands = operands
        self._take = take
        self._origin = address_of(k, operands.a) if operands.origin is None else operands.origin
        self._bands = k.let("bands", operands.rows.bands)
        self._spacing = k.let("spacing", operands.rows.spacing)
        self._steps = k.let("steps", operands.run_steps * operands.run_count)
        self._rows_per_step = k.let(
            "rows_per_step", ir.ceil_div(ir.index(_WIDTH), ir.maximum(self._steps, 1))
        )
        tiles = ir.maximum(ir.ceil_div(self._bands, 2), 1)
        self._lines_per_step = k.let("lines", ir.ceil_div(ir.index(operands.step_words), tiles))
        self._waiting = _WaitingTile(k, tile)

    def multiply(self, panel: Panel, ends: ir.Expr = ir.TRUE) -> None:
        """Unless it `ends` the product, its last rows wait for the next panel's steps."""
        k = self._k
        rows = self._operands.rows
        is_wide = k.let("is_wide", panel.is_wide)
        panel = panel._replace(is_wide=is_wide)
        prefetched = k.mutable("prefetched", 0)
        with k.loop("band", self._bands, step=2) as band:
            is_tall = k.let("is_tall", band + 1 < self._bands)
            second = ir.minimum(band + 1, self._bands - 1)
            starts = [k.let("start", rows.start(each) + panel.a_offset) for each in (band, second)]
            for lower, right in QUARTERS:
                if panel.initial:
                    row = ir.address(panel.initial, right * SIDE)
                    self._registers.spread_sums(lower, right, row)
                else:
                    self._registers.clear_sums(lower, right)
            with self._each_step() as (offset, word):
                self._multiply_add(panel, [start + offset for start in starts], word, is_tall)
                self._prefetch(panel, prefetched)
                self._finish(self._waiting.next_row + self._rows_per_step, panel)
            self._waiting.store(self._registers, panel, is_tall, starts)
            k.assign(self._waiting.next_row, rows.first(band))
            k.assign(self._waiting.end, rows.first(band + 2))
            with k.when((ends & (band + 2 >= self._bands)) | ir.equal(self._steps, 0)):
                self._finish(self._waiting.end, panel)

    @contextmanager
    def _each_step(self) -> Iterator[tuple[ir.Expr, ir.Expr]]:
        """Gives a step's offset in a row of A, and its first word in B."""
        k = self._k
        operands = self._operands
        adjacent = operands.step_words * (4 // operands.a.scalar.size)
        a_step = adjacent if operands.a_step is None else operands.a_step
        with operands.runs() as (offset, word), k.loop("step", operands.run_steps) as step:
            yield (
                k.let("offset", offset + step * a_step),
                k.let("word", word + step * operands.step_words),
            )

    def _multiply_add(
        self, panel: Panel, starts: list[ir.Expr], word: ir.Expr, is_tall: ir.Expr
    ) -> None:
        """Each register is loaded just before its first use, so that the one before is busy."""
        k = self._k
        registers = self._registers
        size = self._operands.a.scalar.size
        b, b_pitch = self._operands.b, self._operands.b_pitch
        a_part_size, b_part_size = self._operands.part_sizes
        streams = self._steps * self._tile.read_parts > _MAX_CACHED_STEPS
        held = (-1, -1)
        for a_part, b_part in parts.PRODUCTS[self._tile.products]:
            for lower, right in QUARTERS:
                with k.when(ir.all_of([is_tall] * lower + [panel.is_wide] * right)):
                    if a_part != held[0] and not right:
                        at = starts[lower] + a_part * a_part_size
                        registers.load_rows(lower, self._origin + at * size, self._spacing * size)
                    if b_part != held[1] and not lower:
                        at = panel.halves[right] + word * b_pitch + b_part * b_part_size
                        registers.load_columns(right, ir.address(b, at), 4 * b_pitch, streams)
                    registers.multiply_add(self._instruction, lower, right)
            held = a_part, b_part

    def _prefetch(self, panel: Panel, prefetched: ir.Var) -> None:
        """Asks for this step's share of the following panel, into the second-level cache."""
        if panel.following is None:
            return
        k = self._k
        end = k.let("end", ir.minimum(prefetched + self._lines_per_step, panel.following_words))
        with k.loop("line", end, start=prefetched) as line:
            for part in range(self._tile.read_parts):
                for half in panel.following:
                    at = half + line * self._operands.b_pitch + part * self._operands.part_sizes[1]
                    k.run("dn_prefetch_far", ir.address(self._operands.b, at))
        k.assign(prefetched, end)

    def _finish(self, end: ir.Expr, like: Panel) -> None:
        """Hands on the waiting rows before `end`."""
        k = self._k
        waiting = self._waiting
        end = k.let("end", ir.minimum(end, waiting.end))
        labels = [k.let("label", ir.load(waiting.labels, i)) for i in range(len(like.labels))]
        with k.loop("row", end, start=waiting.next_row) as row:
            slot = k.let("slot", self._operands.rows.slot(row))
            sums = [ir.load(waiting.sums, slot * _WIDTH + lane, SIDE) for lane in (0, SIDE)]
            if self._tile.in_parts:
                sums = self._unscaled(sums, slot)
            self._take(labels, row, [k.let("sum", total) for total in sums])
        k.assign(waiting.next_row, end)

    def _unscaled(self, sums: list[ir.Expr], slot: ir.Expr) -> list[ir.Expr]:
        """Real sums from those of parts. One that is not finite is taken again in float32."""
        k = self._k
        totals = [k.mutable("sum", total * parts.SUM_SCALE) for total in sums]
        all_finite = ir.call("dn_all_finite", totals[0] + totals[1], returns=ir.TRUE.type)
        with k.when(~all_finite):
            for total, again in zip(totals, self._plain_sums(slot), strict=True):
                k.assign(total, ir.select(ir.equal(total - total, 0), total, again))
        return list(totals)

    def _plain_sums(self, slot: ir.Expr) -> list[ir.Var]:
        k = self._k
        operands = self._operands
        waiting = self._waiting
        a_part_size, b_part_size = operands.part_sizes
        band_start = ir.select(slot < SIDE, *waiting.starts)
        start = k.let("start", band_start + slot % SIDE * self._spacing)
        zero = ir.Const(0, self._tile.type)
        totals = [k.mutable("again", zero) for _ in waiting.halves]
        with self._each_step() as (offset, word):
            sums = [k.mutable("sum", zero) for _ in totals]
            with k.loop("i", operands.step_words) as i:
                each_part = range(parts.PARTS)
                at = start + offset + 2 * i
                pairs = (ir.load(operands.a, at + part * a_part_size, 2) for part in each_part)
                a = [k.let("a", ir.bitcast(pair, ir.Type(ir.Scalar.U32))) for pair in pairs]
                factors = [k.let("factor", parts.joined(k, a, half)) for half in range(2)]
                for total, columns in zip(sums, waiting.halves, strict=True):
                    at = columns + (word + i) * operands.b_pitch
                    b = [ir.load(operands.b, at + part * b_part_size, SIDE) for part in each_part]
                    for half, factor in enumerate(factors):
                        k.assign(total, ir.fma(factor, parts.joined(k, b, half), total))
            for total, step_sum in zip(totals, sums, strict=True):
                k.assign(total, total + step_sum)
        return totals


class _WaitingTile:
    """The last tile's sums. Those of the rows from `next_row` to `end` are yet to be handed on."""

    def __init__(self, k: ir.Builder, tile: Tile) -> None:
        self._k = k
        self.sums = k.allocate("tile_sums", tile.scalar, _WIDTH * _WIDTH)
        self.labels = k.allocate("labels", ir.Scalar.S64, _MAX_LABELS)
        self.next_row = k.mutable("next_row", 0)
        self.end = k.mutable("end_row", 0)
        # Where its operands lie, for a sum of parts that has to be taken again.
        self.starts = [k.mutable("band_start", 0) for _ in range(2 * tile.in_parts)]
        self.halves = [k.mutable("half_start", 0) for _ in range(2 * tile.in_parts)]
        for i in range(_MAX_LABELS):
            k.store(self.labels, i, ir.index(0))

    def store(
        self, registers: TileRegisters, panel: Panel, is_tall: ir.Expr, starts: list[ir.Expr]
    ) -> None:
        k = self._k
        for lower, right in QUARTERS:
            with k.when(is_tall if lower else ir.TRUE):
                to = ir.address(self.sums, (lower * _WIDTH + right) * SIDE)
                registers.store_sums(lower, right, to, 4 * _WIDTH)
        for i, label in enumerate(panel.labels):
            k.store(self.labels, i, label)
        for kept, value in zip(self.starts + self.halves, [*starts, *panel.halves], strict=False):
            k.assign(kept, value)
