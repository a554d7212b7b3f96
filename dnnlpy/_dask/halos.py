"""Cuts a Dask array into chunks that may overlap, such as chunks with their halos."""

import bisect
import itertools
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from .lazy import Chunks, Tasks, lazy_array

Ranges = list[tuple[int, int]]  # (start, stop) along one axis


def regions(array: Any, cuts: Sequence[Ranges]) -> Any:
    """An array whose chunks are these ranges of each axis, which may overlap or leave gaps.

    A range that passes an end of its axis wraps around. The work goes axis by axis. That takes
    about 3 tasks for each chunk and axis, while cutting all axes at once would take one for each
    of a volume's 26 neighbours.
    """
    for axis, ranges in enumerate(cuts):
        if ranges == list(itertools.pairwise(edges_of(array.chunks[axis]))):
            continue
        chunks = (*array.chunks[:axis], sizes_of(ranges), *array.chunks[axis + 1 :])
        write = partial(_halo_tasks, array.chunks, axis, ranges)
        array = lazy_array("halo", (axis, ranges), write, [array], chunks, array.dtype)
    return array


def edges_of(sizes: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes)]


def ranges_between(edges: Sequence[int]) -> Ranges:
    return [(start, stop) for start, stop in itertools.pairwise(edges) if start < stop]


def sizes_of(ranges: Ranges) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in ranges)


def _halo_tasks(chunks: Chunks, axis: int, ranges: Ranges, name: str, source: str) -> Tasks:
    """A neighbour's share is cut out by a task of its own, so that the neighbour can be freed."""
    edges = edges_of(chunks[axis])
    indices = [range(len(sizes)) for sizes in chunks]
    others = list(
        itertools.product(
            itertools.product(*indices[:axis]), itertools.product(*indices[axis + 1 :])
        )
    )
    share_name = f"share-{name}"
    tasks: Tasks = {}
    for position, (start, stop) in enumerate(ranges):
        shares = _shares(edges, start, stop)
        lengths = [share.stop - share.start for _, share in shares]
        largest = lengths.index(max(lengths))
        cuts = [(chunk, (slice(None),) * axis + (share,)) for chunk, share in shares]
        for before, after in others:
            index = (*before, position, *after)
            pieces: list[Any] = []
            for i, (chunk, cut) in enumerate(cuts):
                block = (source, *before, chunk, *after)
                if i == largest:
                    pieces.append((operator.getitem, block, cut))
                else:
                    pieces.append((share_name, *index, i))
                    tasks[pieces[-1]] = (_copy_of, block, cut)
            tasks[name, *index] = (np.concatenate, pieces, axis)
    return tasks


def _shares(edges: list[int], start: int, stop: int) -> list[tuple[int, slice]]:
    """The chunks and slices that make up a range. An empty one is an empty slice of chunk 0."""
    shares = []
    while start < stop:
        place = start % edges[-1]
        chunk = bisect.bisect_right(edges, place) - 1
        first = place - edges[chunk]
        length = min(stop - start, edges[chunk + 1] - place)
        shares.append((chunk, slice(first, first + length)))
        start += length
    return shares or [(0, slice(0, 0))]


def _copy_of(block: Any, cut: tuple[slice, ...]) -> Any:
    return block[cut].copy()  # a view would keep the whole chunk in memory
