"""The kernels of separable and dense filters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._filter import OPENCL_LANES
from ..._recipe import kernel_writer
from ..shared import jobs, rows
from .edges import RowReader, RowWriter
from .fill import FillTerms
from .passes import AlongRow, Ring
from .stage import FilterStage, FilterVariant


class _StreamedRow(NamedTuple):
    """A row of a tile with its halo. It completes the window of the result at `position`."""

    batch: Sequence[ir.Expr]
    position: list[ir.Expr]
    z: ir.Expr  # the source plane, unless planes are read again
    y: ir.Expr  # the source row
    planes: Ring
    rows: Ring
    in_plane: ir.Expr  # its offset in a slot of `planes`
    has_planes: ir.Expr  # whether a window of planes has come in
    has_rows: ir.Expr


@contextmanager
def _each_row(stage: FilterStage, box: Sequence[rows.Interval]) -> Iterator[_StreamedRow]:
    k = stage.k
    *outer, depth, height, _ = box
    z_halo = stage.windows["z"].size - 1 if stage.variant.depth == "ring" else 0
    y_halo = stage.windows["y"].size - 1
    with rows.each_position(k, outer) as batch:
        planes = Ring(stage, "z", depth.start, k.argument("plane_size"))
        with k.loop("z", depth.end + z_halo, depth.start) as z:
            source_z = stage.windows["z"].source_index(z)
            ring = Ring(stage, "y", height.start, stage.pitch)
            with k.loop("y", height.end + y_halo, height.start) as y:
                yield _StreamedRow(
                    batch=batch,
                    position=[*batch, z - z_halo, y - y_halo],
                    z=source_z,
                    y=stage.windows["y"].source_index(y),
                    planes=planes,
                    rows=ring,
                    in_plane=k.let("in_plane", (y - height.start) * stage.pitch),
                    has_planes=z - z_halo >= depth.start,
                    has_rows=y - y_halo >= height.start,
                )
                ring.advance()
            planes.advance()


@kernel_writer
def separable(variant: FilterVariant) -> ir.Kernel:
    k = ir.Builder(f"filter_{variant.math.kind}")
    stage = FilterStage(k, variant)
    _clear_scratch(stage)
    if variant.math.weights:
        _stage_axis_weights(stage)
    along_row = AlongRow(stage)
    with rows.each_box(k, variant.rank) as box:
        reader = RowReader(stage, box[-1])
        length = k.let("length", stage.skew + reader.count)
        fill = FillTerms(stage, box[-1]) if variant.adds_fill else None
        with _each_row(stage, box) as row:
            if variant.depth == "none":
                reader.read(row.batch, row.z, row.y, row.rows.newest)
            elif variant.depth == "ring":
                reader.read(row.batch, row.z, row.y, row.planes.newest + row.in_plane)
                row.planes.filter(row.in_plane, length, row.has_planes, row.rows.newest)
            else:
                _reread_planes(stage, reader, row, length)
            with k.when(row.has_planes):
                row.rows.filter(0, length, row.has_rows, along_row.line)
            with k.when(row.has_planes & row.has_rows):
                writer = RowWriter(stage, row.position, box[-1])
                along_row.build_levels(reader.count)
                row_fill = fill.of_row(*row.position[-2:]) if fill else None
                with stage.each_block(writer.width) as x:
                    totals = along_row.totals(x)
                    if fill and row_fill:
                        fill.add(totals, x, row_fill)
                    writer.write(x, totals)
    return _finish(stage)


def _reread_planes(
    stage: FilterStage, reader: RowReader, row: _StreamedRow, length: ir.Expr
) -> None:
    """The pass along z straight from the source, for a window whose ring would be too large."""
    k = stage.k
    window = stage.windows["z"]
    staged = k.let("staged", stage.region("line"))
    with k.loop("tap", window.size) as tap:
        reader.read(row.batch, window.source_index(row.position[-2] + tap), row.y, staged)
        weight = stage.weight("z", tap) if stage.math.weights else None
        first = ir.equal(tap, 0)
        so_far = k.let("so_far", ir.select(first, stage.region("neutral"), row.rows.newest))
        with stage.each_block(length) as x:
            totals = stage.totals(so_far + x)
            stage.add(totals, staged + x, weight)
            stage.store(row.rows.newest + x, totals)


@kernel_writer
def dense(variant: FilterVariant) -> ir.Kernel:
    k = ir.Builder("filter_dense")
    stage = FilterStage(k, variant)
    _clear_scratch(stage)
    _stage_dense_weights(stage)
    with rows.each_box(k, variant.rank) as box:
        reader = RowReader(stage, box[-1])
        with _each_row(stage, box) as row:
            in_planes = variant.depth == "ring"
            newest = row.planes.newest + row.in_plane if in_planes else row.rows.newest
            reader.read(row.batch, row.z, row.y, newest)
            with k.when(row.has_planes & row.has_rows):
                writer = RowWriter(stage, row.position, box[-1])
                with stage.each_block(writer.width) as x:
                    writer.write(x, _dense_totals(stage, row, x))
    return _finish(stage)


def _dense_totals(stage: FilterStage, row: _StreamedRow, x: ir.Expr) -> list[ir.Var]:
    k = stage.k
    totals = stage.totals()
    weight_at = k.mutable("weight_at", stage.region("x_weights"))
    width = stage.windows["x"].size
    with _each_window_row(stage, row) as staged:
        first = k.let("first", staged + stage.skew + x)
        with k.loop("tap", width) as tap:
            weight = k.let("weight", ir.load(stage.scratch, weight_at + tap))
            with k.when(ir.unequal(weight, 0)):
                stage.add(totals, first + tap * stage.channels, weight)
        k.assign(weight_at, weight_at + width)
    return totals


@contextmanager
def _each_window_row(stage: FilterStage, row: _StreamedRow) -> Iterator[ir.Expr]:
    """Where the staged rows of the window that ends at `row` lie, in row-major order."""
    k = stage.k
    ring = row.planes if stage.variant.depth == "ring" else row.rows
    slot = k.mutable("slot", ring.newest)
    with k.loop("slot_number", ring.size):
        k.assign(slot, ring.after(slot))
        if ring is row.rows:
            yield slot
        else:
            with k.loop("back", 1, 1 - row.rows.size) as back:
                yield slot + row.in_plane + back * stage.pitch


def _clear_scratch(stage: FilterStage) -> None:
    """This makes the neutral row. It also rids spare lanes of subnormals, which are slow."""
    k = stage.k
    with k.loop("x", k.argument("rows_each"), step=stage.lanes) as x:
        k.store(stage.scratch, stage.start + x, stage.math.neutral(stage.lanes))


def _stage_axis_weights(stage: FilterStage) -> None:
    """An axis that is not filtered gets the one weight 1."""
    k = stage.k
    for name, window in stage.windows.items():
        with k.loop("tap", window.size) as tap:
            at = k.argument(f"{name}_first") + tap * k.argument(f"{name}_step")
            is_filtered = ir.unequal(k.argument(f"{name}_is_filtered"), 0)
            weight = ir.select(is_filtered, stage.math.weight(k, at), 1)
            k.store(stage.scratch, stage.region(f"{name}_weights") + tap, weight)


def _stage_dense_weights(stage: FilterStage) -> None:
    k = stage.k
    sizes = [window.size for window in stage.windows.values()]
    first = sum(k.argument(f"{name}_first") for name in stage.windows)
    steps = [k.argument(f"{name}_step") for name in stage.windows]
    with k.loops("tap", sizes) as taps:
        weight = stage.math.weight(k, first + ir.dot(taps, steps))
        k.store(stage.scratch, stage.region("x_weights") + jobs.flatten(taps, sizes), weight)


def _finish(stage: FilterStage) -> ir.Kernel:
    kernel = jobs.finish(stage.k, min(stage.lanes, OPENCL_LANES), reserved_regs=8)
    if stage.lanes <= OPENCL_LANES:
        return kernel
    return replace(kernel, libraries=(*kernel.libraries, "cpu_wide.cl"))
