"""Winograd's transform of a whole tile, a vector of channels at a time."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._bilinear import Matrix, transform
from ..shared.jobs import flatten

Reader = Callable[[list[ir.Expr], ir.Expr], ir.Expr]
Writer = Callable[[list[ir.Expr], ir.Expr, ir.Expr], None]


class TileTransform(NamedTuple):
    """Applies a matrix along each axis of a tile in turn, through small private buffers."""

    k: ir.Builder
    matrices: Sequence[Matrix]
    vector: ir.Type
    width: int  # the most channels at each place of the tile

    def run(self, read: Reader, write: Writer, channels: ir.Value) -> None:
        """`read` and `write` take a place's coordinates and a first channel."""
        k = self.k
        shape = [len(matrix[0]) for matrix in self.matrices]
        for axis, matrix in reversed(list(enumerate(self.matrices))):
            taken = shape[axis]
            shape[axis] = len(matrix)
            read_back, store = self._buffer(tuple(shape)) if axis else (read, write)
            with k.loops("place", shape[:axis] + shape[axis + 1 :]) as rest, k.group(ir.MASK_GROUP):
                with k.loop("c", channels, step=self.vector.lanes) as c:
                    places = [
                        [*rest[:axis], ir.index(i), *rest[axis:]]
                        for i in range(max(taken, len(matrix)))
                    ]
                    values = [k.let("x", read(place, c)) for place in places[:taken]]
                    for place, value in zip(places, transform(k, matrix, values), strict=False):
                        store(place, c, value)
            read = read_back

    def _buffer(self, shape: tuple[int, ...]) -> tuple[Reader, Writer]:
        buffer = self.k.allocate("partial", self.vector.scalar, math.prod(shape) * self.width)

        def read(place: list[ir.Expr], c: ir.Expr) -> ir.Expr:
            return ir.load(buffer, flatten(place, shape) * self.width + c, self.vector.lanes)

        def write(place: list[ir.Expr], c: ir.Expr, value: ir.Expr) -> None:
            self.k.store(buffer, flatten(place, shape) * self.width + c, value)

        return read, write


def all_finite(vector: ir.Expr) -> ir.Expr:
    return ir.unequal(ir.call("dn_all_finite", vector, returns=ir.Type(ir.Scalar.S32)), 0)


def across_lanes(
    k: ir.Builder, vector: ir.Expr, merge: Callable[[ir.Expr, ir.Expr], ir.Expr]
) -> ir.Expr:
    """Merges a vector's lanes into one value."""
    while (half := vector.type.lanes // 2) > 0:
        whole = k.let("lanes", vector)
        vector = merge(ir.shuffle(whole, *range(half)), ir.shuffle(whole, *range(half, 2 * half)))
    return vector
