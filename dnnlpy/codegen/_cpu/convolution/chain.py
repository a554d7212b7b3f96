"""Plans a chain of convolutions as one launch. `chain_kernel.py` says how it runs."""

import dataclasses
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.chain import ConvChainProblem, input_name, layer_scope
from ...._problems.epilogue import PREVIOUS
from ...._problems.problem import Conv
from ...._problems.tensor import Tensor
from ....ir import _dsl as ir
from ..._plan import Launch, Place, Plan, Tensors, ceil_div
from ..._schedule import Schedule
from ..._target import Target
from ..matrix.registers import SIDE
from ..matrix.rows import NO_LIMIT
from ..matrix.steps import row_pitch
from ..shared.pack import PACKED
from ..shared.patch import staggered
from .chain_cuts import ChainCut, applies, best_cut, depthwise_tile, tile_of
from .chain_kernel import ChainVariant, kernel
from .depthwise import DepthwiseLayer
from .direct import layer_of
from .direct_layer import DirectLayer
from .matrix_costs import faster_tile_in_parts
from .matrix_layer import MatrixLayer


def plan(problem: ConvChainProblem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    if not applies(problem.layers):
        raise ValueError("these convolutions cannot share a kernel")
    best = best_cut(problem.layers, target)
    cut = best.choice
    first, middle, last = layers = _layers(problem, tensors, target, cut)
    layout = _buffer_layout(middle, cut) | {"chunks": ceil_div(first.panels, cut.chunk)}
    values = layout | ir.scoped(layer_scope(0), first.arguments(cut.strip))
    values |= ir.scoped(layer_scope(1), middle.arguments(cut.band))
    scratch = {"strips": layout["strips_size"] * first.tensors["dst"].dtype.itemsize}
    scratch |= ir.scoped(layer_scope(0), first.scratch(cut.strip))
    if last:
        values |= ir.scoped(layer_scope(2), last.arguments(cut.band))
        band_size = layout["band_size"]
        if isinstance(last, MatrixLayer):  # it may read 16 rows from the last pixel on
            band_size += SIDE * last.tensors["src"].strides[-1]
            values["band_size"] = band_size
            in_place = {"in_place": int(last.can_read_in_place), "last_band": NO_LIMIT}
            values |= ir.scoped(layer_scope(2), in_place)
        scratch["band"] = band_size * last.tensors["src"].dtype.itemsize
        scratch |= ir.scoped(layer_scope(2), last.scratch(cut.band))
    variant = ChainVariant(first.variant, middle.variant, last.variant if last else None)
    run = best.launch(kernel(variant), values, target)
    present = [layer for layer in layers if layer]
    return Plan(
        f"{target.path}:chain{len(present)}",
        (dataclasses.replace(run, places=_places(len(present))),),
        {name: run.groups[0] * size for name, size in scratch.items()},
        tuple(_packing(i, layer) for i, layer in enumerate(present)),
        {input_name(i, PACKED): layer.packing.size for i, layer in enumerate(present)},
    )


class _ChainLayers(NamedTuple):
    first: DirectLayer
    middle: DepthwiseLayer
    last: DirectLayer | None


def _layers(
    problem: ConvChainProblem, tensors: Tensors, target: Target, cut: ChainCut
) -> _ChainLayers:
    """Between two layers lies a tensor of the whole shape, with the strides of a small buffer."""

    def between(layer: int, columns: int, pixel: int) -> Tensor:
        spec = problem.result_of(layer)
        return Tensor(spec.shape, (0, 1, columns * pixel, pixel), spec.dtype)

    tile = tile_of(problem.layers[0], target)
    strip = between(0, cut.strip[-1], tile.width)
    band = between(1, cut.band[-1], _band_pixel(problem, target))
    first = _direct(problem.layers[0], problem.arrays_of(0, tensors) | {"dst": strip}, target)
    middle = DepthwiseLayer.of(
        problem.layers[1],
        {"src": strip, "dst": band} | problem.arrays_of(1, tensors),
        target,
        depthwise_tile(problem.layers, target, cut.band),
    )
    src = middle.variant.src
    src = src._replace(access=src.access._replace(strides=(0, 1, None, tile.width)))
    middle = middle._replace(variant=middle.variant._replace(src=src, padded=True))
    if len(problem.layers) == 2:
        return _ChainLayers(first, middle, None)
    last = problem.layers[2]
    own = problem.arrays_of(2, tensors) | {"src": band}
    return _ChainLayers(first, middle, _direct(last, own, target))


def _direct(layer: Conv, tensors: Tensors, target: Target) -> DirectLayer:
    usable = target.for_operands(tensors["src"].dtype, tensors["weights"].dtype)
    tile = faster_tile_in_parts(layer, usable) or tile_of(layer, target)
    return layer_of(layer, tensors, target, tile)


def _band_pixel(problem: ConvChainProblem, target: Target) -> int:
    """The elements from one pixel of a band to the next."""
    channels, size = problem.layers[1].groups, problem.result_of(1).dtype.itemsize
    return row_pitch(channels * size) // size if "amx" in target.features else staggered(channels)


def _buffer_layout(middle: DepthwiseLayer, cut: ChainCut) -> dict[str, int]:
    """The arguments that lay out a worker's strips and its band of depthwise results."""
    down = middle.problem.axes[0]
    row_pitch = middle.tensors["src"].strides[2]
    strip_size = cut.strip[1] * row_pitch
    shared_rows = max(down.span - down.stride, 0) * sizes.less(cut.band[1], down.dst)
    # If no rows are kept for the next band, one strip serves all panels, and stays in the cache.
    strip_pitch = strip_size * sizes.less(0, shared_rows)
    return {
        "chunk": cut.chunk,
        "row_pitch": row_pitch,
        "shared_rows": shared_rows,
        "advance_rows": cut.band[1] * down.stride,
        "strip_pitch": strip_pitch,
        "strips_size": (cut.chunk - 1) * strip_pitch + strip_size,
        "band_size": cut.band[1] * middle.tensors["dst"].strides[2],
    }


def _places(count: int) -> dict[str, Place]:
    """Where each layer's "src" and "dst" lie."""
    memories = ["src", *("strips", "band")[: count - 1], "dst"]
    places = {input_name(count - 1, PREVIOUS): Place("dst")}
    for i in range(count):
        places |= ir.scoped(
            layer_scope(i), {"src": Place(memories[i]), "dst": Place(memories[i + 1])}
        )
    return places


def _packing(i: int, layer: DirectLayer | DepthwiseLayer) -> Launch:
    """The layer's own launch that packs its weights, on the chain's arrays."""
    places = {name: Place(input_name(i, name)) for name in (*layer.tensors, PACKED)}
    return dataclasses.replace(layer.packing.launch, places=places)
