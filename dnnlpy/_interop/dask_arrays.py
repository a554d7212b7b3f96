"""Convolution and pooling of a Dask array: each chunk of the result is one ordinary call."""

import bisect
import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import dask
import dask.array
import dask.base
import dask.highlevelgraph
import numpy as np
from numpy.typing import NDArray

from .._primitives import arrays, dispatch
from .._primitives.binding import Binding
from .._primitives.options import Named
from .._primitives.runner import ReferenceRunner
from .._problems.epilogue import PREVIOUS
from .._problems.problem import Conv, Description, Pool
from .._problems.tensor import Spec, dense
from .._problems.window import Axis
from .._runtime import discovery

# Dask is only partly annotated.
_da: Any = dask.array
_Graph: Any = dask.highlevelgraph.HighLevelGraph
_tokenize: Any = dask.base.tokenize

Ranges = list[tuple[int, int]]


class _Part(NamedTuple):
    """Some of an axis' windows: the source elements that they read, and an axis over just those."""

    start: int
    axis: Axis


class _Windows(NamedTuple):
    """Takes the place of a `Window`. Options cannot say that only some axes overhang their end."""

    parts: tuple[Axis, ...]

    def axes(self, *_shapes: Any) -> tuple[Axis, ...]:
        return self.parts


def call(operation: Any, named: Named, out: Any, device: Any, example: Any) -> Any:
    """As `dispatch.call`, for a forward convolution or pooling, but with lazy results."""
    if not dask.base.is_dask_collection(example):  # such as xarray's wrapper around a NumPy array
        return dispatch.call(operation, named, out, device, example)
    if out is not None or any(step.operands == (PREVIOUS,) for step in operation.post_ops):
        raise ValueError(
            "the result for a Dask array is lazy, so there is no `out`, nor a `sum` post-op that "
            "reads it; use dask.array.store, or post.add"
        )
    inputs = {name: _taken(name, obj) for name, obj in named.items()}
    description = _describe(operation, inputs)
    problem, device = description.problem, _device_name(device)
    assert isinstance(problem, Conv | Pool)
    specs = list(description.results.values())
    if not math.prod(specs[0].shape):
        results = [_da.empty(spec.shape, dtype=spec.dtype, chunks=-1) for spec in specs]
    else:
        results = _results(operation, problem, inputs, specs, device)
    return tuple(results) if len(results) > 1 else results[0]


def _taken(name: str, obj: Any) -> Any:
    """A Dask array, or a NumPy array that later edits of the caller's do not reach."""
    if not dask.base.is_dask_collection(obj):
        return np.array(arrays.readable(name, obj))
    array = _da.asanyarray(obj)
    if any(map(math.isnan, array.shape)):
        raise ValueError(f"{name} has chunks of unknown size; call its compute_chunk_sizes() first")
    return array


def _describe(operation: Any, inputs: Named) -> Description:
    """Checks the whole problem, so that no chunk is the first to find a wrong argument."""
    samples = dispatch.take({name: getattr(a, "_meta", a) for name, a in inputs.items()})
    tensors = {name: dense(Spec(inputs[name].shape, a.dtype)) for name, a in samples.items()}
    description: Description = operation.describe(tensors)
    if getattr(description.problem, "algorithm", "") == "winograd":
        views = description.inputs | {"dst": dense(description.results["dst"])}
        binding = Binding(description.problem, views, description.results)
        binding.schedule(ReferenceRunner.target, reused=False)
    return description


def _device_name(device: Any) -> str | None:
    """Only a name can travel to another process, whose devices may differ from ours."""
    if isinstance(device, str) and dask.config.get("scheduler", None) == "dask.distributed":
        return device
    found = None if device is None else discovery.resolve(device)
    return found.filter if found and not isinstance(device, str) else device


def _results(
    operation: Any, problem: Conv | Pool, inputs: Named, specs: list[Spec], device: str | None
) -> list[Any]:
    src = inputs["src"]
    batches = _between([0, *itertools.accumulate(src.chunks[0])])
    taken, given = _channels(problem, src.chunks[1])
    windows = [_windows(*pair) for pair in zip(problem.axes, src.chunks[2:], strict=True)]
    parts = [[_part(a, *w) for w in ws] for a, ws in zip(problem.axes, windows, strict=True)]
    halos = [[(start, start + axis.src) for start, axis in row] for row in parts]
    ranges = [batches, given, *windows]

    blocks = {"src": _regions(src, enumerate([batches, taken, *halos]))}
    followed = {"src": list(range(src.ndim))}  # the result's axis that each axis is cut along with
    per_channel = {step.operands[0] for step in operation.post_ops if step.op == "prelu"}
    for name, array in list(inputs.items())[1:]:
        axes = list(range(src.ndim - array.ndim, src.ndim))
        cuts = ranges[src.ndim - array.ndim :]
        if not name.startswith("operand") or (name in per_channel and array.ndim == 1):
            axes = [1] * array.ndim
            cuts = [taken if name == "src_zero_point" else given]
        sizes = {i: _sizes(cut) for i, cut in enumerate(cuts[: array.ndim]) if array.shape[i] > 1}
        chunks = tuple(sizes.get(i, -1) for i in range(array.ndim))
        lazy = isinstance(array, _da.Array)
        blocks[name] = array.rechunk(chunks) if lazy else _da.from_array(array, chunks)
        followed[name] = axes

    label = "conv" if isinstance(problem, Conv) else f"{problem.kind}_pool"
    token = _tokenize(repr(operation), device, {name: a.name for name, a in blocks.items()})
    key, tasks = f"{label}-{token}", {}
    for index in np.ndindex(*map(len, ranges)):
        own = [row[i] for row, i in zip(parts, index[2:], strict=True)]
        changes: Named = {"window": _Windows(tuple(part.axis for part in own))}
        if isinstance(problem, Conv):
            changes["groups"] = _sizes(given)[index[1]] // problem.out_channels
        run = partial(
            _run, dataclasses.replace(operation, **changes), tuple(blocks), device,
            [part.start for part in own], src.shape[2:],
        )  # fmt: skip
        keys = [_block_key(blocks[name], axes, index) for name, axes in followed.items()]
        tasks[key, *index] = (run, *keys)

    graph = _Graph.from_collections(key, tasks, dependencies=list(blocks.values()))
    whole = _da.Array(graph, key, tuple(map(_sizes, ranges)), meta=_sample(specs[0]))
    if len(specs) == 1:
        return [whole]
    return [whole.map_blocks(operator.getitem, i, meta=_sample(s)) for i, s in enumerate(specs)]


def _run(
    operation: Any,
    names: tuple[str, ...],
    device: str | None,
    starts: list[int],
    extents: tuple[int, ...],
    *blocks: Any,
) -> Any:
    """One chunk, which begins at `starts` in a source with these spatial `extents`."""
    result = dispatch.call(operation, dict(zip(names, blocks, strict=True)), None, device, None)
    if not isinstance(result, tuple):
        return np.asarray(result)
    values, local = map(np.asarray, result)
    indices, rest, step = np.zeros_like(local), local, 1
    for start, size, extent in reversed(
        list(zip(starts, blocks[0].shape[2:], extents, strict=True))
    ):
        rest, place = np.divmod(rest, max(size, 1))
        indices += (place + start) * step
        step *= extent
    indices[local < 0] = -1
    return values, indices


def _channels(problem: Conv | Pool, chunks: Sequence[int]) -> tuple[Ranges, Ranges]:
    """The channels that each chunk takes and gives. A convolution's come in whole groups."""
    if isinstance(problem, Pool):
        return (_between([0, *itertools.accumulate(chunks)]),) * 2
    edges = [0]
    for edge in itertools.accumulate(chunks):
        group = edge // max(problem.in_channels, 1)
        # A lone group would run as an ungrouped layer, which may sum in another order.
        if edges[-1] + 2 <= group <= problem.groups - 2:
            edges.append(group)
    groups = _between([*edges, problem.groups])
    taken, given = problem.in_channels, problem.out_channels
    return [(a * taken, b * taken) for a, b in groups], [(a * given, b * given) for a, b in groups]


def _windows(axis: Axis, chunks: Sequence[int]) -> Ranges:
    """The result is cut where the source is, and what padding adds is cut as finely."""
    edges = [-(-edge // axis.stride) for edge in itertools.accumulate(chunks[:-1], initial=0)]
    edges += range(edges[-1], axis.dst, -(-max(chunks) // axis.stride) or axis.dst)
    return _between([*(edge for edge in edges if edge < axis.dst), axis.dst])


def _part(axis: Axis, first: int, stop: int) -> _Part:
    low = first * axis.stride - axis.before
    high = low + (stop - first - 1) * axis.stride + axis.span
    start, end = max(low, 0), min(high, axis.src + min(axis.after, 0))
    if start >= end:  # nothing but padding
        return _Part(0, axis._replace(src=0, dst=stop - first, before=0, after=high - low))
    after = min(high, axis.src + axis.after) - end  # without what ceil_mode adds
    own = axis._replace(src=end - start, dst=stop - first, before=start - low, after=after)
    return _Part(start, own)


def _regions(array: Any, cuts: Iterable[tuple[int, Ranges]]) -> Any:
    """An array whose chunks are these ranges of each axis, which may overlap or leave gaps.

    Going axis by axis takes about 3 tasks for each chunk and axis, where a chunk of a volume has
    26 neighbours. A neighbour's share is cut out by a task of its own, so that only that waits.
    """
    for axis, ranges in cuts:
        edges = [0, *itertools.accumulate(array.chunks[axis])]
        if ranges == list(itertools.pairwise(edges)):
            continue
        token = _tokenize(array.name, axis, ranges)
        name, tasks = f"halo-{token}", dict[Any, Any]()
        chunks = (*array.chunks[:axis], _sizes(ranges), *array.chunks[axis + 1 :])
        for index in np.ndindex(*map(len, chunks)):
            shares = _shares(edges, *ranges[index[axis]])
            largest = max(shares, key=lambda i: shares[i].stop - shares[i].start)
            pieces: list[Any] = []
            for i, share in shares.items():
                source = (array.name, *index[:axis], i, *index[axis + 1 :])
                cut = (slice(None),) * axis + (share,)
                if i == largest:
                    pieces.append((operator.getitem, source, cut))
                else:
                    pieces.append((f"share-{token}", *index, i))
                    tasks[pieces[-1]] = (_copy_of, source, cut)
            tasks[name, *index] = (np.concatenate, pieces, axis)
        graph = _Graph.from_collections(name, tasks, dependencies=[array])
        array = _da.Array(graph, name, chunks, meta=array)
    return array


def _shares(edges: list[int], start: int, stop: int) -> dict[int, slice]:
    """What each chunk holds of a range. An empty range takes nothing of the first."""
    chunks = range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop))
    shares = {
        i: slice(max(start - edges[i], 0), min(stop, edges[i + 1]) - edges[i]) for i in chunks
    }
    return shares or {0: slice(0, 0)}


def _copy_of(block: Any, cut: tuple[slice, ...]) -> Any:
    return block[cut].copy()  # a view would keep the whole chunk in memory


def _block_key(array: Any, axes: list[int], index: tuple[int, ...]) -> tuple[Any, ...]:
    counts = zip(array.numblocks, axes, strict=True)
    return (array.name, *(index[axis] if count > 1 else 0 for count, axis in counts))


def _between(edges: list[int]) -> Ranges:
    return [(start, stop) for start, stop in itertools.pairwise(edges) if start < stop]


def _sizes(ranges: Ranges) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in ranges)


def _sample(spec: Spec) -> NDArray[Any]:
    return np.empty((0,) * len(spec.shape), spec.dtype)
