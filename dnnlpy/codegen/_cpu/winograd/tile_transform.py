"""Winograd's transform of a whole tile, a vector of channels at a time."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._bilinear import Matrix, transform
from ..shared.jobs import flatten

Reader = Callable[[list[ir.Expr], ir.Expr], ir.Expr]
Writer = Callable[[list[ir.Expr], ir.Expr, ir.Expr], None]


class PlainRows(NamedTuple):
    """A quicker way to read some rows of a tile. A row runs along the last axis."""

    holds: Callable[[list[ir.Expr]], ir.Expr]  # for the row at this place along the other axes
    prefetch: Callable[[list[ir.Expr]], None]  # is called before such a row is read
    read: Reader


class TileTransform(NamedTuple):
    """Applies a matrix along each axis of a tile, from the last axis to the first.

    It finishes one slice before it starts the next, so that its private buffers stay small.
    """

    k: ir.Builder
    matrices: Sequence[Matrix]
    vector: ir.Type
    width: int  # the most channels at each place of the tile
    plain: PlainRows | None = None

    def run(self, read: Reader, write: Writer, channels: ir.Value) -> None:
        """`read` and `write` take a place's coordinates and a first channel."""
        self._slice([], read, write, channels)

    def _slice(self, outer: list[ir.Expr], read: Reader, write: Writer, channels: ir.Value) -> None:
        """The slice at `outer` along the first axes. `write` takes its place along the others."""
        k = self.k
        matrix, *later = self.matrices[len(outer) :]
        if not later:
            self._row(outer, read, write, channels)
            return
        sizes = [len(each) for each in later]
        read_back, keep = self._buffer((len(matrix[0]), *sizes))
        with k.loop("slice", len(matrix[0])) as i:
            self._slice([*outer, i], read, lambda at, c, x: keep([i, *at], c, x), channels)
        with k.loops("place", sizes) as rest:
            self._line(
                matrix,
                lambda at, c: read_back(at + rest, c),
                lambda at, c, x: write(at + rest, c, x),
                channels,
            )

    def _row(self, outer: list[ir.Expr], read: Reader, write: Writer, channels: ir.Value) -> None:
        def through(reader: Reader) -> None:
            self._line(self.matrices[-1], lambda at, c: reader(outer + at, c), write, channels)

        if self.plain is None:
            through(read)
            return
        with self.k.when(self.plain.holds(outer)):
            self.plain.prefetch(outer)
            through(self.plain.read)
        with self.k.otherwise():
            through(read)

    def _line(self, matrix: Matrix, read: Reader, write: Writer, channels: ir.Value) -> None:
        k = self.k
        with k.group(ir.MASK_GROUP), k.loop("c", channels, step=self.vector.lanes) as c:
            values = [k.let("x", read([ir.index(i)], c)) for i in range(len(matrix[0]))]
            for i, value in enumerate(transform(k, matrix, values)):
                write([ir.index(i)], c, value)

    def _buffer(self, shape: tuple[int, ...]) -> tuple[Reader, Writer]:
        buffer = self.k.allocate("partial", self.vector.scalar, math.prod(shape) * self.width)

        def read(place: list[ir.Expr], c: ir.Expr) -> ir.Expr:
            return ir.load(buffer, flatten(place, shape) * self.width + c, self.vector.lanes)

        def write(place: list[ir.Expr], c: ir.Expr, value: ir.Expr) -> None:
            self.k.store(buffer, flatten(place, shape) * self.width + c, value)

        return read, write


def all_finite(vector: ir.Expr) -> ir.Expr:
    return ir.unequal(ir.call("dn_all_finite", vector, returns=ir.Type(ir.Scalar.S32)), 0)
