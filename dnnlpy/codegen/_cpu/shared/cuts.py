"""Chooses how to cut a layer into jobs for the threads that there are.

No cut changes the order of a sum or the packing of the weights, so none changes a bit. Where sizes
are free, the cuts are compared at typical sizes, and so all cycles are plain numbers.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from .... import _sizes as sizes
from ..._plan import Launch, Values, ceil_div
from ..._recipe import KernelRecipe
from ..._target import Target
from . import jobs
from .microkernel import Tile

_T = TypeVar("_T")
_H = TypeVar("_H", bound=Hashable)

_AMPLE_JOBS = 8  # for each thread; with so many, the last round wastes little
_MIN_THREAD_CYCLES = 2**13  # less work does not repay bringing in another thread
_MIN_GAIN = 1.1  # the model is rough, so a smaller gain is no reason to leave the schedule
_LATENESS = 0.3  # the part of a job by which a slow or late core ends after the others
_MAX_THREADS_UNSLICED = 4  # so few threads find enough jobs without the build of another kernel
_STREAMING_ROWS = 10  # loading a step of weights from the shared cache takes as long as these
_SLICE_ROWS = 8


class JobCut(NamedTuple, Generic[_T]):
    choice: _T  # what the generator needs to carry it out
    jobs: int
    cycles: float  # of one job
    setup: float = 0  # the cycles to read a box, which a worker spends once for all its jobs on it
    sharing: int = 1  # how many jobs in a row have the same box
    sliced: bool = False

    def time(self, threads: int) -> float:
        rounds = ceil_div(sizes.typical(self.jobs), threads)
        return rounds * self.cycles + ceil_div(rounds, sizes.typical(self.sharing)) * self.setup

    def launch(self, recipe: KernelRecipe, values: Values, target: Target) -> Launch:
        """On no more threads than the work repays."""
        per_job = self.time(threads=1) / max(sizes.typical(self.jobs), 1)
        worthwhile = math.floor(self.jobs * (per_job / _MIN_THREAD_CYCLES))
        threads = sizes.minimum(target.compute_units, sizes.maximum(worthwhile, 1))
        return jobs.launch(
            recipe, values, self.jobs, dataclasses.replace(target, compute_units=threads)
        )


def quickest(cuts: Iterable[JobCut[_T]], target: Target) -> JobCut[_T]:
    """The first cut, unless another ends clearly sooner. Sliced cuts must come last."""
    threads = target.compute_units
    others = iter(cuts)
    first = best = next(others)
    if threads == 1 or sizes.typical(first.jobs) >= _AMPLE_JOBS * threads:
        return first

    def end(cut: JobCut[_T]) -> float:
        return cut.time(threads) + _LATENESS * cut.cycles

    for cut in others:
        if cut.sliced and threads <= _MAX_THREADS_UNSLICED:
            break
        if cut.cycles >= _MIN_THREAD_CYCLES and end(cut) < end(best):
            best = cut
    return best if end(best) * _MIN_GAIN < end(first) else first


def smaller(size: int, least: int = 1, eighths: int = 6) -> Iterator[int]:
    """`size`, and then ever smaller sizes down to `least`, each so many eighths of the last."""
    yield size
    while size > least:
        size = max(size * eighths // 8, least)
        yield size


def distinct(items: Iterable[_H]) -> Iterator[_H]:
    seen = set()
    for item in items:
        if (key := sizes.typical(item)) not in seen:
            seen.add(key)
            yield item


def slicings(tile: Tile) -> list[int]:
    """The numbers of slices into which a panel of this tile's width divides."""
    return [n for n in range(1, tile.vectors + 1) if tile.vectors % n == 0]


def sliced(tile: Tile, slices: int) -> Tile:
    """A tile for one slice of the panel. It is taller, where the registers allow."""
    if slices == 1:
        return tile
    return tile._replace(rows=min(_SLICE_ROWS, tile.rows * slices), vectors=tile.vectors // slices)


def product_cycles(tile: Tile, rows: int, words: int) -> float:
    """The time that so many rows take with one panel, at two multiply-adds a cycle."""
    computed = max(rows, ceil_div(rows, tile.rows) * (tile.rows - 1))
    loads = {1: 1.3, 2: 1.05}.get(tile.vectors, 1)  # a narrow tile waits for its loads
    return math.hypot(computed * loads, _STREAMING_ROWS) * words * tile.vectors / 2
