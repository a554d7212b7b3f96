"""Where a filter's kernel meets the arrays: it stages source rows and stores rows of results."""

from collections.abc import Sequence

from ....ir import _dsl as ir
from ..._filter import OPENCL_LANES, OUTSIDE
from ..._plan import strides_of
from ..shared.rows import Interval
from .stage import FilterStage

_CACHE_LINE = 64
_ROWS_AHEAD = 2
_FILLED = ir.Scalar.S64.limits[0]  # in the table of columns, one that takes the fill


class RowReader:
    """Stages one tile's part of a source row, converted, and with the halo of its windows.

    Where the row is dense, its own elements are read in vectors. All others are read one at a
    time, through a table of the tile's columns.
    """

    def __init__(self, stage: FilterStage, columns: Interval) -> None:
        k = stage.k
        self.stage = stage
        self.src = k.buffer("src", stage.math.src)
        self.strides = strides_of(k, "src", stage.variant.rank)
        window = stage.windows["x"]
        halo = (window.size - 1) * stage.channels
        self.count = k.let("count", columns.end - columns.start + halo)
        self.first = k.let("first", columns.start - window.reach * stage.channels)
        low = k.let("low", ir.maximum(-self.first, 0))
        high = k.let("high", ir.minimum(window.extent * stage.channels - self.first, self.count))
        in_vectors = ir.unequal(k.argument("src_is_dense"), 0) & (high - low >= stage.lanes)
        self.dense = Interval(*(k.let("dense", ir.select(in_vectors, i, 0)) for i in (low, high)))
        self.table = k.buffer("columns", ir.Scalar.S64)
        self.table_start = k.let("table", stage.worker * k.argument("columns_each"))
        for start, end in self._tabled():
            with k.loop("column", end, start) as column:
                place = k.let("place", columns.start + column)
                x = window.source_index(place // stage.channels)
                channel = place % stage.channels * k.argument("channel_stride")
                offset = ir.select(ir.equal(x, OUTSIDE), _FILLED, x * self.strides[-1] + channel)
                k.store(self.table, self.table_start + column, offset)

    def _tabled(self) -> list[Interval]:
        return [Interval(ir.index(0), self.dense.start), Interval(self.dense.end, self.count)]

    def read(self, batch: Sequence[ir.Expr], z: ir.Expr, y: ir.Expr, to: ir.Expr) -> None:
        """`z` and `y` are source indices, or OUTSIDE."""
        stage = self.stage
        k = stage.k
        work = stage.math.work
        fill = ir.Const(0, ir.Type(work)) if stage.variant.adds_fill else stage.math.fill(k)
        to = k.let("to", to + stage.skew)
        with k.when(ir.equal(z, OUTSIDE) | ir.equal(y, OUTSIDE)):
            with k.loop("x", self.count, step=stage.lanes) as x:
                k.store(stage.scratch, to + x, ir.broadcast(fill, stage.lanes))
        with k.otherwise():
            row = k.let("row", ir.dot([*batch, z, y], self.strides[:-1]))
            self._read_vectors(k.let("from", row + self.first), to)
            for start, end in self._tabled():
                with k.loop("column", end, start) as column:
                    offset = k.let("offset", ir.load(self.table, self.table_start + column))
                    value = ir.cast(ir.load(self.src, row + offset), work)
                    is_filled = ir.equal(offset, _FILLED)
                    k.store(stage.scratch, to + column, ir.select(is_filled, fill, value))
            with k.when(y + _ROWS_AHEAD < stage.windows["y"].extent):
                ahead = row + self.first + _ROWS_AHEAD * self.strides[-2]
                _prefetch(k, self.src, ahead, self.dense)

    def _read_vectors(self, source: ir.Expr, to: ir.Expr) -> None:
        """The last vector overlaps the one before it, so that none needs a mask."""
        stage = self.stage
        k = stage.k

        def copy(x: ir.Expr) -> None:
            value = ir.load(self.src, source + x, stage.lanes)
            k.store(stage.scratch, to + x, ir.cast(value, stage.math.work))

        with k.when(self.dense.end > 0):
            last = k.let("last", self.dense.end - stage.lanes)
            with k.loop("x", last, self.dense.start, stage.lanes) as x:
                copy(x)
            copy(last)


class RowWriter:
    """Rounds and stores one tile's part of a row of results."""

    def __init__(self, stage: FilterStage, position: Sequence[ir.Expr], columns: Interval) -> None:
        k = stage.k
        self.stage = stage
        self.dst = k.buffer("dst", stage.math.dst)
        strides = strides_of(k, "dst", stage.variant.rank)
        self.step = strides[-1]
        self.start = k.let("results", ir.dot([*position, columns.start], strides))
        self.width = k.let("width", columns.end - columns.start)
        self.dense_width = k.let("dense", ir.select(ir.equal(self.step, 1), self.width, 0))
        with k.when(position[-1] + 1 < k.argument(f"extent{len(position) - 1}")):
            _prefetch(
                k, self.dst, self.start + strides[-2], Interval(ir.index(0), self.dense_width)
            )

    def write(self, x: ir.Expr, totals: Sequence[ir.Expr]) -> None:
        stage = self.stage
        k = stage.k
        if stage.math.kind == "mean":  # its sums may be too wide a vector to convert
            totals = [part for total in totals for part in _opencl_vectors(total)]
        lanes = totals[0].type.lanes
        results = [k.let("result", stage.math.result(k, total)) for total in totals]
        at = k.let("at", self.start + x * self.step)
        with k.when(x + stage.block <= self.dense_width):
            for i, result in enumerate(results):
                k.store(self.dst, self.start + x + i * lanes, result)
        with k.otherwise():
            held = k.allocate("held", stage.math.dst, stage.block)
            for i, result in enumerate(results):
                k.store(held, i * lanes, result)
            whole = k.let("whole", ir.maximum(self.dense_width - x, 0) & -lanes)
            with k.loop("lane", whole, step=lanes) as lane:
                k.store(self.dst, at + lane, ir.load(held, lane, lanes))
            with k.loop("lane", ir.minimum(self.width - x, stage.block), whole) as lane:
                k.store(self.dst, at + lane * self.step, ir.load(held, lane))


def _opencl_vectors(vector: ir.Expr) -> list[ir.Expr]:
    """The vector in parts that OpenCL C has types for."""
    if vector.type.lanes <= OPENCL_LANES:
        return [vector]
    part = ir.Type(vector.type.scalar, OPENCL_LANES)
    return [ir.call(f"dn_wide_{half}", vector, returns=part) for half in ("low", "high")]


def _prefetch(k: ir.Builder, buffer: ir.Buffer, row: ir.Expr, part: Interval) -> None:
    with k.loop("line", part.end, part.start, _CACHE_LINE // buffer.scalar.size) as x:
        k.run("dn_prefetch", ir.address(buffer, row + x))
