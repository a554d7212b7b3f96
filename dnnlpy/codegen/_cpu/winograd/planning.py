"""Plans a Winograd convolution: the weights' transform, once, and then one launch a call.

A job is a block of tiles and one panel of output channels.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.problem import Conv
from ...._problems.types import S16
from ...._problems.window import Axis
from ..._bilinear import Form, forms_of
from ..._epilogue import parameter_values
from ..._instructions import Instruction
from ..._plan import Place, Plan, Tensors, ceil_div, numbered, round_up, stride_values
from ..._schedule import Schedule
from ..._target import Target
from ..shared import cuts, jobs, planes
from ..shared.microkernel import Tile
from ..shared.pack import PACKED
from ..shared.patch import staggered
from ..shared.source import Source
from . import outliers, scaled_products
from .kernel import kernel
from .tiles import STAGGER, WinogradVariant
from .weights import CHUNK, WeightTransform, packer

MAX_BLOCK = 96
TRANSFORM_COST = 3.0  # multiply-adds, for each vector that a pass of a transform loads or stores
FUSED_ROWS = 10  # the cost of transforming the weights, in tiles multiplied by them


def is_fused(schedule: Schedule) -> bool:
    """Whether the kernel transforms the weights itself. Only a single call's schedule says so."""
    return ("fused", 1) in schedule.parameters


def tile_counts(problem: Conv, forms: tuple[Form, ...]) -> list[int]:
    """How many tiles lie along the batch and each axis."""
    pairs = zip(problem.axes, forms, strict=True)
    return [problem.batch, *(_tiles_along(axis, form.results) for axis, form in pairs)]


def _tiles_along(axis: Axis, results: int) -> int:
    """With a dilation `d`, a tile's results lie `d` apart, and `d` tiles interleave."""
    if axis.dilation == 1:
        return ceil_div(axis.dst, results)
    stretch = results * axis.dilation
    return axis.dst // stretch * axis.dilation + sizes.minimum(axis.dst % stretch, axis.dilation)


def pairs_for(problem: Conv, target: Target) -> Instruction | None:
    """The instruction for scaled products, if the problem allows them and the target has one."""
    return target.special_instruction(S16, S16) if problem.algorithm == "fast" else None


def plan(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    tile = Tile.of(schedule.get("rows"), schedule.get("vectors"), problem.sum_type, target)
    variant = WinogradVariant(
        forms=forms_of(problem, schedule),
        tile=tile,
        slices=1,
        src=Source.of("src", tensors, 1)._replace(padding_mode=problem.padding_mode),
        weights=Source.of("weights", tensors, 1),
        fusion=planes.fusion_for(problem.epilogue, tensors, target),
        ragged_channels=problem.in_channels % tile.lanes != 0,
        ragged_panels=problem.out_channels % tile.width != 0,
        weights_run=WeightTransform.run_of(tensors["weights"]),
        fused=is_fused(schedule),
        pairs=pairs_for(problem, target),
        dilated=any(axis.dilation > 1 for axis in problem.axes),
    )
    cut = cuts.quickest(_cuts(problem, variant, schedule.get("block")), target)
    layout = _scratch_layout(problem, cut.choice)
    values = stride_values(tensors) | _arguments(problem, cut.choice) | layout
    parameters = parameter_values(problem.epilogue)
    run = cut.launch(kernel(cut.choice.variant), values | parameters, target)
    scratch = {
        name.removesuffix("_size"): run.groups[0] * size * tile.scalar.size
        for name, size in layout.items()
        if name.endswith("_size")
    }
    scratch["transformed"] //= variant.product_tile.depth
    path = f"{target.path}:winograd_{'x'.join(str(form.results) for form in variant.forms)}"
    if variant.fused:
        return Plan(path, (run,), scratch)
    panels = problem.groups * tile.panels(problem.out_channels)
    float_size = _panel_size(variant, problem.in_channels)
    chunks = ceil_div(problem.in_channels, CHUNK)
    packing = jobs.launch(
        packer(variant.weight_transform),
        values | {"panel_size": float_size},
        panels * chunks,
        target,
    )
    made = Plan(path, (run,), scratch, (packing,), {PACKED: panels * float_size * tile.scalar.size})
    return _with_scaled_weights(made, variant, values, panels, target) if variant.pairs else made


def _with_scaled_weights(
    made: Plan, variant: WinogradVariant, values: dict[str, int], panels: int, target: Target
) -> Plan:
    """The panels of floats become scratch memory, from which a second launch packs integers."""
    tile = variant.product_tile._replace(rows=0)
    (floats,) = made.prepare
    scaler = scaled_products.weights_kernel(variant.forms, tile)
    return dataclasses.replace(
        made,
        path=f"{made.path}_int16",
        scratch={**made.scratch, scaled_products.FLOAT_WEIGHTS: made.packed[PACKED]},
        prepare=(
            dataclasses.replace(floats, places={PACKED: Place(scaled_products.FLOAT_WEIGHTS)}),
            jobs.launch(scaler, values, panels * tile.vectors, target),
        ),
        packed={
            PACKED: panels * values["panel_size"] * tile.scalar.size,
            scaled_products.COLUMN_SCALES: panels * tile.width * tile.scalar.size,
        },
    )


def _panel_size(variant: WinogradVariant, words: int) -> int:
    """A spare word after each point staggers them over the cache's sets."""
    return math.prod(variant.stored_points) * (words + 1) * variant.tile.width * variant.slices


class _Blocking(NamedTuple):
    variant: WinogradVariant
    block: int  # tiles in a job


def _cuts(problem: Conv, whole: WinogradVariant, most: int) -> Iterator[cuts.JobCut[_Blocking]]:
    """Ways to cut the work. The schedule's own is first."""
    tiles = math.prod(tile_counts(problem, whole.forms))
    points = math.prod(whole.points)
    for slices in cuts.slicings(whole.tile):
        tile = cuts.sliced(whole.tile, slices)
        ragged = problem.out_channels % tile.width != 0
        variant = whole._replace(tile=tile, slices=slices, ragged_panels=ragged)
        panels = problem.groups * tile.panels(problem.out_channels)
        for block in cuts.distinct(jobs.even_part(tiles, n) for n in cuts.smaller(most)):
            usual = sizes.typical(block)
            per_channel = usual * TRANSFORM_COST * len(whole.forms) / tile.lanes / 2
            product = cuts.product_cycles(
                tile, usual, problem.in_channels // whole.product_tile.depth
            )
            if variant.fused:
                product += FUSED_ROWS * problem.in_channels * tile.vectors / 2
            yield cuts.JobCut(
                _Blocking(variant, block),
                jobs=ceil_div(tiles, block) * panels,
                cycles=points * (product + per_channel * tile.width),
                setup=points * per_channel * problem.in_channels,
                sharing=panels // problem.groups,
                sliced=slices > 1,
            )


def _arguments(problem: Conv, blocking: _Blocking) -> dict[str, int]:
    variant, block = blocking
    tile = variant.tile
    tiles = tile_counts(problem, variant.forms)
    values = numbered("tiles", tiles)
    for field in ("src", "dst", "before", "dilation"):
        values |= numbered(f"axis_{field}", (getattr(axis, field) for axis in problem.axes))
    packed_width = tile.width * variant.slices
    words = ceil_div(problem.in_channels, variant.product_tile.depth)
    return values | {
        "words": words,
        "in_channels": problem.in_channels,
        "out_channels": problem.out_channels,
        "groups": problem.groups,
        "panels": tile.panels(problem.out_channels),
        "packed_panels": ceil_div(problem.out_channels, packed_width),
        "panel_size": _panel_size(variant, words),
        "rate": tile.prefetch_rate(ceil_div(block, tile.rows)),
        "block": block,
        "all_tiles": math.prod(tiles),
    }


def _scratch_layout(problem: Conv, blocking: _Blocking) -> dict[str, int]:
    """The arguments that lay out a worker's buffers, in elements. A buffer's own is NAME_size."""
    variant, block = blocking
    tile = variant.tile
    pitch = round_up(problem.in_channels, tile.lanes)
    values = {"pitch": pitch} | outliers.scratch_layout(variant, block)
    if variant.pairs:
        values |= scaled_products.scratch_layout(variant, block, pitch)
    points = math.prod(variant.points)
    stagger = STAGGER * variant.product_tile.depth
    values["point_pitch"] = round_up(block * pitch, 2 * stagger) + stagger
    values["transformed_size"] = points * values["point_pitch"]
    values["products_size"] = (block + tile.rows) * variant.products_pitch
    if variant.fused:
        values["chunk_size"] = math.prod(variant.stored_points) * (CHUNK + 1) * tile.width
    longest_run = sizes.minimum(block, tile_counts(problem, variant.forms)[-1])
    if variant.needs_patch:
        values["pixel"] = staggered(pitch)
        values["patch_size"] = math.prod(variant.windows(longest_run)) * values["pixel"]
    if variant.fusion.along_rows:
        *outer, last = variant.results
        values["sums_pitch"] = round_up(longest_run * last, tile.lanes) * tile.width + STAGGER
        values["sums_size"] = math.prod(outer) * values["sums_pitch"]
    return values
