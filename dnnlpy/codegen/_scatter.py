"""What the CPU's and the GPU's scatters share: the views, and the store of one update.

Only updates that differ along the scatter's axis alone can meet in one element. A *line* is such a
set of updates. One thread takes a whole line in order, so no atomics are needed.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._problems.elementwise import MapProblem
from .._problems.epilogue import Epilogue
from .._problems.scatter import ScatterProblem
from .._problems.tensor import Tensor
from ..ir import _dsl as ir
from ._epilogue import Access, Fusion
from ._maps import BITS_OF_SIZE, Places, at_fixed_rank
from ._plan import Tensors, numbered, stride_values

_S64 = ir.Scalar.S64


class ScatterVariant(NamedTuple):
    dst: Access
    updates: Access
    indices: Access
    depth: int
    combine: Fusion | None

    def line_length(self, k: ir.Builder) -> ir.Expr:
        return k.argument("updates_in_line")

    def source(self, k: ir.Builder, line: Sequence[ir.Expr], update: ir.Expr) -> ir.Expr:
        """The offset in "updates"."""
        at = ir.dot(line, self.updates.bind(k)[1]) + update * k.argument("updates_pitch")
        return k.let("source", at)

    def target(
        self, k: ir.Builder, line: Sequence[ir.Expr], update: ir.Expr
    ) -> tuple[ir.Expr, ir.Expr]:
        """The offset in "dst", and whether the indices are valid. If not, it faults."""
        indices, strides = self.indices.bind(k)
        first = ir.dot(line, strides) + update * k.argument("indices_pitch")
        offset, valid = ir.dot(line, self.dst.bind(k)[1]), ir.TRUE
        for i in range(self.depth):
            loaded = ir.load(indices, first + i * k.argument("part_pitch"))
            index, length = k.let("index", ir.cast(loaded, _S64)), k.argument(f"length{i}", _S64)
            place = k.let("place", index + ir.select(index < 0, length, 0))
            valid = k.let("valid", valid & (place >= 0) & (place < length))
            place = ir.cast(ir.select(valid, place, 0), k.index_type.scalar)
            offset = k.let("offset", offset + place * k.argument(f"pitch{i}"))
        with k.when(~valid):
            k.store(k.buffer("fault", ir.Scalar.S32), 0, ir.Const(1, ir.Type(ir.Scalar.S32)))
        return offset, valid

    def store(
        self,
        k: ir.Builder,
        target: ir.Expr,
        source: ir.Expr,
        lanes: int = 1,
        mask: ir.Expr = ir.TRUE,
    ) -> None:
        """Of a dense vector of updates."""
        dst = self.dst.bind(k)[0]
        update = ir.load(self.updates.bind(k)[0], source, lanes, 1, mask)
        result = update
        if self.combine:
            old = ir.load(dst, target, lanes, 1, mask)
            result = self.combine.converted(self.combine.run(k, old, lambda _: update))
        k.store(dst, target, result, 1, mask)

    def store_one(self, k: ir.Builder, line: Sequence[ir.Expr], update: ir.Expr) -> None:
        target, valid = self.target(k, line, update)
        with k.when(valid):
            self.store(k, target, self.source(k, line, update))


class ScatterPiece(NamedTuple):
    variant: ScatterVariant
    lines: Tensors  # each has an element for each line
    values: dict[str, int]
    places: Places


def copy_of(tensors: Tensors) -> tuple[MapProblem, Tensors]:
    """The map that a scatter starts with."""
    dtype = tensors["dst"].dtype
    return MapProblem(Epilogue((), dtype, dtype)), {name: tensors[name] for name in ("dst", "src")}


def pieces(problem: ScatterProblem, tensors: Tensors) -> Iterator[ScatterPiece]:
    dst, updates, indices = (tensors[name] for name in ("dst", "updates", "indices"))
    if not updates.size:
        return
    axis, end = problem.axis, problem.axis + problem.depth
    dtype = dst.dtype if problem.combine else BITS_OF_SIZE[dst.dtype.itemsize]
    shape = _without(updates.shape, axis, axis + 1)
    lines = {
        "dst": Tensor(shape, _without(dst.strides, axis, end), dtype),
        "updates": Tensor(shape, _without(updates.strides, axis, axis + 1), dtype),
        "indices": Tensor(shape, _without(indices.strides[:-1], axis, axis + 1), indices.dtype),
    }
    values = numbered("length", dst.shape[axis:end]) | numbered("pitch", dst.strides[axis:end])
    values |= {
        "updates_in_line": updates.shape[axis],
        "updates_pitch": updates.strides[axis],
        "indices_pitch": indices.strides[axis],
        "part_pitch": indices.strides[-1],
    }
    for views, places in at_fixed_rank(lines, {}):
        combine = problem.combine and Fusion.general(problem.combine, views)
        first, second, third = (Access.general(name, view) for name, view in views.items())
        variant = ScatterVariant(first, second, third, problem.depth, combine)
        yield ScatterPiece(variant, views, values | stride_values(views), places)


def _without(values: tuple[int, ...], start: int, end: int) -> tuple[int, ...]:
    return values[:start] + values[end:]
