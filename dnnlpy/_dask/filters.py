"""Image filters on a Dask array: each chunk of the result is one ordinary call."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import dask.base
import numpy as np

from .._primitives import dispatch
from .._primitives.options import Named
from .._problems.filter import Filter, FilterAxis
from .._runtime import threads
from .halos import Ranges, edges_of, ranges_between, regions, sizes_of
from .lazy import Tasks, da, device_name, lazy_array, sized_array


def call(operation: Filter, named: Named, out: Any, device: Any, example: Any) -> Any:
    """As `dispatch.call`, but with a lazy result."""
    if not dask.base.is_dask_collection(example):  # such as xarray's wrapper around a NumPy array
        return dispatch.call(operation, named, out, device, example)
    if out is not None:
        raise ValueError(
            "the result for a Dask array is lazy, so output can only be a type; to write into an "
            "array, use dask.array.store"
        )
    src = sized_array("input", named["src"])
    dtype = operation.result.dtype
    if not src.size:
        return da.empty(src.shape, dtype=dtype, chunks=-1)
    results = [ranges_between(edges_of(sizes)) for sizes in src.chunks]
    sources = list(results)
    parts = []
    for each in operation.axes:
        sources[each.axis] = _with_halos(each, results[each.axis])
        pairs = zip(results[each.axis], sources[each.axis], strict=True)
        whole = each._replace(whole_extent=src.shape[each.axis])
        parts.append([_part(operation, whole, *pair) for pair in pairs])
    weights = np.array(named["weights"]) if "weights" in named else None
    chunks = tuple(map(sizes_of, results))
    options = (operation, weights, device_name(device))
    write = functools.partial(_write_tasks, *options, parts, tuple(map(len, chunks)))
    token = (repr(operation), *options[1:])
    return lazy_array("filter", token, write, [regions(src, sources)], chunks, dtype)


def _with_halos(each: FilterAxis, chunks: Ranges) -> Ranges:
    """The source range that each chunk reads. At the array's edge, the call adds the border.

    A reflection reads inwards as far as the window reaches out, so a chunk that meets a true edge
    has that much on both sides. The border of "wrap" is a halo from the axis's other end.
    """
    extent = chunks[-1][1]
    after = each.size - 1 - each.before
    if each.mode == "wrap" and len(chunks) > 1:
        return [(start - each.before, stop + after) for start, stop in chunks]
    reach = max(each.before, after)
    return [(max(start - reach, 0), min(stop + reach, extent)) for start, stop in chunks]


def _part(
    operation: Filter, each: FilterAxis, result: tuple[int, int], source: tuple[int, int]
) -> FilterAxis:
    """The axis of one chunk. Only a mean's rounding depends on where the chunk lies."""
    phase = result[0] % each.size if operation.kind == "mean" else 0
    return each._replace(trim=(result[0] - source[0], source[1] - result[1]), phase=phase)


def _write_tasks(
    operation: Filter,
    weights: Any,
    device: str | None,
    parts: Sequence[Sequence[FilterAxis]],
    counts: tuple[int, ...],
    name: str,
    source: str,
) -> Tasks:
    @functools.cache  # most chunks have the same halos
    def function_for(*axes: FilterAxis) -> Any:
        return functools.partial(_run, dataclasses.replace(operation, axes=axes), weights, device)

    tasks: Tasks = {}
    for index in itertools.product(*map(range, counts)):
        own = (along[index[each.axis]] for each, along in zip(operation.axes, parts, strict=True))
        tasks[name, *index] = (function_for(*own), (source, *index))
    return tasks


def _run(operation: Filter, weights: Any, device: str | None, block: Any) -> Any:
    named = {"src": block} if weights is None else {"src": block, "weights": weights}
    with threads.in_dask_task():
        return np.asarray(dispatch.call(operation, named, None, device, None))
