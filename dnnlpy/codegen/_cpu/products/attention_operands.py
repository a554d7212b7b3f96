"""How both kernels of attention read the operands of one head, and store a row of its result."""

from collections.abc import Iterator
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._attention import Rules, Sight, divisor
from ..._epilogue import Fusion
from ..shared import jobs, rows
from ..shared.microkernel import LINE_BYTES, Tile
from ..shared.source import Source, lanes_below


class AttentionVariant(NamedTuple):
    tile: Tile  # of the keys' product
    value_tile: Tile
    queries: Source
    keys: Source
    values: Source
    mask: Source | None
    rules: Rules
    undefined_rows: str
    fusion: Fusion
    ragged: bool  # a key or a value does not fill its last vector
    in_place: bool = False  # panels read the keys and the values where they lie


class Head:
    """The matrices of one number in the batch, and the scratch memory of the worker."""

    def __init__(
        self, k: ir.Builder, variant: AttentionVariant, worker: ir.Expr, number: ir.Expr
    ) -> None:
        self._k = k
        self._variant = variant
        self._tile = variant.tile
        self._worker = worker
        shape = k.arguments("batch", variant.fusion.lane_axis - 1)
        self._batch = jobs.unflatten(k, number, shape) if shape else []
        self.sight = Sight(k, variant.rules, self._batch, variant.tile.scalar)

    def scratch(self, name: str) -> tuple[ir.Buffer, ir.Expr]:
        """A scratch buffer, and where this worker's part of it starts."""
        k = self._k
        return k.buffer(name, self._tile.scalar), self._worker * k.argument(f"{name}_size")

    def read(
        self,
        source: Source,
        row: ir.Expr,
        column: ir.Expr,
        end: ir.Expr,
        scalar: ir.Scalar | None = None,
        *,
        is_ragged: bool | None = None,
    ) -> ir.Expr:
        """A vector of a row, with zeros from `end` on. By default it is ragged if keys are."""
        is_ragged = self._variant.ragged if is_ragged is None else is_ragged
        mask = lanes_below(column, self._tile.lanes, end, is_ragged)
        wanted = ir.Type(scalar or self._tile.scalar, self._tile.lanes)
        return source.read(self._k, self.place(source, row, column), wanted, lanes_mask=mask)

    def read_column(self, source: Source, row: ir.Expr, column: ir.Expr, end: ir.Expr) -> ir.Expr:
        """A vector of a column, with zeros from row `end` on."""
        k, lanes = self._k, self._tile.lanes
        at, mask = self.place(source, row, column), lanes_below(row, lanes, end)
        return ir.cast(source.load(k, at, lanes, source.strides(k)[-2], mask), self._tile.scalar)

    def each_vector(self, end: ir.Expr) -> Iterator[tuple[ir.Expr, bool]]:
        """Loops over a key's or a value's vectors, and says whether one may be ragged."""
        if self._variant.ragged:
            for column, mask in rows.each_vector(self._k, end, self._tile.lanes):
                yield column, mask != ir.TRUE
            return
        with self._k.loop("c", end, step=self._tile.lanes) as column:
            yield column, False

    def element(self, source: Source, row: ir.Expr, column: ir.Expr) -> ir.Expr:
        return source.read(self._k, self.place(source, row, column), ir.Type(self._tile.scalar))

    def prefetch(self, source: Source, first: ir.Expr, end: ir.Expr, columns: ir.Expr) -> None:
        """Asks for these rows together. They often lie too far apart for the CPU to foresee."""
        if not source.is_dense:
            return
        k = self._k
        buffer = source.access.bind(k)[0]
        line = LINE_BYTES // buffer.scalar.size
        with k.loop("row", end, start=first) as row, k.loop("c", columns, step=line) as c:
            k.run("dn_prefetch_far", ir.address(buffer, self.place(source, row, c)))

    def prefetch_vectors(self, source: Source, row: ir.Expr, first: ir.Expr, count: int) -> None:
        """Asks for what lies `first` elements after a row's start, as a loop may at each turn."""
        if source.is_dense:
            buffer = source.access.bind(self._k)[0]
            for c in range(0, count * self._tile.lanes, LINE_BYTES // buffer.scalar.size):
                at = self.place(source, row, first + c)
                self._k.run("dn_prefetch_far", ir.address(buffer, at))

    def reciprocal(self, total: ir.Expr) -> ir.Expr:
        """The factor that turns sums into results, from the total of their weights."""
        return 1 / divisor(total, self._variant.undefined_rows)

    def store(
        self, query: ir.Expr, column: ir.Expr, sums: ir.Expr, factor: ir.Expr, is_ragged: bool
    ) -> None:
        """Puts a vector of one query's sums through the epilogue."""
        k, variant = self._k, self._variant
        width = k.argument("width")
        row = k.mutable("row", sums * factor)
        if variant.undefined_rows == "zero":
            with k.when(ir.unequal(factor, factor)):  # the sum is 0, unless a value is not finite
                k.assign(row, 0)
                with k.loop("key", self.sight.keys) as key:
                    k.assign(row, row + 0 * self.read(variant.values, key, column, width))
        offsets = variant.fusion.offsets(k, [*self._batch, query, column])
        mask = lanes_below(column, self._tile.lanes, width, is_ragged)
        variant.fusion.store(k, row, offsets, mask)

    def place(self, source: Source, row: ir.Expr, column: ir.Expr) -> ir.Expr:
        return ir.dot([*self._batch, row, column], source.strides(self._k))
