"""Packs weights into the panels that the microkernel streams through.

The layout is [group][panel][segment][word][column], with zeros past the last column. A segment is
one tap's channels, or for integers in `merged` form a whole row of taps, padded to whole words.
Weights in bfloat16 parts have one such array for each part.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from ...._problems.tensor import Tensor
from ....ir import _dsl as ir
from ..._plan import Launch, Plan, Tensors, ceil_div, numbered, stride_values
from ..._recipe import kernel_writer
from ..._target import Target
from . import jobs, parts
from .microkernel import Tile
from .source import Source, lanes_below
from .transpose import transposed

PACKED = "packed"
_WORDS_PER_JOB = 256


class Packing(NamedTuple):
    launch: Launch
    panel_words: int  # for each column
    size: int
    panels: int  # of all groups
    part_size: int  # in words

    def before(self, plan: Plan) -> Plan:
        return dataclasses.replace(plan, prepare=(self.launch,), packed={PACKED: self.size})


def word(tile: Tile, element: Callable[[int], ir.Expr]) -> ir.Expr:
    """A vector of words. `element(i)` gives the i-th weight of each, in the type of the sums."""
    if tile.depth == 1:
        return element(0)
    if tile.takes_float_pairs:
        return pair(element(0), element(1))
    radix = 256**tile.instruction.weights.size
    last = tile.depth - 1
    low = [(element(i) & (radix - 1)) * radix**i for i in range(last)]
    word: ir.Expr = functools.reduce(operator.or_, low, element(last) * radix**last)
    return word


def store_word(
    k: ir.Builder, tile: Tile, buffer: ir.Buffer, at: ir.Expr, element: Callable[[int], ir.Expr]
) -> None:
    """Stores a `word`. Its parts, if it has any, lie the argument "packed_part_size" apart."""
    if not tile.in_parts:
        k.store(buffer, at, word(tile, element))
        return
    for i, both in enumerate(zip(*(parts.split(k, element(i)) for i in range(2)), strict=True)):
        k.store(buffer, at + i * k.argument("packed_part_size"), pair(*both))


def pair(first: ir.Expr, second: ir.Expr) -> ir.Expr:
    """Words of two bfloat16, from float32 vectors whose values that type holds exactly."""
    bits = ir.Type(ir.Scalar.U32, first.type.lanes)
    return ir.bitcast(ir.bitcast(first, bits) // 2**16 | ir.bitcast(second, bits), first.type)


def load_words(
    tile: Tile, buffer: ir.Buffer, at: ir.Expr, mask: Callable[[int], ir.Expr]
) -> ir.Expr:
    """A vector of words from dense floats. `mask(i)` masks the vector at `at + i`."""
    parts = [
        ir.load(buffer, at + i, tile.lanes, mask=mask(i))
        for i in range(0, tile.depth * tile.lanes, tile.lanes)
    ]
    if tile.depth == 1:
        return ir.cast(parts[0], tile.scalar)
    words = ir.Type(tile.scalar, tile.lanes // tile.depth)
    return ir.vector(*(ir.bitcast(part, words) for part in parts))


def as_3d(weights: Tensor) -> Tensor:
    """Weights of any rank with three kernel axes, so that one kernel packs them all."""
    return weights.insert_axes(*range(3, 3 + 6 - len(weights.shape)))


def pack(
    tensors: Tensors,
    tile: Tile,
    merged: bool,
    zero_points_per_group: int,
    target: Target,
    least_words: int = 0,
) -> Packing:
    """Packs "weights", whose axes are (groups, out_channels, in_channels, *kernel).

    Zeros fill each segment up to `least_words`.
    """
    tile = tile.packed
    weights = as_3d(tensors["weights"])
    tensors = {**tensors, "weights": weights}
    groups, columns, channels, *kernel = weights.shape
    run_taps = kernel[2] if merged and tile.scalar.is_integer else 1
    segments = math.prod(kernel) // run_taps
    words = max(ceil_div(run_taps * channels, tile.depth), least_words)
    source = Source.of("weights", tensors, 1)
    ragged = columns % tile.width != 0
    values = stride_values(tensors) | numbered("segments", (*kernel[:2], kernel[2] // run_taps))
    values |= {"columns": columns, "channels": channels, "run": run_taps * channels}
    values |= {"words": words, "zero_points_per_group": zero_points_per_group}
    fast_taps = _taps_within_channel(weights)
    whole_words = tile.scalar.is_float and channels == words * tile.depth
    if fast_taps and whole_words and segments * words >= tile.lanes and not source.zero_point:
        writer = _by_squares
        total = segments * channels
        # The halves of a pair are stored one after the other, so both must be in one job.
        part = total if tile.takes_float_pairs else _WORDS_PER_JOB
        values |= {"taps": fast_taps, "length": total}
    else:
        writer = _by_words
        total = words
        part = max(_WORDS_PER_JOB // segments, 1)
    counts = groups, tile.panels(columns), max(ceil_div(total, part), 1)
    part_size = groups * counts[1] * segments * words * tile.width
    values |= numbered("count", counts) | {"part": part, "packed_part_size": part_size}
    run = jobs.launch(
        writer(tile._replace(rows=0), source, ragged), values, math.prod(counts), target
    )
    size = tile.stored_parts * part_size * tile.scalar.size
    return Packing(run, segments * words, size, groups * counts[1], part_size)


def pack_matrices(
    tensors: Tensors, tile: Tile, target: Target, least_words: int = 0
) -> tuple[Packing | None, dict[str, int]]:
    """Packs each distinct matrix of B once, and gives each batch axis's stride among the packed.

    Matrices that are not evenly spaced in memory are left for each launch to pack.
    """
    weights = tensors["weights"]
    *batch, k, n = weights.shape
    *batch_strides, row_stride, column_stride = weights.strides
    count = 1
    spacing = 0
    steps = [0 for _ in batch]
    for axis in reversed(range(len(batch))):
        if batch_strides[axis] == 0:
            continue
        spacing = spacing or batch_strides[axis]
        if batch_strides[axis] != count * spacing:
            return None, {}
        steps[axis] = count
        count *= batch[axis]
    matrices = Tensor((count, n, k), (spacing, column_stride, row_stride), weights.dtype)
    packing = pack({**tensors, "weights": matrices}, tile, False, 0, target, least_words)
    size = tile.packed.panels(n) * packing.panel_words * tile.packed.width
    return packing, numbered("packed_stride", (step * size for step in steps))


def _taps_within_channel(weights: Tensor) -> int:
    """If each column is one run of memory: how many taps of a channel are adjacent. Else 0."""
    shape = weights.shape[2:]
    strides = weights.strides[2:]
    for order, taps in (((0, 1, 2, 3), math.prod(shape[1:])), ((1, 2, 3, 0), 1)):
        steps = (math.prod(shape[j] for j in order[i + 1 :]) for i in range(4))
        if all(
            shape[axis] == 1 or strides[axis] == step
            for axis, step in zip(order, steps, strict=True)
        ):
            return taps
    return 0


@kernel_writer
def _by_squares(tile: Tile, weights: Source, ragged: bool) -> ir.Kernel:
    """Reads vectors along the columns' runs, and transposes them."""
    k = ir.Builder("pack_weights")
    packed = k.buffer(PACKED, tile.scalar)
    buffer, strides = weights.access.bind(k)
    counts = k.arguments("count", 3)
    part = k.argument("part")
    length = k.argument("length")
    taps = k.argument("taps", low=1)
    channels = k.argument("channels")
    with jobs.each_job(k, jobs.worker(k)) as job:
        group, panel, block = jobs.unflatten(k, job, counts)
        end = k.let("end", ir.minimum((block + 1) * part, length))
        with k.loop("lane", tile.width, step=tile.lanes) as lane:
            column = k.let("column", panel * tile.width + lane)
            number = group * counts[1] + panel
            to = k.let("to", number * (length // tile.depth) * tile.width + lane)
            with k.loop("square", end, start=block * part, step=tile.lanes) as square:
                first = k.let("first", ir.minimum(square, length - tile.lanes))
                lines = []
                for i in range(tile.lanes):
                    at = group * strides[0] + (column + i) * strides[1] + first
                    real = column + i < k.argument("columns") if ragged else ir.TRUE
                    lines.append(ir.cast(ir.load(buffer, at, tile.lanes, mask=real), tile.scalar))
                channel, tap = jobs.unflatten(k, first, (0, taps))
                for value in transposed(k, lines):
                    at = k.let("at", to + (tap * channels + channel) // tile.depth * tile.width)
                    for i, each in enumerate(parts.split(k, value) if tile.in_parts else [value]):
                        own = at + i * k.argument("packed_part_size") if i else at
                        if tile.takes_float_pairs:
                            each = _into_pair(ir.load(packed, own, tile.lanes), each, channel)
                        k.store(packed, own, each)
                    wraps = k.let("wraps", tap + 1 >= taps)
                    channel = k.let("channel", ir.select(wraps, channel + 1, channel))
                    tap = k.let("tap", ir.select(wraps, 0, tap + 1))
    return jobs.finish(k, tile.lanes)


def _into_pair(words: ir.Expr, value: ir.Expr, channel: ir.Expr) -> ir.Expr:
    """An even channel begins the words, and the odd one that comes later completes them."""
    bits = ir.Type(ir.Scalar.U32, value.type.lanes)
    completed = ir.bitcast(ir.bitcast(words, bits) | ir.bitcast(value, bits), value.type)
    return ir.select(ir.equal(channel % 2, 0), pair(value, ir.Const(0, value.type)), completed)


@kernel_writer
def _by_words(tile: Tile, weights: Source, ragged: bool) -> ir.Kernel:
    k = ir.Builder("pack_weights")
    packed = k.buffer(PACKED, tile.scalar)
    strides = weights.strides(k)
    counts = k.arguments("count", 3)
    segments = k.arguments("segments", 3)
    words, part, channels = (k.argument(name) for name in ("words", "part", "channels"))
    # Strided columns are read one vector at a time, so that their lines fit the cache's ways.
    span = tile.width if weights.is_dense else tile.lanes
    with jobs.each_job(k, jobs.worker(k)) as job, k.loop("left", tile.width, step=span) as left:
        group, panel, block = jobs.unflatten(k, job, counts)
        first_segment = (group * counts[1] + panel) * segments[0] * segments[1] * segments[2]
        with (
            k.loop("word", ir.minimum((block + 1) * part, words), start=block * part) as w,
            k.loops("tap", segments) as tap,
            k.loop("lane", span, step=tile.lanes) as lane,
        ):
            column = k.let("column", panel * tile.width + left + lane)
            mask = lanes_below(column, tile.lanes, k.argument("columns"), ragged)
            zero_point = group * k.argument("zero_points_per_group") + column

            def element(i: int) -> ir.Expr:
                tap_in_run = ir.index(0)
                channel = w
                inside = ir.TRUE
                if tile.depth > 1:
                    tap_in_run, channel = jobs.unflatten(k, w * tile.depth + i, (0, channels))
                    inside = w * tile.depth + i < k.argument("run")
                at = ir.dot((group, column, channel, tap[0], tap[1], tap[2] + tap_in_run), strides)
                return weights.read(k, at, tile.type, zero_point, mask, inside)

            segment = first_segment + (tap[0] * segments[1] + tap[1]) * segments[2] + tap[2]
            store_word(k, tile, packed, (segment * words + w) * tile.width + left + lane, element)
    return jobs.finish(k, tile.lanes)
