"""Elementwise chains, copies and concatenation, with lanes along the result's dense axis.

All strides are arguments, and a kernel tests at run time whether a row is dense or one repeated
value. Those tests are predicted, and they keep a size of 1 from costing a build.

Two kinds of input are first staged in the core's cache, a tile of the last two axes at a time:
those that are dense across the result's rows, which are transposed, and those that would keep
short rows from being joined into one long row.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.concat import ConcatProblem
from ...._problems.elementwise import MapProblem
from ...._problems.tensor import Tensor
from ....ir import _dsl as ir
from ..._epilogue import Access, Fusion, parameter_values
from ..._maps import RANK, MapPiece, pieces
from ..._plan import Launch, Plan, Tensors, round_up, stride_values
from ..._recipe import kernel_writer
from ..._schedule import Schedule
from ..._target import Target
from ..shared import jobs, rows
from ..shared.lanes import MAP_LANES
from ..shared.source import lanes_below
from ..shared.transpose import transposed

_TILE_ELEMENTS = 4096
_TILE_WIDTH = 64
_MANY_ROWS = 256  # joining fewer would not repay the build of another kernel
_LEAST_TRANSPOSED = 16  # a smaller tile is read lane by lane
# A chain of a few such steps takes less time than its loop does, so that takes vectors in blocks.
_LIGHT_STEPS = {"add", "sub", "mul", "max", "min", "relu", "linear", "clip"}
_MAX_LIGHT_STEPS = 2
_BLOCK = 4
_LEAST_BLOCKED = 256  # elements of a row


class MapVariant(NamedTuple):
    src: Access
    fusion: Fusion
    lanes: int
    transposed: tuple[str, ...]  # the inputs that are staged through a transpose
    copied: tuple[str, ...]  # those that are staged row by row
    is_light: bool


def plan(
    problem: MapProblem | ConcatProblem, tensors: Tensors, target: Target, schedule: Schedule
) -> Plan:
    launches = tuple(_launch(piece, target) for piece in pieces(problem, tensors))
    return Plan(f"{target.path}:map", launches)


def _launch(piece: MapPiece, target: Target) -> Launch:
    epilogue, tensors, places = piece
    fusion = Fusion.general(epilogue, tensors)
    lanes = rows.lanes_for(fusion.math, target)
    dst = tensors["dst"]
    *outer, height, width = dst.shape
    inputs = {name: tensor for name, tensor in tensors.items() if name != "dst"}
    crossing = tuple(name for name, tensor in inputs.items() if _crosses_rows(tensor))
    is_narrow = not sizes.is_free(width) and width < lanes
    joins = (
        is_narrow and (bool(crossing) or sizes.typical(height) >= _MANY_ROWS) and _rows_join(dst)
    )
    copied = tuple(
        n for n, t in inputs.items() if joins and n not in crossing and not _rows_join(t)
    )
    is_copy = not epilogue.steps and tensors["src"].dtype == dst.dtype
    if is_copy and not (joins or crossing) and _has_short_runs(tensors, lanes):
        # Two narrow vectors cover a row. They may overlap, and so need no mask.
        lanes = 2 ** (int(width).bit_length() - 1)
        box = (*jobs.box_of((*outer, height), rows.JOB_ELEMENTS // width), width)
        tile_rows = box[-2]
    elif not (joins or crossing) and MAP_LANES.leaves_dense_axis(width, height):
        # Rows with gaps between them cannot be joined. It is quicker to go down the columns.
        tensors = {n: t.permute(*range(RANK - 2), RANK - 1, RANK - 2) for n, t in tensors.items()}
        dst = tensors["dst"]
        inputs = {name: tensors[name] for name in inputs}
        length = jobs.even_part(height, _TILE_ELEMENTS // width, lanes)
        box = (*jobs.box_of(outer, _TILE_ELEMENTS // (width * length)), width, length)
        tile_rows = width
    elif crossing or copied:
        pitch = width if joins else jobs.even_part(width, _TILE_WIDTH, lanes)
        tile_rows = _TILE_ELEMENTS // pitch // lanes * lanes
        box_rows = jobs.even_part(height, rows.JOB_ELEMENTS // pitch, tile_rows)
        area = sizes.minimum(box_rows, round_up(height, lanes)) * pitch
        box = (*jobs.box_of(outer, rows.JOB_ELEMENTS // area), box_rows, pitch)
    else:
        box = rows.box_for(dst.shape, lanes)
        tile_rows = box[-2]
    direct = [tensor for name, tensor in inputs.items() if name not in crossing + copied]
    is_dense = dst.strides[-1] == 1 and all(tensor.strides[-1] in (0, 1) for tensor in direct)
    values = stride_values(tensors) | parameter_values(epilogue)
    if not joins:  # a tile keeps a vector for the end of each row
        tile_rows = sizes.minimum(tile_rows, _TILE_ELEMENTS // lanes)
    values |= {"tile_rows": tile_rows, "joins": joins, "is_dense": is_dense}
    src = Access.general("src", tensors["src"])
    steps = [step.op for step in epilogue.steps]
    is_light = 0 < len(steps) <= _MAX_LIGHT_STEPS and _LIGHT_STEPS.issuperset(steps)
    variant = MapVariant(src, fusion, lanes, crossing, copied, is_light)
    return rows.launch(_kernel(variant), values, dst.shape, box, target, places)


def _has_short_runs(tensors: Tensors, lanes: int) -> bool:
    """Whether there are many dense rows, of at most one vector each."""
    *_, height, width = tensors["dst"].shape
    if sizes.is_free(width) or not 1 < width <= lanes or sizes.typical(height) < _MANY_ROWS:
        return False
    return all(sizes.are_same(tensor.strides[-1], 1) for tensor in tensors.values())


def _crosses_rows(tensor: Tensor) -> bool:
    is_large = sizes.typical(tensor.shape[-2] * tensor.shape[-1]) >= _LEAST_TRANSPOSED
    return is_large and tensor.strides[-2] == 1 and tensor.strides[-1] not in (0, 1)


def _rows_join(tensor: Tensor) -> bool:
    """Whether each row starts where the one before it ends."""
    return sizes.are_same(tensor.strides[-2], tensor.shape[-1] * tensor.strides[-1])


@kernel_writer
def _kernel(variant: MapVariant) -> ir.Kernel:
    k = ir.Builder("map")
    writer = _MapWriter(k, variant)
    with rows.each_box(k, RANK) as box, rows.each_position(k, box[:-2]) as outer:
        (top, bottom), columns = box[-2:]
        tile_rows = k.argument("tile_rows")
        with k.loop("row", bottom, top, tile_rows) as row:
            corner = [*outer, row, columns.start]
            height = k.let("height", ir.minimum(tile_rows, bottom - row))
            width = k.let("width", columns.end - columns.start)
            for name in variant.transposed:
                writer.transpose(name, corner, height, width)
            for name in variant.copied:
                # An input that repeats in every row is staged once for all the tiles.
                with k.when(ir.equal(row, top) | ir.unequal(writer.strides(name)[-2], 0)):
                    writer.copy(name, corner, height, width)
            writer.compute(corner, height, width)
    return jobs.finish(k, variant.lanes, reserved_regs=8)


class _MapWriter:
    """The stages of one tile, which has `height` rows of `width` elements from `corner` on."""

    def __init__(self, k: ir.Builder, variant: MapVariant) -> None:
        self.k = k
        self.variant = variant
        self.lanes = variant.lanes
        accesses = (variant.src, *variant.fusion.tensors)
        self.bound = {access.name: access.bind(k) for access in accesses}
        self.pitch = k.argument(f"box{RANK - 1}")
        # A staged row is stored as whole vectors. The next row overwrites what was too much.
        self.staged = {
            name: k.allocate("staged", self.bound[name][0].scalar, _TILE_ELEMENTS + self.lanes)
            for name in variant.transposed + variant.copied
        }

    def strides(self, name: str) -> list[ir.Expr]:
        return self.bound[name][1]

    def transpose(self, name: str, corner: list[ir.Expr], height: ir.Expr, width: ir.Expr) -> None:
        k, lanes = self.k, self.lanes
        buffer, strides = self.bound[name]
        start = k.let("start", ir.dot(corner, strides))
        square = k.allocate("square", buffer.scalar, lanes * lanes)
        # Where short columns follow one another, a load may run on into the next ones. That
        # saves its mask everywhere but at the tile's end.
        overrun = k.let("overrun", ir.select(ir.equal(strides[-1], height), height, 0))
        with k.loop("x", width, step=lanes) as x, k.loop("y", height, step=lanes) as y:
            with k.loop("column", ir.minimum(lanes, width - x)) as column:
                at = start + (x + column) * strides[-1] + y
                mask = lanes_below(y, lanes, height + (width - 1 - x - column) * overrun)
                k.store(square, column * lanes, ir.load(buffer, at, lanes, 1, mask))
            columns = [ir.load(square, i * lanes, lanes) for i in range(lanes)]
            for i, row in enumerate(transposed(k, columns)):
                k.store(self.staged[name], (y + i) * self.pitch + x, row)

    def copy(self, name: str, corner: list[ir.Expr], height: ir.Expr, width: ir.Expr) -> None:
        """The rows are shorter than a vector."""
        k, (buffer, strides) = self.k, self.bound[name]
        mask = lanes_below(0, self.lanes, width)
        with k.loop("y", height) as y:
            at = ir.dot(corner, strides) + y * strides[-2]
            row = rows.load(k, buffer, at, self.lanes, strides[-1], mask)
            k.store(self.staged[name], y * self.pitch, row)

    def compute(self, corner: list[ir.Expr], height: ir.Expr, width: ir.Expr) -> None:
        k, lanes = self.k, self.lanes
        joins, is_dense = (ir.unequal(k.argument(flag), 0) for flag in ("joins", "is_dense"))
        length = k.let("length", ir.select(joins, height * width, width))
        count = k.let("count", ir.select(joins, 1, height))
        with k.when(is_dense & (length >= lanes)):
            self._compute_unmasked(corner, count, length)
        with k.otherwise(), k.loop("y", count) as y:
            starts = self._starts(corner, y)
            with k.loop("x", length, step=lanes) as x:
                mask = lanes_below(x, lanes, length)
                dst, (*_, stride) = self.bound["dst"]
                result = self._result(starts, x, mask)
                rows.store(k, dst, starts["dst"] + x * stride, result, stride, mask)

    def _compute_unmasked(self, corner: list[ir.Expr], count: ir.Expr, length: ir.Expr) -> None:
        """A ragged row's last vector moves back to fit, since a mask costs as much as 20 vectors.

        It then overlaps the one before it. The result may lie in an input's place, so the last
        vectors are computed first, and stored last.
        """
        k, lanes, dst = self.k, self.lanes, self.bound["dst"][0]
        whole = k.let("whole", length & -lanes)
        ends = k.allocate("ends", dst.scalar, _TILE_ELEMENTS)
        with k.when(whole < length), k.loop("y", count) as y:
            k.store(ends, y * lanes, self._result(self._starts(corner, y), length - lanes, ir.TRUE))
        blocked = ir.index(0)
        if self.variant.is_light:
            block = _BLOCK * lanes
            blocked = k.let("blocked", ir.select(whole >= _LEAST_BLOCKED, whole & -block, 0))
            with k.when(blocked > 0), k.loop("y", count) as y:
                starts = self._starts(corner, y)
                with k.loop("x", blocked, step=block) as x:
                    self._compute_block(starts, x)
        with k.when(blocked < whole), k.loop("y", count) as y:
            starts = self._starts(corner, y)
            with k.loop("x", whole, blocked, lanes) as x:
                k.store(dst, starts["dst"] + x, self._result(starts, x, ir.TRUE))
        with k.when(whole < length), k.loop("y", count) as y:
            at = self._starts(corner, y)["dst"] + length - lanes
            k.store(dst, at, ir.load(ends, y * lanes, lanes))

    def _result(self, starts: dict[str, ir.Expr], x: ir.Expr, mask: ir.Expr) -> ir.Expr:
        load, fusion = functools.partial(self._load, starts, x, mask), self.variant.fusion
        return fusion.converted(fusion.run(self.k, load("src"), load))

    def _starts(self, corner: list[ir.Expr], y: ir.Expr) -> dict[str, ir.Expr]:
        """Where the tile's row `y` begins in each array."""
        starts = {
            name: self.k.let("start", ir.dot(corner, strides) + y * strides[-2])
            for name, (_, strides) in self.bound.items()
        }
        return starts | dict.fromkeys(self.staged, y * self.pitch)

    def _compute_block(self, starts: dict[str, ir.Expr], x: ir.Expr) -> None:
        """Several whole vectors, for which each input's stride is tested only once."""
        k, lanes, fusion = self.k, self.lanes, self.variant.fusion
        steps = range(0, _BLOCK * lanes, lanes)

        @functools.cache
        def block(name: str) -> Sequence[ir.Expr]:
            if name in self.staged:
                return [ir.load(self.staged[name], starts[name] + x + i, lanes) for i in steps]
            buffer, (*_, stride) = self.bound[name]
            repeated = k.let("repeated", ir.broadcast(ir.load(buffer, starts[name]), lanes))
            vectors = [k.mutable("loaded", repeated) for _ in steps]
            with k.when(ir.unequal(stride, 0)):
                for vector, i in zip(vectors, steps, strict=True):
                    k.assign(vector, ir.load(buffer, starts[name] + x + i, lanes))
            return vectors

        def load(number: int, name: str) -> ir.Expr:
            return block(name)[number]

        for number, i in enumerate(steps):
            own = functools.partial(load, number)
            result = fusion.converted(fusion.run(k, own("src"), own))
            k.store(self.bound["dst"][0], starts["dst"] + x + i, result)

    def _load(self, starts: dict[str, ir.Expr], x: ir.Expr, mask: ir.Expr, name: str) -> ir.Expr:
        if name in self.staged:
            return ir.load(self.staged[name], starts[name] + x, self.lanes, 1, mask)
        buffer, (*_, stride) = self.bound[name]
        return rows.load(self.k, buffer, starts[name] + x * stride, self.lanes, stride, mask)
