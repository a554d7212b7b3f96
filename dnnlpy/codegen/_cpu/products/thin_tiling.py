"""Chooses a thin product's register tile: the axes that it spans, and its size."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.tensor import Tensor
from ..._long_sums import BLOCK
from ..._plan import Tensors, ceil_div, round_up
from . import gemm
from .gemm_blocks import CACHE_WAY, WAYS
from .thin_kernel import RUN

FACTORS = ("src", "weights")
_TILE_SIDE = 4
_POINTERS = 8  # the registers that a loop has for its rows' addresses


class Tiling(NamedTuple):
    """Which axes of the result a register tile spans, and its size."""

    row_axis: int
    lane_axis: int
    rows: int
    vectors: int
    lanes: int


def quickest(views: Tensors, lanes: int, may_narrow: bool) -> tuple[Tiling, float]:
    """The tiling, and its cycles. Only one that `may_narrow` takes less than a whole vector."""
    tiling = min(_tilings(views, lanes, may_narrow), key=lambda each: _cycles(views, each))
    return tiling, _cycles(views, tiling)


def _tilings(views: Tensors, lanes: int, may_narrow: bool) -> Iterator[Tiling]:
    shape = views["dst"].shape
    for row_axis, lane_axis in itertools.permutations(range(len(shape)), 2):
        extent = shape[lane_axis]
        narrow = next(n for n in (1, 4, 8, lanes) if n >= min(extent, lanes))
        steps = [views[name].strides[lane_axis] for name in FACTORS]
        widths = [1]
        if extent > lanes and set(steps) <= {0, 1}:
            widths += [2, _TILE_SIDE]
        elif extent > lanes and all(_is_read_by_vectors(views[n], lane_axis) for n in FACTORS):
            widths += [2]
        # More than a few sums pay only by sharing loads. AVX2 has half the registers for them.
        is_shared = not all(views[name].strides[row_axis] for name in FACTORS)
        for height, vectors in itertools.product((1, 2, _TILE_SIDE), widths):
            if height * vectors <= (lanes if is_shared else _TILE_SIDE) or height == 1:
                yield Tiling(row_axis, lane_axis, height, vectors, narrow if may_narrow else lanes)


def _is_read_by_vectors(factor: Tensor, lane_axis: int) -> bool:
    return factor.strides[lane_axis] in (0, 1) or factor.strides[-1] == 1


def _cycles(views: Tensors, tiling: Tiling) -> float:
    """A rough count, from the instructions of one tile."""
    row_axis, lane_axis, height, vectors, lanes = tiling
    shape = list(views["dst"].shape)
    inner = views["src"].shape[-1]
    real_lanes = min(lanes, shape[lane_axis])
    reads = 0.0
    for name in FACTORS:
        strides = views[name].strides
        copies = height if strides[row_axis] else 1
        if strides[lane_axis] == 0 or real_lanes == 1:
            reads += copies * inner / 2
        elif strides[lane_axis] == 1:
            reads += copies * inner * vectors
        elif strides[-1] == 1:
            reads += copies * vectors * _transposing_cycles(views[name], tiling, copies)
        else:
            reads += copies * inner * 2 * real_lanes
    arithmetic = inner * max(height * vectors / 2, 4 if inner > 16 else 1)
    is_dense = views["dst"].strides[lane_axis] == 1 or real_lanes == 1
    stores = min(height, shape[row_axis]) * vectors * 3 * (1 if is_dense else real_lanes)
    shape[row_axis] = ceil_div(shape[row_axis], height)
    shape[lane_axis] = ceil_div(shape[lane_axis], vectors * lanes)
    entering = 20 / shape[row_axis] / shape[lane_axis]
    return math.prod(shape) * (max(reads, arithmetic) + reads / 8 + stores + 20 + entering)


def _transposing_cycles(factor: Tensor, tiling: Tiling, rows: int) -> float:
    """For all the terms of one vector, in a tile that reads so many `rows` of the factor."""
    inner, width = factor.shape[-1], tiling.vectors * tiling.lanes
    is_fixed = is_known(factor, tiling.lane_axis)
    if is_fixed and inner <= RUN and factor.shape[tiling.lane_axis] >= width:
        return inner * inner
    each = 1 + tiling.lanes / 8
    steps = [factor.strides[tiling.lane_axis], factor.strides[tiling.row_axis] * (rows > 1)]
    if inner > BLOCK // 2 and inner in steps:  # several runs in one page come slowly from memory
        each *= 1 + rows * width / 32
    if not is_fixed and rows * width > _POINTERS:
        each *= 1.5
    # A line is read in several runs. Between those, it must keep its place in the cache.
    alike = math.gcd(factor.strides[tiling.lane_axis] * factor.dtype.itemsize, CACHE_WAY)
    if rows * min(width, factor.shape[tiling.lane_axis]) * alike > WAYS * CACHE_WAY:
        each *= 3
    return (round_up(inner, RUN) + RUN) * each


def is_unbroken(factor: Tensor, lane_axis: int) -> bool:
    """Whether each lane's terms follow the last lane's."""
    step, inner = factor.strides[lane_axis], factor.shape[-1]
    return factor.strides[-1] == 1 and sizes.are_same(step, inner) and step != 1


def is_known(factor: Tensor, lane_axis: int) -> bool:
    """Whether the lanes' distance is compiled in: that of blocks, or of very short dense rows.

    Those take few values, and save a register for each lane.
    """
    inner = factor.shape[-1]
    if sizes.is_free(inner) or not is_unbroken(factor, lane_axis):
        return False
    return inner <= RUN or (inner > BLOCK // 2 and inner % gemm.BLOCK_MULTIPLE == 0)
