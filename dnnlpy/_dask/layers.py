"""Convolution and pooling of a Dask array: each chunk of the result is one ordinary call."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import dask.base
import numpy as np

from .._primitives import arrays, dispatch
from .._primitives.binding import Binding
from .._primitives.options import Named
from .._primitives.runner import ReferenceRunner
from .._problems.epilogue import PREVIOUS
from .._problems.problem import Conv, Description, Pool
from .._problems.tensor import Spec, dense
from .._problems.window import Axis, Window
from .._runtime import threads
from .halos import Ranges, edges_of, ranges_between, regions, sizes_of
from .lazy import Tasks, da, device_name, lazy_array, sized_array


class _AxisPart(NamedTuple):
    """A run of windows along an axis: where it starts in the source, and an axis for it alone."""

    start: int
    axis: Axis


class _Windows(NamedTuple):
    """Stands in for a `Window`, whose options cannot give `ceil_mode` to only some axes."""

    parts: tuple[Axis, ...]
    padding_mode: str

    def axes(self, *_shapes: Any) -> tuple[Axis, ...]:
        return self.parts

    def mode_for(self, axes: tuple[Axis, ...]) -> str:
        return Window.mode_for(cast(Window, self), axes)  # it reads only `padding_mode`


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
    problem = description.problem
    device = device_name(device)
    assert isinstance(problem, Conv | Pool)
    specs = list(description.results.values())
    if not math.prod(specs[0].shape):
        results = [da.empty(spec.shape, dtype=spec.dtype, chunks=-1) for spec in specs]
    else:
        results = _results(operation, problem, inputs, specs, device)
    return tuple(results) if len(results) > 1 else results[0]


def _taken(name: str, obj: Any) -> Any:
    """A Dask array as it is, or a NumPy copy that the caller can no longer change."""
    if not dask.base.is_dask_collection(obj):
        return np.array(arrays.readable(name, obj))
    return sized_array(name, obj)


def _describe(operation: Any, inputs: Named) -> Description:
    """Checks the whole problem, so that no chunk is the first to find a wrong argument."""
    metas = {name: getattr(array, "_meta", array) for name, array in inputs.items()}
    samples = dispatch.take(metas, operation)
    tensors = {name: dense(Spec(inputs[name].shape, a.dtype)) for name, a in samples.items()}
    description: Description = operation.describe(tensors)
    if getattr(description.problem, "algorithm", "") == "winograd":
        views = description.inputs | {"dst": dense(description.results["dst"])}
        binding = Binding(description.problem, views, description.results)
        binding.schedule(ReferenceRunner.target, reused=False)
    return description


def _results(
    operation: Any, problem: Conv | Pool, inputs: Named, specs: list[Spec], device: str | None
) -> list[Any]:
    src = inputs["src"]
    batches = ranges_between(edges_of(src.chunks[0]))
    in_channels, out_channels = _channels(problem, src.chunks[1])
    windows = [_windows(*pair) for pair in zip(problem.axes, src.chunks[2:], strict=True)]
    parts = [
        [_part(axis, *run, problem.padding_mode) for run in runs]
        for axis, runs in zip(problem.axes, windows, strict=True)
    ]
    halos = [[(start, start + axis.src) for start, axis in row] for row in parts]
    ranges = [batches, out_channels, *windows]

    blocks = {"src": regions(src, [batches, in_channels, *halos])}
    followed = {"src": list(range(src.ndim))}  # for each axis, the result's axis that cuts it
    per_channel = {step.operands[0] for step in operation.post_ops if step.op == "prelu"}
    for name, array in list(inputs.items())[1:]:
        followed[name] = list(range(src.ndim - array.ndim, src.ndim))
        cuts = ranges[src.ndim - array.ndim :]
        if not name.startswith("operand") or (name in per_channel and array.ndim == 1):
            followed[name] = [1] * array.ndim
            cuts = [in_channels if name == "src_zero_point" else out_channels]
        blocks[name] = _cut(array, cuts)

    chunks = tuple(map(sizes_of, ranges))
    tasks = _ChunkTasks(
        operation=operation,
        device=device,
        groups=[n // problem.out_channels for n in chunks[1]] if isinstance(problem, Conv) else [],
        parts=parts,
        padding_mode=problem.padding_mode,
        counts=tuple(map(len, chunks)),
        extents=src.shape[2:],
        followed={
            name: [a if n > 1 else None for a, n in zip(axes, blocks[name].numblocks, strict=True)]
            for name, axes in followed.items()
        },
    )
    label = "conv" if isinstance(problem, Conv) else f"{problem.kind}_pool"
    whole = lazy_array(label, repr(tasks), tasks.write, [*blocks.values()], chunks, specs[0].dtype)
    if len(specs) == 1:
        return [whole]
    return [
        lazy_array("pick", i, partial(_pick_tasks, i, tasks.counts), [whole], chunks, spec.dtype)
        for i, spec in enumerate(specs)
    ]


def _cut(array: Any, cuts: list[Ranges]) -> Any:
    """A Dask array with the given chunks along its leading axes, except axes that broadcast."""
    sizes = {i: sizes_of(cut) for i, cut in enumerate(cuts[: array.ndim]) if array.shape[i] > 1}
    chunks = tuple(sizes.get(i, (extent,)) for i, extent in enumerate(array.shape))
    return array.rechunk(chunks) if isinstance(array, da.Array) else da.from_array(array, chunks)


@dataclasses.dataclass(frozen=True)
class _ChunkTasks:
    """All that is needed to write the task of each chunk of a result."""

    operation: Any
    device: str | None
    groups: list[int]  # of a convolution, in each chunk of channels
    parts: list[list[_AxisPart]]  # for each spatial axis
    padding_mode: str
    counts: tuple[int, ...]  # of the result's chunks along each axis
    extents: tuple[int, ...]  # of the source's spatial axes
    # For each input and axis, the result's axis that cuts it, or None if it is in one chunk.
    followed: dict[str, list[int | None]]

    def write(self, name: str, *sources: str) -> Tasks:
        @functools.cache  # most chunks have the same windows
        def operation_for(axes: tuple[Axis, ...], channels: int) -> Any:
            groups = {"groups": self.groups[channels]} if self.groups else {}
            window = _Windows(axes, self.padding_mode)
            return dataclasses.replace(self.operation, window=window, **groups)

        names = tuple(self.followed)
        tasks: Tasks = {}
        for index in itertools.product(*map(range, self.counts)):
            starts, axes = zip(*map(operator.getitem, self.parts, index[2:]), strict=True)
            operation = operation_for(axes, index[1])
            run = partial(_run, operation, names, self.device, starts, self.extents)
            keys = [
                (source, *[0 if axis is None else index[axis] for axis in followed])
                for source, followed in zip(sources, self.followed.values(), strict=True)
            ]
            tasks[name, *index] = (run, *keys)
        return tasks


def _pick_tasks(position: int, counts: tuple[int, ...], name: str, source: str) -> Tasks:
    """Each chunk of `source` is a tuple of results. These tasks pick one of them."""
    indices = itertools.product(*map(range, counts))
    return {(name, *index): (operator.getitem, (source, *index), position) for index in indices}


def _run(
    operation: Any,
    names: tuple[str, ...],
    device: str | None,
    starts: tuple[int, ...],
    extents: tuple[int, ...],
    *blocks: Any,
) -> Any:
    """One chunk, which begins at `starts` in a source with these spatial `extents`."""
    with threads.in_dask_task():
        result = dispatch.call(operation, dict(zip(names, blocks, strict=True)), None, device, None)
    if not isinstance(result, tuple):
        return np.asarray(result)
    values, local = map(np.asarray, result)
    # The call's indices are flat over this chunk. Make them flat over the whole source.
    indices = np.zeros_like(local)
    rest = local
    step = 1
    for start, size, extent in reversed(
        list(zip(starts, blocks[0].shape[2:], extents, strict=True))
    ):
        rest, place = np.divmod(rest, max(size, 1))
        indices += (place + start) % max(extent, 1) * step  # a circular halo wraps around
        step *= extent
    indices[local < 0] = -1
    return values, indices


def _channels(problem: Conv | Pool, chunks: Sequence[int]) -> tuple[Ranges, Ranges]:
    """The input and output channels of each chunk. A convolution is cut between groups."""
    if isinstance(problem, Pool):
        return (ranges_between(edges_of(chunks)),) * 2
    edges = [0]
    for edge in itertools.accumulate(chunks):
        group = edge // max(problem.in_channels, 1)
        # A lone group would run as an ungrouped layer, which may sum in another order.
        if edges[-1] + 2 <= group <= problem.groups - 2:
            edges.append(group)
    groups = ranges_between([*edges, problem.groups])
    return (
        [(a * problem.in_channels, b * problem.in_channels) for a, b in groups],
        [(a * problem.out_channels, b * problem.out_channels) for a, b in groups],
    )


def _repeated_range(low: int, high: int, extent: int, padding_mode: str) -> tuple[int, int]:
    """A range of the source that, once padded, gives places `low` to `high` of the padded whole."""
    if padding_mode == "circular":
        return (low, high) if high - low < extent else (0, extent)
    start = min(low, 2 * extent - 1 - high, extent - 1)
    end = max(high, 1 - low, 1)
    return max(start, 0), min(end, extent)


def _windows(axis: Axis, chunks: Sequence[int]) -> Ranges:
    """Cuts the result where the source is cut. Results in the padding get chunks of a like size."""
    edges = [-(-edge // axis.stride) for edge in itertools.accumulate(chunks[:-1], initial=0)]
    edges += range(edges[-1], axis.dst, -(-max(chunks) // axis.stride) or axis.dst)
    return ranges_between([*(edge for edge in edges if edge < axis.dst), axis.dst])


def _part(axis: Axis, first: int, stop: int, padding_mode: str) -> _AxisPart:
    low = first * axis.stride - axis.before
    high = low + (stop - first - 1) * axis.stride + axis.span
    if padding_mode != "zeros":
        high = min(high, axis.src + axis.after)  # without what ceil_mode adds
        start, end = _repeated_range(low, high, axis.src, padding_mode)
        own = axis._replace(src=end - start, dst=stop - first, before=start - low, after=high - end)
        return _AxisPart(start, own)
    start = max(low, 0)
    end = min(high, axis.src + min(axis.after, 0))
    if start >= end:  # nothing but padding
        return _AxisPart(0, axis._replace(src=0, dst=stop - first, before=0, after=high - low))
    after = min(high, axis.src + axis.after) - end  # without what ceil_mode adds
    own = axis._replace(src=end - start, dst=stop - first, before=start - low, after=after)
    return _AxisPart(start, own)
