"""The geometry of kernels that visit each result once, shared by the CPU's and the GPU's.

Axes are sorted into the order of the result's memory, and merged where every tensor allows it. A
kernel has `RANK` axes whatever the problem has, and its lanes run along the last.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from .. import _sizes as sizes
from .._problems.concat import ConcatProblem, source_name
from .._problems.elementwise import MapProblem
from .._problems.epilogue import PREVIOUS, Epilogue
from .._problems.tensor import Tensor
from .._problems.types import S32, S64, U8, U16
from ._plan import Place, Tensors

RANK = 6
_SHORT_ROW = 16  # elements
# A copy only moves bits, so all types of one size share its kernel.
BITS_OF_SIZE = {1: U8, 2: U16, 4: S32, 8: S64}

Places = Mapping[str, Place]


class MapAxis(NamedTuple):
    extent: int
    strides: Mapping[str, int]  # of each tensor
    origin: int | None = None  # its number in the problem, for an axis that was kept apart


def merged_axes(tensors: Tensors, apart: Collection[int] = ()) -> list[MapAxis]:
    """The fewest axes, but at least one, that walk all the tensors as those of "dst" do.

    The axes in `apart` are neither merged nor dropped.
    """
    given = [
        MapAxis(extent, {n: t.strides[a] for n, t in tensors.items()}, a if a in apart else None)
        for a, extent in enumerate(tensors["dst"].shape)
    ]
    axes: list[MapAxis] = []
    for axis in sorted(given, key=lambda axis: -abs(sizes.typical(axis.strides["dst"]))):
        if axis.extent == 1:
            continue
        if axes and _continues(axes[-1], axis):
            axis = axis._replace(extent=axes.pop().extent * axis.extent)
        axes.append(axis)
    *outer, lanes = axes or [unit_axis(tensors)]
    return [*outer, *(a for a in given if a.extent == 1 and a.origin is not None), lanes]


def unit_axis(tensors: Tensors) -> MapAxis:
    return MapAxis(1, dict.fromkeys(tensors, 0))


def _continues(outer: MapAxis, inner: MapAxis) -> bool:
    steps = inner.strides.items()
    nested = all(sizes.are_same(outer.strides[name], inner.extent * step) for name, step in steps)
    return nested and outer.origin is None and inner.origin is None


def viewed(tensors: Tensors, axes: Sequence[MapAxis], rank: int) -> dict[str, Tensor]:
    """The tensors with these axes, padded in front to the rank with axes of one element."""
    axes = [*[unit_axis(tensors)] * (rank - len(axes)), *axes]
    shape = tuple(axis.extent for axis in axes)
    return {
        name: Tensor(shape, tuple(axis.strides[name] for axis in axes), tensor.dtype)
        for name, tensor in tensors.items()
    }


def at_fixed_rank(tensors: Tensors, places: Places) -> Iterator[tuple[Tensors, Places]]:
    """The tensors and places of one launch, or of several if too many axes are left."""
    *outer, lanes = merged_axes(tensors)
    if sizes.typical(lanes.extent) < _SHORT_ROW:
        # The rest of a row's cache line should be read soon, so the nearest neighbours come last.
        outer.sort(key=lambda axis: -_nearest(axis))
    # If a source is dense along another axis than the result, that axis becomes the rows.
    crossing = [name for name, stride in lanes.strides.items() if stride not in (0, 1)]
    outer.sort(key=lambda axis: any(axis.strides[name] == 1 for name in crossing))
    spare = sorted(
        range(len(outer) - 1),
        key=lambda a: (sizes.is_free(outer[a].extent), sizes.typical(outer[a].extent)),
    )
    spare = spare[: max(len(outer) + 1 - RANK, 0)]
    kept = [axis for a, axis in enumerate(outer) if a not in spare]
    views = viewed(tensors, [*kept, lanes], RANK)
    for position in itertools.product(*(range(outer[a].extent) for a in spare)):
        moved = {}
        for name, tensor in tensors.items():
            memory, offset = places.get(name, Place(name))
            distance = sum(i * outer[a].strides[name] for i, a in zip(position, spare, strict=True))
            moved[name] = Place(memory, offset + distance * tensor.dtype.itemsize)
        yield views, moved


def _nearest(axis: MapAxis) -> float:
    """The smaller of the source's and the result's stride along the axis."""
    return min(abs(sizes.typical(axis.strides.get(name, 0))) or math.inf for name in ("src", "dst"))


class MapPiece(NamedTuple):
    """One launch's share of a map or a concatenation. Its tensors have `RANK` axes."""

    epilogue: Epilogue
    tensors: Tensors
    places: Places


def pieces(problem: MapProblem | ConcatProblem, tensors: Tensors) -> Iterator[MapPiece]:
    if isinstance(problem, MapProblem):
        yield from _pieces(problem.epilogue, tensors, {})
        return
    start = 0
    for i, epilogue in enumerate(problem.epilogues):
        src = tensors[source_name(i)]
        slices = {"src": src}
        places = {"src": Place(source_name(i))}
        for name in ("dst", *epilogue.operands):
            whole = tensors[name]
            slices[name] = whole._replace(shape=src.shape)
            offset = start * whole.strides[problem.axis] * whole.dtype.itemsize
            places[name] = Place("dst" if name == PREVIOUS else name, offset)
        yield from _pieces(epilogue, slices, places)
        start += src.shape[problem.axis]


def _pieces(epilogue: Epilogue, tensors: Tensors, places: Places) -> Iterator[MapPiece]:
    used = {name: tensors[name] for name in ("dst", "src", *epilogue.operands)}
    if not epilogue.steps and used["src"].dtype == epilogue.dst_type:
        bits = BITS_OF_SIZE[epilogue.dst_type.itemsize]
        epilogue = Epilogue((), bits, bits)
        used = {name: tensor._replace(dtype=bits) for name, tensor in used.items()}
    if used["dst"].size:
        for views, moved in at_fixed_rank(used, {PREVIOUS: Place("dst"), **places}):
            yield MapPiece(epilogue, views, moved)
