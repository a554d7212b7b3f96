"""Blocks of a result, and the slices of source and result that each tap of a kernel joins.

Padding and the gaps between strides are never stored: a tap is cut down to where it meets data.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._problems.window import Axis, source_indices

Block = tuple[slice, ...]

# 1 MB in float64: it stays in the cache, and is enough for BLAS to reach its speed.
BLOCK_ELEMENTS = 1 << 17


def blocks(shape: Sequence[int], elements_each: int) -> Iterator[Block]:
    """Cuts `shape` into blocks that need about BLOCK_ELEMENTS, at `elements_each` a position."""
    room = max(BLOCK_ELEMENTS // max(elements_each, 1), 1)
    cuts = []
    for extent in reversed(shape):
        step = max(min(extent, room), 1)
        cuts.append([slice(at, min(at + step, extent)) for at in range(0, extent, step)])
        room //= step
    return itertools.product(*reversed(cuts))


def shape_of(block: Block) -> tuple[int, ...]:
    return tuple(cut.stop - cut.start for cut in block)


class Tap(NamedTuple):
    """`src` indexes the whole source and `dst` a block of the result, both by (batch, *spatial)."""

    place: tuple[int, ...]
    src: tuple[Any, ...]  # slices, or under a padding mode the open grid of `numpy.ix_`
    dst: Block


def taps(
    axes: Sequence[Axis], block: Block, transposed: bool, padding_mode: str = "zeros"
) -> Iterator[Tap]:
    """The taps that reach a (batch, *spatial) block of the result, in the kernel's order."""
    if padding_mode != "zeros":
        yield from _extended_taps(axes, block, padding_mode)
        return
    per_axis = [list(_axis_taps(*pair, transposed)) for pair in zip(axes, block[1:], strict=True)]
    for combination in itertools.product(*per_axis):
        place, src, dst = zip(*combination, strict=True)
        yield Tap(place, (block[0], *src), (slice(None), *dst))


def windows(axes: Sequence[Axis], block: Block) -> Iterator[tuple[tuple[int, ...], Block, Block]]:
    """Each result's place in a forward block, with parts of its window and of the kernel."""
    for place in itertools.product(*map(range, shape_of(block))):
        image, *spatial = (cut.start + i for cut, i in zip(block, place, strict=True))
        real = [
            _reaching(axis, range(j, j + 1), range(axis.src + min(axis.after, 0)))
            for axis, j in zip(axes, spatial, strict=True)
        ]
        for part in blocks([len(run) for run in real], 16):
            runs = [run[cut] for run, cut in zip(real, part, strict=True)]
            elements = []
            for axis, j, run in zip(axes, spatial, runs, strict=True):
                first, last = (
                    j * axis.stride + tap * axis.dilation - axis.before for tap in (run[0], run[-1])
                )
                elements.append(slice(first, last + 1, axis.dilation))
            yield (
                place,
                (slice(image, image + 1), *elements),
                tuple(slice(r.start, r.stop) for r in runs),
            )


def _extended_taps(axes: Sequence[Axis], block: Block, padding_mode: str) -> Iterator[Tap]:
    """The taps over an array that includes its padding, traced back to the source."""
    padded = [
        axis._replace(src=axis.before + axis.src + axis.after, before=0, after=0) for axis in axes
    ]
    for tap in taps(padded, block, transposed=False):
        picks = (
            source_indices(
                np.arange(cut.start, cut.stop, cut.step) - axis.before, axis.src, padding_mode
            )
            for axis, cut in zip(axes, tap.src[1:], strict=True)
        )
        yield tap._replace(src=(tap.src[0], *np.ix_(*picks)))


def _axis_taps(axis: Axis, cut: slice, transposed: bool) -> Iterator[tuple[int, slice, slice]]:
    cropped = min(axis.after, 0)
    if transposed:
        windows, elements = range(axis.src), range(cut.start, min(cut.stop, axis.dst + cropped))
    else:
        windows, elements = range(cut.start, cut.stop), range(axis.src + cropped)
    for tap in _reaching(axis, windows, elements):
        offset = tap * axis.dilation - axis.before
        first = max(windows.start, _ceil_div(elements.start - offset, axis.stride))
        stop = min(windows.stop, _ceil_div(elements.stop - offset, axis.stride))
        if first < stop:
            start = first * axis.stride + offset - elements.start
            met = slice(start, start + (stop - first - 1) * axis.stride + 1, axis.stride)
            own = slice(first - windows.start, stop - windows.start)
            yield (tap, own, met) if transposed else (tap, met, own)


def _reaching(axis: Axis, windows: range, elements: range) -> range:
    """The range of taps that can meet a real element in any of the windows."""
    low = elements.start + axis.before - (windows.stop - 1) * axis.stride
    high = elements.stop + axis.before - windows.start * axis.stride
    return range(
        max(_ceil_div(low, axis.dilation), 0), min(_ceil_div(high, axis.dilation), axis.kernel)
    )


def _ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)
