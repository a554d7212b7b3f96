"""Packs weights into the panels that the microkernel streams through.

The layout is [group][panel][segment][word][column], with zeros past the last column. A segment is
one tap's channels, or for integers in `merged` form a whole row of taps, padded to whole words.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from ..._problems.tensor import Tensor
from ...ir import _dsl as ir
from .._plan import Launch, Plan, Tensors, ceil_div, numbered, stride_values
from .._target import Target
from . import jobs
from .microkernel import Tile
from .source import Source, lanes_below

PACKED = "packed"
_WORDS_PER_JOB = 256


class Packing(NamedTuple):
    launch: Launch
    panel_words: int  # for each column
    size: int

    def before(self, plan: Plan) -> Plan:
        return dataclasses.replace(plan, prepare=(self.launch,), packed={PACKED: self.size})


def word(tile: Tile, element: Callable[[int], ir.Expr]) -> ir.Expr:
    """A vector of words, from the elements that go into each."""
    size, last = 2 ** (32 // tile.depth), tile.depth - 1
    low = [(element(i) & (size - 1)) * size**i for i in range(last)]
    return functools.reduce(operator.or_, low, element(last) * size**last) if low else element(0)


def as_3d(weights: Tensor) -> Tensor:
    """Weights of any rank with three kernel axes, so that one kernel packs them all."""
    return weights.insert_axes(*range(3, 3 + 6 - len(weights.shape)))


def pack(
    tensors: Tensors, tile: Tile, merged: bool, zero_points_per_group: int, target: Target
) -> Packing:
    """Of "weights", (groups, out_channels, in_channels, *kernel)."""
    weights = as_3d(tensors["weights"])
    tensors = {**tensors, "weights": weights}
    groups, columns, channels, *kernel = weights.shape
    run_taps = kernel[2] if merged and tile.depth > 1 else 1
    segments, words = math.prod(kernel) // run_taps, ceil_div(run_taps * channels, tile.depth)
    part = max(_WORDS_PER_JOB // segments, 1)
    counts = groups, tile.panels(columns), max(ceil_div(words, part), 1)
    values = stride_values(tensors) | numbered("count", counts)
    values |= numbered("segments", (*kernel[:2], kernel[2] // run_taps))
    values |= {"columns": columns, "channels": channels, "run": run_taps * channels}
    values |= {"words": words, "part": part, "zero_points_per_group": zero_points_per_group}
    ragged = columns % tile.width != 0
    variant = _kernel(tile._replace(rows=0), Source.of("weights", tensors, 1), ragged)
    size = groups * counts[1] * segments * words * tile.width * tile.scalar.size
    return Packing(jobs.launch(variant, values, math.prod(counts), target), segments * words, size)


@functools.lru_cache(maxsize=64)
def _kernel(tile: Tile, weights: Source, ragged: bool) -> ir.Kernel:
    k = ir.Builder("pack_weights")
    packed, strides = k.buffer(PACKED, tile.scalar), weights.strides(k)
    counts, segments = k.arguments("count", 3), k.arguments("segments", 3)
    words, part, channels = (k.argument(name) for name in ("words", "part", "channels"))
    with jobs.each_job(k, jobs.worker(k)) as job:
        group, panel, block = jobs.unflatten(k, job, counts)
        first_segment = (group * counts[1] + panel) * segments[0] * segments[1] * segments[2]
        # One vector at a time reads few enough streams for the first-level cache's ways.
        with k.loop("lane", tile.width, step=tile.lanes) as lane:
            column = k.let("column", panel * tile.width + lane)
            mask = lanes_below(column, tile.lanes, k.argument("columns"), ragged)
            zero_point = group * k.argument("zero_points_per_group") + column
            with k.loop("word", ir.minimum((block + 1) * part, words), start=block * part) as w:
                with k.loops("tap", segments) as tap:

                    def element(i: int) -> ir.Expr:
                        tap_in_run, channel, inside = ir.index(0), w, ir.TRUE
                        if tile.depth > 1:
                            tap_in_run, channel = jobs.unflatten(
                                k, w * tile.depth + i, (0, channels)
                            )
                            inside = w * tile.depth + i < k.argument("run")
                        place = (group, column, channel, tap[0], tap[1], tap[2] + tap_in_run)
                        at = ir.dot(place, strides)
                        return weights.read(k, at, tile.type, zero_point, mask, inside)

                    segment = first_segment + (tap[0] * segments[1] + tap[1]) * segments[2] + tap[2]
                    k.store(packed, (segment * words + w) * tile.width + lane, word(tile, element))
    return jobs.finish(k, tile.lanes)
