"""Says which convolutions should share a kernel, and cuts their work into jobs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.problem import Conv
from ...._problems.types import BF16, F32
from ..._arch import Arch
from ..._plan import ceil_div, round_up
from ..._target import Target
from ..matrix import steps
from ..shared import cuts, jobs
from ..shared.microkernel import Tile
from . import depthwise
from .chain_kernel import MAX_STRIP_PIXELS
from .depthwise_tiles import TileShape
from .matrix_costs import faster_tile_in_parts
from .matrix_layout import Runs

_MAX_COLUMNS = 128  # of a strip
_MAX_STEM_CHANNELS = 16  # a first layer with more, unless it is 1x1, may be faster by Winograd
_EPILOGUE_WORDS = 6  # an epilogue costs about as much as so many more products
_LAUNCH_CYCLES = 3000
_STORE_CYCLES = 2  # for each vector that one launch leaves for the next
_FAR_STORE_CYCLES = 5  # the same, where they do not fit the core's own cache


class ChainCut(NamedTuple):
    band: tuple[int, ...]  # the box of the depthwise layer's results in one job
    strip: tuple[int, ...]  # the box of its source, with the padding
    chunk: int  # panels of the first layer in one job


def chain_length(layers: Sequence[Conv], target: Target) -> int:
    """How many of these consecutive layers, from the first on, run fastest as one `ConvChain`.

    That is 2 or 3, or 0 if they should run apart. The answer changes no bit of the result.
    """
    lengths = [n for n in (2, 3) if n <= len(layers) and applies(layers[:n])]
    if target.arch is not Arch.cpu or not lengths:
        return 0
    layers = sizes.typical(list(layers))

    def time(length: int) -> float:
        together = best_cut(layers[:length], target).time(target.compute_units) if length else 0
        apart = sum(_time_alone(layer, target) for layer in layers[length : lengths[-1]])
        return together + apart + (_handing_on(layers[length - 1], target) if length else 0)

    return min([0, *lengths], key=time)


def applies(layers: Sequence[Conv]) -> bool:
    """Whether one kernel can run these layers."""
    if len(layers) not in (2, 3):
        return False
    first, middle, *rest = layers
    return (
        all(len(layer.axes) == 2 and not layer.transposed for layer in layers)
        and all(layer.padding_mode == "zeros" for layer in layers)
        and all(layer.sum_type == F32 and layer.algorithm != "winograd" for layer in layers)
        and all(layer.epilogue.dst_type in (F32, BF16) for layer in layers[:-1])
        and not any(layer.reads_result for layer in layers[:-1])
        and all(layer.batch * layer.in_channels * layer.out_channels > 0 for layer in layers)
        and first.groups == 1
        and (_is_pointwise(first) or first.in_channels <= _MAX_STEM_CHANNELS)
        and all(axis.span <= 7 for axis in (*first.axes, *middle.axes))
        and all(axis.src > 0 and axis.stride <= 7 for axis in (*first.axes, *middle.axes))
        and middle.depthwise
        and all(map(_is_pointwise, rest))
    )


def _is_pointwise(layer: Conv) -> bool:
    plain = all(a.kernel == a.stride == 1 and a.before == a.after == 0 for a in layer.axes)
    return plain and layer.groups == 1


def tile_of(layer: Conv, target: Target) -> Tile:
    """Three vectors wide where that wastes nothing, as in most mobile networks.

    Beside the other stages, the compiler spills the sums of a tile that fills the registers.
    """
    tile = Tile.fitting(layer.out_channels, F32, target)
    if "amx" in target.features or faster_tile_in_parts(layer, target):
        # A strip is as wide as a panel, and one of AMX is two vectors wide.
        return tile._replace(rows=8, vectors=2)
    if target.vector_bytes >= 64 and (tile.vectors == 3 or layer.out_channels % 48 == 0):
        return tile._replace(rows=6, vectors=3)
    return tile._replace(rows=5) if tile.vectors == 4 else tile


def depthwise_tile(layers: Sequence[Conv], target: Target, band: Sequence[int]) -> Tile:
    """The widest that divides a panel of the first layer, and leaves room for enough rows."""
    panel = tile_of(layers[0], target)
    shape = TileShape.of(layers[1])
    widths = (n for n in reversed(cuts.slicings(panel)) if shape.has_room(n, target))
    vectors = next(widths, 1)
    return panel._replace(rows=shape.best_rows(vectors, band[shape.axis], target), vectors=vectors)


def best_cut(layers: Sequence[Conv], target: Target) -> cuts.JobCut[ChainCut]:
    """Where sizes are free, a job has about as many results as the best at typical sizes."""
    usual = sizes.typical(list(layers))
    heights = range(_most_rows(usual, target), 0, -1)
    down = usual[1].axes[0]
    choices = cuts.distinct(jobs.even_part(down.dst, rows) for rows in heights)
    best = min(
        (_cut(usual, target, rows) for rows in choices),
        key=lambda cut: cut.time(target.compute_units),
    )
    if not sizes.scope_of(tuple(layers)):
        return best
    wanted = math.prod(best.choice.band) // _columns(layers[1])
    most = sizes.minimum(wanted, _most_rows(layers, target))
    bands = ceil_div(layers[1].axes[0].dst, sizes.maximum(most, 1))
    if best.jobs % target.compute_units == 0:  # so that no core is left with a last band
        bands = round_up(bands, math.gcd(best.sharing, target.compute_units))
    band, count = _band(layers, target, ceil_div(layers[1].axes[0].dst, bands))
    return best._replace(choice=band, jobs=count)


def _chunk(layers: Sequence[Conv], target: Target) -> int:
    """A third layer needs all panels, and a first one with taps stages its source for all."""
    first = layers[0]
    return _panels(first, target) if len(layers) > 2 or not _is_pointwise(first) else 1


def _columns(middle: Conv) -> int:
    """Of a band."""
    across = middle.axes[1]
    return jobs.even_part(across.dst, (_MAX_COLUMNS - across.span) // across.stride + 1)


def _most_rows(layers: Sequence[Conv], target: Target) -> int:
    """Of a band whose strips stay in the cache."""
    down, across = layers[1].axes
    pixel_bytes = _chunk(layers, target) * tile_of(layers[0], target).width * F32.itemsize
    pixels = min(target.cache_bytes // 2 // pixel_bytes, MAX_STRIP_PIXELS)
    strip_columns = (_columns(layers[1]) - 1) * across.stride + across.span
    return sizes.maximum((pixels // strip_columns - down.span) // down.stride, 0) + 1


def _band(layers: Sequence[Conv], target: Target, rows: int) -> tuple[ChainCut, int]:
    """The cut into bands of so many rows, and the number of its jobs."""
    first, middle, *_ = layers
    down, across = middle.axes
    columns, chunk = _columns(middle), _chunk(layers, target)
    strip = (1, (rows - 1) * down.stride + down.span, (columns - 1) * across.stride + across.span)
    boxes = first.batch * ceil_div(across.dst, columns) * ceil_div(down.dst, rows)
    count = boxes * ceil_div(_panels(first, target), chunk)
    return ChainCut((1, rows, columns), strip, chunk), count


def _cut(layers: Sequence[Conv], target: Target, rows: int) -> cuts.JobCut[ChainCut]:
    first, middle, *rest = layers
    down, across = middle.axes
    band, count = _band(layers, target, rows)
    results = math.prod(band.band)
    bands = ceil_div(down.dst, rows)
    real_columns = min(band.strip[-1], across.src)
    shared = max(down.span - down.stride, 0) * real_columns if bands > 1 else 0
    filtering = _depthwise(middle, depthwise_tile(layers, target, band.band), band.band)
    panel_cycles = (
        _product(first, target, rows * down.stride * real_columns)
        + (filtering + shared) * tile_of(first, target).vectors
    )
    rereading = 0.0  # each chunk reads the whole source, which may not stay in the core's cache
    if band.chunk < _panels(first, target) and not _stays(_source_bytes(first), target):
        read = rows * down.stride * real_columns * first.in_channels * F32.itemsize
        rereading = _STORE_CYCLES * read / target.vector_bytes
    projection = sum(_panels(each, target) * _product(each, target, results) for each in rest)
    return cuts.JobCut(
        band,
        jobs=count,
        cycles=band.chunk * panel_cycles + projection + rereading,
        setup=band.chunk * _product(first, target, shared) / 2 if shared else 0,
        sharing=bands,
    )


def _panels(layer: Conv, target: Target) -> int:
    return tile_of(layer, target).panels(layer.out_channels)


def _product(layer: Conv, target: Target, pixels: int) -> float:
    """The cycles that a direct layer takes for one panel."""
    if layer.epilogue.dst_type == BF16:  # then so are its operands, as a rule
        tile = tile_of(layer, target).taking(BF16, target).on_matrix_unit(target)
        if tile.matrix and (runs := Runs.of(layer, tile)):
            return steps.panel_cycles(pixels, runs.all_steps)
    words = layer.in_channels * math.prod(axis.kernel for axis in layer.axes) + _EPILOGUE_WORDS
    return cuts.product_cycles(tile_of(layer, target), pixels, words)


def _depthwise(layer: Conv, tile: Tile, box: Sequence[int]) -> float:
    """The cycles that a depthwise layer takes for one vector of channels."""
    shape = TileShape.of(layer)
    length = box[shape.axis]
    return math.prod(box) / max(length, 1) * shape.cycles(tile.rows, tile.vectors, length)


def _time_alone(layer: Conv, target: Target) -> float:
    pixels = layer.batch * math.prod(axis.dst for axis in layer.axes)
    if layer.depthwise:
        tile = depthwise.tile_of(layer, target, depthwise.usual_schedule(layer, target))
        box = (layer.batch, *(axis.dst for axis in layer.axes))
        cycles = _depthwise(layer, tile, box) * layer.groups / tile.lanes
    else:
        cycles = _panels(layer, target) * _product(layer, target, pixels)
    return cycles / target.compute_units + _handing_on(layer, target)


def _handing_on(layer: Conv, target: Target) -> float:
    """The time to end a launch, and to pass this layer's whole result to the next."""
    pixels = layer.batch * math.prod(axis.dst for axis in layer.axes)
    vectors = pixels * layer.groups * layer.out_channels * F32.itemsize / target.vector_bytes
    cycles = _STORE_CYCLES if _stays(vectors * target.vector_bytes, target) else _FAR_STORE_CYCLES
    return _LAUNCH_CYCLES + cycles * vectors / target.compute_units


def _source_bytes(layer: Conv) -> int:
    """Of one image."""
    return math.prod(axis.src for axis in layer.axes) * layer.in_channels * F32.itemsize


def _stays(size: float, target: Target) -> bool:
    """Whether an array of so many bytes fits the cores' own caches."""
    return size <= target.compute_units * target.cache_bytes // 2
